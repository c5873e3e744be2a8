"""Which batches this copy of a sampler draws, as one of several ranks or DataLoader workers.

Ranks divide the steps of a pass. Workers divide a rank's batches: each takes every so manyth, so that the loader gives
them in the order that they have without workers. None of this imports torch: a process that has not imported it is
neither a worker nor a rank.
"""

import os
import secrets
import sys
import warnings
from multiprocessing import context
from typing import Any

from rollstore import _core
from rollstore.sampling.epochs import Epochs as Epochs  # Samplers that the first release pickled look for it here.
from rollstore.sampling.epochs import Start, owner, worker_info
from rollstore.sampling.options import Options
from rollstore.sampling.state import Position, Stream, tell


def declare_iterable(cls: type) -> None:
    """Have DataLoader take `cls` for an IterableDataset."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(cls)


class Part:
    """Moves a sampler's core to this process's part of its batches."""

    def __init__(self, options: Options, seed: int | None, is_split: bool) -> None:
        self._options, self._seed, self._is_split = options, seed, is_split
        self._epochs, self._pid = Epochs(), os.getpid()
        # A spawned process is in no process group, and has the rank of its parent.
        self._rank = (0, 1)
        # In a worker: where its copy was made, and whether it has been moved since its last epoch began.
        self._origin: Start | None = None
        self._is_placed = False
        # A place that was given as a batch's number, which means the same with any number of ranks.
        self._sought: Position | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        inherited = {"_epochs": self._epochs, "_pid": self._pid, "_rank": self._own_rank()}
        state = None if context.get_spawning_popen() is None else inherited
        return Part, (self._options, self._seed, self._is_split), state

    def _own_rank(self) -> tuple[int, int]:
        distributed = sys.modules.get("torch.distributed")
        if self._is_split and distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._rank

    def join_ranks(self, core: _core.Sampler) -> None:
        """Have `core` draw as this process's rank, whichever rank it last drew as."""
        stream, position = tell(core)
        rank, ranks = self._own_rank()
        if (stream.rank, stream.ranks) == (rank, ranks) or (ranks == 1 and not self._options.has_passes):
            return
        own = stream.seed if stream.ranks == 1 else stream.salt
        is_begun = position.taken > 0 and position != self._sought
        if is_begun and stream.ranks != ranks:
            warnings.warn(
                f"pass {position.passes} was begun by {stream.ranks} ranks and now there are {ranks}, so it begins "
                "again. sampler.seek(epoch, batch) goes to any batch of it",
                stacklevel=5,
            )
            position = Position(passes=position.passes)
        elif is_begun and own != self._seed:
            warnings.warn(
                f"rank {rank} goes on in the middle of a pass from the state of rank {stream.rank}, which is exact "
                "only if all ranks had one seed: give them one, or load each rank's own state",
                stacklevel=5,
            )
            own = own if self._seed is None else self._seed
        # Ranks must agree on the seed that splits a pass, and often have their own. That only shuffles their part.
        seeds = (own, 0) if ranks == 1 else (0, own)
        core.seek((Stream(*seeds, rank, ranks, stream.workers), position))

    def follow_workers(self, core: _core.Sampler) -> bool:
        """Move on by the epochs that workers have begun. Returns whether they have left the last one unfinished."""
        if worker_info():
            return False
        own = _start_of(core)
        start, is_unfinished = self._epochs.follow(own)
        if start != own:
            _go_to(core, start)
        return is_unfinished

    def arrive(self, core: _core.Sampler) -> None:
        """Before the first draw in a process or after a move, and before each epoch."""
        info, (stream, position) = worker_info(), tell(core)
        if self._pid != owner() and self._seed is None and not position.taken:
            # Copies of a sampler without a seed part here, but the workers of one copy stay together.
            seed = hash((stream.seed, stream.salt, owner())) % 2**64 if info else secrets.randbits(64)
            core.seek((stream._replace(**{"salt" if stream.ranks > 1 else "seed": seed}), position))
        begins, self._pid, self._is_placed = info and not self._is_placed, owner(), False
        if begins:
            self._origin = self._origin or _start_of(core)
            _go_to(core, self._epochs.begin(self._origin))
        self.follow_workers(core)
        self.join_ranks(core)
        stream, position = tell(core)
        if info and stream.workers != info.num_workers:
            turn = self._position(position.passes, position.batches + info.id)
            core.seek((stream._replace(workers=info.num_workers), turn))

    def finish(self, core: _core.Sampler) -> None:
        """After the last batch of an epoch."""
        if worker_info():
            self._epochs.end(_start_of(core))
        elif self._epochs.has_had_workers():
            self._epochs.move(_start_of(core))

    def seek(self, core: _core.Sampler, passes: int, batches: int) -> None:
        self._sought = self._position(passes, batches)
        core.seek((tell(core)[0]._replace(workers=1), self._sought))
        self.moved(core)

    def moved(self, core: _core.Sampler, passes: int | None = None) -> None:
        """After `core` was sent somewhere, which is where the next epoch begins.

        A worker is within that epoch already. If it has been through all its batches, `passes` says of which pass.
        """
        start, self._pid = _start_of(core), owner()
        if not worker_info():
            self._epochs.move(start)
            return
        self._origin, self._is_placed = start._replace(passes=0, batches=0, taken=0), passes is None
        self._epochs.move(start._replace(passes=start.passes if passes is None else passes).next_pass())

    def _position(self, passes: int, batches: int) -> Position:
        return Position(batches, passes, batches * self._options.batch_size if self._options.has_passes else 0)


def _start_of(core: _core.Sampler) -> Start:
    stream, position = tell(core)
    return Start(position.passes, position.batches, position.taken, *stream[:4])


def _go_to(core: _core.Sampler, start: Start) -> None:
    core.seek((Stream(*start[3:], workers=1), Position(start.batches, start.passes, start.taken)))
