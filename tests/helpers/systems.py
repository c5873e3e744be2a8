"""How tests start, kill and interrupt processes on each system, and which tests a system cannot run."""

import itertools
import multiprocessing
import os
import signal
import sys

import psutil
import pytest

from rollstore import _core

WINDOWS = sys.platform == "win32"
METHOD = "fork" if sys.platform == "linux" else "spawn"
PROCESSES = multiprocessing.get_context(METHOD)
# The exit codes of a process that was killed: on Windows, by multiprocessing or by psutil.
KILLED = (-signal.SIGTERM, signal.SIGTERM) if WINDOWS else (-signal.SIGKILL,)

unix_only = pytest.mark.skipif(
    WINDOWS, reason="it needs what Windows lacks, such as signals, or deleting a mapped file"
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc or a namespace")
not_portable = pytest.mark.skipif(not _core.MAY_FORK, reason="it needs calls that only the build for Linux makes")
METHODS = [pytest.param("fork", marks=linux_only), "spawn", pytest.param("forkserver", marks=unix_only)]


def die():
    psutil.Process().kill()


def ctrl_c():
    """On Windows, os.kill would end the process."""
    signal.raise_signal(signal.SIGINT) if WINDOWS else os.kill(os.getpid(), signal.SIGINT)


def overwrite(file, content):
    """Changes a file's bytes without shortening it first, which Windows refuses while it is mapped."""
    with open(file, "r+b") as opened:
        opened.write(content)


def interrupt_at(number, call):
    """Send Ctrl-C at that one of the points where Python runs signal handlers. Returns whether the call has so many."""
    points = itertools.count()

    def profile(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith(("rollstore.", "contextlib"))
        if is_ours and event in ("call", "c_return") and next(points) == number:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(points) > number
