"""TorchRL's buffers and collectors."""

import functools
import logging
import multiprocessing
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import collectors, data, envs

from benches.checks import ALPHA, BETA, SLICE
from benches.rollout import Job, Loop
from benches.steps import KEYS, Step, Steps
from benches.store import Batch, Store, priorities

logging.getLogger("torchrl").setLevel(logging.WARNING)


def _tensors(steps: Steps) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(column) for key, column in steps.columns.items()}


class Ring(Store):
    """The plain `ReplayBuffer` over one flat TensorDict: `TensorDictReplayBuffer` adds work."""

    config = "TensorDict"
    threaded = True

    def __init__(self, steps: Steps, **options: Any) -> None:
        super().__init__(steps)
        self.buffer = data.ReplayBuffer(storage=data.TensorStorage(self.contents()), **options)

    def contents(self) -> Any:
        return TensorDict(_tensors(self.steps), [len(self.steps)])

    def sample(self, size: int) -> Batch:
        batch: Batch = self.buffer.sample(size)
        return batch

    def prepare(self, step: Step) -> Any:
        tensors = {key: torch.as_tensor(value) for key, value in zip(KEYS, step, strict=True)}
        return TensorDict(tensors, tensors["reward"].shape)

    def add(self, prepared: Sequence[Any]) -> None:
        add = self.buffer.add
        for step in prepared:
            add(step)


class Tree(Ring):
    config = "dict of tensors"

    def contents(self) -> Any:
        return _tensors(self.steps)


class Vector(Ring):
    def add(self, prepared: Sequence[Any]) -> None:
        extend = self.buffer.extend
        for step in prepared:
            extend(step)


class Shared(Ring):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps, shared=True)

    def contents(self) -> Any:
        return super().contents().share_memory_()


class Prioritized(Ring):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps, sampler=data.PrioritizedSampler(len(steps), ALPHA, BETA))
        self.buffer.update_priority(torch.arange(len(steps)), torch.ones(len(steps)))
        self.priorities = functools.cache(lambda size: torch.from_numpy(priorities(size)).float())

    def sample(self, size: int) -> Batch:
        batch: Batch
        batch, info = self.buffer.sample(size, return_info=True)
        self.buffer.update_priority(info["index"], self.priorities(size))
        return batch


class Slices(Ring):
    """Keeps the episodes' ends cached, until a write makes it find them again."""

    def __init__(self, steps: Steps) -> None:
        sampler = data.SliceSampler(
            slice_len=SLICE, end_key="done", cache_values=True, truncated_key=None, init_key=None
        )
        super().__init__(steps, sampler=sampler)

    def contents(self) -> Any:
        return self._with_done(super().contents())

    def prepare(self, step: Step) -> Any:
        return self._with_done(super().prepare(step))

    def sample(self, size: int) -> Batch:
        batch: Batch = self.buffer.sample(size * SLICE).view(size, SLICE)
        return batch

    @staticmethod
    def _with_done(steps: Any) -> Any:
        return steps.set("done", (steps["terminated"] | steps["truncated"]).unsqueeze(-1))


class _Float32(torch.nn.Module):
    """Casts inside the policy, which is cheaper than a `DoubleToFloat` transform."""

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return obs.float()


def _vector_env(job: Job, count: int) -> Any:
    """Gymnasium's vector env in one wrapper, which is faster than a `SerialEnv` of wrappers."""
    mode = gym.vector.AutoresetMode.SAME_STEP
    return envs.GymWrapper(gym.vector.SyncVectorEnv([job.make_env_without_infos] * count, autoreset_mode=mode))


class InProcess(Loop):
    config = "Collector"

    def __init__(self, job: Job) -> None:
        network = torch.nn.Sequential(_Float32(), job.policy)
        self.collector = self.make(
            job,
            policy=TensorDictModule(network, ["observation"], ["action"]),
            frames_per_batch=32 * job.num_envs,
            auto_register_policy_transforms=False,
        )
        self.batches = iter(self.collector)
        self.buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(10**6))

    def make(self, job: Job, **options: Any) -> Any:
        env = _vector_env(job, job.num_envs)
        return collectors.Collector(env, return_same_td=True, track_traj_ids=False, **options)

    def collect(self, steps: int) -> int:
        taken = 0
        while taken < steps:
            batch = next(self.batches).reshape(-1)
            self.buffer.extend(batch)
            taken += len(batch)
        return taken

    def close(self) -> None:
        self.collector.shutdown()


class Workers(InProcess):
    config = "2 workers"
    is_parallel = True

    def make(self, job: Job, **options: Any) -> Any:
        multiprocessing.set_start_method("fork", force=True)
        makers = [functools.partial(_vector_env, job, job.num_envs // 2)] * 2
        return collectors.MultiSyncCollector(makers, num_threads=1, **options)
