"""Remembers how far a `Collector` has got through the user's tasks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from rollstore.collection.plans import Task


class TaskFeed(Iterator[Task]):
    """Numbers the items of `source`, drawing each only when it is asked for."""

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self._items = iter(source)
        self._drawn = 0
        self._ran_out = False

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
