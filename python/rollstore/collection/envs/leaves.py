"""One column of a space's values: its shape, its dtype and its bounds, and the checks that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rollstore import _core
from rollstore.arrays import checked_cast, concatenate, kind_of, to_numpy
from rollstore.collection.envs.arrays import Arrays, is_on_accelerator, stacked
from rollstore.notices import Notice
from rollstore.storage.spaces import bounds_of


class Leaf:
    """Values that have no fixed shape, such as sequences and graphs. They pass through, and cannot be stored."""

    def __init__(self, name: str) -> None:
        self.name = name

    def stack(self, values: Sequence[Any]) -> Any:
        """Return a new column of these single values."""
        return np.fromiter(values, object, len(values))

    def conform(self, column: Any, count: int) -> Any:
        """Return `column` as `count` rows in the space's dtype. The result may share its memory."""
        if isinstance(column, str) or len(column) != count:
            raise ValueError(f"{self.name}: expected a sequence of {count} values, got {column!r:.80}")
        return self.stack(column)

    def confine(self, column: Any, clip: bool) -> Any:
        """Return actions as the envs are to get them. With `clip`, those of a Box are clipped, and others checked."""
        return column


class TextLeaf(Leaf):
    def stack(self, values: Sequence[Any]) -> Any:
        for value in values:
            if not isinstance(value, str):
                raise ValueError(f"{self.name}: expected a str, got {type(value).__name__}")
        return np.array([str(value) for value in values], dtype=object)


class ArrayLeaf(Leaf):
    """Numbers of a fixed shape.

    Args:
        rounds_freely: Rounding floats to the space's dtype is expected, as for a policy's actions.
    """

    def __init__(self, name: str, space: Space[Any], arrays: Arrays, *, rounds_freely: bool) -> None:
        super().__init__(name)
        self.shape = tuple(space.shape or ())
        self.dtype = np.dtype(space.dtype)
        self._space, self._arrays, self._rounds_freely = space, arrays, rounds_freely
        self._is_box = isinstance(space, spaces.Box)
        self._bounds = bounds_of(space)
        self._bounds_on_device: Any = None

    def stack(self, values: Sequence[Any]) -> Any:
        if self._arrays.device is not None and all(map(self._is_row_on_device, values)):
            rows = [self._arrays.take_in(value)[None] for value in values]
            return self._conform_on_device(concatenate(rows), len(values))
        try:
            column = stacked(values)
        except ValueError:
            column = None
        if column is None or column.shape[1:] != self.shape:
            got = next((np.shape(value) for value in values if np.shape(value) != self.shape), "a ragged value")
            raise ValueError(f"{self.name}: expected shape {self.shape}, got {got}")
        if column.dtype != self.dtype:
            return self._cast(column)
        return column

    def _is_row_on_device(self, value: Any) -> bool:
        return is_on_accelerator(value) and tuple(value.shape) == self.shape

    def conform(self, column: Any, count: int) -> Any:
        if self._arrays.device is not None:
            return self._conform_on_device(column, count)
        if type(column) is not np.ndarray:
            column = self._as_array(column, count)
        if column.shape != (count, *self.shape):
            raise self._wrong_shape(column, count)
        if column.dtype != self.dtype:
            return self._cast(column)
        return column

    def _conform_on_device(self, column: Any, count: int) -> Any:
        is_on_host = kind_of(column) == "numpy"
        column = self._as_array(column, count) if is_on_host else self._arrays.take_in(column)
        if column.shape != (count, *self.shape):
            raise self._wrong_shape(column, count)
        if is_on_host:
            return self._arrays.take_in(self._cast(column))
        if_rounded = None if self._rounds_freely else functools.partial(self._warn_of_rounding, column.dtype)
        return self._arrays.checks.cast(self.name, column, self.dtype, if_rounded)

    def _as_array(self, column: Any, count: int) -> NDArray[Any]:
        values = to_numpy(column)
        try:
            return np.asarray(values)
        except ValueError:
            raise ValueError(
                f"{self.name}: expected one array of shape {(count, *self.shape)}, "
                f"got a {type(column).__name__} of parts with different shapes: {column!r:.80}"
            ) from None

    def _wrong_shape(self, column: Any, count: int) -> ValueError:
        problem = (
            f"{self.name}: expected shape {(count, *self.shape)}, that is {self.shape} for each of {count} envs, "
            f"got {tuple(column.shape)}"
        )
        if isinstance(self._space, spaces.Discrete) and column.shape == (count, self._space.n):
            problem += ". If those are Q-values or logits, return their argmax, or a Categorical"
        return ValueError(problem)

    def confine(self, column: Any, clip: bool) -> Any:
        if self._bounds is None:
            return column
        if type(column) is not np.ndarray:
            return self._confine_on_device(column, clip)
        low, high = self._bounds
        confined, is_outside, is_nan = _core.confine(column, low, high, clip and self._is_box)
        if is_nan:
            got = next(row for row in column if np.isnan(row).any())
            raise ValueError(f"{self.name}: expected numbers from the policy, got NaN: {got}")
        if is_outside and clip and not self._is_box:
            got = next((row for row in confined if not self._space.contains(row)), confined)
            raise ValueError(
                f"{self.name}: expected values in {self._space}, got {got}. "
                "If the env takes such actions, pass clip_actions=False"
            )
        return confined

    def _confine_on_device(self, column: Any, clip: bool) -> Any:
        if self._bounds_on_device is None:
            self._bounds_on_device = [self._comparable(bound) for bound in self._arrays.take_in(self._bounds)]
        low, high = self._bounds_on_device
        values = self._comparable(column)
        if clip and self._is_box and self.dtype != bool:
            confined = values.clamp(low, high).to(column.dtype)
        else:
            confined = column.clone()
        is_odd = values.isnan() if self._is_box else (values < low) | (values > high)
        self._arrays.checks.when(is_odd.any(), functools.partial(self._raise_on_host, confined, clip))
        return confined

    def _comparable(self, tensor: Any) -> Any:
        """torch neither compares nor clamps wide unsigned integers."""
        if self.dtype.kind == "u" and self.dtype.itemsize > 1:
            return tensor.long()
        return tensor

    def _raise_on_host(self, column: Any, clip: bool) -> None:
        self.confine(to_numpy(column), clip)

    def _cast(self, column: NDArray[Any]) -> NDArray[Any]:
        if self._rounds_freely and self.dtype.kind == "f" and column.dtype.kind in "biuf":
            return column.astype(self.dtype)
        cast, is_rounded = checked_cast(self.name, column, self.dtype)
        if is_rounded:
            self._warn_of_rounding(column.dtype)
        return cast

    def _warn_of_rounding(self, dtype: Any) -> None:
        self._rounds_freely = True
        Notice.ROUNDED.warn(f"{self.name}: {dtype} values are rounded to the space's {self.dtype}")


def leaf_of(name: str, space: Space[Any], arrays: Arrays, *, rounds_freely: bool) -> Leaf:
    if isinstance(space, spaces.Text):
        return TextLeaf(name)
    if space.shape is None or space.dtype is None:
        return Leaf(name)
    return ArrayLeaf(name, space, arrays, rounds_freely=rounds_freely)
