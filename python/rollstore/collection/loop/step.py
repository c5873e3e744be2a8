"""One step of several envs, on its way from the envs to storage."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import to_numpy
from rollstore.collection.envs.autoreset import VectorInfos
from rollstore.collection.envs.base import Infos
from rollstore.collection.envs.batch import Rows, check_rows, copy, flags, reals, take
from rollstore.collection.options import Fields, InfoKeys

_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_READ_ONLY = ("obs", "env", "episode_id", "task", "info")


@dataclass(slots=True)
class Step:
    """Each value has one row for each of `envs`.

    Attributes:
        has_final_obs: False if the `next_obs` of the episodes that end here is not known.
        is_random: The actions are random ones, so the policy's extras are missing.
        policy_action: Before noise and clipping.
        env_reward: The env's own, if `preprocess` has replaced it.
    """

    envs: Rows
    obs: Any
    action: Any
    next_obs: Any
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    extras: dict[str, Any]
    infos: Infos
    has_final_obs: bool = True
    is_random: bool = False
    policy_action: Any = None
    env_reward: NDArray[np.float64] | None = None

    def part(self, start: int, stop: int) -> Step:
        """Return a copy of some of the rows."""
        rows = np.arange(start, stop)
        values = {
            key: take(getattr(self, key), rows) for key in ("envs", *_KEYS, "extras", "policy_action", "env_reward")
        }
        infos = self.infos.take(rows) if isinstance(self.infos, VectorInfos) else self.infos[start:stop]
        return Step(**values, infos=infos, has_final_obs=self.has_final_obs, is_random=self.is_random)

    def fields(self) -> Fields:
        """Return copies of the stored fields by name, for the user's hooks."""
        fields: Fields = copy({**{key: getattr(self, key) for key in _KEYS}, **self.extras})
        return fields

    def replace(self, changes: Mapping[str, Any]) -> None:
        """Take over what `preprocess` returned. `obs` stays, as it is the previous step's `next_obs`."""
        n = len(self.envs)
        for key, value in changes.items():
            if key in _READ_ONLY:
                continue
            value = copy(to_numpy(value))
            check_rows(f"preprocess's {key}", value, n)
            if key == "reward":
                self.reward, self.env_reward = reals(key, value), self.reward
            elif key == "cost":
                self.extras[key] = reals(key, value)
            elif key in ("terminated", "truncated"):
                setattr(self, key, flags(key, value, n))
            elif key in _KEYS:
                setattr(self, key, value)
            else:
                self.extras[key] = value


def preprocessed(preprocess: Callable[[Fields], Any], fields: Fields) -> Mapping[str, Any]:
    """Call the user's `preprocess`, and return the fields to replace."""
    changes = preprocess(fields)
    if not isinstance(changes, (Mapping, type(None))):
        raise TypeError(f"preprocess: expected it to return a dict of fields, got {type(changes).__name__}")
    return changes or {}


def copy_infos(infos: Infos, keys: InfoKeys) -> list[dict[str, Any]]:
    """The wanted part of each info, safe from an env that changes its values later."""

    def copied(value: Any) -> Any:
        try:
            return deepcopy(value)
        except Exception:  # Such as a simulator's handle.
            return repr(value)

    return [{key: copied(info[key]) for key in (info if keys is True else keys or ()) if key in info} for info in infos]
