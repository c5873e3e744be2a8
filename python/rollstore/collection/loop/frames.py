"""The stacks of observations that a policy sees with `frame_stack`."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import concatenate
from rollstore.collection.envs.batch import Rows, put, take, widen
from rollstore.nested import map_leaves
from rollstore.storage.spaces import bounds_of


def stacked_space(space: Space[Any], frames: int) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, stacked_space(part, frames)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([stacked_space(part, frames) for part in space.spaces])
    if (bounds := bounds_of(space)) is None:
        return spaces.Tuple([space] * frames)
    low, high = (np.stack([bound] * frames) for bound in bounds)
    return spaces.Box(low, high, dtype=low.dtype.type)


def pushed(stacks: Any, obs: Any) -> Any:
    """New stacks, without their oldest frames and with these."""
    if isinstance(stacks, dict | tuple):
        return map_leaves(pushed, stacks, obs)
    return concatenate([stacks[:, 1:], obs[:, None]], axis=1)


class Frames:
    """Each env's newest observations, oldest first. Before an episode's start they are its first, as in a sampler."""

    def __init__(self, frames: int, num_envs: int) -> None:
        self._frames, self._num_envs = frames, num_envs
        self.stacks: Any = None

    def restart(self, envs: Rows, obs: Any) -> None:
        first = map_leaves(lambda leaf: concatenate([leaf[:, None]] * self._frames, axis=1), obs)
        self.stacks = put(widen(first, self._num_envs) if self.stacks is None else self.stacks, envs, first)

    def of(self, envs: Rows) -> Any:
        return self.stacks if len(envs) == self._num_envs else take(self.stacks, envs)

    def push(self, envs: Rows, obs: Any) -> None:
        stacks = pushed(self.of(envs), obs)
        self.stacks = stacks if len(envs) == self._num_envs else put(self.stacks, envs, stacks)
