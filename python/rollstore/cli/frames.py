"""Finds the observations that are images, and reads a few of them for a strip."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore.nested import leaves
from rollstore.storage.dataset import Dataset

_SMALLEST_SIDE = 8


class Strip(NamedTuple):
    """Pictures of one field along one episode: (n, height, width) in grey, or (n, height, width, 3)."""

    field: str
    position: int
    timesteps: NDArray[np.int64]
    pictures: NDArray[Any]


def strips(data: Dataset, position: int, count: int) -> list[Strip]:
    """For each image field, up to `count` frames, evenly spaced over the episode at `position`."""
    lengths = data.episodes["length"]
    timesteps = np.unique(np.linspace(0, lengths[position] - 1, count).round().astype(np.int64))
    found = leaves(data[int(lengths[:position].sum()) + timesteps]["obs"], "obs")
    pictures = {field: as_pictures(values) for field, values in found.items()}
    return [Strip(field, position, timesteps, shown) for field, shown in pictures.items() if shown is not None]


def as_pictures(values: NDArray[Any]) -> NDArray[Any] | None:
    """Channels may come first or last. Of a stack of frames, the newest is taken."""
    if values.dtype.kind not in "buif" or values.ndim not in (3, 4, 5):
        return None
    if values.ndim == 5:
        values = values[:, -1]
    if values.ndim == 4:
        if values.shape[1] < values.shape[3]:
            values = np.moveaxis(values, 1, -1)
        values = values if values.shape[3] == 3 else values[..., -1]
    if min(values.shape[1:3]) < _SMALLEST_SIDE:
        return None
    if values.dtype == np.uint8 and values.max() >= 32:  # Smaller values are labels, and would all look black.
        return np.asarray(values / 255)
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))
