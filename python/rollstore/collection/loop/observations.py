"""Each lane's newest observation, and the stacks of them that a policy sees with `frame_stack`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import concatenate, put_rows, take_rows
from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.trees import Nesting
from rollstore.collection.loop.stage import Stage
from rollstore.storage.block import Columns, Indices
from rollstore.storage.spaces import bounds_of


class LaneTable:
    """Columns with a row for each lane. It takes over the arrays of a call that is for all lanes."""

    def __init__(self, num_envs: int) -> None:
        self.columns: Columns = {}
        self._num_envs = num_envs

    def put(self, lanes: Indices, columns: Columns, names: Iterable[str]) -> None:
        if len(lanes) == self._num_envs:
            self.columns = columns
            return
        own = {}
        for name in names:
            table = self.columns.get(name)
            if table is None:
                table = take_rows(columns[name], np.zeros(self._num_envs, np.int64))
            own[name] = put_rows(table, lanes, columns[name])
        self.columns = own

    def of(self, lanes: Indices, names: Iterable[str]) -> Columns:
        """Return at least these columns, for these lanes. They are copies unless all lanes are asked for."""
        if len(lanes) == self._num_envs:
            return self.columns
        return {name: take_rows(self.columns[name], lanes) for name in names}


class Newest(Stage):
    """The observations that the lanes' next steps start from. As a stage, it comes after those that read them."""

    def __init__(self, num_envs: int, nesting: Nesting) -> None:
        self._table, self._nesting = LaneTable(num_envs), nesting
        self.names: list[str] = []

    def started(self, block: Arrived) -> None:
        self.names = list(block.columns)
        self._table.put(block.lanes, block.columns, self.names)

    def written(self, block: Arrived, ended: Indices | None) -> None:
        self._table.put(block.lanes, block.columns, self.names)

    def columns_of(self, lanes: Indices) -> Columns:
        """Return the observations' columns, perhaps among others."""
        return self._table.of(lanes, self.names)

    def of(self, lanes: Indices) -> Any:
        """Return the observations, nested."""
        return self._nesting["obs"].nest(self._table.of(lanes, self.names))

    def after(self, block: Arrived) -> Columns:
        """Return what `columns_of` will give for the block's lanes once it is written."""
        return block.columns

    def state(self) -> Any:
        return self._nesting["obs"].nest(self._table.columns) if self.names else None

    def restore(self, obs: Any) -> None:
        self._table.columns = {} if obs is None else self._nesting.flatten("obs", obs)
        self.names = list(self._table.columns)


class Stacks(Newest):
    """Each lane's newest observations, oldest first. Before an episode's start they are its first, as in a sampler."""

    def __init__(self, num_envs: int, nesting: Nesting, frames: int) -> None:
        super().__init__(num_envs, nesting)
        self._frames = frames

    def started(self, block: Arrived) -> None:
        stacks = {name: concatenate([obs[:, None]] * self._frames, axis=1) for name, obs in block.columns.items()}
        self.names = list(stacks)
        self._table.put(block.lanes, stacks, self.names)

    def written(self, block: Arrived, ended: Indices | None) -> None:
        self._table.put(block.lanes, self.after(block), self.names)

    def after(self, block: Arrived) -> Columns:
        stacks = self.columns_of(block.lanes)
        return {name: concatenate([stacks[name][:, 1:], block.columns[name][:, None]], axis=1) for name in self.names}


def stacked_space(space: Space[Any], frames: int) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, stacked_space(part, frames)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([stacked_space(part, frames) for part in space.spaces])
    bounds = bounds_of(space)
    if bounds is None:
        return spaces.Tuple([space] * frames)
    low, high = (np.stack([bound] * frames) for bound in bounds)
    return spaces.Box(low, high, dtype=low.dtype.type)
