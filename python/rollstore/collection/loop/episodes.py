"""The running account of each env's open episode."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import beside, new_zeros
from rollstore.collection.envs.batch import Rows, copy
from rollstore.collection.envs.infos import VectorInfos, copy_infos
from rollstore.collection.loop.step import Step
from rollstore.collection.options import InfoKeys
from rollstore.collection.stats import ENV, ID, POLICY, SEED, TAGS, TASK, Ended

SUSPICIOUS_LENGTH = 30_000  # Just past Atari's limit, the longest in common use.
_SAVED_TAGS = {"episode_id": ID, "seed": SEED, "policy": POLICY, "task": TASK}


class OpenEpisodes:
    """Arrays with one row an env. A row means something only while `is_open` is true there."""

    def __init__(self, num_envs: int, first_env: int, info: InfoKeys) -> None:
        self.count = 0
        self.is_open = np.zeros(num_envs, np.bool_)
        self.lengths = np.zeros(num_envs, np.int64)
        self.tags = np.full((num_envs, TAGS), -1, np.int64)
        self.tags[:, ENV] = np.arange(first_env, first_env + num_envs)
        self.ids = self.tags[:, ID]
        self._info = info
        self._returns: Any = None  # These get their shapes from the first values.
        self._env_returns: Any = None
        self._costs: Any = None
        self._warned = False

    def start(self, envs: Rows, ids: Rows, seeds: list[int] | None, tasks: Rows | None, policy: int) -> None:
        """Open an episode in each of `envs`."""
        self.is_open[envs] = True
        self.count += len(envs)
        self.lengths[envs] = 0
        self.ids[envs] = ids
        self.tags[envs, POLICY] = policy
        self.tags[envs, SEED] = -1 if seeds is None else seeds
        self.tags[envs, TASK] = -1 if tasks is None else tasks
        if self._returns is not None:
            self._returns[envs] = 0
        if self._costs is not None:
            self._costs[envs] = 0
        if self._env_returns is not None:
            self._env_returns[envs] = 0

    def add(self, step: Step) -> Rows | None:
        """Count a step, and return the rows in which a flag is set, if there are any."""
        if self._returns is None:
            self._returns = self._zeros(step.reward)
        if step.extras and "cost" in step.extras:
            self._add_cost(step.extras["cost"], step.envs)
        if step.env_reward is not None or self._env_returns is not None:
            self._add_env_reward(step.reward if step.env_reward is None else step.env_reward, step.envs)
        if type(step.reward) is np.ndarray:
            return _core.count_step(
                step.envs, step.reward, step.terminated, step.truncated, self.lengths, self._returns
            )
        self._sum("reward", self._returns, step.reward, step.envs)
        self.lengths[step.envs] += 1
        return np.flatnonzero(step.terminated | step.truncated)

    def _zeros(self, values: Any) -> Any:
        return new_zeros(values, (len(self.lengths), *values.shape[1:]))

    def _sum(self, name: str, sums: Any, values: Any, envs: Rows) -> None:
        if values.shape[1:] != sums.shape[1:]:
            expected, got = tuple(sums.shape[1:]), tuple(values.shape[1:])
            raise ValueError(f"{name}: expected shape {expected} as at the first step, got {got}")
        if len(envs) == len(sums):
            sums += values
        else:
            sums[envs] += values

    def _add_env_reward(self, rewards: Any, envs: Rows) -> None:
        if self._env_returns is None:  # Until now, the rewards were the env's own.
            is_alike = rewards.shape[1:] == self._returns.shape[1:]
            self._env_returns = copy(self._returns) if is_alike else self._zeros(rewards)
        self._sum("reward", self._env_returns, rewards, envs)

    def _add_cost(self, costs: Any, envs: Rows) -> None:
        if self._costs is None:
            self._costs = new_zeros(self._returns, (len(self.lengths), *costs.shape[1:]))
        self._sum("cost", self._costs, beside(self._costs, costs) if type(costs) is np.ndarray else costs, envs)

    def close(self, envs: Rows) -> None:
        """Note that these envs' episodes have ended or were cut."""
        self.is_open[envs] = False
        self.count -= len(envs)

    def close_all(self) -> None:
        """As `close`, from whatever state an interrupt has left."""
        self.is_open[:] = False
        self.count = 0

    def state(self) -> dict[str, Any]:
        tags = {name: self.tags[:, tag].copy() for name, tag in _SAVED_TAGS.items()}
        sums = {"return": self._returns, "env_return": self._env_returns, "cost": self._costs}
        return {"is_open": self.is_open, "timestep": self.lengths} | tags | sums

    def restore(self, state: Mapping[str, Any]) -> None:
        self.is_open[:], self.lengths[:] = state["is_open"], state["timestep"]
        self.count = int(self.is_open.sum())
        for name, tag in _SAVED_TAGS.items():
            self.tags[:, tag] = state[name]
        self._returns, self._env_returns, self._costs = state["return"], state["env_return"], state["cost"]

    def report(self, step: Step, rows: Rows, moment: int) -> Ended:
        """Describe the episodes that ended in these rows of `step`."""
        envs = step.envs[rows]
        infos: Any = None
        if isinstance(step.infos, VectorInfos) and self._info and self._info is not True:
            infos = step.infos.take(rows).columns(self._info)
        if self._info and infos is None:
            infos = copy_infos([step.infos[row] for row in rows.tolist()], self._info)
        costs = None if self._costs is None else self._costs[envs]
        own = None if self._env_returns is None else self._env_returns[envs]
        lacking = None if step.no_final_obs is None else step.no_final_obs[rows]
        moments = np.full(len(rows), moment)
        flags = step.terminated[rows], step.truncated[rows]
        return Ended(
            self.tags.take(envs, 0),
            self.lengths[envs],
            *flags,
            self._returns[envs],
            costs,
            infos,
            own,
            lacking,
            moments,
        )

    def warn_if_endless(self, limit: int | None) -> None:
        """Warn, once, about an episode that shows no sign of ending."""
        lengths = self.lengths * self.is_open
        if not self._warned and lengths.max() > max(SUSPICIOUS_LENGTH, limit or 0):
            self._warned = True
            warnings.warn(
                f"the episode in env {self.tags[lengths.argmax(), ENV]} has run for {lengths.max():,} steps without "
                "ending. If it never ends, neither does a quota of episodes: add a time limit, such as "
                "gymnasium.wrappers.TimeLimit",
                stacklevel=2,
            )
