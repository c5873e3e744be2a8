"""One step of several envs, on its way from the envs to storage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import to_numpy
from rollstore.collection.envs.arrays import Arrays, flags
from rollstore.collection.envs.base import Infos
from rollstore.collection.envs.batch import Rows, check_rows, copy, take
from rollstore.collection.options import Fields

_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_READ_ONLY = ("obs", "env", "episode_id", "task", "info")


@dataclass(slots=True)
class Step:
    """Each value has one row for each of `envs`.

    Attributes:
        no_final_obs: The rows whose episodes end here without a known `next_obs`, if there are any.
        is_random: The actions are random ones, so the policy's extras are missing.
        policy_action: Before noise and clipping.
        env_reward: The env's own, if `preprocess` has replaced it.
    """

    envs: Rows
    obs: Any
    action: Any
    next_obs: Any
    reward: Any
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    extras: dict[str, Any]
    infos: Infos
    no_final_obs: NDArray[np.bool_] | None = None
    is_random: bool = False
    policy_action: Any = None
    env_reward: Any = None

    def part(self, start: int, stop: int) -> Step:
        """Return a copy of some of the rows."""
        rows = np.arange(start, stop)
        keys = "envs", *_KEYS, "extras", "no_final_obs", "policy_action", "env_reward"
        values = {key: take(getattr(self, key), rows) for key in keys}
        return Step(**values, infos=self.infos[start:stop], is_random=self.is_random)

    def without(self, names: Set[str]) -> Step:
        """The step as it is stored, without these extras."""
        if not names:
            return self
        return replace(self, extras={name: value for name, value in self.extras.items() if name not in names})

    def state(self) -> dict[str, Any]:
        """The arguments of an equal step, with a plain list of infos."""
        return {name: getattr(self, name) for name in self.__slots__} | {"infos": list(self.infos)}

    def on_host(self) -> Step:
        """The step with NumPy arrays for what is stored of it."""
        if type(self.reward) is np.ndarray:
            return self
        values = {key: to_numpy(getattr(self, key)) for key in (*_KEYS, "extras") if getattr(self, key) is not None}
        return replace(self, **values)

    def fields(self) -> Fields:
        """Return copies of the stored fields by name, for the user's hooks."""
        fields: Fields = copy({**{key: getattr(self, key) for key in _KEYS}, **self.extras})
        return fields

    def replace(self, changes: Mapping[str, Any], arrays: Arrays) -> None:
        """Take over what `preprocess` returned. `obs` stays, as it is the previous step's `next_obs`."""
        n = len(self.envs)
        for key, value in changes.items():
            if key in _READ_ONLY:
                continue
            value = copy(arrays.take_in(value))
            check_rows(f"preprocess's {key}", value, n)
            if key == "reward":
                self.reward, self.env_reward = arrays.reals(key, value), self.reward
            elif key == "cost":
                self.extras[key] = arrays.reals(key, value)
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
