"""Infos as a dict for each step, and as arrays. A key `_k` says in which rows `k` is present, as in Gymnasium."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


def unstack(arrays: Mapping[str, Any], rows: int) -> list[dict[str, Any]]:
    """A dict for each row."""
    infos: list[dict[str, Any]] = [{} for _ in range(rows)]
    masks = {key[1:]: mask for key, mask in arrays.items() if key[:1] == "_" and key[1:] in arrays and _is_mask(mask)}
    for key, values in arrays.items():
        if key[:1] == "_" and key[1:] in masks:
            continue
        values = unstack(values, rows) if isinstance(values, Mapping) else values
        for row in np.flatnonzero(masks[key]) if key in masks else range(rows):
            infos[row][key] = values[row]
    return infos


def _is_mask(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == bool and values.ndim == 1


def stack(infos: Sequence[Mapping[str, Any]], refuse: Callable[[str], object]) -> dict[str, Any]:
    """Arrays and lists of text. `refuse` is told of each key whose values make neither."""
    arrays = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        present = np.array([info.get(key) is not None for info in infos])
        values = [info[key] for info in infos if info.get(key) is not None]
        column: Any = None
        if all(isinstance(value, Mapping) for value in values):
            column = stack([info.get(key) or {} for info in infos], refuse)
            if not column:
                continue
        elif all(isinstance(value, str) for value in values):
            column = [info.get(key) or "" for info in infos]
        elif (numbers := _numbers(values)) is not None:
            column = np.zeros((len(infos), *numbers.shape[1:]), numbers.dtype)
            column[present] = numbers
        if column is None or "/" in str(key) or key in ("", "."):
            refuse(str(key))
            continue
        arrays[str(key)] = column
        if not present.all():
            arrays[f"_{key}"] = present
    return arrays


def _numbers(values: list[Any]) -> Any:
    try:
        array = np.array(values)
    except ValueError:  # ragged
        return None
    return array if array.dtype.kind in "biuf" and array.size else None
