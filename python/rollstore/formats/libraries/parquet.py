"""Writes Parquet with a row for each step, which pandas, Polars and DuckDB read, and `convert` reads back."""

from pathlib import Path
from typing import Any

import numpy as np

from rollstore.extras import require
from rollstore.formats.steps.columns import Array
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.nested import leaves
from rollstore.storage import values
from rollstore.storage.access import episode_annotations


def write(outgoing: Outgoing, path: Path) -> None:
    """Each leaf is a column, such as "obs/state", and an array is a list for each of its axes."""
    arrow, parquet = require("pyarrow", "formats"), require("pyarrow.parquet", "formats")
    table, writer = outgoing.table, None
    of_episodes = {f"episode_{key}": table[key] for key in ("id", *episode_annotations(outgoing.data))}
    lacking = ~table["has_final_obs"]
    try:
        for steps, marks in outgoing.steps(whole=False):
            added = {name: column[marks["episode"]] for name, column in leaves(of_episodes).items()}
            added["timestep"] = marks["timestep"]
            added |= {"has_next_obs": ~(marks["last"] & lacking[marks["episode"]])} if lacking.any() else {}
            columns = leaves({key: tree for key, tree in steps.items() if key != "info"}) | _infos(
                steps.get("info", {})
            )
            columns |= {name: column for name, column in added.items() if name not in columns}
            batch = arrow.table({name: _array(arrow, column) for name, column in columns.items()})
            writer = writer or parquet.ParquetWriter(path, batch.schema, compression="zstd")
            writer.write_table(_alike(batch, writer.schema))
    finally:
        if writer is not None:
            writer.close()
    if outgoing.data.info is True:
        outgoing.losses.append("whole infos have no columns, and are left out; 'minari' takes them")


def _infos(info: dict[str, Any]) -> dict[str, Any]:
    """Numbers stay so, beside their mask. Anything else is JSON."""
    return {
        f"info/{key}": column if isinstance(column, np.ndarray) else [_text(value) for value in column]
        for key, column in info.items()
    }


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else values.dumps(value, "info", exact=False)


def _array(arrow: Any, column: Array | list[str]) -> Any:
    if isinstance(column, list) or column.dtype.hasobject:
        return arrow.array(column, arrow.string())
    array = arrow.array(np.ascontiguousarray(column).reshape(-1))
    for axis in reversed(range(1, column.ndim)):
        rows, size = int(np.prod(column.shape[:axis])), column.shape[axis]
        array = (
            arrow.FixedSizeListArray.from_arrays(array, size)
            if size
            else arrow.array([[]] * rows, arrow.list_(array.type))
        )
    return array


def _alike(batch: Any, schema: Any) -> Any:
    """Only an info can change its type."""
    for field in schema:
        if (found := batch.schema.field(field.name).type) != field.type:
            raise ValueError(f"{field.name}: expected {field.type} in all steps, as in the first, got {found}")
    return batch
