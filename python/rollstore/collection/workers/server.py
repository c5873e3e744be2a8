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

from rollstore.collection.envs.status import IDLE, STARTING, STOP, UPDATED, WHERE, WorkerStatus
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import Counters
from rollstore.collection.workers.errors import Failure
from rollstore.collection.workers.messages import Report, WorkerConfig
from rollstore.collection.workers.mirror import Mirror
from rollstore.collection.workers.pickling import Loader
from rollstore.collection.workers.watchdog import stack_of
from rollstore.collection.workers.worker import Worker


class Server:
    """Runs the calls that are posted to it.

    Args:
        on_reply: Called by the stepping thread with each call's reply, or with the `Failure` that ends it.
        adapt: Called with the worker, once it is made.
        localize: Gives the config that holds on this machine.
    """

    def __init__(
        self,
        status: WorkerStatus,
        on_reply: Callable[[Any], None],
        adapt: Callable[[Worker], None],
        localize: Callable[[WorkerConfig], WorkerConfig] = lambda config: config,
    ) -> None:
        self.status, self._on_reply, self._adapt, self._localize = status, on_reply, adapt, localize
        self.worker: Worker | None = None
        self._calls: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self.mirror = Mirror(release=functools.partial(status.__setitem__, UPDATED))
        self._warnings: deque[tuple[str, type[Warning], str, int]] = deque(maxlen=100)
        self._thread = threading.main_thread()

    def post(self, method: str, arguments: Sequence[Any] | bytes) -> None:
        """Queue a call of a method of `Worker`. The first is "open", after the mirror has had an update."""
        self._calls.put((method, arguments))

    def end(self) -> None:
        """Have the worker commit its steps and close."""
        self.status[STOP] = 1
        self._calls.put(None)

    def report(self, reply: Any = None, *, stack: bool = False) -> Report:
        counters = self.worker.rollout.take_counters() if self.worker else Counters()
        warned = [self._warnings.popleft() for _ in range(len(self._warnings))]
        return Report(reply, counters, warned, stack_of(self._thread) if stack else "")

    def serve(self) -> None:
        """Run until `end` or an error. What is not an `Exception` or a `SystemExit` passes, after the commit."""
        self._thread = threading.current_thread()
        warnings.showwarning = self._keep_warning
        try:
            try:
                while (call := self._calls.get()) is not None:
                    self._call(*call)
            except BaseException:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._close()
                raise
            self._close()
        except (Exception, SystemExit) as error:
            self._on_reply(Failure.of(error, self.status))

    def _close(self) -> None:
        if self.worker is not None:
            self.worker.close()

    def _call(self, method: str, arguments: Any) -> None:
        self.status[WHERE] = STARTING  # Unpickling may import.
        if method == "open":
            self._open(*arguments)
            return
        reply = getattr(self.worker, method)(
            *(self._loader.loads(arguments) if isinstance(arguments, bytes) else arguments)
        )
        self.status[WHERE] = IDLE
        self._on_reply(reply)

    def _open(self, stream: tuple[Seeds, int, int], config: bytes, own: bytes, into: Any) -> None:
        seeds, number, generation = stream
        rng = seeds.others(number, generation, of_process=True)
        self._loader = Loader(None if number == generation == 0 else int(rng.integers(1 << 62)))
        self.mirror.catch_up(self._loader)
        loaded = self._localize(self._loader.loads(config).with_settings(self.mirror.settings))
        assignment, into = self._loader.loads(own), self._loader.loads(into) if isinstance(into, bytes) else into
        _isolate(rng)
        worker = Worker(loaded, assignment._replace(generation=generation), into, self.status)
        _isolate(None)  # The envs may have imported torch.
        worker.has_process, worker.is_steered = True, True
        worker.mirror, worker.loader = self.mirror, self._loader
        self._adapt(worker)
        self.worker = worker

    def _keep_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        self._warnings.append((str(message), category, filename, lineno))


def _isolate(rng: np.random.Generator | None) -> None:
    """Give this process one torch thread, and global generators that differ from its siblings'."""
    if rng is not None:
        np.random.seed(rng.integers(1 << 32, size=8))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        if rng is not None:
            torch.manual_seed(int(rng.integers(1 << 62)))
