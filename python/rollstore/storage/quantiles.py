"""Exact quantiles in bounded memory, by radix selection.

A number's bits are turned into a key that sorts as the number does. Each pass over the data counts the keys by their
next digit, among those that begin as a wanted one does, and so finds one more digit of it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rollstore.arrays import Array

# The counts of one pass have at most this many entries. More elements than fit take more passes.
_MAX_COUNTS = 1 << 22


def quantiles_of(read: Callable[[], Iterable[Array]], count: int, elements: int, dtype: Any, wanted: Array) -> Array:
    """As `np.quantile(values.astype(float), wanted, axis=0)`. Each call of `read` gives all `count` rows, in chunks."""
    dtype, places = np.dtype(dtype), (count - 1) * wanted
    below = np.floor(places).astype(np.int64)
    # A NaN sorts last, so the greatest value says whether there is one.
    ranks, where = np.unique([*below, *np.minimum(below + 1, count - 1), count - 1], return_inverse=True)
    bits = 16 if dtype.itemsize > 1 and (len(ranks) * elements) << 16 <= _MAX_COUNTS else 8
    width, found = max(1, (_MAX_COUNTS >> bits) // len(ranks)), np.empty((len(ranks), elements))
    for first in range(0, elements, width):
        part = slice(first, min(first + width, elements))
        found[:, part] = _numbers(_select(read, part, ranks, dtype, bits), dtype)
    pairs = found[where[:-1]].reshape(2, len(wanted), elements)
    with np.errstate(invalid="ignore"):
        between = [np.quantile(pairs[:, row], share, axis=0) for row, share in enumerate(places - below)]
    return np.where(np.isnan(found[-1]), np.nan, np.reshape(between, (len(wanted), elements)))


def _select(read: Callable[[], Iterable[Array]], part: slice, ranks: Array, dtype: np.dtype[Any], bits: int) -> Array:
    """For each rank and each of these elements, the key that has this rank."""
    unsigned, digits, elements = np.dtype(f"u{dtype.itemsize}"), 1 << bits, part.stop - part.start
    keys, left = np.zeros((len(ranks), elements), unsigned), np.repeat(ranks[:, None], elements, axis=1)
    starts = np.arange(elements) * digits
    for shift in range(8 * dtype.itemsize - bits, -1, -bits):
        is_first = shift + bits == 8 * dtype.itemsize
        counts = np.zeros((1 if is_first else len(ranks), elements * digits), np.int64)
        for rows in (_keys(numbers[:, part]) for numbers in read()):
            for own, prefix in zip(counts, keys >> shift, strict=False):
                digit = (rows >> shift) ^ prefix
                np.add.at(own, (starts + digit.astype(np.int64))[digit <= digits - 1], 1)
        through = np.broadcast_to(counts.reshape(-1, elements, digits).cumsum(axis=2), (*left.shape, digits))
        digit = (through <= left[..., None]).sum(axis=2)
        left -= np.where(digit > 0, np.take_along_axis(through, np.maximum(digit - 1, 0)[..., None], 2)[..., 0], 0)
        keys |= digit.astype(unsigned) << shift
    return keys


def _sign(dtype: np.dtype[Any]) -> Any:
    return np.array(1 << (8 * dtype.itemsize - 1), f"u{dtype.itemsize}")


def _keys(numbers: Array) -> Any:
    sign = _sign(numbers.dtype)
    raw = numbers.view(sign.dtype)
    if numbers.dtype.kind == "f":
        return np.where((raw >= sign) & ~np.isnan(numbers), ~raw, raw | sign)
    return raw ^ sign if numbers.dtype.kind == "i" else raw


def _numbers(keys: Array, dtype: np.dtype[Any]) -> Any:
    sign = _sign(dtype)
    if dtype.kind == "f":
        return np.where(keys >= sign, keys ^ sign, ~keys).view(dtype)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
