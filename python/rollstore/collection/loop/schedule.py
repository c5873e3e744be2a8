"""Says which lanes step next, and starts the episodes that a quota wants."""

from __future__ import annotations

import itertools
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.status import STORING, WHERE
from rollstore.collection.loop.episodes import OpenEpisodes
from rollstore.collection.loop.quotas import Quota, Starts
from rollstore.collection.seeds import Seeds
from rollstore.storage.block import Indices

_NO_LANES: Indices = np.zeros(0, np.int64)


class Schedule:
    """A lane is reset only just before the first step of its episode, so nothing is started that a quota leaves unused.

    Attributes:
        next_id: An episode id past every one that was given.
        turn: The lane that is first to step, in a round that has no room for all.
        unseeded: Unless every episode is seeded: the lanes that have not had their one seed yet.
    """

    def __init__(self, envs: Envs, episodes: OpenEpisodes, seeds: Seeds, *, seeds_every_episode: bool) -> None:
        self._envs, self._episodes, self.seeds = envs, episodes, seeds
        self.unseeded = None if seeds_every_episode else np.ones(envs.num_envs, np.bool_)
        self.next_id = self.turn = 0
        self.reset_seconds = 0.0

    def begin_run(self, quota: Quota) -> None:
        self._episodes.moment = 0
        if quota.has_tasks:
            self._envs.expect_tasks()
        if not self._episodes.count and quota.episodes and quota.steps:
            self._envs.regroup()

    def next_lanes(self, quota: Quota, rng: np.random.Generator) -> Indices:
        """Return the lanes that step now. There are none if episodes were started, whose first rows come first."""
        envs, episodes = self._envs, self._episodes
        if episodes.count == envs.num_envs <= quota.steps and quota.moving is None:
            return envs.all_lanes

        envs.status[WHERE] = STORING
        while True:
            moving, turn = self._moving(quota)
            if self._start_episodes(quota, moving, rng):
                return _NO_LANES
            self.turn = turn
            lanes: Indices = (episodes.is_open & moving).nonzero()[0]
            # If it was the turn of idle lanes only, and their tasks had run out, the open ones go instead.
            if len(lanes) or not episodes.count or quota.moving is not None:
                return lanes

    def _moving(self, quota: Quota) -> tuple[NDArray[np.bool_] | bool, int]:
        """Return the lanes that may step, and the next turn. Over several calls all lanes get the same share."""
        envs = self._envs
        if not envs.pausable:
            return True, self.turn
        if quota.steps >= envs.num_envs:
            return True if quota.moving is None else quota.moving, self.turn

        order = (envs.all_lanes + self.turn) % envs.num_envs
        if not quota.episodes:
            order = order[self._episodes.is_open[order]]
        chosen = order[: int(quota.steps)]
        moving = np.zeros(envs.num_envs, np.bool_)
        moving[chosen] = True
        return moving, int(chosen[-1]) + 1 if len(chosen) else self.turn

    def _start_episodes(self, quota: Quota, moving: NDArray[np.bool_] | bool, rng: np.random.Generator) -> bool:
        """Returns whether any lane was reset."""
        envs, episodes = self._envs, self._episodes
        while quota.episodes and episodes.count < envs.num_envs:
            idle, ready = ~episodes.is_open & moving, envs.ready()
            chosen = quota.choose((idle if ready is None else idle & ready).nonzero()[0], episodes)
            if len(chosen):
                starts = quota.draw(chosen)
                self._start(starts, quota.policy)
                return len(starts.lanes) > 0
            if ready is None or episodes.count or not len(quota.choose(idle.nonzero()[0], episodes)):
                break
            began = perf_counter()
            envs.make_ready(rng)
            self.reset_seconds += perf_counter() - began
        return False

    def _start(self, starts: Starts, policy: int) -> None:
        if not len(starts.lanes):
            return
        self.next_id = max(self.next_id, int(starts.ids.max()) + 1)
        if self.unseeded is None:
            self._reset(starts, policy, is_seeded=True)
            return
        is_first = self.unseeded[starts.lanes]
        self.unseeded[starts.lanes] = False
        for rows, is_seeded in ((is_first, True), (~is_first, False)):
            if rows.any():
                tasks = starts.tasks and list(itertools.compress(starts.tasks, rows))
                self._reset(Starts(starts.lanes[rows], starts.ids[rows], tasks), policy, is_seeded=is_seeded)

    def _reset(self, starts: Starts, policy: int, *, is_seeded: bool) -> None:
        seeds = positions = tasks = None
        if is_seeded and self._envs.seeded:
            seeds = [self.seeds.episode(episode) for episode in starts.ids.tolist()]
        if starts.tasks is not None:
            positions, tasks = map(list, zip(*starts.tasks, strict=True))
        stored_seeds = seeds if self._envs.seeds_replay else None
        self._episodes.expect(starts.lanes, starts.ids, stored_seeds, positions, policy)
        began = perf_counter()
        self._envs.reset(starts.lanes, seeds, tasks)
        self.reset_seconds += perf_counter() - began
