"""Per-field statistics of a dataset."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import Array
from rollstore.nested import map_leaves
from rollstore.storage.columns import Column, Columns, Reads
from rollstore.storage.quantiles import quantiles_of
from rollstore.storage.schema import Schema

_CHUNK_VALUES = 1 << 18
_MAX_QUANTILES = 1 << 12


def field_statistics(
    source: _core.Source, schema: Schema, parts: Mapping[str, tuple[Any, Reads]], quantiles: Any
) -> dict[str, Any]:
    """`parts` has, for each key, the numbers of its fields and the rows that they are read from."""
    steps, wanted = source.steps(), None if quantiles is None else _checked(quantiles)
    if steps == 0:
        raise ValueError("statistics: expected a dataset with steps, got an empty one")
    every = Columns(schema)
    trees = {key: every.fields(*part) for key, part in parts.items()}
    numeric = {n: column for n, column in enumerate(every.columns) if not schema.fields[column.field or 0].variable}
    found: dict[int, dict[str, Any]] = {}
    for number, (mean, squares, low, high) in zip(numeric, source.statistics(list(numeric.values())), strict=True):
        shape = schema.fields[numeric[number].field or 0].shape
        values = {"mean": mean, "std": np.sqrt(squares / steps), "min": low, "max": high}
        found[number] = {name: value.reshape(shape)[()] for name, value in values.items()}
        if wanted is not None:
            rows = _quantiles(source, numeric[number], math.prod(shape), wanted)
            found[number]["quantiles"] = rows.reshape(len(wanted), *shape)

    def pick(name: str, tree: Any) -> Any:
        return map_leaves(lambda number: found[number][name] if number in found else None, tree)

    names = ["mean", "std", "min", "max", *(["quantiles"] if wanted is not None else [])]
    of_numbers = {key: tree for key, tree in trees.items() if not isinstance(tree, int) or tree in found}
    return {key: {name: pick(name, tree) for name in names} for key, tree in of_numbers.items()}


def _checked(quantiles: Any) -> Array:
    wanted = np.atleast_1d(quantiles)
    is_list = wanted.ndim == 1 and wanted.dtype.kind in "iuf" and 0 < len(wanted) <= _MAX_QUANTILES
    if not is_list or not ((wanted >= 0) & (wanted <= 1)).all():
        raise ValueError(f"quantiles: expected 1 to {_MAX_QUANTILES} numbers from 0 to 1, got {quantiles!r:.80}")
    return wanted.astype(np.float64)


def _quantiles(source: _core.Source, column: Column, elements: int, wanted: Array) -> Array:
    reader, steps, size = _core.Reader(source, [column], 0), source.steps(), max(1, _CHUNK_VALUES // max(elements, 1))

    def read() -> Iterator[Array]:
        for first in range(0, steps, size):
            yield reader.run(first, min(size, steps - first)).reshape(-1, elements)

    return quantiles_of(read, steps, elements, column.dtype, wanted)
