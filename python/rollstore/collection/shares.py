"""Divides a quota among the workers, and runs one that is asked for once."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from rollstore.collection.envs.status import KEPT_EPISODES, KEPT_STEPS
from rollstore.collection.loop.quotas import Task
from rollstore.collection.workers.dealing import deal_tasks
from rollstore.collection.workers.group import WorkerGroup
from rollstore.collection.workers.jobs import Job
from rollstore.collection.workers.messages import Done
from rollstore.interrupts import Hold
from rollstore.progress import progress_bar


def first_ids(steps: Sequence[int], shares: int) -> tuple[int, ...]:
    """Return where each policy's ids begin: past the last that the one before could need, at one step an episode."""
    spans = (-(-quota // shares) * shares for quota in steps[:-1])
    return tuple(itertools.accumulate(spans, initial=0))


def tasks_by_share(
    tasks: Iterable[Task] | None, episodes: int | tuple[int, ...] | None, shares: int, *, is_local: bool
) -> Sequence[Iterable[Task] | None]:
    """A lone worker in this process draws each task only when it needs it."""
    if tasks is not None and is_local and shares == 1 and not isinstance(episodes, tuple):
        return [itertools.islice(tasks, episodes)]
    return deal_tasks(tasks, episodes, shares)


def expected_episodes(episodes: int | tuple[int, ...] | None, tasks: Iterable[Any] | None) -> int | None:
    """Return the number of episodes that will be run, if it is known."""
    bounds = [len(tasks)] if isinstance(tasks, Sized) else []
    if episodes is not None:
        bounds.append(sum(episodes) if isinstance(episodes, tuple) else episodes)
    return min(bounds, default=None)


def run_once(
    group: WorkerGroup,
    jobs: Sequence[Job],
    name: str,
    total: int | None,
    progress: bool,
    unit: str,
    meanwhile: Callable[[], None] | None = None,
) -> list[Done]:
    """Run the jobs and close the group. One bar counts the steps or the episodes of all workers."""
    kept = KEPT_STEPS if unit == "step" else KEPT_EPISODES
    with Hold(), progress_bar(name, total, progress, unit) as bar, contextlib.closing(group):

        def show() -> None:
            bar.update(sum(status[kept] for status in group.statuses) - bar.n)
            if meanwhile:
                meanwhile()

        try:
            results = group.run(jobs, None if bar.disable and not meanwhile else show)
        except BaseException:
            group.abort()
            raise
    group.warn_of_unseen_infos()
    return results


class TaskFeed(Iterator[Task]):
    """Numbers the items of `source`, drawing each only when it is asked for."""

    def __init__(self, source: Iterable[Any], place: tuple[int, int | None] | None = None) -> None:
        """It goes on from the `place` of another, if that had as many tasks and has not used them up."""
        self.source = source
        self._items = iter(source)
        self._drawn = 0
        self._ran_out = False
        if place is not None and place[0] != place[1] == self.place()[1]:
            collections.deque(itertools.islice(self, place[0]), maxlen=0)

    def place(self) -> tuple[int, int | None]:
        """How many tasks it has drawn, and how many there are, if that is known."""
        return self._drawn, len(self.source) if isinstance(self.source, Sized) else None

    def __next__(self) -> Task:
        try:
            item = next(self._items)
        except StopIteration:
            self._ran_out = True
            raise
        self._drawn += 1
        return self._drawn - 1, item

    def can_rewind(self) -> bool:
        """Whether the source can be gone through again, as a list can and a generator cannot."""
        return self._items is not self.source

    def continues(self, tasks: Iterable[Any]) -> bool:
        """Whether `tasks` is this feed's source, and not a list that was used up and is to be run again."""
        used_up = self._ran_out or (isinstance(tasks, Sized) and self._drawn >= len(tasks))
        return tasks is self.source and not (used_up and self.can_rewind())
