"""The part of a `Collector` that lives where the envs are: in this process, or one in each worker."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.collection.layout import Layout
from rollstore.collection.loop.actor import Actor
from rollstore.collection.marks import ALLOWANCE, ASKED, IDLE, POLICY_VERSION, STEPS, STOP, WHERE, Marks
from rollstore.collection.options import Options
from rollstore.collection.plans import Ids, PerEnvPlan, Plan, Task
from rollstore.collection.rollout import Rollout, Screen
from rollstore.collection.seat import Seat, bare_layout, env_range
from rollstore.collection.seeds import Seeds
from rollstore.collection.sinks import LateSink, Sink, TargetSink
from rollstore.collection.stats import Tally
from rollstore.collection.step import Step
from rollstore.policies.base import Policy
from rollstore.policies.uniform import RandomPolicy
from rollstore.storage.shares import ShareWriter
from rollstore.storage.writer import DatasetWriter

PAUSE_SECONDS = 0.0005  # Between looks at the marks, for a side that the rate limit holds back.
_FOREVER = float("inf")


class Order(NamedTuple):
    """One station's part of a call. Its episode ids are ``first_id + number``, then every `workers`-th."""

    first_id: int
    steps: int | None = None
    episodes: int | tuple[int, ...] | None = None
    tasks: Iterable[Task] | None = None
    random: bool = False
    render: float | None = None


class Folder(NamedTuple):
    """A dataset that stations join: one that the first step creates, or else a series of an existing one."""

    path: Path
    series: int | None = None


class Station:
    """Keeps envs, their open episodes and a sink between orders.

    Args:
        into: None, a `Folder`, or a buffer, handle or writer of this process.
        create: Returns when the `Folder`'s dataset exists.
        generation: How many stations have had this seat before.
    """

    def __init__(
        self,
        seat: Seat,
        policy: Policy,
        into: Any,
        options: Options,
        marks: Marks,
        create: Callable[[Layout], None],
        generation: int = 0,
    ) -> None:
        self._seat, self._options, self._create = seat, options, create
        with contextlib.ExitStack() as stack:
            self.envs = envs = stack.enter_context(contextlib.closing(seat.open(marks)))
            seeds = Seeds(options.seed)
            self.actor = Actor(policy, envs, options, seeds.generator(seat.number, generation), env_range(envs).start)
            sink = stack.enter_context(contextlib.closing(self._sink(into)))
            self.rollout = Rollout(envs, self.actor, sink, options, seeds)
            self.close = stack.pop_all().close
        self.layout = bare_layout(envs)
        self.tally = self.rollout.tally = Tally()
        self.next_id = 0

    def _sink(self, into: Any) -> Sink:
        if into is None:
            return Sink()
        mine = env_range(self.envs)
        if isinstance(into, Folder) and into.series is None:
            return LateSink(lambda step: self._open_late(into.path, step), infos=self._options.info is True)
        if isinstance(into, Folder):
            sink = TargetSink(self._join(into.path, into.series or 0), len(mine), owned=True, numbered=True)
        elif self._options.workers:
            sink = TargetSink(into.handle(mine), len(mine), owned=True)
        else:
            sink = TargetSink(into, len(mine), owned=False)
        sink.may_fill = lambda: self.actor.random or isinstance(self.actor.policy, RandomPolicy)
        return sink

    def _join(self, path: Path, series: int) -> DatasetWriter:
        mine = env_range(self.envs)
        return ShareWriter(path, share=self._seat.number, num_envs=len(mine), first_env=mine.start, series=series)

    def _open_late(self, path: Path, step: Step | None) -> TargetSink:
        layout, actor = self.layout, self.actor
        if step is not None:
            layout = layout.fitted(step, actor.extras_of(actor.policy, step.obs, step.envs) if actor.random else {})
        self._create(layout)
        return TargetSink(self._join(path, 0), self.envs.num_envs, owned=True, numbered=True, inferred=True)

    def fulfil(self, order: Order, until: Callable[[], bool] | None = None) -> None:
        """Carry out an order, counting into `tally`. Then `next_id` is past every id that it used."""
        first_id, steps, episodes, tasks, random, render = order
        seat, rollout = self._seat, self.rollout
        ids = Ids(first_id + seat.number, seat.workers)
        plan: Plan
        if isinstance(episodes, tuple):
            by_rank = None if tasks is None else dict(enumerate(tasks))
            plan = PerEnvPlan(episodes, env_range(self.envs), first_id, by_rank)
            first_id += sum(episodes) if by_rank is None else len(by_rank)
        else:
            plan = Plan(
                ids,
                None if tasks is None else iter(tasks),
                episodes=_FOREVER if episodes is None else episodes,
                steps=_FOREVER if steps is None else steps,
            )
        self.actor.random = random
        rollout.viewer = None if render is None else Screen(self.envs, render)
        try:
            rollout.run(plan, until)
        finally:
            self.next_id = max(first_id, ids.next - seat.workers + 1)
        # A flush waits for the disk, which a call between two gradient steps should not.
        if steps is None or steps > self.envs.num_envs:
            rollout.sink.flush()

    def take_tally(self) -> Tally:
        """Return the counts since the last time, and start new ones."""
        tally = self.tally
        self.tally = self.rollout.tally = Tally()
        return tally

    def roam(
        self, first_id: int, everyone: Sequence[Marks], published: Callable[[], bytes], send: Callable[[Tally], None]
    ) -> None:
        """Collect until the marks say stop. Between two rounds, take up new weights and answer questions."""
        marks = self.envs.marks
        answered = version = 0

        def should_stop() -> bool:
            nonlocal answered, version
            while not marks[STOP]:
                held = marks[ALLOWANCE] >= 0 and sum([other[STEPS] for other in everyone]) >= marks[ALLOWANCE]
                if marks[ASKED] != answered:
                    answered = marks[ASKED]
                    send(self.take_tally())
                if not held:
                    if marks[POLICY_VERSION] != version:
                        version = marks[POLICY_VERSION]
                        self.adopt(published())
                    return False
                marks[WHERE] = IDLE
                time.sleep(PAUSE_SECONDS)
            return True

        self.next_id = first_id
        if not should_stop():
            self.fulfil(Order(first_id), should_stop)

    def adopt(self, pickled: bytes) -> None:
        """Act with a pickled policy and noise from now on."""
        policy, noise = pickle.loads(pickled)
        self.actor.set_policy(policy, keep_state=True, noise=noise)
