"""Waiting for the locks of a dataset's folder."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from rollstore import _core


def awaited(attempt: Callable[[], _core.FileLock | None]) -> closing[_core.FileLock]:
    """Wait for a lock, in a way that Ctrl-C can end."""
    while True:
        lock = attempt()
        if lock is not None:
            return closing(lock)
        time.sleep(0.001)


def locked(path: Path) -> closing[_core.FileLock]:
    """Those who replace a dataset, or change its description or its annotations, take turns."""
    return awaited(lambda: _core.FileLock.of_folder(path))
