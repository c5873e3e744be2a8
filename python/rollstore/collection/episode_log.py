"""The episodes that have ended in a long run, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from rollstore import system
from rollstore.collection.intervals import Summary, merge, summarize_values
from rollstore.collection.stats import Counters, Ended, joined, per_episode

_BLOCK = 256  # Episodes are joined, and leave the memory, so many at a time.


class _File:
    """Pickled blocks in a temporary file without a name, which goes when the last reader does."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.size = 0

    def append(self, block: Ended) -> None:
        pickled = cloudpickle.dumps(block)
        record = len(pickled).to_bytes(8, "little") + pickled
        if system.write_at(self._descriptor, record, self.size) < len(record):
            raise OSError("the temporary folder is full")
        self.size += len(record)

    def read(self, end: int) -> Iterator[Ended]:
        offset = 0
        while offset < end:
            size = int.from_bytes(system.read_at(self._descriptor, 8, offset), "little")
            yield pickle.loads(system.read_at(self._descriptor, size, offset + 8))
            offset += 8 + size


class _Snapshot(Iterable[Ended]):
    def __init__(self, file: _File | None, recent: list[Ended]) -> None:
        self._file, self._end, self._recent = file, file.size if file else 0, recent

    def __iter__(self) -> Iterator[Ended]:
        yield from self._file.read(self._end) if self._file else ()
        yield from self._recent

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([part if type(part.returns) is np.ndarray else joined([part]) for part in self],)


class EpisodeLog:
    """Keeps all episodes, the older ones in a file; or with `keep` only that many, and summaries of all.

    One thread may add while another takes.
    """

    def __init__(self, keep: int | None = None, reward_metric: Callable[[Any], Any] = np.sum) -> None:
        self._keep, self._metric = keep, reward_metric
        self._lock = threading.Lock()
        self._file: _File | None = None
        self._blocks: list[Ended] = []
        self._recent: list[Ended] = []
        self._count = 0  # Of the recent ones.
        self._summaries: dict[str, Summary] = {}

    def add(self, ended: Ended) -> None:
        with self._lock:
            self._recent.append(ended)
            # Joining brings returns from their device, which is not to happen at each step.
            self._count += len(ended.lengths) if type(ended.returns) is np.ndarray else 1
            if self._count >= _BLOCK:
                self._settle()

    def take(self) -> Iterable[Ended]:
        """Return the episodes, and forget them."""
        if not (self._count or self._blocks or self._file):
            return ()
        with self._lock:
            episodes = _Snapshot(self._file, self._blocks + self._recent)
            self._file, self._blocks, self._recent, self._count = None, [], [], 0
            return episodes

    def beside(self, counters: Counters) -> Counters:
        """A copy of `counters` with the episodes until now."""
        with self._lock:
            if self._keep is None:
                return replace(counters, ended=_Snapshot(self._file, self._blocks + self._recent))
            if self._count or not self._summaries:
                self._settle()
            return replace(counters, ended=list(self._blocks), summaries=dict(self._summaries))

    def restore(self, counters: Counters) -> None:
        """Go on from what `beside` gave, in a log that is new."""
        for ended in counters.ended:
            self.add(ended)
        if self._keep is not None and counters.summaries is not None:
            self._settle()
            self._summaries = dict(counters.summaries)

    def _settle(self) -> None:
        block, self._recent, self._count = joined(self._recent), [], 0
        self._blocks += [block] * bool(len(block.lengths))
        if self._keep is None:
            # What cannot be written stays in memory.
            with contextlib.suppress(OSError, TypeError, pickle.PicklingError):
                self._file = self._file or _File()
                while self._blocks:
                    self._file.append(self._blocks[0])
                    del self._blocks[0]
            return
        before = self._summaries.get("length", summarize_values(np.zeros(0)))
        columns = {"length": block.lengths, "return": per_episode(block.returns, self._metric)}
        if block.costs is not None or "cost" in self._summaries:
            columns["cost"] = np.zeros(len(block.lengths)) if block.costs is None else per_episode(block.costs)
        if block.env_returns is not None or "env_return" in self._summaries:
            own = block.returns if block.env_returns is None else block.env_returns
            columns = {"env_return": per_episode(own, self._metric)} | columns
        # Episodes from before the first cost had none, and those from before a changed reward had the env's own.
        first = {"env_return": self._summaries.get("return", before)}
        for key, values in columns.items():
            earlier = self._summaries.get(key, first.get(key, before._replace(mean=0.0, std=0.0)))
            self._summaries[key] = merge(earlier, summarize_values(values))
        newest = joined(self._blocks)
        start = max(0, len(newest.lengths) - self._keep)
        self._blocks = [Ended._make(column if column is None else column[start:] for column in newest)]
        self._blocks *= bool(len(self._blocks[0].lengths))


class Totals:
    """The sum of many calls' counters."""

    def __init__(self, keep: int | None, reward_metric: Callable[[Any], Any]) -> None:
        self.counters, self._log = Counters(), EpisodeLog(keep, reward_metric)

    def add(self, counters: Counters) -> None:
        self.counters.add(counters)
        for ended in counters.ended:
            self._log.add(ended)

    def restore(self, counters: Counters) -> None:
        self.counters.add(counters)
        self._log.restore(counters)

    def snapshot(self) -> Counters:
        return self._log.beside(self.counters)
