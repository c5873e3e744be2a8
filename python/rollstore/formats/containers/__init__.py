"""Opening a source by its first bytes, whatever it is called."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.formats.containers import npz, unpickle
from rollstore.formats.steps.recording import Container
from rollstore.storage.folder import is_dataset

_HDF5 = b"\x89HDF\r\n\x1a\n"
_MISTAKES = {
    b"version https://git-lfs": "a Git LFS pointer: `git lfs pull` fetches the data",
    b"\x1f\x8b": "gzipped: unpack it first",
    b"\x93NUMPY": "a single array: pass a dict of arrays",
    b"<": "a web page, as a failed download leaves",
}


@contextmanager
def opened(source: Path | Mapping[str, Any], scratch: Path) -> Iterator[tuple[Container, Any]]:
    """Give the kind of container and its content: a mapping of columns, an unpickled object, or a folder's path."""
    if isinstance(source, Mapping):
        yield "dict", source
        return
    if source.is_dir():
        if is_dataset(source):
            raise FormatError(f"{source} is a rollstore dataset already: open it with Dataset, or copy it with save")
        yield "folder", source
        return
    with source.open("rb") as file:
        head = file.read(520)
    if head.startswith(b"PK"):
        with ExitStack() as stack:
            with blaming(source):
                members = npz.read(source, scratch, stack)
            yield "npz", members
            with blaming(source):
                for member in members.values():
                    member.verify()
    elif head.startswith(_HDF5) or head[512:] == _HDF5:
        h5py = require("h5py", "formats")
        with blaming(source):
            hdf5 = h5py.File(source, "r")
        with hdf5:
            yield "hdf5", hdf5
    elif head.startswith((b"\x80", b"(")):
        yield "pickle", unpickle.load(source)
    else:
        cause = next((what for start, what in _MISTAKES.items() if head.startswith(start)), None)
        raise FormatError(f"{source} is {cause or ('not an npz, HDF5 or pickle file' if head else 'empty')}")


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Report whatever goes wrong in reading as a FormatError that names the source."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{source}: {error}") from None
    except (ImportError, MemoryError, PermissionError, Warning):
        raise
    except Exception as error:  # zipfile, zlib, NumPy, h5py, Arrow and Pillow each have their own ways to fail.
        raise FormatError(f"{source} is damaged or malformed ({type(error).__name__}: {error})") from error
