"""The life of a local worker process."""

from __future__ import annotations

import contextlib
import faulthandler
import mmap
import os
import pickle
import selectors
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle

from rollstore import system
from rollstore.collection.envs.status import HEARTBEAT, IDLE, SIZE, STORING, WHERE, WorkerStatus
from rollstore.collection.workers.server import Server
from rollstore.collection.workers.shared_arrays import SharedArrays
from rollstore.collection.workers.update_memory import UpdateReader

GRACE_SECONDS = 5.0  # For a worker that is told to end, to commit its steps and close its envs.


class _Terminated(BaseException):
    pass


def map_statuses(descriptor: int) -> list[WorkerStatus]:
    """Return every worker's status, from the file that they share."""
    words = memoryview(mmap.mmap(descriptor, 0)).cast("q")
    return [words[start : start + SIZE] for start in range(0, len(words), SIZE)]


def main(link: int, shared: int, updates: int, trace: int, arrays: int, number: int, parent: int) -> NoReturn:
    """Serve the parent.

    The first five are handles: of the connection, the statuses, the memory of the policy's updates, a file for a crash,
    and the memory of rollouts.
    """
    try:
        link, shared, updates, trace, arrays = system.adopt(link, (shared, updates, trace, arrays))
        connection, statuses, sending = Connection(link), map_statuses(shared), threading.Lock()
        rollouts = SharedArrays(arrays)
        faulthandler.enable(trace, all_threads=False)

        def send(reply: Any, *, stack: bool = False, polled: bool = False) -> None:
            if isinstance(getattr(reply, "result", None), dict):
                reply = reply._replace(result=rollouts.dumps(reply.result))
            with sending, contextlib.suppress(OSError):  # Under the lock, counters arrive in the order they were taken.
                connection.send_bytes(cloudpickle.dumps((polled, server.report(reply, stack=stack))))

        server = Server(statuses[number], send, statuses)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends its workers.
        signal.signal(system.END_SIGNAL, _terminate)
        arguments = connection, server, send, UpdateReader(updates), parent
        threading.Thread(target=_listen, args=arguments, daemon=True).start()
        try:
            system.unblock_signals()
            server.serve()
            signal.signal(system.END_SIGNAL, signal.SIG_IGN)
        except _Terminated:  # The steps are safe. If the signal came from outside, the parent should hear of it.
            flush_streams()
            signal.signal(system.END_SIGNAL, signal.SIG_DFL)
            signal.raise_signal(system.END_SIGNAL)
        flush_streams()
    finally:
        os._exit(0)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, broken or closed.
            stream.flush()


def _terminate(number: int, frame: Any) -> None:
    signal.signal(system.END_SIGNAL, signal.SIG_IGN)
    raise _Terminated


def _listen(connection: Connection, server: Server, send: Any, updates: UpdateReader, parent: int) -> None:
    """Pass messages on until the parent hangs up or dies, and then see to it that the process ends."""
    with contextlib.suppress(EOFError, OSError), system.Selector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        while system.is_parent(parent):
            server.status[HEARTBEAT] += 1
            if selector.select(0.1):
                kind, *arguments = pickle.loads(connection.recv_bytes())
                if kind == "poll":
                    send(None, stack=arguments[0], polled=True)
                elif kind == "update":
                    server.mirror.post(arguments[0], updates.read(arguments[1]))
                else:
                    getattr(server, kind)(*arguments)
    server.end()
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if server.status[WHERE] not in (STORING, IDLE):  # It is stuck in a step, and has steps to commit.
            system.signal_main_thread()
    os._exit(1)
