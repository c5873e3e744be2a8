"""Holding Ctrl-C back through code that it would leave half done, or that would swallow it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Ctrl-C takes effect only where the yielded function is called, and at the end."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield lambda: None
        return
    pending: list[tuple[int, FrameType | None]] = []

    def deliver() -> None:
        if pending:
            arguments = pending[-1]
            pending.clear()
            usual(*arguments)

    signal.signal(signal.SIGINT, lambda number, frame: pending.append((number, frame)))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, usual)
        deliver()
