"""One worker's share of `collect` or `evaluate`, and the function that runs it under any engine.

Worker w of W owns the episode ids w, w + W, w + 2W and so on. An attempt at a share starts from what
earlier attempts committed, so a retry and a resume are the same thing.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.collection import marks as marking
from rollstore.collection.envs.base import Envs
from rollstore.collection.inheritance import Inheritance
from rollstore.collection.layout import Layout
from rollstore.collection.ledger import Ledger
from rollstore.collection.loop.actor import Actor
from rollstore.collection.options import Options
from rollstore.collection.plans import Ids, PerEnvPlan, Plan, Task, check_counts
from rollstore.collection.rollout import Rollout
from rollstore.collection.seat import Seat, bare_layout, env_range
from rollstore.collection.seeds import Seeds
from rollstore.collection.sinks import LateSink, Sink, TargetSink
from rollstore.collection.stats import Tally
from rollstore.collection.step import Step
from rollstore.collection.video import Camera
from rollstore.policies.base import Policy
from rollstore.storage.folder import is_dataset
from rollstore.storage.shares import ShareWriter

REPORT_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    """What all shares of a run have in common.

    Attributes:
        first_ids: Where each policy's episode ids begin. Multiples of the number of shares.
        episodes: Ids below this are run; or a count for each env of the run; or None.
    """

    policies: tuple[Policy, ...]
    options: Options
    seeds: Seeds
    first_ids: tuple[int, ...] = (0,)
    episodes: int | tuple[int, ...] | None = None
    video: Path | None = None


@dataclass(frozen=True)
class Share:
    """What is one worker's alone: its envs, its steps for each policy, and its tasks in order."""

    seat: Seat
    steps: tuple[int, ...] | None = None
    tasks: Iterable[Task] | None = None


class Progress(NamedTuple):
    """All that a share has so far, earlier attempts included. A later report replaces an earlier one."""

    steps: int
    episodes: int


class Result(NamedTuple):
    """`tally` is empty unless the run evaluates. `rates` are each policy's steps a second."""

    layout: Layout
    tally: Tally
    rates: list[float]


class _Overtaken(Exception):
    """The dataset did not exist when this attempt began, and since then an earlier one has written to it."""


def run_share(
    job: Job,
    share: Share,
    path: Path | None,
    *,
    create: Callable[[Layout], None],
    report: Callable[[Progress], None],
    marks: marking.Marks = None,
) -> Result:
    """Run what is missing of a share. Whatever happens, its envs are closed and its steps committed.

    Args:
        path: The dataset, or None to store nothing.
        create: Called at the first step if there is no dataset at `path`. Returns when there is one.
        report: Called about five times a second, and at the end.
        marks: Where to show which env is being stepped.
    """
    envs = share.seat.open(marking.private() if marks is None else marks)
    with contextlib.closing(envs):
        try:
            return _Attempt(job, share, envs, path, create, report).run()
        except _Overtaken:
            return _Attempt(job, share, envs, path, create, report).run()


class _Attempt:
    def __init__(
        self,
        job: Job,
        share: Share,
        envs: Envs,
        path: Path | None,
        create: Callable[[Layout], None],
        report: Callable[[Progress], None],
    ) -> None:
        self._job, self._share, self._envs = job, share, envs
        self._path, self._create, self._report = path, create, report
        self._past = Inheritance(None)
        self._settled = 0  # The steps that count, apart from those of the running plan.
        self._next_report = 0.0

    def run(self) -> Result:
        job, envs = self._job, self._envs
        with contextlib.ExitStack() as stack:
            sink = stack.enter_context(contextlib.closing(self._sink()))
            rng = job.seeds.generator(self._share.seat.number, len(self._past))
            actor = Actor(job.policies[0], envs, job.options, rng, env_range(envs).start)
            self._rollout = rollout = Rollout(envs, actor, sink, job.options, job.seeds)
            tally = Tally()
            if self._path is None:
                rollout.tally = tally
            if job.video is not None:
                rollout.viewer = stack.enter_context(contextlib.closing(Camera(envs, job.video)))
            rates = [self._follow(plan, number) for number, plan in enumerate(self._plans(sink))]
            envs.marks[marking.WHERE] = marking.STORING
        self._report(Progress(self._settled, self._past.finished + rollout.finished))
        return Result(bare_layout(envs), tally, rates)

    def _sink(self) -> Sink:
        if (path := self._path) is None:
            return Sink()
        if not is_dataset(path):
            return LateSink(lambda step: self._open_late(path, step), infos=self._job.options.info is True)
        sink = self._join(path)
        self._past = Inheritance(sink.target.inherited())
        spaces = sink.target.observation_space, sink.target.action_space
        ours = self._envs.observation_space, self._envs.action_space
        if self._job.options.preprocess is None and spaces != ours:
            sink.close()
            raise ValueError(f"env: expected the dataset's spaces, {spaces}, got {ours}")
        return sink

    def _join(self, path: Path) -> TargetSink:
        mine = env_range(self._envs)
        writer = ShareWriter(path, share=self._share.seat.number, num_envs=len(mine), first_env=mine.start)
        return TargetSink(writer, len(mine), owned=True, numbered=True, inferred=True)

    def _open_late(self, path: Path, step: Step | None) -> TargetSink:
        layout = bare_layout(self._envs)
        if step is not None:
            actor, others = self._rollout.actor, dict[str, Any]()
            for policy in self._job.policies:
                if policy is not actor.policy:
                    others.update(actor.extras_of(policy, step.obs, step.envs))
            layout = layout.fitted(step, others)
        self._create(layout)
        sink = self._join(path)
        if len(sink.target.inherited()["id"]):
            sink.close()
            raise _Overtaken
        return sink

    def _plans(self, sink: Sink) -> Iterator[Plan]:
        """Yield each policy's plan. When it has run, drop the fragments that it did not run again."""
        job, seat, past = self._job, self._share.seat, self._past
        quotas = self._share.steps or (None,)
        kept = [past.settle(number, quota, sink) for number, quota in enumerate(quotas)]
        self._settled = sum(part.steps for part in kept)
        done = set(np.concatenate([part.tasks for part in kept]).tolist()) if self._share.tasks is not None else set()
        tasks = None if self._share.tasks is None else (task for task in self._share.tasks if task[0] not in done)
        for first_id, quota, part in zip(job.first_ids, quotas, kept, strict=True):
            ids = Ids(first_id + seat.number, seat.workers, part.ids)
            if isinstance(sink, TargetSink):
                sink.fragments = part.fragments
            if quota is not None:
                yield Ledger(quota - part.steps, ids, tasks)
            elif isinstance(job.episodes, tuple):
                check_counts(job.episodes, job.options.num_envs or seat.workers * self._envs.num_envs)
                by_rank = None if tasks is None else {task[0]: task for task in tasks}
                yield PerEnvPlan(job.episodes, env_range(self._envs), 0, by_rank, part.ids.tolist())
            elif job.episodes is None:
                yield Plan(ids, tasks, episodes=math.inf)
            else:
                owed = len(range(seat.number, job.episodes, seat.workers)) - np.count_nonzero(part.ids < job.episodes)
                yield Plan(ids, tasks, episodes=int(owed))
            for episode, length in part.fragments.items():
                sink.trim(episode, length, 0)

    def _follow(self, plan: Plan, number: int) -> float:
        """Run one policy's plan, and return its steps a second."""
        rollout, marks = self._rollout, self._envs.marks
        if number:
            rollout.actor.set_policy(self._job.policies[number], keep_state=False)
        rollout.policy_number = number
        began, steps_before = time.perf_counter(), marks[marking.STEPS]

        def counted() -> int:
            return plan.kept if isinstance(plan, Ledger) else int(marks[marking.STEPS] - steps_before)

        def report() -> bool:
            if (now := time.perf_counter()) >= self._next_report:
                self._next_report = now + REPORT_SECONDS
                self._report(Progress(self._settled + counted(), self._past.finished + rollout.finished))
            return False

        rollout.run(plan, report)
        self._settled += counted()
        return counted() / (time.perf_counter() - began)
