"""A table's columns from Python values, as JSON and a DataFrame have them, and from Arrow's arrays."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore import unpickling
from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.formats.containers.table import BATCH_BYTES, Batch
from rollstore.formats.steps.fields import as_array
from rollstore.storage.spaces import MAX_NESTING

Where = Callable[[int], str]  # Names the place in the file of a batch's row.

_PACKED = "BCJNG"  # How an LZ4 frame begins, in Base64.
_MOST_UNPACKED_BYTES = 1 << 30


def unpacked(value: Any) -> Any:
    """RLlib keeps observations as Base64 of an LZ4 frame of a pickle."""
    if not (isinstance(value, str) and value.startswith(_PACKED)):
        return value
    arrow = require("pyarrow", "formats")
    stream = arrow.CompressedInputStream(arrow.BufferReader(base64.b64decode(value)), "lz4")
    content = io.BytesIO()
    while piece := stream.read(1 << 16):
        if content.write(piece) and content.tell() > _MOST_UNPACKED_BYTES:
            raise FormatError(f"a packed value has more than the limit of {_MOST_UNPACKED_BYTES:,} bytes")
    return unpickling.loads(content.getvalue())


def from_values(name: str, values: Sequence[Any], where: Where) -> Batch:
    """One column, or one for each leaf if the values are dicts."""
    if name.count("/") > MAX_NESTING:
        raise FormatError(f"{name!r} is nested more than the limit of {MAX_NESTING} deep")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return {name: values}
    values = [unpacked(value) for value in values] if len(values) and isinstance(values[0], str) else values
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        members = (from_values(f"{name}/{key}".lstrip("/"), [row.get(key) for row in values], where) for key in keys)
        return {key: cells for member in members for key, cells in member.items()}
    if all(isinstance(value, str) for value in values):
        return {name: list(values)}
    if (array := _numbers(name, values)) is not None:
        return {name: array}
    row = next((row for row, value in enumerate(values) if _numbers(name, [values[0], value]) is None), 0)
    return {name: FormatError(f"{where(row)}: expected {name!r} to be numbers of one shape, got {_shown(values[row])}")}


def _numbers(name: str, values: Sequence[Any]) -> Any:
    try:
        array = as_array(name, list(values))
    except FormatError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _shown(value: Any) -> str:
    return "nothing" if value is None else f"{value!r:.60}"


def from_arrow(name: str, array: Any, where: Where) -> Batch:
    """As `from_values`, without a Python object for each number."""
    types, shape, flat = require("pyarrow", "formats").types, [len(array)], getattr(array, "storage", array)
    if types.is_struct(flat.type) and not flat.null_count and name.count("/") <= MAX_NESTING:
        members = (
            from_arrow(f"{name}/{key.name}", part, where) for key, part in zip(flat.type, flat.flatten(), strict=True)
        )
        return {key: cells for member in members for key, cells in member.items()}
    while hasattr(flat, "value_lengths") and len(flat) and not flat.null_count and not types.is_map(flat.type):
        if np.ptp(lengths := flat.value_lengths().to_numpy()):
            break
        shape, flat = [*shape, int(lengths[0])], flat.flatten()
    if not flat.null_count and any(is_a(flat.type) for is_a in (types.is_floating, types.is_integer, types.is_boolean)):
        shape = [len(array), *array.type.shape] if hasattr(array.type, "shape") else shape
        return {name: flat.to_numpy(zero_copy_only=False).reshape(shape)}
    return from_values(name, array.to_pylist(), where)


def rows_from(first: int) -> Where:
    return lambda row: f"row {first + row + 1}"


def read_parquet(path: Any) -> Iterator[Batch]:
    with require("pyarrow.parquet", "formats").ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        about, first = file.metadata, 0
        values = sum(
            about.row_group(0).column(number).num_values for number in range(about.num_columns * bool(about.num_rows))
        )
        size = max(1, BATCH_BYTES // 8 * about.row_group(0).num_rows // values) if values else 1
        for batch in file.iter_batches(size, use_threads=False):
            yield _merged(
                from_arrow(*column, rows_from(first)) for column in zip(batch.schema.names, batch, strict=True)
            )
            first += len(batch)


def is_data_frame(thing: Any) -> bool:
    return hasattr(thing, "iloc") and hasattr(thing, "columns")


def read_data_frame(frame: Any) -> Iterator[Batch]:
    frame = frame.reset_index() if any(name not in (None, *frame.columns) for name in frame.index.names) else frame
    size = max(1, BATCH_BYTES // 8 // max(1, len(frame.columns)))
    for first in range(0, len(frame), size):
        columns = frame.iloc[first : first + size].items()
        yield _merged(from_values(str(name), cells.to_numpy(), rows_from(first)) for name, cells in columns)


def _merged(parts: Iterator[Batch]) -> Batch:
    columns: dict[str, Any] = {}
    for part in parts:
        if twice := columns.keys() & part.keys():
            raise FormatError(f"there are two columns named {twice.pop()!r}")
        columns |= part
    return columns
