"""The job of `rs.collect`: to complete one worker's share of a dataset.

It goes on from what the share holds, so that a first run, a retry and a resume are the same thing.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.status import KEPT_EPISODES, KEPT_STEPS, STOP, STORING, WHERE, WorkerStatus
from rollstore.collection.loop.loop import Loop, Pause
from rollstore.collection.loop.quotas import ExactStepQuota, Quota, Task
from rollstore.collection.loop.stage import Stage
from rollstore.collection.resume import Kept, ResumeState
from rollstore.collection.seeds import Seeds
from rollstore.collection.workers.jobs import Job, drawer_of, per_env_quota
from rollstore.collection.workers.worker import Worker


class PolicyPart(NamedTuple):
    """One policy's part of a share: where its ids begin, and its steps if the quota is of steps."""

    first_id: int
    steps: int | None


@dataclass
class FillShare(Job):
    """Runs each of the config's policies in turn, and closes the worker. The result is each one's steps a second.

    Attributes:
        episodes: The id below which all workers run episodes; or a count for each of all envs.
        tasks: As for `Collect`.
    """

    parts: Sequence[PolicyPart]
    episodes: int | tuple[int, ...] | None
    tasks: Iterable[Task] | None

    def run(self, worker: Worker, pause: Pause | None) -> list[float]:
        loop, status = worker.loop, worker.status
        past = ResumeState(loop.output.inherited())
        loop.actor.reseed(Seeds(worker.config.options.seed).generator(worker.number, len(past)))
        kept = [past.settle(policy, part.steps) for policy, part in enumerate(self.parts)]
        loop.output.trim([trim for own in kept for trim in own.trims])
        status[KEPT_STEPS], status[KEPT_EPISODES] = sum(own.steps for own in kept), past.finished

        rates = []
        for policy, own in enumerate(kept):
            if policy:
                loop.actor.set_policy(worker.config.policies[policy], keep_state=False)
                loop.features.apply({})
            began = time.perf_counter()
            quota, fragments = self._quota(worker, policy, kept), _Fragments(loop, own)
            progress = _Progress(status, quota, pause)
            if not progress.pause():
                loop.run(quota, progress.pause, [fragments])
            status[WHERE] = STORING
            if not status[STOP]:
                fragments.drop_rest()
            rates.append(quota.kept / (time.perf_counter() - began))
        worker.close()
        return rates

    def _quota(self, worker: Worker, policy: int, kept: Sequence[Kept]) -> Quota:
        (first_id, steps), own, workers = self.parts[policy], kept[policy], worker.config.workers
        if isinstance(self.episodes, tuple):
            return per_env_quota(worker, first_id, self.episodes, self.tasks, own.ids.tolist())

        tasks = self.tasks
        if tasks is not None:
            run_before = set(np.concatenate([each.tasks for each in kept]).tolist())
            tasks = (task for task in tasks if task[0] not in run_before)
        first_id += worker.number
        quota: Quota
        if steps is not None:
            quota = ExactStepQuota(first_id, workers, steps - own.steps, drawer_of(tasks), worker.loop.envs.limit)
        elif self.episodes is None:
            quota = Quota(first_id, workers, math.inf, math.inf, drawer_of(tasks))
        else:
            owed = len(range(worker.number, self.episodes, workers)) - np.count_nonzero(own.ids < self.episodes)
            quota = Quota(first_id, workers, math.inf, int(owed), drawer_of(tasks))
        quota.skip_ids(own.ids)
        quota.policy = policy
        return quota


class _Progress:
    """Shows the steps that count in the worker's status."""

    def __init__(self, status: WorkerStatus, quota: Quota, pause: Pause | None) -> None:
        self._status, self._quota, self._pause = status, quota, pause
        self._before = status[KEPT_STEPS]

    def pause(self) -> bool:
        self._status[KEPT_STEPS] = self._before + self._quota.kept
        return self._pause is not None and self._pause()


class _Fragments(Stage):
    """What an earlier attempt left of the episodes that it did not finish. Each goes when it is run again."""

    def __init__(self, loop: Loop, kept: Kept) -> None:
        self._loop, self._lengths = loop, dict(kept.fragments)

    def started(self, block: Arrived) -> None:
        if self._lengths and block.origins is not None:
            self._drop(self._lengths.keys() & block.origins["id"].tolist())

    def drop_rest(self) -> None:
        self._drop(self._lengths)

    def _drop(self, ids: Iterable[int]) -> None:
        self._loop.output.trim([(episode, self._lengths.pop(episode), 0) for episode in sorted(ids)])
