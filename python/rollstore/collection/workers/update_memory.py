"""The shared memory through which weights reach local workers. One copy of an update serves all workers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rollstore import system
from rollstore.collection.workers.mirror import Buffers

_ALIGNMENT = 64
_MOST_IN_USE = 3  # Workers that lag further get their updates through the connection, which holds the learner back.
Stored = list[slice] | Buffers


@dataclass
class _Region:
    start: int
    size: int
    version: int


class UpdateMemory:
    """The learner's end. A region is written again only after every worker is done with the update in it."""

    def __init__(self) -> None:
        self._file = system.anonymous_file()
        self._memory = np.zeros(0, np.uint8)
        self._regions: list[_Region] = []

    def fileno(self) -> int:
        return self._file.fileno()

    def store(self, version: int, buffers: Buffers, done: int) -> Stored:
        """Return what `UpdateReader.read` takes. The workers are `done` with the updates up to that version."""
        if sum(region.version > done for region in self._regions) >= _MOST_IN_USE:
            return buffers
        sizes = [-(-len(buffer) // _ALIGNMENT) * _ALIGNMENT for buffer in buffers]
        region = self._free_region(sum(sizes), done)
        region.version = version

        places, start = [], region.start
        for buffer, size in zip(buffers, sizes, strict=True):
            places.append(slice(start, start + len(buffer)))
            self._memory[places[-1]] = buffer
            start += size
        return places

    def _free_region(self, size: int, done: int) -> _Region:
        for region in self._regions:
            if region.version <= done and region.size >= size:
                return region
        # Sizes are powers of two, so that a policy that grows leaves few regions behind. Untouched pages cost nothing.
        region = _Region(len(self._memory), max(1 << 16, 1 << (size - 1).bit_length()), 0)
        self._memory = np.frombuffer(system.map_file(self.fileno(), region.start + region.size), np.uint8)
        self._regions.append(region)
        return region

    def __del__(self) -> None:
        self._file.close()


class UpdateReader:
    """A worker's end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory = np.zeros(0, np.uint8)

    def read(self, stored: Stored) -> Buffers:
        buffers = []
        for place in stored:
            if not isinstance(place, slice):
                buffers.append(place)
                continue
            if place.stop > len(self._memory):
                self._memory = np.frombuffer(system.map_file(self._descriptor, place.stop), np.uint8)
            buffers.append(self._memory[place])
        return buffers
