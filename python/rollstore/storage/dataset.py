"""Reading a dataset."""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.errors import FormatError
from rollstore.nested import leaves, map_leaves
from rollstore.storage import folder, infos
from rollstore.storage.columns import AFTER, BEFORE, Columns, stored_keys
from rollstore.storage.folder import PathLike
from rollstore.storage.source import Array, Source, Steps, Table, position_in, read_only
from rollstore.storage.statistics import field_statistics

_MAPPED_BYTES = 1 << 20  # No field of a smaller episode is worth a map of its own.


class Dataset(Source):
    """The steps that were committed in a dataset's folder when this was made.

    Opening reads no step. `data[i]`, `data[a:b]` and `data[indices]` give steps as a dict of NumPy arrays in their
    stored dtypes, ordered by episode id and then by time; `data["obs"]` gives one field of all steps. It pickles as a
    small handle, and is a map-style dataset for torch.

    Attributes:
        path: The folder.
        metadata: What the writer recorded: the env, the policies, the seed, the versions, and the user's own entries.
    """

    path: Path
    metadata: dict[str, Any]

    def __init__(self, path: PathLike) -> None:
        self._open(folder.locate(path), None, None)

    def _open(self, path: Path, pin: str | None, chosen: Array | None) -> None:
        if not path.exists():
            raise FileNotFoundError(f"there is no dataset at {path}")
        if not folder.is_dataset(path):
            raise FormatError(
                f"{path} is not a rollstore dataset, a folder with a {folder.DESCRIPTION}; rs.convert reads others"
            )
        self.path, self._snapshot = path, _core.Snapshot(path, pin)
        self._schema, self.metadata = folder.interpret(path, *self._snapshot.describe(), self._snapshot.cost_given())
        # For a view, the positions of its episodes in the snapshot.
        self._chosen = chosen

    @cached_property
    def _source(self) -> _core.Source:  # type: ignore[override]
        whole = self._snapshot.source()
        return whole if self._chosen is None else whole.select(self._chosen)

    def __getstate__(self) -> tuple[Path, str, bytes | None]:
        gaps = None if self._chosen is None else zlib.compress(np.diff(self._chosen, prepend=np.uint32(0)).tobytes())
        return self.path, self._snapshot.pin(), gaps

    def __setstate__(self, state: tuple[Path, str, bytes | None]) -> None:
        path, pin, gaps = state
        self._open(
            path, pin, None if gaps is None else np.frombuffer(zlib.decompress(gaps), np.uint32).cumsum(dtype=np.uint32)
        )

    def __len__(self) -> int:
        """The number of steps."""
        return self._snapshot.steps() if self._chosen is None else self._source.steps()

    @cached_property
    def _step_bytes(self) -> int:
        # Only the files tell how long the texts and infos are.
        return max(self._schema.step_bytes(), self._snapshot.size() // max(self._snapshot.steps(), 1))

    @cached_property
    def _table(self) -> dict[str, Array]:
        return {key: read_only(column) for key, column in self._source.episodes().items()}

    def _raw_table(self) -> dict[str, Array]:
        return self._table

    @cached_property
    def _finished_table(self) -> Table:
        return map_leaves(read_only, super()._episode_table())  # type: ignore[no-any-return]

    def _episode_table(self) -> Table:
        return dict(self._finished_table)

    def __getitem__(self, index: str | int | slice | ArrayLike) -> Any:
        if isinstance(index, str):
            if index not in stored_keys(self._schema):
                raise KeyError(f"expected one of the fields {stored_keys(self._schema)}, got {index!r}")
            return self._decoded(self._reader([index]).run(0, len(self)))[index]
        if isinstance(index, slice):
            steps = range(len(self))[index]
            if steps.step == 1:
                return self._decoded(self._steps.run(steps.start, len(steps)))
            index = np.arange(steps.start, steps.stop, steps.step)
        positions = _positions("index", index, len(self))
        found = self._decoded(self._steps.take(positions.reshape(-1)))
        if positions.ndim == 1:
            return found
        return map_leaves(lambda column: column.reshape(positions.shape + column.shape[1:])[()], found)

    def __contains__(self, key: object) -> bool:
        """Whether `data[key]` is a field."""
        return isinstance(key, str) and key in stored_keys(self._schema)

    def __getitems__(self, indices: Sequence[int]) -> list[Steps]:
        """The steps of one `DataLoader` batch, read in one native call."""
        steps = self[np.asarray(indices, np.int64)]
        return [map_leaves(lambda column, row=row: column[row], steps) for row in range(len(indices))]

    def episode(self, index: int) -> Steps:
        """The episode at a position: the keys of `data[a:b]` and the values of its line in `episodes`.

        The arrays are read-only. Large ones are maps of the files, which are read only where they are used. `seed` is
        None if it is not known. If infos are stored whole, `infos` has the reset's and then each step's.
        """
        position = position_in("episode", index, self._source.episode_count())
        line = self._source.episodes(position)
        first, length = int(line["first_step"][0]), int(line["length"][0])

        def mapped(key: str) -> Any:
            tree = self._schema.tree.get("obs" if key == "next_obs" else key, {})
            maps = map_leaves(lambda field: self._source.map(position, field), tree)
            if key == "info" or any(rows is None for rows in leaves(maps).values()):
                return None
            return map_leaves(lambda rows: rows[:-1] if key == "obs" else rows[1:], maps)

        keys = stored_keys(self._schema)
        found = dict.fromkeys(keys)
        if length * self._step_bytes >= _MAPPED_BYTES:
            found = {key: mapped(key) for key in keys}
        rest = [key for key in keys if found[key] is None]
        found |= self._decoded((self._steps if rest == keys else self._reader(rest)).run(first, length))
        episode = self._episode(line, found)
        if self._schema.info is True:
            before, after = self._info_texts.run(first, length)
            episode["infos"] = infos.decode_whole(np.concatenate([before[:1], after[0]], axis=None))
        return episode

    @cached_property
    def _info_texts(self) -> _core.Reader:
        """Reads the whole info before each step, and each info field after it, as they are stored."""
        columns, fields = Columns(self._schema), tuple(self._schema.info_fields)
        template = (columns.fields("info", fields[0], BEFORE), columns.fields("info", fields, AFTER))
        return _core.Reader(self._source, columns.columns, template)

    def select(self, episodes: ArrayLike | slice) -> Dataset:
        """A view of some episodes, given by a mask, or by their positions in the order wanted. They keep their ids."""
        count = self._source.episode_count()
        wanted = np.arange(count)[episodes] if isinstance(episodes, slice) else episodes
        positions = _positions("episodes", wanted, count).reshape(-1).astype(np.uint32)
        view = Dataset.__new__(Dataset)
        view.path, view._snapshot, view._schema = self.path, self._snapshot, self._schema
        view.metadata = copy.deepcopy(self.metadata)
        view._source = self._source.select(positions)
        view._chosen = positions if self._chosen is None else self._chosen[positions]
        return view

    def split(self, fractions: Sequence[float], seed: int | None = None) -> list[Dataset]:
        """Views that divide the episodes at random, in these fractions, which add up to 1."""
        shares = np.asarray(fractions)
        are_numbers = shares.ndim == 1 and shares.dtype.kind in "iuf"
        if not are_numbers or not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
            raise ValueError(f"fractions: expected numbers that are not negative and add up to 1, got {fractions!r}")
        order = np.random.default_rng(seed).permutation(self._source.episode_count())
        edges = np.round(np.cumsum(shares)[:-1] * len(order)).astype(int)
        return [self.select(np.sort(part)) for part in np.split(order, edges)]

    def statistics(self) -> dict[str, Any]:
        """For each field of numbers, its `mean`, `std`, `min` and `max` over all steps, element by element.

        `statistics()["obs"]["mean"]` is `data["obs"].mean(axis=0)` in float64, from one streaming pass. For a Dict or
        Tuple space, each of the four is nested as the space is.
        """
        return field_statistics(self._source, self._schema)

    def verify(self, *, progress: Callable[[int, int], object] | None = None) -> None:
        """Check every byte of the dataset's files, and raise `FormatError`, naming the episodes, if any is damaged.

        `progress` is called now and then with the bytes checked and their total.
        """
        total = self._snapshot.size()
        self._snapshot.verify(lambda checked: progress and progress(checked, total))

    def __repr__(self) -> str:
        steps, episodes = len(self), self._source.episode_count()
        counts = f"{steps:,} step{'s' * (steps != 1)} in {episodes:,} episode{'s' * (episodes != 1)}"
        return f"Dataset({'' if self._chosen is None else 'a view of '}{str(self.path)!r}: {counts}; {self._summary()})"


def _positions(name: str, index: Any, count: int) -> Array:
    """Positions from integers, which may count from the end, or from a mask."""
    array = np.asarray(index)
    if array.dtype == bool and array.shape == (count,):
        return np.flatnonzero(array)
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"{name}: expected integers or a mask of {count}, got {array.dtype} of shape {array.shape}")
    for extreme in (array.min(), array.max()) if array.size else ():
        position_in(name, extreme, count)
    return np.asarray(array.astype(np.int64) % max(count, 1), order="C")
