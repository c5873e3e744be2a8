"""One episode as an Arrow or Parquet table, in which every column is padded to T + 1 rows."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.nested import map_leaves

_PADDED = ("actions", "rewards", "terminations", "truncations")
LONGEST = 131_071  # Minari takes each batch of rows for an episode, and reads no more than this many steps in one


def read(folder: Path) -> dict[str, Any]:
    """Read all batches of all parts, as nested dicts of arrays without the padding."""
    pa = require("pyarrow", "formats")
    parts = sorted(folder.glob("part-*"), key=lambda part: (len(part.name), part.name))
    if not parts:
        raise FormatError(f"{folder} has no part-0.arrow or part-0.parquet")
    table = pa.concat_tables(
        require("pyarrow.parquet", "formats").ParquetFile(part).read()
        if part.suffix == ".parquet"
        else pa.ipc.open_file(pa.memory_map(str(part))).read_all()
        for part in parts
    )
    table.validate(full=True)
    return {
        field.name: _arrays(pa, field, (column[:-1] if field.name in _PADDED else column).combine_chunks())
        for field, column in zip(table.schema, table.columns, strict=True)
    }


def _arrays(pa: Any, field: Any, values: Any) -> Any:
    if pa.types.is_struct(field.type):
        return {child.name: _arrays(pa, child, part) for child, part in zip(field.type, values.flatten(), strict=True)}
    if pa.types.is_fixed_size_list(field.type):
        text = (field.metadata or {}).get(b"shape")
        shape = [field.type.list_size] if text is None else [int(side) for side in text.split(b",") if side]
        return values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), *shape)
    if pa.types.is_primitive(field.type) and not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    return np.fromiter(values.to_pylist(), object, len(values))


def write(folder: Path, episode: dict[str, Any]) -> None:
    """Write one episode as one batch."""
    pa = require("pyarrow", "formats")

    def pad(values: Any) -> Any:
        return [*values, None] if isinstance(values, list) else np.concatenate([values, np.zeros_like(values[:1])])

    columns = {key: map_leaves(pad, tree) if key in _PADDED else tree for key, tree in episode.items()}
    batch = pa.RecordBatch.from_struct_array(_column(pa, "", columns)[1])
    with pa.ipc.new_file(str(folder / "part-0.arrow"), batch.schema) as file:
        file.write_batch(batch)


def _column(pa: Any, name: str, tree: Any) -> tuple[Any, Any]:
    metadata = None
    if isinstance(tree, (dict, tuple)):
        members = tree.items() if isinstance(tree, dict) else enumerate(tree)
        fields, arrays = zip(*(_column(pa, str(key), member) for key, member in members), strict=True)
        array = pa.StructArray.from_arrays(arrays, fields=fields)
    elif isinstance(tree, list) or tree.ndim == 1:
        array = pa.array(tree)
    else:
        array = pa.FixedSizeListArray.from_arrays(pa.array(tree.ravel()), math.prod(tree.shape[1:]))
        metadata = {"shape": ",".join(map(str, tree.shape[1:]))}
    return pa.field(name, array.type, metadata=metadata), array
