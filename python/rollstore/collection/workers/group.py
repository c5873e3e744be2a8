"""Several workers behind one interface, wherever they run."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rollstore import interrupts
from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import ALLOWANCE, NUM_ENVS, STEPS, STOP, WorkerStatus
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.new_dataset import NewDataset, StepSpaces
from rollstore.collection.loop.quotas import Task
from rollstore.collection.stats import Counters, in_order_of_ending
from rollstore.collection.workers.jobs import Collect, Job, draw_from
from rollstore.collection.workers.messages import Done, WorkerConfig
from rollstore.notices import Notice
from rollstore.policies.base import Policy

POLL_SECONDS = 0.1


class WorkerGroup(ABC):
    """A call goes to every worker, and is over when all are `Done`. After any exception the caller calls `abort`.

    Attributes:
        statuses: Each worker's.
        next_id: An episode id past every one that was used.
        turn: The env that is first to get a step, when a call's steps do not divide among all.
        lead: The steps that an env should be allowed ahead of a learner, so that neither waits for a message.
    """

    statuses: list[WorkerStatus]
    lead = 2

    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Destination | NewDataset) -> None:
        self.config, self._envs, self._into = config, envs, into
        self.next_id = self.turn = 0
        self._tasks: Iterator[Task] = iter(())  # Where those come from that workers ask for.
        self._done: dict[int, Done] = {}
        self._unseen: frozenset[str] | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> None:
        """Begin a call of a method of `Worker`, with each worker's own arguments."""

    @abstractmethod
    def collect(self, job: Collect) -> Counters:
        """Run a job whose steps and tasks are those of all workers, and return their counters."""

    @abstractmethod
    def start(self) -> None:
        """Have all workers run in the background, until `stop`."""

    @abstractmethod
    def poll(self, wait: float) -> None:
        """Handle what the workers have to say within `wait` seconds, and raise if one has failed."""

    @abstractmethod
    def update(self, *, policy: bool) -> None:
        """Give the workers the noise and the hooks as they are now, and perhaps the policy, also while they run."""

    @abstractmethod
    def request_counters(self, wait: float) -> None:
        """Have workers that are running report their counters, and wait that long at most for them."""

    @abstractmethod
    def take_counters(self) -> list[Counters]:
        """What each worker has reported since the last time."""

    @abstractmethod
    def abort(self) -> None:
        """Give up the call and the open episodes, keeping the steps. A later call starts anew."""

    @abstractmethod
    def close(self) -> None:
        """Close the outputs and the envs, and end the workers."""

    def call(self, method: str) -> list[Done]:
        self.submit(method, [()] * len(self._envs))
        return self.wait()

    def run(self, jobs: Sequence[Job], progress: Callable[[], None] | None = None) -> list[Done]:
        """Give each worker its job, and call `progress` now and then until all are done."""
        self.submit("run", [(job,) for job in jobs])
        return self.wait(progress)

    def stop(self) -> None:
        """Have the workers end their call after the step that they are in."""
        for status in self.statuses:
            status[STOP] = 1
        self.wait()
        for status in self.statuses:
            status[STOP], status[ALLOWANCE] = 0, -1

    def wait(self, progress: Callable[[], None] | None = None) -> list[Done]:
        while len(self._done) < len(self._envs):
            interrupts.deliver()
            self.poll(POLL_SECONDS)
            if progress is not None:
                progress()
        return [self._done.pop(number) for number in range(len(self._envs))]

    def use(self, policy: Policy) -> None:
        self.config = replace(self.config, policies=(policy,))

    def configure(self, **changes: Any) -> None:
        """Change the config for the workers that start from now on."""
        self.config = replace(self.config, **changes)

    def unused_generation(self) -> int:
        """One from which no worker of this group has had its random streams."""
        return self.config.generation + 1

    def steps(self) -> int:
        """The steps that the workers have stored since they were started."""
        return sum([status[STEPS] for status in self.statuses])

    def num_envs(self) -> int:
        return sum(status[NUM_ENVS] for status in self.statuses)

    def allow(self, steps: int) -> None:
        """Let the workers go on until `steps()` is that many."""
        for status in self.statuses:
            status[ALLOWANCE] = max(status[ALLOWANCE], steps)

    def warn_of_unseen_infos(self) -> None:
        if self._unseen:
            unseen, self._unseen = sorted(self._unseen), frozenset()
            Notice.UNSEEN_INFO.warn(f"info: no step had the keys {unseen}, so they are empty. Check their spelling")

    def destination(self) -> Destination:
        """Where a worker that starts now is to store its steps."""
        return self._into.destination() if isinstance(self._into, NewDataset) else self._into

    def create_dataset(self, spaces: StepSpaces) -> Destination:
        with self._lock:
            assert isinstance(self._into, NewDataset)
            self._into.create(spaces)
            return self._into.destination()

    def draw_tasks(self, count: int) -> list[Task]:
        with self._lock:
            return draw_from(self._tasks, count)

    def _finish(self, number: int, done: Done) -> None:
        self.next_id = max(self.next_id, done.next_id)
        if done.unseen is not None:
            self._unseen = done.unseen if self._unseen is None else self._unseen & done.unseen
        self._done[number] = done


def combined(parts: Sequence[Counters]) -> Counters:
    """The counters of workers that ran side by side."""
    if len(parts) == 1:
        return parts[0]
    ended = [block for part in parts for block in part.ended]
    total = Counters(ended=[in_order_of_ending(ended)] if ended else [])
    for part in parts:
        total.add(part)
    times = total.total, total.env, total.policy, total.reset
    total.total, total.env, total.policy, total.reset = (time / len(parts) for time in times)
    return total
