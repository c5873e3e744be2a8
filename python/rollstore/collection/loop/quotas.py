"""A quota says which episodes to start and when to stop, and which stored steps to give up."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore.collection.loop.episodes import OpenEpisodes
from rollstore.storage.block import Indices

_NONE: Indices = np.zeros(0, np.int64)
Task = tuple[int, Any]  # Its position in the user's `tasks`, and the item.
DrawTasks = Callable[[int], list[Task]]  # Gives so many tasks, or fewer when they have run out.
Trims = Sequence[Sequence[int]] | NDArray[np.int64]  # For each episode its id, its length, and the steps to keep.


class Starts(NamedTuple):
    """Episodes to start, one in each of `lanes`."""

    lanes: Indices
    ids: Indices
    tasks: list[Task] | None


class Surplus(NamedTuple):
    """The lanes whose episodes are to be cut, and then the stored steps to give up."""

    lanes: Indices
    trims: Trims


class Quota:
    """Starts episodes as lanes fall idle, under the ids ``first_id, first_id + stride, ...``.

    With tasks, each episode draws one just before its reset, and no more start once they have run out.

    Attributes:
        steps: The steps left to take.
        episodes: The episodes left to start.
        kept: The steps that were taken and count.
        moving: The lanes that may step, or None for all.
        is_random: The actions are to be uniformly random.
        policy: The `policy` column of its episodes.
    """

    moving: NDArray[np.bool_] | None = None
    is_random = False
    policy = kept = 0
    _unused_ids = _NONE

    def __init__(
        self, first_id: int, stride: int, steps: float, episodes: float, draw_tasks: DrawTasks | None = None
    ) -> None:
        self.steps, self.episodes, self.has_tasks = steps, episodes, draw_tasks is not None
        self._next_id, self._stride, self._draw_tasks = first_id, stride, draw_tasks

    def skip_ids(self, taken: Indices) -> None:
        """Give no episode one of these ids, which an earlier attempt has finished."""
        if len(taken):
            first, self._next_id = self._next_id, int(taken.max()) + self._stride
            self._unused_ids = np.setdiff1d(np.arange(first, self._next_id, self._stride), taken)

    def choose(self, idle: Indices, running: OpenEpisodes) -> Indices:
        """Return those of the `idle` lanes that should start an episode now. Changes nothing."""
        return idle if self.episodes >= len(idle) else idle[: int(self.episodes)]

    def draw(self, lanes: Indices) -> Starts:
        """Give the chosen lanes their episodes: fewer, if the tasks run out."""
        self.episodes -= len(lanes)
        tasks = None
        if self._draw_tasks is not None:
            tasks = self._draw_tasks(len(lanes))
            if len(tasks) < len(lanes):
                self.episodes, lanes = 0, lanes[: len(tasks)]
        return Starts(lanes, self._draw_ids(len(lanes)), tasks)

    def _draw_ids(self, count: int) -> Indices:
        unused, self._unused_ids = self._unused_ids[:count], self._unused_ids[count:]
        first = self._next_id
        self._next_id += (count - len(unused)) * self._stride
        new = np.arange(first, self._next_id, self._stride, dtype=np.int64)
        return np.concatenate([unused, new]) if len(unused) else new

    def count(self, steps: int, ended: Indices | None, running: OpenEpisodes) -> Surplus | None:
        """Learn that `steps` were stored, and that they ended the episodes of these lanes."""
        self.steps -= steps
        self.kept += steps
        return None


class ExactStepQuota(Quota):
    """Keeps the first `quota` steps of its episodes in id order, so that short episodes are not favoured.

    Every step is stored at once. When the quota is full, the episode with the highest id is stopped, and each step that
    an earlier one still takes pushes one off the end. So only episodes later than the oldest open one can be trimmed,
    and only those are remembered.

    Args:
        limit: The greatest length of an episode, if it is known.
    """

    def __init__(self, first_id: int, stride: int, quota: int, draw_tasks: DrawTasks | None, limit: int | None) -> None:
        super().__init__(first_id, stride, math.inf, quota, draw_tasks)
        self._quota, self._limit = quota, limit
        self._finished = 0
        self._recent: list[tuple[Indices, Indices]] = []  # The ids and lengths of the episodes that are over.

    def choose(self, idle: Indices, running: OpenEpisodes) -> Indices:
        room = self._quota - self.kept
        if room <= 0 or not self.episodes:
            return idle[:0]
        length = self._likely_length()
        if length == math.inf:
            return idle[: 0 if running.count else 1]
        if room < len(running.lengths) * length:
            room -= np.maximum(length - running.lengths[running.is_open], 1).sum()
            idle = idle[: max(0, math.ceil(room / length))]
        return super().choose(idle, running)

    def _likely_length(self) -> float:
        if self.has_tasks:
            # A task whose steps were all trimmed would be lost, so only an episode that is sure to count may start.
            return self._limit or math.inf
        if not self._finished:
            return self._limit or 1
        # Open episodes' steps count too: those that ended first are the shortest.
        return min(self.kept / self._finished, self._limit or math.inf)

    def count(self, steps: int, ended: Indices | None, running: OpenEpisodes) -> Surplus | None:
        self.kept += steps
        if ended is not None:
            self._finished += len(ended)
            self._recent.append((running.ids[ended], running.lengths[ended]))
        if self.kept >= self._quota:
            self.episodes = 0
            return self._surplus(running)
        if len(self._recent) >= 256:
            ids, lengths = (np.concatenate(column) for column in zip(*self._recent, strict=True))
            later = ids > running.ids[running.is_open].min(initial=ids.max())
            self._recent = [(ids[later], lengths[later])]
        return None

    def _surplus(self, running: OpenEpisodes) -> Surplus:
        lanes = running.open_lanes()
        parts = (running.ids[lanes], running.lengths[lanes]), *self._recent
        ids, lengths = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(-ids)
        ids, lengths, is_open = ids[order], lengths[order], order < len(lanes)

        excess = self.kept - self._quota - (np.cumsum(lengths) - lengths)  # What is left when the later ones are gone.
        keep = np.clip(lengths - excess, 0, lengths)
        is_cut = is_open & (excess >= 0)
        stays = (is_cut | ~is_open) & (keep > 0)
        self.kept, self._recent = self._quota, [(ids[stays], keep[stays])]
        trims = np.stack([ids, lengths, keep], axis=1)[keep < lengths]
        return Surplus(np.sort(lanes[order[is_cut]]), trims)


class PerEnvQuota(Quota):
    """Gives each env its own number of episodes.

    Ids go round the envs that have episodes left, so they do not depend on when episodes end.

    Args:
        counts: The episodes of every env, of all workers.
        mine: This worker's envs among those.
        tasks: By the rank of an id among this quota's. Episodes past the last task are not run.
        done: The ids that need not be run.
    """

    def __init__(
        self,
        counts: Sequence[int],
        mine: range,
        first_id: int,
        tasks: Mapping[int, Task] | None,
        done: Collection[int] = (),
    ) -> None:
        super().__init__(first_id, 1, math.inf, 0)
        self.has_tasks = tasks is not None
        self._first_id, self._by_rank = first_id, tasks
        owners = owners_in_turn(counts)
        ranks = np.flatnonzero((owners >= mine.start) & (owners < mine.stop))
        ranks = ranks[~np.isin(ranks + first_id, list(done))]
        if tasks is not None:
            ranks = ranks[np.isin(ranks, list(tasks))]
        self._queue = ranks[np.argsort(owners[ranks], kind="stable")]
        self._stop = np.bincount(owners[ranks] - mine.start, minlength=len(mine)).cumsum()
        self._at = np.concatenate([[0], self._stop[:-1]])
        self.moving = np.asarray(counts[mine.start : mine.stop]) > 0
        self.episodes = len(ranks)

    def choose(self, idle: Indices, running: OpenEpisodes) -> Indices:
        return idle[self._at[idle] < self._stop[idle]]

    def draw(self, lanes: Indices) -> Starts:
        ranks = self._queue[self._at[lanes]]
        self._at[lanes] += 1
        self.episodes -= len(lanes)
        tasks = None if self._by_rank is None else [self._by_rank[rank] for rank in ranks.tolist()]
        return Starts(lanes, ranks + self._first_id, tasks)


def owners_in_turn(counts: Sequence[int]) -> Indices:
    """Return the env of each episode when envs take turns: ``[2, 0, 1]`` gives ``[0, 2, 0]``."""
    envs = np.repeat(np.arange(len(counts)), counts)
    turns = np.arange(len(envs)) - np.repeat(np.cumsum(counts) - counts, counts)
    return envs[np.argsort(turns, kind="stable")]


def check_counts(counts: Sequence[int], num_envs: int) -> None:
    """Raise unless there is one count for each env."""
    if len(counts) != num_envs:
        raise ValueError(f"episodes: expected one count for each of {num_envs} envs, got {len(counts)}")
