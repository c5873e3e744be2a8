"""Finds one env's spaces in a vector env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollstore.arrays import numpy_dtype
from rollstore.collection.envs.attributes import layers
from rollstore.collection.envs.legacy_gym import current_space
from rollstore.storage.spaces import widest_space


def single_space(env: Any, name: str) -> Any:
    """The wrappers of batched simulators are those of single envs, or their own, and pass on no `single_` space."""
    for layer in [*layers(env), getattr(env, "unwrapped", env)]:
        if isinstance(layer, gymnasium.Wrapper) and f"single_{name}" not in dir(layer):
            own, inner = getattr(layer, name), getattr(layer.env, name)
            if own is inner:
                continue
            if inner == single_space(layer.env, name):  # ManiSkill does not batch the actions of one env.
                return current_space(own)
            return one_row(current_space(own))
        space = getattr(layer, f"single_{name}", None)
        if space is not None:
            return current_space(space)
    return current_space(getattr(env, name))


def is_unbatched(env: Any) -> bool:
    """Whether a wrapper makes a plain single env of a batch of one, which shows in the space that it declares."""
    inner = getattr(env, "unwrapped", env)
    single = getattr(inner, "single_observation_space", None)
    if single is None or getattr(inner, "num_envs", None) != 1 or single == getattr(inner, "observation_space", None):
        return False
    return any(layer.observation_space == single for layer in layers(env) if isinstance(layer, gymnasium.Wrapper))


def with_dtypes(space: Any, dtypes: Any) -> Any:
    """The space with these nested dtypes for its Boxes of float32, which is what a Box is if nobody says."""
    if isinstance(space, spaces.Dict) and isinstance(dtypes, Mapping):
        return spaces.Dict([(key, with_dtypes(part, dtypes.get(key))) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Box) and space.dtype == np.float32 and isinstance(dtypes, np.dtype):
        return space if dtypes == space.dtype else widest_space("obs", space.shape, dtypes)
    return space


def dtypes_of(nested: Any) -> Any:
    """The dtype at each leaf of a space, or of arrays in mappings."""
    parts = nested.spaces if isinstance(nested, spaces.Dict) else nested
    if isinstance(parts, Mapping):
        return {key: dtypes_of(part) for key, part in parts.items()}
    return None if getattr(nested, "dtype", None) is None else numpy_dtype(nested)


def one_row(space: Any) -> Any:
    """One env's part of the space of all."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, one_row(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.MultiDiscrete):
        return space[0]
    if not isinstance(space, spaces.Box) or not space.shape:
        raise ValueError(f"env: expected a single_observation_space and a single_action_space, got only {space}")
    return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.low.dtype.type)
