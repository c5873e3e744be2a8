"""Picks and replaces rows in batches: arrays or tensors, nested in dicts and tuples, one row per env."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


def _map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: _map(fn, part, *(other[key] for other in others)) for key, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        parts = [_map(fn, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return fn(tree, *others)


def take(batch: Any, rows: Rows) -> Any:
    """Return a copy of these rows."""
    if type(batch) is np.ndarray:
        return batch.take(rows, 0)
    return _map(lambda leaf: leaf[rows], batch)


def copy(batch: Any) -> Any:
    """Return a batch that shares no memory with this one."""
    if type(batch) is np.ndarray:
        return batch.copy()
    return _map(lambda leaf: leaf.clone() if hasattr(leaf, "clone") else np.array(leaf), batch)


def put(batch: Any, rows: Rows, values: Any) -> Any:
    """Write `values` into these rows, in place where the dtype can hold them, and return the batch."""
    if type(batch) is np.ndarray:
        return _put_leaf(batch, values, rows)
    return _map(lambda leaf, new: _put_leaf(leaf, new, rows), batch, values)


def _put_leaf(leaf: Any, values: Any, rows: Rows) -> Any:
    if leaf.dtype != values.dtype:
        if isinstance(leaf, np.ndarray):
            leaf = leaf.astype(np.promote_types(leaf.dtype, np.asarray(values).dtype))
        else:
            import torch

            values = torch.as_tensor(values, device=leaf.device)
            dtype = torch.promote_types(leaf.dtype, values.dtype)
            leaf, values = leaf.to(dtype), values.to(dtype)
    leaf[rows] = values
    return leaf


def widen(batch: Any, n: int) -> Any:
    """Return `n` rows like this batch's first, to be written over."""
    return take(batch, np.zeros(n, np.int64))


def first(batch: Any) -> Any:
    """Return the first row, without its leading axis."""
    return _map(lambda leaf: leaf[0], batch)


def to_numpy(value: Any) -> Any:
    """Return arrays for tensors on any device, and for lists, keeping dicts and tuples."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, dict):
        return {key: to_numpy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(to_numpy(part) for part in value)
    if hasattr(value, "detach"):
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type.
            value = value.float()
        return value.numpy(force=True)
    return np.asarray(value)


def check_rows(name: str, batch: Any, n: int) -> None:
    """Raise unless every leaf is an array or a tensor with a leading axis of `n`."""

    def check(leaf: Any) -> None:
        shape = getattr(leaf, "shape", None)
        if shape is None or tuple(shape[:1]) != (n,):
            got = type(leaf).__name__ if shape is None else f"shape {tuple(shape)}"
            raise ValueError(
                f"{name}: expected arrays or tensors with a leading axis of {n}, one row an env, got {got}"
            )

    _map(check, batch)
