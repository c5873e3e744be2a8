"""What a worker that runs beside its caller does between two steps: it stops, waits, or takes up new weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from rollstore.collection.envs.status import ALLOWANCE, IDLE, STARTING, STEPS, STOP, WHERE, WorkerStatus
from rollstore.collection.loop.loop import Loop
from rollstore.collection.own_threads import OWN_THREADS
from rollstore.collection.workers.mirror import Mirror
from rollstore.collection.workers.pickling import Loader

WAIT_SECONDS = 0.0005  # Between looks at the status, for a side that the rate limit holds back.


class Steering:
    """Follows the status that the caller writes, and the updates that it posts.

    Args:
        peers: The statuses whose steps count towards the worker's allowance.
        is_behind: Whether the worker is to wait until its rows are fetched.
    """

    def __init__(
        self,
        status: WorkerStatus,
        mirror: Mirror,
        peers: Sequence[WorkerStatus],
        is_behind: Callable[[], bool] = bool,
    ) -> None:
        self.mirror, self.loader = mirror, Loader(None)
        self._status, self._peers, self._is_behind = status, peers, is_behind

    def is_held(self) -> bool:
        """Whether the allowance is used up."""
        allowance = self._status[ALLOWANCE]
        return bool(allowance >= 0 and sum([peer[STEPS] for peer in self._peers]) >= allowance)

    def catch_up(self, loop: Loop) -> None:
        if self.mirror.backlog:
            self._status[WHERE] = STARTING  # Unpickling may import.
            loop.apply(self.mirror.catch_up(self.loader))

    def pause(self, loop: Loop) -> bool:
        """Wait until the worker may take a step. Returns True if it is to stop instead."""
        while not self._status[STOP]:
            OWN_THREADS.rest_if_asked()
            self.catch_up(loop)
            if not (self.is_held() or self._is_behind()):
                return False
            self._status[WHERE] = IDLE
            time.sleep(WAIT_SECONDS)
        return True
