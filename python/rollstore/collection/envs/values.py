"""Turns the values of a space into checked columns, and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.collection.envs.arrays import Arrays
from rollstore.collection.envs.leaves import Leaf, leaf_of
from rollstore.collection.envs.trees import Tree
from rollstore.nested import leaves, map_leaves
from rollstore.storage.block import Columns


class Values(Tree):
    """The observations or the actions of some envs. `values_of` picks the class for a space."""

    def __init__(self, key: str, nested: Any) -> None:
        super().__init__(key, nested)
        self._nested = nested
        self._leaves: dict[str, Leaf] = leaves(nested, key)

    def stack(self, values: Sequence[Any]) -> Columns:
        """Return new columns of each env's value."""
        flat = [self._parts(value) for value in values]
        return {name: leaf.stack([parts[name] for parts in flat]) for name, leaf in self._leaves.items()}

    def conform(self, value: Any, count: int) -> Columns:
        """Return the columns of a value that has `count` rows at each leaf. They may share its memory."""
        parts = self._parts(value)
        return {name: leaf.conform(parts[name], count) for name, leaf in self._leaves.items()}

    def confine(self, columns: Columns, clip: bool) -> Columns:
        """See `Leaf.confine`."""
        return {name: leaf.confine(columns[name], clip) for name, leaf in self._leaves.items()}

    def split(self, columns: Columns) -> Iterable[Any]:
        """Return each env's value, which it may keep or change."""
        rows = zip(*(columns[name].copy() for name in self._leaves), strict=True)
        return [self.nest(dict(zip(self._leaves, row, strict=True))) for row in rows]

    def _parts(self, value: Any) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        _find_parts(self.key, self._nested, value, parts)
        return parts


class _OneLeaf(Values):
    """The usual case, without the loops."""

    def stack(self, values: Sequence[Any]) -> Columns:
        return {self.key: self._nested.stack(values)}

    def conform(self, value: Any, count: int) -> Columns:
        return {self.key: self._nested.conform(value, count)}

    def confine(self, columns: Columns, clip: bool) -> Columns:
        return {self.key: self._nested.confine(columns[self.key], clip)}

    def split(self, columns: Columns) -> Iterable[Any]:
        rows: Iterable[Any] = columns[self.key].copy()
        return rows


def values_of(key: str, space: Space[Any], arrays: Arrays | None = None, *, rounds_freely: bool = False) -> Values:
    def nested_leaves(name: str, space: Space[Any]) -> Any:
        if isinstance(space, spaces.Dict):
            return {part: nested_leaves(f"{name}/{part}", own) for part, own in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(nested_leaves(f"{name}/{part}", own) for part, own in enumerate(space.spaces))
        return leaf_of(name, space, arrays or Arrays(), rounds_freely=rounds_freely)

    nested = nested_leaves(key, space)
    if isinstance(nested, Leaf):
        return _OneLeaf(key, nested)
    return Values(key, nested)


def _find_parts(name: str, nested: Any, value: Any, parts: dict[str, Any]) -> None:
    """Put the part of `value` at each leaf of `nested` into `parts`."""
    if isinstance(nested, dict):
        if not isinstance(value, Mapping) or {*value.keys()} != nested.keys():
            got = list(value.keys()) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"{name}: expected a dict with the keys {list(nested)}, got {got}")
        for key, branch in nested.items():
            _find_parts(f"{name}/{key}", branch, value[key], parts)
    elif isinstance(nested, tuple):
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(nested):
            length = f" of {len(value)}" if hasattr(value, "__len__") else ""
            raise ValueError(f"{name}: expected a tuple of {len(nested)}, got {type(value).__name__}{length}")
        for position, branch in enumerate(nested):
            _find_parts(f"{name}/{position}", branch, value[position], parts)
    else:
        parts[name] = value


def zeros(space: Space[Any], count: int) -> Any:
    """Return `count` rows of zeros, or of empty strings, nested as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: zeros(part, count) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(zeros(part, count) for part in space.spaces)
    if isinstance(space, spaces.Text):
        return np.full(count, "", object)
    return np.zeros((count, *(space.shape or ())), space.dtype)


def zero(space: Space[Any]) -> Any:
    """Return one value of zeros."""
    return map_leaves(lambda column: column[0], zeros(space, 1))
