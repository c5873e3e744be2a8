"""The form in which every way of running a policy in envs is measured."""

import operator
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import mujoco
import numpy as np
import torch

from benches.harness import Bench, Measure, expect
from benches.steps import KEYS, Array

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
mujoco.set_mju_user_warning(lambda _: None)  # it warns about its own HalfCheetah model, once for each env


def policy_for(observation_space: Any, action_space: Any) -> Any:
    """The policy of every contender: random if the actions are discrete, or else a 64-64 MLP with fixed weights."""
    if isinstance(action_space, gym.spaces.Discrete):
        integers = np.random.default_rng(0).integers
        return lambda obs: integers(action_space.n, size=len(obs))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.Sequential(
            torch.nn.Linear(observation_space.shape[0], 64),
            torch.nn.Tanh(),
            torch.nn.Linear(64, 64),
            torch.nn.Tanh(),
            torch.nn.Linear(64, action_space.shape[0]),
            torch.nn.Tanh(),
        )


class OwnModule(torch.nn.Module):
    """The same MLP as most people write it: a class of their own, with its own `forward`."""

    def __init__(self, network: torch.nn.Sequential) -> None:
        super().__init__()
        self.first, self.second, self.last = network[::2]

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        hidden = torch.tanh(self.first(obs))
        hidden = torch.tanh(self.second(hidden))
        return torch.tanh(self.last(hidden))


def act(policy: Any, obs: Array) -> Array:
    """A policy's actions, the way a hand-written loop gets them."""
    if not isinstance(policy, torch.nn.Module):
        return np.asarray(policy(obs))
    with torch.inference_mode():
        return np.asarray(policy(torch.as_tensor(obs, dtype=torch.float32)).numpy())


class _WithoutInfos(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, **options: Any) -> Any:
        return self.env.reset(**options)[0], {}

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}


@dataclass(frozen=True)
class Job:
    """Which envs to step, and a folder to store into."""

    env_id: str
    num_envs: int
    folder: Path
    time_limit: int | None = None
    has_own_module: bool = False

    def make_env(self) -> gym.Env[Any, Any]:
        return gym.make(self.env_id, self.time_limit, disable_env_checker=True)

    def make_env_without_infos(self) -> gym.Env[Any, Any]:
        """For the peers that store every info, which is slow and which nobody else is asked to do."""
        return _WithoutInfos(self.make_env())

    @cached_property
    def policy(self) -> Any:
        with self.make_env() as env:
            policy = policy_for(env.observation_space, env.action_space)
        if self.has_own_module:
            return OwnModule(policy)
        return policy

    @property
    def is_random(self) -> bool:
        return not isinstance(self.policy, torch.nn.Module)


class Loop:
    """A library in one configuration, with its envs made and its workers started."""

    config = ""
    is_parallel = False  # whether it steps in more than one process

    def collect(self, steps: int) -> int:
        """Take about that many steps, a multiple of the envs. Return how many were taken."""
        raise NotImplementedError

    def close(self) -> None:
        """End any workers."""


class Collected(Loop):
    """An `rs.Collector`."""

    def __init__(self, collector: Any) -> None:
        self.collector = collector
        self.taken = 0

    def collect(self, steps: int) -> int:
        self.collector.collect(steps=steps)
        self.taken += steps
        return steps

    def close(self) -> None:
        self.collector.close()


def rate(bench: Bench, loop: Loop, num_envs: int, *, length: float) -> Measure:
    """Measure steps a second in rounds of about `length` seconds, once the loop is warm."""
    length = bench.size(length, quick=0.05)

    def run(vector_steps: int) -> tuple[int, float]:
        start = time.perf_counter()
        return loop.collect(vector_steps * num_envs), time.perf_counter() - start

    steps, _ = run(1)
    taken = 0.0
    while taken < length / 4:
        steps, taken = run(2 * steps // num_envs)
    vector_steps = max(1, round(steps / num_envs * length / taken))
    return lambda: float(operator.truediv(*run(vector_steps)))


def check_replay(job: Job, source: Any) -> None:
    """Raise `WrongOutput` unless a fresh env repeats the source's first and last seeded episodes."""
    for position in np.flatnonzero(source.episodes["has_seed"])[[0, -1]]:
        episode = source.episode(position)
        if not job.is_random:
            chosen = act(job.policy, np.array(episode["obs"]))
            expect(np.allclose(episode["action"], chosen, atol=1e-5), "the policy's actions")
        with job.make_env() as env:
            obs, _ = env.reset(seed=episode["seed"])
            for step in zip(*(episode[key] for key in KEYS), strict=True):
                next_obs, *outcome, _ = env.step(step[1])
                replayed: tuple[Any, ...] = obs, step[1], outcome[0], next_obs, *outcome[1:]
                expect(all(map(np.array_equal, step, replayed)), "steps that the env repeats")
                obs = next_obs
