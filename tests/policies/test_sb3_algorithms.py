"""Every algorithm that Stable-Baselines3 and sb3-contrib export acts as it does there, saved or live."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count

sb3, contrib = need("stable_baselines3"), need("sb3_contrib")

EXPORTED = [getattr(package, name) for package in (sb3, contrib) for name in package.__all__]
ALGORITHMS = [
    kind for kind in EXPORTED if isinstance(kind, type) and issubclass(kind, sb3.common.base_class.BaseAlgorithm)
]


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.arange(3) != int(abs(self.unwrapped.state[0]) * 1e4) % 3


def make_env(kind):
    if kind.__name__ == "MaskablePPO":
        return Masked(gym.make("Acrobot-v1", max_episode_steps=20))
    return gym.make("Acrobot-v1" if "DQN" in kind.__name__ else "Pendulum-v1", max_episode_steps=20)


def make_model(kind, env=None, **options):
    options |= {"buffer_size": 10} if hasattr(kind, "save_replay_buffer") else {}
    model = kind(next(iter(kind.policy_aliases)), env or make_env(kind), seed=0, device="cpu", **options)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def run(path, env, policy, **options):
    return rs.collect(env, policy, path, **{"episodes": 3, "num_envs": 2, "seed": 0, "progress": False, **options})


@pytest.mark.parametrize("how", ["saved", "model", "model.policy"])
@pytest.mark.parametrize("kind", ALGORITHMS, ids=lambda kind: kind.__name__)
def test_deterministic_actions_are_those_of_predict(tmp_path, kind, how):
    model, env = make_model(kind), make_env(kind)
    model.save(tmp_path / "model.zip")
    model.policy.set_training_mode(True)
    policy = {"saved": tmp_path / "model.zip", "model": model, "model.policy": model.policy}[how]
    data = run(tmp_path / "data", lambda: make_env(kind), policy, deterministic=True)
    assert model.policy.training and model.policy.action_space == env.action_space
    for episode in map(data.episode, range(3)):
        state = None
        env.reset(seed=episode["seed"])
        for obs, action in zip(episode["obs"], episode["action"], strict=True):
            masks = {"action_masks": env.action_masks()} if isinstance(env, Masked) else {}
            expected, state = model.predict(obs.copy(), state, deterministic=True, **masks)
            np.testing.assert_allclose(action, expected, atol=1e-4)
            env.step(action)


def test_a_live_model_acts_behind_its_vecnormalize_also_in_a_worker(tmp_path):
    env = sb3.common.vec_env.VecNormalize(sb3.common.env_util.make_vec_env("Pendulum-v1"))
    env.obs_rms.mean += 3
    model = make_model(sb3.PPO, env)
    data = run(tmp_path / "data", "Pendulum-v1", model, deterministic=True, workers=1)
    np.testing.assert_allclose(
        data["action"], model.predict(env.normalize_obs(data["obs"]), deterministic=True)[0], atol=1e-4
    )


class Still(Count):
    observation_space = spaces.Box(-9, 9, (2,), np.float64)

    def step(self, action):
        return np.ones(2), *super().step(action)[1:]

    def reset(self, **options):
        return np.ones(2), super().reset(**options)[1]


@pytest.mark.parametrize("kind", [sb3.PPO, sb3.SAC, contrib.RecurrentPPO, contrib.TQC], ids=lambda kind: kind.__name__)
def test_gsde_noise_has_the_trained_size_and_period_and_follows_the_seed(tmp_path, kind):
    model = make_model(kind, Still(6), use_sde=True, sde_sample_freq=2, policy_kwargs={"log_std_init": -4})
    model.save(tmp_path / "model.zip")
    own, again, other = (
        run(tmp_path / name, lambda: Still(6), tmp_path / "model.zip", episodes=300, num_envs=50, seed=seed)["action"]
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert np.array_equal(own, again) and not np.allclose(own, other)
    own = own.reshape(-1, 6)
    assert not np.allclose(own[:, 1], own[:, 2], atol=1e-3)
    assert kind is contrib.RecurrentPPO or np.allclose(own[:, 0], own[:, 1])
    model.policy.reset_noise(2000)
    assert own[:, 0].std() == pytest.approx(model.predict(np.ones((2000, 2)))[0].std(), rel=0.2)
