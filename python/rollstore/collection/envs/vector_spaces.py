"""Finds one env's spaces in a vector env."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium import spaces

from rollstore.collection.envs.attributes import layers
from rollstore.collection.envs.legacy_gym import current_space


def single_space(env: Any, name: str) -> Any:
    """The wrappers of batched simulators are those of single envs, or their own, and pass on no `single_` space."""
    for layer in [*layers(env), getattr(env, "unwrapped", env)]:
        if isinstance(layer, gymnasium.Wrapper) and f"single_{name}" not in dir(layer):
            if getattr(layer, name) is not getattr(layer.env, name):
                return one_row(current_space(getattr(layer, name)))
            continue
        space = getattr(layer, f"single_{name}", None)
        if space is not None:
            return current_space(space)
    return current_space(getattr(env, name))


def one_row(space: Any) -> Any:
    """One env's part of the space of all."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, one_row(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.MultiDiscrete):
        return space[0]
    if not isinstance(space, spaces.Box) or not space.shape:
        raise ValueError(f"env: expected a single_observation_space and a single_action_space, got only {space}")
    return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.low.dtype.type)
