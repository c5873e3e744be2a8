"""A tensor for each field, and `index_select`, which is faster than indexing with brackets."""

import torch

from benches.checks import GAMMA, N_STEP, STACK
from benches.peers import numpy
from benches.steps import Steps
from benches.store import Batch, Store


class Columns(Store):
    threaded = True

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.columns = {key: torch.from_numpy(column) for key, column in steps.columns.items()}
        self.count = len(steps)

    def sample(self, size: int) -> Batch:
        at = torch.randint(self.count, (size,))
        return {key: column.index_select(0, at) for key, column in self.columns.items()}


class Packed(numpy.Packed):
    threaded = True

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.tensor = torch.from_numpy(self.rows)
        self.widths = [column[0].size for column in steps.columns.values()]

    def sample(self, size: int) -> Batch:
        rows = self.tensor.index_select(0, torch.randint(self.count, (size,)))
        return dict(zip(self.columns, rows.split_with_sizes(self.widths, 1), strict=True))


class NStep(Columns):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.goes_on = ~(self.columns["terminated"] | self.columns["truncated"])

    def sample(self, size: int) -> Batch:
        columns = self.columns
        first = last = torch.randint(self.count, (size,))
        total, discount = columns["reward"].index_select(0, first), torch.full((size,), GAMMA)
        for _ in range(N_STEP - 1):
            goes_on = self.goes_on.index_select(0, last)
            last = last + goes_on
            total += discount * columns["reward"].index_select(0, last) * goes_on
            discount = torch.where(goes_on, discount * GAMMA, discount)
        batch = {key: columns[key].index_select(0, first) for key in ("obs", "action")}
        batch |= {key: columns[key].index_select(0, last) for key in ("next_obs", "terminated", "truncated")}
        return batch | {"reward": total, "discount": discount * ~batch["terminated"]}


class Stacks(Columns):
    config = "ignoring boundaries"
    offsets = torch.arange(1 - STACK, 1)

    def sample(self, size: int) -> Batch:
        frames, at = self.columns["obs"], torch.randint(STACK, self.count - 1, (size,))
        stack = (at[:, None] + self.offsets).ravel()
        batch = {key: self.columns[key].index_select(0, at) for key in ("action", "reward", "terminated", "truncated")}
        for key, rows in (("obs", stack), ("next_obs", stack + 1)):
            batch[key] = frames.index_select(0, rows).unflatten(0, (size, STACK))
        return batch
