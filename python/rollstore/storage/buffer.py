"""The replay buffer."""

from __future__ import annotations

import functools
import json
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core, system
from rollstore.arguments import flag, names
from rollstore.errors import NothingToSample
from rollstore.storage import folder
from rollstore.storage.codecs import Jpeg, Video
from rollstore.storage.folder import PathLike
from rollstore.storage.ring import Handle, Ring, RingTarget
from rollstore.storage.schema import Dtypes, Extras, Schema
from rollstore.storage.scratch import scratch_folder
from rollstore.storage.sharing import Shared, is_starting_process
from rollstore.storage.source import Array, Source, Steps, position_in, read_only
from rollstore.storage.target import check_num_envs
from rollstore.storage.updates import checked_update

if TYPE_CHECKING:
    import torch
    from gymnasium import Space


class ReplayBuffer(RingTarget, Source, Shared):
    """A ring buffer of the newest steps, in shared memory, in a file, or on a torch device.

    Each observation is stored once, and each episode's final one is kept. `len(buffer)` is the number of steps that it
    holds. [Other processes](buffers.md#threads-and-processes) that are given it share the same steps. To keep them, use
    `save`: `pickle` and `copy` refuse.

    Args:
        capacity: The number of observations, split equally among the envs. An episode of T steps takes T + 1. Capacity
            that was never written takes no memory.
        observation_space: One env's observation space. See [Spaces and values](datasets.md#spaces-and-values).
        action_space: One env's action space.
        num_envs: With None, `add` takes one step a call. With a number, it takes a leading axis with a step for each
            env. Each env has its own lane of the ring, so envs need not keep pace.
        extras: Further fields of each step, by name: a Gymnasium space or `(shape, dtype)`, as in
            `{"log_prob": ((), "float32")}`.
        reward_shape: The shape of one step's reward: `(agents,)` for several agents.
        dtypes: Narrower dtypes to store fields in, such as `{"obs": "float32"}`.
        path: Keep the buffer [in this file](buffers.md#in-a-file). It may then exceed memory, survives a kill, and
            opens again with the same arguments.
        compress: Store fields of 1 KiB and more with [lossless LZ4](datasets.md#lz4). Only the bytes in use take
            memory. JPEG and video are not available in a buffer.
        mutable: The extras that `update` may rewrite, such as a recurrent state.
        device: Keep the values [on this torch device](buffers.md#on-a-device), to add and sample tensors there. By
            default they are in the host's shared memory.
        recover: Open the file at `path` even if it was open [at a power loss](buffers.md#after-a-power-loss).

    Attributes:
        num_envs: As it was given.

    Raises:
        MemoryError: The buffer is larger than the machine's or the container's memory. With `compress`, `add` raises
            this as soon as the steps until then show it.
    """

    _is_on_host = True

    def __init__(
        self,
        capacity: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        num_envs: int | None = None,
        extras: Extras = None,
        reward_shape: Sequence[int] = (),
        dtypes: Dtypes = None,
        path: PathLike | None = None,
        compress: bool = False,
        mutable: Sequence[str] = (),
        device: torch.device | str | int | None = None,
        recover: bool = False,
    ) -> None:
        # 1e6 is how many people write a million.
        if not isinstance(capacity, int | float | np.integer) or not 0 < capacity < 2**63 or capacity % 1:
            raise ValueError(f"capacity: expected a positive whole number, got {capacity!r}")
        schema = Schema.make(observation_space, action_space, extras, reward_shape, dtypes)
        if isinstance(compress, Jpeg | Video | Mapping):
            raise TypeError(
                f"compress: a buffer is stored without loss, so expected True or False, got {compress!r:.80}"
            )
        storage = flag("compress", compress), sorted(names("mutable", mutable))
        if flag("recover", recover):
            _recover(path)
        self._create(path, schema.about, int(capacity), check_num_envs(num_envs), *storage, device)

    def _create(self, path: PathLike | None, *arguments: Any) -> None:
        if arguments[-1] is not None and self._is_on_host:
            # So that the `add` of every other buffer stays a native method.
            self.__class__ = _on_device(type(self))  # type: ignore[arg-type]  # A class is hashable.
            return self._create(path, *arguments)
        file = None if path is None else folder.locate(path)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        ring = Ring(file, secrets.randbits(64), *arguments)
        source = ring.open(attach=False)
        address, uid = source.address()
        self._start(ring._replace(path=Path(address), uid=uid), source, file)

    def _start(self, ring: Ring, source: _core.Source, path: Path | None) -> None:
        self._attach(ring, source, None)
        self._path = path
        self._draw_hooks: list[Callable[[int, float], None]] = []
        self._close_hooks: list[Callable[[], None]] = []
        _LIVE.add(self)
        self._table: tuple[object, dict[str, Array]] = (None, {})

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is None and not is_starting_process():
            raise TypeError(
                "a pickle of a ReplayBuffer would hold no steps: use buffer.save(path) to keep them. To share them, "
                "pass the buffer through multiprocessing, or pickle buffer.handle(envs) or a buffer with a path="
            )
        return self._reduce_to_address()

    def _reduce_to_address(self) -> tuple[Any, ...]:
        return ReplayBuffer.__new__, (type(self),), (self._ring, self._path)

    def __setstate__(self, state: tuple[Ring, Path | None]) -> None:
        self._start(state[0], state[0].open(attach=True), state[1])

    def __copy__(self) -> NoReturn:
        raise TypeError("a copy of a ReplayBuffer would share its steps: use buffer.save(path) to keep them")

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__copy__()

    @property
    def capacity(self) -> int:
        """The number of observations that it can hold."""
        return self._ring.capacity

    @property
    def path(self) -> Path | None:
        """The file that it lives in, if any."""
        return self._path

    @property
    def device(self) -> torch.device | None:
        """The device that it was made with, if any."""
        return None

    def handle(self, envs: ArrayLike) -> Handle:
        """Return a picklable writer for some envs. Make one for each thread or process that adds steps.

        Args:
            envs: The envs' numbers. The handle's steps have a leading axis of `len(envs)`.
        """
        if np.size(envs) == 0:
            raise ValueError("envs: expected at least one env, got none")
        handle = self._new_handle()
        handle._attach(self._ring, self._source, envs)
        return handle

    def _new_handle(self) -> Handle:
        return Handle()

    def close(self) -> None:
        """Cut the open episodes and release the envs to other writers, until the next `add`.

        That includes the envs of a `Collector`'s workers, unless they run in the background. When the last writer of a
        buffer with a `path` closes, the file is synced: it is then safe from power loss, and can be copied.
        """
        for hook in tuple(self._close_hooks):
            hook()
        self._close()

    def update(self, step_id: Any, values: Mapping[str, Any]) -> None:
        """Rewrite `mutable` extras of steps that you have sampled, such as a world model's latent states.

        Any thread or process may update. No reader sees half of an array, but one may see the new value of one leaf
        beside the old value of another.

        Args:
            step_id: A batch's `step_id`, of any shape. Of a mix, pass this buffer's rows. Ids of overwritten steps, and
                the -1 of padding, are ignored.
            values: The new values by name, as arrays or tensors whose shape begins with that of `step_id`.
        """
        self._source.update(*checked_update(self._schema, self._ring.mutable, step_id, values, self._source))

    def save(self, path: PathLike) -> None:
        """Write a snapshot to one checksummed file, for `load`. It needs no second copy in memory.

        Writers may continue meanwhile. The steps that they add, and those that they overwrite before they are copied,
        are left out. To make a dataset instead, use [`rs.save`](datasets.md#rollstore.save).

        Args:
            path: The file. An earlier snapshot is replaced atomically, and any other kind of file is never replaced.
        """
        (path := folder.locate(path)).parent.mkdir(parents=True, exist_ok=True)
        self._save(path, json.dumps(self._ring[2:]))

    def _save(self, path: Path, arguments: str) -> None:
        self._source.save(path, arguments, bytes)

    def _load(self, path: Path) -> None:
        self._source.load(path, len)

    @classmethod
    def load(
        cls, path: PathLike, *, file: PathLike | None = None, device: torch.device | str | int | None = None
    ) -> ReplayBuffer:
        """Return the buffer that `save` wrote.

        It has the same step ids, so a sampler's saved priorities still fit. Its open episodes continue with the next
        `add`.

        Args:
            path: The snapshot.
            file: A new file for the buffer to live in, as with `ReplayBuffer(path=)`. By default it is in memory.
            device: Another device, for a buffer that was on one. A buffer that was in host memory loads only there.
        """
        path = folder.locate(path)
        if file is not None and folder.locate(file).exists():
            raise FileExistsError(f"file: {file} exists, so it is left alone")
        saved = json.loads(_core.saved_arguments(path))
        if len(saved) == 5:  # The earliest saves have no device.
            saved.append(None)
        ring = Ring(None, 0, *saved)
        if device is not None and ring.device is None:
            raise ValueError(f"device: {path} is of a buffer in the host's memory, and loads as one; got {device!r}")
        arguments = *ring[2:-1], ring.device if device is None else device
        buffer = cls.__new__(cls)
        with scratch_folder(folder.locate(file).parent) if file is not None else nullcontext() as scratch:
            buffer._create(scratch and scratch / "buffer", *arguments)
            buffer._load(path)
            if file is not None and buffer.path is not None:
                loaded, buffer = buffer.path, cls.__new__(cls)  # Windows renames it only once it is unmapped.
                loaded.rename(folder.locate(file))
                buffer._create(file, *arguments)
        return buffer

    def clear(self) -> None:
        """Forget every step. Open episodes continue, with an unknown start."""
        self._source.clear()

    def _raw_table(self) -> dict[str, Array]:
        lanes = self._source.lanes()
        if lanes != self._table[0]:
            raw = self._read_table()
            order = np.argsort(raw["id"], kind="stable")
            self._table = lanes, {key: read_only(column[order]) for key, column in raw.items()}
        return self._table[1]

    def _read_table(self) -> dict[str, Array]:
        return self._source.episodes()

    def episode(self, index: int) -> Steps:
        """Return a copy of one episode: a dict of its steps and of its row in `episodes`.

        Args:
            index: The episode's position in `episodes`. Negative ones count from the end.
        """
        for attempt in range(1000):
            raw = self._raw_table()
            position = position_in("episode", index, len(raw["id"]))
            line = {key: column[position : position + 1] for key, column in raw.items()}
            # Where a writer is overwriting the episode's head, the steps that it is about to reach are left out.
            first, length = int(line["first_step"][0]), int(line["length"][0])
            lost = min(length - 1, 2 ** (attempt // 4) - 1)
            try:
                steps = self._steps.run(first + lost, length - lost)
            except NothingToSample:
                continue
            if lost:
                rest = {"length": length - lost, "reward": steps["reward"].sum(dtype=float), "unknown_start": True}
                line |= {key: np.array([value]) for key, value in rest.items()}
            return self._episode(line, steps)
        raise RuntimeError(f"episode {index} is overwritten faster than it can be read")

    def __repr__(self) -> str:
        where = f", path={str(self._path)!r}" if self._path else f", device='{self.device}'" if self.device else ""
        counts = f"{len(self):,} steps, capacity={self.capacity:,}, num_envs={self.num_envs}"
        return f"ReplayBuffer({counts}{where}; {self._summary()})"


def _recover(path: PathLike | None) -> None:
    if path is None:
        raise ValueError("recover: expected a path to recover the steps from, got none")
    file = folder.locate(path)
    if file.exists():
        _core.recover_ring(file)


@functools.cache
def _on_device(kind: type[ReplayBuffer]) -> type[ReplayBuffer]:
    """The class of a buffer on a device, for `ReplayBuffer` or a user's subclass."""
    from rollstore.storage.device_buffer import OnDevice

    if kind is ReplayBuffer:
        return type(kind.__name__, (OnDevice, kind), {})
    return type(kind.__name__, (kind, _on_device(ReplayBuffer)), {"__module__": kind.__module__})


_LIVE: weakref.WeakSet[ReplayBuffer] = weakref.WeakSet()


def _forget_hooks() -> None:
    """A forked child must not act on its parent's collectors."""
    for buffer in _LIVE:
        buffer._draw_hooks.clear()
        buffer._close_hooks.clear()


system.register_at_fork(after_in_child=_forget_hooks)
