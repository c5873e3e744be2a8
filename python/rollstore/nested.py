"""Values of Dict and Tuple spaces: dicts and tuples with anything else at their leaves."""

from collections.abc import Callable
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
