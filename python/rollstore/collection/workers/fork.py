"""Starts a worker process: by a fork where that is safe, and otherwise as a new interpreter.

A fork takes milliseconds, where a new interpreter takes seconds to import torch. But a child inherits
no threads, and hangs on any lock that one of them held. So the rule is to fork only a process with no other
threads than rollstore's own, which rules out one that has touched CUDA, JAX or EnvPool. Our Python threads rest
meanwhile, and the core's are safe in any fork, as a `DataLoader` needs. The user's script is never run again.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from threadpoolctl import ThreadpoolController

from rollstore import _core, system
from rollstore.collection.own_threads import OWN_THREADS
from rollstore.collection.workers import child

# The first import comes only after the path is the parent's, so that nothing in the working folder is run.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[8:]; "
    "from rollstore.collection.workers.child import main; main(*map(int, sys.argv[1:8]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# As Linux shortens their names. A thread that one of them starts has its name.
_CORE_THREADS = (b"rollstore-block", b"rollstore-commi", b"rollstore-copy", b"rollstore-encod", b"rollstore-prefe")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri")


class Process:
    """A process that runs `child.main`."""

    def __init__(self, link: socket.socket, files: Sequence[int], number: int, *, fork: bool) -> None:
        handles = [system.handle_of(file) for file in files]
        arguments = (link.fileno(), *handles, number, os.getpid())
        self._process: subprocess.Popen[bytes] | None = None
        self._code: int | None = None
        with system.signals_blocked():
            if fork:
                self.pid = _fork(arguments)
            else:
                command = ["-c", _BOOT, *map(str, arguments), *map(str, sys.path)]
                self._process = system.start_python(command, link, handles, os.environ | _ONE_THREAD)
                self.pid = self._process.pid

    def exit_code(self, wait: float = 0.0) -> int | None:
        """Return the exit code, which is minus the signal for a killed process, or None if it still runs."""
        deadline = time.monotonic() + wait
        while self._code is None:
            if self._process is not None:
                self._code = self._process.poll()
            else:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                    self._code = os.waitstatus_to_exitcode(status) if pid else None
                except ChildProcessError:  # The user's program reaps children itself.
                    self._code = 0
            if self._code is not None or time.monotonic() >= deadline:
                break
            time.sleep(0.001)
        return self._code

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
        elif self.exit_code() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def forking() -> Iterator[bool]:
    """Yield whether this process can fork now. If so, its children inherit thread pools of one thread."""
    if not _core.MAY_FORK or _has_used_a_gpu():
        yield False
        return
    with OWN_THREADS.at_rest() as resting:
        harmless = {thread.native_id for thread in (*resting, threading.current_thread())}
        if not all(_is_harmless(thread.native_id, harmless) for thread in threading.enumerate()):
            yield False
            return
        pools = ThreadpoolController()
        with pools.limit(limits=1):
            _end_threads_of(pools)
            yield _has_only(harmless)


def _end_threads_of(pools: ThreadpoolController) -> None:
    """All of them start their threads again when they next need them."""
    for pool in pools.lib_controllers:
        with contextlib.suppress(AttributeError):
            if pool.prefix == "libgomp":
                ctypes.CDLL(pool.filepath).omp_pause_resource_all(1)
            elif pool.internal_api == "openblas":
                ctypes.CDLL(pool.filepath).blas_thread_shutdown_()


def _has_used_a_gpu() -> bool:
    files = (os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd"))
    return any(file.startswith(_GPU_DEVICES) for file in files)


def _has_only(harmless: set[int | None]) -> bool:
    for _ in range(10):
        if all(_is_harmless(int(thread), harmless) for thread in os.listdir("/proc/self/task")):
            return True
        time.sleep(0.002)  # A thread that was joined takes a moment to go, and a new one to take its name.
    return False


def _is_harmless(thread: int | None, harmless: set[int | None]) -> bool:
    """Whether it is one of those, or one of the core's, or has ended."""
    try:
        return thread in harmless or Path(f"/proc/self/task/{thread}/comm").read_bytes().startswith(_CORE_THREADS)
    except (FileNotFoundError, ProcessLookupError):
        return True


def _fork(arguments: tuple[int, ...]) -> int:
    child.flush_streams()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        pid = os.fork()
    if pid:
        return pid
    try:
        gc.freeze()  # The parent's garbage, such as its temporary folders, is not ours to finalize.
        os.environ.update(_ONE_THREAD)
        child.main(*arguments)
    finally:
        os._exit(1)
