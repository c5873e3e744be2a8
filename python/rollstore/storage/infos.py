"""Infos on their way in and out.

Each step keeps an info key as JSON of its own, or an empty string where the key was absent. So a key may come and go,
and change its type, without loss; a column's dtype and shape are worked out only when it is read.
"""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.batched_infos import unbatch
from rollstore.errors import FormatError
from rollstore.storage import values

Array = NDArray[Any]


def split(info: Any, count: int | None, name: str = "info") -> Sequence[Mapping[Any, Any]]:
    """One dict for each step, from a dict, a sequence of them, or a batched dict with or without masks."""
    if isinstance(info, Mapping):
        if count is None:
            return [info]
        _check_batched(info, count, name)
        return unbatch(info, range(count))
    if count is None or not _has_length(info, count) or not all(isinstance(i, Mapping) for i in info):
        expected = "a dict" if count is None else f"{count} dicts or one batched dict"
        raise ValueError(f"{name}: expected {expected}, got {info!r:.80}")
    return list(info)


def _has_length(items: Any, count: int) -> bool:
    # An array without axes is Sized, and yet has no length.
    sized = isinstance(items, Sized) and not isinstance(items, str | bytes) and getattr(items, "ndim", 1) > 0
    return sized and len(items) == count


def _check_batched(info: Mapping[Any, Any], count: int, name: str) -> None:
    for key, column in info.items():
        if isinstance(column, Mapping):
            _check_batched(column, count, f"{name}/{key}")
        elif str(key)[:1] == "_" and key[1:] in info and np.shape(column) != (count,):
            raise ValueError(f"{name}/{key}: expected a mask of shape {(count,)}, got the shape {np.shape(column)}")
        elif not _has_length(column, count):
            raise ValueError(f"{name}/{key}: expected a value for each of {count} steps, got {column!r:.80}")


def encode(infos: Sequence[Mapping[Any, Any]], keys: Sequence[str] | bool) -> list[list[str]]:
    """Each step's JSON for each of `keys`, or with `True` for the whole info."""
    if isinstance(keys, bool):
        return [[values.dumps(info, "info") for info in infos]]
    return [[values.dumps(info[key], f"info/{key}") if key in info else "" for info in infos] for key in keys]


def _parse(texts: Array) -> list[Any]:
    try:
        parsed: list[Any] = values.loads(f"[{','.join(texts.reshape(-1))}]")
    except (ValueError, TypeError, KeyError, IndexError, RecursionError) as error:
        raise FormatError(f"a stored info is damaged; verify() names the episode ({error})") from error
    if len(parsed) != texts.size:
        raise FormatError("a stored info is damaged; verify() names the episode")
    return parsed


def decode_whole(texts: Array) -> list[dict[Any, Any]]:
    return _parse(np.where(texts == "", "{}", texts))


def decode_column(texts: Array, like: Array | None = None) -> tuple[Array, Array]:
    """A key's values and where it was present.

    Numbers of one shape make an array with zeros where the key was absent, in a dtype that holds them all and those
    of `like`, an earlier result. Anything else makes an array of objects, with None.
    """
    present = texts != ""
    found = _parse(texts[present])
    column = _stack(found) if found or like is None else like[:0]
    if like is not None and like.dtype == object:
        column = np.fromiter(found, object)
    elif like is not None and like.shape[1:] == column.shape[1:] and column.dtype != object:
        wider = column.astype(np.result_type(column.dtype, like.dtype))
        column = wider if column.dtype.kind == "f" or (wider.astype(column.dtype) == column).all() else column
    return _spread(column, present), present


def stack_column(found: list[Any], present: Array) -> Array:
    """As `decode_column`, for the values of one key where it was `present`."""
    return _spread(_stack(found), present)


def _spread(column: Array, present: Array) -> Array:
    full = np.full(present.shape + column.shape[1:], None if column.dtype == object else 0, column.dtype)
    full[present] = column
    return full


def _stack(found: list[Any]) -> Array:
    kinds = set(map(type, found))
    numeric = all(issubclass(kind, int | float | np.number | np.bool_ | np.ndarray) for kind in kinds)
    if numeric and (np.ndarray not in kinds or len({np.shape(value) for value in found}) == 1):
        column = np.array(found)
        # Large integers beside floats would be rounded.
        if column.dtype.kind != "f" or len(kinds - {float}) == 0 or _survive(found, column):
            return column
    return np.fromiter(found, object)


def _survive(found: list[Any], column: Array) -> bool:
    # Python compares an int with a float exactly, which NumPy does not.
    return all(
        np.asarray(value).tolist() == stored.tolist()
        for value, stored in zip(found, column, strict=True)
        if not isinstance(value, float) and np.asarray(value).dtype.kind in "iu"
    )
