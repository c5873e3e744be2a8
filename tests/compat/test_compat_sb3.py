"""`rollstore.compat.sb3.ReplayBuffer` beside Stable-Baselines3's own, and inside its algorithms."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers.optional import need
from rollstore.nested import leaves

sb3 = need("stable_baselines3")
ReplayBuffer = need("rollstore.compat.sb3").ReplayBuffer
vec_env = need("stable_baselines3.common.vec_env")


def as_dict(env):
    return gym.wrappers.TransformObservation(
        env,
        lambda obs: {"x": obs, "up": int(obs[0] > 0)},
        gym.spaces.Dict(x=env.observation_space, up=gym.spaces.Discrete(2)),
    )


def model_of(algorithm, *, nested=False, normalised=False, ours=True, n_steps=1):
    name = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    env = vec_env.DummyVecEnv(
        [lambda: (as_dict if nested else lambda env: env)(gym.make(name, max_episode_steps=12))] * 2
    )
    env = vec_env.VecNormalize(env, clip_reward=0.5, norm_obs_keys=["x"] if nested else None) if normalised else env
    buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": n_steps, "gamma": 0.99}}
    options = {
        "learning_starts": 100,
        "buffer_size": 1000,
        "seed": 0,
        "policy_kwargs": {"net_arch": [8]},
        "batch_size": 16,
    }
    return getattr(sb3, algorithm)(
        "MultiInputPolicy" if nested else "MlpPolicy", env, **options, **(buffer if ours else {"n_steps": n_steps})
    )


def rows(model):
    samples = model.replay_buffer.sample(4000, env=model.get_vec_normalize_env())._asdict()
    if samples["discounts"] is not None:  # After a termination they count for nothing.
        samples["discounts"] = samples["discounts"] * (1 - samples["dones"])
    columns = {name: column for name, column in sorted(leaves(samples).items()) if column is not None}
    table = torch.cat([column.double() for column in columns.values()], dim=1).numpy()
    return {name: (column.shape, column.dtype) for name, column in columns.items()}, np.unique(table, axis=0)


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("nested", "n_steps"), [(False, 1), (True, 1), (False, 3)])
def test_it_gives_the_samples_of_stable_baselines3s_own(algorithm, normalised, nested, n_steps):
    options = {"nested": nested, "normalised": normalised, "n_steps": n_steps}
    (form, ours), (expected, theirs) = (
        rows(model_of(algorithm, ours=own, **options).learn(96)) for own in (True, False)
    )
    assert form == expected and len(theirs) - 2 * (n_steps - 1) <= len(ours) <= len(theirs) == 96
    assert np.abs(ours[:, None] - theirs).max(axis=2).min(axis=1).max() < 1e-4


@pytest.mark.parametrize("algorithm", ["DQN", "SAC", "TD3"])
def test_algorithms_learn_save_and_load_with_it(tmp_path, algorithm):
    first, twin = (model_of(algorithm, nested=True, normalised=True, n_steps=3).learn(160) for _ in range(2))
    assert first._n_updates and all(map(torch.equal, first.policy.parameters(), twin.policy.parameters()))
    first.save(tmp_path / "model"), first.save_replay_buffer(tmp_path / "buffer.pkl")
    second = type(first).load(tmp_path / "model", env=first.env)
    second.load_replay_buffer(tmp_path / "buffer.pkl")
    assert np.array_equal(rows(second)[1], rows(first)[1]) and second.replay_buffer.size() == 80
    assert len(second.learn(40, reset_num_timesteps=False).replay_buffer.buffer) == 200
    second.replay_buffer.reset()
    assert len(second.replay_buffer.buffer) == second.replay_buffer.size() == 0


def test_n_steps_needs_gamma_and_follows_an_assignment():
    both = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    with pytest.raises(ValueError, match=r"gamma: .*replay_buffer_kwargs"):
        ReplayBuffer(9, *both, "cpu", n_steps=2)
    buffer = ReplayBuffer(9, *both, "cpu", n_steps=2, gamma=0.5)
    for time in range(2):
        buffer.add([[time]], [[time + 1]], [1], [4.0], [False], [{}])
    assert buffer.sample(1).rewards.item() == 6
    buffer.gamma = 0.25
    assert buffer.sample(1).rewards.item() == 5
