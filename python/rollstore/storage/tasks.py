"""Storing the items of `collect(tasks=)`, each as the JSON that an info would be."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollstore import _core
from rollstore.notices import Notice
from rollstore.storage import folder, manifest, values

_INTERVAL_SECONDS = 0.5
# The list is written whole, so a long one is written more rarely: it takes this share of a run's time at most.
_SHARE_OF_TIME = 0.02


def store_tasks(path: Path, texts: Sequence[str]) -> None:
    with manifest.changing(path, _core.Snapshot(path).uid()) as change:
        entry = manifest.Entry("tasks", "tasks", None, None, [change.publish(json.dumps(texts))])
        change.commit({("tasks", "tasks"): entry})


class TaskLog:
    """The tasks that a run has drawn. `kept` has, by number, those of the episodes that an earlier run has left."""

    def __init__(self, kept: Mapping[int, str]) -> None:
        self._texts = dict(kept)
        self._stored, self._due = 0, 0.0
        self.path: Path | None = None

    def numbered(self, tasks: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for number, task in enumerate(tasks) if isinstance(tasks, list | tuple) else ():
            self._add(number, task)
        for number, task in enumerate(tasks):
            self._add(number, task)
            self.store()
            yield number, task

    def _add(self, number: int, task: Any) -> None:
        if number in self._texts:
            return
        try:
            self._texts[number] = values.dumps(task, "tasks")
        except (TypeError, ValueError) as error:
            Notice.TASK_DESCRIBED.warn(f"{error}, so its repr is stored")
            self._texts[number] = json.dumps(repr(task))
            with contextlib.suppress(TypeError, ValueError):  # Its other parts can be kept as they are.
                self._texts[number] = values.dumps(task, "tasks", reprs=True)

    def store(self, *, at_once: bool = False) -> None:
        """Write them, if there are new ones and the dataset is there."""
        began = time.monotonic()
        if (
            len(self._texts) > self._stored
            and (at_once or began >= self._due)
            and self.path
            and folder.is_dataset(self.path)
        ):
            store_tasks(self.path, [self._texts.get(number, "null") for number in range(max(self._texts) + 1)])
            self._stored = len(self._texts)
            self._due = time.monotonic() + max(_INTERVAL_SECONDS, (time.monotonic() - began) / _SHARE_OF_TIME)
