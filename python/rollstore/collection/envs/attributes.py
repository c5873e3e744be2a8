"""Reaches the attributes of an env through its wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    while env is not None:
        yield env
        inner = _wrapped(env)
        env = None if inner is env else inner


def _wrapped(env: Any) -> Any:
    # `getattr` may forward, with a warning. A look at `__dict__` slows each later step by 4 to 7% on Python 3.11.
    try:
        return object.__getattribute__(env, "env")
    except AttributeError:
        return None


def _holder(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute itself, and does not only forward it."""
    inner = getattr(env, "unwrapped", env)
    return next((layer for layer in (*layers(env), inner) if name in dir(layer)), None)


def method(env: Any, name: str) -> Any:
    """The method of the outermost layer that has it, or None."""
    for layer in layers(env):
        if name in dir(layer):
            return getattr(layer, name)
    return None


def call(env: Any, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call the method of this name, or return the attribute if it is no method."""
    found = getattr(_holder(env, name) or env, name)
    if callable(found) or arguments or keywords:
        return found(*arguments, **keywords)
    return found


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
