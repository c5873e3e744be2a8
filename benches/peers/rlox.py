"""rlox's Rust buffers. They hold flat float32 observations only, and return NumPy arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import rlox
from torch import from_numpy

from benches.checks import ALPHA, BETA, SLICE
from benches.steps import KEYS, Array, Step, Steps
from benches.store import Batch, Store, priorities


def _flat(step: Step) -> tuple[Array, ...]:
    """Many steps, in the order and the dtypes that its bulk calls take."""
    obs, action, reward, next_obs, terminated, truncated = step
    flags = terminated.view(np.uint8), truncated.view(np.uint8)
    return obs.ravel(), next_obs.ravel(), action.ravel(), reward, *flags


def _sizes(steps: Steps) -> tuple[int, int, int]:
    return len(steps), steps["obs"].shape[1], steps["action"].shape[1]


def _singly(steps: Steps) -> Any:
    """Every step, for the buffers that have no bulk call."""
    columns = (steps[key].tolist() if steps[key].ndim == 1 else steps[key] for key in KEYS)
    return zip(*columns, strict=True)


def _tensors(drawn: dict[str, Array]) -> dict[str, Any]:
    return {
        "obs": from_numpy(drawn["obs"]),
        "action": from_numpy(drawn["actions"]),
        "reward": from_numpy(drawn["rewards"]),
        "next_obs": from_numpy(drawn["next_obs"]),
        "terminated": from_numpy(drawn["terminated"]),
        "truncated": from_numpy(drawn["truncated"]),
    }


class Ring(Store):
    seeds = itertools.count()

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.buffer = rlox.ReplayBuffer(*_sizes(steps))
        self.buffer.push_batch(*_flat(tuple(steps[key] for key in KEYS)))

    def sample(self, size: int) -> Batch:
        return _tensors(self.buffer.sample(size, next(self.seeds)))

    def add(self, prepared: Sequence[Step]) -> None:
        push = self.buffer.push
        for obs, action, reward, next_obs, terminated, truncated in prepared:
            push(obs, action, reward, terminated, truncated, next_obs)


class Vector(Ring):
    def prepare(self, step: Step) -> Step:
        return _flat(step)

    def add(self, prepared: Sequence[Step]) -> None:
        push = self.buffer.push_batch
        for obs, next_obs, action, reward, terminated, truncated in prepared:
            push(obs, next_obs, action, reward, terminated, truncated)


class Offline(Store):
    """Read-only, and returns one tensor fewer: it has no `truncated`."""

    config = "offline"
    seeds = itertools.count()

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.buffer = rlox.OfflineDatasetBuffer(*_flat(tuple(steps[key] for key in KEYS)))

    def sample(self, size: int) -> Batch:
        drawn = self.buffer.sample(size, next(self.seeds))
        return {
            "obs": from_numpy(drawn["obs"]),
            "action": from_numpy(drawn["actions"]),
            "reward": from_numpy(drawn["rewards"]),
            "next_obs": from_numpy(drawn["next_obs"]),
            "terminated": from_numpy(drawn["terminated"]),
        }


class Prioritized(Ring):
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.buffer = rlox.PrioritizedReplayBuffer(*_sizes(steps), ALPHA, BETA)
        self.add(_singly(steps))

    def sample(self, size: int) -> Batch:
        drawn = self.buffer.sample(size, next(self.seeds))
        batch = _tensors(drawn)
        batch["weight"] = from_numpy(drawn["weights"])
        self.buffer.update_priorities(drawn["indices"], priorities(size))
        return batch


class Slices(Ring):
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.buffer = rlox.SequenceReplayBuffer(*_sizes(steps))
        self.add(_singly(steps))

    def sample(self, size: int) -> Batch:
        return _tensors(self.buffer.sample_sequences(size, SLICE, next(self.seeds)))

    def add(self, prepared: Sequence[Step]) -> None:
        push = self.buffer.push
        for obs, action, reward, next_obs, terminated, truncated in prepared:
            push(obs, next_obs, action, reward, terminated, truncated)
