"""Batches: arrays or tensors, nested in dicts and tuples, with one row for each env."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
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


class Batcher:
    """Batches of a space whose values are single arrays. `batcher` picks the class for any space."""

    def __init__(self, name: str, space: Space[Any], *, warn: bool) -> None:
        self.name = name
        self.shape = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        self._warn = warn
        self._bounds: list[NDArray[Any]] | None = None
        if isinstance(space, spaces.Box) and (np.isfinite(space.low).any() or np.isfinite(space.high).any()):
            # One number for all dimensions spares NumPy the broadcasting.
            self._bounds = [np.array(b.flat[0]) if (b == b.flat[0]).all() else b for b in (space.low, space.high)]

    def stack(self, values: Sequence[Any]) -> Any:
        """Return a new batch of these single values."""
        try:
            batch = np.array(values)
        except ValueError:
            batch = None
        if batch is None or batch.shape[1:] != self.shape:
            got = next((np.shape(value) for value in values if np.shape(value) != self.shape), "a ragged value")
            raise ValueError(f"{self.name}: expected shape {self.shape}, got {got}")
        return batch if batch.dtype == self.dtype else self._cast(batch)

    def conform(self, batch: Any, n: int) -> Any:
        """Return `batch` as `n` rows in the space's dtype. The result may share its memory."""
        if type(batch) is not np.ndarray:
            batch = np.asarray(to_numpy(batch))
        if batch.shape != (n, *self.shape):
            raise ValueError(
                f"{self.name}: expected shape {(n, *self.shape)}, that is {self.shape} for each of {n} envs, "
                f"got {batch.shape}"
            )
        return batch if batch.dtype == self.dtype else self._cast(batch)

    def split(self, batch: Any) -> Sequence[Any]:
        """Return the rows of a copy, which the receiver may keep or change."""
        rows: Sequence[Any] = batch.copy()
        return rows

    def clip(self, batch: Any) -> Any:
        """Return the batch within the bounds of its Box spaces."""
        if self._bounds is None:
            return batch
        return np.minimum(np.maximum(batch, self._bounds[0]), self._bounds[1])

    def _cast(self, batch: NDArray[Any]) -> NDArray[Any]:
        if batch.dtype.kind not in "biuf":
            raise ValueError(f"{self.name}: expected {self.dtype} values, got {batch.dtype}: {batch.ravel()[:3]}")
        if self.dtype.kind == "f":
            cast = batch.astype(self.dtype)
            if self._warn and not np.array_equal(cast, batch, equal_nan=True):
                self._warn = False
                warnings.warn(
                    f"{self.name}: {batch.dtype} values are rounded to the space's {self.dtype}", stacklevel=2
                )
            return cast
        with np.errstate(invalid="ignore"):
            cast = batch.astype(self.dtype)
        if not np.array_equal(cast, batch):
            raise ValueError(
                f"{self.name}: expected {self.dtype} values, got {batch[cast != batch][0]} ({batch.dtype})"
            )
        return cast


class _Texts(Batcher):
    def __init__(self, name: str) -> None:
        self.name, self._bounds = name, None

    def stack(self, values: Sequence[Any]) -> Any:
        for value in values:
            if not isinstance(value, str):
                raise ValueError(f"{self.name}: expected a str, got {type(value).__name__}")
        return np.array([str(value) for value in values], dtype=object)

    def conform(self, batch: Any, n: int) -> Any:
        if isinstance(batch, str) or len(batch) != n:
            raise ValueError(f"{self.name}: expected a sequence of {n} strings, got {batch!r}")
        return self.stack(batch)


class _Nested(Batcher):
    def __init__(self, name: str, space: Any, *, warn: bool) -> None:
        self.name = name
        self._named = isinstance(space, spaces.Dict)
        parts: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        self._parts = {key: batcher(f"{name}/{key}", part, warn=warn) for key, part in parts}

    def stack(self, values: Sequence[Any]) -> Any:
        for value in values:
            self._check(value)
        return self._join([part.stack([value[key] for value in values]) for key, part in self._parts.items()])

    def conform(self, batch: Any, n: int) -> Any:
        self._check(batch)
        return self._join([part.conform(batch[key], n) for key, part in self._parts.items()])

    def split(self, batch: Any) -> Sequence[Any]:
        columns = [part.split(batch[key]) for key, part in self._parts.items()]
        return [self._join(row) for row in zip(*columns, strict=True)]

    def clip(self, batch: Any) -> Any:
        return self._join([part.clip(batch[key]) for key, part in self._parts.items()])

    def _join(self, parts: Sequence[Any]) -> Any:
        return dict(zip(self._parts, parts, strict=True)) if self._named else tuple(parts)

    def _check(self, value: Any) -> None:
        if self._named:
            if not isinstance(value, Mapping) or value.keys() != self._parts.keys():
                got = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise ValueError(f"{self.name}: expected a dict with the keys {list(self._parts)}, got {got}")
        elif not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(self._parts):
            got_length = f" of {len(value)}" if hasattr(value, "__len__") else ""
            raise ValueError(
                f"{self.name}: expected a tuple of {len(self._parts)}, got {type(value).__name__}{got_length}"
            )


def batcher(name: str, space: Space[Any], *, warn: bool = True) -> Batcher:
    """Return the batcher of a space. `warn` says whether rounding a float deserves a warning."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return _Nested(name, space, warn=warn)
    if isinstance(space, spaces.Text):
        return _Texts(name)
    return Batcher(name, space, warn=warn)


def reals(name: str, values: Any) -> NDArray[np.float64]:
    """Return a new float64 array of rewards or costs, refusing what is not a number."""
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(f"{name}: expected the same shape from every env, got {values!r}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name}: expected numbers, got {values!r}")
    return array.astype(np.float64, copy=False)


def flags(name: str, values: Any, n: int) -> NDArray[np.bool_]:
    """Return a new array of `n` end flags."""
    array = np.array(values, dtype=np.bool_)
    if array.size != n:
        raise ValueError(f"{name}: expected one flag for each of {n} envs, got shape {array.shape}")
    return array if array.ndim == 1 else array.reshape(n)
