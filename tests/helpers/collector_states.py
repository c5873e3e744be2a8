"""Collectors in mid-episode. Run with a release, this writes their states and what must follow each into a folder."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import rollstore as rs
from rollstore.nested import leaves


class Recurrent(rs.Policy):
    def initial_state(self, n):
        return torch.zeros(n, 1)

    def act(self, obs, state, context):
        state = 0.5 * state + 0.1 * torch.randn(state.shape) + float(context.rng.random())
        return state + torch.from_numpy(obs[:, 0, :1]), state, {}


class Walk(gym.Env):
    """A script's own env, which a release's state holds with its code."""

    observation_space = gym.spaces.Box(-99, 99, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.path = [self.np_random.random()]
        return np.array(self.path), {}

    def step(self, action):
        self.path.append(self.path[-1] + self.np_random.random() - action)
        return np.array(self.path[-1:]), 1.0, len(self.path) > 6, False, {"cost": 0.5, "far": self.path[-1]}


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


def wrapped_pendulum():
    env = gym.wrappers.RescaleAction(pendulum(), np.float32(-1), np.float32(1))
    return gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(env))


def vector_env():
    return gym.wrappers.vector.NormalizeReward(gym.vector.SyncVectorEnv([pendulum] * 3))


def sb3_env():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([pendulum] * 2))


def collector_of(name, into=None, seed=None):
    noise = rs.policies.OrnsteinUhlenbeckNoise(0.3 if seed else 0.9)
    env, policy, options = {
        "buffer": ("CartPole-v1", None, {"num_envs": 2}),
        "workers": (wrapped_pendulum, None, {"num_envs": 3, "workers": 2, "keep_episodes": 2}),
        "vector": (vector_env, None, {}),
        "recurrent": (pendulum, Recurrent(), {"num_envs": 2, "frame_stack": 3, "noise": noise, "seed_episodes": False}),
        "own": (Walk, None, {"num_envs": 2, "info": ["far"]}),
        "mujoco": ("InvertedPendulum-v5", None, {}),
        "sb3": (sb3_env, None, {}),
    }[name]
    return rs.Collector(env, policy, into, seed=seed, **options)


def what_follows(collector):
    collector.collect(steps=5)
    found = {"rollout": collector.rollout(12), "episodes": collector.totals.episodes}
    found["totals"] = np.array([collector.totals.steps, *collector.totals.summary()])
    return {name: np.asarray(values) for name, values in leaves(found).items()}


def record(folder):
    for name in ("buffer", "workers", "vector", "recurrent", "own", "mujoco", "sb3"):
        env, buffer = gym.make("CartPole-v1"), None
        if name == "buffer":
            buffer = rs.ReplayBuffer(200, env.observation_space, env.action_space, num_envs=2)
        with collector_of(name, buffer, seed=7) as collector:
            collector.collect(steps=67)
            (folder / f"{name}.json").write_text(json.dumps(collector.state_dict()))
            if buffer is not None:
                buffer.save(folder / "buffer")
            np.savez_compressed(folder / f"{name}.npz", **what_follows(collector))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
