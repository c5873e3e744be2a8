"""The one rule for Ctrl-C and its like: it is taken in the user's code and in waits, and held back everywhere else.

A function that runs an env, a policy or a hook, or that waits, is marked `interruptible`. An exception may come out of
it at any moment anyway. All other code under a `Hold` runs to its end, so it is never left half done.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from types import CodeType, FrameType
from typing import Any, TypeVar

from rollstore import system

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Programs make these raise too: for time limits, and for a cluster's notice of pre-emption.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
# The functions of `signal` take ten times as long as these, which they wrap to return enums.
_get_handler = sys.modules["_signal"].getsignal
_set_handler = sys.modules["_signal"].signal
_INTERRUPTIBLE: set[CodeType] = set()


def interruptible(function: _Function) -> _Function:
    """Let a signal's handler run inside this function, also under a `Hold`. A call costs nothing more."""
    _INTERRUPTIBLE.add(function.__code__)
    return function


class Hold:
    """In a ``with`` block, signals' Python handlers wait for `deliver`, an interruptible function or the block's end.

    Attributes:
        held: The signals that wait, each with its frame.
    """

    __slots__ = ("_frame", "_usual", "held")
    _frame: FrameType | None

    def __enter__(self) -> "Hold":
        self.held: dict[int, FrameType | None] = {}
        self._usual: dict[int, Any] = {}
        self._frame = sys._getframe(1)
        try:
            for number in compress(_SIGNALS, map(callable, map(_get_handler, _SIGNALS))):
                self._usual[number] = _get_handler(number)
                _set_handler(number, self)
        except ValueError:  # Only the main thread has handlers.
            self._usual.clear()
        except BaseException:  # From a handler that was not replaced yet.
            self.__exit__()
            raise
        if self._usual:
            _HOLDS.append(self)
        return self

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._frame is None or self._is_interruptible(frame):
            self._usual[number](number, frame)
        else:
            self.held[number] = frame

    def _is_interruptible(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._frame:
            if frame.f_code in _INTERRUPTIBLE:
                return True
            frame = frame.f_back
        return False

    def deliver(self) -> None:
        """Run the handlers of the signals that wait."""
        while self.held:
            number, frame = self.held.popitem()
            self._usual[number](number, frame)

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        if _HOLDS and _HOLDS[-1] is self:
            _HOLDS.pop()
        self._frame = None
        for number, usual in self._usual.items():
            newer = _set_handler(number, usual)
            if newer is not self:  # The user's code has set one of its own meanwhile.
                _set_handler(number, newer)
        if self.held:
            self.deliver()


_HOLDS: list[Hold] = []  # Those of the main thread, from the outermost.


def _end_in_child() -> None:
    """A forked child never leaves its parent's ``with`` blocks."""
    while _HOLDS:
        _HOLDS.pop()._frame = None


system.register_at_fork(after_in_child=_end_in_child)


def deliver() -> None:
    """Take the signals that were held back. A long job calls this wherever it has left nothing half done."""
    if _HOLDS and _HOLDS[-1].held and threading.current_thread() is threading.main_thread():
        _HOLDS[-1].deliver()


class _FullHold(Hold):
    __slots__ = ()

    def _is_interruptible(self, frame: FrameType | None) -> bool:
        return False


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """A hold that no function interrupts. The handlers run only where the yielded function is called, or at the end."""
    with _FullHold() as hold:
        yield hold.deliver
