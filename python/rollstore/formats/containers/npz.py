"""npz archives, read and written in bounded memory. NumPy's own functions hold whole arrays."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import CHUNK_BYTES, Array


class Member:
    """One array of an archive. Reading forwards is fastest; rows of the latest slice can be had again for free."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, scratch: Path, stack: ExitStack) -> None:
        self._file = stack.enter_context(archive.open(entry))
        self._scratch, self._stack = scratch, stack
        header = npy.read_array_header_1_0 if npy.read_magic(self._file) == (1, 0) else npy.read_array_header_2_0
        self.shape, fortran, self.dtype = header(self._file)
        self._fortran = fortran and len(self.shape) > 1
        self._origin = self._file.tell()
        self._width = self.dtype.itemsize * math.prod(self.shape[1:])
        self._latest: tuple[int, Array] | None = None
        self._spilled: IO[bytes] | None = None
        needed, held = self.dtype.itemsize * math.prod(self.shape), entry.file_size - self._origin
        if needed != held and not self.dtype.hasobject:
            raise FormatError(f"{entry.filename} needs {needed} bytes for its shape {self.shape}, but has {held}")

    def __getitem__(self, rows: Any, /) -> Array:
        if not self.shape:
            return np.frombuffer(self._file.read(), self.dtype).reshape(())
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop or not self._width:
            return np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        if self._fortran:
            return self._transposed(start, stop)
        if self._latest is not None and 0 <= start - self._latest[0] < len(self._latest[1]):
            known = self._latest[1][start - self._latest[0] : stop - self._latest[0]]
            if len(known) == stop - start:
                return known
            block = np.concatenate([known, self._read(start + len(known), stop)], dtype=self.dtype)
        else:
            block = self._read(start, stop)
        self._latest = start, block
        return block

    def _read(self, start: int, stop: int) -> Array:
        position = self._origin + start * self._width
        if position < self._file.tell():
            self._file.seek(0)
        while position > self._file.tell():  # Seeking forwards would switch the checksum off.
            if not self._file.read(min(position - self._file.tell(), CHUNK_BYTES)):
                raise EOFError(f"{self._file.name} ends early")
        data = self._file.read((stop - start) * self._width)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    def _transposed(self, start: int, stop: int) -> Array:
        """In Fortran order a row is spread over the whole member, which therefore goes to a file that can be mapped."""
        if self._spilled is None:
            self._spilled = self._stack.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
            shutil.copyfileobj(self._file, self._spilled, CHUNK_BYTES)
            self._spilled.flush()
        return np.array(np.memmap(self._spilled, self.dtype, "r", shape=self.shape, order="F")[start:stop], order="C")

    def verify(self) -> None:
        """Read what is left of a member that was used, since its checksum is compared at its end."""
        while self._latest is not None and self._file.read(CHUNK_BYTES):
            pass


def read(archive: zipfile.ZipFile, scratch: Path, stack: ExitStack) -> dict[str, Member]:
    """Open an archive's arrays by name, until `stack` closes. Pickled members are listed and cannot be read."""
    entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    if not entries:
        raise FormatError("it is a zip archive without arrays: unpack it, or load a checkpoint with rs.policies.load")
    return {entry.filename[:-4]: Member(archive, entry, scratch, stack) for entry in entries}


def write(path: Path, blocks: Iterable[Mapping[str, Array]], *, compress: bool) -> None:
    """Write blocks of rows. An archive takes one whole member after another, so each first gathers in a file."""
    with ExitStack() as stack:
        spills: dict[str, IO[bytes]] = {}
        rows = 0
        for block in blocks:
            spills = spills or {key: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for key in block}
            for key, array in block.items():
                spills[key].write(np.ascontiguousarray(array).data)
            rows += len(array)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as archive:
            for key, array in block.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member, spills[key] as spill:
                    shape = (rows, *array.shape[1:])
                    npy.write_array_header_1_0(
                        member, {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
                    )
                    spill.seek(0)
                    shutil.copyfileobj(spill, member, CHUNK_BYTES)
