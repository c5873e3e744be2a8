"""Infos as Gymnasium's vector envs batch them: a column for each key, and `_key` for the rows that have it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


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
