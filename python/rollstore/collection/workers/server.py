"""A worker in a process of its own, local or Ray's. One thread steps, and another takes the group's messages."""

from __future__ import annotations

import contextlib
import functools
import queue
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollstore import interrupts
from rollstore.arrays import to_numpy
from rollstore.collection.envs.status import IDLE, STARTING, STOP, UPDATED, WHERE, WorkerStatus
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.new_dataset import StepSpaces
from rollstore.collection.loop.quotas import Task
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import Counters
from rollstore.collection.workers.errors import Failure
from rollstore.collection.workers.jobs import Job, Rollout
from rollstore.collection.workers.messages import NeedsDataset, NeedsTasks, Report, WorkerConfig
from rollstore.collection.workers.mirror import Mirror
from rollstore.collection.workers.pickling import Loader, dumps
from rollstore.collection.workers.steering import Steering
from rollstore.collection.workers.watchdog import stack_of
from rollstore.collection.workers.worker import Worker
from rollstore.interrupts import Hold, interruptible


class _Ended(BaseException):
    """The worker was told to end while it waited for an answer."""


class Server:
    """Runs the calls that are posted to it, and is its worker's host.

    Args:
        on_reply: Called by the stepping thread with each reply: a `Done`, a need, or the `Failure` that ends it.
        peers, is_behind: As for `Steering`.
        localize: Gives the config that holds on this machine.
    """

    def __init__(
        self,
        status: WorkerStatus,
        on_reply: Callable[[Any], None],
        peers: Sequence[WorkerStatus],
        is_behind: Callable[[], bool] = bool,
        localize: Callable[[WorkerConfig], WorkerConfig] = lambda config: config,
    ) -> None:
        self.status, self._on_reply, self._localize = status, on_reply, localize
        self.mirror = Mirror(release=functools.partial(status.__setitem__, UPDATED))
        self.steering = Steering(status, self.mirror, peers, is_behind)
        self.worker: Worker | None = None
        self._calls: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._warnings: deque[tuple[str, type[Warning], str, int]] = deque(maxlen=100)
        self._thread = threading.main_thread()

    def post(self, method: str, arguments: Sequence[Any] | bytes) -> None:
        """Queue a call of a method of `Worker`, or an "answer". The first is "open", after the first update."""
        self._calls.put((method, arguments))

    def end(self) -> None:
        """Have the worker commit its steps and close."""
        self.status[STOP] = 1
        self._calls.put(None)

    def report(self, reply: Any = None, *, stack: bool = False) -> Report:
        counters = self.worker.loop.take_counters() if self.worker else Counters()
        warned = [self._warnings.popleft() for _ in range(len(self._warnings))]
        return Report(reply, counters, warned, stack_of(self._thread) if stack else "")

    def serve(self) -> None:
        """Run until `end` or an error. What is not an `Exception` or a `SystemExit` passes, after the commit."""
        self._thread = threading.current_thread()
        warnings.showwarning = self._keep_warning
        with Hold():
            try:
                self._serve()
            except (Exception, SystemExit) as error:
                self._on_reply(Failure.of(error, self.status))

    def _serve(self) -> None:
        try:
            while True:
                self._call(*self._next_call())
        except _Ended:
            self._close()
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self._close()
            raise

    def _close(self) -> None:
        if self.worker is not None:
            self.worker.close()

    def _next_call(self) -> tuple[str, Sequence[Any]]:
        self.status[WHERE] = IDLE
        interrupts.deliver()
        call = _wait_for(self._calls)
        if call is None:
            raise _Ended
        self.status[WHERE] = STARTING  # Unpickling may import.
        method, arguments = call
        return method, self.steering.loader.loads(arguments) if isinstance(arguments, bytes) else arguments

    def _call(self, method: str, arguments: Sequence[Any]) -> None:
        if self.worker is None:
            self._open(*arguments)
            return
        self.steering.catch_up(self.worker.loop)
        if method == "run":
            result = self._run(self.worker, *arguments)
        else:
            result = getattr(self.worker, method)(*arguments)
        self.status[WHERE] = IDLE
        self._on_reply(self.worker.done(result))

    def _run(self, worker: Worker, job: Job) -> Any:
        pause = functools.partial(self.steering.pause, worker.loop)
        if pause():
            return None
        result = worker.run(job, pause)
        return to_numpy(result) if isinstance(job, Rollout) else result

    def _open(self, stream: tuple[Seeds, int, int], config: bytes, own: bytes, into: Any) -> None:
        seeds, number, generation = stream
        rng = seeds.others(number, generation, of_process=True)
        loader = self.steering.loader = Loader(None if number == generation == 0 else int(rng.integers(1 << 62)))
        self.mirror.catch_up(loader)
        loaded = self._localize(loader.loads(config).with_settings(self.mirror.settings))
        assignment = loader.loads(own)._replace(generation=generation)
        if isinstance(into, bytes):
            into = loader.loads(into)
        _isolate(rng)
        worker = Worker(loaded, assignment, into, self.status, self)
        _isolate(None)  # The envs may have imported torch.
        self.worker = worker

    def create_dataset(self, spaces: StepSpaces) -> Destination:
        into: Destination = self._ask(NeedsDataset(spaces))
        return into

    def draw_tasks(self, count: int) -> list[Task]:
        tasks: list[Task] = self._ask(NeedsTasks(count))
        return tasks

    def _ask(self, need: NeedsDataset | NeedsTasks) -> Any:
        self.status[WHERE] = IDLE
        self._on_reply(need)
        _, (answer,) = self._next_call()
        return answer

    def attempt(self, function: Callable[[], Any]) -> Any:
        try:
            result = function()
            dumps(result)
        except Exception as error:
            return Failure.of(error, self.status)
        return result

    def _keep_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        self._warnings.append((str(message), category, filename, lineno))


@interruptible
def _wait_for(calls: queue.SimpleQueue[tuple[str, Any] | None]) -> tuple[str, Any] | None:
    return calls.get()


def _isolate(rng: np.random.Generator | None) -> None:
    """Give this process one torch thread, and global generators that differ from its siblings'."""
    if rng is not None:
        np.random.seed(rng.integers(1 << 32, size=8))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        if rng is not None:
            torch.manual_seed(int(rng.integers(1 << 62)))
