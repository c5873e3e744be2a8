"""A tensor for each field, and `index_select`, which is faster than indexing with brackets."""

import torch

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
