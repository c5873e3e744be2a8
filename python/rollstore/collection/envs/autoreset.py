"""Reads the true steps out of what a vector env returns, in each autoreset mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import gymnasium
import numpy as np
from numpy.typing import NDArray

from rollstore.collection.envs.base import Infos, Outcome
from rollstore.collection.envs.batch import Batcher, Rows, flags, put, reals, take
from rollstore.collection.envs.single import costs_in

Mode = Literal["NextStep", "SameStep", "Disabled"]
_FINAL_OBS = ("final_obs", "final_observation")
_FINAL_KEYS = frozenset(prefix + key for key in (*_FINAL_OBS, "final_info") for prefix in ("", "_"))


def is_vector(env: Any) -> bool:
    """Tell a vector env without touching the attributes that wrappers of single envs warn about."""
    if isinstance(env, gymnasium.Wrapper):
        env = env.unwrapped
    return hasattr(env, "single_observation_space") and hasattr(env, "num_envs")


def mode_of(env: Any) -> Mode:
    """Return a vector env's mode. The attribute comes first, because some releases share metadata between envs."""
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if mode is None:
        mode = getattr(env, "metadata", {}).get("autoreset_mode")
    if mode is None:
        return "SameStep" if gymnasium.__version__.startswith("0.") else "NextStep"
    name: Mode = getattr(mode, "value", mode)
    if name not in ("NextStep", "SameStep", "Disabled"):
        raise ValueError(f"env: expected the autoreset mode NextStep, SameStep or Disabled, got {mode!r}")
    return name


def is_envpool(env: Any) -> bool:
    """EnvPool is seeded when it is made, and a partial reset returns only some rows."""
    return any(kind.__module__.startswith("envpool") for kind in type(getattr(env, "unwrapped", env)).__mro__)


def check_synchronous(env: Any) -> None:
    """Raise for a vector env whose `step` returns only the envs that are ready."""
    inner, n = getattr(env, "unwrapped", env), env.num_envs
    if getattr(inner, "is_async", False) or getattr(inner, "batch_size", n) != n:
        raise ValueError(f"env: expected a vector env that steps all its {n} envs, got one with a smaller batch_size")


def takes_seed_lists(env: Any) -> bool:
    """Whether the env is made of single envs, each of which can be given its own seed."""
    return isinstance(getattr(env, "unwrapped", env), (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv))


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
        info = _one(self._info, self._envs[row])
        if self._final is not None and self._final[row] and "final_info" in info:
            return info["final_info"]
        return {key: value for key, value in info.items() if key not in _FINAL_KEYS}

    def take(self, rows: Rows) -> VectorInfos:
        """Return the infos of some of the rows."""
        return VectorInfos(self._info, self._envs[rows], take(self._final, rows))

    def batched(self) -> Any:
        """Return the same infos as a dict of arrays with masks, if that needs no loop over envs."""
        if not isinstance(self._info, Mapping) or (self._final is not None and "final_info" in self._info):
            return list(self)
        return _pick({key: value for key, value in self._info.items() if key not in _FINAL_KEYS}, self._envs)


def _one(info: Any, env: int) -> dict[str, Any]:
    if not isinstance(info, Mapping):
        return dict(info[env])
    one = {}
    for key, column in info.items():
        mask = info.get(f"_{key}")
        if (str(key).startswith("_") and key[1:] in info) or (mask is not None and not mask[env]):
            continue
        one[key] = _one(column, env) if isinstance(column, Mapping) else column[env] if _has_rows(column) else column
    return one


def _pick(info: Mapping[str, Any], envs: Rows) -> dict[str, Any]:
    return {
        key: _pick(column, envs)
        if isinstance(column, Mapping)
        else np.asarray(column)[envs]
        if _has_rows(column)
        else np.full(len(envs), column)
        for key, column in info.items()
    }


def _has_rows(column: Any) -> bool:
    return isinstance(column, (list, tuple)) or getattr(column, "ndim", 0) > 0


class VectorStep:
    """One result of a vector env's `step`."""

    def __init__(self, result: Sequence[Any], n: int, mode: Mode, observations: Batcher) -> None:
        self._cost = None
        if len(result) == 5:
            obs, reward, terminated, truncated, self.info = result
        elif len(result) == 6:
            obs, reward, self._cost, terminated, truncated, self.info = result
        else:
            raise ValueError(f"env.step: expected 5 or 6 values from a vector env, got {len(result)}")
        self._observations, self._same_step = observations, mode == "SameStep"
        self.obs = observations.conform(obs, n)
        self._reward = reals("reward", reward)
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
        if self._same_step and np.count_nonzero(ended := self.done[envs]):
            final = ended
            next_obs = put(next_obs, ended.nonzero()[0], self._final_obs(envs[ended]))
        infos = VectorInfos(self.info, envs, final)
        cost = self._costs(envs, infos, final)
        extras = {} if cost is None else {"cost": cost}
        if self._agents:
            extras.update(take(self._agents, envs))
        return next_obs, self._reward[envs], self._terminated[envs], self._truncated[envs], extras, infos

    def _final_obs(self, envs: Rows) -> Any:
        infos = [self.info] if isinstance(self.info, Mapping) else [self.info[env] for env in envs]
        key = next((key for key in _FINAL_OBS if all(key in info for info in infos)), None)
        if key is None:
            raise ValueError("env: expected info['final_obs'] when an episode ends under same-step autoreset, got none")
        if not isinstance(self.info, Mapping):
            return self._observations.stack([info[key] for info in infos])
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
        if not given.any():
            return None
        values = reals("cost", np.asarray(self.info["cost"])[envs[given]].tolist())
        return put(np.zeros((len(envs), *values.shape[1:])), given.nonzero()[0], values)
