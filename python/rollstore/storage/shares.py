"""Writing one worker's share of a dataset, in attempts that inherit from each other."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.storage import folder
from rollstore.storage.folder import PathLike
from rollstore.storage.source import Table, episode_table
from rollstore.storage.target import check_num_envs
from rollstore.storage.writer import DatasetWriter


class ShareWriter(DatasetWriter):
    """A new attempt at one share of a series of episode ids, in a dataset that exists.

    It inherits what earlier attempts have committed. What they write from now on is ignored by readers, and their
    next flush raises `Fenced`. It takes the pictures in the fields `encoded` as their encoded bytes.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        share: int,
        num_envs: int | None,
        first_env: int = 0,
        series: int = 0,
        encoded: Collection[str] = (),
    ) -> None:
        self._start(folder.locate(path), check_num_envs(num_envs), first_env, (series, share), encoded)

    def inherited(self) -> Table:
        """The episode table of what earlier attempts at this share committed."""
        return episode_table(self._inherited_source().episodes(), self._schema.has_cost)

    def trim(self, episode: ArrayLike, length: ArrayLike, keep: ArrayLike) -> None:
        """Shorten episodes that are no longer open from `length` steps to `keep`, or drop them with 0."""
        self._trim(*(np.ravel(column).tolist() for column in (episode, length, keep)))


def reserve_series(writer: DatasetWriter) -> tuple[Path, int]:
    """Where `writer`'s files are, and a new series of episode ids there for several workers to join."""
    with DatasetWriter.__new__(DatasetWriter) as other:
        other._start(writer._folder, None)
        return writer._folder, other._series


def fence(path: Path, share: int) -> None:
    """Make readers ignore whatever the attempts at a share until now write from now on."""
    _core.Receiver(path, share)
