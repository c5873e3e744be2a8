"""The form in which every replay buffer, ours or a peer's, is measured."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benches.steps import Array, Step, Steps

Batch = Mapping[str, Any]


class Store:
    """A library in one configuration, filled with `steps`. It may use their memory as its own."""

    config = ""
    threaded = False  # whether it gathers or copies through torch, which can use several threads

    def __init__(self, steps: Steps) -> None:
        self.steps = steps

    def sample(self, size: int) -> Batch:
        """Draw torch tensors under our keys. A prioritized store also updates their priorities."""
        raise NotImplementedError

    def prepare(self, step: Step) -> Any:
        """Put a step in the form that the library takes fastest. This is not timed."""
        return step

    def add(self, prepared: Sequence[Any]) -> None:
        """Add prepared steps, with one call of the library for each."""
        raise NotImplementedError


NUM_ENVS = 64
"""How many envs' steps a store for vector steps takes at once."""


@functools.cache
def priorities(size: int) -> Array:
    """The new priorities of a batch."""
    return np.random.default_rng(0).lognormal(size=size)
