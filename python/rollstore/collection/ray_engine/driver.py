"""The engine itself: submits a task for each share, and answers their letters until all have finished."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from types import FrameType
from typing import Any

import ray

from rollstore import _core
from rollstore.collection.layout import Layout
from rollstore.collection.processes.errors import WorkerError
from rollstore.collection.processes.shipping import dumps
from rollstore.collection.ray_engine import cluster, task
from rollstore.collection.ray_engine.courier import Pace
from rollstore.collection.ray_engine.desk import Desk, Slot
from rollstore.collection.ray_engine.mailbox import Answers, Dismissed, Letter, new_address
from rollstore.collection.share import Job, Progress, Result, Share
from rollstore.storage.replica import Receiver

REPORT_SECONDS = 1.0  # Each report takes some milliseconds of Ray's own, on cores that could be stepping.
SEND_SECONDS = 2.0  # Each piece costs the driver a few syncs, however small it is.
PIECE_BYTES = 16 << 20
BACKLOG_BYTES = 1 << 30
GRACE_SECONDS = 10.0  # For tasks that are told to end, to commit their steps and close their envs.
_WRITERS = 8  # The pieces that are fetched, checked and synced at once.


def run(
    wanted: Mapping[str, float],
    job: Job,
    shares: Sequence[Share],
    path: Path | None,
    *,
    create: Callable[[Layout], None],
    report: Callable[[int, Progress], None],
) -> list[Result]:
    """The `Engine` whose workers each ask for the resources `wanted`."""
    common, own = dumps(job), [dumps(share) for share in shares]
    pace = Pace(REPORT_SECONDS, SEND_SECONDS, PIECE_BYTES, BACKLOG_BYTES)
    brief = task.Brief(_core.__version__, [os.path.abspath(entry) for entry in sys.path], path is not None, pace)
    stream = os.environ.get("ROLLSTORE_RAY_STREAM", "0") not in ("", "0")
    desk = Desk(len(shares), path, job.video, create, report, stream=stream)
    with cluster.connected(wanted), contextlib.closing(desk):
        running = _Run(desk)
        with running.interrupts_queued(), contextlib.closing(running):
            running.submit(cluster.task_options(wanted), brief, common, own)
            running.serve()
        return desk.results()


class _Run:
    """Other threads only queue events, so the user's callbacks and all errors are in the caller's thread."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tasks: dict[int, Any] = {}  # Those that have not ended.
        self._watched: set[Future[Any]] = set()
        self._letters: collections.deque[tuple[int, Letter]] = collections.deque()
        self._answers: Answers = {}
        self._writers = ThreadPoolExecutor(_WRITERS, "rollstore-receive")
        self._last_piece = 0.0
        self._open, self._listening = True, False
        self._address = new_address()

    @contextlib.contextmanager
    def interrupts_queued(self) -> Iterator[None]:
        """Make Ctrl-C an event too. Raised just anywhere, it could lose the letters by which tasks are stopped."""
        usual = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(usual):
            yield
            return
        pending: list[tuple[int, FrameType | None]] = []

        def deliver() -> None:
            if pending:
                usual(*pending.pop())

        def postpone(number: int, frame: FrameType | None) -> None:
            pending.append((number, frame))
            self._events.put(deliver)

        signal.signal(signal.SIGINT, postpone)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
        deliver()

    def submit(self, options: Mapping[str, Any], brief: task.Brief, common: bytes, own: Sequence[bytes]) -> None:
        function = ray.remote(task.work).options(**options, retry_exceptions=[Dismissed])
        job = ray.put(common)
        for number, share in enumerate(own):
            self._tasks[number] = reference = function.remote(self._address, brief, job, number, share)
            self._when_done(reference.future(), functools.partial(self._ended, number))

    def serve(self) -> None:
        while self._desk.unfinished:
            self._turn()

    def close(self) -> None:
        """Stop the tasks that are left, keeping what they have collected."""
        self._desk.stopping = True
        try:
            for number, reference in self._tasks.items():
                if not self._desk.slots[number].attempts:
                    ray.cancel(reference, force=True)
            began = time.monotonic()
            while self._open and self._tasks and time.monotonic() < max(began, self._last_piece) + GRACE_SECONDS:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._turn()
        finally:  # A second Ctrl-C ends the grace.
            self._open = False
            for reference in self._tasks.values():
                ray.cancel(reference, force=True)
            self._address.actor.close.remote(self._address.run)
            self._writers.shutdown(cancel_futures=True)
            for slot in self._desk.slots:
                if slot.result is None and (slot.attempts > 1 or (slot.attempts and slot.number in self._tasks)):
                    with contextlib.suppress(OSError):
                        self._desk.fence(slot)
            # Ray must not be shut down under its own callbacks.
            wait([future for future in self._watched if not future.done()], GRACE_SECONDS)

    def _turn(self) -> None:
        actor, run = self._address
        while self._letters:
            self._read(*self._letters.popleft())
        if not self._listening:
            answers, self._answers, self._listening = self._answers, {}, True
            self._when_done(actor.take.remote(run, answers).future(), self._delivered)
        elif self._answers and self._events.empty():
            answers, self._answers = self._answers, {}
            actor.answer.remote(run, answers)
        try:
            event = self._events.get(timeout=0.2)
        except queue.Empty:
            return
        event()

    def _when_done(self, future: Future[Any], then: Callable[[Future[Any]], None]) -> None:
        def event() -> None:
            self._watched.discard(future)
            then(future)

        self._watched.add(future)
        future.add_done_callback(lambda _: self._events.put(event))

    def _delivered(self, letters: Future[list[tuple[int, Letter]]]) -> None:
        if (error := letters.exception()) is not None:
            self._open = False
            raise WorkerError(f"Ray lost the actor through which the workers report: {error}")
        self._letters.extend(letters.result())
        self._listening = False

    def _read(self, ticket: int, letter: Letter) -> None:
        self._answers[ticket] = None
        with contextlib.suppress(Dismissed):
            slot = self._desk.slot_of(letter.share, letter.sender, letter.kind)
            if letter.kind == "piece":
                storing = self._writers.submit(self._store, slot, self._desk.receiver(slot), letter.body)
                self._when_done(storing, functools.partial(self._stored, ticket))
                del self._answers[ticket]
            else:
                self._answers[ticket] = pickle.dumps(getattr(self._desk, letter.kind)(slot, *pickle.loads(letter.body)))

    def _store(self, slot: Slot, receiver: Receiver, reference: Any) -> None:
        while self._open and slot.receiver is receiver:
            try:
                piece = ray.get(reference, timeout=1)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError:  # It was lost with its worker.
                break
            receiver.append(piece)
            return
        raise Dismissed

    def _stored(self, ticket: int, storing: Future[None]) -> None:
        self._answers[ticket] = None
        with contextlib.suppress(Dismissed):
            storing.result()
            self._answers[ticket], self._last_piece = pickle.dumps(None), time.monotonic()

    def _ended(self, number: int, outcome: Future[None]) -> None:
        del self._tasks[number]
        slot = self._desk.slots[number]
        if slot.result is None:
            reason = outcome.exception() or "it ended without a result"
            raise WorkerError(f"worker {number} was last heard of {slot.place}, and Ray has given it up: {reason}")
