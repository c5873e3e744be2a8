"""The progress bar of all long work."""

from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread never ends, and a process with threads cannot fork its workers.


def progress_bar(name: str, total: int | None, shown: bool, unit: str = "step") -> "tqdm[Any]":
    return _Bar(desc=name, total=total, unit=unit, unit_scale=unit != "episode", disable=not shown, dynamic_ncols=True)
