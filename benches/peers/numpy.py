"""What people write by hand: a NumPy array for each field, and `take`."""

from collections.abc import Sequence

import numpy as np
from torch import from_numpy

from benches.checks import GAMMA, N_STEP, SLICE, STACK
from benches.steps import KEYS, Array, Step, Steps
from benches.store import NUM_ENVS, Batch, Store


class Columns(Store):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.columns = steps.columns
        self.count = len(steps)
        self.head = 0
        self.integers = np.random.default_rng(0).integers
        self.fields = [steps[key] for key in KEYS]

    def take(self, at: Array) -> Batch:
        return {key: from_numpy(column.take(at, 0)) for key, column in self.columns.items()}

    def sample(self, size: int) -> Batch:
        return self.take(self.integers(self.count, size=size))

    def add(self, prepared: Sequence[Step]) -> None:
        obs, action, reward, next_obs, terminated, truncated = self.fields
        at, count = self.head, len(reward)
        for step in prepared:
            obs[at], action[at], reward[at], next_obs[at], terminated[at], truncated[at] = step
            at = (at + 1) % count
        self.head = at


class Packed(Columns):
    """All fields of a step side by side, so that a draw misses the cache once. The batch is strided views of floats."""

    config = "packed rows"

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.rows = np.column_stack(list(steps.columns.values()))
        ends = np.cumsum([column[0].size for column in steps.columns.values()]).tolist()
        self.places = {
            key: (..., slice(end - column[0].size, end))
            for (key, column), end in zip(steps.columns.items(), ends, strict=True)
        }

    def take(self, at: Array) -> Batch:
        return self.split(self.rows.take(at, 0))

    def split(self, rows: Array) -> Batch:
        return {key: from_numpy(rows[place]) for key, place in self.places.items()}


class Vector(Columns):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        whole = len(steps) - len(steps) % NUM_ENVS
        self.fields = [each[:whole].reshape(-1, NUM_ENVS, *each.shape[1:]) for each in self.fields]


class NStep(Columns):
    """Sums when it draws, so that n and gamma stay free, and stops at an episode's end."""

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.goes_on = ~(steps["terminated"] | steps["truncated"])

    def sample(self, size: int) -> Batch:
        obs, action, reward, next_obs, terminated, truncated = self.fields
        first = last = self.integers(self.count, size=size)
        total = reward.take(first)
        discount = np.full(size, GAMMA, np.float32)
        for _ in range(N_STEP - 1):
            goes_on = self.goes_on.take(last)
            last = last + goes_on
            total += discount * reward.take(last) * goes_on
            np.multiply(discount, GAMMA, out=discount, where=goes_on)
        ended = terminated.take(last)
        return {
            "obs": from_numpy(obs.take(first, 0)),
            "action": from_numpy(action.take(first, 0)),
            "reward": from_numpy(total),
            "next_obs": from_numpy(next_obs.take(last, 0)),
            "terminated": from_numpy(ended),
            "truncated": from_numpy(truncated.take(last)),
            "discount": from_numpy(discount * ~ended),
        }


class Slices(Columns):
    config = "ignoring boundaries"
    offsets = np.arange(SLICE)

    def sample(self, size: int) -> Batch:
        return self.take(self.integers(self.count - SLICE, size=(size, 1)) + self.offsets)


class PackedSlices(Packed):
    config = "packed rows, ignoring boundaries"

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.windows = np.lib.stride_tricks.sliding_window_view(self.rows, SLICE, 0).transpose(0, 2, 1)

    def sample(self, size: int) -> Batch:
        return self.split(self.windows[self.integers(self.count - SLICE, size=size)])


class Stacks(Columns):
    config = "ignoring boundaries"
    offsets = np.arange(1 - STACK, 1)

    def sample(self, size: int) -> Batch:
        frames, action, reward, _, terminated, truncated = self.fields
        at = self.integers(STACK, self.count - 1, size=size)
        stack = at[:, None] + self.offsets
        return {
            "obs": from_numpy(frames.take(stack, 0)),
            "action": from_numpy(action.take(at, 0)),
            "reward": from_numpy(reward.take(at)),
            "next_obs": from_numpy(frames.take(stack + 1, 0)),
            "terminated": from_numpy(terminated.take(at)),
            "truncated": from_numpy(truncated.take(at)),
        }
