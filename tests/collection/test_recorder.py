"""rs.Recorder around a single env."""

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from helpers.toy_envs import Count, check_episodes


def play(env, steps, **reset):
    env.reset(**reset)
    for _ in range(steps):
        env.step(np.zeros(1, np.float32))


def test_it_is_a_wrapper_that_returns_the_envs_own_objects(tmp_path):
    inner = gym.make("CartPole-v1")
    env = gym.wrappers.RecordEpisodeStatistics(rs.Recorder(inner, tmp_path / "data"))
    assert env.unwrapped is inner.unwrapped and env.env.spec == inner.spec
    twin, seen = gym.make("CartPole-v1"), []
    assert np.array_equal(env.reset(seed=3)[0], twin.reset(seed=3)[0])
    for _ in range(5):
        seen.append(env.step(1)[0])
        assert np.array_equal(seen[-1], twin.step(1)[0])
    env.close()
    data = rs.Dataset(tmp_path / "data")
    assert np.array_equal(data["next_obs"], seen)
    assert (data.episode(0)["seed"], data.metadata["env"]["id"]) == (3, "CartPole-v1")


def test_a_second_reset_or_close_loses_nothing(tmp_path):
    inner = Count()
    with rs.Recorder(inner, tmp_path / "data") as env:
        for steps in (2, 0, 3, 1):
            play(env, steps)
    env.close()
    data = rs.Dataset(tmp_path / "data")
    assert data.episodes["length"].tolist() == [2, 3, 1]
    assert inner.closed and not env.finished
    check_episodes(data)


def test_into_a_buffer_up_to_a_quota():
    buffer = rs.ReplayBuffer(100, Count.observation_space, Count().action_space)
    env, finished = rs.Recorder(Count(), buffer, episodes=2), []
    for _ in range(3):
        play(env, 3)
        finished.append(env.finished)
    assert finished == [False, True, True] and len(buffer) == 6


def test_a_writer_that_is_closed_first(tmp_path):
    with rs.DatasetWriter(tmp_path / "data", Count.observation_space, Count().action_space, info=["t"]) as writer:
        env = rs.Recorder(Count(), writer)
        play(env, 2)
    env.close()
    assert rs.Dataset(tmp_path / "data")["info"]["t"].tolist() == [1, 2]


def test_the_callers_arrays_may_be_reused(tmp_path):
    action = np.zeros(1, np.float32)
    with rs.Recorder(Count(), tmp_path / "data") as env:
        obs, _ = env.reset()
        for value in (0.25, 0.5, 0.75):
            obs[:], action[:] = -1, value
            obs = env.step(action)[0]
    data = rs.Dataset(tmp_path / "data")
    assert data["action"].ravel().tolist() == [0.25, 0.5, 0.75]
    check_episodes(data)


def test_a_single_env_that_resets_itself(tmp_path):
    with rs.Recorder(gym.wrappers.Autoreset(Count(2)), tmp_path / "data") as env:
        play(env, 8)
    data = rs.Dataset(tmp_path / "data")
    assert data.episodes["length"].tolist() == [2, 2, 2]
    check_episodes(data)


def test_steps_that_cannot_be_recorded_are_not_passed_over_in_silence(tmp_path):
    inner = Count(9)
    with rs.Recorder(inner, tmp_path / "data") as env:
        play(env, 1)
        with pytest.raises(ValueError, match="action: expected shape"):
            env.step(np.zeros(2))
        inner.on_step = lambda env: {"cost": [1.0, 2.0]}
        with pytest.raises(ValueError, match="cost"):
            env.step(np.zeros(1))
        with pytest.raises(RuntimeError, match="no episode is open"):
            env.step(np.zeros(1))
    assert len(rs.Dataset(tmp_path / "data")) == 1
    with pytest.raises(FileExistsError):
        rs.Recorder(inner, tmp_path / "data")
