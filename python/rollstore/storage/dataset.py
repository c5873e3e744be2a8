"""Reading a dataset."""

from __future__ import annotations

import atexit
import copy
import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.arguments import names
from rollstore.errors import FormatError
from rollstore.nested import OnDemand, leaves, map_leaves, subtrees
from rollstore.storage import codecs, folder, infos, values
from rollstore.storage.annotating import annotate
from rollstore.storage.annotations import Annotations, Covering, Identities
from rollstore.storage.columns import AFTER, BEFORE, Columns, Reads, is_under, stored_keys, stored_reads, stored_tree
from rollstore.storage.folder import PathLike
from rollstore.storage.manifest import Entry
from rollstore.storage.schema import Schema
from rollstore.storage.source import Array, Explaining, Source, Steps, Table, position_in, read_only
from rollstore.storage.statistics import field_statistics

_MAPPED_BYTES = 1 << 20  # No field of a smaller episode is worth a map of its own.

atexit.register(_core.stop_decoding)


class Dataset(Source):
    """A read-only snapshot of a dataset: the steps that were committed when it was opened. Reopen it to see more.

    Opening reads no step. Steps are ordered by episode id, then by time, and `len(data)` counts them. Indexing copies,
    and gives NumPy arrays in their stored dtypes:

    - `data[i]` is one step: a dict of `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated` and the extras.
    - `data[a:b]`, `data[indices]` and `data[mask]` are such dicts with a leading axis.
    - `data["reward"]` is one field of all steps, and `data["obs/state"]` one leaf of a Dict or Tuple space.

    It pickles as a small handle, and is a map-style dataset for torch's `DataLoader`, read in one native call a batch.
    For training, use a [`Sampler`](sampling.md#rollstore.Sampler). Its attributes cannot be assigned: `annotate` and
    `rs.save` are what change a dataset.

    Args:
        path: The dataset's folder.

    Attributes:
        path: The folder.
        metadata: What the writer recorded: the env, the policies, the seed, the versions, and your own entries. This
            dict is a copy in memory. Views, `rs.save` and `rs.export` take over the entries that you change in it.
    """

    path: Path
    metadata: dict[str, Any]

    def __init__(self, path: PathLike) -> None:
        self._open(folder.locate(path), None, None)

    def _open(self, path: Path, pin: str | None, chosen: Array | None, entries: Sequence[Entry] | None = None) -> None:
        if not path.exists():
            raise FileNotFoundError(f"there is no dataset at {path}")
        if not folder.is_dataset(path):
            raise FormatError(
                f"{path} is not a rollstore dataset, a folder with a {folder.DESCRIPTION}; rs.convert reads others"
            )
        self._snapshot, self._annotations = _snapshot_of(path, pin, entries)
        described = self._snapshot.describe()
        self._stored_schema, metadata = folder.interpret(path, *described, self._snapshot.cost_given())
        vars(self).update(path=path, metadata=metadata)
        # For a view, the positions of its episodes in the snapshot.
        self._chosen = chosen

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may have attributes of its own.
        is_own = type(self) is Dataset or hasattr(Dataset, name) or name in ("path", "metadata")
        if is_own and not name.startswith("_"):
            raise AttributeError(
                f"{name}: a Dataset is read-only. Store changes with annotate, or with rs.save's map= or metadata="
            )
        super().__setattr__(name, value)

    @cached_property
    def _identities(self) -> Identities:
        return Identities(self._stored_source)

    @cached_property
    def _covering(self) -> Covering:
        return Covering(self._annotations, self._stored_schema, self._snapshot.pin(), lambda: self._identities)

    @cached_property
    def _schema(self) -> Schema:  # type: ignore[override]
        return self._covering.schema

    @cached_property
    def _stored_source(self) -> _core.Source:
        whole = self._snapshot.source()
        return whole if self._chosen is None else whole.select(self._chosen)

    @cached_property
    def _source(self) -> _core.Source:  # type: ignore[override]
        return self._covering.source(self._stored_source)

    @cached_property
    def _codecs(self) -> dict[str, codecs.Codec]:
        return codecs.by_name(self._stored_schema, self._snapshot.codecs())

    def _encoded_reader(self, keys: Sequence[str], pictures: Collection[str]) -> _core.Reader:
        """Gives the pictures of these names as their encoded bytes."""
        numbers = [number for number, field in enumerate(self._schema.fields) if field.name in pictures]
        return self._reader(keys, self._source.encoded(numbers) if numbers else None)

    def __getstate__(self) -> tuple[Any, ...]:
        gaps = None if self._chosen is None else zlib.compress(np.diff(self._chosen, prepend=np.uint32(0)).tobytes())
        return self.path, self._snapshot.pin(), gaps, [tuple(entry) for entry in self._annotations.entries()]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        path, pin, gaps, entries = state
        chosen = None if gaps is None else np.frombuffer(zlib.decompress(gaps), np.uint32).cumsum(dtype=np.uint32)
        self._open(path, pin, chosen, [Entry(*entry) for entry in entries])

    def __len__(self) -> int:
        """The number of steps."""
        return self._snapshot.steps() if self._chosen is None else self._stored_source.steps()

    @cached_property
    def _step_bytes(self) -> int:
        # Only the files tell how long the texts and infos are.
        return max(self._schema.step_bytes(), self._snapshot.size() // max(self._snapshot.steps(), 1))

    @cached_property
    def _table(self) -> dict[str, Array]:
        return {key: read_only(column) for key, column in self._stored_source.episodes().items()}

    def _raw_table(self) -> dict[str, Array]:
        return self._table

    @cached_property
    def _finished_table(self) -> Table:
        table = super()._episode_table()
        if "cost" in table and "cost" in self._schema.annotations:
            table["cost"] = self._episode_sums("cost").reshape(len(table["id"]), -1).sum(axis=1)
        return map_leaves(read_only, table | self._annotated_columns)  # type: ignore[no-any-return]

    @cached_property
    def _annotated_columns(self) -> Table:
        return self._covering.columns(self._identities) if self._covering.of_episodes else {}

    def _episode_table(self) -> Table:
        return map_leaves(lambda column: column, self._finished_table)  # type: ignore[no-any-return]

    def _explaining(self, found: Steps) -> Steps:
        return Explaining(found, self._schema.lacking) if self._schema.lacking else found

    def __getitem__(self, index: str | int | slice | ArrayLike) -> Any:
        if isinstance(index, str):
            return self._field(index)
        if isinstance(index, slice):
            steps = range(len(self))[index]
            if steps.step == 1:
                return self._explaining(self._decoded(self._steps.run(steps.start, len(steps))))
            index = np.arange(steps.start, steps.stop, steps.step)
        positions = _positions("index", index, len(self))
        found = self._decoded(self._steps.take(positions.reshape(-1)))
        if positions.ndim != 1:
            found = map_leaves(lambda column: column.reshape(positions.shape + column.shape[1:])[()], found)
        return self._explaining(found)

    @cached_property
    def _parts(self) -> dict[str, tuple[Any, Reads]]:
        """Each field, branch and leaf, with the numbers of its fields and the rows that they are read from."""
        keys = stored_keys(self._schema)
        trees = {key: subtrees(stored_tree(self._schema, key), key) for key in keys}
        inner = {name: (tree, stored_reads(key)) for key in keys for name, tree in trees[key].items()}
        return inner | {key: (trees[key][key], stored_reads(key)) for key in keys}

    def _part(self, key: str) -> tuple[Any, Reads]:
        if key not in self._parts:
            reason = next((why for name, why in self._schema.lacking.items() if is_under(key, name)), None)
            raise KeyError(reason or f"expected one of the fields {list(self._parts)}, got {key!r}")
        return self._parts[key]

    def _field(self, key: str) -> Any:
        columns = Columns(self._schema)
        template = columns.fields(*self._part(key))
        found = _core.Reader(self._source, columns.columns, template).run(0, len(self))
        if key == "info":
            return self._decoded({key: found})[key]
        is_info = key.startswith("info/") and key not in self._schema.extras
        return self._decoded({"info": {key[5:]: found}})["info"][key[5:]] if is_info else found

    def __contains__(self, key: object) -> bool:
        """Whether `data[key]` is a field."""
        return isinstance(key, str) and key in self._parts

    def __getitems__(self, indices: Sequence[int]) -> list[Steps]:
        """The steps of one `DataLoader` batch, read in one native call."""
        steps = self[np.asarray(indices, np.int64)]
        return [map_leaves(lambda column, row=row: column[row], steps) for row in range(len(indices))]

    def episode(self, index: int) -> Steps:
        """Return one episode: a dict of its steps, as `data[a:b]` gives them, and of its row in `episodes`.

        The arrays are read-only. Large ones are memory-mapped, so only the parts that you use are read, but all
        compressed fields are decoded: `data.select([index])["action"]` reads one field alone. `seed` is None if it is
        not known. If infos are stored whole, `infos` has the reset's (`{}` if none was recorded) and then each step's.

        Args:
            index: The episode's position in `episodes`, which may differ from its id. Negative ones count from the end.
        """
        position = position_in("episode", index, self._stored_source.episode_count())
        return self._read_episode(position, stored_keys(self._schema))

    def _episode_on_demand(self, position: int) -> Mapping[str, Any]:
        """As `episode`, but pictures are decoded only if they are asked for."""
        keys, pictures = stored_keys(self._schema), codecs.lossy(self._codecs)
        later = [key for key in keys if any(is_under(name, key.removeprefix("next_")) for name in pictures)]
        episode = self._read_episode(position, [key for key in keys if key not in later])
        if not later:
            return episode
        view = self.select([position])

        def reading(name: str, tree: Any) -> Any:
            if isinstance(tree, dict):
                return OnDemand({key: reading(f"{name}/{key}", part) for key, part in tree.items()})
            return cache(lambda: map_leaves(read_only, view[name]))

        return OnDemand(episode | {key: reading(key, stored_tree(self._schema, key)) for key in later})

    def _read_episode(self, position: int, keys: Sequence[str]) -> Steps:
        line = self._source.episodes(position)
        first, length = int(line["first_step"][0]), int(line["length"][0])

        def mapped(key: str) -> Any:
            tree = self._schema.tree.get("obs" if key == "next_obs" else key, {})
            maps = map_leaves(lambda field: self._source.map(position, field), tree)
            if key == "info" or any(rows is None for rows in leaves(maps).values()):
                return None
            return map_leaves(lambda rows: rows[:-1] if key == "obs" else rows[1:], maps)

        found = dict.fromkeys(keys)
        if length * self._step_bytes >= _MAPPED_BYTES:
            found = {key: mapped(key) for key in keys}
        rest = [key for key in keys if found[key] is None]
        reader = self._steps if rest == stored_keys(self._schema) else self._reader(rest)
        found |= self._decoded(reader.run(first, length))
        annotated = map_leaves(lambda column: column[position], self._annotated_columns)
        episode = self._episode(line, found)
        episode |= {name: value for name, value in annotated.items() if name not in episode}
        if self._schema.info is True:
            before, after = self._info_texts.run(first, length)
            episode["infos"] = infos.decode_whole(np.concatenate([before[:1], after[0]], axis=None))
        return self._explaining(episode)

    @cached_property
    def _info_texts(self) -> _core.Reader:
        """Reads the whole info before each step, and each info field after it, as they are stored."""
        columns, fields = Columns(self._schema), tuple(self._schema.info_fields)
        template = (columns.fields(fields[0], BEFORE), columns.fields(fields, AFTER))
        return _core.Reader(self._source, columns.columns, template)

    def select(self, episodes: ArrayLike | slice) -> Dataset:
        """Return a view of some episodes. It copies nothing, keeps their ids, and works wherever a `Dataset` does.

        Args:
            episodes: A mask over the rows of the episode table, a slice, or positions in the order wanted.
        """
        count = self._stored_source.episode_count()
        wanted = np.arange(count)[episodes] if isinstance(episodes, slice) else episodes
        positions = _positions("episodes", wanted, count).reshape(-1).astype(np.uint32)
        chosen = positions if self._chosen is None else self._chosen[positions]
        return self._derived(chosen, self._stored_source.select(positions), self._annotations)

    def _derived(self, chosen: Array | None, source: _core.Source, annotations: Annotations) -> Dataset:
        other = Dataset.__new__(Dataset)
        other._snapshot, other._stored_schema = self._snapshot, self._stored_schema
        other._chosen, other._stored_source, other._annotations = chosen, source, annotations
        vars(other).update(path=self.path, metadata=copy.deepcopy(self.metadata))
        return other

    def annotate(self, *, steps: Mapping[str, Any] | None = None, episodes: Mapping[str, Any] | None = None) -> Dataset:
        """Add fields to the dataset on disk, without copying it, and return a new snapshot of these episodes.

        All names are committed at once: after a kill or an error, none is. A name that was annotated before is
        replaced, and None removes it. The name of a stored field or column is refused. See
        [Annotations](datasets.md#annotations).

        Args:
            steps: New fields of steps, by name. Each is an array with a row for each step, or a function that takes an
                episode and returns its rows. Values may be text, or dicts of arrays. JPEG and video are decoded only
                if the function reads them.
            episodes: New columns of `episodes`, likewise, with one value for each episode.
        """
        annotate(self, steps, episodes)
        return self._derived(
            self._chosen, self._stored_source, Annotations(self._snapshot.folder(), self._snapshot.uid())
        )

    @cached_property
    def tasks(self) -> list[Any]:
        """The items of `rs.collect(tasks=)`. The `task` column of `episodes` has positions in this list."""
        return [values.loads(text) for text in self._annotations.tasks()]

    def split(self, fractions: Sequence[float], seed: int | None = None) -> list[Dataset]:
        """Divide whole episodes at random among views, such as a training and a validation set.

        Args:
            fractions: Each view's fraction of the episodes. They must add up to 1. A view whose fraction is not 0 gets
                at least one episode.
            seed: Chooses the division. None is as 0, so that every process and every run gets the same parts.
        """
        shares = np.asarray(fractions)
        are_numbers = shares.ndim == 1 and shares.dtype.kind in "iuf"
        if not are_numbers or not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
            raise ValueError(f"fractions: expected numbers that are not negative and add up to 1, got {fractions!r}")
        if self._chosen is not None and len(np.unique(self._chosen)) < len(self._chosen):
            raise ValueError("split: expected a view that has each episode once, so that no two parts share one")
        order = np.random.default_rng(0 if seed is None else seed).permutation(self._stored_source.episode_count())
        parts = np.split(order, np.cumsum(_part_sizes(shares, len(order)))[:-1])
        return [self.select(np.sort(part)) for part in parts]

    def statistics(self, keys: Sequence[str] | None = None, *, quantiles: ArrayLike | None = None) -> dict[str, Any]:
        """Return the `mean`, `std`, `min` and `max` of each numeric field over all steps, element by element.

        `statistics()["obs"]["mean"]` is `data["obs"].mean(axis=0)` in float64, from one streaming pass. For a Dict or
        Tuple space, each of the four is nested as the space is.

        Args:
            keys: The fields or leaves wanted. By default all.
            quantiles: Numbers from 0 to 1. Adds `quantiles`, with a row for each. They are exact, as `np.quantile`'s in
                float64, and take a few more passes but no more memory.
        """
        keys = ["obs", "action", "reward", "next_obs", *self._schema.extras] if keys is None else names("keys", keys)
        return field_statistics(self._source, self._schema, {key: self._part(key) for key in keys}, quantiles)

    def verify(self, *, progress: Callable[[int, int], object] | None = None) -> None:
        """Check every byte of the dataset's files against their checksums.

        Args:
            progress: Called now and then with the number of bytes checked, and their total.

        Raises:
            FormatError: Something is damaged. The message names the episodes.
        """
        total = self._snapshot.size()
        try:
            self._snapshot.verify(lambda checked: progress and progress(checked, total))
        except FormatError:
            if _snapshot_of(self.path, None, ())[0].uid() != self._snapshot.uid():
                raise FormatError(f"{self.path} was replaced by another dataset after it was opened") from None
            raise
        self._annotations.verify()

    def __repr__(self) -> str:
        steps, episodes = len(self), self._stored_source.episode_count()
        counts = f"{steps:,} step{'s' * (steps != 1)} in {episodes:,} episode{'s' * (episodes != 1)}"
        return f"Dataset({'' if self._chosen is None else 'a view of '}{str(self.path)!r}: {counts}; {self._summary()})"


def _snapshot_of(path: Path, pin: str | None, entries: Sequence[Entry] | None) -> tuple[_core.Snapshot, Annotations]:
    """Opens one dataset's files. If `overwrite=True` replaces them meanwhile, it starts again."""
    while True:
        before = _description(path)
        try:
            snapshot = _core.Snapshot(path, pin)
            annotations = Annotations(snapshot.folder(), snapshot.uid(), entries)
        except (FormatError, OSError):
            if _description(path) == before:
                raise
        else:
            if _description(path) == before:
                return snapshot, annotations


def _description(path: Path) -> bytes:
    """The start of `dataset.json`. It has the dataset's uid, and changes before any file of a replaced one goes."""
    with (path / folder.DESCRIPTION).open("rb") as file:
        return file.read(256)


def _part_sizes(shares: Array, count: int) -> Array:
    """How many of `count` episodes each share gets. One that is not 0 gets at least one."""
    sizes: Array = np.diff(np.round(np.cumsum(shares)[:-1] * count).astype(int), prepend=0, append=count)
    wanted = np.count_nonzero(shares)
    if 0 < count < wanted:
        raise ValueError(f"fractions: expected an episode for each of {wanted} parts, got {count} in all")
    for part in np.flatnonzero((shares > 0) & (sizes == 0) & (count > 0)):
        sizes[sizes.argmax()] -= 1
        sizes[part] = 1
    return sizes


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
