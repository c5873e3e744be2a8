"""Temporary folders that show whether their process lives, and removing files that may still be mapped."""

import atexit
import errno
import gc
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from rollstore import _core

_SCRATCH = ".tmp-rollstore-"
_LOCK = "lock"
# On a file system that answers so, no folder can be shown to be abandoned, so none needs a lock.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
# Folders that could not be removed yet, each with the process that is to try again.
_LEFT: dict[Path, int] = {}


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder that is removed afterwards, also if a `Dataset` in it is still open.

    If this process is killed, the next scratch folder that is made in `parent` removes it.
    """
    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned_scratch(parent)
    owner = os.getpid()
    folder, lock = claim_folder(parent, _SCRATCH)
    try:
        files = folder / "files"
        files.mkdir(mode=0o700)
        yield files
    finally:
        lock.close()
        if os.getpid() == owner:
            remove_folder(folder)


def remove_abandoned_scratch(parent: Path) -> None:
    remove_abandoned(parent, _SCRATCH, lambda folder: None)


def claim_folder(parent: Path, prefix: str) -> tuple[Path, ExitStack]:
    """Make a folder that `remove_abandoned` leaves alone until the lock is closed, or this process dies.

    The lock is on a file, because NFS shows the lock of a folder to no other machine.
    """
    while True:
        folder = parent / f"{prefix}{secrets.token_hex(8)}"
        folder.mkdir()
        held = ExitStack()
        # Until it is locked, another process may take the folder for an abandoned one.
        try:
            lock = _core.FileLock.of_file(folder / _LOCK, shared=False)
        except FileNotFoundError:
            continue
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                remove_folder(folder)
                raise
            return folder, held
        if lock is not None and (folder / _LOCK).exists():
            held.callback(lock.close)
            return folder, held


def remove_abandoned(parent: Path, prefix: str, settle: Callable[[Path], None]) -> None:
    """Call `settle` on each claimed folder whose process is gone, and then remove the folder.

    One that cannot be locked or settled stays, and fails no call: it may be another user's.
    """
    try:
        names = os.listdir(parent)
    except OSError:
        return
    pattern = re.compile(re.escape(prefix) + "[0-9a-f]{16}")
    for name in filter(pattern.fullmatch, names):
        folder = parent / name
        if folder.is_symlink():
            continue
        with suppress(OSError):
            lock = _core.FileLock.of_file(folder / _LOCK, shared=False)
            if lock is None:
                continue
            with closing(lock):
                settle(folder)
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # NFS keeps the lock's file, and so the folder, until the lock is closed.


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
