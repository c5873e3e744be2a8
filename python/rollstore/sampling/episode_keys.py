"""The keys `episode_<column>`. A dataset's come from its table of episodes, and a buffer's from its rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollstore.arrays import Array, to_numpy
from rollstore.sampling.narrowing import is_blurred
from rollstore.sampling.options import Source
from rollstore.storage.access import schema_of
from rollstore.storage.columns import Column
from rollstore.storage.dataset import Dataset
from rollstore.storage.source import ENDS, STARTS

_PROPERTIES = {
    **dict.fromkeys(("length", "start", "end", "policy", "task", "env"), "int64"),
    **dict.fromkeys(("has_seed", "has_final_obs"), "bool"),
    "seed": "uint64",
}


class Vocabulary:
    """Numbers the texts of a column, since the core gathers numbers. Padding is 0, and the empty text."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._codes = {text: code for code, text in enumerate(["", *texts])}
        self._texts = np.array(list(self._codes), object)

    def encode(self, texts: Iterable[str]) -> Array:
        codes = np.array([self._codes.setdefault(text, len(self._codes)) for text in texts], np.int64)
        self._texts = np.array(list(self._codes), object)
        return codes

    def decode(self, codes: Any) -> Array:
        return self._texts[to_numpy(codes)]  # type: ignore[no-any-return]


def episode_values(source: Source, column: str) -> Any:
    """A dataset's arrays for this column, a buffer's `Column`, or None if there is no such column."""
    if isinstance(source, Dataset):
        return source.episodes.get(column)
    schema = schema_of(source)
    if column == "return" or (column == "cost" and schema.has_cost):
        return [Column("total", "float64", schema.tree["reward" if column == "return" else "cost"])]
    return [Column(column, _PROPERTIES[column])] if column in _PROPERTIES else None


def episode_column(name: str, values: Any, vocabularies: dict[str, Vocabulary]) -> Column:
    """The column of one leaf of `episode_values`, in its own dtype. Text gets a vocabulary, which sources share."""
    if name in ("episode_start", "episode_end"):
        vocabularies.setdefault(name, Vocabulary((STARTS if name == "episode_start" else ENDS).tolist()))
    if isinstance(values, list):
        return values[0]  # type: ignore[no-any-return]
    if values.dtype.kind in "OU":
        texts = ["" if text is None else text for text in values.tolist()]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"fields: expected {name} to hold text, or numbers of one shape; got other objects")
        values = vocabularies.setdefault(name, Vocabulary()).encode(texts)
    return Column("table", values.dtype.name, numbers=values.shape[1:], table=values.tobytes())


def in_dtype(column: Column, dtype: str) -> tuple[Column, bool, bool]:
    """A table in another dtype, whether that changes a value by more than rounding, and whether it blurs one."""
    values = np.frombuffer(column.table, column.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    changed = np.isinf(cast) & np.isfinite(values) if cast.dtype.kind == "f" else cast != values
    return column._replace(dtype=dtype, table=cast.tobytes()), bool(changed.any()), is_blurred(values, cast)
