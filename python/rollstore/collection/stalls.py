"""When a worker that stays in one place counts as hung."""

from __future__ import annotations

from rollstore.collection.marks import IDLE, POLICY, STARTING, STEPS, STORING, WHERE, Marks

SLOW_START_SECONDS = 300.0  # Added to the timeout for imports, making envs, compiling a policy and the disk.


class Stall:
    """Counts the seconds for which one worker's marks have not moved."""

    def __init__(self, timeout: float | None) -> None:
        self.seconds = 0.0
        self._timeout = timeout
        self._position: tuple[int, int] | None = None

    def is_too_long(self, marks: Marks, elapsed: float) -> bool:
        """Look at the marks, `elapsed` seconds after the last look."""
        where, steps = position = marks[WHERE], marks[STEPS]
        # A long gap may be a suspension of the watcher too, so it counts for little.
        self.seconds = self.seconds + min(elapsed, 2.0) if position == self._position else 0.0
        self._position = position
        if self._timeout is None or where == IDLE:
            return False
        may_be_slow = where in (STARTING, STORING) or (where == POLICY and not steps)
        return self.seconds > self._timeout + SLOW_START_SECONDS * may_be_slow
