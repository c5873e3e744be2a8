"""A quota says which episodes to start and when to stop, and which stored steps to give up."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore.collection.envs.batch import Rows
from rollstore.collection.loop.episodes import OpenEpisodes

_NONE: Rows = np.zeros(0, np.int64)
Task = tuple[int, Any]  # Its position in the user's `tasks`, and the item.
Trims = Sequence[Sequence[int]] | NDArray[np.int64]  # For each episode its id, its length, and the steps to keep.


class Starts(NamedTuple):
    """Episodes to start, one for each of `envs`."""

    envs: Rows
    ids: Rows
    tasks: list[Task] | None


class AskedTasks(Iterator[Task]):
    """Tasks that a worker asks for just before it starts them."""

    def __init__(self) -> None:
        self._items: deque[Task] = deque()
        self._ran_out = False
        self.missing = 0

    def has(self, count: int) -> bool:
        self.missing = 0 if self._ran_out else max(0, count - len(self._items))
        return not self.missing

    def supply(self, tasks: Sequence[Task]) -> None:
        self._items.extend(tasks)
        self._ran_out, self.missing = len(tasks) < self.missing, 0

    def __next__(self) -> Task:
        if not self._items:
            raise StopIteration
        return self._items.popleft()


class Ids:
    """The ids ``first, first + stride, ...`` in order, without those that are `taken`."""

    def __init__(self, first: int, stride: int = 1, taken: Rows | None = None) -> None:
        self.next, self._stride = first, stride
        self._gaps = _NONE
        if taken is not None and len(taken):
            self.next = int(taken.max()) + stride
            self._gaps = np.setdiff1d(np.arange(first, self.next, stride), taken)

    def draw(self, n: int) -> Rows:
        """Return the next `n`."""
        reused, self._gaps = self._gaps[:n], self._gaps[n:]
        start, self.next = self.next, self.next + (n - len(reused)) * self._stride
        new = np.arange(start, self.next, self._stride, dtype=np.int64)
        return np.concatenate([reused, new]) if len(reused) else new


class Quota:
    """Starts up to `episodes` episodes as envs fall idle, and takes up to `steps` steps.

    With `tasks`, each episode draws one just before its reset, and no more start once they have run out.

    Attributes:
        budget: The steps left to take.
        left: The episodes left to start.
        kept: The steps that were taken and count.
        moving: The envs that may step, or None for all.
        fragments: The length, by id, of what an earlier attempt left of episodes that it did not finish.
    """

    moving: NDArray[np.bool_] | None = None

    def __init__(
        self, ids: Ids, tasks: Iterator[Task] | None, episodes: float = math.inf, steps: float = math.inf
    ) -> None:
        self.budget, self.left, self.kept = steps, episodes, 0
        self.fragments: dict[int, int] = {}
        self.has_tasks = tasks is not None
        self._ids, self._tasks = ids, tasks

    def choose(self, idle: Rows, running: OpenEpisodes) -> Rows:
        """Return those of the `idle` envs that should start an episode now. Changes nothing."""
        return idle if self.left >= len(idle) else idle[: int(self.left)]

    def can_draw(self, count: int) -> bool:
        """False if tasks must be asked for first."""
        return not isinstance(self._tasks, AskedTasks) or self._tasks.has(count)

    def draw(self, envs: Rows) -> Starts:
        """Give the chosen envs their episodes: fewer, if the tasks run out."""
        self.left -= len(envs)
        tasks = None
        if self._tasks is not None:
            tasks = list(itertools.islice(self._tasks, len(envs)))
            if len(tasks) < len(envs):
                self.left, envs = 0, envs[: len(tasks)]
        return Starts(envs, self._ids.draw(len(envs)), tasks)

    def drop_fragments(self, ids: Collection[int] | None = None) -> Trims:
        """The trims for the fragments of these episodes, which are run again, or for all that are left."""
        dropped = sorted(self.fragments.keys() & (self.fragments if ids is None else ids))
        return [(episode, self.fragments.pop(episode), 0) for episode in dropped]

    def count(self, steps: int, ended: Rows | None, running: OpenEpisodes) -> tuple[Rows, Trims] | None:
        """Learn that `steps` were stored and that the envs `ended`. May return envs to cut, and then trims."""
        self.budget -= steps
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

    def __init__(self, quota: int, ids: Ids, tasks: Iterator[Task] | None, limit: int | None) -> None:
        super().__init__(ids, tasks, episodes=quota)
        self._quota, self._limit = quota, limit
        self._finished = 0
        self._recent: list[tuple[Rows, Rows]] = []  # The ids and lengths of the episodes that are over.

    def choose(self, idle: Rows, running: OpenEpisodes) -> Rows:
        room = self._quota - self.kept
        if room <= 0 or not self.left:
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

    def count(self, steps: int, ended: Rows | None, running: OpenEpisodes) -> tuple[Rows, Trims] | None:
        self.kept += steps
        if ended is not None:
            self._finished += len(ended)
            self._recent.append((running.ids[ended], running.lengths[ended]))
        if self.kept >= self._quota:
            self.left = 0
            return self._surplus(running)
        if len(self._recent) >= 256:
            ids, lengths = (np.concatenate(column) for column in zip(*self._recent, strict=True))
            later = ids > running.ids[running.is_open].min(initial=ids.max())
            self._recent = [(ids[later], lengths[later])]
        return None

    def _surplus(self, running: OpenEpisodes) -> tuple[Rows, Trims]:
        envs = running.is_open.nonzero()[0]
        parts = (running.ids[envs], running.lengths[envs]), *self._recent
        ids, lengths = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(-ids)
        ids, lengths = ids[order], lengths[order]
        excess = self.kept - self._quota - (np.cumsum(lengths) - lengths)  # What is left when the later ones are gone.
        keep, is_open = np.clip(lengths - excess, 0, lengths), order < len(envs)
        is_cut = is_open & (excess >= 0)
        stays = (is_cut | ~is_open) & (keep > 0)
        self.kept, self._recent = self._quota, [(ids[stays], keep[stays])]
        return np.sort(envs[order[is_cut]]), np.stack([ids, lengths, keep], axis=1)[keep < lengths]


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
        super().__init__(Ids(first_id), None)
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
        self.left = len(ranks)

    def choose(self, idle: Rows, running: OpenEpisodes) -> Rows:
        return idle[self._at[idle] < self._stop[idle]]

    def draw(self, envs: Rows) -> Starts:
        ranks = self._queue[self._at[envs]]
        self._at[envs] += 1
        self.left -= len(envs)
        tasks = None if self._by_rank is None else [self._by_rank[rank] for rank in ranks.tolist()]
        return Starts(envs, ranks + self._first_id, tasks)


def owners_in_turn(counts: Sequence[int]) -> Rows:
    """Return the env of each episode when envs take turns: ``[2, 0, 1]`` gives ``[0, 2, 0]``."""
    envs = np.repeat(np.arange(len(counts)), counts)
    turns = np.arange(len(envs)) - np.repeat(np.cumsum(counts) - counts, counts)
    return envs[np.argsort(turns, kind="stable")]


def check_counts(counts: Sequence[int], num_envs: int) -> None:
    """Raise unless there is one count for each env."""
    if len(counts) != num_envs:
        raise ValueError(f"episodes: expected one count for each of {num_envs} envs, got {len(counts)}")
