"""The real `gym` package with its four-value step, which needs this environment's NumPy 1."""

import numpy as np
import pytest

import rollstore as rs
from helpers.optional import need

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def make():
    return need("gym").make("CartPole-v1", max_episode_steps=15)


def test_time_limits_are_told_from_terminations(tmp_path):
    data, env = rs.collect(make(), None, tmp_path / "data", episodes=30, num_envs=4, workers=2, seed=0), make()
    assert set(data.episodes["end"]) == {"terminated", "truncated"}
    assert np.array_equal(data["terminated"], np.abs(data["next_obs"][:, 2]) > np.radians(12))
    episode = data.episode(7)
    assert np.array_equal(env.reset(seed=episode["seed"]), episode["obs"][0])
    assert np.array_equal([env.step(action)[0] for action in episode["action"]], episode["next_obs"])


def test_recording_keeps_the_old_return_values(tmp_path):
    with rs.Recorder(make(), tmp_path / "data") as env:
        seen, done = [env.reset(seed=0)], False
        while not done:
            obs, _, done, _ = env.step(len(seen) % 2)
            seen.append(obs)
    episode = rs.Dataset(tmp_path / "data").episode(0)
    assert np.array_equal(episode["obs"], seen[:-1]) and episode["end"] == "truncated"
