"""One progress bar for all shares of a run."""

from __future__ import annotations

from typing import Literal

from rollstore.collection.share import Progress
from rollstore.progress import progress_bar


class ProgressBar:
    """Adds up the shares' latest reports."""

    def __init__(self, name: str, total: int | None, unit: Literal["steps", "episodes"], *, show: bool) -> None:
        self._unit = unit
        self._latest: dict[int, int] = {}
        self._bar = progress_bar(name, total, True, unit.removesuffix("s")) if show else None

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
