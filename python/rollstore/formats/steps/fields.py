"""Picking checked columns out of a mapping by key, so that every complaint can name the key."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Array, Column, Encoded, Tree, constant, mapped, squeezed
from rollstore.formats.steps.names import NEARLY_REWARD, REWARD
from rollstore.formats.steps.recording import Reading
from rollstore.nested import leaves
from rollstore.storage.schema import RESERVED
from rollstore.storage.spaces import MAX_NESTING

MAX_LIST_ITEMS = 1 << 28


class Fields:
    """The keys of a file or dict. Each method takes the names that a field goes by and uses the first one present."""

    def __init__(self, reading: Reading, content: Mapping[str, Any] | None = None) -> None:
        content = reading.content if content is None else content
        if not isinstance(content, Mapping):
            raise FormatError(f"expected named arrays, got {type(content).__name__}")
        self._reading = reading
        self._left = _nest(content)
        self._keys = list(self._left)
        self._lengths: dict[str, int] = {}
        # Exporters put each key back in its dtype and shape, and each extra under its key.
        self._columns = reading.origin.setdefault("columns", {})
        self._places = reading.origin.setdefault("extras", {})

    def find(self, *names: str) -> str | None:
        """The first of these keys that is present and not yet taken."""
        return next((name for name in names if name in self._left), None)

    def require(self, *names: str) -> str:
        """As `find`, but one must be present."""
        if (key := self.find(*names)) is None:
            others = f" (or {', '.join(map(repr, names[1:]))})" if names[1:] else ""
            raise FormatError(f"the key {names[0]!r}{others} is missing; there are {self._keys}")
        return key

    def drop(self, key: str) -> Any:
        """Take a key as it is, or None, so that it does not become an extra."""
        return self._left.pop(key, None)

    def tree(self, *names: str, aligned: bool = True) -> Tree:
        """A required array, or nested arrays. Aligned ones must have a row for each step."""
        key = self.require(*names)
        tree = checked_columns(key, self._left.pop(key))
        for name, column in leaves(tree, key).items():
            self._columns[name] = [column.dtype.name, list(column.shape[1:])]
            if aligned:
                self._lengths[name] = column.shape[0]
        return tree

    def numbers(self, *names: str, aligned: bool = True) -> Column:
        """A required array of numbers, with (N, 1) read as (N,)."""
        key = self.require(*names)
        column = self.tree(key, aligned=aligned)
        if isinstance(column, (dict, tuple)) or column.dtype.kind not in "biuf":
            raise FormatError(f"{key!r} must be one array of numbers")
        return squeezed(column)

    def flag(self, *names: str, aligned: bool = True) -> Column:
        """A required flag: bools, or numbers that are all 0 or 1."""
        key = self.require(*names)
        column = self.numbers(key, aligned=aligned)
        if len(column.shape) > 1:
            raise FormatError(f"{key!r} must have the shape (N,) or (N, 1), got {column.shape}")

        def check(values: Array) -> Array:
            flags: Array = values != 0
            if (odd := values[flags][values[flags] != 1]).size:
                raise FormatError(f"{key!r} must hold only 0 and 1, got {odd[0]}")
            return flags

        return mapped(column, check, (), bool)

    def rewards(self, *names: str) -> Column:
        """As `numbers`, or zeros if no key is even like these, as in many demonstrations."""
        if self.find(*names):
            return self.numbers(*names)
        for key in self._left:
            if key.strip().lower() in REWARD:
                return self.numbers(key)
        near = [key for key in self._left if NEARLY_REWARD.search(key)]
        if near:
            raise FormatError(
                f"the key {names[0]!r} is missing, and {near[0]!r} may hold the rewards: rename it if so, "
                f"and otherwise add {names[0]!r} with zeros"
            )
        self._reading.note(f"there are no rewards, under {', '.join(map(repr, names))}, so all are 0")
        return constant(0.0, self.rows())

    def keys(self) -> list[str]:
        """Those that are not yet taken."""
        return list(self._left)

    def optional_tree(self, *names: str) -> Tree | None:
        """As `tree`, or None if no such key is present."""
        return self.tree(*names) if self.find(*names) else None

    def optional_flag(self, *names: str) -> Column | None:
        """As `flag`, or None if no such key is present."""
        return self.flag(*names) if self.find(*names) else None

    def rows(self) -> int:
        """The number of steps, on which all that was taken so far must agree."""
        rows = Counter(self._lengths.values()).most_common(1)[0][0]
        if odd := [f"{key!r} has {count} rows" for key, count in self._lengths.items() if count != rows]:
            agreed = [key for key, count in self._lengths.items() if count == rows]
            raise FormatError(f"{', '.join(odd)}, where {rows} are expected, as in {agreed[0]!r}")
        return rows

    def extras(self) -> dict[str, Tree]:
        """Check the lengths, and give whatever is left with a row for each step. Each info key is an extra."""
        extras = {}
        if key := self.find("cost", "costs"):
            extras["cost"] = self.numbers(key)
        rows = self.rows()
        found = {}
        for key, value in self._left.items():
            group = key in ("info", "infos") and isinstance(value, Mapping)
            found.update(
                {f"{key}/{name}": (str(name), value[name]) for name in value} if group else {key: (key, value)}
            )
        for place, (name, value) in found.items():
            try:
                tree = _per_step(place, value, rows)
            except FormatError as error:
                self._reading.note(f"left out: {error}")
                continue
            if tree is not None:
                name = name.replace("/", "_")
                while name in RESERVED or name in extras:
                    name += "_"
                extras[name], self._places[name] = tree, place
                if name != place.rpartition("/")[2]:
                    self._reading.note(f"{place!r} is stored as the extra {name!r}, since its own name is taken")
        return extras


def transposed(key: str, items: Sequence[Any]) -> Any:
    """Turn a list with an item for each step, each perhaps a dict or tuple, into that structure of lists."""
    _check_depth(key)
    model = items[0]
    if not isinstance(model, (dict, tuple)):
        return items
    names = list(model) if isinstance(model, dict) else range(len(model))
    for row, item in enumerate(items):
        if (
            not isinstance(item, (dict, tuple))
            or len(item) != len(model)
            or isinstance(item, dict) != isinstance(model, dict)
        ):
            raise FormatError(f"{key!r} has another structure in row {row} than in row 0")
    members = {name: transposed(f"{key}/{name}", [item[name] for item in items]) for name in names}
    return members if isinstance(model, dict) else tuple(members.values())


def _per_step(key: str, value: Any, rows: int) -> Tree | None:
    if isinstance(value, Mapping) and not len(value):
        return None
    tree = checked_columns(key, value)
    for name, column in leaves(tree, key).items():
        if column.shape[0] != rows:
            raise FormatError(f"{name!r} has {column.shape[0]} rows, not one for each of the {rows} steps")
    return tree


def _nest(content: Mapping[str, Any]) -> dict[str, Any]:
    """Turn keys like "obs/position", which is how an npz file holds nested arrays, into nested dicts."""
    nested: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for key, value in content.items():
        _check_depth(str(key))
        head, slash, rest = str(key).partition("/")
        if slash and head and head not in content:
            groups.setdefault(head, {})[rest] = value
        else:
            nested[str(key)] = value
    for head, members in groups.items():
        group = _nest(members)
        counted = set(group) == set(map(str, range(len(group))))
        nested[head] = tuple(group[str(i)] for i in range(len(group))) if counted else group
    return nested


def as_array(key: str, value: Any) -> Array:
    """Nested lists as an array. A small pickle can repeat one list until there is no end to it."""
    shape, first = list[int](), value
    while isinstance(first, list | tuple) and first and len(shape) <= MAX_NESTING + 1:
        shape.append(len(first))
        first = first[0]
    if len(shape) > MAX_NESTING + 1 or math.prod(shape) > MAX_LIST_ITEMS:
        raise FormatError(f"{key!r} is beyond the limits for lists: {MAX_NESTING} axes and {MAX_LIST_ITEMS:,} items")
    try:
        return np.asarray(to_numpy(value) if hasattr(value, "detach") else value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"{key!r} is not an array with rows of one shape ({error})") from None


def _check_depth(key: str) -> None:
    if key.count("/") > MAX_NESTING:
        raise FormatError(f"{key!r} is nested more than the limit of {MAX_NESTING} deep")


def checked_columns(key: str, value: Any) -> Tree:
    """Arrays of numbers or text with a row for each step, in dicts and tuples."""
    _check_depth(key)
    if isinstance(value, Encoded):
        return value
    if isinstance(value, FormatError):  # A column of a table that could not be read.
        raise value
    if isinstance(value, Mapping) and len(value):
        return {str(name): checked_columns(f"{key}/{name}", value[name]) for name in value}
    if isinstance(value, tuple) and value and all(isinstance(v, (dict, tuple)) or np.shape(v) for v in value):
        return tuple(checked_columns(f"{key}/{i}", member) for i, member in enumerate(value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # text, or a table's column of arrays
        value = value.tolist()
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_array(key, value)
    if not value.shape:
        raise FormatError(f"{key!r} is a single value, not an array with a row for each step")
    if value.dtype.kind not in "biuf" and not (value.dtype.kind == "U" and len(value.shape) == 1):
        what = "Python objects" if value.dtype.hasobject else value.dtype
        raise FormatError(f"{key!r} holds {what}, not numbers in rows of one shape")
    if value.dtype.kind == "f" and value.dtype.itemsize > 8:
        raise FormatError(f"{key!r} holds {value.dtype}, and the widest float that is stored is float64")
    if 0 in value.shape[1:]:
        raise FormatError(f"{key!r} has empty rows: its shape is {value.shape}")
    return value
