"""Values that come without a space: checking that they stay alike, and finding the space that holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import Array, checked_cast, to_numpy
from rollstore.nested import leaves, map_leaves, map_named
from rollstore.storage import spaces
from rollstore.storage.schema import MAX_VALUE_BYTES
from rollstore.storage.spaces import Json


def as_arrays(name: str, values: Any, depth: int = 0) -> Any:
    """Arrays of numbers or of `str` objects, in dicts and tuples. A tuple of numbers or of texts is one array."""
    if depth > spaces.MAX_NESTING:
        raise ValueError(f"{name}: expected values nested at most {spaces.MAX_NESTING} deep")
    if isinstance(values, Mapping) and values and all(isinstance(key, str) for key in values):
        tree = {key: as_arrays(f"{name}/{key}", item, depth + 1) for key, item in values.items()}
        check_distinct(name, tree)
        return tree
    if isinstance(values, tuple) and not all(np.isscalar(item) for item in values):
        return tuple(as_arrays(f"{name}/{key}", item, depth + 1) for key, item in enumerate(values))
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name}: expected no masked values, since a mask is not stored; use filled()")
    # NumPy would make text of numbers that stand beside it, and drop trailing NULs.
    has_text = isinstance(values, str) or (isinstance(values, list | tuple) and any(isinstance(v, str) for v in values))
    try:
        array = np.array(values, object) if has_text else to_numpy(list(values) if type(values) is tuple else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name}: expected numbers of one shape, or text ({error})") from None
    is_text = isinstance(array, np.ndarray) and array.ndim <= 1 and array.dtype.kind in "UO"
    if is_text and (array.dtype.kind == "U" or all(isinstance(text, str) for text in array.flat)):
        return array.astype(object, copy=False)
    if not isinstance(array, np.ndarray) or array.dtype.name not in spaces.DTYPES:
        raise ValueError(f"{name}: expected numbers of one shape, or text, got {values!r:.80}")
    return array


def check_distinct(name: str, tree: dict[str, Any]) -> None:
    if len(leaves(tree, name)) < sum(len(leaves(item, name)) for item in tree.values()):
        raise ValueError(f"{name}: expected a name for each leaf, got two with the same: a key contains a slash")


def check_length(name: str, tree: Any, count: int, each: str) -> None:
    for path, array in leaves(tree, name).items():
        if array.shape[:1] != (count,):
            raise ValueError(f"{path}: expected a value for each of {count:,} {each}, got the shape {array.shape}")


def concatenated(name: str, trees: Sequence[Any]) -> Any:
    """The rows of all these trees of arrays, in a dtype that holds each."""

    def form(tree: Any) -> dict[str, Any]:
        return {path: "text" if rows.dtype.hasobject else rows.shape[1:] for path, rows in leaves(tree, name).items()}

    def join(*parts: Array) -> Array:
        whole = np.concatenate(parts)
        for part in parts:
            is_widened = part.dtype.kind in "iu" and whole.dtype.kind == "f"
            if is_widened and part.astype(whole.dtype).tolist() != part.tolist():
                raise ValueError(f"{name}: expected values of one dtype, got integers that {whole.dtype} would round")
        return whole

    expected = form(trees[0])
    for number, tree in enumerate(trees):
        if form(tree) != expected:
            raise ValueError(f"{name}: expected values like the first, {expected}, got {form(tree)} at {number}")
    return map_leaves(join, *trees)


def stacked(name: str, each: Sequence[Any]) -> Any:
    """The arrays of one value for each episode."""
    trees = [map_leaves(lambda value: value[None], as_arrays(name, value)) for value in each]
    return as_arrays(name, concatenated(name, trees))


class Leaf:
    """What the rows of one leaf have been so far. The first decide its shape and its dtype."""

    def __init__(self, name: str, first: Array) -> None:
        self.name, self.shape, self.is_text = name, first.shape[1:], first.dtype.hasobject
        self.dtype = first.dtype if self.is_text else np.dtype(first.dtype.name)
        self._shortest, self._longest, self._characters = MAX_VALUE_BYTES, 1, set[str]()

    def take(self, rows: Array) -> Array:
        """The rows in its dtype, if they are like those before."""
        if (rows.shape[1:], rows.dtype.hasobject) != (self.shape, self.is_text):
            expected, got = (
                "text" if is_text else f"numbers of shape {shape}"
                for shape, is_text in ((self.shape, self.is_text), (rows.shape[1:], rows.dtype.hasobject))
            )
            raise ValueError(f"{self.name}: expected {expected}, as at first, got {got}")
        if self.is_text:
            texts = set(rows.tolist())
            self._shortest = min([self._shortest, *map(len, texts)])
            self._longest = max([self._longest, *map(len, texts)])
            self._characters.update(*texts)
        elif rows.dtype != self.dtype:
            try:
                cast, is_rounded = checked_cast(self.name, rows, self.dtype)
            except ValueError:
                is_rounded = True
            if is_rounded:
                raise ValueError(
                    f"{self.name}: expected {self.dtype}, as at first, got {rows.dtype} that it cannot hold"
                )
            return cast
        return rows

    def space(self, known: Json | None = None) -> Json:
        """One that holds all rows so far. For text that is `known`, if that does."""
        if not self.is_text:
            return spaces.array_json(self.name, self.shape, self.dtype)
        has_room = known and known["min_length"] <= self._shortest and self._longest <= known["max_length"]
        if known and has_room and self._characters <= set(known["charset"]):
            return known
        charset = "".join(sorted(self._characters)) or " "
        return {"type": "Text", "min_length": 0, "max_length": self._longest, "charset": charset}


class Observed:
    """As `Leaf`, for a tree of them."""

    def __init__(self, name: str, first: Any) -> None:
        self.name, self.tree = name, map_named(Leaf, first, name)
        self.leaves: dict[str, Leaf] = leaves(self.tree, name)

    def take(self, tree: Any) -> dict[str, Array]:
        """The rows of each leaf, in the order of `leaves`."""
        found = leaves(tree, self.name)
        if found.keys() != self.leaves.keys():
            raise ValueError(f"{self.name}: expected the parts {list(self.leaves)}, as at first, got {list(found)}")
        return {name: leaf.take(found[name]) for name, leaf in self.leaves.items()}

    def space(self, of_leaves: Mapping[str, Json] | None = None) -> Json:
        def nest(tree: Any) -> Json:
            if isinstance(tree, dict):
                return {"type": "Dict", "spaces": [[key, nest(item)] for key, item in tree.items()]}
            if isinstance(tree, tuple):
                return {"type": "Tuple", "spaces": [nest(item) for item in tree]}
            return of_leaves[tree.name] if of_leaves else tree.space()

        return nest(self.tree)
