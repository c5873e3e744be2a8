"""Which of several DataLoader workers and distributed ranks this process is, and which epoch it is in.

None of this imports torch: a process that has not imported it is neither a worker nor a rank.
"""

import fcntl
import os
import sys
import tempfile
from collections import Counter
from functools import cache
from multiprocessing import context, reduction
from typing import Any

import numpy as np


def rank() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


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

    def __init__(self, descriptor: int | None = None, sampler: int | None = None) -> None:
        self._descriptor = _shared_file(os.getpid()).fileno() if descriptor is None else descriptor
        self._sampler = int.from_bytes(os.urandom(7), "little") if sampler is None else sampler

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return Epochs, ()
        return _inherit, (reduction.DupFd(self._descriptor), self._sampler)

    def begin(self, info: Any) -> int:
        """The number of the epoch that this worker is starting. All workers of one epoch get the same."""
        base_seed = (info.seed - info.id) % 2**63
        os.write(self._descriptor, np.array([self._sampler, base_seed, info.id], np.int64).tobytes())
        size = os.fstat(self._descriptor).st_size // 24 * 24
        entries = np.frombuffer(os.pread(self._descriptor, size, 0), np.int64).reshape(-1, 3)
        # Persistent workers keep their base seed, so an epoch is a base seed and how often a worker has signed with it.
        signed: Counter[tuple[int, int]] = Counter()
        epochs: dict[tuple[int, int], int] = {}
        for _, seed, number in entries[entries[:, 0] == self._sampler].tolist():
            signed[seed, number] += 1
            epochs.setdefault((seed, signed[seed, number]), len(epochs))
        return epochs[base_seed, signed[base_seed, info.id]]


@cache
def _shared_file(_pid: int) -> Any:
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It is open for as long as the process lives.
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def _inherit(duplicate: Any, sampler: int) -> Epochs:
    return Epochs(duplicate.detach(), sampler)
