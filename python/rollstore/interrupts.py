"""Holding Ctrl-C and its like back through code that they would leave half done, or that would swallow them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Programs make these raise too: for time limits, and for a cluster's notice of pre-emption.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Their Python handlers run only where the yielded function is called, and at the end."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    usual: dict[int, Any] = {number: own for number in _SIGNALS if callable(own := signal.getsignal(number))}
    pending: dict[int, FrameType | None] = {}
    holder: int | None = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        if holder == os.getpid():
            pending[number] = frame
        else:  # In a forked child, or after an exception that came while the handlers were put back.
            usual[number](number, frame)

    def deliver() -> None:
        while pending:
            number, frame = pending.popitem()
            usual[number](number, frame)

    try:
        for number in usual:
            signal.signal(number, hold)
        yield deliver
    finally:
        holder = None
        for number, own in usual.items():
            signal.signal(number, own)
        deliver()
