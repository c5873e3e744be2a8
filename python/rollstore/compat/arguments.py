"""The check that the layers' counts and quotas share."""

from numbers import Integral
from typing import Any


def whole(name: str, value: Any, *, least: int = 1) -> int:
    """`value` as an int. A float such as ``1e6`` counts if it is whole."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or int(value) < least:
        raise ValueError(f"{name}: expected a whole number from {least} up, got {value!r}")
    return int(value)
