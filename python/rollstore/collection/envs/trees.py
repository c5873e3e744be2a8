"""Nested values, as policies, hooks and envs have them, and the flat columns that the loop has in their place."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.arrays import copy_of, put_rows, take_rows
from rollstore.nested import leaves, map_leaves, map_named
from rollstore.storage.block import Columns, Indices

_map = functools.partial(map_leaves, lists=True)


class Tree:
    """How the columns of one key, such as "obs", nest in dicts and tuples.

    Attributes:
        names: The nested value with each column's name at its leaf.
    """

    def __init__(self, key: str, value: Any = None) -> None:
        self.key = key
        self.names: Any = map_named(_name_of, value, key)

    def nest(self, columns: Mapping[str, Any]) -> Any:
        if type(self.names) is str:
            return columns[self.names]
        return map_leaves(columns.__getitem__, self.names)

    def column_names(self) -> list[str]:
        return list(leaves(self.names, self.key))


def _name_of(name: str, leaf: Any) -> str:
    return name


class Nesting(dict[str, Tree]):
    """The trees of a run's rows by key. A column that is in none of them is a key of its own."""

    def flatten(self, key: str, value: Any) -> Columns:
        if isinstance(value, dict | tuple):
            self[key] = Tree(key, value)
            return leaves(value, key)
        if key in self:
            self[key] = Tree(key)
        return {key: value}

    def nest(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        nested, rest = {}, dict(columns)
        for key, tree in self.items():
            names = tree.column_names()
            if names and names[0] in rest:
                nested[key] = tree.nest(rest)
                for name in names:
                    del rest[name]
        return nested | rest


def is_under(name: str, key: str) -> bool:
    """Whether the column `name` is the key's own, or one of its leaves."""
    return name == key or name.startswith(f"{key}/")


def take(nested: Any, rows: Indices) -> Any:
    """Return a copy of these rows of every leaf."""
    return _map(lambda leaf: take_rows(leaf, rows), nested)


def copy(nested: Any) -> Any:
    """Return a value that shares no memory with this one."""
    if type(nested) is np.ndarray:
        return nested.copy()
    return _map(copy_of, nested)


def put(nested: Any, rows: Indices, values: Any) -> Any:
    """Write `values` into these rows of every leaf, in place where its dtype can hold them, and return the result."""
    return _map(lambda leaf, new: put_rows(leaf, rows, new), nested, values)


def widen(nested: Any, count: int) -> Any:
    """Return `count` rows like the first, to be written over."""
    return take(nested, np.zeros(count, np.int64))


def check_rows(name: str, nested: Any, count: int) -> None:
    """Raise unless every leaf is an array or a tensor with a leading axis of `count`."""
    if type(nested) is np.ndarray and nested.shape[:1] == (count,):
        return

    def check(leaf: Any) -> None:
        shape = getattr(leaf, "shape", None)
        if shape is not None and tuple(shape[:1]) == (count,):
            return
        got = type(leaf).__name__ if shape is None else f"shape {tuple(shape)}"
        raise ValueError(
            f"{name}: expected arrays or tensors with a leading axis of {count}, one row an env, got {got}"
        )

    _map(check, nested)
