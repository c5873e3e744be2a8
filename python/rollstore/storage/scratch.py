"""Temporary files and folders, and removing files that may still be mapped."""

import atexit
import gc
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Folders that could not be removed yet, each with the process that is to try again.
_LEFT: dict[Path, int] = {}


@contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = ".tmp-rollstore-") -> Iterator[Path]:
    """A new folder that is removed afterwards, also if a `Dataset` in it is still open."""
    path, owner = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)), os.getpid()
    try:
        yield path
    finally:
        if os.getpid() == owner:
            remove_folder(path)


def remove_folder(path: Path) -> None:
    """Remove a folder of rollstore's own, now or as soon as it can be. Never raises.

    Windows does not delete a file while it is mapped, and NFS keeps it under another name.
    """
    _LEFT[path] = os.getpid()
    _remove_what_is_left()
    if path in _LEFT:
        gc.collect()
        _remove_what_is_left()


@atexit.register
def _remove_what_is_left() -> None:
    for path, owner in list(_LEFT.items()):
        if owner == os.getpid():
            shutil.rmtree(path, ignore_errors=True)
            if not path.exists():
                _LEFT.pop(path, None)
