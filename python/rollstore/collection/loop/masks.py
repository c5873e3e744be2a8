"""The legal actions of each lane's current observation."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.infos import MASK_KEY, VectorInfos
from rollstore.collection.loop.stage import Stage
from rollstore.storage.block import Indices


class ActionMasks(Stage):
    """A row for each lane, with a flag for each action. For a MultiDiscrete space, its parts' flags follow each other.

    Args:
        stored: The user has asked for masks, so they become an extra.
    """

    def __init__(self, envs: Envs, *, stored: bool) -> None:
        envs.expect_masks()
        self._envs, self._stored = envs, stored
        self.flags = np.ones((envs.num_envs, _count_actions(envs.action_space)), np.bool_)

    def started(self, block: Arrived) -> None:
        self._read(block, np.arange(len(block.lanes)))

    def stepped(self, block: Arrived) -> None:
        if self._stored:
            block.columns[MASK_KEY] = self.flags[block.lanes]
        rows = np.flatnonzero(~(block.columns["terminated"] | block.columns["truncated"]))
        if len(rows):
            self._read(block, rows)

    def _read(self, block: Arrived, rows: Indices) -> None:
        found = self._find(block, rows)
        if type(found) is not np.ndarray or found.dtype.hasobject:
            found = np.array([_one_row(mask) for mask in found])
        flat = found.reshape(len(rows), -1)
        if flat.shape[1:] != self.flags.shape[1:]:
            raise ValueError(f"action_mask: expected {self.flags.shape[1]} flags for each env, got {flat.shape[1:]}")
        self.flags[block.lanes[rows]] = flat

    def _find(self, block: Arrived, rows: Indices) -> Any:
        found = self._envs.action_masks(block.lanes[rows])
        if found is None:
            found = _in_infos(block.infos, rows)
        if found is None and f"obs/{MASK_KEY}" in block.columns:
            found = to_numpy(block.columns[f"obs/{MASK_KEY}"])[rows]
        if found is not None:
            return found
        problem = f"action_mask: expected env.action_masks(), or {MASK_KEY!r} in the info or the observation, got none"
        if not self._stored:
            problem += (
                ". The policy was trained with masks. If all actions are legal, wrap the env in sb3-contrib's "
                "ActionMasker with a function that says so"
            )
        raise ValueError(problem)


def _count_actions(space: Any) -> int:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    raise ValueError(f"action_mask: expected a Discrete, MultiDiscrete or MultiBinary action space, got {space}")


def _in_infos(infos: Any, rows: Indices) -> Any:
    batched = infos.take(rows).columns([MASK_KEY]) if isinstance(infos, VectorInfos) else None
    if batched is not None:
        values, given = batched.columns.get(MASK_KEY, (None, np.False_))
        return values if given.all() else None
    if all(MASK_KEY in infos[row] for row in rows.tolist()):
        return [infos[row][MASK_KEY] for row in rows.tolist()]
    return None


def _one_row(mask: Any) -> Any:
    if isinstance(mask, tuple):
        return np.concatenate(to_numpy(mask), axis=None)
    return to_numpy(mask)
