"""Workers in processes on this machine."""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from rollstore import interrupts, system
from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import SIZE, STEPS, STOP, UPDATED, new_status, place
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.new_dataset import NewDataset
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import Counters
from rollstore.collection.workers.child import GRACE_SECONDS, map_statuses
from rollstore.collection.workers.errors import Failure, WorkerError, name_of
from rollstore.collection.workers.fork import Process, forking
from rollstore.collection.workers.group import POLL_SECONDS
from rollstore.collection.workers.jobs import Collect
from rollstore.collection.workers.messages import Assignment, Done, Report, WorkerConfig
from rollstore.collection.workers.mirror import Buffers, Update
from rollstore.collection.workers.pickling import dumps
from rollstore.collection.workers.remote import RemoteGroup
from rollstore.collection.workers.shared_arrays import Shared, SharedArrays
from rollstore.collection.workers.update_memory import UpdateMemory
from rollstore.collection.workers.watchdog import SLOW_START_SECONDS, Watchdog
from rollstore.interrupts import deferred, interruptible

_REPORT_SECONDS = 1.0  # How often running workers are asked for their warnings and counters.


class _Link:
    """The parent's end of one worker.

    Attributes:
        is_polled: It has been asked for a report, and has not answered yet.
    """

    def __init__(self, shared: tuple[int, int], number: int, timeout: float | None, *, fork: bool) -> None:
        self._socket, theirs = system.socket_pair()
        self._trace, self._file = system.anonymous_file(), system.anonymous_file()
        self.rollouts = SharedArrays(self._file.fileno())
        with theirs:
            self.process = Process(theirs, (*shared, self._trace.fileno(), self._file.fileno()), number, fork=fork)
        self.connection = Connection(socket.dup(self._socket.fileno()))
        self.watchdog, self.is_polled = Watchdog(timeout), False
        self.limit_waits(timeout and timeout + SLOW_START_SECONDS)

    def limit_waits(self, seconds: float | None) -> None:
        """A worker may be stopped in the middle of a message."""
        system.limit_waits(self._socket, seconds)

    @interruptible
    def send(self, message: Any) -> None:
        self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    @interruptible
    def receive(self) -> bytes:
        return self.connection.recv_bytes()

    def crash(self) -> str:
        """The stack at which the process crashed, if it did."""
        return system.read_at(self._trace.fileno(), 1 << 16, 0).decode(errors="replace")

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):  # Closing would not do, as later children have the descriptor too.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self.connection.close()
        self._trace.close()
        self._file.close()


class ProcessGroup(RemoteGroup):
    """No thread is involved here: reports are handled, and failures raised, while the caller is in `poll`."""

    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Destination | NewDataset) -> None:
        super().__init__(config, envs, into)
        self.statuses = [new_status() for _ in envs]
        self._links: list[_Link] = []
        self._counted = 0
        self._checked = self._reported = time.monotonic()

    def prepare(self) -> None:
        if self._links:
            return
        config, into = self._pickled_config(), dumps(self.destination())
        assignments = [dumps(Assignment(number, envs)) for number, envs in enumerate(self._envs)]
        first_update = self._first_update()
        self._end = weakref.finalize(self, _end, os.getpid(), self._links)
        self._selector, self._counted = system.Selector(), 0
        with deferred(), system.anonymous_file() as file, forking() as fork:
            file.write(struct.pack(f"{SIZE}q", *new_status()) * len(self._envs))
            file.flush()
            self.statuses = map_statuses(file.fileno())
            self._updates = UpdateMemory()
            shared = file.fileno(), self._updates.fileno()
            for number in range(len(self._envs)):
                self._links.append(_Link(shared, number, self.config.options.step_timeout, fork=fork))
                self._selector.register(self._links[number].connection, selectors.EVENT_READ, number)
        seeds, generation = Seeds(self.config.options.seed, self.config.evaluating), self.config.generation
        generation, self._generation = generation + self._generation, self._generation + 1
        self._send_update(*first_update)
        for number, own in enumerate(assignments):
            self._send(number, "post", "open", ((seeds, number, generation), config, own, into))

    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> None:
        self.prepare()
        for number, pickled in enumerate([dumps(own) for own in arguments]):
            self._send(number, "post", method, pickled)
        self._reported = time.monotonic()

    def start(self) -> None:
        self.submit("run", [(Collect(self.next_id),)] * len(self._envs))
        # A first step needs a dataset to be created, and later nobody may be listening.
        while isinstance(self._into, NewDataset) and not all(status[STEPS] for status in self.statuses):
            interrupts.deliver()
            self.poll(0.01)

    def _send_update(self, update: Update, buffers: Buffers) -> None:
        stored = self._updates.store(update.version, buffers, min(status[UPDATED] for status in self.statuses))
        for number in range(len(self._links)):
            self._send(number, "update", update, stored)

    def _send(self, number: int, *message: Any) -> None:
        link = self._links[number]
        while link.is_polled:  # It may be writing a long report, and would not read meanwhile.
            self._handle(POLL_SECONDS)
        try:
            link.send(message)
        except system.TIMEOUTS:
            raise self._hang(number) from None
        except OSError:
            while True:  # Its last words, or else its silence, will raise.
                self._receive(number)

    def poll(self, wait: float) -> None:
        self._handle(wait)
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self.request_counters(0)

    def request_counters(self, wait: float) -> None:
        self._reported = time.monotonic()
        for number, link in enumerate(self._links):
            if number not in self._done and not link.is_polled:
                self._send(number, "poll", False)
                link.is_polled = True
        while any(link.is_polled for link in self._links) and (left := self._reported + wait - time.monotonic()) > 0:
            self._handle(left)

    def _handle(self, wait: float) -> None:
        for key, _ in _select(self._selector, wait):
            self._receive(key.data)
        if time.monotonic() - self._checked >= POLL_SECONDS:
            self._checked = time.monotonic()
            for number, link in enumerate(self._links):
                if number in self._done:
                    continue
                # A child of its own may be holding the connection open.
                if link.process.exit_code() is not None and not self._has_message(number):
                    raise self._death(number)
                if link.watchdog.is_hung(self.statuses[number]):
                    raise self._hang(number)

    def _has_message(self, number: int) -> bool:
        return any(key.data == number for key, _ in self._selector.select(0))

    def _read(self, number: int) -> Report:
        link = self._links[number]
        try:
            polled, report = pickle.loads(link.receive())
        except system.TIMEOUTS:
            raise link.watchdog.error(self._name(number), self.statuses[number], "") from None
        except (EOFError, OSError):
            raise self._death(number) from None
        link.is_polled &= not polled
        self._counted += report.counters.steps
        self._count(number, report.counters)
        return report  # type: ignore[no-any-return]

    def _receive(self, number: int) -> None:
        report = self._read(number)
        self._warn(report)
        if isinstance(report.reply, Failure):
            raise report.reply.error(self._name(number))
        if isinstance(report.reply, Done):
            self._links[number].limit_waits(self.config.options.step_timeout)
            result = report.reply.result
            result = self._links[number].rollouts.loads(result) if isinstance(result, Shared) else result
            self._finish(number, report.reply._replace(result=result))
        elif report.reply is not None:
            self._send(number, "post", "answer", dumps((self._answer(report.reply),)))

    def _hang(self, number: int) -> WorkerError:
        link, stack = self._links[number], ""
        link.limit_waits(1)
        with contextlib.suppress(OSError, WorkerError):
            link.send(("poll", True))
            while not stack:
                stack = self._read(number).stack
        if not stack:  # It is stopped, or stuck with the GIL, and cannot commit anything.
            link.process.kill()
        return link.watchdog.error(self._name(number), self.statuses[number], stack)

    def _death(self, number: int) -> WorkerError:
        code = self._links[number].process.exit_code(wait=2.0)
        how, may_lack_memory = ("closed its connection", False) if code is None else system.how_it_ended(code)
        hint = ", perhaps for want of memory" if may_lack_memory else ""
        crash = self._links[number].crash()
        return WorkerError(f"{self._name(number)} {how} {place(self.statuses[number])}{hint}.\n\n{crash}".rstrip())

    def _name(self, number: int) -> str:
        return name_of(number, self.statuses[number])

    def close(self) -> None:
        try:
            if self._links:
                self.call("close")
        finally:
            self.abort()

    def abort(self) -> None:
        if not self._links:
            return
        self._links, self._done, self._original = [], {}, None
        try:
            for status in self.statuses:
                status[STOP] = 1
            self._end()
        finally:
            self._count(0, Counters(self.steps() - self._counted))
            self.next_id += len(self._envs) * (self.steps() + self.num_envs())


@interruptible
def _select(selector: selectors.BaseSelector, wait: float) -> list[Any]:
    return selector.select(wait)


def _end(owner: int, links: list[_Link]) -> None:
    """End the workers, giving them time to commit their steps."""
    if os.getpid() != owner:
        return
    with deferred():  # Ctrl-C must not end a worker that has steps to commit.
        for link in links:
            link.hang_up()
        deadline = time.monotonic() + GRACE_SECONDS
        for link in links:
            link.process.exit_code(wait=deadline - time.monotonic())
        for link in links:
            link.process.kill()
        for link in links:
            link.process.exit_code(wait=GRACE_SECONDS)
