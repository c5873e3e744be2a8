"""Holds a recording to spaces that are known from elsewhere."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import checked_cast
from rollstore.errors import FormatError
from rollstore.formats.steps.recording import Piece, Reading, Recording
from rollstore.storage.spaces import bounds_of


def with_spaces(
    recording: Recording, observation_space: Space[Any] | None, action_space: Space[Any] | None, reading: Reading
) -> Recording:
    """The same steps, in the shapes and dtypes of these spaces. None leaves a space as it is."""
    given = {"obs": observation_space, "next_obs": observation_space, "action": action_space}

    def pieces() -> Iterator[Piece]:
        for steps, marks in recording.pieces:
            yield steps | {key: _fit(key, steps[key], s, reading) for key, s in given.items() if s is not None}, marks

    known = {"observation_space": observation_space, "action_space": action_space}
    return replace(recording, pieces=pieces(), **{key: space for key, space in known.items() if space is not None})  # type: ignore[arg-type]


def _fit(key: str, values: Any, space: Space[Any], reading: Reading) -> Any:
    if isinstance(space, spaces.Dict) and isinstance(values, dict) and values.keys() == space.spaces.keys():
        return {name: _fit(f"{key}/{name}", values[name], part, reading) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        parts = tuple(np.moveaxis(values, 1, 0)) if isinstance(values, np.ndarray) and values.ndim > 1 else values
        if isinstance(parts, tuple) and len(parts) == len(space):
            return tuple(_fit(f"{key}/{i}", parts[i], part, reading) for i, part in enumerate(space.spaces))
    if isinstance(space, spaces.Text) and isinstance(values, list):
        return values
    shape = space.shape
    if not (isinstance(values, np.ndarray) and shape is not None and _has_shape(values.shape[1:], shape)):
        got = f"rows of shape {values.shape[1:]}" if isinstance(values, np.ndarray) else type(values).__name__
        raise FormatError(f"expected {key!r} to be in {space}, got {f'the keys {[*values]}' if got == 'dict' else got}")
    try:
        cast, _ = checked_cast(key, values.reshape(len(values), *shape), np.dtype(space.dtype))
    except ValueError as error:
        raise FormatError(str(error)) from None
    low, high = bounds_of(space) or (-np.inf, np.inf)
    if (outside := (cast < low) | (cast > high)).any():
        if not isinstance(space, spaces.Box):
            raise FormatError(f"expected {key!r} to be in {space}, got {cast[outside][0]}")
        reading.note(f"some values of {key!r} lie outside the bounds of its space, and are kept as they are")
    return cast


def _has_shape(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """A flat row may stand for any shape, but other axes are never rearranged."""
    axes = [[size for size in shape if size != 1] for shape in (found, wanted)]
    return math.prod(found) == math.prod(wanted) and (len(axes[0]) <= 1 or axes[0] == axes[1])
