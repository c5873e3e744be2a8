"""The checks of numbers and names that all arguments share, so that they take and refuse the same things."""

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any


def whole_number(name: str, value: Any, *, least: int = 0, most: int | None = None) -> int:
    """`value` as an int. A float such as 1e6 counts if it is whole, and a bool does not."""
    if type(value) is int and least <= value and (most is None or value <= most):
        return value
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    message = f"{name}: expected a whole number {bounds}, got {value!r:.80}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(message)
    if not hasattr(value, "__index__") and not float(value).is_integer():
        raise ValueError(message)
    found = operator.index(value) if hasattr(value, "__index__") else int(float(value))
    if found < least or (most is not None and found > most):
        raise ValueError(message)
    return found


def real_number(name: str, value: Any, *, most: float = math.inf, positive: bool = False) -> float:
    """`value` as a finite float from 0 to `most`, and above 0 if `positive`."""
    is_number = isinstance(value, Real)
    if is_number and math.isfinite(value) and 0 <= float(value) <= most and (float(value) > 0 or not positive):
        return float(value)
    unbounded = "a finite positive number" if positive else "a finite number that is not negative"
    expected = unbounded if most == math.inf else f"a number {'above' if positive else 'from'} 0 to {most:g}"
    raise (ValueError if is_number else TypeError)(f"{name}: expected {expected}, got {value!r:.80}")


def flag(name: str, value: Any) -> bool:
    """`value` as a bool, if it is one, or 0 or 1."""
    if value not in (True, False):
        raise TypeError(f"{name}: expected True or False, got {value!r:.80}")
    return bool(value)


def names(name: str, value: Any) -> list[str]:
    """One name or several, as a list without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    found = list(value) if several else [value]
    if not all(isinstance(item, str) for item in found):
        raise TypeError(f"{name}: expected a name or a list of names, got {value!r:.80}")
    return list(dict.fromkeys(found))


def info_keys(info: Any) -> tuple[str, ...] | bool:
    """The argument `info`: True for whole infos, or else the keys wanted."""
    if info is True:
        return True
    keys = () if info is False or info is None else tuple(names("info", info))
    if any(f"_{key}" in keys for key in keys):
        raise TypeError(f"info: expected keys without their masks, got {info!r:.80}")
    return keys
