"""The values of a buffer that lives on a torch device. Importing this imports torch.

The buffer's ring stays on the host, with each row's flags and the number of the slot that has its values. So the core
finds episodes, orders and windows as it always does. A lane takes a slot for each observation that it is given, in a
circle as long as its circle of rows, so a slot is overwritten only when no row names it any more. Slot 0 is zeros,
which is what the core gives for padding.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rollstore.arrays import Array, checked_cast, indexable, kind_of, to_numpy
from rollstore.notices import Notice
from rollstore.storage.schema import Schema
from rollstore.tensors import Checks, put_rows, to_tensor, torch_dtype

Fields = Mapping[int, torch.Tensor]  # By their numbers in the schema.
_PIECE_BYTES = 16 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DeviceValues:
    """A table for each field but the flags, with the lanes' slots side by side.

    Attributes:
        counts: The slots that each lane has taken.
    """

    def __init__(self, schema: Schema, capacity: int, lanes: int, device: torch.device) -> None:
        self.device, self._schema, self._lanes, self._length = device, schema, lanes, capacity // lanes
        self.counts = np.zeros(lanes, np.int64)
        self.tables = {
            number: torch.zeros((1 + self._length * lanes, *field.shape), dtype=torch_dtype(field.dtype), device=device)
            for number, field in enumerate(schema.fields)
            if number not in (schema.tree["terminated"], schema.tree["truncated"])
        }
        self._warned: set[int] = set()
        self._narrowed = {number for number, field in enumerate(schema.fields) if field.name in schema.about["dtypes"]}
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._stream: Any = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other threads from the ring and the tables, and orders this work after theirs on the device."""
        if self._pid != os.getpid():
            raise RuntimeError(f"a buffer on {self.device} belongs to the process that made it, and this is a fork")
        with self._lock:
            if self.device.type == "cuda":
                before, self._stream = self._stream, torch.cuda.current_stream(self.device)
                if before is not None and before != self._stream:
                    self._stream.wait_stream(before)
            yield

    def slots(self, lanes: Array, counts: Array) -> Array:
        """The slot that each lane takes when it has taken so many."""
        return 1 + counts % self._length * self._lanes + lanes  # type: ignore[no-any-return]

    def later(self, slots: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        """The slots so many steps after these, in the same episode."""
        return (slots - 1 + steps * self._lanes) % (self._length * self._lanes) + 1

    def is_kept(self, counts: Array, last: int) -> Array:
        """Whether the slots that a lane takes at these counts are not taken again up to the count `last`."""
        return counts > last - self._length

    def upload(self, array: Array) -> torch.Tensor:
        return to_tensor(array).to(self.device, non_blocking=self.device.type == "cuda")

    def conform(self, name: str, number: int, value: Any, leading: tuple[int, ...], checks: Checks) -> torch.Tensor:
        """A field's values with one leading axis, as they are stored."""
        field = self._schema.fields[number]
        value = np.asarray(value) if kind_of(value) == "numpy" else to_tensor(value)
        if tuple(value.shape) != (*leading, *field.shape):
            raise ValueError(f"{name}: expected shape {(*leading, *field.shape)}, got {tuple(value.shape)}")
        if_rounded: Callable[[], None] | None = None
        if number not in self._narrowed and number not in self._warned:
            if_rounded = functools.partial(self._warn_of_rounding, name, number)
        if number not in self._narrowed and not _is_float(value):
            if_rounded = functools.partial(_refuse_rounded_integers, name, field.dtype)
        if isinstance(value, torch.Tensor):
            value = checks.cast(name, value, field.dtype, if_rounded)
        elif value.dtype != field.dtype:
            value, is_rounded = checked_cast(name, value, field.dtype)
            if is_rounded and if_rounded is not None:
                if_rounded()
        return to_tensor(value, self.device).reshape(int(np.prod(leading)), *field.shape)

    def _warn_of_rounding(self, name: str, number: int) -> None:
        dtype = self._schema.fields[number].dtype
        Notice.ROUNDED.warn(f"{name}: expected values that {dtype} holds exactly; others are rounded")
        self._warned.add(number)

    def read(self, number: int, slots: torch.Tensor) -> torch.Tensor:
        table = self.tables[number]
        found = indexable(table).index_select(0, slots.reshape(-1))
        return (
            found.view(table.dtype).view(*slots.shape, *table.shape[1:]) if slots.ndim > 1 else found.view(table.dtype)
        )

    def write(self, slots: torch.Tensor, fields: Fields) -> None:
        for number, values in fields.items():
            put_rows(self.tables[number], slots, values)

    def pieces(self) -> Iterator[torch.Tensor]:
        """The bytes of all that is in use, in the order in which they are saved. Each may be filled in turn."""
        yield torch.from_numpy(self.counts).view(torch.uint8)
        end = 1 + int(np.clip(self.counts.max(), 0, self._length)) * self._lanes
        for table in self.tables.values():
            if table[1:end].numel():
                yield from table[1:end].reshape(-1).view(torch.uint8).split(_PIECE_BYTES)

    def on_host(self, number: int, slots: Array) -> Array:
        return to_numpy(self.read(number, self.upload(slots)))  # type: ignore[no-any-return]


def _is_float(value: Array | torch.Tensor) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return value.dtype.kind == "f"


def _refuse_rounded_integers(name: str, dtype: str) -> None:
    raise ValueError(f"{name}: expected values that {dtype} holds exactly, got larger integers")


def differs(first: Fields, second: Fields, count: int, device: torch.device) -> torch.Tensor:
    """For each of `count` rows, whether any bit is different."""
    found = torch.zeros(count, dtype=torch.bool, device=device)
    for number, values in first.items():
        if values.numel():
            bits = _INTEGERS[values.itemsize]
            found |= (values.view(bits) != second[number].view(bits)).reshape(count, -1).any(dim=1)
    return found
