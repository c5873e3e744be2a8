"""The driver's side of one Ray worker: a thread that polls it, stores what it sends, and replaces it if it is lost."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from rollstore import _core
from rollstore.collection.envs.status import (
    ALLOWANCE,
    STEPS,
    STOP,
    WorkerStatus,
    new_status,
    place,
)
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import Counters
from rollstore.collection.workers.errors import Failure, WorkerError, name_of
from rollstore.collection.workers.messages import Done, NeedsDataset, NeedsTasks, Report, WorkerConfig
from rollstore.collection.workers.mirror import Update
from rollstore.collection.workers.pickling import dumps
from rollstore.collection.workers.ray_actor import Pace, RayWorker, Response
from rollstore.collection.workers.watchdog import SLOW_START_SECONDS, Watchdog
from rollstore.errors import Fenced

REPORT_SECONDS = 1.0  # Each poll takes about a millisecond of Ray's own, on cores that could be stepping.
SHIPMENT_SECONDS = 0.1  # A learner is waiting for these.
PACE = Pace(send_seconds=2.0, piece_bytes=16 << 20, backlog_bytes=1 << 30)
GRACE_SECONDS = 10.0  # For a worker that is told to end, to commit its steps and close its envs.

Message = tuple[Any, ...]


@dataclass
class Driver:
    """What a proxy needs of its group.

    Attributes:
        updates: All that a new actor needs of the settings, each with a reference to its buffers.
        probe: Gives a file in the dataset's folder and the token in it, or None if every worker is to stream.
        deliver: Takes a worker's number and a `Report` or an exception.
    """

    config: WorkerConfig
    pickled_config: Any
    generation: int
    actor_options: dict[str, Any]
    updates: list[tuple[Update, Any]]
    destination: Callable[[], Destination]
    answer: Callable[[Any], Any]
    probe: Callable[[Path], tuple[Path, str] | None]
    deliver: Callable[[int, Report | BaseException | None], None]


class _Lost(Exception):
    pass


class _Ended(Exception):
    pass


class Proxy(threading.Thread, ABC):
    """Its `status` counts the steps that have arrived, of all its actors. The group writes `STOP` and `ALLOWANCE`."""

    runs_beside_others: bool
    """Whether all workers of a group need room on the cluster at once, and stay until it closes."""

    def __init__(self, driver: Driver, number: int, assignment: bytes) -> None:
        super().__init__(name=f"rollstore-ray-{number}", daemon=True)
        self._driver, self._number, self._assignment = driver, number, assignment
        self.status: WorkerStatus = new_status()
        self.is_up = False
        self.is_running = True
        self._calls: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._woken = threading.Event()
        self._call: tuple[str, Any] | None = None
        self._done: Done | None = None
        self._end_at = 0.0
        self._losses = self._attempts = 0
        self._host = ""

    @abstractmethod
    def _poll_seconds(self) -> float:
        """How long a poll may wait for the actor to have something to say."""

    @abstractmethod
    def _route(self, into: Destination) -> Any:
        """Return what the actor is told in place of a destination on the driver."""

    @abstractmethod
    def _store(self, payload: Any, report: Report) -> None:
        """Store what a response carries, if anything."""

    @abstractmethod
    def _on_loss(self, seconds: float) -> None:
        """Prepare for the successor of an actor that was lost after so many seconds."""

    def _on_done(self) -> None:
        """Learn that a call is over, before the group does."""

    def _is_awaited(self) -> bool:
        """Whether the caller is waiting for an actor that has found no room yet."""
        return False

    def _close(self) -> None:
        """Let go of what the rows were stored in."""

    def check_stored(self) -> None:
        """Raise unless the dataset holds the steps that the worker has reported."""

    def post(self, method: str, arguments: Any) -> None:
        self._calls.put((method, arguments))
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def end(self, grace: float) -> None:
        self._end_at = time.monotonic() + grace
        self.wake()

    def run(self) -> None:
        try:
            try:
                while not self._end_at and self._run_actor():
                    pass
            finally:
                self._close()
        except BaseException as error:
            self._driver.deliver(self._number, error)
        finally:
            self.is_running = False

    def _run_actor(self) -> bool:
        """Start an actor and serve it. Returns whether it was lost, and another is to take its place."""
        driver, began = self._driver, time.monotonic()
        self._check_connection()
        remote: Any = ray.remote(RayWorker)
        path = [os.path.abspath(entry) for entry in sys.path]
        self._actor = remote.options(**driver.actor_options).remote(self._number, path, PACE)
        self._is_ended = False
        try:
            self._serve()
        except _Ended:
            pass
        except (ray.exceptions.RayError, Fenced, _Lost) as loss:
            if isinstance(loss, ray.exceptions.RayTaskError):
                raise WorkerError(f"{self._who()} failed: {loss}") from None
            self._losses += 1
            self._on_loss(time.monotonic() - began)
            if 0 <= int(os.environ.get("RAY_TASK_MAX_RETRIES", 3)) < self._losses and not self._end_at:
                where = place(self.status)
                raise WorkerError(f"{self._who()} was last heard of {where}, and Ray has given it up: {loss}") from None
            return True
        finally:
            self._stop_actor()
        return False

    def _stop_actor(self) -> None:
        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                if self.is_up:
                    ray.get(self._actor.clean_up.remote(), timeout=2)
            ray.kill(self._actor)
        self.is_up, self._attempts = False, self._attempts + 1

    def _serve(self) -> None:
        messages, is_waiting = self._open(), False
        watchdog = Watchdog(self._driver.config.options.step_timeout)
        interval = self._poll_seconds()
        while not self._end_at:
            self._woken.clear()
            messages = self._news() + messages + self._next_call()
            if not messages and (is_waiting or self._call is None):
                if not self._end_at:
                    self._woken.wait()
                continue
            response = self._poll(messages, interval * (self._call is not None))
            messages, is_waiting = self._handle(self._take(response)), response.is_waiting
            if self._is_ended:
                return
            if self._call is not None and watchdog.is_hung(response.status):
                stack = self._take(self._poll([("stack",)], 0)).stack
                raise watchdog.error(self._who(), self.status, stack)
        while not self._is_ended:
            response = self._poll([("end",)], 0.2)
            self._is_ended = self._take(response).reply is None and response.is_waiting
            if time.monotonic() > self._end_at:
                return

    def _open(self) -> list[Message]:
        """Wait for the actor to start, and return the messages that set it to work."""
        driver = self._driver
        version, self._host = self._get(self._actor.describe.remote(), starting=True)
        if version != _core.__version__:
            expected = f"rollstore {_core.__version__} on {self._host}, as on the driver"
            raise ImportError(f"expected {expected}, got {version}")
        self.is_up = True
        self._steps_before, self._steering = self.status[STEPS], (0, -1)
        self._version_sent = 0
        seeds = Seeds(driver.config.options.seed, driver.config.evaluating)
        # An evaluation stores nothing, so it is run again just as it was.
        stream = seeds, self._number, driver.generation + (0 if driver.config.evaluating else self._attempts)
        opening = "open", stream, driver.pickled_config, self._assignment, self._route(driver.destination())
        return [opening, *([("post", self._call[0], dumps(self._call[1]))] if self._call else [])]

    def _news(self) -> list[Message]:
        """The settings, the allowance and the order to stop, as far as the actor does not have them yet."""
        updates = [pair for pair in self._driver.updates if pair[0].version > self._version_sent]
        if updates:
            self._version_sent = updates[-1][0].version
        allowance, before = self.status[ALLOWANCE], self._steering
        self._steering = self.status[STOP], allowance if allowance < 0 else max(0, allowance - self._steps_before)
        steering = [("steer", *self._steering)] if self._steering != before else []
        return [*(("update", *update) for update in updates), *steering]

    def _next_call(self) -> list[Message]:
        if self._call is not None or self._calls.empty():
            return []
        self._call = self._calls.get()
        # What was changed before the call was made must arrive before it.
        return [*self._news(), ("post", self._call[0], dumps(self._call[1]))]

    def _poll(self, messages: list[Message], seconds: float) -> Response:
        self._check_connection()
        return self._get(self._actor.poll.remote(messages, seconds))  # type: ignore[no-any-return]

    def _check_connection(self) -> None:
        """After `ray.shutdown()`, which also runs at exit, a call would start a new cluster."""
        if not ray.is_initialized():
            raise _Ended if self._end_at else WorkerError(f"{self._who()} is gone: Ray was shut down before it")

    def _get(self, reference: Any, *, starting: bool = False) -> Any:
        """Wait for an actor's answer. One that nobody waits for may wait for its turn on the cluster for any time."""
        config, waited = self._driver.config, 0.0
        limit = (config.options.step_timeout or float("inf")) + SLOW_START_SECONDS
        while True:
            self._check_connection()
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(reference, timeout=0.2 if starting else 1.0)
            if self._end_at and (starting or time.monotonic() > self._end_at):
                raise _Ended
            is_awaited = self._is_awaited() if starting else True
            waited = waited + (0.2 if starting else 1.0) if is_awaited else 0.0
            if waited > limit and starting:
                raise WorkerError(f"{self._who()} found no room on the cluster in {limit:.0f} s")
            if waited > limit:  # Native code that hangs with the GIL stops the polls too.
                raise _Lost(f"it has not answered for {limit:.0f} s")

    def _take(self, response: Response) -> Report:
        """Store what a response carries, and pass its counters on."""
        report: Report = pickle.loads(response.report)
        steps = self.status[STEPS]
        self.status[:STOP] = [*response.status[:STEPS], steps, *response.status[STEPS + 1 : STOP]]
        self._store(response.payload, report)
        self.status[STEPS] += report.counters.steps
        if response.payload is not None and self._end_at > time.monotonic():  # The grace lasts while steps arrive.
            self._end_at = max(self._end_at, time.monotonic() + GRACE_SECONDS)
        self._driver.deliver(self._number, report._replace(reply=None))
        return report

    def _handle(self, report: Report) -> list[Message]:
        """Act on a reply, and return the messages that answer it."""
        reply = report.reply
        if isinstance(reply, Failure):
            raise Fenced(reply.text) if reply.is_fenced else reply.error(self._who())
        if isinstance(reply, NeedsDataset):
            return [("destination", self._route(self._driver.answer(reply)))]
        if isinstance(reply, NeedsTasks):
            return [("post", "answer", dumps((self._driver.answer(reply),)))]
        if isinstance(reply, Done):
            self._on_done()
            self._call, self._done = None, reply
            self._driver.deliver(self._number, Report(reply, Counters(), []))
        return []

    def _who(self) -> str:
        return name_of(self._number, self.status) + (f" on {self._host}" if self._host else "")
