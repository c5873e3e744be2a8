"""Reads the true steps out of what a vector env returns, in each autoreset mode."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from rollstore.batched_infos import has_rows, unbatch
from rollstore.collection.envs.base import Infos, Outcome
from rollstore.collection.envs.batch import Batcher, Rows, flags, put, reals, take
from rollstore.collection.envs.single import costs_in, is_numeric
from rollstore.collection.envs.vector_kinds import declared_mode
from rollstore.collection.options import Autoreset

_FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")
_FINAL_KEYS = frozenset(prefix + key for key in (*_FINAL_OBS, "final_info") for prefix in ("", "_"))
_CURE = 'Pass autoreset="next_step", "same_step" or "disabled" to say'


class AutoresetState:
    """Where each env of a vector env is in its episode, and how the vector env resets them.

    Attributes:
        fresh: The env's observation is the first of an episode.
        ended: It is the last of one.
    """

    def __init__(self, env: Any, n: int, observations: Batcher, given: Autoreset | None) -> None:
        known = given or declared_mode(env)
        self.mode: Autoreset = known or "next_step"
        self.fresh, self.ended = np.zeros(n, np.bool_), np.zeros(n, np.bool_)
        self._name, self._observations = type(env).__name__, observations
        self._is_guess, self._warned = known is None, False

    def was_reset(self, envs: Rows | slice = slice(None)) -> None:
        self.fresh[envs], self.ended[envs] = True, False

    def forget(self) -> None:
        self.fresh[:] = self.ended[:] = False

    def read(self, result: Sequence[Any]) -> VectorStep:
        """Take in what the vector env's `step` returned."""
        step = VectorStep(result, len(self.fresh), self._observations)
        if self._is_guess:
            self._find_out(step)
        if self.mode != "same_step":
            self.fresh, self.ended = self.ended, step.done.copy()
            return step
        step.same_step, self.fresh = True, step.done.copy()
        if step.done.any() and step.final_key() is None:
            step.has_final_obs = False
            self._warn_once(f"{self._name} gives no final observations, so its episodes have has_final_obs false")
        return step

    def _find_out(self, step: VectorStep) -> None:
        if self.ended.any() and (step.done[self.ended].any() or step.reward[self.ended].any()):
            raise ValueError(
                f"env: {self._name} does not say how it resets its envs, and does not do so in the step after an "
                f"episode's last, which has a reward or a flag. {_CURE}"
            )
        if step.done.any() and step.final_key() is not None:
            self.mode, self._is_guess = "same_step", False
        elif step.done.any():
            self._warn_once(f"{self._name} does not say how it resets its envs, so it is taken for next_step. {_CURE}")

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"env: {message}", stacklevel=1)


def keys_in(infos: Infos, keys: Set[str]) -> set[str]:
    """Those of `keys` that any of the infos has."""
    dicts = infos.raw() if isinstance(infos, VectorInfos) else infos
    return {key for key in keys if any(key in info for info in dicts)}


class VectorInfos(Sequence[dict[str, Any]]):
    """Some envs' infos, made from a vector env's only when they are asked for.

    Where `final` is true, the episode ended under same-step autoreset, and its info is the one set aside.
    """

    def __init__(self, info: Any, envs: Rows, final: NDArray[np.bool_] | None = None) -> None:
        self._info, self._envs, self._final = info, envs, final

    def __len__(self) -> int:
        return len(self._envs)

    @overload
    def __getitem__(self, row: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[i] for i in range(len(self))[row]]
        env = self._envs[row]
        info = unbatch(self._info, [env])[0] if isinstance(self._info, Mapping) else dict(self._info[env])
        if self._final is not None and self._final[row] and "final_info" in info:
            return info["final_info"]
        return {key: value for key, value in info.items() if key not in _FINAL_KEYS}

    def raw(self) -> Sequence[Mapping[str, Any]]:
        """Dicts that have all keys of these infos, found without a loop over envs where possible."""
        if isinstance(self._info, Mapping) and (self._final is None or "final_info" not in self._info):
            return [self._info]
        return self

    def take(self, rows: Rows) -> VectorInfos:
        """Return the infos of some of the rows."""
        return VectorInfos(self._info, self._envs[rows], take(self._final, rows))

    def batched(self) -> Any:
        """Return the same infos as a dict of arrays with masks, if that needs no loop over envs."""
        if not isinstance(self._info, Mapping) or (self._final is not None and "final_info" in self._info):
            return list(self)
        return _pick({key: value for key, value in self._info.items() if key not in _FINAL_KEYS}, self._envs)


def per_env(info: Any, n: int) -> Any:
    """A list that is not one of each env's info, such as PufferLib's averages, says nothing about any."""
    return info if isinstance(info, Mapping) or len(info) == n else {}


def _pick(info: Mapping[str, Any], envs: Rows) -> dict[str, Any]:
    return {
        key: _pick(column, envs)
        if isinstance(column, Mapping)
        else np.asarray(column)[envs]
        if has_rows(column)
        else np.full(len(envs), column)
        for key, column in info.items()
    }


class VectorStep:
    """One result of a vector env's `step`."""

    def __init__(self, result: Sequence[Any], n: int, observations: Batcher) -> None:
        self._cost = None
        if len(result) == 4:  # Stable-Baselines3's and old Gym's.
            obs, reward, done, self.info = result
            timed_out = np.array([bool(info.get("TimeLimit.truncated")) for info in self.info])
            terminated, truncated = np.logical_and(done, ~timed_out), np.logical_and(done, timed_out)
        elif len(result) == 5:
            obs, reward, terminated, truncated, self.info = result
        elif len(result) == 6:
            obs, reward, self._cost, terminated, truncated, self.info = result
        else:
            raise ValueError(f"env.step: expected 4, 5 or 6 values from a vector env, got {len(result)}")
        self.info = per_env(self.info, n)
        self._observations, self.same_step, self.has_final_obs = observations, False, True
        self.obs = observations.conform(obs, n)
        self.reward = reals("reward", reward)
        self._agents: dict[str, Any] = {}
        if np.size(terminated) != n and np.shape(terminated)[:1] == (n,):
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
        next_obs, final = take(self.obs, envs), None
        if self.same_step and self.has_final_obs and np.count_nonzero(ended := self.done[envs]):
            final = ended
            next_obs = put(next_obs, ended.nonzero()[0], self._final_obs(envs[ended]))
        infos = VectorInfos(self.info, envs, final)
        cost = self._costs(envs, infos, final)
        extras = {} if cost is None else {"cost": cost}
        if self._agents:
            extras.update(take(self._agents, envs))
        return next_obs, self.reward[envs], self._terminated[envs], self._truncated[envs], extras, infos

    def final_key(self) -> str | None:
        """The key under which the info has the final observations of this step."""
        infos = [self.info] if isinstance(self.info, Mapping) else [self.info[env] for env in self.done.nonzero()[0]]
        return next((key for key in _FINAL_OBS if all(key in info for info in infos)), None)

    def _final_obs(self, envs: Rows) -> Any:
        key = self.final_key()
        if not isinstance(self.info, Mapping):
            return self._observations.stack([self.info[env][key] for env in envs])
        column = self.info[key]
        if isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object):
            return self._observations.stack([column[env] for env in envs])
        return self._observations.conform(take(column, envs), len(envs))

    def _costs(self, envs: Rows, infos: Infos, final: NDArray[np.bool_] | None) -> Any:
        if self._cost is not None:
            return reals("cost", self._cost)[envs]
        if not isinstance(self.info, Mapping) or (final is not None and "final_info" in self.info):
            costs = costs_in(list(infos))
            return None if costs is None else reals("cost", costs)
        if "cost" not in self.info:
            return None
        given = np.asarray(self.info["_cost"])[envs] if "_cost" in self.info else np.ones(len(envs), np.bool_)
        if not given.any() or not is_numeric(np.asarray(self.info["cost"])[envs[given]].tolist()):
            return None
        values = reals("cost", np.asarray(self.info["cost"])[envs[given]].tolist())
        return put(np.zeros((len(envs), *values.shape[1:])), given.nonzero()[0], values)
