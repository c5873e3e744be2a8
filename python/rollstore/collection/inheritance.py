"""Decides what counts of the episodes that earlier attempts at a share have committed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore.collection.envs.batch import Rows
from rollstore.collection.sinks import Sink


class Kept(NamedTuple):
    """One policy's episodes that stay, and the lengths by id of the fragments that are to be replaced."""

    ids: Rows
    tasks: Rows
    steps: int
    fragments: dict[int, int]


class Inheritance:
    """A share's episode table as it was found, or None if there was no dataset."""

    def __init__(self, table: Mapping[str, Any] | None) -> None:
        none = np.zeros(0, np.int64)
        self._ids, self._lengths, self._policies, self._tasks = (
            none if table is None else np.asarray(table[key], np.int64) for key in ("id", "length", "policy", "task")
        )
        self._cut = none.astype(np.bool_) if table is None else table["end"] == "cut"
        self.finished = int(np.count_nonzero(~self._cut))

    def __len__(self) -> int:
        return len(self._ids)

    def settle(self, policy: int, quota: int | None, sink: Sink) -> Kept:
        """Keep a policy's finished episodes, and its one cut episode too if that completes the quota of steps."""
        rows = np.flatnonzero(self._policies == policy)
        rows = rows[np.argsort(self._ids[rows])]
        cut = self._cut[rows]
        if quota is not None and self._lengths[rows].sum() == quota and cut.sum() <= 1:
            return Kept(self._ids[rows], self._tasks[rows], quota, {})
        fragments = dict(zip(self._ids[rows[cut]].tolist(), self._lengths[rows[cut]].tolist(), strict=True))
        rows = rows[~cut]
        steps = int(self._lengths[rows].sum())
        # A worker that is killed between storing a surplus and trimming it leaves too much.
        for row in rows[::-1]:
            if quota is None or steps <= quota:
                break
            length = int(self._lengths[row])
            keep = max(0, length - (steps - quota))
            sink.trim(int(self._ids[row]), length, keep)
            steps -= length - keep
        return Kept(self._ids[rows], self._tasks[rows], steps, fragments)
