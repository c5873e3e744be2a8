"""The env objects of one worker: which of them it has to close, and how one that has died is made again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any


class Supply:
    """Keeps the objects that an adapter drives.

    Args:
        owned: Those that were made for the run. The user's own are never closed.
        remake: Makes the object at this position anew, or returns None if it cannot be made.

    Attributes:
        failures: By position, the errors of an env since its last good step.
    """

    def __init__(
        self, envs: Sequence[Any], owned: Sequence[Any] = (), remake: Callable[[int], Any] | None = None
    ) -> None:
        self.envs = list(envs)
        self.failures: dict[int, int] = {}
        self._owned, self._remake = list(owned), remake

    def note_failure(self, position: int) -> None:
        self.failures[position] = self.failures.get(position, 0) + 1

    def replace_if_dead(self, position: int) -> bool:
        """An env that fails twice with no good step between has died. Returns whether a new one has taken its place."""
        if self.failures.get(position, 0) < 2 or self._remake is None:
            return False
        new = self._remake(position)
        if new is None:
            return False
        old, self.envs[position] = self.envs[position], new
        self._owned = [env for env in self._owned if env is not old] + [new]
        del self.failures[position]
        with contextlib.suppress(Exception):
            old.close()
        return True

    def close(self) -> None:
        while self._owned:
            env = self._owned.pop()
            if hasattr(env, "close"):
                env.close()
