"""Where each epoch of a DataLoader's workers begins.

Workers start from a copy of their parent's sampler, which their batches never move, and persistent ones never get
another. torch's own seed for them depends on its global generator. So all copies write what they do into one nameless
file, and each works out the same beginning from it.
"""

import os
import secrets
import struct
import sys
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from multiprocessing import parent_process
from typing import Any, NamedTuple

from rollstore import system

# The sampler, the process that iterates, the event, the moves that the writer knows of, a checksum of steps, the
# loader's seed, its number of workers, the worker, and a start.
_ENTRY = struct.Struct("15Q")


def worker_info() -> Any:
    """torch's description of this DataLoader worker, or None."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def owner() -> int:
    """The process that the batches are for."""
    parent = parent_process() if worker_info() else None
    return (parent and parent.pid) or os.getpid()


class Start(NamedTuple):
    """The place of an epoch's first batch, and its stream."""

    passes: int
    batches: int
    taken: int
    seed: int
    salt: int
    rank: int
    ranks: int

    def next_pass(self) -> "Start":
        return self._replace(passes=(self.passes + 1) % 2**64, batches=0, taken=0)

    def same_pass(self) -> "Start":
        return self._replace(batches=0, taken=0)


@dataclass
class Epoch:
    """An epoch that workers have begun.

    Attributes:
        seed: The loader's, from which its workers' count.
        running: The workers that have not finished it.
        checksum: Of the steps of its pass over a buffer, as the first worker to look found them.
    """

    start: Start
    seed: int
    running: int
    checksum: int | None = None


_NOWHERE = Start(0, 0, 0, 0, 0, 0, 0)


class _Event(IntEnum):
    MOVE = 0
    BEGIN = 1
    END = 2
    STEPS = 3


class Epochs:
    """One copy's reading of what all copies of a sampler have written."""

    def __init__(self) -> None:
        self._file, self._sampler = _file_of(os.getpid()), secrets.randbits(64)
        self._read = self._size()
        self._forget(os.getpid())

    def _forget(self, owner: int) -> None:
        """A copy that another process iterates has epochs of its own."""
        self._owner = owner
        # The moves in the file, and those that this copy's own place comes after.
        self._moves = self._known_moves = 0
        self._next: Start | None = None
        # Persistent workers keep their seed, so an epoch is known by how often a worker has begun one with it.
        self._begun: Counter[tuple[int, int, int]] = Counter()
        self._epochs: dict[tuple[int, int, int], Epoch] = {}
        # The last epoch, unless the sampler has been moved since.
        self.latest: Epoch | None = None

    def move(self, start: Start) -> None:
        """The next epoch is to begin here, wherever the last one was."""
        self._write(_Event.MOVE, start)
        self._known_moves = self._moves

    def begin(self, own: Start) -> Start:
        """The start of the epoch that this worker is beginning. `own` is where its copy was made."""
        who = self._write(_Event.BEGIN, own)
        return self._epochs[self._key(*who)].start

    def agree(self, checksum: int) -> bool:
        """Whether the steps that this worker has for its epoch are those that the other workers have."""
        who = self._write(_Event.STEPS, checksum=checksum)
        return self._epochs[self._key(*who)].checksum == checksum

    def _key(self, seed: int, workers: int, number: int) -> tuple[int, int, int]:
        """Of the epoch that a worker last began."""
        return seed, workers, self._begun[seed, workers, number]

    def end(self) -> None:
        self._write(_Event.END)

    def has_had_workers(self) -> bool:
        return bool(self._epochs)

    def follow(self, own: Start) -> Start:
        """Where the next epoch would begin."""
        self._catch_up()
        start, self._known_moves = self._later(own, self._known_moves), self._moves
        return start

    def _later(self, own: Start, known_moves: int) -> Start:
        if self._next is None or (known_moves == self._moves and own[:2] >= self._next[:2]):
            return own
        return self._next

    def _write(self, event: _Event, start: Start = _NOWHERE, checksum: int = 0) -> tuple[int, int, int]:
        self._catch_up()
        worker = worker_info()
        who = (0, 0, 0) if worker is None else ((worker.seed - worker.id) % 2**64, worker.num_workers, worker.id)
        self._file.append(_ENTRY.pack(self._sampler, self._owner, event, self._known_moves, checksum, *who, *start))
        self._catch_up()
        return who

    def _size(self) -> int:
        return os.fstat(self._file.descriptor).st_size // _ENTRY.size * _ENTRY.size

    def _catch_up(self) -> None:
        if self._owner != owner():
            self._forget(owner())
        entries = system.read_at(self._file.descriptor, self._size() - self._read, self._read)
        self._read += len(entries)
        for sampler, pid, event, known_moves, checksum, seed, workers, number, *start in _ENTRY.iter_unpack(entries):
            if (sampler, pid) != (self._sampler, self._owner):
                continue
            if event == _Event.MOVE:
                self._moves, self._next, self.latest = self._moves + 1, Start(*start), None
                continue
            if event == _Event.BEGIN:
                self._begun[seed, workers, number] += 1
            key = self._key(seed, workers, number)
            epoch = self._epochs.get(key)
            if epoch is None:
                if event == _Event.BEGIN:
                    self.latest = self._epochs[key] = Epoch(self._later(Start(*start), known_moves), seed, workers)
                    self._next = self.latest.start.next_pass()
            elif event == _Event.END:
                epoch.running -= 1
            elif event == _Event.STEPS and epoch.checksum is None:
                epoch.checksum = checksum


@cache
def _file_of(_pid: int) -> system.AppendFile:
    """One for all samplers, because a spawn takes each descriptor only once."""
    return system.AppendFile()
