"""Reaches the attributes of an env through its wrappers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rollstore.collection.envs.legacy_gym import layers


def _holder(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute itself, and does not only forward it."""
    inner = getattr(env, "unwrapped", env)
    return next((layer for layer in (*layers(env), inner) if name in dir(layer)), None)


def call(env: Any, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    found = getattr(_holder(env, name) or env, name)
    return found(*arguments, **keywords) if callable(found) or arguments or keywords else found


def holder_to_set(env: Any, name: str) -> Any:
    """The layer whose attribute `set_attr` changes. A name that no layer has would change nothing."""
    holder = _holder(env, name)
    if holder is None:
        raise unknown_attribute(getattr(env, "unwrapped", env), name)
    return holder


def unknown_attribute(env: Any, name: str) -> AttributeError:
    return AttributeError(
        f"set_attr: {type(env).__name__} and its wrappers have no attribute {name!r}. Check its spelling, or give it "
        "a first value where the env is made"
    )
