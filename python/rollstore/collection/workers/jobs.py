"""What a worker can be given to run. A job makes its quotas where the envs are, and runs the loop with them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rollstore.collection.envs.status import STORING, WHERE, env_range
from rollstore.collection.loop.loop import Pause
from rollstore.collection.loop.on_policy import RolloutArrays
from rollstore.collection.loop.quotas import DrawTasks, PerEnvQuota, Quota, Task, check_counts
from rollstore.collection.loop.render import Screen, Video
from rollstore.collection.loop.stage import Stage
from rollstore.interrupts import interruptible

if TYPE_CHECKING:
    from rollstore.collection.workers.worker import Worker


class Job(ABC):
    """Worker w of W gives its episodes the ids ``first_id + w``, and then every W-th."""

    __slots__ = ()

    @abstractmethod
    def run(self, worker: Worker, pause: Pause | None) -> Any:
        """Return the job's result. `pause` is asked after each step, and ends the job by returning True."""

    def remainder(self, steps: int, started: Sequence[int], workers: int) -> Job:
        """Return what is left for a worker's successor, after it has stored `steps` and started these episodes."""
        return self


@dataclass(slots=True)
class Collect(Job):
    """Steps or episodes, after which the open episodes stay open. With no quota at all it runs until it is paused.

    Attributes:
        steps: This worker's.
        episodes: Those of all workers; or a count for each of all envs.
        tasks: This worker's; or with a count for each env, everyone's.
        asks_for_tasks: It asks its host for each task when it needs one.
        started: With a count for each env, the ids that are not to be run.
        until: Ends the job when it returns true after a step. Only for a worker in this process.
    """

    first_id: int = 0
    steps: int | None = None
    episodes: int | tuple[int, ...] | None = None
    tasks: Iterable[Task] | None = None
    random: bool = False
    render: float | None = None
    asks_for_tasks: bool = False
    started: Sequence[int] = ()
    until: Callable[[], bool] | None = None

    def run(self, worker: Worker, pause: Pause | None) -> None:
        loop = worker.loop
        stages = () if self.render is None else (Screen(loop.envs, self.render),)
        if self.until is not None:
            pause = either(self.until, pause)
        loop.run(self.quota(worker), pause, stages)
        # A flush waits for the disk, which a call between two gradient steps should not.
        if self.steps is None or self.steps > loop.envs.num_envs:
            loop.envs.status[WHERE] = STORING
            loop.output.flush()

    def quota(self, worker: Worker) -> Quota:
        quota: Quota
        if isinstance(self.episodes, tuple):
            quota = per_env_quota(worker, self.first_id, self.episodes, self.tasks, self.started)
        else:
            workers = worker.config.workers
            steps = math.inf if self.steps is None else self.steps
            episodes = math.inf if self.episodes is None else len(range(worker.number, self.episodes, workers))
            draw = worker.host.draw_tasks if self.asks_for_tasks else drawer_of(self.tasks)
            quota = Quota(self.first_id + worker.number, workers, steps, episodes, draw)
        quota.is_random = self.random
        return quota

    def remainder(self, steps: int, started: Sequence[int], workers: int) -> Collect:
        left = replace(self, steps=None if self.steps is None else max(0, self.steps - steps))
        if isinstance(self.episodes, tuple):
            return replace(left, started=(*self.started, *started))
        left.first_id += workers * len(started)
        if self.episodes is not None:
            left.episodes = max(0, self.episodes - workers * len(started))
        if self.tasks is not None:
            left.tasks = list(self.tasks)[len(started) :]
        return left

    @property
    def has_quota(self) -> bool:
        return self.asks_for_tasks or (self.steps, self.episodes, self.tasks) != (None, None, None)


@dataclass
class Evaluate(Job):
    """Whole episodes, each filmed if the config has a folder for that. The worker then closes."""

    episodes: int | tuple[int, ...] | None
    tasks: Iterable[Task] | None

    def run(self, worker: Worker, pause: Pause | None) -> None:
        quota = Collect(episodes=self.episodes, tasks=self.tasks).quota(worker)
        with contextlib.ExitStack() as stack:
            stages: list[Stage] = []
            if worker.config.video is not None:
                stages.append(stack.enter_context(contextlib.closing(Video(worker.loop.envs, worker.config.video))))
            worker.loop.run(quota, pause, stages)
        worker.close()


@dataclass
class Rollout(Job):
    """Steps every env so many times. The result is those steps."""

    first_id: int
    steps: int

    def run(self, worker: Worker, pause: Pause | None) -> dict[str, Any]:
        loop, first_id = worker.loop, self.first_id + worker.number
        if loop.held is not None:  # An earlier call has taken these steps, with the policy as it was then.
            loop.run(Quota(first_id, worker.config.workers, len(loop.held.lanes), 0))
        arrays = RolloutArrays(loop, self.steps)
        loop.run(Quota(first_id, worker.config.workers, math.inf, math.inf), either(arrays.is_full, pause), [arrays])
        loop.envs.status[WHERE] = STORING
        loop.output.flush()
        return arrays.nested()

    def remainder(self, steps: int, started: Sequence[int], workers: int) -> Rollout:
        return Rollout(self.first_id + workers * len(started), self.steps)


def either(first: Pause | None, second: Pause | None) -> Pause | None:
    if first is None or second is None:
        return first or second
    return lambda: first() or second()


def drawer_of(tasks: Iterable[Task] | None) -> DrawTasks | None:
    return None if tasks is None else functools.partial(draw_from, iter(tasks))


@interruptible
def draw_from(tasks: Iterator[Task], count: int | None) -> list[Task]:
    return list(itertools.islice(tasks, count))


def per_env_quota(
    worker: Worker, first_id: int, counts: tuple[int, ...], tasks: Iterable[Task] | None, done: Sequence[int]
) -> PerEnvQuota:
    check_counts(counts, worker.total_envs)
    by_rank = None if tasks is None else dict(enumerate(draw_from(iter(tasks), sum(counts))))
    schedule = worker.loop.schedule
    schedule.next_id = max(schedule.next_id, first_id + (sum(counts) if by_rank is None else len(by_rank)))
    return PerEnvQuota(counts, env_range(worker.status), first_id, by_rank, done)
