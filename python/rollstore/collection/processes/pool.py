"""The parent's side of a group of workers."""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import shutil
import signal
import socket
import struct
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rollstore.collection import marks
from rollstore.collection.processes.errors import WorkerError
from rollstore.collection.processes.launch import Child, can_fork
from rollstore.collection.processes.shipping import dumps
from rollstore.collection.processes.worker import GRACE_SECONDS, Link, map_marks
from rollstore.collection.stalls import Stall

_CHECK_SECONDS = 0.1


class Pool:
    """Runs ``function(link, common, own)`` in one process for each of `own`.

    No thread is involved: messages are handled, and failures raised, while the caller is in `poll`.

    Args:
        handlers: By kind of message, a function of the worker's number and the message's value.
        timeout: The seconds after which a worker that is stuck in one place counts as hung.
    """

    def __init__(
        self,
        function: Callable[[Link, Any, Any], None],
        common: Any,
        own: Sequence[Any],
        handlers: Mapping[str, Callable[[int, Any], Any]],
        timeout: float | None,
    ) -> None:
        shared, messages = dumps((function, common)), [dumps(each) for each in own]
        self._handlers = handlers
        self._folder = Path(tempfile.mkdtemp(prefix="rollstore-"))
        self._children: list[Child] = []
        self._connections: list[Connection] = []
        self._finalizer = weakref.finalize(self, _end, os.getpid(), self._children, self._connections, self._folder)
        self._selector = selectors.PollSelector()
        self._results: dict[int, Any] = {}
        self._warned: set[Any] = set()
        self._stalls = [Stall(timeout) for _ in own]
        self._checked = time.monotonic()
        try:
            (self._folder / "marks").write_bytes(struct.pack(f"{marks.SIZE}q", *marks.private()) * len(own))
            self.marks = map_marks(self._folder)
            fork = can_fork()
            for number in range(len(own)):
                self._launch(number, fork)
            for number, message in enumerate(messages):
                self.send_pickled(number, shared)
                self.send_pickled(number, message)
        except BaseException:
            self.close()
            raise

    def _launch(self, number: int, fork: bool) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # Whatever default timeout the program has set.
            self._children.append(Child(theirs.fileno(), self._folder, number, fork=fork))
            self._connections.append(Connection(ours.detach()))
        self._selector.register(self._connections[number], selectors.EVENT_READ, number)

    def send(self, number: int, value: Any) -> None:
        """Send a value to a worker that is waiting for one."""
        self.send_pickled(number, dumps(value))

    def publish(self, content: bytes) -> None:
        """Leave `content` for all workers to read when they like. They get all of it or all of the last."""
        (self._folder / "draft").write_bytes(content)
        os.replace(self._folder / "draft", self._folder / "published")

    def results(self) -> list[Any]:
        """Wait until every worker has sent a result, and return them in order."""
        while len(self._results) < len(self._children):
            self.poll(_CHECK_SECONDS)
        return [self._results.pop(number) for number in range(len(self._children))]

    def poll(self, wait: float = 0.0) -> None:
        """Handle the messages that arrive within `wait` seconds, and raise if a worker has failed."""
        for key, _ in self._selector.select(wait):
            self._receive(key.data)
        if (elapsed := time.monotonic() - self._checked) >= _CHECK_SECONDS:
            self._checked += elapsed
            for number in range(len(self._children)):
                self._check(number, elapsed)

    def close(self) -> None:
        """End the workers, giving them time to commit their steps. Safe to call twice."""
        self._finalizer()

    def send_pickled(self, number: int, message: bytes) -> None:
        """Like `send`, for what `dumps` returned."""
        try:
            self._connections[number].send_bytes(message)
        except OSError:
            self._results.pop(number, None)
            while True:  # Its last words, or else its silence, will raise.
                self._receive(number)

    def _receive(self, number: int) -> None:
        try:
            message = self._connections[number].recv_bytes()
        except (EOFError, OSError):
            if number not in self._results:
                raise self._death(number) from None
            self._selector.unregister(self._connections[number])
            return
        kind, value, answer = pickle.loads(message)
        if kind == "result":
            self._results[number] = value
        elif kind == "failure":
            raise value[0].error(self._name(number), value[1])
        elif kind == "warning":
            if value not in self._warned:
                self._warned.add(value)
                warnings.warn_explicit(*value)
        else:
            reply = self._handlers[kind](number, value)
            if answer:
                self.send(number, reply)

    def _check(self, number: int, elapsed: float) -> None:
        if number in self._results:
            return
        if self._children[number].exit_code() is not None:  # A child of its own may be holding the connection open.
            if not self._connections[number].poll():
                raise self._death(number)
            return
        if self._stalls[number].is_too_long(self.marks[number], elapsed):
            seconds = self._stalls[number].seconds
            self._children[number].send_signal(signal.SIGUSR1)
            time.sleep(0.2)
            raise WorkerError(
                f"{self._name(number)} timed out {marks.place(self.marks[number])}: it hung for {seconds:.1f} s. "
                f"If that is normal, pass a greater step_timeout, or None.{self._trace(number)}"
            )

    def _death(self, number: int) -> WorkerError:
        code = self._children[number].exit_code(wait=2.0)
        if code is None:
            how = "closed its connection"
        elif code >= 0:
            how = f"exited with code {code}"
        else:
            name = next((known.name for known in signal.Signals if known == -code), "unnamed")
            how = f"was killed by signal {-code} ({name})"
        hint = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
        return WorkerError(f"{self._name(number)} {how} {marks.place(self.marks[number])}{hint}.{self._trace(number)}")

    def _name(self, number: int) -> str:
        first, count = self.marks[number][marks.FIRST_ENV], self.marks[number][marks.NUM_ENVS]
        return f"worker {number}" + (f" (envs {first} to {first + count - 1})" if count > 1 else "")

    def _trace(self, number: int) -> str:
        file = self._folder / f"trace-{number}"
        text = file.read_text(errors="replace") if file.exists() else ""
        return f"\n\n{text}" if text else ""


def _end(owner: int, children: list[Child], connections: list[Connection], folder: Path) -> None:
    if os.getpid() != owner:
        return
    try:
        for child in children:
            child.send_signal(signal.SIGTERM)
        for connection in connections:
            connection.close()
        deadline = time.monotonic() + GRACE_SECONDS
        for child in children:
            child.exit_code(wait=deadline - time.monotonic())
    finally:  # A second Ctrl-C ends the grace.
        for child in children:
            child.send_signal(signal.SIGKILL)
        for child in children:
            with contextlib.suppress(KeyboardInterrupt):
                child.exit_code(wait=GRACE_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
