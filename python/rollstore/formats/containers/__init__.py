"""Opening a source by its first bytes, whatever it is called."""

import re
import tempfile
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from rollstore import unpickling
from rollstore.errors import FormatError, wrong_file
from rollstore.extras import require
from rollstore.formats.containers import cells, csv, json_lines, npz, table, zarr
from rollstore.formats.steps import names
from rollstore.formats.steps.blame import blaming
from rollstore.formats.steps.recording import Container
from rollstore.storage.folder import is_dataset

_HDF5 = b"\x89HDF\r\n\x1a\n"
_MISTAKES = {
    b"\x93NUMPY": "a single array: pass a dict of arrays",
    b"\xff\xfe": "UTF-16 text: save it as CSV in UTF-8",
    b"\xfe\xff": "UTF-16 text: save it as CSV in UTF-8",
}
_TABLES = (".parquet", ".json", ".jsonl", ".csv")


def is_in_memory(source: Any) -> bool:
    return isinstance(source, Mapping | list | tuple | deque) or cells.is_data_frame(source)


@contextmanager
def opened(source: Any, label: object, scratch: Path) -> Iterator[tuple[Container, Any]]:
    """Give the kind of container and its content: a mapping of columns, plain Python data, or a folder's path."""
    if isinstance(source, Path) and not source.is_dir():
        source.open("rb").close()  # A missing file is no damaged one.
    with ExitStack() as stack:
        with blaming(label):
            container, content = _open(source, scratch, stack)
        yield container, content
        with blaming(label):
            for member in content.values() if container == "npz" else ():
                member.verify()


def _open(source: Any, scratch: Path, stack: ExitStack) -> tuple[Container, Any]:
    def gathered(batches: Iterable[table.Batch]) -> tuple[Container, Any]:
        return "table", table.gather(batches, stack.enter_context(tempfile.TemporaryFile(dir=scratch)))

    if cells.is_data_frame(source):
        return gathered(cells.read_data_frame(source))
    if not isinstance(source, Path):
        return "dict" if isinstance(source, Mapping) else "pickle", source
    if source.is_dir():
        if is_dataset(source):
            raise FormatError("it is a rollstore dataset already: open it with Dataset, or copy it with save")
        if (source / ".zgroup").is_file():
            return "zarr", zarr.Store(source)
        files = sorted(file for file in source.iterdir() if file.suffix in _TABLES and file.name[0] not in "._")
        if not files or any((source / name).exists() for name in ("metadata.json", "data", "dataset_info.json")):
            return "folder", source
        if any(file.with_suffix(".h5").exists() for file in files):
            return "folder", source
        return gathered(chain.from_iterable(map(_part_of_folder, files)))
    head = _head(source)
    if head.startswith(b"PK"):
        return _open_zip(source, scratch, stack)
    if head.startswith(_HDF5) or head[512:] == _HDF5:
        return "hdf5", stack.enter_context(require("h5py", "formats").File(source, "r"))
    if head.startswith((b"\x80", b"(")):
        return "pickle", unpickling.read(source)
    if cause := wrong_file(head) or next((what for start, what in _MISTAKES.items() if head.startswith(start)), None):
        raise FormatError(f"it is {cause}")
    if (batches := _table(source, head)) is not None:
        return gathered(batches)
    if _is_json(head):
        return "pickle", json_lines.load(source)
    raise FormatError(
        "it is not an npz, HDF5, pickle, torch, Parquet or JSON file, nor a CSV file whose header has a name for the "
        f"observation ({', '.join(names.OBS)}) and for the action ({', '.join(names.ACTION)})"
    )


def open_hdf5(path: Path) -> Any:
    check_is_data(path)
    return require("h5py", "formats").File(path, "r")


def check_is_data(path: Path) -> None:
    """Raise if a file of a dataset's folder is missing, or only stands in for the real one."""
    if not path.is_file():
        raise FormatError(f"{path} is missing")
    if cause := wrong_file(_head(path)):
        raise FormatError(f"{path} is {cause}")


def in_order(paths: Iterable[Any]) -> list[Any]:
    """Sorted with numbers by their value, so that demo_2 comes before demo_10."""
    return sorted(paths, key=lambda path: [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", str(path))])


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(520)


def _is_json(head: bytes) -> bool:
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"["))


def _table(path: Path, head: bytes) -> Iterable[table.Batch] | None:
    if head.startswith(b"PAR1"):
        return cells.read_parquet(path)
    if _is_json(head):
        return json_lines.read(path) if json_lines.has_lines(path) else None
    return csv.Reader(path, header) if (header := csv.find_header(path)) else None


def _part_of_folder(path: Path) -> Iterator[table.Batch]:
    with blaming(path.name):
        if (batches := _table(path, _head(path))) is None:
            raise FormatError("it is not a table of steps, as the other files of a folder must be")
        yield from batches


def _open_zip(path: Path, scratch: Path, stack: ExitStack) -> tuple[Container, Any]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    ends = {name.rpartition("/")[2] for name in archive.namelist()}
    if ".zgroup" in ends:
        return "zarr", zarr.Store(archive)
    if "data.pkl" in ends:
        return "pickle", unpickling.read_torch_zip(archive)
    if "xl/workbook.xml" in archive.namelist() or "content.xml" in ends:
        raise FormatError("it is a spreadsheet: save its sheet as CSV")
    return "npz", npz.read(archive, scratch, stack)
