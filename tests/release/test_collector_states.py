"""A collector's state from release 907b257 goes on with the steps that followed it there."""

import json
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from helpers.collector_states import collector_of, sb3_env, what_follows
from helpers.optional import need

FOLDER = Path(__file__).parents[1] / "data" / "rollstore" / "release-907b257" / "collectors"


def state_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", ["buffer", "workers", "vector", "recurrent", "own", "mujoco"])
def test_a_state_goes_on_as_it_did(name, trust):
    if name == "mujoco":
        need("mujoco")
    buffer = rs.ReplayBuffer.load(FOLDER / "buffer") if name == "buffer" else None
    with collector_of(name, buffer) as collector:
        collector.load_state_dict(state_of(name), trust=trust)
        found = what_follows(collector)
    with np.load(FOLDER / f"{name}.npz") as expected:
        for key, values in expected.items():
            if name == "workers" and key.startswith("episodes/"):  # `keep_episodes` now keeps the last to end.
                continue
            if values.dtype.kind == "f":  # Other processors round differently.
                np.testing.assert_allclose(found[key], values, rtol=1e-4, atol=1e-5, err_msg=key)
            else:
                np.testing.assert_array_equal(found[key], values, err_msg=key)
    if buffer is not None:
        assert set(buffer.episodes["start"]) == {"reset"} and len(buffer) == 67 + 5 + 2 * 12


@pytest.mark.parametrize("trust", [False, True])
def test_a_state_without_the_envs_behind_vec_normalize_keeps_its_statistics(trust):
    need("stable_baselines3")
    env = sb3_env()
    with rs.Collector(env, None) as collector:
        with pytest.warns(UserWarning, match="the open episodes are cut"):
            collector.load_state_dict(state_of("sb3"), trust=trust)
        assert env.obs_rms.count == pytest.approx(70, abs=0.01)
        assert collector.rollout(3)["is_first"][0].all() and collector.totals.steps == 67 + 6


def test_a_state_of_other_envs_is_refused():
    with collector_of("vector") as collector, pytest.raises(ValueError, match="env: expected the classes"):
        collector.load_state_dict(state_of("sb3"))
