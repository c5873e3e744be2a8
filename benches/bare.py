"""The limits of collecting: envs that are only stepped, and envs that are stepped by their policy."""

import itertools
import multiprocessing
import signal
import sys
from typing import Any

import numpy as np
import torch

import rollstore as rs
from benches.rollout import Job, Loop, act

_RECORDED = 4
_SIGINT, _set_handler = int(signal.SIGINT), sys.modules["_signal"].signal  # Ten times as fast as `signal.signal`.


class Alone(Loop):
    """The policy and the envs, with nothing stored or counted."""

    def __init__(self, job: Job) -> None:
        self.policy = job.policy
        self.envs = [job.make_env() for _ in range(job.num_envs)]
        self.obs = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(self.envs)])

    def collect(self, steps: int) -> int:
        for _ in range(steps // len(self.envs)):
            observed = []
            for env, action in zip(self.envs, act(self.policy, self.obs), strict=True):
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    obs, _ = env.reset()
                observed.append(obs)
            self.obs = np.array(observed)
        return steps


class Guarded(Loop):
    """The least that a call with a collector's guarantees does, in one flat loop, and with no statistics.

    It holds Ctrl-C back, lends torch a seeded generator, clips the actions, seeds each episode, and stores the steps.
    """

    def __init__(self, job: Job) -> None:
        self.policy = job.policy
        self.envs = [job.make_env() for _ in range(job.num_envs)]
        self.space: Any = self.envs[0].action_space
        self.buffer = rs.ReplayBuffer(10**6, self.envs[0].observation_space, self.space, num_envs=job.num_envs)
        self.seeds, self.stream = itertools.count(), torch.Generator().get_state()
        self.obs = np.array([env.reset(seed=next(self.seeds))[0] for env in self.envs])

    def collect(self, steps: int) -> int:
        handler, users = _set_handler(_SIGINT, print), torch.default_generator.get_state()
        torch.default_generator.set_state(self.stream)
        for _ in range(steps // len(self.envs)):
            actions = np.minimum(np.maximum(act(self.policy, self.obs), self.space.low), self.space.high)
            stepped = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
            observed, rewards, terminated, truncated, _ = zip(*stepped, strict=True)
            next_obs = np.array(observed)
            self.buffer.add(self.obs, actions, rewards, next_obs, terminated, truncated)
            if any(terminated) or any(truncated):
                for lane in np.flatnonzero(np.logical_or(terminated, truncated)):
                    next_obs[lane] = self.envs[lane].reset(seed=next(self.seeds))[0]
            self.obs = next_obs
        self.stream = torch.default_generator.get_state()
        torch.default_generator.set_state(users)
        _set_handler(_SIGINT, handler)
        return steps


class Bare(Loop):
    """Replays episodes recorded from the policy: what a MuJoCo step costs depends on the actions."""

    def __init__(self, job: Job, processes: int) -> None:
        context = multiprocessing.get_context("fork")
        self.job = job
        self.pipes, self.processes = [], []
        episodes = [_record(job, seed) for seed in range(_RECORDED)]
        for _ in range(processes):
            near, far = context.Pipe()
            process = context.Process(target=_replay, args=(job, job.num_envs // processes, episodes, far), daemon=True)
            process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)

    def collect(self, steps: int) -> int:
        for pipe in self.pipes:
            pipe.send(steps // self.job.num_envs)
        for pipe in self.pipes:
            pipe.recv()
        return steps

    def close(self) -> None:
        for process in self.processes:
            process.terminate()
            process.join()


def _record(job: Job, seed: int) -> list[Any]:
    actions = []
    with job.make_env() as env:
        obs, _ = env.reset(seed=seed)
        ended = False
        while not ended:
            actions.append(act(job.policy, obs))
            obs, _, terminated, truncated, _ = env.step(actions[-1])
            ended = terminated or truncated
    return actions


def _replay(job: Job, count: int, episodes: list[list[Any]], pipe: Any) -> None:
    """Step the envs in lockstep. Their episodes all last until the time limit."""
    envs = [job.make_env() for _ in range(count)]
    rounds = [
        [(env.step, actions[index % _RECORDED]) for index, env in enumerate(envs)]
        for actions in zip(*episodes, strict=True)
    ]
    clock = itertools.cycle(enumerate(rounds))
    while True:
        for timestep, calls in itertools.islice(clock, pipe.recv()):
            if timestep == 0:
                for index, env in enumerate(envs):
                    env.reset(seed=index % _RECORDED)
            for step, action in calls:
                step(action)
        pipe.send(None)
