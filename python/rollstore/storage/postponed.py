"""Calls that a thread cannot make while it encodes video, because they wait for an encoder.

The garbage collector runs finalizers on whichever thread it starts on, and a finalizer may close a writer.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from rollstore import system

_calls: deque[Callable[[], None]] = deque()
_turn = threading.RLock()


def postpone(call: Callable[[], None]) -> None:
    """Make the call on another thread, after those that were postponed before it."""
    _calls.append(call)
    with suppress(RuntimeError):  # No thread can start. The writers' exit handler makes the call.
        threading.Thread(target=make_postponed_calls, name="rollstore-finalize", daemon=False).start()


def make_postponed_calls() -> None:
    """Return when they have all been made, here or on another thread."""
    with _turn:
        while _calls:
            _calls.popleft()()


def _forget_the_parents() -> None:
    global _turn
    _turn = threading.RLock()
    _calls.clear()


system.register_at_fork(after_in_child=_forget_the_parents)
