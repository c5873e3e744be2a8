"""A quota of steps that is exact and does not favour short episodes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from rollstore.collection.envs.batch import Rows
from rollstore.collection.plans import Ids, Plan, Task

if TYPE_CHECKING:
    from rollstore.collection.rollout import Rollout


class Ledger(Plan):
    """Keeps the first `quota` steps of its episodes in id order, whichever order they are taken in.

    Every step is stored at once. When the quota is full, the episode with the highest id is stopped,
    and each step that an earlier one still takes pushes one off the end. So only episodes later than
    the oldest open one can be trimmed, and only those are remembered.

    Attributes:
        kept: The steps that are stored and not trimmed.
    """

    def __init__(self, quota: int, ids: Ids, tasks: Iterator[Task] | None) -> None:
        super().__init__(ids, tasks, episodes=quota)
        self.kept = 0
        self._quota = quota
        self._finished = 0
        self._recent: list[tuple[Rows, Rows]] = []  # The ids and lengths of ended episodes,
        self._last: list[tuple[int, int]] = []  # and, once the quota is full, a heap of (-id, length).

    def choose(self, idle: Rows, rollout: Rollout) -> Rows:
        room = self._quota - self.kept
        if room <= 0 or not self.left:
            return idle[:0]
        running, length = rollout.open, self._likely_length(rollout.envs.limit)
        if length == math.inf:
            return idle[: 0 if running.count else 1]
        if room < rollout.envs.num_envs * length:
            room -= np.maximum(length - running.lengths[running.is_open], 1).sum()
            idle = idle[: max(0, math.ceil(room / length))]
        return super().choose(idle, rollout)

    def _likely_length(self, limit: int | None) -> float:
        if self.has_tasks:
            # A task whose steps were all trimmed would be lost, so only an episode that is sure to count may start.
            return limit or math.inf
        if not self._finished:
            return limit or 1
        # Open episodes' steps count too: those that ended first are the shortest.
        return min(self.kept / self._finished, limit or math.inf)

    def count(self, steps: int, ended: Rows | None, rollout: Rollout) -> None:
        self.kept += steps
        running = rollout.open
        if ended is not None:
            self._finished += len(ended)
            self._recent.append((running.ids[ended], running.lengths[ended]))
        if self.kept >= self._quota:
            self.left = 0
            self._trim(rollout)
        elif len(self._recent) >= 256:
            ids, lengths = (np.concatenate(column) for column in zip(*self._recent, strict=True))
            later = ids > running.ids[running.is_open].min(initial=ids.max())
            self._recent = [(ids[later], lengths[later])]

    def _trim(self, rollout: Rollout) -> None:
        running, last = rollout.open, self._last
        for ids, lengths in self._recent:
            for pair in zip((-ids).tolist(), lengths.tolist(), strict=True):
                heapq.heappush(last, pair)
        self._recent = []
        while True:
            open_ids = np.where(running.is_open, running.ids, -1)
            env = open_ids.argmax()
            if open_ids[env] > (-last[0][0] if last else -1):
                heapq.heappush(last, (-int(open_ids[env]), int(running.lengths[env])))
                rollout.cut(np.array([env]))
            if self.kept == self._quota:
                return
            negated_id, length = heapq.heappop(last)
            keep = max(0, length - (self.kept - self._quota))
            rollout.sink.trim(-negated_id, length, keep)
            self.kept -= length - keep
            if keep:
                heapq.heappush(last, (negated_id, keep))
