"""Applies `step_timeout` within a task, since the driver cannot see a remote worker's marks."""

from __future__ import annotations

import contextlib
import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from rollstore.collection import marks as marking
from rollstore.collection.processes.errors import Failure
from rollstore.collection.stalls import SLOW_START_SECONDS, Stall

_CHECK_SECONDS = 0.5


@contextlib.contextmanager
def watched(marks: marking.Marks, timeout: float | None, fail: Callable[[Failure, str], None]) -> Iterator[None]:
    """Call `fail`, from another thread, if this one stays in one place for too long."""
    if timeout is None:
        yield
        return
    done = threading.Event()
    arguments = marks, timeout, fail, threading.get_ident(), done
    thread = threading.Thread(target=_watch, args=arguments, name="rollstore-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()


def _watch(
    marks: marking.Marks, timeout: float, fail: Callable[[Failure, str], None], thread: int, done: threading.Event
) -> None:
    stall, checked = Stall(timeout), time.monotonic()
    while True:
        # Native code that hangs with the GIL stops this thread too. Then the process ends, and Ray retries the task.
        faulthandler.dump_traceback_later(min(timeout + SLOW_START_SECONDS, 1e8), exit=True, file=2)
        if done.wait(_CHECK_SECONDS):
            return
        elapsed, checked = time.monotonic() - checked, time.monotonic()
        if stall.is_too_long(marks, elapsed):
            seconds = stall.seconds
            headline = f"it timed out after {seconds:.1f} s. If that is normal, pass a greater step_timeout, or None."
            stack = "".join(traceback.format_stack(sys._current_frames()[thread]))
            fail(Failure(headline, stack, None, None), marking.place(marks))
            return
