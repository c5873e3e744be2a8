"""The way from a network's output to an env's action."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray


def check_bounded(name: str, space: Space[Any]) -> spaces.Box:
    """``space``, if [-1, 1] can be stretched over it."""
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        raise ValueError(
            f"{name} scales its actions to the env's bounds: expected a bounded Box action space, got {space}"
        )
    return space


def scale(action: NDArray[Any], space: spaces.Box) -> NDArray[Any]:
    """Stretch a batch from [-1, 1] over the bounds of ``space``, without clipping."""
    action = action.reshape(len(action), *space.shape)
    scaled: NDArray[Any] = space.low + (space.high - space.low) * (action + 1) / 2
    return scaled


def choose(name: str, output: NDArray[Any], space: Space[Any] | None) -> NDArray[Any]:
    """Reduce one score per discrete action to the best one's index; other outputs pass."""
    if not isinstance(space, spaces.Discrete):
        return output
    if output.dtype.kind != "f":
        return output.reshape(len(output))
    if output.shape[1:] != (space.n,):
        raise ValueError(
            f"{name}: expected integer actions or {space.n} scores a row for {space}, "
            f"got {output.dtype} rows of shape {output.shape[1:]}"
        )
    best: NDArray[Any] = output.argmax(axis=1)
    return best


def from_index(index: NDArray[Any], space: Space[Any] | None) -> NDArray[Any]:
    """The discrete actions that indices from 0 stand for."""
    action: NDArray[Any] = index + getattr(space, "start", 0)
    return action.astype(np.int64)
