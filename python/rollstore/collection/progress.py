"""One progress bar for all shares of a run."""

from __future__ import annotations

from typing import Literal

from tqdm import tqdm

from rollstore.collection.share import Progress


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread never ends, and a process with threads cannot fork its workers.


class ProgressBar:
    """Adds up the shares' latest reports."""

    def __init__(self, total: int | None, unit: Literal["steps", "episodes"], *, show: bool) -> None:
        self._unit = unit
        self._latest: dict[int, int] = {}
        self._bar = _Bar(total=total, unit=f" {unit}", unit_scale=unit == "steps", smoothing=0.1) if show else None

    def report(self, share: int, progress: Progress) -> None:
        """Take a share's report in place of its last."""
        if self._bar is not None:
            count = getattr(progress, self._unit)
            self._bar.update(count - self._latest.get(share, 0))
            self._latest[share] = count

    def close(self) -> None:
        """Leave the bar as it stands."""
        if self._bar is not None:
            self._bar.close()
