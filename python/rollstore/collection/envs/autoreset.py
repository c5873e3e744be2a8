"""Reads the true steps out of what a vector env returns, in each autoreset mode."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import kind_of, new_zeros, to_numpy
from rollstore.collection.envs.arrays import Arrays, flags, reals
from rollstore.collection.envs.base import Infos, Outcome
from rollstore.collection.envs.batch import Batcher, Rows, copy, put, take
from rollstore.collection.envs.infos import FINAL_OBS, VectorInfos, per_env
from rollstore.collection.envs.single import costs_in, is_numeric
from rollstore.collection.envs.vector_kinds import declared_mode
from rollstore.collection.options import Autoreset

# Where an env with one flag says which of its ends are truncations: Gym, Isaac Lab and Brax.
_TIME_OUTS = ("TimeLimit.truncated", "time_outs", "truncation")


class AutoresetState:
    """Where each env of a vector env is in its episode, and how the vector env resets them.

    Attributes:
        fresh: The env's observation is the first of an episode.
        ended: It is the last of one.
    """

    def __init__(self, env: Any, n: int, observations: Batcher, arrays: Arrays, given: Autoreset | None) -> None:
        known = given or declared_mode(env)
        self.mode: Autoreset = known or "next_step"
        self.fresh, self.ended = np.zeros(n, np.bool_), np.zeros(n, np.bool_)
        self._name, self._observations, self._arrays = type(env).__name__, observations, arrays
        self._is_guess, self._warned = known is None, False

    def was_reset(self, envs: Rows | slice = slice(None)) -> None:
        self.fresh[envs], self.ended[envs] = True, False

    def forget(self) -> None:
        self.fresh[:] = self.ended[:] = False

    def known_mode(self) -> Autoreset | None:
        return None if self._is_guess else self.mode

    def state(self) -> dict[str, Any]:
        return {"autoreset": self.known_mode(), "is_first": self.fresh, "is_last": self.ended}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.fresh, self.ended = state["is_first"], state["is_last"]
        if state["autoreset"] is not None:
            self.mode, self._is_guess = state["autoreset"], False

    def read(self, result: Sequence[Any]) -> VectorStep:
        """Take in what the vector env's `step` returned."""
        step = VectorStep(result, len(self.fresh), self._observations, self._arrays)
        if self._is_guess:
            self._find_out(step)
        if self.mode != "same_step":
            self.fresh, self.ended = self.ended, step.done.copy()
            return step
        step.same_step, self.fresh = True, step.done.copy()
        if step.find_final_obs():
            self._warn_once(f"{self._name} gives no final observations, so its episodes have has_final_obs false")
        return step

    def _find_out(self, step: VectorStep) -> None:
        """The modes do not differ until an episode ends. Then only a final observation shows which one it is."""
        if not step.done.any():
            return
        if step.final_key() is None:
            raise ValueError(
                f"env: {self._name} does not say how it resets its envs, and its info has no final observation to "
                'show it. Pass autoreset="next_step", "same_step" or "disabled"'
            )
        self.mode, self._is_guess = "same_step", False

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"env: {message}", stacklevel=1)


class VectorStep:
    """One result of a vector env's `step`. Its `obs` may be the env's own memory, which the next step overwrites.

    Attributes:
        no_final_obs: The envs that have ended, and were reset without giving their last observation, if there are any.
    """

    def __init__(self, result: Sequence[Any], n: int, observations: Batcher, arrays: Arrays) -> None:
        self._cost = None
        if len(result) == 4:  # Stable-Baselines3's, old Gym's and RSL-RL's.
            self.own_obs, reward, terminated, self.info = result
            truncated = _time_outs(self.info, n)
        elif len(result) == 5:
            self.own_obs, reward, terminated, truncated, self.info = result
        elif len(result) == 6:
            self.own_obs, reward, self._cost, terminated, truncated, self.info = result
        else:
            raise ValueError(f"env.step: expected 4, 5 or 6 values from a vector env, got {len(result)}")
        self.info = per_env(self.info, n)
        self._observations, self._arrays, self.same_step = observations, arrays, False
        self.no_final_obs: NDArray[np.bool_] | None = None
        self.obs = observations.conform(self.own_obs, n)
        self.reward = arrays.reals("reward", reward)
        masks = [self.info[f"_{key}"] for key in FINAL_OBS if f"_{key}" in self.info] if type(self.info) is dict else []
        terminated, truncated, *self._given = arrays.fetch(terminated, truncated, *masks[:1])
        if len(result) == 4:
            terminated, truncated = (np.logical_and(terminated, each) for each in (truncated == 0, truncated))
        self._agents: dict[str, Any] = {}
        if terminated.size != n and terminated.shape[:1] == (n,):
            terminated, truncated = self._team_flags(terminated, truncated, n)
        self._terminated, self._truncated = flags("terminated", terminated, n), flags("truncated", truncated, n)
        self.done = self._terminated | self._truncated

    def _team_flags(self, terminated: Any, truncated: Any, n: int) -> tuple[Any, Any]:
        """Keep flags that have an agent axis as extras. An episode ends when all its agents have."""
        terminated, truncated = (np.array(each, np.bool_).reshape(n, -1) for each in (terminated, truncated))
        truncated = np.broadcast_to(truncated, terminated.shape)
        self._agents = {"agent_terminated": terminated, "agent_truncated": truncated}
        return terminated.all(axis=1), (terminated | truncated).all(axis=1) & truncated.any(axis=1)

    def outcome(self, envs: Rows) -> Outcome:
        """Return the steps that `envs` took."""
        everyone, final = len(envs) == len(self.done), None
        next_obs = copy(self.obs) if everyone else take(self.obs, envs)
        if self.same_step and np.count_nonzero(ended := self.done[envs]):
            final = ended
            rows = (ended if self.no_final_obs is None else ended & ~self.no_final_obs[envs]).nonzero()[0]
            next_obs = put(next_obs, rows, self._final_obs(envs[rows])) if len(rows) else next_obs
        infos = VectorInfos(self.info, envs, final)
        cost = self._costs(envs, infos, final)
        extras = {} if cost is None else {"cost": cost}
        if self._agents:
            extras.update(take(self._agents, envs))
        if everyone:
            return next_obs, self.reward, self._terminated, self._truncated, extras, infos
        return next_obs, self.reward[envs], self._terminated[envs], self._truncated[envs], extras, infos

    def final_key(self) -> str | None:
        """The key under which the info has the final observations of this step."""
        infos = [self.info] if isinstance(self.info, Mapping) else [self.info[env] for env in self.done.nonzero()[0]]
        return next((key for key in FINAL_OBS if any(info.get(key) is not None for info in infos)), None)

    def find_final_obs(self) -> bool:
        """Set `no_final_obs`, and return whether any is missing."""
        if not self.done.any():
            return False
        given, ended = np.zeros(len(self.done), np.bool_), self.done.nonzero()[0]
        if (key := self.final_key()) is not None and not isinstance(self.info, Mapping):
            given[ended] = [self.info[env].get(key) is not None for env in ended]
        elif key is not None and _is_list(column := self.info[key]):
            given[ended] = [column[env] is not None for env in ended]
        elif key is not None:
            given[:] = self._given[0].reshape(-1) if self._given else True
        missing = self.done & ~given
        self.no_final_obs = missing if missing.any() else None
        return self.no_final_obs is not None

    def _final_obs(self, envs: Rows) -> Any:
        key = self.final_key()
        if not isinstance(self.info, Mapping):
            return self._observations.stack([self.info[env][key] for env in envs])
        if _is_list(column := self.info[key]):
            return self._observations.stack([column[env] for env in envs])
        found = self._observations.conform(take(self._arrays.take_in(column), envs), len(envs))
        self._arrays.fetch()
        return found

    def _costs(self, envs: Rows, infos: Infos, final: NDArray[np.bool_] | None) -> Any:
        if self._cost is not None:
            return self._arrays.reals("cost", self._cost)[envs]
        last = None if final is None or not isinstance(self.info, Mapping) else self.info.get("final_info")
        if not isinstance(self.info, Mapping) or not isinstance(last, Mapping | None):
            costs = costs_in(list(infos))
            return None if costs is None else self._arrays.reals("cost", costs)
        now = self._batched_costs(self.info, envs)
        if last is None or final is None:
            return now
        then, rows = self._batched_costs(last, envs), final.nonzero()[0]
        if now is None and then is None:
            return None
        now = new_zeros(then, then.shape) if now is None else now
        now[rows] = 0 if then is None else then[rows]
        return now

    def _batched_costs(self, info: Mapping[str, Any], envs: Rows) -> Any:
        if (column := info.get("cost")) is None or isinstance(column, Mapping) or np.isscalar(column):
            return None
        given = to_numpy(info["_cost"]).astype(bool)[envs] if "_cost" in info else np.ones(len(envs), np.bool_)
        if not given.any() or not getattr(column, "ndim", 1):
            return None
        if kind_of(column) != "numpy":
            values = self._arrays.reals("cost", column)[envs[given]]
        else:
            found = np.asarray(column)[envs[given]]
            if not is_numeric(found := found.tolist() if found.dtype.hasobject else found):
                return None
            values = self._arrays.take_in(reals("cost", found))
        return put(new_zeros(values, (len(envs), *values.shape[1:])), given.nonzero()[0], values)


def _is_list(column: Any) -> bool:
    return isinstance(column, list) or (type(column) is np.ndarray and column.dtype.hasobject)


def _time_outs(info: Any, n: int) -> Any:
    if not isinstance(info, Mapping):
        return np.array([bool(own.get(_TIME_OUTS[0])) for own in info])
    return next((info[key] for key in _TIME_OUTS if key in info), np.zeros(n, np.bool_))
