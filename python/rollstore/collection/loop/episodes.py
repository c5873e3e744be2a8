"""The running account of each lane's open episode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import beside, copy_of, new_zeros, put_rows, take_rows, writable
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.infos import VectorInfos, copy_infos
from rollstore.collection.envs.status import env_range
from rollstore.collection.episode_log import EpisodeLog
from rollstore.collection.options import InfoKeys
from rollstore.collection.stats import ENV, ID, POLICY, SEED, TAGS, TASK, Ended
from rollstore.notices import Notice
from rollstore.storage.block import CUT, NO_OBS, Columns, Indices

SUSPICIOUS_LENGTH = 30_000  # Just past Atari's limit, the longest in common use.
_SAVED_TAGS = {"episode_id": ID, "seed": SEED, "policy": POLICY, "task": TASK}
_SUMS = ("return", "env_return", "cost")


class OpenEpisodes:
    """Arrays with one row for each lane. A row means something only while `is_open` is true there.

    Attributes:
        count: The number of open episodes.
        moment: The blocks of steps in this run.
    """

    def __init__(self, envs: Envs, info: InfoKeys, log: EpisodeLog | None) -> None:
        self.count = self.moment = 0
        self.is_open = np.zeros(envs.num_envs, np.bool_)
        self.lengths = np.zeros(envs.num_envs, np.int64)
        self.tags = np.full((envs.num_envs, TAGS), -1, np.int64)
        self.tags[:, ENV] = env_range(envs.status)
        self.ids = self.tags[:, ID]
        self._envs, self._info, self._log = envs, info, log
        self._sums: dict[str, Any] = {}  # Each gets its shape and its device from the first values.
        self._blocks, self._has_warned = 0, False

    def open_lanes(self) -> Indices:
        return self.is_open.nonzero()[0]

    def expect(
        self, lanes: Indices, ids: Indices, seeds: list[int] | None, tasks: list[int] | None, policy: int
    ) -> None:
        """Note where the next episodes of these lanes come from."""
        tags = self.tags[lanes]
        tags[:, ID], tags[:, POLICY] = ids, policy
        tags[:, SEED] = -1 if seeds is None else seeds
        tags[:, TASK] = -1 if tasks is None else tasks
        self.tags[lanes] = tags

    def origins(self, lanes: Indices) -> Columns:
        """Return `Block.origins` for these lanes' episodes."""
        tags = self.tags[lanes].T
        origins = {"id": tags[ID], "task": tags[TASK], "policy": tags[POLICY]}
        has_seed = tags[SEED] >= 0
        if has_seed.any():
            origins["seed"], origins["has_seed"] = (tags[SEED] * has_seed).astype(np.uint64), has_seed
        return origins

    def open(self, lanes: Indices) -> None:
        self.is_open[lanes] = True
        self.count += len(lanes)
        self.lengths[lanes] = 0
        for name, sums in self._sums.items():
            self._sums[name] = put_rows(sums, lanes, new_zeros(sums, (len(lanes), *sums.shape[1:])))

    def close(self, lanes: Indices) -> None:
        """Note that these lanes' episodes have ended or were cut."""
        self.is_open[lanes] = False
        self.count -= len(lanes)

    def add(self, block: Arrived) -> Indices | None:
        """Count steps. Close and log the episodes that they end, and return those lanes if there are any."""
        rows = self._count(block)
        self.moment += 1
        self._blocks += 1
        if not self._blocks & 255:
            self._warn_if_endless()
        if rows is None:
            return None
        lanes = block.lanes[rows]
        self.close(lanes)
        if self._log is not None:
            self._log.add(self._report(block, rows))
        return lanes

    def _count(self, block: Arrived) -> Indices | None:
        """Return the rows that end an episode, if there are any."""
        columns, sums = block.columns, self._sums
        reward, terminated, truncated = columns["reward"], columns["terminated"], columns["truncated"]
        if not sums:
            sums["return"] = new_zeros(reward, (len(self.lengths), *reward.shape[1:]))
        if "cost" in columns:
            self._add_to("cost", block.lanes, columns["cost"])
        if block.env_reward is not None or "env_return" in sums:
            self._add_env_reward(block)
        if block.marks is not None:
            truncated = truncated | block.rows_marked(CUT)
        if type(reward) is np.ndarray:
            return _core.count_step(block.lanes, reward, terminated, truncated, self.lengths, sums["return"])

        self._add_to("return", block.lanes, reward)
        self.lengths[block.lanes] += 1
        rows = np.flatnonzero(terminated | truncated)
        return rows if len(rows) else None

    def _add_env_reward(self, block: Arrived) -> None:
        rewards = block.columns["reward"] if block.env_reward is None else block.env_reward
        returns = self._sums["return"]
        if "env_return" not in self._sums and rewards.shape[1:] == returns.shape[1:]:
            self._sums["env_return"] = copy_of(returns)  # Until now, the rewards were the env's own.
        self._add_to("env_return", block.lanes, rewards)

    def _add_to(self, name: str, lanes: Indices, values: Any) -> None:
        if name not in self._sums:
            self._sums[name] = new_zeros(self._sums["return"], (len(self.lengths), *values.shape[1:]))
        sums = self._sums[name]
        if values.shape[1:] != sums.shape[1:]:
            key = "cost" if name == "cost" else "reward"
            expected, got = tuple(sums.shape[1:]), tuple(values.shape[1:])
            raise ValueError(f"{key}: expected shape {expected} as at the first step, got {got}")
        if type(sums) is not np.ndarray:
            sums = writable(sums)
            values = beside(sums, values) if type(values) is np.ndarray else values
        if len(lanes) == len(sums):
            sums += values
        else:
            sums = put_rows(sums, lanes, take_rows(sums, lanes) + values)
        self._sums[name] = sums

    def _report(self, block: Arrived, rows: Indices) -> Ended:
        lanes = block.lanes[rows]
        sums = {name: take_rows(values, lanes) for name, values in self._sums.items()}
        return Ended(
            tags=self.tags.take(lanes, 0),
            lengths=self.lengths[lanes],
            terminated=block.columns["terminated"][rows],
            truncated=block.columns["truncated"][rows],
            returns=sums["return"],
            costs=sums.get("cost"),
            infos=self._last_infos(block, rows) if self._info else None,
            env_returns=sums.get("env_return"),
            no_final_obs=None if block.marks is None else block.rows_marked(NO_OBS)[rows],
            moments=np.full(len(rows), self.moment),
        )

    def _last_infos(self, block: Arrived, rows: Indices) -> Any:
        if isinstance(block.infos, VectorInfos) and isinstance(self._info, tuple):
            columns = block.infos.take(rows).columns(self._info)
            if columns is not None:
                return columns
        return copy_infos([block.infos[row] for row in rows.tolist()], self._info)

    def _warn_if_endless(self) -> None:
        lengths = self.lengths * self.is_open
        if self._has_warned or lengths.max() <= SUSPICIOUS_LENGTH or lengths.max() <= (self._envs.limit or 0):
            return
        self._has_warned = True
        Notice.ENDLESS_EPISODE.warn(
            f"the episode in env {self.tags[lengths.argmax(), ENV]} has run for {lengths.max():,} steps without "
            "ending. If it never ends, neither does a quota of episodes: add a time limit, such as "
            "gymnasium.wrappers.TimeLimit"
        )

    def state(self) -> dict[str, Any]:
        tags = {name: self.tags[:, tag].copy() for name, tag in _SAVED_TAGS.items()}
        sums = {name: self._sums.get(name) for name in _SUMS}
        return {"is_open": self.is_open, "timestep": self.lengths} | tags | sums

    def restore(self, state: Mapping[str, Any]) -> None:
        self.is_open[:], self.lengths[:] = state["is_open"], state["timestep"]
        self.count = int(self.is_open.sum())
        for name, tag in _SAVED_TAGS.items():
            self.tags[:, tag] = state[name]
        self._sums = {name: state[name] for name in _SUMS if state[name] is not None}
