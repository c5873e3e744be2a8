"""Uniformly random actions, drawn a whole batch at a time from the caller's generator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.policies.base import Context, Policy

Draw = Callable[[np.random.Generator, int], Any]


class RandomPolicy(Policy):
    """What ``policy=None`` means."""

    _may_change_obs = _may_give_extras = False

    def __init__(self) -> None:
        self.name = "random"

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._space, self._draw = action_space, uniform(action_space)

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, None, None]:
        if context.action_mask is not None:
            return legal(self._space, context.rng, context.action_mask), None, None
        return self._draw(context.rng, len(context.envs)), None, None


def uniform(space: Space[Any]) -> Draw:
    """Return a function ``(rng, n)`` that draws `n` members of `space` as a batch."""
    if isinstance(space, spaces.Dict):
        named = {key: uniform(part) for key, part in space.spaces.items()}
        return lambda rng, n: {key: draw(rng, n) for key, draw in named.items()}
    if isinstance(space, spaces.Tuple):
        parts = [uniform(part) for part in space.spaces]
        return lambda rng, n: tuple(draw(rng, n) for draw in parts)
    if isinstance(space, spaces.Text):
        return _texts(space)
    if isinstance(space, spaces.Discrete):
        return _integers(space, int(space.start), int(space.start) + int(space.n) - 1)
    if isinstance(space, spaces.MultiDiscrete):
        start = getattr(space, "start", 0)  # Gymnasium 0.28 has none.
        return _integers(space, start, start + space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return _integers(space, 0, 1)
    if isinstance(space, spaces.Box):
        return _reals(space) if space.low.dtype.kind == "f" else _integers(space, space.low, space.high)
    raise TypeError(f"action: cannot draw random actions from {space}")


def legal(space: Any, rng: np.random.Generator, mask: Any) -> Any:
    """Draw one of the legal actions of a Discrete, MultiDiscrete or MultiBinary space for each row of `mask`."""
    sizes = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else np.full(space.shape, 2))
    parts = np.split(np.where(mask, rng.random(mask.shape), -1), np.cumsum(sizes)[:-1], axis=1)
    if any((part.max(axis=1) < 0).any() for part in parts):
        raise ValueError("action_mask: expected at least one legal action in an episode that has not ended, got none")
    chosen = np.stack([part.argmax(axis=1) for part in parts], axis=1).reshape(len(mask), *space.shape)
    return (chosen + getattr(space, "start", 0)).astype(space.dtype)


def _integers(space: Any, low: Any, high: Any) -> Draw:
    shape, dtype = space.shape, space.dtype
    return lambda rng, n: rng.integers(low, high, (n, *shape), dtype=dtype, endpoint=True)


def _reals(space: spaces.Box) -> Draw:
    shape, dtype = space.shape, space.low.dtype
    below, above = np.isfinite(space.low), np.isfinite(space.high)
    low = np.where(below, space.low, 0).astype(np.float64)
    high = np.where(above, space.high, 0).astype(np.float64)
    width = high - low

    def bounded(rng: np.random.Generator, n: int) -> Any:
        return (low + width * rng.random((n, *shape))).astype(dtype)

    def unbounded(rng: np.random.Generator, n: int) -> Any:
        # No uniform law exists here, so these are the laws of Gymnasium's own Box.sample.
        tail, normal = rng.exponential(size=(n, *shape)), rng.normal(size=(n, *shape))
        cases = [below & above, below, above]
        return np.select(cases, [bounded(rng, n), low + tail, high - tail], normal).astype(dtype)

    return bounded if np.all(below & above) else unbounded


def _texts(space: spaces.Text) -> Draw:
    characters = sorted(space.character_set)

    def draw(rng: np.random.Generator, n: int) -> Any:
        lengths = rng.integers(space.min_length, space.max_length, n, endpoint=True)
        return np.array(["".join(rng.choice(characters, length)) for length in lengths], dtype=object)

    return draw
