"""Between Tianshou's `Batch`, which Qlib's policies and hooks expect, and plain dicts of arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


class _Batch(dict[str, Any]):
    """For a program without Tianshou: a dict whose keys are also attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None


def as_batch(tree: Any) -> Any:
    """Return `tree` with each dict as a Batch: Tianshou's own, if the program has imported that."""
    if not isinstance(tree, dict):
        return tree
    kind = getattr(sys.modules.get("tianshou.data"), "Batch", _Batch)
    return kind({key: as_batch(value) for key, value in tree.items()})


def as_tree(value: Any) -> Any:
    """Return `value` with each Batch, and each sequence of one dict an env, as a dict of arrays."""
    if hasattr(value, "keys"):
        return {key: as_tree(part) for key, part in value.items()}
    rows = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1)
    if rows and len(value) and hasattr(value[0], "keys"):
        return {key: as_tree([row[key] for row in value]) for key, _ in value[0].items()}
    return np.array(value) if isinstance(value, list) else value


def row_of(tree: Any, row: int) -> Any:
    """Return one env's part of a tree, or of a list with an item for each env."""
    if isinstance(tree, dict):
        return {key: row_of(value, row) for key, value in tree.items()}
    return tuple(row_of(value, row) for value in tree) if isinstance(tree, tuple) else tree[row]
