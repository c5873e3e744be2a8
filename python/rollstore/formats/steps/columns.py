"""Arrays that are read a slice of rows at a time, and ways to rearrange them without reading them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rollstore.nested import leaves, map_leaves

Array = NDArray[Any]
Tree = Any  # a column or an array, or dicts and tuples of them

CHUNK_BYTES = 4 << 20
_MOST_ALIGNED_BYTES = 256 << 20


class Column(Protocol):
    """What a NumPy array, an HDF5 dataset and a member of an npz file have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class Lazy:
    """A column whose rows `start` to `stop` come from a function."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return self.read(start, stop) if start < stop else np.empty((0, *self.shape[1:]), self.dtype)


@dataclass(frozen=True)
class Encoded(Lazy):
    """A column of encoded pictures, as a writer takes them. `codec` is spelled as in a dataset's description."""

    picture: tuple[int, ...]
    codec: Any


def stretch(tree: Tree, start: int, stop: int) -> Tree:
    """These rows of each column."""

    def part(column: Column) -> Column:
        changes: Any = {"shape": (stop - start, *column.shape[1:]), "read": lambda a, b: column[start + a : start + b]}
        return replace(column, **changes) if isinstance(column, Encoded) else Lazy(dtype=column.dtype, **changes)

    return map_leaves(part, tree)


def mapped(column: Column, change: Callable[[Array], Array], shape: Sequence[int], dtype: DTypeLike) -> Column:
    """Apply `change` to each slice that is read. `shape` is that of one changed row."""
    return Lazy((column.shape[0], *shape), np.dtype(dtype), lambda start, stop: change(column[start:stop]))


def squeezed(column: Column) -> Column:
    """Read (N, 1) as (N,), and any other shape as it is."""
    return mapped(column, np.ravel, (), column.dtype) if column.shape[1:] == (1,) else column


def constant(value: bool | float, rows: int) -> Column:
    """One value in every row."""
    return Lazy((rows,), np.asarray(value).dtype, lambda start, stop: np.full(stop - start, value))


def marks(positions: ArrayLike, rows: int) -> Column:
    """A flag that is set at these ascending positions."""
    positions = np.asarray(positions, np.int64)

    def read(start: int, stop: int) -> Array:
        flags = np.zeros(stop - start, bool)
        flags[positions[np.searchsorted(positions, start) : np.searchsorted(positions, stop)] - start] = True
        return flags

    return Lazy((rows,), np.dtype(bool), read)


def spans(tree: Tree, starts: ArrayLike, lengths: ArrayLike) -> Tree:
    """The rows `starts[i]` to `starts[i] + lengths[i]` of each column, one span after another."""
    ends = np.cumsum(lengths, dtype=np.int64)
    shifts = np.asarray(starts, np.int64) + np.asarray(lengths, np.int64) - ends

    def read(column: Column, start: int, stop: int) -> Array:
        low, high = np.searchsorted(ends, [start, stop - 1], "right")
        counts = np.diff(np.minimum(ends[low : high + 1], stop), prepend=start)
        rows = np.arange(start, stop) + np.repeat(shifts[low : high + 1], counts)
        gaps = np.diff(rows)  # Spans with at most a row between them are read together.
        runs = np.split(rows, np.flatnonzero((gaps < 1) | (gaps > 2)) + 1)
        parts = [column[run[0] : run[-1] + 1].take(run - run[0], axis=0) for run in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    total = int(ends[-1]) if len(ends) else 0
    return map_leaves(lambda c: Lazy((total, *c.shape[1:]), c.dtype, lambda a, b: read(c, a, b)), tree)


def joined(part: Callable[[int], Column], lengths: ArrayLike, shape: Sequence[int], dtype: DTypeLike) -> Column:
    """Many columns end to end, each opened only while it is read."""
    edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])

    def read(start: int, stop: int) -> Array:
        low, high = np.searchsorted(edges, [start, stop - 1], "right") - 1
        return np.concatenate([part(i)[max(start - edges[i], 0) : stop - edges[i]] for i in range(low, high + 1)])

    return Lazy((int(edges[-1]), *shape), np.dtype(dtype), read)


def take(tree: Tree, start: int, stop: int) -> Tree:
    """Read rows of every column, in C order and native byte order. Text comes as lists of str."""

    def read(column: Column) -> Any:
        rows = column[start:stop]
        return rows.tolist() if rows.dtype.kind in "OU" else np.ascontiguousarray(rows, rows.dtype.newbyteorder("="))

    return map_leaves(read, tree)


def chunks(tree: Tree, rows: int) -> Iterator[tuple[int, int]]:
    """Split `rows` into ranges over which all the columns together take a few megabytes."""
    columns: Iterable[Column] = leaves(tree, "").values()
    width = max(1, sum(c.dtype.itemsize * math.prod(c.shape[1:]) for c in columns))
    width += sum(math.prod(c.picture) // 32 for c in columns if isinstance(c, Encoded))
    # HDF5 inflates a whole chunk for any row of it, so shorter reads would inflate it many times over.
    stored = [c.chunks[0] for c in columns if getattr(c, "chunks", None) and getattr(c, "compression", None)]  # type: ignore[attr-defined]
    step = max(1, CHUNK_BYTES // width, min(max(stored, default=0), _MOST_ALIGNED_BYTES // width))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def scan(column: Column) -> Iterator[tuple[int, Array]]:
    """Go through one column, giving each chunk with the position of its first row."""
    return ((start, column[start:stop]) for start, stop in chunks(column, column.shape[0]))


def where(flags: Column) -> Array:
    """The positions at which a flag is set."""
    return np.concatenate([np.empty(0, np.int64), *(start + np.flatnonzero(chunk) for start, chunk in scan(flags))])


def differs(left: Tree, right: Tree) -> Array:
    """For each pair of rows, whether any bit differs: storage's test of whether an episode goes on."""

    def compare(a: Any, b: Any) -> Any:
        if isinstance(a, list):
            return np.array(a, object) != np.array(b, object)
        bits = f"u{a.itemsize}"
        return (a.view(bits) != b.view(bits)).any(axis=tuple(range(1, a.ndim)))

    return np.any(list(leaves(map_leaves(compare, left, right), "").values()), axis=0)  # type: ignore[no-any-return]
