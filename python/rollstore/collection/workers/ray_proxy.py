"""The driver's side of one Ray worker: a thread that polls it, stores what it sends, and replaces it when it is lost.

An actor that Ray has given up may still be running. It is never polled again, so what it streams does not count.
Through a shared folder it can still join its share, and so fence off its successor. A result is therefore accepted only
if the dataset holds its steps.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray

from rollstore import _core
from rollstore.collection.envs.status import (
    ALLOWANCE,
    KEPT_STEPS,
    STEPS,
    STOP,
    WorkerStatus,
    env_range,
    new_status,
    place,
)
from rollstore.collection.loop.chunks import Chunk, Replay
from rollstore.collection.loop.output import Lanes, Output, Series, open_output
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import Counters
from rollstore.collection.workers.errors import Failure, WorkerError, name_of
from rollstore.collection.workers.messages import Done, NeedsDataset, Report, WorkerConfig
from rollstore.collection.workers.mirror import Update
from rollstore.collection.workers.pickling import dumps
from rollstore.collection.workers.ray_actor import Chunked, Pace, RayWorker, Response, Streamed, VideoPart
from rollstore.collection.workers.watchdog import SLOW_START_SECONDS, Watchdog
from rollstore.collection.workers.worker import remainder
from rollstore.errors import Fenced
from rollstore.storage.shares import fence

REPORT_SECONDS = 1.0  # Each poll takes about a millisecond of Ray's own, on cores that could be stepping.
CHUNK_SECONDS = 0.1  # A learner is waiting for these.
PACE = Pace(send_seconds=2.0, piece_bytes=16 << 20, backlog_bytes=1 << 30)
GRACE_SECONDS = 10.0  # For a worker that is told to end, to commit its steps and close its envs.
_SOUND_SECONDS = 60.0  # A collector's worker that has run for this long has its retries back.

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
    destination: Callable[[], Any]
    answer: Callable[[Any], Any]
    probe: Callable[[Path], tuple[Path, str] | None]
    deliver: Callable[[int, Report | BaseException | None], None]


class _Lost(Exception):
    pass


class _Ended(Exception):
    pass


class Proxy(threading.Thread):
    """Its `status` counts the steps that have arrived, of all its actors. The group writes `STOP` and `ALLOWANCE`."""

    def __init__(self, driver: Driver, number: int, assignment: bytes) -> None:
        super().__init__(name=f"rollstore-ray-{number}", daemon=True)
        self._driver, self._number, self._assignment = driver, number, assignment
        self.status: WorkerStatus = new_status()
        self.is_up = False
        self.kept_steps: int | None = None  # Of a share that is finished.
        self._calls: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._woken = threading.Event()
        self._call: tuple[str, Any] | None = None
        self._done: Done | None = None
        self._end_at = 0.0
        self._losses = self._attempts = 0
        self._series: Series | None = None
        self._replay: Replay | None = None
        self._host = ""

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
                if self._replay is not None:
                    self._replay.output.close()
        except BaseException as error:
            self._driver.deliver(self._number, error)

    def _run_actor(self) -> bool:
        """Start an actor and serve it. Returns whether it was lost, and another is to take its place."""
        driver, began = self._driver, time.monotonic()
        self._check_connection()
        remote: Any = ray.remote(RayWorker)
        path = [os.path.abspath(entry) for entry in sys.path]
        self._actor = remote.options(**driver.actor_options).remote(self._number, path, PACE)
        self._receiver: _core.Receiver | None = None
        self._is_ended = False
        try:
            self._serve()
        except _Ended:
            pass
        except (ray.exceptions.RayError, Fenced, _Lost) as loss:
            if isinstance(loss, ray.exceptions.RayTaskError):
                raise WorkerError(f"{self._who()} failed: {loss}") from None
            is_sound = not driver.config.once and time.monotonic() - began > _SOUND_SECONDS
            self._losses = 1 if is_sound else self._losses + 1
            if 0 <= int(os.environ.get("RAY_TASK_MAX_RETRIES", 3)) < self._losses and not self._end_at:
                where = place(self.status)
                raise WorkerError(f"{self._who()} was last heard of {where}, and Ray has given it up: {loss}") from None
            if self._replay is not None:
                self._replay.output.cut(self._own_envs())
            driver.deliver(self._number, None)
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
        if self._end_at and self._series is not None and not self._is_ended and self._receiver is None:
            with contextlib.suppress(OSError):  # It may not have died yet.
                fence(self._series.path, self._number)

    def _serve(self) -> None:
        messages, is_waiting = self._open(), False
        watchdog = Watchdog(self._driver.config.options.step_timeout)
        interval = REPORT_SECONDS if self._driver.config.once else CHUNK_SECONDS
        while not self._end_at:
            self._woken.clear()
            messages = self._news() + messages + self._next_call()
            if not messages and (is_waiting or self._call is None):
                if not self._end_at:
                    self._woken.wait()
                continue
            response = self._poll(messages, interval * (self._call is not None))
            messages, is_waiting = self._handle(self._take(response)), response.is_waiting
            if self.kept_steps is not None:
                self._is_ended = True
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
        """Wait for an actor's answer. One that runs once may wait for its turn on the cluster for any time."""
        config, waited = self._driver.config, 0.0
        limit = (config.options.step_timeout or float("inf")) + SLOW_START_SECONDS
        while True:
            self._check_connection()
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return ray.get(reference, timeout=0.2 if starting else 1.0)
            if self._end_at and (starting or time.monotonic() > self._end_at):
                raise _Ended
            is_awaited = self._wait_for_room() if starting else True
            waited = waited + (0.2 if starting else 1.0) if is_awaited else 0.0
            if waited > limit and starting:
                raise WorkerError(f"{self._who()} found no room on the cluster in {limit:.0f} s")
            if waited > limit:  # Native code that hangs with the GIL stops the polls too.
                raise _Lost(f"it has not answered for {limit:.0f} s")

    def _wait_for_room(self) -> bool:
        """Answer the calls that need no actor. Returns whether the learner is waiting for one that does."""
        if self._call is None and not self._calls.empty():
            self._call = self._calls.get()
        if self._call is None or self._driver.config.once:
            return False
        method, arguments = self._call
        request = arguments[0] if method == "run" else None
        needs_no_actor = request.steps == 0 or self.status[STOP] if request else not arguments
        if self._done is not None and needs_no_actor:
            done = self._done._replace(next_id=max(self._done.next_id, request.first_id if request else 0), result=None)
            self._call = None
            self._driver.deliver(self._number, Report(done, Counters(), []))
            return False
        return (
            not request
            or request.asks
            or (request.steps, request.episodes, request.tasks, request.rounds) != (None,) * 4
        )

    def _take(self, response: Response) -> Report:
        """Store what a response carries."""
        report: Report = pickle.loads(response.report)
        steps, payload = self.status[STEPS], response.payload
        self.status[:STOP] = [*response.status[:STEPS], steps, *response.status[STEPS + 1 : STOP]]
        if isinstance(payload, Chunk):
            self._store(payload)
        elif isinstance(payload, VideoPart) and (folder := self._driver.config.video) is not None:
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / payload.name, "ab" if payload.offset else "wb") as file:
                file.write(payload.data)
        elif payload is not None and self._receiver is not None:
            self._receiver.append(payload)
        if self._end_at and payload is not None:
            self._end_at = max(self._end_at, time.monotonic() + GRACE_SECONDS * (self._end_at > time.monotonic()))
        if not self._driver.config.once and self._driver.destination() is not None:
            report.counters.steps = payload.step_count() if isinstance(payload, Chunk) else 0
        self.status[STEPS] += report.counters.steps
        if self._call is not None and self._call[0] == "run" and not self._driver.config.once:
            begun = payload.begun() if isinstance(payload, Chunk) else []
            self._call = (
                "run",
                (remainder(self._call[1][0], report.counters.steps, begun, self._driver.config.workers),),
            )
        self._driver.deliver(self._number, report._replace(reply=None))
        return report

    def _store(self, chunk: Chunk) -> None:
        if self._replay is None:
            into, envs = self._driver.destination(), env_range(self.status)
            self._replay = Replay(Output() if into is None else open_output(into, self._number, envs), len(envs))
        self._replay(chunk)

    def _handle(self, report: Report) -> list[Message]:
        """Act on a reply, and return the messages that answer it."""
        reply = report.reply
        if isinstance(reply, Failure):
            raise Fenced(reply.text) if reply.is_fenced else reply.error(self._who())
        if isinstance(reply, NeedsDataset):
            return [("resume", self._route(self._driver.answer(reply)))]
        if isinstance(reply, Done):
            if self._driver.config.once:
                self._check_share()
                self.kept_steps = self.status[KEPT_STEPS]
            self._call, self._done = None, reply
            self._driver.deliver(self._number, Report(reply, Counters(), []))
            return []
        return [] if reply is None else [("post", "resume", dumps((self._driver.answer(reply),)))]

    def _check_share(self) -> None:
        if self._series is None:
            return
        if self._attempts:  # An attempt that is about to join now loses its name to this one, and inherits everything.
            fence(self._series.path, self._number)
        if _core.committed_steps(self._series.path, self._number) != self.status[KEPT_STEPS]:
            raise Fenced("an earlier attempt has joined its share since")

    def _route(self, into: Any) -> Any:
        """What the actor is told in place of a destination on the driver."""
        if isinstance(into, str):
            return into
        if not self._driver.config.once:
            return Chunked(() if into is None or isinstance(into, Lanes) else into.info, into is not None)
        if into is None:
            return None
        self._series = into
        if (probe := self._driver.probe(into.path)) and self._get(self._actor.can_see.remote(*probe)):
            return into
        self._receiver = _core.Receiver(into.path, self._number)
        return Streamed(self._receiver.history(), into.info)

    def _own_envs(self) -> Any:
        return np.arange(len(env_range(self.status)))

    def _who(self) -> str:
        return name_of(self._number, self.status) + (f" on {self._host}" if self._host else "")
