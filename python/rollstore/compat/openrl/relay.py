"""Shows `Recorder` what an OpenRL vector env returned, as a same-step Gymnasium vector env would have."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.loop.new_dataset import space_of
from rollstore.nested import map_leaves


class Relay:
    """Returns the latest result that it was given.

    OpenRL's spaces describe one agent and not what is passed, so the spaces here come from the first observations
    and actions. That is why a reset is held back until a step follows it.

    Attributes:
        obs: The latest observations.
        infos: The latest infos, without an ended episode's.
    """

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.autoreset_mode = "SameStep"
        self.obs: Any = None
        self.infos: list[dict[str, Any]] = []
        self._start: Any = None
        self._step: Any = None

    def describe(self, action: Any) -> None:
        """Take the spaces from the latest reset and these actions."""
        self.single_observation_space = space_of("obs", self._start[0])
        self.single_action_space = space_of("action", action)

    def give_reset(self, result: Any) -> None:
        """Take ``(obs, infos)``, or the observations alone."""
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], list | tuple | Mapping)
        obs, infos = result if paired else (result, ())
        infos = [_as_dict(info) for info in infos] if isinstance(infos, Sequence) else []
        self._start = copy.deepcopy((to_numpy(obs), infos or [{} for _ in range(self.num_envs)]))

    def give_step(self, obs: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        """Take a step's result. `done` has an agent axis."""
        obs, done = to_numpy(obs), np.array(done, np.bool_).reshape(self.num_envs, -1)
        infos, truncated = [_as_dict(info) for info in infos], np.zeros_like(done)
        for env in np.flatnonzero(done.all(axis=1)):
            info = infos[env]
            if "final_observation" not in info:
                raise ValueError(
                    f"env {env} is done, but its info has no final_observation: expected an env that resets itself"
                )
            # It bypasses the vector env's stacking, so it may be a list of arrays in another dtype.
            info["final_observation"] = map_leaves(_like_a_row, obs, info["final_observation"])
            info["final_info"] = _as_dict(info.get("final_info", {}))
            truncated[env] = np.any(info["final_info"].get("TimeLimit.truncated", False))
        reward = np.reshape(reward, (*done.shape, 1))
        self._step = obs, reward, done & ~truncated, truncated, infos
        self.obs = map_leaves(np.array, obs)
        self.infos = [{k: v for k, v in info.items() if k not in ("final_observation", "final_info")} for info in infos]

    def reset(self) -> Any:
        return self._start

    def step(self, action: Any) -> Any:
        return self._step


def _as_dict(info: Any) -> dict[str, Any]:
    return dict(info) if isinstance(info, Mapping) else {"agents": list(info)}


def _like_a_row(batch: Any, value: Any) -> Any:
    return np.asarray(value, batch.dtype).reshape(batch.shape[1:])
