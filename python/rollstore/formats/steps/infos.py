"""Infos as the arrays that files hold. A key `_k` says in which rows `k` is present, as in Gymnasium."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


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
