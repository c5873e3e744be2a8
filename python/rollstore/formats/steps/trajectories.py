"""Layouts in which an episode of T steps has T + 1 rows, the last for its final observation."""

from typing import Any

import numpy as np

from rollstore.formats.steps.columns import Array, Column, Tree, marks, spans, where


class Trajectories:
    """`lasts` are the ascending numbers of the rows that end episodes. The very last row does in any case."""

    def __init__(self, lasts: Array, rows: int) -> None:
        self.lasts = np.union1d(lasts, [rows - 1]).astype(np.int64) if rows else lasts
        self._lengths = np.diff(self.lasts, prepend=-1) - 1
        self.firsts, self.steps = self.lasts - self._lengths, int(self._lengths.sum())

    def before(self, tree: Tree) -> Any:
        """For each step, the value in the row of its observation."""
        return spans(tree, self.firsts, self._lengths)

    def after(self, tree: Tree) -> Any:
        """For each step, the value in the row of its next observation."""
        return spans(tree, self.firsts + 1, self._lengths)

    def is_set(self, flags: Column) -> Array:
        """For each episode, whether the flag is set in its last row."""
        return np.isin(self.lasts, where(flags))

    def ends(self, episodes: Array) -> Column:
        """A flag on the last step of each episode of this mask."""
        return marks(np.cumsum(self._lengths)[episodes & (self._lengths > 0)] - 1, self.steps)

    def starts(self) -> Column:
        return marks(np.cumsum(self._lengths) - self._lengths, self.steps)
