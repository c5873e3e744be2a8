"""Collection's Python threads, which rest where they hold no lock while a worker is forked."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

from rollstore import system

_PATIENCE = 0.5  # Seconds that a fork waits for a step to end. A new interpreter takes longer than that.


class OwnThreads:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._changed = threading.Condition()
        self._known: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._working: set[threading.Thread] = set()
        self._forks = 0  # That wait, or are being made.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Say that this thread is ours, and that it may hold locks until the block ends."""
        thread = threading.current_thread()
        with self._changed:
            self._known.add(thread)
            self._working.add(thread)
        try:
            yield
        finally:
            with self._changed:
                self._working.remove(thread)
                self._changed.notify_all()

    def rest_if_asked(self) -> None:
        """Let a fork that waits go ahead. A thread that works for long calls this now and then."""
        if not self._forks or threading.current_thread() not in self._working:
            return
        with self._changed:
            self._working.remove(threading.current_thread())
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._forks)
            self._working.add(threading.current_thread())

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[set[threading.Thread]]:
        """Yield the threads that rest until the block ends."""
        with self._changed:
            self._forks += 1
            try:
                self._changed.wait_for(lambda: not self._working, _PATIENCE)
                yield set(self._known) - self._working
            finally:
                self._forks -= 1
                self._changed.notify_all()


OWN_THREADS = OwnThreads()
system.register_at_fork(after_in_child=OWN_THREADS.forget)
