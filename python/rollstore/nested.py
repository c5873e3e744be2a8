"""Values of Dict and Tuple spaces: dicts and tuples with anything else at their leaves."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any, lists: bool = False) -> Any:
    """Call `function` on the matching leaves of trees that are all built like the first.

    With `lists`, as for a policy's state, lists are branches too and None stays None.
    """
    if isinstance(tree, dict):
        return {key: map_leaves(function, part, *(o[key] for o in others), lists=lists) for key, part in tree.items()}
    if isinstance(tree, tuple) or (lists and isinstance(tree, list)):
        parts = [map_leaves(function, *group, lists=lists) for group in zip(tree, *others, strict=True)]
        kind: Any = type(tree)
        return kind(*parts) if hasattr(tree, "_fields") else kind(parts)
    return None if lists and tree is None else function(tree, *others)


def leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Each leaf under its path, such as "obs/position" or "obs/0"."""
    if not isinstance(tree, dict | tuple):
        return {prefix: tree}
    found: dict[str, Any] = {}
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        found |= leaves(item, f"{prefix}/{key}" if prefix else str(key))
    return found


def subtrees(tree: Any, prefix: str) -> dict[str, Any]:
    """The tree, each of its branches and each of its leaves, under their paths."""
    found = {prefix: tree}
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, tuple) else ():
        found |= subtrees(item, f"{prefix}/{key}")
    return found


def pruned(tree: Any, prefix: str, paths: Container[str]) -> Any:
    """Only the parts at these paths, or None. In a tuple, `()` keeps the place of a member that is left out."""
    if prefix in paths:
        return tree
    if not isinstance(tree, dict | tuple):
        return None
    members = tree.items() if isinstance(tree, dict) else enumerate(tree)
    kept = {key: part for key, item in members if (part := pruned(item, f"{prefix}/{key}", paths)) is not None}
    return kept or None if isinstance(tree, dict) or not kept else tuple(kept.get(i, ()) for i in range(len(tree)))


def map_named(function: Callable[[str, Any], Any], tree: Any, prefix: str) -> Any:
    """Call `function` on the path and the value of each leaf."""
    if isinstance(tree, dict):
        return {key: map_named(function, item, f"{prefix}/{key}") for key, item in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_named(function, item, f"{prefix}/{key}") for key, item in enumerate(tree))
    return function(prefix, tree)


def matched(function: Callable[[str, Any, Any], Any], tree: Any, given: Any, name: str) -> Any:
    """Call `function` on each path, leaf of `tree` and leaf of what the user has `given`, which must be built alike."""
    if isinstance(tree, dict):
        keys = list(given.keys()) if isinstance(given, Mapping) else None
        if keys is None or {*keys} != tree.keys():
            got = type(given).__name__ if keys is None else f"the keys {keys}"
            raise ValueError(f"{name}: expected a dict with the keys {list(tree)}, got {got}")
        return {key: matched(function, part, given[key], f"{name}/{key}") for key, part in tree.items()}
    if isinstance(tree, tuple):
        if not isinstance(given, tuple) or len(given) != len(tree):
            raise ValueError(f"{name}: expected a tuple of {len(tree)}, got {given!r:.80}")
        return tuple(matched(function, part, given[key], f"{name}/{key}") for key, part in enumerate(tree))
    return function(name, tree, given)


class OnDemand(Mapping[str, Any]):
    """A dict in which a function stands for its result."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return value() if callable(value := self._values[key]) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
