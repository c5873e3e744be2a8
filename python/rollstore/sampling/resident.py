"""A dataset kept on the device. The core only chooses steps; their values are looked up there."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from rollstore import _core
from rollstore.arrays import indexable, upload
from rollstore.nested import map_leaves
from rollstore.sampling.columns import BatchColumns
from rollstore.sampling.device import Batch
from rollstore.sampling.options import Options, Source, Spec
from rollstore.storage.access import core_source, schema_of
from rollstore.storage.columns import Column
from rollstore.storage.dataset import Dataset
from rollstore.tensors import put_rows

# What depends on the window and not on the step, and so comes from the core with each batch.
_DRAWN_KEYS = ("step_id", "mask", "is_first", "weight")
_UPLOAD_BYTES = 16 << 20


def check(sources: Sequence[Source], columns: BatchColumns, options: Options) -> Dataset:
    if len(sources) > 1 or not isinstance(sources[0], Dataset):
        raise ValueError("resident=True copies its source to the device once, so it expects one Dataset")
    if options.frame_stack > 1:
        raise ValueError(
            "resident=True keeps each step's values whole, which a frame_stack would multiply: use prefetch"
        )
    if options.offsets is not None or options.goals or options.include_final:
        raise ValueError(
            "resident=True keeps one value of each field for each step, and offsets, goals and include_final read "
            "others: use prefetch"
        )
    if texts := [name for name, kind in columns.described().items() if kind == "text"]:
        raise ValueError(f"resident=True: a device holds only numbers, so leave {texts} out of fields")
    return sources[0]


def drawn_columns(data: Dataset, keys: Sequence[str], options: Options) -> BatchColumns:
    drawn = [key for key in _DRAWN_KEYS if key in keys or key == "step_id"]
    dtypes = {key: dtype for key, dtype in (options.dtypes or {}).items() if key in drawn}
    return BatchColumns(data, drawn, dataclasses.replace(options, dtypes=dtypes))


class Resident:
    def __init__(self, data: Dataset, columns: BatchColumns, spec: Spec, device: torch.device) -> None:
        self._keys = list(columns.template)
        size = max(1, _UPLOAD_BYTES // schema_of(data).step_bytes())
        once = spec._replace(batch_size=size, order="blocks", shape="step", prefetch=1, stride=1, drop_last=False)
        template = {key: tree for key, tree in columns.template.items() if key not in _DRAWN_KEYS}
        inputs = [(core_source(data), 1.0, [*columns.columns, Column("step_id", "int64")], ())]
        core = _core.Sampler(once, inputs, template | {"step_id": len(columns.columns)}, 0, torch.from_numpy)
        self._padding = len(data)
        self._tables: Batch = {}

        def make_table(values: torch.Tensor) -> torch.Tensor:
            return torch.zeros((len(data) + 1, *values.shape[1:]), dtype=values.dtype, device=device)

        while core.passes() == 0 and (batch := core.sample()):
            ids = upload(batch.pop("step_id"), device)
            self._tables = self._tables or map_leaves(make_table, batch)
            map_leaves(lambda table, new, ids=ids: put_rows(table, ids, upload(new, device)), self._tables, batch)
        columns.check_values(core)

    def complete(self, drawn: Batch) -> Batch:
        """The whole batch, from one that has the drawn keys."""
        ids = drawn["step_id"]
        if "mask" in drawn:
            ids = torch.where(drawn["mask"].bool(), ids, self._padding)
        found: dict[str, Any] = map_leaves(lambda table: indexable(table)[ids].view(table.dtype), self._tables)
        return {key: found[key] if key in found else drawn[key] for key in self._keys}
