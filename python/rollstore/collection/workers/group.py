"""Several workers behind one interface, wherever they run."""

from __future__ import annotations

import itertools
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import ALLOWANCE, NUM_ENVS, STEPS, STOP, WorkerStatus
from rollstore.collection.loop.new_dataset import NewDataset
from rollstore.collection.loop.output import Series
from rollstore.collection.loop.quotas import Task
from rollstore.collection.stats import Counters, in_order_of_ending
from rollstore.collection.workers.messages import Done, NeedsDataset, NeedsTasks, Request, WorkerConfig
from rollstore.collection.workers.worker import NEW_DATASET
from rollstore.policies.base import Policy

POLL_SECONDS = 0.1


class WorkerGroup(ABC):
    """A call goes to every worker, and is over when all are `Done`. After any exception the caller calls `abort`.

    Args:
        into: A `NewDataset`, or what `open_output` takes.

    Attributes:
        statuses: Each worker's.
        next_id: An episode id past every one that was used.
        tasks: Where the tasks come from that workers ask for.
        lead: The steps that an env should be allowed ahead of a learner, so that neither waits for a message.
    """

    statuses: list[WorkerStatus]
    lead = 2

    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Any) -> None:
        self.config, self._envs, self._into = config, envs, into
        self.next_id = 0
        self.tasks: Iterator[Task] = iter(())
        self._done: dict[int, Done] = {}
        self._counters = [Counters(ended=[]) for _ in envs]
        self._unseen: frozenset[str] | None = None
        self._lock = threading.RLock()

    @abstractmethod
    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> None:
        """Begin a call of a method of `Worker`, with each worker's own arguments."""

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
    def abort(self) -> None:
        """Give up the call and the open episodes, keeping the steps. A later call starts anew."""

    def close(self) -> None:
        """Close the outputs and the envs, and end the workers."""
        self.abort()

    def prepare(self) -> None:
        """Replace any workers that have ended, so that `statuses` are those of live ones."""
        return

    def call(self, method: str) -> list[Done]:
        self.submit(method, [()] * len(self._envs))
        return self.wait()

    def run(self, requests: Sequence[Sequence[Request]], progress: Callable[[], None] | None = None) -> list[Done]:
        """Give each worker its requests, and call `progress` now and then until all are done."""
        self.submit("run", requests)
        return self.wait(progress)

    def start(self, request: Request) -> None:
        """Have all workers run in the background, until `stop`."""
        self.submit("run", [(request,)] * len(self._envs))
        # A first step needs a dataset to be created, and later nobody may be listening.
        while self._destination() is NEW_DATASET or (
            isinstance(self._into, NewDataset) and not all(status[STEPS] for status in self.statuses)
        ):
            self.poll(0.01)

    def stop(self) -> None:
        """Have the workers end their call after the step that they are in."""
        for status in self.statuses:
            status[STOP] = 1
        self.wait()
        for status in self.statuses:
            status[STOP], status[ALLOWANCE] = 0, -1

    def wait(self, progress: Callable[[], None] | None = None) -> list[Done]:
        while len(self._done) < len(self._envs):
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

    def take_counters(self) -> list[Counters]:
        """What each worker has reported since the last time."""
        with self._lock:
            counters, self._counters = self._counters, [Counters(ended=[]) for _ in self._envs]
        return counters

    def warn_of_unseen_infos(self) -> None:
        if self._unseen:
            unseen, self._unseen = sorted(self._unseen), frozenset()
            warnings.warn(f"info: no step had the keys {unseen}, so they are empty. Check their spelling", stacklevel=3)

    def _destination(self) -> Any:
        """Where a worker that starts now is to store its steps."""
        into = self._into
        if isinstance(into, NewDataset):
            return Series(into.path, into.info) if into.exists else NEW_DATASET
        return into

    def _answer(self, need: Any) -> Any:
        with self._lock:
            if isinstance(need, NeedsDataset):
                self._into.create(need.spaces)
                return self._destination()
            return list(itertools.islice(self.tasks, need.count)) if isinstance(need, NeedsTasks) else None

    def _count(self, number: int, counters: Counters) -> None:
        with self._lock:
            own = self._counters[number]
            own.add(counters)
            own.ended += counters.ended  # type: ignore[operator]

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
        total.add(part, among=len(parts))
    return total
