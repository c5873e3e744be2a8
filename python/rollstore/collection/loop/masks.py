"""The legal actions of each env's current observation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Envs, Infos
from rollstore.collection.envs.batch import Rows
from rollstore.collection.envs.infos import VectorInfos
from rollstore.collection.loop.step import Step

KEY = "action_mask"


class ActionMasks:
    """A row for each env, with a flag for each action. For a MultiDiscrete space, its parts' flags follow each other.

    Args:
        stored: The user has asked for masks, so they become an extra.
    """

    def __init__(self, envs: Envs, *, stored: bool) -> None:
        space = envs.action_space
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(
                f"action_mask: expected a Discrete, MultiDiscrete or MultiBinary action space, got {space}"
            )
        sizes = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else np.full(space.shape or (), 2))
        self._envs, self._stored = envs, stored
        self.flags = np.ones((envs.num_envs, int(np.sum(sizes))), np.bool_)

    def of(self, envs: Rows) -> NDArray[np.bool_]:
        return self.flags[envs]

    def started(self, envs: Rows, obs: Any, infos: Infos) -> None:
        self._read(envs, np.arange(len(envs)), obs, infos)

    def stepped(self, step: Step) -> None:
        if self._stored:
            step.extras[KEY] = self.of(step.envs)
        self._read(step.envs, np.flatnonzero(~(step.terminated | step.truncated)), step.next_obs, step.infos)

    def _read(self, envs: Rows, rows: Rows, obs: Any, infos: Infos) -> None:
        if not len(rows):
            return
        found = self._envs.action_masks(envs[rows])
        if found is None and isinstance(infos, VectorInfos) and (batched := infos.take(rows).columns([KEY])):
            values, given = batched.columns.get(KEY, (None, np.False_))
            found = values if given.all() else None
        elif found is None and all(KEY in infos[row] for row in rows.tolist()):
            found = [infos[row][KEY] for row in rows.tolist()]
        if found is None and isinstance(obs, Mapping) and KEY in obs:
            found = to_numpy(obs[KEY])[rows]
        if found is None:
            problem = f"action_mask: expected env.action_masks(), or {KEY!r} in the info or the observation, got none"
            if not self._stored:
                problem += (
                    ". The policy was trained with masks. If all actions are legal, wrap the env in sb3-contrib's "
                    "ActionMasker with a function that says so"
                )
            raise ValueError(problem)
        if type(found) is not np.ndarray or found.dtype.hasobject:
            found = np.array(
                [np.concatenate(to_numpy(m), axis=None) if isinstance(m, tuple) else to_numpy(m) for m in found]
            )
        flat = found.reshape(len(rows), -1)
        if flat.shape[1:] != self.flags.shape[1:]:
            raise ValueError(f"action_mask: expected {self.flags.shape[1]} flags for each env, got {flat.shape[1:]}")
        self.flags[envs[rows]] = flat
