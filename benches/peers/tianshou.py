"""Tianshou's buffers and its collector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tianshou import data, env
from tianshou.algorithm.algorithm_base import Policy
from torch import from_numpy

from benches.checks import ALPHA, BETA, STACK
from benches.rollout import Job, Loop, act
from benches.steps import KEYS, Step, Steps
from benches.store import NUM_ENVS, Batch, Store, priorities

_THEIRS = ("obs", "act", "rew", "obs_next", "terminated", "truncated")


def _tensors(drawn: Any) -> dict[str, Any]:
    def wrap(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return from_numpy(value)
        return {leaf: from_numpy(part) for leaf, part in value.items()}

    return {ours: wrap(drawn[theirs]) for ours, theirs in zip(KEYS, _THEIRS, strict=True)}


class Ring(Store):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.buffer = self.make(len(steps))
        columns = dict(zip(_THEIRS, (steps[key] for key in KEYS), strict=True))
        # As its `from_data` does, which takes no options.
        self.buffer.set_batch(data.Batch(columns | {"done": steps["terminated"] | steps["truncated"]}))
        self.buffer._size = len(steps)

    def make(self, capacity: int) -> Any:
        return data.ReplayBuffer(capacity)

    def sample(self, size: int) -> Batch:
        return _tensors(self.buffer.sample(size)[0])

    def prepare(self, step: Step) -> Any:
        return data.Batch(dict(zip(_THEIRS, step, strict=True)))

    def add(self, prepared: Sequence[Any]) -> None:
        add = self.buffer.add
        for step in prepared:
            add(step)


class Vector(Ring):
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.buffer = data.VectorReplayBuffer(len(steps), NUM_ENVS)


class Prioritized(Ring):
    def make(self, capacity: int) -> Any:
        buffer = data.PrioritizedReplayBuffer(capacity, ALPHA, BETA)
        buffer.init_weight(np.arange(capacity))
        return buffer

    def sample(self, size: int) -> Batch:
        drawn, at = self.buffer.sample(size)
        self.buffer.update_weight(at, priorities(size))
        return _tensors(drawn) | {"weight": from_numpy(drawn.weight)}


class Stacks(Ring):
    def make(self, capacity: int) -> Any:
        return data.ReplayBuffer(capacity, stack_num=STACK, ignore_obs_next=True)


class _Network(Policy):  # type: ignore[misc]
    def __init__(self, network: Any, action_space: Any) -> None:
        super().__init__(action_space, action_bound_method=None)
        self.network = network

    def forward(self, batch: Any, state: Any = None) -> Any:
        return data.Batch(act=act(self.network, batch.obs))


class InProcess(Loop):
    config = "DummyVectorEnv"

    def __init__(self, job: Job) -> None:
        self.envs = self.make([job.make_env_without_infos] * job.num_envs)
        self.collector = data.Collector(
            _Network(job.policy, self.envs.action_space[0]),
            self.envs,
            data.VectorReplayBuffer(10**6, job.num_envs),
            raise_on_nan_in_buffer=False,
        )
        self.collector.reset()

    def make(self, makers: list[Any]) -> Any:
        return env.DummyVectorEnv(makers)

    def collect(self, steps: int) -> int:
        return int(self.collector.collect(n_step=steps).n_collected_steps)

    def close(self) -> None:
        self.envs.close()


class Subprocesses(InProcess):
    config = "SubprocVectorEnv"
    is_parallel = True

    def make(self, makers: list[Any]) -> Any:
        return env.SubprocVectorEnv(makers, context="fork")
