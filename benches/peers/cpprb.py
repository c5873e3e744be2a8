"""cpprb's Cython buffers. A dict observation is a key for each leaf."""

from collections.abc import Sequence
from typing import Any

import cpprb
import numpy as np
from torch import from_numpy

from benches.checks import ALPHA, BETA, GAMMA, N_STEP, STACK
from benches.steps import KEYS, Array, Step, Steps
from benches.store import Batch, Store, priorities


def _fields(columns: dict[str, Array]) -> dict[str, dict[str, Any]]:
    return {key: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for key, column in columns.items()}


class Ring(Store):
    kind = cpprb.ReplayBuffer

    def __init__(self, steps: Steps, **options: Any) -> None:
        super().__init__(steps)
        self.buffer = self.kind(len(steps), _fields(steps.columns), **options)
        self.buffer.add(**steps.columns)

    def sample(self, size: int) -> Batch:
        return {key: from_numpy(value) for key, value in self.buffer.sample(size).items()}

    def prepare(self, step: Step) -> dict[str, Any]:
        return dict(zip(KEYS, step, strict=True))

    def add(self, prepared: Sequence[dict[str, Any]]) -> None:
        add = self.buffer.add
        for step in prepared:
            add(**step)


class Shared(Ring):
    kind = cpprb.MPReplayBuffer


class Prioritized(Ring):
    kind = cpprb.PrioritizedReplayBuffer

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps, alpha=ALPHA)

    def sample(self, size: int) -> Batch:
        drawn = self.buffer.sample(size, BETA)
        self.buffer.update_priorities(drawn.pop("indexes"), priorities(size))
        return {key: from_numpy(value) for key, value in drawn.items()}


class NStep(Ring):
    """Sums the rewards as steps are added, so that a draw is a uniform one."""

    config = "summed when added"

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        columns = {key: steps[key] for key in KEYS[:4]} | {"done": steps["reward"]}
        options = {"size": N_STEP, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        self.buffer = cpprb.ReplayBuffer(len(steps), _fields(columns), Nstep=options)
        for episode in steps.copy().episodes():  # it sums in the caller's array
            self.buffer.add(**{key: episode[key] for key in KEYS[:4]}, done=episode["terminated"])
            self.buffer.on_episode_end()


class Stacks(Ring):
    """Stores each frame once. Its stack axis comes last, but lies first in memory."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        fields = _fields({key: steps[key] for key in KEYS if key != "next_obs"})
        fields["obs"]["shape"] += (STACK,)
        self.buffer = cpprb.ReplayBuffer(len(steps), fields, next_of="obs", stack_compress="obs")
        for episode in steps.episodes():
            obs = episode["obs"]
            frames = np.concatenate([obs[[0] * (STACK - 1)], obs, episode["next_obs"][-1:]])
            stacks = np.lib.stride_tricks.sliding_window_view(frames, STACK, axis=0)
            self.buffer.add(**episode.columns | {"obs": stacks[:-1], "next_obs": stacks[1:]})
            self.buffer.on_episode_end()

    def sample(self, size: int) -> Batch:
        drawn = self.buffer.sample(size)
        for key in ("obs", "next_obs"):
            drawn[key] = drawn[key].transpose(0, 3, 1, 2)
        return {key: from_numpy(value) for key, value in drawn.items()}
