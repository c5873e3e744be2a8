"""Values of Dict and Tuple spaces: dicts and tuples with anything else at their leaves."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Call `function` on the matching leaves of trees that are all built like the first."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *items) for items in zip(*trees, strict=True))
    return function(*trees)


def leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Each leaf under its path, such as "obs/position" or "obs/0"."""
    if not isinstance(tree, dict | tuple):
        return {prefix: tree}
    found: dict[str, Any] = {}
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        found |= leaves(item, f"{prefix}/{key}" if prefix else str(key))
    return found
