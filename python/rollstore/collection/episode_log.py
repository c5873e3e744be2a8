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
from rollstore.collection.running_sums import RunningSums
from rollstore.collection.stats import Counters, Ended, joined

_BLOCK = 1024  # Episodes are joined, and leave the memory, so many at a time.
_BLOCKS_IN_MEMORY = 16  # A call with fewer makes no file, unless it has infos.
_INFO_WEIGHT = 4  # An info may hold anything, so its episode counts as so many.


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
    """Keeps all episodes, the older ones in a file, or with `keep` only the newest so many.

    One thread may add while another takes.
    """

    def __init__(self, keep: int | None = None) -> None:
        self._keep = keep
        self._lock = threading.Lock()
        self._file: _File | None = None
        self._blocks: list[Ended] = []
        self._recent: list[Ended] = []
        self._count = 0  # Of the recent ones.

    def add(self, ended: Ended) -> None:
        with self._lock:
            self._recent.append(ended)
            # Joining brings returns from their device, which is not to happen at each step.
            count = len(ended.lengths) if type(ended.returns) is np.ndarray else 1
            self._count += count * _INFO_WEIGHT if type(ended.infos) is list else count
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

    def snapshot(self) -> Iterable[Ended]:
        """Return the episodes until now."""
        with self._lock:
            if self._keep is not None and self._count:
                self._settle()
            return _Snapshot(self._file, self._blocks + self._recent)

    def _settle(self) -> None:
        self._blocks.append(joined(self._recent))
        self._recent, self._count = [], 0
        if self._keep is not None:
            self._keep_newest(self._keep)
        elif self._file is not None or len(self._blocks) >= _BLOCKS_IN_MEMORY or type(self._blocks[-1].infos) is list:
            # What cannot be written stays in memory.
            with contextlib.suppress(OSError, TypeError, pickle.PicklingError):
                self._file = self._file or _File()
                while self._blocks:
                    self._file.append(self._blocks[0])
                    del self._blocks[0]

    def _keep_newest(self, keep: int) -> None:
        all_kept, self._blocks = joined(self._blocks), []
        start = max(0, len(all_kept.lengths) - keep)
        if start < len(all_kept.lengths):
            self._blocks.append(Ended._make(None if column is None else column[start:] for column in all_kept))


class Totals:
    """The sum of many calls' counters."""

    def __init__(self, keep: int | None, reward_metric: Callable[[Any], Any]) -> None:
        self._counters = Counters()
        self._log, self._sums = EpisodeLog(keep), RunningSums(reward_metric)

    def add(self, counters: Counters) -> None:
        self._counters.add(counters)
        for ended in counters.ended:
            self._log.add(ended)
            self._sums.add(ended)

    def restore(self, counters: Counters) -> None:
        """Go on from what `snapshot` gave, in totals that are new."""
        self.add(counters)
        if counters.summaries and counters.summaries["length"].count != self._sums.summaries()["length"].count:
            self._sums.restore(counters.summaries)  # Only the newest episodes were kept.

    def snapshot(self) -> Counters:
        return replace(self._counters, ended=self._log.snapshot(), summaries=self._sums.summaries())
