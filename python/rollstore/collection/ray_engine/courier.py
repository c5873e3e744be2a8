"""The thread of a task that reports to the driver and sends it pieces, so that the stepping loop waits for neither."""

from __future__ import annotations

import threading
import time
from types import TracebackType
from typing import Any, NamedTuple

from rollstore.collection import marks as marking
from rollstore.collection.ray_engine.desk import Warned
from rollstore.collection.ray_engine.mailbox import Line
from rollstore.collection.share import Progress
from rollstore.storage.replica import Replica


class Pace(NamedTuple):
    """How often a task reports and sends, the size of a piece, and the unsent bytes at which it stops stepping."""

    report_seconds: float
    send_seconds: float
    piece_bytes: int
    backlog_bytes: int


class Stopped(Exception):
    """The driver has asked its tasks to end."""


class Courier:
    """A context within which reports and pieces go out, and at whose end the last of them have arrived.

    Attributes:
        replica: Where the share is written, if not into the dataset itself.
        progress: The latest that the share has reported.
    """

    def __init__(self, line: Line, marks: marking.Marks, pace: Pace) -> None:
        self.replica: Replica | None = None
        self.progress: Progress | None = None
        self._line, self._marks, self._pace = line, marks, pace
        self._warned: dict[Warned, None] = {}
        self._warnings_sent = 0
        self._next_report = 0.0
        self._go_on = True
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rollstore-courier", daemon=True)

    def report(self, progress: Progress) -> None:
        """For the stepping loop: waits while the driver is far behind, and raises if the share is to end."""
        self.progress = progress
        while self.replica and self._error is None and self.replica.backlog() > self._pace.backlog_bytes:
            self._wait(0.05)
        if self._error is not None:
            raise self._error
        if not self._go_on:
            raise Stopped

    def warn(
        self, message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        """Stands in for `warnings.showwarning`."""
        self._warned[str(message), category, filename, lineno] = None

    def __enter__(self) -> Courier:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._closing.set()
        self._wait(None)
        if self._error is not None and error is None:
            raise self._error

    def _wait(self, seconds: float | None) -> None:
        """Wait for the thread, which is no hang however long it takes."""
        where, self._marks[marking.WHERE] = self._marks[marking.WHERE], marking.IDLE
        self._thread.join(seconds)
        self._marks[marking.WHERE] = where

    def _run(self) -> None:
        pace = self._pace
        next_send = time.monotonic() + pace.send_seconds
        try:
            while not self._closing.wait(max(0.0, self._next_report - time.monotonic())):
                self._report()
                due = time.monotonic() + pace.report_seconds / 2 >= next_send  # Pieces go with the nearest report.
                if self.replica and (due or self.replica.backlog() >= pace.piece_bytes):
                    next_send = time.monotonic() + pace.send_seconds
                    self._send(self.replica)
            if self.replica:
                self._send(self.replica)
            self._report()
        except Exception as error:
            self._error = error

    def _report(self) -> None:
        self._next_report = time.monotonic() + self._pace.report_seconds
        warned = list(self._warned)[self._warnings_sent :]
        self._warnings_sent += len(warned)
        self._go_on = self._line.ask("report", self.progress, marking.place(self._marks), warned)

    def _send(self, replica: Replica) -> None:
        for piece in replica.pieces(self._pace.piece_bytes):
            self._line.send("piece", piece)
            if time.monotonic() >= self._next_report:
                self._report()
