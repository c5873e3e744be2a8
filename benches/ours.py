"""rollstore as a `Store`, through its public interface alone."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rollstore as rs
from benches import checks
from benches.harness import expect
from benches.steps import KEYS, Step, Steps
from benches.store import NUM_ENVS, Batch, Store, priorities


def ring(steps: Steps, num_envs: int | None = None) -> rs.ReplayBuffer:
    """A full buffer with room for exactly these steps."""
    capacity = len(steps) + len(steps) // steps.length
    buffer = rs.ReplayBuffer(capacity, steps.space("obs"), steps.space("action"), num_envs=num_envs)
    if num_envs is None:
        for episode in steps.episodes():
            buffer.add_episode({key: episode[key] for key in KEYS})
    else:
        for rows in np.arange(len(steps) // num_envs * num_envs).reshape(num_envs, -1).T:
            buffer.add(*(steps[key][rows] for key in KEYS))
    return buffer


def write(path: Path, steps: Steps, stream: Sequence[Step], *, repeats: int = 1) -> None:
    """Append a stream of vector steps to a dataset, over and over, and close it."""
    spaces = steps.space("obs"), steps.space("action")
    with rs.DatasetWriter(path, *spaces, num_envs=len(stream[0][1]), append=path.exists()) as writer:
        for _ in range(repeats):
            for step in stream:
                writer.add(*step)


def dataset(path: Path, steps: Steps) -> rs.Dataset:
    """A dataset of these steps."""
    with rs.DatasetWriter(path, steps.space("obs"), steps.space("action")) as writer:
        for episode in steps.episodes():
            writer.add_episode({key: episode[key] for key in KEYS})
    return rs.Dataset(path)


class Sampled(Store):
    """A sampler with these options for each batch size, on a new buffer or on a given source."""

    def __init__(self, steps: Steps, source: Any = None, **options: Any) -> None:
        super().__init__(steps)
        self.source = ring(steps) if source is None else source
        self.sampler = functools.cache(functools.partial(rs.Sampler, self.source, seed=0, **options))

    def sample(self, size: int) -> Batch:
        return self.sampler(size).sample()

    def add(self, prepared: Sequence[Step]) -> None:
        add = self.source.add
        for obs, action, reward, next_obs, terminated, truncated in prepared:
            add(obs, action, reward, next_obs, terminated, truncated)


class Vector(Sampled):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps, ring(steps, NUM_ENVS))
        self.add(steps.stream(NUM_ENVS))  # Its first lap pays for the memory.

    def prepare(self, step: Step) -> Step:
        obs, action, reward, *rest = step
        return obs, action, reward.astype(np.float64), *rest


class Prioritized(Sampled):
    def __init__(self, steps: Steps, source: Any = None) -> None:
        super().__init__(steps, source, order=rs.Prioritized(alpha=checks.ALPHA, beta=checks.BETA))
        self._check_weights()

    def sample(self, size: int) -> Batch:
        sampler = self.sampler(size)
        batch = sampler.sample()
        sampler.update_priorities(batch["step_id"], priorities(size))
        return batch

    def _check_weights(self) -> None:
        """Raise some priorities on a sampler of their own, and compare the weights with a model."""
        sampler = self.sampler.__wrapped__(64)
        model = np.ones(len(self.steps))
        for _ in range(8):
            batch = sampler.sample()
            at = checks.numbers(batch)
            weights = model[at] ** -(checks.ALPHA * checks.BETA)
            expect(np.allclose(batch["weight"].numpy(), weights, rtol=1e-4), "the model's weights")
            model[at] = 1e6 * (1 + at % 7)
            sampler.update_priorities(batch["step_id"], model[at])
        expect(weights.min() < 1, "steps of a high priority to be drawn again")
