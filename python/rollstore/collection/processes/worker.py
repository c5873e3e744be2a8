"""The life of a worker process, and its link to the parent."""

from __future__ import annotations

import contextlib
import faulthandler
import mmap
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from rollstore.collection import marks
from rollstore.collection.processes.errors import Failure

GRACE_SECONDS = 5.0  # For a worker that is told to end, to commit its steps and close its envs.


def map_marks(folder: Path) -> list[marks.Marks]:
    """Return every worker's marks, which lie in a file in the pool's folder."""
    with open(folder / "marks", "r+b") as file:
        words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    return [words[start : start + marks.SIZE] for start in range(0, len(words), marks.SIZE)]


class Link:
    """A worker's end of its connection.

    Attributes:
        marks: This worker's marks.
        all_marks: Every worker's.
    """

    def __init__(self, descriptor: int, folder: Path, number: int) -> None:
        self._connection = Connection(descriptor)
        self._sending = threading.RLock()  # An env's own thread may warn.
        self._folder = folder
        self.all_marks = map_marks(folder)
        self.marks = self.all_marks[number]

    def tell(self, kind: str, value: Any) -> None:
        """Send a message to the parent's handler of this kind."""
        self._send(kind, value, answer=False)

    def ask(self, kind: str, value: Any = None) -> Any:
        """Send a message, and return what the parent's handler returned."""
        self._send(kind, value, answer=True)
        return self.receive()

    def finish(self, result: Any) -> None:
        """Send the result that the parent is waiting for."""
        self.marks[marks.WHERE] = marks.IDLE
        self.tell("result", result)

    def receive(self) -> Any:
        """Wait for the parent's next message."""
        where, self.marks[marks.WHERE] = self.marks[marks.WHERE], marks.IDLE
        message = self._connection.recv_bytes()
        self.marks[marks.WHERE] = marks.STARTING  # Unpickling may import.
        value = pickle.loads(message)
        self.marks[marks.WHERE] = where
        return value

    def published(self) -> bytes:
        """Return what the parent last published to all workers."""
        return (self._folder / "published").read_bytes()

    def _send(self, kind: str, value: Any, *, answer: bool) -> None:
        from rollstore.collection.processes.shipping import dumps

        message = dumps((kind, value, answer))
        with self._sending:
            self._connection.send_bytes(message)


class _Terminated(BaseException):
    pass


def main(descriptor: int, folder: str, number: int, parent: int) -> NoReturn:
    """Run the function that the parent sends, and report how it fails."""
    os.set_inheritable(descriptor, False)
    link = Link(descriptor, Path(folder), number)
    trace = open(Path(folder) / f"trace-{number}", "w")  # noqa: SIM115
    faulthandler.enable(trace, all_threads=False)
    faulthandler.register(signal.SIGUSR1, trace, all_threads=False)
    warnings.showwarning = lambda message, category, file, line, *_: link.tell(
        "warning", (str(message), category, file, line)
    )
    threading.Thread(target=_end_with_parent, args=(parent, folder), daemon=True).start()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _terminate)
    terminated = False
    try:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
            _use_one_thread()
            function, common = link.receive()
            own = link.receive()
            _use_one_thread()
            function(link, common, own)
        except _Terminated:
            terminated = True
        except BaseException as error:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with contextlib.suppress(OSError):
                link.tell("failure", (Failure.of(error), marks.place(link.marks)))
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)
        sys.stdout.flush()
        sys.stderr.flush()
        if terminated:  # The steps are safe. If the signal was not the parent's, it should hear of it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
    finally:
        os._exit(0)


def _use_one_thread() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def _terminate(number: int, frame: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def _end_with_parent(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
