"""When a worker that stays in one place counts as hung."""

from __future__ import annotations

import sys
import threading
import time
import traceback

from rollstore.collection.envs.status import (
    HEARTBEAT,
    IDLE,
    POLICY,
    STARTING,
    STEPS,
    STORING,
    WHERE,
    WorkerStatus,
    place,
)
from rollstore.collection.workers.errors import WorkerError

SLOW_START_SECONDS = 300.0  # Added to the timeout for imports, making envs, compiling a policy and the disk.


class Watchdog:
    """Counts the seconds for which one worker's status has not moved."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self._seconds, self._looked = timeout, 0.0, time.monotonic()
        self._position: tuple[int, ...] | None = None

    def is_hung(self, status: WorkerStatus, *, is_alive: bool = False) -> bool:
        """A worker may be idle for as long as its heart beats, or it `is_alive` in another way."""
        now, where = time.monotonic(), status[WHERE]
        position = where, status[STEPS], status[HEARTBEAT] * (where == IDLE)
        moved = position != self._position or (where == IDLE and is_alive)
        # A long gap may be a suspension of the watcher too, so it counts for little.
        self._seconds = 0.0 if moved else self._seconds + min(now - self._looked, 2.0)
        self._position, self._looked = position, now
        may_be_slow = where in (STARTING, STORING) or (where == POLICY and not status[STEPS])
        return self._timeout is not None and self._seconds > self._timeout + SLOW_START_SECONDS * may_be_slow

    def error(self, who: str, status: WorkerStatus, stack: str) -> WorkerError:
        return WorkerError(
            f"{who} timed out {place(status)}: it hung for {self._seconds:.1f} s. "
            f"If that is normal, pass a greater step_timeout=, or step_timeout=None.\n\n{stack}".rstrip()
        )


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""
