"""Batches from buffers on a device. The core gathers the numbers of slots, whose values are looked up there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rollstore import _core
from rollstore.arrays import indexable, to_numpy
from rollstore.nested import map_leaves
from rollstore.notices import Notice
from rollstore.sampling.columns import BatchColumns
from rollstore.sampling.device import Batch
from rollstore.sampling.narrowing import is_blurred
from rollstore.sampling.options import Options, Source
from rollstore.storage.access import device_values, schema_of
from rollstore.storage.columns import BEFORE, Column, Reads
from rollstore.storage.device_values import DeviceValues
from rollstore.storage.schema import Schema, slot_schema
from rollstore.tensors import changes, to_tensor, torch_dtype, widest_float

_RING = slot_schema().tree
_SUM_ELEMENTS = 1 << 22  # Sums to an episode's end take so many at a time.


class _Recipe:
    """Makes one column of a buffer on a device from some columns of its ring, which are `needs`."""

    def __init__(self, column: Column, field: int, schema: Schema, values: DeviceValues, options: Options) -> None:
        self._column, self._field, self._values, self._gamma = column, field, values, options.gamma or 0.0
        self._axes = len(schema.fields[field].shape)
        slots = column._replace(value="field", dtype="int64", field=_RING["action"], checked=False, numbers=())
        if column.value == "field":
            self.needs = [slots._replace(field=_RING["obs"]) if schema.fields[field].role == "obs" else slots]
        elif column.value in ("sum", "any", "agent_discount"):
            self.needs = [slots._replace(reads=Reads("step", range(1, options.n_step + 1), axis=True))]
            self.needs += [Column("discount", "float32", around=column.around)] * (column.value == "agent_discount")
        else:
            start, steps = (Reads("first"), "length") if column.value == "total" else (BEFORE, "steps_left")
            self.needs = [slots._replace(field=_RING["obs"], reads=start), Column(steps, "int64")]

    def make(self, slots: torch.Tensor, other: Any = None) -> torch.Tensor:
        kind, axis, values = self._column.value, slots.ndim - 1, self._values
        if kind in ("to_go", "discounted_to_go", "total"):
            sums = self._to_go(slots, other, self._gamma if kind == "discounted_to_go" else 1.0)
            return sums.reshape(*slots.shape, -1).sum(-1) if kind == "total" else sums
        found = values.read(self._field, slots)
        if kind == "field":
            return found
        if kind == "any":
            return found.any(dim=axis)
        if kind == "sum":
            first, *earlier = reversed(found.to(widest_float(values.device)).unbind(axis))
            for value in earlier:
                first = value + self._gamma * first
            return first
        truncated, present = (values.read(number, slots) for number in self._column.numbers)
        is_step = self._for_elements(slots != 0)
        is_last = is_step.cumsum(axis) == is_step.sum(axis, keepdim=True)
        return self._for_elements(other) * (~is_step | (present & ~found & (is_last | ~truncated))).all(dim=axis)

    def _for_elements(self, each: torch.Tensor) -> torch.Tensor:
        return each.reshape(*each.shape, *[1] * self._axes)

    def _to_go(self, slots: torch.Tensor, steps: Any, gamma: float) -> torch.Tensor:
        """`steps` is still on the host."""
        values, wide = self._values, widest_float(self._values.device)
        sums = values.read(self._field, torch.zeros_like(slots)).to(wide)
        longest, left, size = int(steps.max()), values.upload(steps), max(1, _SUM_ELEMENTS // max(1, sums.numel()))
        for start in range(0, longest, size):
            ahead = torch.arange(start, min(longest, start + size), device=values.device)
            later = values.later(slots[..., None], ahead + 1) * (ahead < left[..., None])
            sums += (values.read(self._field, later) * self._for_elements(gamma ** ahead.to(wide))).sum(slots.ndim)
        return sums


class Lookup:
    """Stands between a sampler and its core, if any source is a buffer on a device.

    The core wants the same columns of each source, so a source has zeros in those that only others need.

    Attributes:
        columns: For each source, what the core is to gather.
    """

    def __init__(
        self, sources: Sequence[Source], wanted: Sequence[BatchColumns], options: Options, device: torch.device | None
    ) -> None:
        self._device, self._wanted, self._template = device, wanted[0].columns, wanted[0].template
        self._values: list[DeviceValues | None] = [device_values(source) for source in sources]
        self.columns: list[list[Column]] = [[] for _ in sources]
        self._on_host: dict[int, int] = {}  # For a wanted column, the core's.
        self._recipes: dict[int, list[tuple[int, _Recipe, list[int]]]] = {}
        self._checked = {n for own in wanted for n, column in enumerate(own.columns) if column.checked}
        self._changed: set[int] = set()
        if options.prefetch:
            raise ValueError("prefetch: a buffer on a device is gathered there when it is asked, so expected 0")
        for place in {values.device for values in self._values if values} - {device or torch.device("cpu")}:
            Notice.BATCHES_COPIED.warn(
                f"the buffer is on {place} and the sampler's device is {device}, so each batch is copied there. "
                "To keep batches on the buffer's, pass device=buffer.device"
            )
        schemas = [schema_of(source) for source in sources]
        for number in range(len(self._wanted)):
            each = [self._plan(i, number, wanted[i].columns[number], schemas[i], options) for i in range(len(sources))]
            if own := next((pair for pair in enumerate(each) if pair[1] is not None), None):
                zeros = _zeros(wanted[own[0]].columns[number], schemas[own[0]])
                self._on_host[number] = self._add([column or zeros for column in each])
        if len(sources) > 1:
            self._source = self._add([Column("constant", "int64", numbers=[i]) for i in range(len(sources))])
        self.template = {str(number): number for number in range(len(self.columns[0]))}

    def _add(self, each: Sequence[Column]) -> int:
        for columns, column in zip(self.columns, each, strict=True):
            columns.append(column)
        return len(self.columns[0]) - 1

    def _plan(self, source: int, number: int, column: Column, schema: Schema, options: Options) -> Column | None:
        """The column as the core can gather it, or else None, with a recipe kept for it."""
        if (values := self._values[source]) is None or column.field is None:
            return column
        if column.field not in values.tables:
            return column._replace(field=_RING[schema.fields[column.field].name])
        recipe, places = _Recipe(column, column.field, schema, values, options), []
        for need in recipe.needs:
            if need not in self.columns[source] or len(self.columns) > 1:
                self._add([need if i == source else _zeros(need, slot_schema()) for i in range(len(self.columns))])
            places.append(len(self.columns[0]) - 1 - self.columns[source][::-1].index(need))
        self._recipes.setdefault(number, []).append((source, recipe, places))
        return None

    def completed(self, draw: Callable[..., Batch | None], *arguments: Any) -> Any:
        """The whole batch, from what `draw` gets from the core."""
        with contextlib.ExitStack() as turns:
            for values in sorted({values for values in self._values if values}, key=id):
                turns.enter_context(values.turn())
            if (drawn := draw(*arguments)) is None:
                return None
            arrays, sent = list(drawn.values()), dict[Any, torch.Tensor]()
            made = [self._make(number, arrays, sent) for number in range(len(self._wanted))]
        return map_leaves(made.__getitem__, self._template)

    def _make(self, number: int, arrays: list[Any], sent: dict[Any, torch.Tensor]) -> Any:
        made = to_tensor(arrays[self._on_host[number]], self._device) if number in self._on_host else None
        for source, recipe, places in self._recipes.get(number, ()):
            values: Any = self._values[source]
            if places[0] not in sent:
                sent[places[0]] = values.upload(arrays[places[0]])
            others = [arrays[p] if arrays[p].dtype.kind == "i" else values.upload(arrays[p]) for p in places[1:]]
            found = recipe.make(sent[places[0]], *others)
            cast = found.to(torch_dtype(self._wanted[number].dtype))
            if number in self._checked and _is_changed(found, cast):
                self._checked.remove(number)
                self._changed.add(number)
            cast = to_tensor(cast, self._device or torch.device("cpu"))
            if made is not None:
                is_own = to_tensor(arrays[self._source] == source, cast.device)
                is_own = is_own.reshape(*is_own.shape, *[1] * (cast.ndim - is_own.ndim))
                cast = torch.where(is_own, indexable(cast), indexable(made)).view(cast.dtype)
            made = cast
        return to_numpy(made) if self._device is None else made

    def changed(self, core: _core.Sampler, numbers: Sequence[int]) -> list[int]:
        """As the core's `changed`, for the wanted columns."""
        on_host = core.changed([self._on_host[number] for number in numbers if number in self._on_host])
        return [number for number in numbers if number in self._changed or self._on_host.get(number) in on_host]


def _is_changed(values: torch.Tensor, cast: torch.Tensor) -> bool:
    if (values.dtype, cast.dtype) == (torch.float64, torch.float32):
        return is_blurred(values, cast)
    return bool(changes(values, cast))


def _zeros(column: Column, schema: Schema) -> Column:
    """A column of the same shape and dtype."""
    if column.value == "table":
        return column._replace(table=b"")
    shape = [len(column.around.offsets)] if column.around else []
    shape += [len(column.reads.offsets)] if column.reads and column.reads.axis else []
    shape += [] if column.field is None or column.value == "total" else schema.fields[column.field].shape
    return Column("table", column.dtype, numbers=shape)
