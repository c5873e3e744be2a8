"""CSV as programs and spreadsheets save it. Arrow splits it into cells; what they mean is worked out here."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.formats.containers.table import MAX_COLUMNS, Batch, spelled, stem
from rollstore.formats.steps import names
from rollstore.formats.steps.fields import as_array

BATCH_BYTES = 1 << 20  # Arrow reads dozens of them ahead.
_HEADER_LINES = 100  # The header is among the first so many.
_NUMBER = r"(?i)^[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
# As a spreadsheet may write a negative one. Such a column is one of numbers, and its first such cell is refused.
_NUMBER_LIKE = rf"{_NUMBER}|^([\x{{2212}}\x{{2013}}][\d.,]+|[\d.,]+-|\([\d.]+\))$"
_FLAG = r"(?i)^(true|false|yes|no)$"
_GROUPED = r"^-?[1-9]\d{0,2},\d{3}$"
# What NumPy and torch print around their numbers.
_WRAPPER = r",\s*(dtype|device|grad_fn|requires_grad)=[^)]*|\b(np\.\w+|array|tensor)\b"
_CALL = r"\b(?:np\.\w+|array|tensor)\(([^()]*?)(?:,\s*(?:dtype|device|grad_fn|requires_grad)=[^()]*)?\)"


class Header(NamedTuple):
    delimiter: str
    line: int  # How many lines come before the first row.
    names: list[str]


def find_header(path: Path) -> Header | None:
    """The first row that names an observation and an action, with whichever delimiter makes it so."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(BATCH_BYTES), ""), _HEADER_LINES))
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), ",;\t|"):
        if line.count(delimiter) > MAX_COLUMNS:
            raise FormatError(f"line {number} has more than the limit of {MAX_COLUMNS:,} columns")
        try:
            cells = [spelled(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except (csv.Error, StopIteration):
            continue
        if all(any(stem(cell) in known for cell in cells) for known in (names.OBS, names.ACTION)):
            return Header(delimiter, number, cells)
    return None


class _BadCell(Exception):
    """With the row in its batch, and what was expected."""


class Reader:
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        self._arrow, self._compute = require("pyarrow", "formats"), require("pyarrow.compute", "formats")
        self._kinds: dict[str, str] = {}
        self._marks: dict[str, tuple[int, str]] = {}  # For each kind of decimal mark, the first row and cell with it.
        self._rows = np.zeros(0, np.int64)  # The numbers of the current batch's rows.
        self._broken: dict[str, FormatError] = {}

    def __iter__(self) -> Iterator[Batch]:
        named = [name for name in self._header.names if name]
        if len(set(named)) < len(named):
            twice = next(name for name in named if named.count(name) > 1)
            raise FormatError(f"line {self._header.line}: there are two columns named {twice!r}")
        for columns in self._texts():
            yield {
                name: self._column(name, cells) for name, cells in zip(self._header.names, columns, strict=True) if name
            }
        self._check_marks()

    def _texts(self) -> Iterator[list[Any]]:
        """The cells without spaces around them, and without rows that are empty or repeat the header."""
        arrow, compute, header = require("pyarrow.csv", "formats"), self._compute, self._header
        numbers, first = [str(number) for number in range(len(header.names))], 0
        options = (
            arrow.ReadOptions(use_threads=False, block_size=BATCH_BYTES, skip_rows=header.line, column_names=numbers),
            arrow.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(f' \t"{header.delimiter}') else "skip",
            ),
            arrow.ConvertOptions(column_types=dict.fromkeys(numbers, self._arrow.string())),
        )
        key = next(number for number, name in enumerate(header.names) if stem(name) in names.ACTION)
        try:
            with self._path.open("rb") as file:
                for batch in arrow.open_csv(file, *options):
                    columns = [compute.utf8_trim_whitespace(column) for column in batch]
                    kept = np.any([compute.binary_length(column).to_numpy() for column in columns], axis=0)
                    self._rows, first = first + np.cumsum(kept) - 1, first + int(kept.sum())
                    kept &= ~self._matches(columns[key], f"(?i)^{re.escape(header.names[key])}$")
                    self._rows = self._rows[kept]
                    if kept.any():
                        yield columns if kept.all() else [column.filter(kept) for column in columns]
        except self._arrow.ArrowInvalid as error:
            raise self._refusal(error) from None

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with its line. Arrow counts no lines, so this is read again for an error."""
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            reader = csv.reader(itertools.islice(file, self._header.line, None), delimiter=self._header.delimiter)
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield self._header.line + reader.line_num, cells

    def _line(self, row: int) -> str:
        try:
            return f"line {next(itertools.islice(self._records(), row, None))[0]}"
        except (csv.Error, StopIteration):
            return f"row {row + 1}"

    def _refusal(self, error: Exception) -> FormatError:
        expected = len(self._header.names)
        if "straddl" in str(error):
            return FormatError(f"a row is longer than the limit of {BATCH_BYTES >> 20} MiB, or a quote is not closed")
        for line, cells in self._records():
            if len(cells) != expected:
                cause = ", so a cell with a comma may lack its quotes" * (len(cells) > expected)
                return FormatError(f"line {line} has {len(cells)} cells, where the header has {expected}{cause}")
            if "UTF8" in str(error) and "\ufffd" in "".join(cells):
                return FormatError(f"line {line} is not UTF-8 text: save the file as CSV in UTF-8")
        return FormatError("the table has no rows" if "Empty CSV" in str(error) else str(error))

    def _matches(self, cells: Any, pattern: str) -> Any:
        return self._compute.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)

    def _column(self, name: str, cells: Any) -> Any:
        if name not in self._kinds:
            patterns = {"number": _NUMBER_LIKE, "flag": _FLAG, "array": rf"^([\[(]|{_WRAPPER})", "text": "."}
            counts = {kind: self._matches(cells[:1000], pattern).sum() for kind, pattern in patterns.items()}
            self._kinds[name] = next((kind for kind in counts if 2 * counts[kind] > counts["text"]), "number")
        try:
            if name not in self._broken:
                kind = self._kinds[name]
                return (
                    cells.to_pylist() if kind == "text" else (self._arrays if kind == "array" else self._scalars)(cells)
                )
        except _BadCell as bad:
            row, expected = bad.args
            got = f"{cells[row].as_py()!r:.80}" if cells[row].as_py() else "an empty cell"
            self._broken[name] = FormatError(
                f"{self._line(self._rows[row])}: expected {name!r} to be {expected}, got {got}"
            )
        return self._broken[name]

    def _scalars(self, cells: Any) -> Any:
        compute = self._compute
        commas, points = (compute.match_substring(cells, mark).to_numpy(zero_copy_only=False) for mark in ",.")
        numbers = self._numbers(compute.replace_substring(cells, ",", ".") if commas.any() else cells)
        grouped = self._matches(cells, _GROUPED) if commas.any() and self._header.delimiter != ";" else commas & False
        for mark, rows in (("point", points), ("comma", commas & ~grouped), ("either", grouped)):
            if mark not in self._marks and rows.any():
                self._marks[mark] = self._rows[rows.argmax()], cells[rows.argmax()].as_py()
        return numbers

    def _check_marks(self) -> None:
        """A mark that groups thousands would be taken for a decimal one."""
        marks = self._marks
        if ("comma" in marks and "point" in marks) or ("either" in marks and "comma" not in marks):
            found = " and ".join(f"{cell!r} in {self._line(row)}" for row, cell in marks.values())
            raise FormatError(f"cannot tell a decimal mark from one for thousands in {found}: save numbers as 1234.5")

    def _numbers(self, cells: Any) -> Any:
        for kind in (self._arrow.int64(), self._arrow.float64()):
            try:
                return cells[:1].cast(kind) and cells.cast(kind).to_numpy()
            except self._arrow.ArrowInvalid:
                continue
        flags = self._matches(cells, _FLAG)
        if not (valid := flags | self._matches(cells, _NUMBER)).all():
            raise _BadCell(int(valid.argmin()), "a number, or true or false")
        truth = self._matches(cells, "(?i)^[ty]")
        if flags.all():
            return truth
        return self._compute.if_else(flags, "0", cells).cast(self._arrow.float64()).to_numpy() + truth

    def _arrays(self, cells: Any) -> Any:
        compute = self._compute
        if (shortened := self._matches(cells, r"\.\.\.")).any():
            raise _BadCell(int(shortened.argmax()), "a whole array, not one that was printed with values left out")
        if (bare := self._matches(cells, _NUMBER_LIKE)).any():
            raise _BadCell(int(bare.argmax()), "an array in brackets, like the others")
        if self._matches(cells, r"\w\(").any():
            cells = compute.replace_substring_regex(cells, _CALL, r"\1")
        bare = compute.utf8_trim(cells, "[](), \t\r\n")
        for separator in "[](),;":
            bare = compute.replace_substring(bare, separator, " ")
        tokens = compute.ascii_split_whitespace(bare)
        sizes = tokens.value_lengths().to_numpy()
        usual = int(np.bincount(sizes).argmax())
        shape = _shape_of(cells[int((sizes == usual).argmax())].as_py())
        if shape is None or np.prod(shape) != usual or (sizes != usual).any():
            raise _BadCell(int((sizes != usual).argmax()), f"an array of {usual} numbers, like the others")
        try:
            return self._numbers(tokens.flatten()).reshape(len(cells), *shape)
        except _BadCell as bad:
            raise _BadCell(bad.args[0] // usual, "an array of numbers") from None


def _shape_of(printed: str) -> tuple[int, ...] | None:
    zeros = re.sub(r"[^\s\[\](),;]+", "0", printed).translate(str.maketrans("(),;", "[]  "))
    try:
        return as_array("", [json.loads(re.sub(r"([0\]])\s*(?=[0\[])", r"\1,", zeros))]).shape[1:]
    except (ValueError, RecursionError):
        return None
