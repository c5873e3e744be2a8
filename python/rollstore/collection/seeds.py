"""Derives every random stream of a run from its one seed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_MASK = (1 << 31) - 1  # Older envs and C simulators take nothing wider than an int32.


@dataclass(frozen=True)
class Seeds:
    """The streams of `seed`. Evaluation has its own, so that it never meets a start that was collected."""

    seed: int
    evaluating: bool = False

    @cached_property
    def _keys(self) -> list[int]:
        return [int(key) for key in np.random.SeedSequence(self.seed).generate_state(3)]

    def episode(self, k: int) -> int:
        """Return episode k's reset seed. Each operation is one-to-one, so 2**30 episodes get distinct seeds."""
        x = 2 * k + self.evaluating
        for key in self._keys:
            x = (x + key) * 0x2C1B3C6D & _MASK
            x ^= x >> 15
        return x

    def generator(self, worker: int, inherited: int = 0) -> np.random.Generator:
        """Return a worker's generator. One that goes on after `inherited` episodes does not repeat itself."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(self.evaluating, worker, inherited)))

    def others(self, worker: int, generation: int, *, of_process: bool = False) -> np.random.Generator:
        """Return what seeds the envs that a worker makes, or the global generators of its process."""
        key = self.evaluating, worker, generation, 1 + of_process
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
