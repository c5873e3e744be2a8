"""Gives envs written for the old `gym` package the spaces of Gymnasium, and the result of its `reset`."""

from __future__ import annotations

import string
from typing import Any

import numpy as np
from gymnasium import Space, spaces


def current_space(space: Any) -> Any:
    """Gymnasium's equal of a space of old Gym or mjlab, and Text for another of strings, such as MiniGrid's mission.

    Anything else comes back as it is.
    """
    if getattr(getattr(space, "dtype", None), "kind", None) == "U" and not isinstance(space, spaces.Text):
        return spaces.Text(1 << 10, min_length=0, charset=string.printable)
    if isinstance(space, Space) and type(space) not in (spaces.Dict, spaces.Tuple):
        return space
    match type(space).__name__:
        case "Box":
            low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
            return spaces.Box(low, high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec, dtype=space.dtype)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict([(key, current_space(part)) for key, part in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple([current_space(part) for part in space.spaces])
    return space


def split_reset(result: Any, space: Any) -> tuple[Any, dict[str, Any]]:
    """Return ``(obs, info)`` from a `reset` that gave either that pair or the observation alone."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        return result, {}
    looks_like_a_pair = isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)
    if looks_like_a_pair and result[1].keys() == space[1].keys():
        return result, {}
    return result
