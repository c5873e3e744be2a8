"""The progress bar of all long work."""

import sys
from typing import Any

from tqdm import tqdm

ALWAYS: Any = "always"  # What `--progress` passes as `shown`: the user has asked for a bar wherever stderr goes.


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread never ends, and a process with threads cannot fork its workers.


def progress_bar(name: str, total: int | None, shown: bool, unit: str = "step") -> "tqdm[Any]":
    """With `shown`, it is drawn on a terminal or in a notebook, and never into a file or a pipe."""
    if sys.stderr is None or not (shown == ALWAYS or sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__):
        shown = False
    return _Bar(desc=name, total=total, unit=unit, unit_scale=unit != "episode", disable=not shown, dynamic_ncols=True)
