"""The one sampler."""

from __future__ import annotations

import os
import secrets
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rollstore import _core
from rollstore.arguments import real_number, whole_number
from rollstore.arrays import to_numpy
from rollstore.errors import NothingToSample
from rollstore.sampling import state as states
from rollstore.sampling import workers
from rollstore.sampling.keys import BatchColumns, batch_columns, batch_keys
from rollstore.sampling.options import Boundary, Options, Order, Source, check_sources
from rollstore.sampling.orders import Prioritized
from rollstore.storage.access import core_source, decode_infos, draw_hooks
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.columns import Column

if TYPE_CHECKING:
    import torch

Batch = dict[str, Any]
_POLL_SECONDS = 0.001


class Sampler:
    """Draws batches from a dataset, a replay buffer, or several of them.

    Which steps are drawn (`order`) and what is taken around each (the window) are independent. A step is drawn only
    while all that was asked for exists. A batch is a plain dict that owns its memory.

    Args:
        source: A `Dataset`, a `ReplayBuffer`, or a list of `(source, share)`.
        batch_size: The steps, slices or episodes in a batch.
        order: "uniform", with replacement; "epoch", each once per pass; "blocks", such a pass for data far beyond
            memory; or an `rs.Prioritized`.
        n_step: `reward` and `cost` are discounted sums over up to this many steps, and `next_obs` and the flags are
            the last one's.
        gamma: The discount. It adds `discount`: gamma to the power of the steps taken, or 0 after a termination.
        frame_stack: Gives `obs` and `next_obs` an axis of this many frames, padded with the episode's first.
        sequence_length: Slices of this many steps, or "episode" for whole episodes, padded, with `mask`.
        boundary: Slices stay "inside" an episode, or start anywhere and "pad" (adds `mask`), or "cross" into the env's
            next episode (adds `is_first`).
        fields: The keys wanted: stored ones, `step_id`, `episode_id`, `timestep`, `init_obs`, `return_to_go`,
            `cost_to_go`, and `next_<key>`, which adds `has_next`.
        dtypes: The dtype of some keys. Otherwise float64 comes as float32, and all else as it is stored.
        device: A torch device, or None for NumPy arrays.
        seed: Equal data and seed give equal batches, whatever other generators do.
        prefetch: Batches that a native thread gathers ahead. Prioritized batches are never made ahead.
        resident: Keep the dataset on the device, and gather there.
        distributed: Whether ranks of `torch.distributed` split each pass of a dataset, and draw different batches.
    """

    # Batches until the next look for episodes that are too short, or 0 if there will be none.
    _until_warning: int

    def __init__(
        self,
        source: Source | Sequence[tuple[Source, float]],
        batch_size: int,
        *,
        order: Order = "uniform",
        n_step: int = 1,
        gamma: float | None = None,
        frame_stack: int = 1,
        sequence_length: int | Literal["episode"] | None = None,
        boundary: Boundary = "inside",
        fields: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        device: torch.device | str | int | None = "cpu",
        seed: int | None = None,
        prefetch: int = 0,
        resident: bool = False,
        distributed: bool = True,
    ) -> None:
        options = Options(
            batch_size, order, n_step, gamma, frame_stack, sequence_length, boundary, fields, dtypes, prefetch
        )
        self._options, self._shares = options, check_sources(source, options)
        self._device, self._resident, self._distributed = device, resident, distributed
        self._seed = None if seed is None else whole_number("seed", seed, most=2**64 - 1)
        self._beta = order.beta if isinstance(order, Prioritized) else 0.0
        self._epochs = workers.Epochs()
        self._start()
        self._join_ranks()
        self._warn_of_short_episodes(stacklevel=3)
        self._until_warning = min(self._until_warning, 1)

    def _start(self) -> None:
        """Make all that is not pickled."""
        options, sources = self._options, [source for source, _ in self._shares]
        keys = batch_keys(sources, options)
        columns = batch_columns(sources, keys, options)
        if self._device is None and self._resident:
            raise ValueError("resident=True keeps the data on a torch device, so it needs one; got device=None")
        self._wrap: Callable[[Any], Any] | None = None
        if self._device is None:
            self._core = self._make_core(columns)
            self._draw: Callable[[], Batch | None] = self._core.sample
        else:
            self._start_on_device(keys, columns)
        self._core.set_beta(self._beta)
        self._has_info = "info" in keys
        self._hooks = [
            (draw_hooks(source), share) for source, share in self._shares if isinstance(source, ReplayBuffer)
        ]
        self._busy: object = True
        self._arrived, self._first_pass = False, 0
        self._until_warning = self._warning_interval = 1 if options.shape == "inside" and self._hooks else 0
        workers.declare_iterable(Sampler)
        _LIVE.add(self)

    def _start_on_device(self, keys: list[str], columns: list[BatchColumns]) -> None:
        from rollstore.sampling import device, resident

        where = device.resolve(self._device)
        self._wrap = device.wrapper(where)
        if not self._resident:
            self._core = self._make_core(columns)
            self._draw = device.drawer(self._core, where)
            return
        data = resident.check([source for source, _ in self._shares], columns[0], self._options)
        self._core = self._make_core([resident.drawn_columns(data, keys, self._options)], required=columns[0].columns)
        self._draw = resident.Resident(data, keys, self._options, where).drawer(device.drawer(self._core, where))

    def _make_core(self, columns: list[BatchColumns], required: Sequence[Column] = ()) -> _core.Sampler:
        shares = [
            (core_source(source), share, own.columns, required)
            for (source, share), own in zip(self._shares, columns, strict=True)
        ]
        seed = secrets.randbits(64) if self._seed is None else self._seed
        return _core.Sampler(self._options.spec(), shares, columns[0].template, seed, self._wrap)

    def sample(self, timeout: float | None = 0) -> Batch:
        """The next batch. If no step qualifies, wait `timeout` seconds for one, then raise `rs.NothingToSample`.

        A `timeout` above 0 also limits the wait for background actors, under `warmup` or `samples_per_insert`.
        """
        if not self._busy:
            try:
                batch = self._draw()
                if batch is not None:
                    return batch
            except NothingToSample:
                pass
        # A pass can end without another batch, when the rest of it was overwritten.
        batch = self._next(timeout) or self._next(timeout)
        if batch is None:
            raise NothingToSample("this worker's part of the pass has no steps")
        return batch

    def __iter__(self) -> Iterator[Batch]:
        """Batches without end, or with "epoch" and "blocks" to the end of the current pass."""
        self._join_ranks()
        self._join_workers()
        return self._rest_of_pass() if self._options.has_passes else iter(self.sample, None)

    def _rest_of_pass(self) -> Iterator[Batch]:
        passes = self._core.passes()
        while self._core.passes() == passes:
            if batch := self._next(0):
                yield batch

    def _next(self, timeout: float | None) -> Batch | None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected seconds or None, got {timeout!r}")
        if not self._arrived:
            self._join_ranks()
            self._join_workers()
        options, deadline = self._options, time.monotonic() + (np.inf if timeout is None else timeout)
        steps = options.batch_size * (options.sequence_length if isinstance(options.sequence_length, int) else 1)
        while True:
            for hooks, share in self._hooks:
                for hook in tuple(hooks):
                    hook(round(steps * share), deadline if timeout else np.inf)
            try:
                batch = self._draw()
                break
            except NothingToSample as error:
                if not self._hooks or time.monotonic() >= deadline:
                    held = " and ".join(f"{len(source):,}" for source, _ in self._shares)
                    raise NothingToSample(f"{error}; the source has {held} steps, and this is {self!r}") from None
            steps = 0
            time.sleep(_POLL_SECONDS)
        if self._until_warning:
            self._until_warning -= 1
            if not self._until_warning:
                self._warn_of_short_episodes(stacklevel=4)
                self._choose_path()
        return self._decode_info(batch) if batch and self._has_info else batch

    def _decode_info(self, batch: Batch) -> Batch:
        info = decode_infos(self._shares[0][0], batch)["info"]
        for key, column in info.items():
            column = column.astype(np.float32) if column.dtype == np.float64 else column
            info[key] = self._wrap(column) if self._wrap and column.dtype != object else column
        return batch

    def _warn_of_short_episodes(self, stacklevel: int) -> None:
        """Look once at a dataset, and ever more rarely at a buffer, until there is something to say."""
        if self._options.shape != "inside":
            return
        left_out, ended = self._core.left_out()
        self._until_warning = self._warning_interval = 0 if left_out else 2 * self._warning_interval
        if left_out:
            warnings.warn(
                f"{left_out:,} of {ended:,} episodes are too short for sequence_length={self._options.sequence_length} "
                'and are never drawn; boundary="pad" or "cross" would include them',
                stacklevel=stacklevel,
            )

    def _join_ranks(self) -> None:
        # A buffer is usually one rank's own, so a pass takes all of it.
        if self._distributed and not (self._hooks and self._options.has_passes):
            workers.join_ranks(self._core)

    def _join_workers(self) -> None:
        """In a DataLoader worker, start this worker's part of the loader's next epoch."""
        if info := workers.worker():
            if not self._arrived:
                self._first_pass = workers.fresh_pass(self._core)
            if info.id == 0 and isinstance(self._options.order, Prioritized):
                warnings.warn(
                    "a DataLoader worker draws from its own copy of the priorities, which update_priorities in the "
                    "main process never reaches: call sample() there instead",
                    stacklevel=2,
                )
            workers.join_workers(self._core, info, self._first_pass + self._epochs.begin(info))
        self._arrived = True
        self._choose_path()

    def _choose_path(self) -> None:
        """While `_busy` is false, `sample` only draws. For a lone buffer it is the list of its draw hooks."""
        simple = not self._has_info and not self._until_warning and len(self._hooks) <= 1
        self._busy = not simple or (self._hooks and self._hooks[0][0])

    def update_priorities(self, step_id: Any, priorities: Any) -> None:
        """Set the priorities of the steps, or slices, that a batch's `step_id` names. Arrays and tensors both do.

        Priorities are raw, such as absolute TD errors plus your own ε. Ids of steps that were overwritten meanwhile
        are ignored. A NaN, infinite or negative priority raises, and changes nothing.
        """
        self._core.update_priorities(to_numpy(step_id), to_numpy(priorities))

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Set it to anneal them."""
        self._need_priorities()
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._need_priorities()
        self._beta = real_number("beta", beta)
        self._core.set_beta(self._beta)

    def _need_priorities(self) -> None:
        if not isinstance(self._options.order, Prioritized):
            raise AttributeError(
                f"beta belongs to order=rs.Prioritized(), and this sampler has order={self._options.order!r}"
            )

    def state_dict(self) -> dict[str, Any]:
        """Where the sampler is, with its priorities, as plain values that JSON and `torch.load` both take."""
        return states.save(self._core, self._options.spec(), self._beta)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict` of a sampler with the same order, on the same data. A rank keeps its own part."""
        self._beta = states.load(self._core, self._options.spec(), state)
        self._core.set_beta(self._beta)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        # A spawned DataLoader worker is in no process group, and learns its rank from the state.
        self._join_ranks()
        kept = ("_options", "_shares", "_device", "_resident", "_distributed", "_seed", "_beta", "_epochs")
        return {name: getattr(self, name) for name in kept}, self.state_dict()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        self._start()
        self.load_state_dict(state[1])

    def __repr__(self) -> str:
        plain = {"order": "uniform", "n_step": 1, "frame_stack": 1, "boundary": "inside", "prefetch": 0}
        given = [f"{name}={value!r}" for name, value in vars(self._options).items() if value != plain.get(name)]
        return f"Sampler({', '.join(given)})"


_LIVE: weakref.WeakSet[Sampler] = weakref.WeakSet()


def _after_fork() -> None:
    """The child may be a DataLoader worker, which each sampler finds out before it next draws."""
    for sampler in _LIVE:
        sampler._busy, sampler._arrived = True, False


os.register_at_fork(after_in_child=_after_fork)
