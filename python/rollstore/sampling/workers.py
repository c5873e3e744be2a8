"""Which batches this copy of a sampler draws, as one of several ranks or DataLoader workers.

Ranks divide the steps of a pass. Workers divide a rank's batches: they take turns, so that the loader gives them in the
order that they have without workers. None of this imports torch: a process that has not imported it is neither a worker
nor a rank.
"""

import os
import secrets
import sys
import zlib
from multiprocessing import context
from typing import Any, Literal

from rollstore import _core
from rollstore.sampling import loaders
from rollstore.sampling.epochs import Epoch, Epochs, Start, owner, worker_info
from rollstore.sampling.options import Options
from rollstore.sampling.orders import Prioritized
from rollstore.sampling.state import Place, Position, Stream, tell

Mover = Literal["seek", "state", "copy"]


def declare_iterable(cls: type) -> None:
    """Have DataLoader take `cls` for an IterableDataset."""
    data = sys.modules.get("torch.utils.data")
    if data:
        data.IterableDataset.register(cls)


def is_spawning() -> bool:
    """Whether what is being pickled is for a new process."""
    return context.get_spawning_popen() is not None


class Part:
    """Moves a sampler's core to this process's part of its batches."""

    def __init__(self, options: Options, seed: int | None, distributed: bool, has_buffer: bool) -> None:
        self._options, self._seed, self._distributed, self._has_buffer = options, seed, distributed, has_buffer
        # A buffer is usually one rank's own, so a pass takes all of it.
        self._is_split = distributed and not (has_buffer and options.has_passes)
        self._epochs, self._pid = Epochs(), os.getpid()
        # A spawned process is in no process group, and has the rank of its parent.
        self._rank = (0, 1)
        # In a worker: where its copy was made, and whether it has been moved since its last epoch began.
        self._origin: Start | None = None
        self._is_placed = False
        # Where the core was last sent, and by what.
        self._sent: tuple[Position, Mover] | None = None
        # The pass in which a loader without workers last began an epoch.
        self._loaders_pass: int | None = None
        # The loop of the last loader that fetched ahead of it, if the loader counts this sampler's batches.
        self._loop: loaders.Loop | None = None
        # Where Accelerate last began an epoch without workers.
        self._accelerates_start: Start | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self._options, self._seed, self._distributed, self._has_buffer)
        if not is_spawning():
            return Part, arguments
        inherited: dict[str, Any] = {"_rank": self.own_rank()}
        inherited |= {name: getattr(self, name) for name in ("_epochs", "_pid", "_is_split", "_sent", "_loaders_pass")}
        return Part, arguments, inherited

    def own_rank(self) -> tuple[int, int]:
        """Which of how many parts of the batches is this process's."""
        self._leave_split_to_accelerate()
        distributed = sys.modules.get("torch.distributed")
        if self._is_split and distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._rank

    def _leave_split_to_accelerate(self) -> None:
        """Accelerate divides the batches among the ranks itself, so from then on the sampler gives them all."""
        if loaders.is_sharded() and self._options.has_passes and (self._distributed or self._seed is None):
            raise ValueError(
                "with dispatch_batches=False, Accelerate needs the same pass on every rank: give the sampler "
                "distributed=False, and one seed on all ranks"
            )
        if not loaders.is_dispatched():
            return
        if isinstance(self._options.order, Prioritized):
            raise ValueError(
                "Accelerate draws all batches on the first rank, which update_priorities on the others would never "
                "reach: leave this sampler out of accelerator.prepare, and call sample() on each rank"
            )
        if self._has_buffer and self._distributed:
            raise ValueError(
                "Accelerate draws all batches on the first rank, so the other ranks' buffers would never be read: "
                "leave this sampler out of accelerator.prepare, or pass distributed=False if the first has all steps"
            )
        self._is_split = False

    def _mover(self, start: Start) -> Mover | None:
        """What sent the core to `start`, or None if it got there by drawing."""
        if self._sent is None or self._sent[0] != _place_of(start)[1]:
            return None
        return self._sent[1]

    def _as_own_rank(self, start: Start) -> Start:
        """The same place for this process's rank, whichever rank it is of."""
        rank, ranks = self.own_rank()
        if (start.rank, start.ranks) == (rank, ranks) or (ranks == 1 and not self._options.has_passes):
            return start
        own = start.seed if start.ranks == 1 else start.salt
        is_begun = start.taken > 0 and self._mover(start) != "seek"
        if start.ranks == ranks:
            if is_begun and own != self._seed:
                raise ValueError(
                    f"state: rank {rank} cannot go on in the middle of a pass from the state of rank {start.rank}, "
                    "whose seed it does not have. Load each rank's own state, or give all ranks one seed. "
                    f"sampler.seek({start.passes}) begins that pass again"
                )
            if self._seed is not None:
                own = self._seed
        elif is_begun:
            if self._mover(start) == "state":
                raise ValueError(
                    f"state: its pass was begun by {start.ranks} ranks, and now there are {ranks}. "
                    f"sampler.seek({start.passes}) begins that pass again"
                )
            start = start.same_pass()
        if ranks == 1:
            return start._replace(seed=own, salt=0, rank=rank, ranks=ranks)
        # Ranks must agree on the seed that splits a pass, and often have their own. That only shuffles their part.
        return start._replace(seed=0, salt=own, rank=rank, ranks=ranks)

    def join_ranks(self, core: _core.Sampler) -> None:
        """Have `core` draw as this process's rank."""
        start = _start_of(core)
        joined = self._as_own_rank(start)
        if joined != start:
            core.seek(_place_of(joined, tell(core)[0].workers))

    def follow_workers(self, core: _core.Sampler) -> None:
        """Move on by the epochs that workers have begun."""
        if not worker_info():
            _go_to(core, self._epochs.follow(_start_of(core)))

    def arrive(self, core: _core.Sampler, *, for_loader: bool = False) -> None:
        """Before the first draw in a process or after a move, and before each epoch."""
        info, (stream, position) = worker_info(), tell(core)
        if info and isinstance(self._options.order, Prioritized):
            raise ValueError(
                "a DataLoader worker draws from its own copy of the priorities, which update_priorities in the "
                "main process never reaches: use num_workers=0, or call sample() there"
            )
        if self._pid != owner() and self._seed is None and not position.taken:
            # Copies of a sampler without a seed part here, but the workers of one copy stay together.
            seed = hash((stream.seed, stream.salt, owner())) % 2**64 if info else secrets.randbits(64)
            core.seek((stream._replace(**{"salt" if stream.ranks > 1 else "seed": seed}), position))
        self._pid = owner()
        if info:
            self._take_turns(core, info)
            return
        self.follow_workers(core)
        self.join_ranks(core)
        if for_loader:
            start = self._whole_pass(_start_of(core))
            _go_to(core, start)
            self._loaders_pass = start.passes

    def _whole_pass(self, start: Start) -> Start:
        """Where a loader's epoch begins: not within a pass that was left early, unless the sampler was sent there."""
        if not start.taken or self._mover(start):
            return start
        # A look at a batch, perhaps on one rank alone, must not put the ranks into different passes.
        is_look = start.passes != self._loaders_pass or (start.ranks > 1 and start.batches == 1)
        return start.same_pass() if is_look else start.next_pass()

    def _take_turns(self, core: _core.Sampler, worker: Any) -> None:
        begins, self._is_placed = not self._is_placed, False
        if begins:
            self._origin = self._origin or self._whole_pass(_start_of(core))
            core.seek(_place_of(self._epochs.begin(self._origin)))
        self.join_ranks(core)
        stream, position = tell(core)
        if stream.workers != worker.num_workers:
            turn = self._position(position.passes, position.batches + worker.id)
            core.seek((stream._replace(workers=worker.num_workers), turn))
        if begins and self._has_buffer and self._options.has_passes:
            steps = core.pass_steps()
            core.set_pass_steps(steps)
            if not self._epochs.agree(zlib.crc32(steps.data)):
                raise RuntimeError(
                    "the buffer was written while DataLoader workers began a pass over it, so they would repeat some "
                    "steps and miss others: use num_workers=1, or prefetch= in place of workers"
                )

    def finish(self, core: _core.Sampler) -> None:
        """After the last batch of an epoch."""
        if worker_info():
            self._epochs.end()
        elif self._epochs.has_had_workers():
            self._epochs.move(_start_of(core))

    def seek(self, core: _core.Sampler, passes: int, batches: int) -> None:
        self.follow_workers(core)
        stream, position = tell(core)
        is_random = self._seed is None and self._options.order in ("epoch", "blocks")
        if batches and is_random and position == Position() and self._sent is None:
            raise ValueError(
                "seek: without a seed this sampler has shuffled anew, so the rest of the pass would repeat some steps "
                "of an earlier run and miss others. Give both runs one seed, or load the earlier state_dict first"
            )
        core.seek((stream._replace(workers=1), self._position(passes, batches)))
        self.moved(core, "seek")

    def moved(self, core: _core.Sampler, mover: Mover, passes: int | None = None) -> None:
        """After `core` was sent somewhere, which is where the next epoch begins.

        A worker is within that epoch already. If it has been through all its batches, `passes` says of which pass.
        """
        self._pid, self._sent, self._accelerates_start = owner(), (tell(core)[1], mover), None
        if worker_info():
            start = _start_of(core)
            self._origin, self._is_placed = start._replace(passes=0, batches=0, taken=0), passes is None
            self._epochs.move(start._replace(passes=start.passes if passes is None else passes).next_pass())
            return
        if self._epochs.has_had_workers():  # Persistent ones do not learn what moved the core.
            self.join_ranks(core)
        self._epochs.move(_start_of(core))

    def copied(self, core: _core.Sampler) -> None:
        """After `core` was unpickled. A pickle may be a checkpoint, so a loader goes on from its place."""
        self._sent = tell(core)[1], "copy"

    def watch_workers(self, loop: loaders.Loop) -> None:
        """A loader that counts this sampler's batches is starting its workers."""
        self._loop = loop
        if loaders.is_dispatched():
            self._is_split = False

    def watch_accelerate(self, core: _core.Sampler, loop: loaders.Loop | None) -> None:
        """Accelerate begins an epoch without workers. There is a `loop` if its loader counts this sampler's batches."""
        self._loop, self._accelerates_start = loop, _start_of(core)

    def place_of_loop(self, core: _core.Sampler) -> Place:
        """The place after the last batch that has reached the training loop."""
        if worker_info() or loaders.accelerate_loader() is not None:  # A StatefulDataLoader asks, and keeps count.
            return tell(core)
        self.follow_workers(core)
        if self._epochs.latest is not None:
            return self._place_behind_workers(core, self._epochs.latest)
        if self._accelerates_start is not None:
            return self._place_behind_accelerate(core, self._accelerates_start)
        return tell(core)

    def _place_behind_workers(self, core: _core.Sampler, epoch: Epoch) -> Place:
        loop, following = self._loop, epoch.start.next_pass()
        has_drawn_since = _start_of(core)[:2] != following[:2]
        if loop is None or loop.seed != epoch.seed:
            if epoch.running > 0 and self._options.has_passes and not has_drawn_since:
                raise _unknown_place()
            return tell(core)
        reached = self._after(core, self._as_own_rank(epoch.start), loop.seen)
        if reached.passes == following.passes or (has_drawn_since and loop.is_left):
            return tell(core)
        if self._has_buffer and reached.taken and zlib.crc32(core.pass_steps().data) != epoch.checksum:
            raise _unknown_place()
        return _place_of(reached)

    def _place_behind_accelerate(self, core: _core.Sampler, start: Start) -> Place:
        own = _start_of(core)
        if self._loop is None:
            if own.taken and own.passes == start.passes and own != start:
                raise _unknown_place()
        elif own == self._after(core, start, self._loop.fetched):
            return _place_of(self._after(core, start, self._loop.seen))
        return tell(core)

    def _after(self, core: _core.Sampler, start: Start, count: int) -> Start:
        """The place `count` batches after `start`, which are of one epoch."""
        position = self._position(start.passes, start.batches + count)
        length = core.pass_length(start.ranks)
        if length is not None and position.batches >= length:
            return start.next_pass()
        return start._replace(batches=position.batches, taken=position.taken)

    def _position(self, passes: int, batches: int) -> Position:
        return Position(batches, passes, batches * self._options.batch_size if self._options.has_passes else 0)


def _unknown_place() -> RuntimeError:
    return RuntimeError(
        "state_dict: a DataLoader is in the middle of a pass, and the sampler cannot tell how far the loop is. Take "
        "the state after the epoch, use torchdata's StatefulDataLoader, or keep count and resume with "
        "sampler.seek(epoch, batch)"
    )


def _start_of(core: _core.Sampler) -> Start:
    stream, position = tell(core)
    return Start(position.passes, position.batches, position.taken, *stream[:4])


def _place_of(start: Start, workers: int = 1) -> Place:
    return Stream(*start[3:], workers), Position(start.batches, start.passes, start.taken)


def _go_to(core: _core.Sampler, start: Start) -> None:
    """Staying in place keeps what was gathered ahead."""
    if start != _start_of(core):
        core.seek(_place_of(start))
