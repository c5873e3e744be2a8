"""Safety-Gymnasium, with the old Gymnasium and NumPy that it pins. Run by `make test-safety`."""

import gymnasium as gym
import numpy as np
import pytest
import safety_gymnasium
import torch

import rollstore as rs

NAME = "SafetyPointCircle1-v0"


def forward(obs):
    """Drives straight out of the safe area, so that there are costs."""
    return np.tile([1.0, 0.0], (len(obs), 1))


def check_replay(episode, name=NAME):
    env = safety_gymnasium.make(name)
    assert np.array_equal(env.reset(seed=episode["seed"])[0], episode["obs"][0])
    for t, action in enumerate(episode["action"]):
        obs, *rest, _ = env.step(action)
        assert np.array_equal(obs, episode["next_obs"][t])
        assert rest == [episode[key][t] for key in ("reward", "cost", "terminated", "truncated")]


@pytest.mark.parametrize("workers", [0, 2])
def test_costs_and_final_observations(tmp_path, workers):
    data = rs.collect(NAME, forward, tmp_path / "data", episodes=2, num_envs=2, workers=workers, seed=0)
    assert len(data) == 1000 and data["cost"].sum() > 0
    assert data.metadata["env"]["id"] == NAME
    check_replay(data.episode(1))
    batch = rs.Sampler(data, 32, n_step=3, gamma=0.99).sample()
    assert batch["cost"].shape == (32,) and batch["obs"].dtype == torch.float32


def test_evaluating_a_torch_policy():
    stats = rs.evaluate(NAME, torch.nn.Linear(28, 2), episodes=2, workers=2, seed=0)
    assert stats.steps == 1000 and stats.summary("cost").count == 2


def test_the_variant_with_the_cost_in_its_info(tmp_path):
    data = rs.collect("SafetyPointCircle1Gymnasium-v0", forward, tmp_path / "data", episodes=1, seed=0)
    assert data["cost"].sum() > 0
    check_replay(data.episode(0))


def test_an_env_that_resets_itself(tmp_path):
    data = rs.collect(safety_gymnasium.make(NAME, autoreset=True), forward, tmp_path / "data", episodes=1, seed=0)
    check_replay(data.episode(0))


@pytest.mark.parametrize("autoreset", [False, True])
def test_recording(tmp_path, autoreset):
    with rs.Recorder(safety_gymnasium.make(NAME, autoreset=autoreset), tmp_path / "data", info=True) as env:
        env.reset(seed=1)
        costs = [env.step(np.array([1.0, 0.0]))[2] for _ in range(500 + 3 * autoreset)]
    data = rs.Dataset(tmp_path / "data")
    assert data["cost"].tolist() == costs
    check_replay(data.episode(0))


def test_its_vector_env(tmp_path):
    envs = safety_gymnasium.vector.make(NAME, num_envs=2)
    with rs.Recorder(envs, tmp_path / "recorded") as recorder:
        obs, _ = recorder.reset(seed=4)
        for _ in range(502):
            recorder.step(forward(obs))
        collected = rs.collect(envs, forward, tmp_path / "collected", episodes=3)
    recorded = rs.Dataset(tmp_path / "recorded")
    assert recorded.episodes["length"].tolist() == [500, 500, 2, 2]
    check_replay(recorded.episode(1))
    assert collected.episodes["length"].tolist() == [500] * 3 and collected.episodes["cost"].all()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_this_gymnasiums_vector_envs(tmp_path, asynchronous):
    envs = gym.vector.make("CartPole-v1", 3, asynchronous=asynchronous)
    data = rs.collect(envs, None, tmp_path / "data", steps=500, seed=0)
    envs.close()
    assert len(data) == 500
    assert np.array_equal(data["terminated"], np.abs(data["next_obs"][:, 2]) > np.radians(12))


def test_background_actors():
    env = safety_gymnasium.make(NAME)
    buffer = rs.ReplayBuffer(10_000, env.observation_space, env.action_space, num_envs=2, extras={"cost": ((), "f8")})
    with rs.Collector(NAME, None, buffer, workers=2) as collector:
        collector.start(warmup=100)
        assert rs.Sampler(buffer, 8).sample()["cost"].shape == (8,)
