"""The values of a buffer that lives on a torch device. Importing this imports torch.

The buffer's ring stays on the host, with each row's flags and the number of the slot that has its values. So the core
finds episodes, orders and windows as it always does. The core gives each row its slot (`ring/slots.rs`). Slot 0 is
zeros, which is what the core gives for padding, and the last slot takes the values that are not to be stored.
"""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from rollstore.arrays import Array, checked_cast, indexable, kind_of, to_numpy
from rollstore.notices import Notice
from rollstore.storage.schema import Schema
from rollstore.tensors import Checks, put_rows, to_tensor, torch_dtype

Fields = Mapping[int, torch.Tensor]  # By their numbers in the schema.
FLAGS = ("terminated", "truncated")  # They stay in the ring.
_PIECE_BYTES = 16 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DeviceValues:
    """A table for each field but the flags, with the lanes' slots side by side.

    Attributes:
        counts: The slots that each lane has taken.
        newest_slots: The slot that each lane has taken last.
        has_whole_episode: For each lane, 1 if `add_episode` has written that slot.
        nowhere: The last slot.
    """

    def __init__(self, schema: Schema, capacity: int, lanes: int, device: torch.device) -> None:
        self.device, self._schema, self._lanes, self._length = device, schema, lanes, capacity // lanes
        self.lane_table = np.zeros((3, lanes), np.int64)  # The native write keeps it up to date.
        self.counts, self.newest_slots, self.has_whole_episode = self.lane_table
        self.nowhere = 1 + self._length * lanes
        self.obs_fields = [number for number, field in enumerate(schema.fields) if field.role == "obs"]
        numbers = [number for number, field in enumerate(schema.fields) if field.name not in FLAGS]
        self.tables = self.new_tables(numbers, self.nowhere + 1)
        self._warned: set[int] = set()
        self._narrowed = {number for number, field in enumerate(schema.fields) if field.name in schema.about["dtypes"]}
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._is_cuda = device.type == "cuda"
        self._stream: Any = None

    def new_tables(self, numbers: Iterable[int], rows: int) -> dict[int, torch.Tensor]:
        """Zeros for these fields, which can be written inside and outside `torch.inference_mode`."""
        tables = {}
        with torch.inference_mode(False):
            for number in numbers:
                field = self._schema.fields[number]
                tables[number] = torch.zeros((rows, *field.shape), dtype=torch_dtype(field.dtype), device=self.device)
        return tables

    def turn(self) -> AbstractContextManager[object]:
        """Keeps other threads from the ring and the tables, and orders this work after theirs on the device."""
        if self._pid != os.getpid():
            raise RuntimeError(f"a buffer on {self.device} belongs to the process that made it, and this is a fork")
        return self._turn_on_cuda() if self._is_cuda else self._lock

    @contextmanager
    def _turn_on_cuda(self) -> Iterator[None]:
        with self._lock:
            before, self._stream = self._stream, torch.cuda.current_stream(self.device)
            if before is not None and before != self._stream:
                self._stream.wait_stream(before)
            yield

    def note_load(self) -> None:
        """Work out the rest from the `counts` and the tables that were loaded."""
        self.newest_slots[:] = 1 + (self.counts - 1) % self._length * self._lanes + np.arange(self._lanes)

    def newest(self, lanes: Array) -> Fields:
        """The observation in each lane's last row."""
        slots = self.upload(self.newest_slots[lanes])
        return {number: self.read(number, slots) for number in self.obs_fields}

    def later(self, slots: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        """The slots so many steps after these, in the same episode."""
        return (slots - 1 + steps * self._lanes) % (self._length * self._lanes) + 1

    def upload(self, array: Array) -> torch.Tensor:
        return to_tensor(array, self.device)

    def conform(
        self, number: int, value: Any, leading: tuple[int, ...], checks: Checks, prefix: str = ""
    ) -> torch.Tensor:
        """A field's values with one leading axis, as they are stored. `prefix` comes before its name in messages."""
        field, table = self._schema.fields[number], self.tables[number]
        shape = (*leading, *field.shape)
        value = as_array(value)
        if value.shape != shape:
            raise ValueError(f"{prefix}{field.name}: expected shape {shape}, got {tuple(value.shape)}")
        if value.dtype is not table.dtype or value.device != self.device:
            value = to_tensor(self._cast(prefix + field.name, number, value, checks), self.device)
        if len(leading) != 1:
            value = value.reshape((math.prod(leading), *field.shape))
        return value  # type: ignore[no-any-return]

    def _cast(self, name: str, number: int, value: Array | torch.Tensor, checks: Checks) -> Array | torch.Tensor:
        field = self._schema.fields[number]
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
        return value

    def _warn_of_rounding(self, name: str, number: int) -> None:
        dtype = self._schema.fields[number].dtype
        Notice.ROUNDED.warn(f"{name}: expected values that {dtype} holds exactly; others are rounded")
        self._warned.add(number)

    def read(self, number: int, slots: torch.Tensor) -> torch.Tensor:
        table = self.tables[number]
        if slots.ndim == 1:
            return _take(table, slots)
        return _take(table, slots.reshape(-1)).view((*slots.shape, *table.shape[1:]))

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


def as_array(value: Any) -> Any:
    """A tensor for a tensor or a JAX array, and a NumPy array for anything else."""
    if isinstance(value, torch.Tensor) and not value.requires_grad:
        return value
    return np.asarray(value) if kind_of(value) == "numpy" else to_tensor(value)


def _is_float(value: Array | torch.Tensor) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return value.dtype.kind == "f"


def _refuse_rounded_integers(name: str, dtype: str) -> None:
    raise ValueError(f"{name}: expected values that {dtype} holds exactly, got larger integers")


def _take(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if table.dtype.is_signed:
        return table.index_select(0, rows)
    plain: torch.Tensor = indexable(table)
    return plain.index_select(0, rows).view(table.dtype)


def take_rows(fields: Fields, rows: torch.Tensor) -> Fields:
    return {number: _take(values, rows) for number, values in fields.items()}


def differs(first: Fields, second: Fields, count: int) -> torch.Tensor | Array:
    """For each of `count` rows, whether any bit is different."""
    found = None
    for number, values in first.items():
        if values.numel():
            bits = _INTEGERS[values.itemsize]
            own = any_in_rows(values.view(bits) != second[number].view(bits))
            found = own if found is None else found | own
    return np.zeros(count, np.bool_) if found is None else found


def any_in_rows(flags: torch.Tensor) -> torch.Tensor:
    if flags.ndim > 2:
        flags = flags.flatten(1)
    return flags.any(1) if flags.ndim == 2 else flags
