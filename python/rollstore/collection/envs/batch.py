"""Batches: arrays or tensors, nested in dicts and tuples, with one row for each env."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rollstore import _core
from rollstore.arrays import checked_cast, kind_of, to_numpy
from rollstore.collection.envs.arrays import Arrays, stacked
from rollstore.nested import map_leaves
from rollstore.storage.spaces import bounds_of

Rows = NDArray[np.int64]


_map = functools.partial(map_leaves, lists=True)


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
    if isinstance(leaf, np.ndarray) and getattr(values, "is_cpu", True):
        if leaf.dtype != values.dtype:
            values = to_numpy(values)
            leaf = leaf.astype(np.promote_types(leaf.dtype, values.dtype))
    else:  # A policy's state may start on the CPU, and go on where the policy has put it.
        import torch

        leaf, values = torch.as_tensor(leaf), torch.as_tensor(values)
        device, dtype = (values if leaf.is_cpu else leaf).device, torch.promote_types(leaf.dtype, values.dtype)
        leaf, values = leaf.to(device, dtype), values.to(device, dtype)
    leaf[rows] = values
    return leaf


def widen(batch: Any, n: int) -> Any:
    """Return `n` rows like this batch's first, to be written over."""
    return take(batch, np.zeros(n, np.int64))


def first(batch: Any) -> Any:
    """Return the first row, without its leading axis."""
    if type(batch) is tuple:
        return tuple([part[0] if type(part) is np.ndarray else first(part) for part in batch])
    return _map(lambda leaf: leaf[0], batch)


def zeros(space: Space[Any], n: int) -> Any:
    """Return `n` rows of zeros, or of empty strings."""
    if isinstance(space, spaces.Dict):
        return {key: zeros(part, n) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(zeros(part, n) for part in space.spaces)
    return (
        np.full(n, "", object) if isinstance(space, spaces.Text) else np.zeros((n, *(space.shape or ())), space.dtype)
    )


def missing(name: str, zeros: Any) -> Any:
    """Return what stands for an extra that was not given, in place of these zeros: NaN, or empty text."""

    def mark(leaf: Any) -> Any:
        if leaf.dtype.kind == "f":
            return np.full_like(leaf, np.nan)
        if leaf.dtype.kind == "O":
            return leaf
        raise ValueError(
            f"{name}: some steps come without this extra, and {leaf.dtype} has no value that says so. "
            "Give it at every step, in preprocess for random actions, or make it a float"
        )

    return map_leaves(mark, zeros)


def check_rows(name: str, batch: Any, n: int) -> None:
    """Raise unless every leaf is an array or a tensor with a leading axis of `n`."""
    if type(batch) is np.ndarray and batch.shape[:1] == (n,):
        return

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

    def __init__(self, name: str, space: Space[Any], arrays: Arrays, *, warn: bool) -> None:
        self.name, self._arrays = name, arrays
        self.shape = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        self._warn = warn
        self._space = space
        self._is_box = isinstance(space, spaces.Box)
        self._bounds = bounds_of(space)
        self._bounds_on_device: Any = None

    def stack(self, values: Sequence[Any]) -> Any:
        """Return a new batch of these single values."""
        try:
            batch = stacked(values)
        except ValueError:
            batch = None
        if batch is None or batch.shape[1:] != self.shape:
            got = next((np.shape(value) for value in values if np.shape(value) != self.shape), "a ragged value")
            raise ValueError(f"{self.name}: expected shape {self.shape}, got {got}")
        return batch if batch.dtype == self.dtype else self._cast(batch)

    def conform(self, batch: Any, n: int) -> Any:
        """Return `batch` as `n` rows in the space's dtype. The result may share its memory."""
        is_on_host = self._arrays.device is None
        if type(batch) is not np.ndarray:
            is_array = not is_on_host and kind_of(batch) != "numpy"
            batch = self._arrays.take_in(batch) if is_array else np.asarray(to_numpy(batch))
        if batch.shape != (n, *self.shape):
            are_scores = isinstance(self._space, spaces.Discrete) and batch.shape == (n, self._space.n)
            hint = ". If those are Q-values or logits, return their argmax, or a Categorical" if are_scores else ""
            raise ValueError(
                f"{self.name}: expected shape {(n, *self.shape)}, that is {self.shape} for each of {n} envs, "
                f"got {tuple(batch.shape)}{hint}"
            )
        if type(batch) is not np.ndarray:
            warn = functools.partial(self._warn_of_rounding, batch.dtype) if self._warn else None
            return self._arrays.checks.cast(self.name, batch, self.dtype, warn)
        batch = batch if batch.dtype == self.dtype else self._cast(batch)
        return batch if is_on_host else self._arrays.take_in(batch)

    def split(self, batch: Any) -> Sequence[Any]:
        """Return the rows of a copy, which the receiver may keep or change."""
        rows: Sequence[Any] = batch.copy()
        return rows

    def confine(self, batch: Any, clip: bool) -> Any:
        """Return actions as the envs are to get them. With `clip`, those of a Box are clipped and others checked."""
        if self._bounds is None:
            return batch
        if type(batch) is not np.ndarray:
            return self._confine_on_device(batch, clip)
        confined, outside, is_nan = _core.confine(batch, self._bounds[0], self._bounds[1], clip and self._is_box)
        if is_nan:
            got = next(row for row in batch if np.isnan(row).any())
            raise ValueError(f"{self.name}: expected numbers from the policy, got NaN: {got}")
        if outside and clip and not self._is_box:
            got = next((row for row in confined if not self._space.contains(row)), confined)
            raise ValueError(
                f"{self.name}: expected values in {self._space}, got {got}. "
                "If the env takes such actions, pass clip_actions=False"
            )
        return confined

    def _confine_on_device(self, batch: Any, clip: bool) -> Any:
        low, high = self._bounds_on_device = self._bounds_on_device or self._arrays.take_in(self._bounds)
        confined = batch.clamp(low, high) if clip and self._is_box and self.dtype != bool else batch.clone()
        is_odd = confined.isnan() if self._is_box else (confined < low) | (confined > high)
        self._arrays.checks.when(is_odd.any(), lambda: self.confine(to_numpy(confined), clip))
        return confined

    def _cast(self, batch: NDArray[Any]) -> NDArray[Any]:
        if not self._warn and self.dtype.kind == "f" and batch.dtype.kind in "biuf":
            return batch.astype(self.dtype)
        cast, rounded = checked_cast(self.name, batch, self.dtype)
        if rounded and self._warn:
            self._warn_of_rounding(batch.dtype)
        return cast

    def _warn_of_rounding(self, dtype: Any) -> None:
        self._warn = False
        warnings.warn(f"{self.name}: {dtype} values are rounded to the space's {self.dtype}", stacklevel=3)


class _Texts(Batcher):
    def __init__(self, name: str) -> None:
        self.name = name

    def confine(self, batch: Any, clip: bool) -> Any:
        return batch

    def stack(self, values: Sequence[Any]) -> Any:
        for value in values:
            if not isinstance(value, str):
                raise ValueError(f"{self.name}: expected a str, got {type(value).__name__}")
        return np.array([str(value) for value in values], dtype=object)

    def conform(self, batch: Any, n: int) -> Any:
        if isinstance(batch, str) or len(batch) != n:
            raise ValueError(f"{self.name}: expected a sequence of {n} strings, got {batch!r}")
        return self.stack(batch)


class _Objects(_Texts):
    """Values that have no fixed shape, such as sequences and graphs. They pass through, and cannot be stored."""

    def stack(self, values: Sequence[Any]) -> Any:
        return np.fromiter(values, object, len(values))

    def conform(self, batch: Any, n: int) -> Any:
        if len(batch) != n:
            raise ValueError(f"{self.name}: expected a sequence of {n} values, got {len(batch)}")
        return self.stack(batch)


class _Nested(Batcher):
    def __init__(self, name: str, space: Any, arrays: Arrays, *, warn: bool) -> None:
        self.name = name
        self._named = isinstance(space, spaces.Dict)
        parts: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        self._parts = {key: batcher(f"{name}/{key}", part, arrays, warn=warn) for key, part in parts}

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

    def confine(self, batch: Any, clip: bool) -> Any:
        return self._join([part.confine(batch[key], clip) for key, part in self._parts.items()])

    def _join(self, parts: Sequence[Any]) -> Any:
        return dict(zip(self._parts, parts, strict=True)) if self._named else tuple(parts)

    def _check(self, value: Any) -> None:
        if self._named:
            if not isinstance(value, Mapping) or {*value.keys()} != self._parts.keys():
                got = list(value.keys()) if isinstance(value, Mapping) else type(value).__name__
                raise ValueError(f"{self.name}: expected a dict with the keys {list(self._parts)}, got {got}")
        elif not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(self._parts):
            got_length = f" of {len(value)}" if hasattr(value, "__len__") else ""
            raise ValueError(
                f"{self.name}: expected a tuple of {len(self._parts)}, got {type(value).__name__}{got_length}"
            )


def batcher(name: str, space: Space[Any], arrays: Arrays | None = None, *, warn: bool = True) -> Batcher:
    """Return the batcher of a space. `warn` says whether rounding a float deserves a warning."""
    arrays = arrays or Arrays()
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return _Nested(name, space, arrays, warn=warn)
    if isinstance(space, spaces.Text):
        return _Texts(name)
    if space.shape is None or space.dtype is None:
        return _Objects(name)
    return Batcher(name, space, arrays, warn=warn)
