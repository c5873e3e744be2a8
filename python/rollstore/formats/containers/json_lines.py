"""JSON Lines: an object for each step, or as RLlib writes it, for each batch of steps."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollstore.errors import FormatError
from rollstore.formats.containers.cells import from_values, unpacked
from rollstore.formats.containers.table import BATCH_BYTES, Batch
from rollstore.formats.steps.outgoing import items

MAX_BYTES = 256 << 20  # Of one line, or of a file that is one JSON value.


def parse(text: bytes, line: int = 1) -> Any:
    if len(text) > MAX_BYTES:
        raise FormatError(f"line {line}: a JSON value has more than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FormatError(
            f"line {line + min(error.lineno - 1, text.rstrip().count(10))} is not valid JSON: {error.msg}"
        ) from None
    except RecursionError:
        raise FormatError(f"line {line} is nested too deeply") from None


def load(path: Path) -> Any:
    """A file that is one JSON value."""
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1))


def has_lines(path: Path) -> bool:
    """Whether its first line is a whole object, and either another follows or it is a batch of RLlib's."""
    lines = _lines(path)
    number, text = next(lines)
    try:
        first = parse(text, number)
    except FormatError:
        return False
    return isinstance(first, dict) and (_is_batch(first) or next(lines, None) is not None)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        lines = enumerate(iter(lambda: file.readline(MAX_BYTES + 1), b""), 1)
        yield from ((number, text) for number, text in lines if not text.isspace())


def _is_batch(value: Mapping[str, Any]) -> bool:
    return value.get("type") in ("SampleBatch", "MultiAgentBatch")


def read(path: Path) -> Iterator[Batch]:
    rows: list[tuple[int, Mapping[str, Any]]] = []
    size = 0
    for number, text in _lines(path):
        if not isinstance(value := parse(text, number), dict):
            raise FormatError(f"line {number}: expected a JSON object, got {value!r:.60}")
        rows += [(number, row) for row in _rows_of(value, number)] if _is_batch(value) else [(number, value)]
        if (size := size + len(text)) >= BATCH_BYTES:
            yield _batch(rows)
            rows, size = [], 0
    if rows:
        yield _batch(rows)


def _rows_of(batch: Mapping[str, Any], line: int) -> list[Mapping[str, Any]]:
    if len(policies := batch.get("policy_batches", {"": batch})) != 1:
        raise FormatError(f"line {line}: expected the steps of one policy, got those of {list(policies)}")
    (columns,) = policies.values()
    try:
        return items({key: unpacked(value) for key, value in columns.items() if key != "type"})
    except (TypeError, ValueError) as error:
        raise FormatError(f"line {line}: expected columns of one length ({error})") from None


def _batch(rows: list[tuple[int, Mapping[str, Any]]]) -> Batch:
    return from_values("", [row for _, row in rows], lambda row: f"line {rows[row][0]}")
