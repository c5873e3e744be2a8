"""Stable-Baselines3's buffers, and its vector envs in a loop without the algorithms' overhead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common import buffers, vec_env

from benches.checks import GAMMA, N_STEP
from benches.rollout import Job, Loop, act
from benches.steps import Array, Step, Steps
from benches.store import NUM_ENVS, Batch, Store


class Ring(Store):
    num_envs = 1
    threaded = True

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.buffer = buffer = self.make(len(steps), steps.space("obs"), steps.space("action"))

        def by_env(value: Any) -> Any:
            if isinstance(value, dict):
                return {leaf: by_env(column) for leaf, column in value.items()}
            shape = buffer.buffer_size, self.num_envs, *value.shape[1:]
            return value[: shape[0] * shape[1]].reshape(shape)

        # It has no bulk call, so its arrays are put in place.
        buffer.observations = by_env(steps["obs"])
        buffer.next_observations = by_env(steps["next_obs"])
        buffer.actions = by_env(steps["action"])
        buffer.rewards = by_env(steps["reward"])
        buffer.dones[:] = by_env(steps["terminated"] | steps["truncated"])
        buffer.timeouts[:] = by_env(steps["truncated"])
        buffer.full = True

    def make(self, *arguments: Any) -> Any:
        nested = isinstance(self.steps["obs"], dict)
        kind = buffers.DictReplayBuffer if nested else buffers.ReplayBuffer
        return kind(*arguments, device="cpu", n_envs=self.num_envs)  # type: ignore[misc]

    def sample(self, size: int) -> Batch:
        drawn = self.buffer.sample(size)
        return {
            "obs": drawn.observations,
            "action": drawn.actions,
            "reward": drawn.rewards,
            "next_obs": drawn.next_observations,
            "terminated": drawn.dones,
        }

    def prepare(self, step: Step) -> Step:
        obs, action, reward, next_obs, terminated, truncated = step
        infos = [{"TimeLimit.truncated": flag} for flag in np.atleast_1d(truncated).tolist()]
        return obs, next_obs, action, reward, terminated | truncated, infos

    def add(self, prepared: Sequence[Step]) -> None:
        add = self.buffer.add
        for step in prepared:
            add(*step)


class Vector(Ring):
    num_envs = NUM_ENVS


class NStep(Ring):
    def make(self, *arguments: Any) -> Any:
        return buffers.NStepReplayBuffer(*arguments, device="cpu", n_steps=N_STEP, gamma=GAMMA)


class InProcess(Loop):
    config = "DummyVecEnv"

    def __init__(self, job: Job) -> None:
        self.policy = job.policy
        self.envs = envs = self.make([job.make_env] * job.num_envs)
        self.buffer = buffers.ReplayBuffer(10**6, envs.observation_space, envs.action_space, "cpu", job.num_envs)
        envs.seed(0)
        self.obs: Array = envs.reset()

    def make(self, makers: list[Any]) -> Any:
        return vec_env.DummyVecEnv(makers)

    def collect(self, steps: int) -> int:
        for _ in range(steps // self.envs.num_envs):
            action = act(self.policy, self.obs)
            obs, reward, done, infos = self.envs.step(action)
            next_obs = obs
            if done.any():
                next_obs = obs.copy()
                for env in np.flatnonzero(done):
                    next_obs[env] = infos[env]["terminal_observation"]
            self.buffer.add(self.obs, next_obs, action, reward, done, infos)
            self.obs = obs
        return steps

    def close(self) -> None:
        self.envs.close()


class Subprocesses(InProcess):
    config = "SubprocVecEnv"
    is_parallel = True

    def make(self, makers: list[Any]) -> Any:
        return vec_env.SubprocVecEnv(makers, start_method="fork")


class HandWritten(Loop):
    """Steps plain envs, which is faster than any vector env, and adds to its buffer."""

    config = "hand-written loop"

    def __init__(self, job: Job) -> None:
        self.policy = job.policy
        self.envs = [job.make_env() for _ in range(job.num_envs)]
        spaces = self.envs[0].observation_space, self.envs[0].action_space
        self.buffer = buffers.ReplayBuffer(10**6, *spaces, "cpu", job.num_envs)
        self.obs = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(self.envs)])

    def collect(self, steps: int) -> int:
        for _ in range(steps // len(self.envs)):
            self.obs = step_by_hand(self.envs, self.obs, act(self.policy, self.obs), self.buffer)
        return steps


def step_by_hand(envs: Sequence[Any], obs: Array, actions: Array, buffer: Any) -> Array:
    """Step each env, add to the buffer, and return the observations to act on."""
    stepped = [env.step(action) for env, action in zip(envs, actions, strict=True)]
    observed, rewards, terminated, truncated, infos = zip(*stepped, strict=True)
    next_obs = following = np.array(observed)
    done = np.logical_or(terminated, truncated)
    if any(terminated) or any(truncated):
        following = next_obs.copy()
        for env in np.flatnonzero(done):
            infos[env]["TimeLimit.truncated"] = not terminated[env]
            following[env] = envs[env].reset()[0]
    buffer.add(obs, next_obs, actions, rewards, done, infos)
    return following
