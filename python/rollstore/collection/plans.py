"""Quotas. A plan tells the stepping loop which episodes to start, and when to stop."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore.collection.envs.batch import Rows

if TYPE_CHECKING:
    from rollstore.collection.rollout import Rollout

_NONE: Rows = np.zeros(0, np.int64)
Task = tuple[int, Any]  # Its position in the user's `tasks`, and the item.


class Starts(NamedTuple):
    """Episodes to start, one for each of `envs`."""

    envs: Rows
    ids: Rows
    tasks: list[Task] | None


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
        new = np.arange(start, self.next, self._stride)
        return np.concatenate([reused, new]) if len(reused) else new


class Plan:
    """Starts up to `episodes` episodes as envs fall idle, and takes up to `steps` steps.

    With `tasks`, each episode draws one just before its reset, and no more start once they have run out.

    Attributes:
        budget: The steps left to take.
        moving: The envs that may step, or None for all.
    """

    moving: NDArray[np.bool_] | None = None

    def __init__(
        self, ids: Ids, tasks: Iterator[Task] | None = None, *, episodes: float = math.inf, steps: float = math.inf
    ) -> None:
        self.budget = steps
        self.left = episodes
        self.has_tasks = tasks is not None
        self._ids, self._tasks = ids, tasks

    def choose(self, idle: Rows, rollout: Rollout) -> Rows:
        """Return those of the `idle` envs that should start an episode now. Changes nothing."""
        return idle if self.left >= len(idle) else idle[: int(self.left)]

    def draw(self, envs: Rows) -> Starts:
        """Give the chosen envs their episodes: fewer, if the tasks run out."""
        self.left -= len(envs)
        tasks = None
        if self._tasks is not None:
            tasks = list(itertools.islice(self._tasks, len(envs)))
            if len(tasks) < len(envs):
                self.left, envs = 0, envs[: len(tasks)]
        return Starts(envs, self._ids.draw(len(envs)), tasks)

    def count(self, steps: int, ended: Rows | None, rollout: Rollout) -> None:
        """Learn that `steps` were stored, with which the episodes of the envs `ended` are over."""
        self.budget -= steps


class PerEnvPlan(Plan):
    """Gives each env its own number of episodes.

    Ids go round the envs that have episodes left, so they do not depend on when episodes end.

    Args:
        counts: The episodes of every env, of all workers.
        mine: This worker's envs among those.
        tasks: By the rank of an id among this plan's. Episodes past the last task are not run.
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
        super().__init__(Ids(first_id))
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

    def choose(self, idle: Rows, rollout: Rollout) -> Rows:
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
