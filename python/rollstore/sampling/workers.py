"""Gives each DataLoader worker and distributed rank its own random stream, and its part of each pass.

None of this imports torch: a process that has not imported it is neither a worker nor a rank.
"""

import fcntl
import os
import secrets
import sys
from collections import Counter
from functools import cache
from multiprocessing import context, reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore import _core
from rollstore.sampling.state import Position, tell
from rollstore.storage.scratch import anonymous_file


def join_ranks(core: _core.Sampler) -> None:
    """Have `core` draw as this process's rank, if there are several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return
    stream, position = tell(core)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if ranks > 1 and (stream.rank, stream.ranks) != (rank, ranks):
        # Ranks must agree on the seed that splits a pass, and often have their own. That only shuffles their part.
        if stream.ranks == 1:
            stream = stream._replace(seed=0, salt=stream.seed)
        core.seek((stream._replace(rank=rank, ranks=ranks), position))


def fresh_pass(core: _core.Sampler) -> int:
    """The number of the first pass from which `core` has drawn nothing."""
    position = tell(core)[1]
    return position.passes + bool(position.batches)


def join_workers(core: _core.Sampler, info: Any, number: int) -> None:
    """Have `core` start pass `number` as the DataLoader worker that `info` describes."""
    core.seek((tell(core)[0]._replace(worker=info.id, workers=info.num_workers), Position(passes=number)))


def worker() -> Any:
    """torch's description of this DataLoader worker, or None."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def declare_iterable(cls: type) -> None:
    """Have DataLoader take `cls` for an IterableDataset."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(cls)


class Epochs:
    """Numbers the epochs of a sampler's DataLoader workers.

    Workers start each epoch from a copy of their parent's sampler, which never moves, and torch's own seed for them
    depends on its global generator. So each worker signs a nameless file that all share, and finds its epoch there.
    """

    def __init__(self, register: "_Register | None" = None, sampler: int | None = None) -> None:
        self._register = register or _register_of(os.getpid())
        self._sampler = secrets.randbits(63) if sampler is None else sampler

    def __reduce__(self) -> tuple[Any, ...]:
        return Epochs, () if context.get_spawning_popen() is None else (self._register, self._sampler)

    def begin(self, info: Any) -> int:
        """The number of the epoch that this worker is starting. All workers of one epoch get the same."""
        base_seed = (info.seed - info.id) % 2**63
        entries = self._register.sign(self._sampler, base_seed, info.id)
        # Persistent workers keep their base seed, so an epoch is a base seed and how often a worker has signed with it.
        signed: Counter[tuple[int, int]] = Counter()
        epochs: dict[tuple[int, int], int] = {}
        for _, seed, number in entries[entries[:, 0] == self._sampler].tolist():
            signed[seed, number] += 1
            epochs.setdefault((seed, signed[seed, number]), len(epochs))
        return epochs[base_seed, signed[base_seed, info.id]]


class _Register:
    """The shared file. It is one object for all samplers, because a spawn takes each descriptor only once."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __getstate__(self) -> Any:
        return reduction.DupFd(self._descriptor)

    def __setstate__(self, duplicate: Any) -> None:
        self._descriptor = duplicate.detach()

    def sign(self, sampler: int, seed: int, worker: int) -> NDArray[np.int64]:
        """Add an entry, and return all so far."""
        entry = np.array([sampler, seed, worker], np.int64)
        os.write(self._descriptor, entry.tobytes())
        size = os.fstat(self._descriptor).st_size // entry.nbytes * entry.nbytes
        return np.frombuffer(os.pread(self._descriptor, size, 0), np.int64).reshape(-1, len(entry))


@cache
def _register_of(_pid: int) -> _Register:
    with anonymous_file() as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        return _Register(os.dup(file.fileno()))
