"""Starts a worker process: by a fork where that is safe, and otherwise as a new interpreter.

A fork takes milliseconds, where a new interpreter takes seconds to import torch. But a child inherits
no threads, and hangs on any lock that one of them held. So the rule is to fork only a process with a single
thread, which also rules out one that has touched CUDA, JAX or EnvPool. The user's script is never run again.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

from rollstore import _core
from rollstore.collection.processes import worker

_BOOT = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from rollstore.collection.processes.worker import main; main(*arguments)"
)
_OPENBLAS = ("libopenblas", "libscipy_openblas")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Child:
    """A process that runs `worker.main`."""

    def __init__(self, descriptor: int, folder: Path, number: int, *, fork: bool) -> None:
        arguments = descriptor, str(folder), number, os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._code: int | None = None
        # Ctrl-C goes to the whole process group. The child starts deaf to it, and leaves it to the parent.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            if fork:
                self.pid = _fork(*arguments)
            else:
                command = [sys.executable, "-c", _BOOT, json.dumps([[str(entry) for entry in sys.path], arguments])]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], env=os.environ | _ONE_THREAD
                )
                self.pid = self._process.pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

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

    def send_signal(self, number: int) -> None:
        """Signal the process, unless it has ended."""
        if self.exit_code() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def can_fork() -> bool:
    """Whether this process has one thread, once our idle pool and those of OpenMP and OpenBLAS have been let go."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    files = _mapped_files()
    if any(file.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri")) for file in files):
        return False
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return False
    for file in files:  # Both libraries start their pools again when they next need them.
        name = os.path.basename(file)
        with contextlib.suppress(OSError, AttributeError):
            if name.startswith("libgomp"):
                ctypes.CDLL(file).omp_pause_resource_all(1)
            elif name.startswith(_OPENBLAS):
                ctypes.CDLL(file).blas_thread_shutdown_()
    _core.dismiss_helpers()
    for _ in range(10):
        if len(os.listdir("/proc/self/task")) == 1:
            return True
        time.sleep(0.002)  # A thread that was joined takes a moment to go.
    return False


def _mapped_files() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return {line[line.index("/") :].rstrip("\n") for line in maps if "/" in line}


def _fork(descriptor: int, folder: str, number: int, parent: int) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    try:
        gc.freeze()  # The parent's garbage, such as its temporary folders, is not ours to finalize.
        os.environ.update(_ONE_THREAD)
        for file in _mapped_files():  # OpenBLAS has read its variable already.
            if os.path.basename(file).startswith(_OPENBLAS):
                with contextlib.suppress(OSError, ValueError):
                    ctypes.c_int.in_dll(ctypes.CDLL(file), "blas_cpu_number").value = 1
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()  # Or envs that use the global generator would be alike in all workers.
        worker.main(descriptor, folder, number, parent)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
