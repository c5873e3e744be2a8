"""Observation statistics, frozen as they were saved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Normalizer:
    """Standardises and clips observations. Calling it changes nothing."""

    mean: NDArray[Any]
    std: NDArray[Any]
    clip: NDArray[Any] | float

    def __call__(self, obs: NDArray[Any]) -> NDArray[np.float32]:
        """Normalise a batch."""
        clipped = np.clip((obs - self.mean) / self.std, -self.clip, self.clip)
        return np.asarray(clipped, dtype=np.float32)
