"""Tables with a row for each step. They are parsed once, a batch at a time, into a file that can be read anywhere."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from rollstore import system
from rollstore.errors import FormatError
from rollstore.formats.steps import names
from rollstore.formats.steps.columns import Array, Column, Lazy, joined

# Each column's cells by its name: numbers, a list of texts, or why they are neither.
Batch = Mapping[str, Array | list[str] | FormatError]

MAX_COLUMNS = 1 << 16
BATCH_BYTES = 4 << 20
_NUMBERED = re.compile(r"(.*?[^\d_.\[ ])[_.\[ ]?(\d+)\]?")


def spelled(name: str) -> str:
    """A name in the spelling of `names`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def stem(name: str) -> str:
    """The field that a column such as "obs_3" or "obs/position" is part of."""
    name = name.partition("/")[0]
    return match[1] if (match := _NUMBERED.fullmatch(name)) else name


@dataclass
class _Spilled:
    """Where one column's batches are in the file."""

    shape: tuple[int, ...]
    parts: list[tuple[int, int, int, np.dtype[Any]]] = field(default_factory=list)  # offset, bytes, rows, dtype


def gather(batches: Iterable[Batch], file: IO[bytes]) -> dict[str, Column | FormatError]:
    """The whole columns, with numbered ones joined. One that cannot be read is an error only for whoever needs it."""
    columns: dict[str, _Spilled | FormatError] = {}
    rows = 0
    for batch in batches:
        if len(batch) > MAX_COLUMNS:
            raise FormatError(f"expected at most {MAX_COLUMNS:,} columns, got {len(batch):,}")
        count = max((len(cells) for cells in batch.values() if not isinstance(cells, FormatError)), default=0)
        batch = _with_vectors(_renamed(batch))
        for name in columns | dict(batch):
            cells = batch.get(name) if name in columns or not rows else None
            if cells is None:
                cells = FormatError(f"{name!r} is in only some rows: that changes at row {rows + 1}")
            if not isinstance(before := columns.get(name), FormatError):
                columns[name] = cells if isinstance(cells, FormatError) else _spill(name, cells, before, file, rows)
        rows += count
    file.flush()
    if not rows and not any(isinstance(column, FormatError) for column in columns.values()):
        raise FormatError("the table has no rows")
    return {name: each if isinstance(each, FormatError) else _column(each, file) for name, each in columns.items()}


def _renamed(batch: Batch) -> Batch:
    renamed = {spelled(name) if stem(spelled(name)) in names.ALL else name: cells for name, cells in batch.items()}
    if len(renamed) < len(batch):
        raise FormatError(f"two of the columns {list(batch)[:40]} have the same name, but for its spelling")
    # What pandas calls an index that it has saved.
    return {name: cells for name, cells in renamed.items() if not re.match(r"(?i)unnamed:|__index_level_|$", name)}


def _with_vectors(batch: Batch) -> Batch:
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for name in batch:
        if (match := _NUMBERED.fullmatch(name)) and match[1] not in batch:
            numbered[match[1]][int(match[2])] = name
    result = dict(batch)
    for name, members in numbered.items():
        parts: list[Any] = [batch[members[number]] for number in sorted(members)]
        gaps = sorted(set(range(min(1, *members), min(max(members), MAX_COLUMNS))) - members.keys())
        whole = next((part for part in parts if isinstance(part, FormatError)), None)
        if gaps:
            whole = FormatError(f"the columns of {name!r} are numbered up to {max(members)}, but {gaps[0]} is missing")
        elif whole is None and not all(isinstance(part, np.ndarray) and part.shape == parts[0].shape for part in parts):
            whole = FormatError(f"the columns {list(members.values())[:20]} must all hold numbers")
        if name in names.ALL or (whole is None and len(parts) > 1):
            result = {key: cells for key, cells in result.items() if key not in members.values()}
            result[name] = np.stack(parts, axis=1) if whole is None else whole
    return result


def _spill(name: str, cells: Any, column: _Spilled | None, file: IO[bytes], row: int) -> _Spilled | FormatError:
    is_text = isinstance(cells, list)
    shape, dtype = ((), np.dtype("U1")) if is_text else (cells.shape[1:], cells.dtype)
    column = column or _Spilled(shape)
    if shape != column.shape or (column.parts and is_text != (column.parts[0][3].kind == "U")):
        return FormatError(f"{name!r} changes its type or shape, from {column.shape} to {shape}, at row {row + 1}")
    content = json.dumps(cells).encode() if is_text else cells.tobytes()
    column.parts.append((file.tell(), file.write(content), len(cells), dtype))
    return column


def _column(spilled: _Spilled, file: IO[bytes]) -> Column:
    dtype = np.result_type(*{part[3] for part in spilled.parts})

    def part(number: int) -> Column:
        offset, size, rows, own = spilled.parts[number]

        def read(start: int, stop: int) -> Array:
            if own.kind == "U":
                return np.array(json.loads(system.read_at(file.fileno(), size, offset))[start:stop], object)
            content = system.read_at(file.fileno(), (stop - start) * size // rows, offset + start * size // rows)
            return np.frombuffer(content, own).reshape(stop - start, *spilled.shape).astype(dtype, copy=False)

        return Lazy((rows, *spilled.shape), dtype, read)

    return joined(part, [part[2] for part in spilled.parts], spilled.shape, dtype)
