"""What the simulators in torch have in common: they reset the envs whose numbers they get as a tensor."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy, upload
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.storage.block import Columns, Indices


class SimulatorEnvs(VectorEnvs):
    @property
    def simulator(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def on_its_device(self, lanes: Indices) -> Any:
        return upload(lanes, sys.modules["torch"].device(self.simulator.device))

    def lanes_of(self, chosen: Any) -> Indices:
        """Return the lanes that numbers, flags or a slice select. None selects all."""
        if chosen is None:
            return self.all_lanes
        if not isinstance(chosen, slice):
            chosen = to_numpy(list(chosen) if isinstance(chosen, tuple) else chosen)
            if not chosen.size:
                return self.all_lanes[:0]
        return np.unique(self.all_lanes[chosen])

    def _has_reset_others(self, lanes: Indices, before: Columns) -> bool:
        return False  # Their observations may change all the same, since a reset draws new noise for all.
