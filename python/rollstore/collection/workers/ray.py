"""Workers on a Ray cluster."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import ALLOWANCE, NUM_ENVS, STEPS, STOP, new_status
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.new_dataset import NewDataset
from rollstore.collection.stats import Counters
from rollstore.collection.workers import ray_cluster, ray_proxy
from rollstore.collection.workers.jobs import Collect, Job
from rollstore.collection.workers.messages import Assignment, Done, Report, WorkerConfig
from rollstore.collection.workers.mirror import Buffers, Update, still_needed
from rollstore.collection.workers.pickling import dumps
from rollstore.collection.workers.ray_proxy import Driver, Proxy
from rollstore.collection.workers.remote import RemoteGroup
from rollstore.interrupts import interruptible


class _Probe:
    """A file in the dataset's folder. The same path on another machine proves nothing, but this token in it does."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._token, self._lock = secrets.token_hex(16), threading.Lock()
        self._streams = os.environ.get("ROLLSTORE_RAY_STREAM", "0") not in ("", "0")

    def __call__(self, folder: Path) -> tuple[Path, str] | None:
        with self._lock:
            if self._file is None and not self._streams:
                self._file = folder / f".tmp-driver-{self._token[:8]}"
                self._file.write_text(self._token)
        return None if self._file is None else (self._file, self._token)

    def remove(self) -> None:
        if self._file is not None:
            self._file.unlink(missing_ok=True)


class RayGroup(RemoteGroup):
    """Each worker is an actor that asks for `resources`. Errors and warnings are raised in the caller's thread."""

    lead = 64

    def __init__(
        self,
        config: WorkerConfig,
        envs: Sequence[EnvSource],
        into: Destination | NewDataset,
        resources: Mapping[str, float],
        proxy: type[Proxy],
    ) -> None:
        super().__init__(config, envs, into)
        self.statuses = [new_status() for _ in envs]
        self._resources, self._make_proxy = resources, proxy
        self._proxies: list[Proxy] = []
        self._events: queue.SimpleQueue[tuple[int, Report | BaseException]] = queue.SimpleQueue()
        self._connection: contextlib.ExitStack | None = None
        self._allowance = -1

    def prepare(self) -> None:
        if self._proxies:
            return
        config = self._pickled_config()
        assignments = [dumps(Assignment(number, envs)) for number, envs in enumerate(self._envs)]
        first_update = self._first_update()
        if self._connection is None:
            self._connect()
        # The proxies must not keep the group alive, so that a collector that is dropped ends its workers.
        group, probe = weakref.proxy(self), _Probe()
        self._driver = Driver(
            self.config,
            ray.put(config),
            self.config.generation + (self._generation << 16),
            ray_cluster.actor_options(self._resources),
            [],
            lambda: group.destination(),
            lambda need: group._answer(need),
            probe,
            functools.partial(_deliver, weakref.ref(self)),
        )
        self._generation += 1
        self._proxies = [self._make_proxy(self._driver, number, own) for number, own in enumerate(assignments)]
        self.statuses = [proxy.status for proxy in self._proxies]
        self._end = weakref.finalize(self, _end, os.getpid(), self._proxies, probe.remove)
        self._send_update(*first_update)
        for proxy in self._proxies:
            proxy.start()

    @interruptible
    def _connect(self) -> None:
        at_once = len(self._envs) if self._make_proxy.runs_beside_others else 1
        with contextlib.ExitStack() as stack:
            stack.enter_context(ray_cluster.connected(self._resources, at_once))
            self._connection = stack.pop_all()

    def configure(self, **changes: Any) -> None:
        super().configure(**changes)
        if self._proxies:
            self._driver.config, self._driver.pickled_config = self.config, ray.put(self._pickled_config())

    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> None:
        self.prepare()
        dumps(arguments)  # What cannot be pickled is refused here.
        for proxy, own in zip(self._proxies, arguments, strict=True):
            proxy.post(method, own)

    def run(self, jobs: Sequence[Job], progress: Callable[[], None] | None = None) -> list[Done]:
        results = super().run(jobs, progress)
        for proxy in self._proxies:
            proxy.check_stored()
        return results

    def start(self) -> None:
        self.submit("run", [(Collect(self.next_id),)] * len(self._envs))

    def stop(self) -> None:
        self._allowance = -1
        for proxy in self._proxies:
            proxy.status[STOP] = 1
            proxy.wake()
        super().stop()

    def allow(self, steps: int) -> None:
        with self._lock:
            self._allowance = max(self._allowance, steps)
            self._share_allowance()

    def _share_allowance(self) -> None:
        """Divide what nobody has been promised yet among the workers that are up, in proportion to their envs."""
        up = [proxy for proxy in self._proxies if proxy.is_up]
        for proxy in self._proxies:
            proxy.status[ALLOWANCE] = max(proxy.status[STEPS], proxy.status[ALLOWANCE] * proxy.is_up)
        spare = self._allowance - sum(status[ALLOWANCE] for status in self.statuses)
        for proxy in up if spare > 0 else ():
            envs = max(1, sum(other.status[NUM_ENVS] for other in up))
            proxy.status[ALLOWANCE] += math.ceil(spare * max(1, proxy.status[NUM_ENVS]) / envs)
            proxy.wake()

    def _send_update(self, update: Update, buffers: Buffers) -> None:
        if self._proxies:
            self._driver.updates = still_needed([*self._driver.updates, (update, ray.put(list(buffers)))])
            for proxy in self._proxies:
                proxy.wake()

    def poll(self, wait: float) -> None:
        if self._allowance >= 0:
            self.allow(self._allowance)  # A lost worker's part goes to the others.
        with contextlib.suppress(queue.Empty):
            while True:
                number, event = _next_event(self._events, wait)
                if isinstance(event, BaseException):
                    raise event
                self._warn(event)
                if event.reply is not None:
                    self._finish(number, event.reply)
                wait = 0

    def request_counters(self, wait: float) -> None:
        return

    def close(self) -> None:
        try:
            if self._proxies and self._make_proxy.runs_beside_others:
                self.call("close")
        finally:
            try:
                self.abort()
            finally:
                if self._connection is not None:
                    self._connection.close()

    def abort(self) -> None:
        if not self._proxies:
            return
        self._proxies, self._done, self._original, self._allowance = [], {}, None, -1
        try:
            self._end()
        finally:
            self._events = queue.SimpleQueue()
            self.next_id += len(self._envs) * (self.steps() + self.num_envs())


@interruptible
def _next_event(events: queue.SimpleQueue[Any], wait: float) -> Any:
    return events.get(timeout=wait)


@interruptible
def _wait_for_ends(proxies: list[Proxy]) -> None:
    while any(proxy.is_running for proxy in proxies):
        time.sleep(0.01)


def _deliver(owner: weakref.ref[RayGroup], number: int, event: Report | BaseException | None) -> None:
    """Called by the proxies. None says that a lost actor's successor counts from the start."""
    if (group := owner()) is None:
        return
    if event is None:
        group._counters[number] = Counters()
    if isinstance(event, Report):
        group._count(number, event.counters)
    if isinstance(event, BaseException) or (event is not None and (event.reply is not None or event.warnings)):
        group._events.put((number, event))


def _end(owner: int, proxies: list[Proxy], clean_up: Callable[[], None]) -> None:
    """End the workers, giving them time to commit and to send their steps."""
    if os.getpid() != owner:
        return
    others = [proxy for proxy in proxies if proxy.is_alive() and proxy is not threading.current_thread()]
    try:
        for proxy in proxies:
            proxy.end(ray_proxy.GRACE_SECONDS)
        _wait_for_ends(others)
    finally:  # A second Ctrl-C ends the grace.
        for proxy in others:
            proxy.end(0)
        for proxy in others:
            proxy.join(ray_proxy.GRACE_SECONDS)
        clean_up()
