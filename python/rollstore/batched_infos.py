"""Infos as Gymnasium's vector envs batch them: a column for each key, and `_key` for the rows that have it."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, overload

import numpy as np

from rollstore.arrays import Array


def unbatch(info: Mapping[Any, Any], rows: Sequence[int]) -> list[dict[Any, Any]]:
    """A dict for each of `rows`. A value without rows goes into all of them."""
    dicts: list[dict[Any, Any]] = [{} for _ in rows]
    masks = {key[1:]: info[key] for key in info if str(key)[:1] == "_" and key[1:] in info and _is_mask(info[key])}
    for key, column in info.items():
        if str(key)[:1] == "_" and key[1:] in masks:
            continue
        if isinstance(column, Mapping):
            values = unbatch(column, rows)
        else:
            values = [column[row] for row in rows] if has_rows(column) else [column] * len(rows)
        mask = masks.get(key)
        for one, row, value in zip(dicts, rows, values, strict=True):
            if mask is None or mask[row]:
                one[key] = value
    return dicts


def has_rows(column: Any) -> bool:
    return isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0


def _is_mask(column: Any) -> bool:
    return has_rows(column) and (mask := np.asarray(column)).ndim == 1 and mask.dtype.kind in "biu"


class InfoColumns(Sequence[dict[str, Any]]):
    """Infos whose values are all numbers, kept as a column and a mask for each key so that no loop goes over them."""

    def __init__(self, columns: dict[str, tuple[Array, Array]], count: int) -> None:
        self.columns, self._count = columns, count

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, row: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> "InfoColumns": ...
    def __getitem__(self, row: int | slice) -> Any:
        rows = range(self._count)[row]
        if isinstance(rows, int):
            return {key: values[row] for key, (values, mask) in self.columns.items() if mask[row]}
        return InfoColumns({key: (values[row], mask[row]) for key, (values, mask) in self.columns.items()}, len(rows))

    def take(self, rows: Array) -> "InfoColumns":
        return InfoColumns({key: (values[rows], mask[rows]) for key, (values, mask) in self.columns.items()}, len(rows))


def join_infos(parts: Sequence[Any]) -> Sequence[dict[str, Any]]:
    def form(part: InfoColumns) -> dict[str, Any]:
        return {key: (values.dtype, values.shape[1:]) for key, (values, _) in part.columns.items()}

    if not all(isinstance(part, InfoColumns) and form(part) == form(parts[0]) for part in parts):
        return list(chain.from_iterable(parts))
    pairs = {key: zip(*(part.columns[key] for part in parts), strict=True) for key in parts[0].columns}
    columns = {key: (np.concatenate(values), np.concatenate(masks)) for key, (values, masks) in pairs.items()}
    return InfoColumns(columns, sum(map(len, parts)))
