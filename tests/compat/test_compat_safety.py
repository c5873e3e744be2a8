"""Needs Safety-Gymnasium, whose pins give it an environment of its own."""

from pathlib import Path

import numpy as np
import pytest

from rollstore.compat.omnisafe import OfflineDataCollector, OfflineDatasetWithInit

Builder = pytest.importorskip("safety_gymnasium.builder").Builder
RUNS = Path(__file__).parent.parent / "data/omnisafe"


def test_a_done_row_has_the_true_last_observation(tmp_path, monkeypatch):
    seen = []

    def watched(self, action, step=Builder.step):
        seen.append(step(self, action))
        return seen[-1]

    monkeypatch.setattr(Builder, "step", watched)
    collector = OfflineDataCollector(520, "SafetyPointCircle1-v0", seed=0)
    collector.register_agent(RUNS / "ppolag_pointcircle", "epoch-3.pt", 510)
    collector.register_agent(RUNS / "saclag_pointcircle", "epoch-2.pt", 10)
    collector.collect(tmp_path)

    data = OfflineDatasetWithInit(tmp_path / "SafetyPointCircle1-v0_data.npz")
    assert data.done.nonzero()[:, 0].tolist() == [499]
    np.testing.assert_array_equal(data.next_obs, np.float32([result[0] for result in seen]))
    np.testing.assert_array_equal(data.cost[:, 0], np.float32([result[2] for result in seen]))
    np.testing.assert_array_equal(data.init_obs, data.obs[np.repeat([0, 500, 510], [500, 10, 10])])
