"""Reads the true steps out of one result of a vector env's `step`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import copy_of, kind_of, new_zeros, put_rows, take_rows
from rollstore.collection.envs.arrays import Arrays, flags, reals
from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.infos import FINAL_OBS, VectorInfos, per_env
from rollstore.collection.envs.results import costs_in, is_numeric
from rollstore.collection.envs.trees import take
from rollstore.collection.envs.values import Values
from rollstore.storage.block import NO_OBS, Columns, Indices, take_columns

# Where an env with one flag says which of its ends are truncations: Gym, Isaac Lab and Brax.
_TIME_OUTS = ("TimeLimit.truncated", "time_outs", "truncation")
_MASKS = tuple(f"_{key}" for key in (*FINAL_OBS, "cost"))


class VectorStep:
    """What all envs gave. Its `obs` may be the env's own memory, which the next step overwrites.

    Attributes:
        own_obs: The observations as the env returned them.
        done: The envs whose episodes have ended.
    """

    def __init__(self, result: Sequence[Any], count: int, observations: Values, arrays: Arrays) -> None:
        self._observations, self._arrays = observations, arrays
        self._cost = None
        if len(result) == 4:  # Stable-Baselines3's, old Gym's and RSL-RL's.
            self.own_obs, reward, terminated, info = result
            truncated = _time_outs(info, count)
        elif len(result) == 5:
            self.own_obs, reward, terminated, truncated, info = result
        elif len(result) == 6:
            self.own_obs, reward, self._cost, terminated, truncated, info = result
        else:
            raise ValueError(f"env.step: expected 4, 5 or 6 values from a vector env, got {len(result)}")
        self.info = per_env(info, count)
        self.obs = observations.conform(self.own_obs, count)
        self._columns = {"reward": arrays.reals("reward", reward)}

        self._all_final_obs: Columns | None = None
        doubts = [] if arrays.device is None else self._conform_final_obs(count)

        # This is the step's one wait for a device.
        terminated, truncated, *self._masks = arrays.fetch(terminated, truncated, *self._final_masks(), *doubts)
        if doubts and any(self._masks[-len(doubts) :]):
            self._all_final_obs = None
        if len(result) == 4:
            terminated, truncated = np.logical_and(terminated, truncated == 0), np.logical_and(terminated, truncated)
        if terminated.size != count and terminated.shape[:1] == (count,):
            terminated, truncated = self._team_flags(terminated, truncated, count)
        self._columns["terminated"] = flags("terminated", terminated, count)
        self._columns["truncated"] = flags("truncated", truncated, count)
        self.done: NDArray[np.bool_] = self._columns["terminated"] | self._columns["truncated"]

    def _conform_final_obs(self, count: int) -> list[Any]:
        """Cast all envs' final observations before the wait, and return the flags that say a value has changed.

        Such a value may be of an env that has not ended, so a flag only means that `final_obs` must look again.
        """
        key = self.final_key() if isinstance(self.info, Mapping) else None
        if key is None or _is_list(self.info[key]):
            return []
        self._all_final_obs, doubts = self._arrays.doubting(lambda: self._observations.conform(self.info[key], count))
        return doubts

    def _final_masks(self) -> list[Any]:
        """The mask of the envs that have a final observation in the info, and those of the envs with a cost."""
        masks = {}
        if isinstance(self.info, Mapping):
            masks = {name: self.info[name] for name in _MASKS if name in self.info}
            set_aside = self.info.get("final_info")
            if isinstance(set_aside, Mapping) and "_cost" in set_aside:
                masks["_final_cost"] = set_aside["_cost"]
        self._mask_names = list(masks)
        return list(masks.values())

    def _mask(self, key: str) -> NDArray[np.bool_] | None:
        if f"_{key}" not in self._mask_names:
            return None
        return np.asarray(self._masks[self._mask_names.index(f"_{key}")], np.bool_).reshape(-1)

    def _team_flags(self, terminated: Any, truncated: Any, count: int) -> tuple[Any, Any]:
        """Keep flags that have an agent axis as extras. An episode ends when all its agents have."""
        terminated = np.array(terminated, np.bool_).reshape(count, -1)
        truncated = np.broadcast_to(np.array(truncated, np.bool_).reshape(count, -1), terminated.shape)
        self._columns |= {"agent_terminated": terminated, "agent_truncated": truncated.copy()}
        return terminated.all(axis=1), (terminated | truncated).all(axis=1) & truncated.any(axis=1)

    def rows(self, lanes: Indices, sent: Columns, has_final_obs: NDArray[np.bool_] | None) -> Arrived:
        """Return the steps of `lanes`.

        Args:
            has_final_obs: If the envs that ended were reset in this step: those whose final observation is in the info.
        """
        if len(lanes) == len(self.done):
            columns = {name: copy_of(column) for name, column in self.obs.items()} | self._columns
        else:
            columns = take_columns(self.obs | self._columns, lanes)
        was_reset = None if has_final_obs is None else self.done.take(lanes)
        infos = VectorInfos(self.info, lanes, was_reset)
        cost = self._costs(lanes, infos, was_reset)
        if cost is not None:
            columns["cost"] = cost
        block = Arrived.of_steps(lanes, columns, sent, infos)
        if has_final_obs is None or was_reset is None:
            return block

        ended = was_reset.nonzero()[0]
        rows = ended[has_final_obs[lanes[ended]]]
        if len(rows):
            for name, final in self.final_obs(lanes[rows]).items():
                block.columns[name] = put_rows(block.columns[name], rows, final)
        if len(rows) < len(ended):
            block.mark(was_reset & ~has_final_obs[lanes], NO_OBS)
        return block

    def final_key(self) -> str | None:
        """The key under which the info has the final observations of this step."""
        infos = [self.info] if isinstance(self.info, Mapping) else [self.info[env] for env in self.done.nonzero()[0]]
        for key in FINAL_OBS:
            if any(info.get(key) is not None for info in infos):
                return key
        return None

    def has_final_obs(self) -> NDArray[np.bool_]:
        """The envs for which the info has a final observation. Only those that are `done` are looked at."""
        given, key = np.zeros(len(self.done), np.bool_), self.final_key()
        if key is None:
            return given
        ended = self.done.nonzero()[0]
        if not isinstance(self.info, Mapping):
            given[ended] = [self.info[env].get(key) is not None for env in ended]
        elif _is_list(self.info[key]):
            given[ended] = [self.info[key][env] is not None for env in ended]
        else:
            mask = self._mask(key)
            given[:] = True if mask is None else mask
        return given

    def final_obs(self, lanes: Indices) -> Columns:
        """Return the final observations of envs that have one."""
        if self._all_final_obs is not None:
            return take_columns(self._all_final_obs, lanes)
        key = self.final_key()
        if not isinstance(self.info, Mapping):
            found = self._observations.stack([self.info[lane][key] for lane in lanes])
        elif _is_list(self.info[key]):
            found = self._observations.stack([self.info[key][lane] for lane in lanes])
        else:
            found = self._observations.conform(take(self._arrays.take_in(self.info[key]), lanes), len(lanes))
        self._arrays.fetch()  # It waits only if they had to be cast.
        return found

    def _costs(self, lanes: Indices, infos: VectorInfos, was_reset: NDArray[np.bool_] | None) -> Any:
        if self._cost is not None:
            return take_rows(self._arrays.reals("cost", self._cost), lanes)
        set_aside = None
        if was_reset is not None and isinstance(self.info, Mapping):
            set_aside = self.info.get("final_info")
        if not isinstance(self.info, Mapping) or not isinstance(set_aside, Mapping | None):
            costs = costs_in(list(infos))
            return None if costs is None else self._arrays.reals("cost", costs)

        costs = self._batched_costs(self.info, self._mask("cost"), lanes)
        if set_aside is None or was_reset is None:
            return costs
        last = self._batched_costs(set_aside, self._mask("final_cost"), lanes)
        if costs is None and last is None:
            return None
        like = last if costs is None else costs
        costs, last = (new_zeros(like, like.shape) if each is None else each for each in (costs, last))
        rows = was_reset.nonzero()[0]
        return put_rows(costs, rows, take_rows(last, rows))

    def _batched_costs(self, info: Mapping[str, Any], mask: NDArray[np.bool_] | None, lanes: Indices) -> Any:
        column = info.get("cost")
        if column is None or isinstance(column, Mapping) or np.isscalar(column) or not getattr(column, "ndim", 1):
            return None
        rows = np.arange(len(lanes)) if mask is None else mask[lanes].nonzero()[0]
        if not len(rows):
            return None
        if kind_of(column) == "numpy":
            found = np.asarray(column)[lanes[rows]]
            numbers = found.tolist() if found.dtype.hasobject else found
            if not is_numeric(numbers):
                return None
            values = self._arrays.take_in(reals("cost", numbers))
        else:
            values = take_rows(self._arrays.reals("cost", column), lanes[rows])
        return put_rows(new_zeros(values, (len(lanes), *values.shape[1:])), rows, values)


def _is_list(column: Any) -> bool:
    return isinstance(column, list) or (type(column) is np.ndarray and column.dtype.hasobject)


def _time_outs(info: Any, count: int) -> Any:
    if not isinstance(info, Mapping):
        return np.array([bool(own.get(_TIME_OUTS[0])) for own in info])
    for key in _TIME_OUTS:
        if key in info:
            return info[key]
    return np.zeros(count, np.bool_)
