"""Writing HDF5 files."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollstore.extras import require
from rollstore.formats.steps.columns import Array
from rollstore.interrupts import deferred

_CHUNK_BYTES = 64 << 10


class _File(io.FileIO):
    """Holds its first error back, since HDF5 crashes on closing a file after a write has failed."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        rest = whole = memoryview(data).cast("B")
        with self._holding():
            while len(rest) and self.error is None:
                rest = rest[super().write(rest) :]
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        with self._holding():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _holding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def created(path: Path, **options: Any) -> Iterator[tuple[Any, Callable[[], None]]]:
    """A new `h5py.File`, and a function to call between writes, which raises a disk's error or Ctrl-C.

    Ctrl-C has to wait too: it would be swallowed by h5py's finalizers, or fail a write.
    """
    h5py = require("h5py", "formats")
    with deferred() as interrupt, _File(path, "w+") as raw:

        def check() -> None:
            interrupt()
            if raw.error is not None:
                raise OSError(raw.error.errno, raw.error.strerror, str(path)) from None

        try:
            with h5py.File(raw, "w", **options) as file:
                yield file, check
        finally:  # Whatever else went wrong after a lost write follows from it.
            check()


def write(
    path: Path, blocks: Iterable[Mapping[str, Array]], *, compress: bool, constants: Mapping[str, Any] | None = None
) -> None:
    """Append blocks of rows to one dataset for each key, and write `constants` once."""
    with created(path) as (file, check):
        for key, value in (constants or {}).items():
            file[key] = value
        for block in blocks:
            for key, array in block.items():
                if key not in file:
                    row = array.shape[1:]
                    file.create_dataset(
                        key,
                        (0, *row),
                        array.dtype,
                        maxshape=(None, *row),
                        chunks=(max(1, _CHUNK_BYTES // (array.itemsize * math.prod(row))), *row),
                        compression="gzip" if compress else None,
                    )
                dataset = file[key]
                start = len(dataset)
                dataset.resize(start + len(array), axis=0)
                dataset[start:] = array
                check()
