"""The one sampler."""

from __future__ import annotations

import itertools
import pickle
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rollstore import _core, system
from rollstore.arguments import real_number, whole_number
from rollstore.arrays import to_numpy
from rollstore.errors import NothingToSample
from rollstore.sampling import loaders, workers
from rollstore.sampling.columns import BatchColumns, batch_columns
from rollstore.sampling.epochs import worker_info
from rollstore.sampling.finishing import Finisher
from rollstore.sampling.goals import Goals
from rollstore.sampling.keys import batch_keys
from rollstore.sampling.options import Boundary, Options, Order, PadMode, Source, check_sources
from rollstore.sampling.orders import Prioritized
from rollstore.sampling.state import States, tell
from rollstore.storage.access import core_source, device_values, draw_hooks
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.columns import Column

if TYPE_CHECKING:
    import torch

Batch = dict[str, Any]
_POLL_SECONDS = 0.001
_EMPTY_PASSES = 1000
# The most batches between two looks for a buffer's episodes that are too short.
_LONGEST_INTERVAL = 1024


class Sampler:
    """Draws batches from a dataset, a view, a replay buffer, or a mix of them.

    The [order](sampling.md#orders) says which steps are drawn, and the [window](sampling.md#windows) what is read
    around each. They are independent; a combination that has no meaning is refused here, with the reason. A step is
    drawn only while [everything that was asked for exists](sampling.md#which-steps-can-be-drawn).

    Call `sample`, or iterate. `for batch in sampler` is endless, except with an order that has passes: then it runs to
    the end of the current pass, and `len(sampler)` is the number of batches in a pass.

    The arguments are fixed, and only `beta` can be assigned. To change another, make a new sampler.

    Args:
        source: A `Dataset`, a `ReplayBuffer`, or a [mix](sampling.md#mixes): a list of `(source, share)`.
        batch_size: The number of steps, slices or episodes in a batch.
        order: "uniform", with replacement; "epoch", "blocks" or "sequential", which make passes; or an
            `rs.Prioritized`.
        n_step: Makes `reward` and `cost` [discounted sums](sampling.md#n-step-returns) over up to this many steps.
            Above 1 it needs `gamma`.
        gamma: The discount. It adds the key `discount`, the factor for the value of `next_obs`.
        frame_stack: Gives `obs` and `next_obs` an axis of this many frames, oldest first, padded with the episode's
            first observation. Store single frames. At most 65,536.
        sequence_length: Draw [slices](sampling.md#slices-and-whole-episodes) of this many steps, or "episode" for whole
            episodes.
        boundary: What a slice does at an episode's end: stay "inside", "pad", or "cross" into the next episode. Left
            out, it is "inside" while no episode is too short for that, and raises once one is.
        fields: The keys wanted: stored fields, leaves such as "obs/state", and
            [computed fields](sampling.md#computed-fields) such as `return_to_go`. Others are not read. By default the
            stored fields.
        dtypes: The [dtypes](sampling.md#dtypes) of some keys. Otherwise float64 comes as float32, and all else as it is
            stored.
        device: The torch [device](sampling.md#devices) of the batches, or None for NumPy arrays.
        seed: Equal data and seed give equal batches, whatever NumPy's and torch's global RNGs do. By default it is
            random.
        prefetch: The number of batches that a native thread [gathers ahead](sampling.md#threads-and-prefetching).
        resident: Copy the dataset to `device` now, and gather there. The batches are the same. It takes one dataset,
            and no `frame_stack`, `offsets`, `goals`, `include_final` or text.
        distributed: Whether [ranks of `torch.distributed`](sampling.md#dataloader-and-distributed-training) draw
            different batches and split each pass of a dataset.
        offsets: For a field or a leaf, the [distances from the drawn step](sampling.md#offsets) at which it is read, as
            in `{"obs": [-1, 0], "action": range(16)}`. A plain list applies to all stored fields.
        pad_mode: What offsets give outside the episode: "edge", the nearest step's value, or "zeros". A dict gives each
            key its own mode.
        stride: Draw only steps whose timestep is a multiple of this.
        include_final: In a slice, make an episode's final observation one more position, marked by `is_last`, with
            zeros as its action and reward. With `prev_action` and `prev_reward`, that is Dreamer's layout.
        goals: New keys for the batch, each with an `rs.Goals` that says how that goal is drawn.
        transform: A function of a batch, whose result is returned in its place. It runs in DataLoader workers too.
        drop_last: Leave out a pass's last batch if it is smaller than the others.
    """

    # Batches until the next look for episodes that are too short, or 0 if there will be none.
    _until_look: int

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
        boundary: Boundary | None = None,
        fields: Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        device: torch.device | str | int | None = "cpu",
        seed: int | None = None,
        prefetch: int = 0,
        resident: bool = False,
        distributed: bool = True,
        offsets: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
        pad_mode: PadMode | Mapping[str, PadMode] = "edge",
        stride: int = 1,
        include_final: bool = False,
        goals: Mapping[str, Goals] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        drop_last: bool = False,
    ) -> None:
        window = (n_step, gamma, frame_stack, sequence_length, boundary)
        around = (offsets, pad_mode, stride, include_final, goals)
        options = Options(batch_size, order, *window, fields, dtypes, prefetch, *around, drop_last)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform: expected a function of a batch, got {transform!r:.80}")
        self._options, self._shares, self._transform = options, check_sources(source, options), transform
        self._device, self._resident, self._distributed = device, resident, distributed
        self._seed = None if seed is None else whole_number("seed", seed, most=2**64 - 1)
        self._beta = order.beta if isinstance(order, Prioritized) else 0.0
        self._start()
        self._part.join_ranks(self._core)
        self._refuse_short_episodes()

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may have attributes of its own.
        if not name.startswith("_") and type(self) is Sampler and not hasattr(Sampler, name):
            raise AttributeError(
                f"{name}: a sampler's arguments are fixed, and only beta can be set; make a new Sampler"
            )
        super().__setattr__(name, value)

    def _start(self, part: workers.Part | None = None) -> None:
        """Make all that is not pickled."""
        self._arriving = threading.Lock()
        options, mix = self._options, enumerate(self._shares)
        self._sources = {position: source for position, (source, share) in mix if share > 0}
        keys = batch_keys(list(self._sources.values()), options)
        columns = batch_columns(self._sources, keys, options)
        self._spec = options.spec(columns[0].has_final_obs)
        if self._device is None and self._resident:
            raise ValueError("resident=True keeps the data on a torch device, so it needs one; got device=None")
        self._wrap: Callable[[Any], Any] | None = None
        self._draw: Callable[[], Batch | None]
        self._gather: Callable[[Any], Batch]
        changed = None
        if any(map(device_values, self._sources.values())) and not self._resident:
            changed = self._start_with_lookup(columns)
        elif self._device is None:
            self._core = self._make_core(columns)
            self._draw, self._gather = self._core.sample, self._core.gather
        else:
            self._start_on_device(keys, columns)
        self._core.set_beta(self._beta)
        self._finisher = Finisher(
            changed or self._core.changed, next(iter(self._sources.values())), columns, self._wrap
        )
        buffers = [(source, share) for source, share in self._shares if isinstance(source, ReplayBuffer) and share > 0]
        self._hooks = [(draw_hooks(buffer), share) for buffer, share in buffers]
        self._part = part or workers.Part(options, self._seed, self._distributed, bool(buffers))
        self._states = States(self._core, list(self._sources.values()), options)
        self._busy: object = True
        self._arrived = False
        self._needs_long_episodes = options.shape == "inside" and options.boundary is None
        self._until_look = self._look_interval = int(self._needs_long_episodes and bool(buffers))
        workers.declare_iterable(Sampler)
        _LIVE.add(self)

    def _start_on_device(self, keys: list[str], columns: list[BatchColumns]) -> None:
        from rollstore.sampling import device, resident
        from rollstore.tensors import resolve_device

        where = resolve_device(self._device)
        self._wrap = device.wrapper(where)
        if not self._resident:
            self._core = self._make_core(columns)
            self._draw, self._gather = device.drawer(self._core, where), self._core.gather
            return
        data = resident.check(list(self._sources.values()), columns[0], self._options)
        tables = resident.Resident(data, columns[0], self._spec, where)
        self._core = self._make_core([resident.drawn_columns(data, keys, self._options)], required=columns[0].columns)
        draw, gather = device.drawer(self._core, where), self._core.gather
        self._draw = lambda: (drawn := draw()) and tables.complete(drawn)
        self._gather = lambda step_ids: tables.complete(gather(step_ids))

    def _start_with_lookup(self, columns: list[BatchColumns]) -> Callable[[Sequence[int]], list[int]]:
        from rollstore.sampling.lookup import Lookup
        from rollstore.tensors import resolve_device

        where = None if self._device is None else resolve_device(self._device)
        lookup = Lookup(list(self._sources.values()), columns, self._options, where)
        core = self._core = self._core_of(lookup.columns, lookup.template)
        self._draw, self._gather = partial(lookup.completed, core.sample), partial(lookup.completed, core.gather)
        return partial(lookup.changed, core)

    def _make_core(self, columns: list[BatchColumns], required: Sequence[Column] = ()) -> _core.Sampler:
        return self._core_of([own.columns for own in columns], columns[0].template, required)

    def _core_of(self, columns: list[list[Column]], template: Any, required: Sequence[Column] = ()) -> _core.Sampler:
        inputs = [
            (core_source(source), self._shares[position][1], own, required)
            for (position, source), own in zip(self._sources.items(), columns, strict=True)
        ]
        seed = secrets.randbits(64) if self._seed is None else self._seed
        return _core.Sampler(self._spec, inputs, template, seed, self._wrap)

    def sample(self, *seconds: float | None, timeout: float | None = 0) -> Any:
        """Return the next batch. At the end of a pass, it continues into the next.

        Args:
            seconds: The timeout may come without its name, but not as an integer, which would read as a batch size.
            timeout: The seconds to wait for a buffer's writers if no step qualifies, or None to wait forever. Above 0,
                it also limits the wait for background actors under `warmup` or `samples_per_insert`.

        Raises:
            NothingToSample: No step qualified in that time.
        """
        if seconds or timeout:
            timeout = self._checked_timeout(seconds, timeout)
        batch = None
        if not self._busy:
            try:  # noqa: SIM105 (`suppress` would take a tenth of a small batch's time)
                batch = self._draw()
            except NothingToSample:
                pass
        if batch is None:
            batch = self._next_of_any_pass(timeout)
        return batch if self._transform is None else self._transform(batch)

    def _checked_timeout(self, seconds: tuple[float | None, ...], timeout: float | None) -> float | None:
        if len(seconds) + (timeout != 0) > 1:
            raise TypeError("sample takes one timeout, and no other argument")
        if seconds:
            timeout = seconds[0]
            if timeout and hasattr(timeout, "__index__"):
                raise TypeError(
                    f"sample({timeout}): batches have the sampler's batch_size, {self._options.batch_size}. For "
                    f"another size make another Sampler, and for a timeout write sample(timeout={timeout})"
                )
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected seconds or None, got {timeout!r}")
        return timeout

    def _next_of_any_pass(self, timeout: float | None) -> Batch:
        """A pass can end without another batch, when the rest of it was overwritten."""
        for _ in range(_EMPTY_PASSES):
            batch = self._next(timeout)
            if batch is not None:
                return batch
        raise NothingToSample("pass after pass has no step for this worker, or is overwritten before it is read")

    def gather(self, step_ids: Any) -> Any:
        """Return the batch of chosen steps, or of the slices that start at them. The sampler's position stays.

        The rows are in the order of the ids, and the same ids get the same goals.

        Args:
            step_ids: A batch's [`step_id`](sampling.md#step-ids), or for a dataset its indices.

        Raises:
            NothingToSample: A step lacks what the sampler needs, or was overwritten.
        """
        batch = self._finisher.finish(self._gather(to_numpy(step_ids)))
        return batch if self._transform is None else self._transform(batch)

    def __iter__(self) -> Iterator[Any]:
        """Batches without end, or with an order that has passes to the end of the current one."""
        self._arrive(for_loader=loaders.is_fetching())
        if loaders.accelerate_loader() is not None and not worker_info():
            loop = loaders.Loop()
            self._part.watch_accelerate(self._core, loop if loop.counts_batches_of(self) else None)
        return _Pass(self) if self._options.has_passes else (self.sample() for _ in itertools.repeat(None))

    def __len__(self) -> int:
        """The batches in a whole pass, for this rank."""
        if not self._options.has_passes:
            raise TypeError(f'order={self._options.order!r} is endless, so it has no len; order="epoch" has passes')
        _, ranks = self._part.own_rank()
        return self._core.pass_length(ranks) or 0

    def __bool__(self) -> bool:
        return True

    def seek(self, epoch: int, batch: int = 0) -> None:
        """Go to any batch of any pass. A DataLoader's next epoch starts there too.

        Args:
            epoch: The pass, counted from 0. With an endless order, each epoch is a random stream of its own.
            batch: The batch in that pass, counted from 0. It is the batch of an earlier run if that had the same
                `seed` and as many ranks.
        """
        most = len(self) if self._options.has_passes and not self._hooks else 2**32
        self._part.seek(self._core, whole_number("epoch", epoch, most=2**63), whole_number("batch", batch, most=most))
        self._leave()

    def _next(self, timeout: float | None) -> Batch | None:
        if not self._arrived:
            with self._arriving:  # A second arrival would undo the draws that were made meanwhile.
                if not self._arrived:
                    self._arrive()
        options, deadline = self._options, time.monotonic() + (np.inf if timeout is None else timeout)
        steps = options.batch_size * (options.sequence_length if isinstance(options.sequence_length, int) else 1)
        while True:
            for hooks, share in self._hooks:
                for hook in tuple(hooks):
                    hook(round(steps * share), deadline if timeout else np.inf)
            if self._until_look:
                self._look_now_and_then()
            try:
                batch = self._draw()
                break
            except NothingToSample as error:
                if not self._hooks or time.monotonic() >= deadline:
                    held = " and ".join(f"{len(source):,}" for source in self._sources.values())
                    raise NothingToSample(f"{error}; the source has {held} steps, and this is {self!r}") from None
            steps = 0
            time.sleep(_POLL_SECONDS)
        return batch and self._finisher.finish(batch)

    def _look_now_and_then(self) -> None:
        """A buffer may get a short episode at any time, and a look takes longer than a batch."""
        if self._until_look > 1:
            self._until_look -= 1
            return
        self._refuse_short_episodes()
        self._until_look = self._look_interval = min(2 * self._look_interval, _LONGEST_INTERVAL)

    def _refuse_short_episodes(self) -> None:
        if not self._needs_long_episodes:
            return
        short, ended = self._core.left_out()
        if short:
            raise ValueError(
                f"{short:,} of {ended:,} episodes are too short for sequence_length={self._options.sequence_length}. "
                'Pass boundary="pad" or "cross" to draw them, or boundary="inside" to leave them out'
            )

    def _arrive(self, *, for_loader: bool = False) -> None:
        """Take this process's part of the batches."""
        self._part.arrive(self._core, for_loader=for_loader)
        self._arrived = True
        self._choose_path()

    def _watch_workers(self, loop: loaders.Loop) -> None:
        """This process is being copied, perhaps for workers, whose epoch this sampler then leaves to them."""
        if loop.counts_batches_of(self):
            self._part.watch_workers(loop)
        self._leave()

    def _leave(self) -> None:
        """Have the next draw find out again which part is this process's."""
        self._busy, self._arrived = True, False

    def _choose_path(self) -> None:
        """While `_busy` is false, `sample` only draws. For a lone buffer it is the list of its draw hooks."""
        simple = self._finisher.is_idle and not self._until_look and len(self._hooks) <= 1
        self._busy = not simple or (self._hooks and self._hooks[0][0])

    def update_priorities(self, step_id: Any, priorities: Any) -> None:
        """Set the priorities of steps or slices, with `order=rs.Prioritized()`. It takes arrays or tensors.

        Args:
            step_id: A batch's [`step_id`](sampling.md#step-ids). Padding is ignored, and so are steps that were
                overwritten meanwhile.
            priorities: Raw priorities, such as absolute TD errors plus your own ε. A NaN, infinite or negative one
                raises, and changes nothing.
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
        """Return the sampler's position and priorities, as plain values that JSON and `torch.load` both accept.

        With a `DataLoader`, the position is after the last batch that has reached your loop.

        Raises:
            RuntimeError: A loader is in the middle of a pass, and [does not show how far](sampling.md#states).
        """
        return self._states.save(self._part.place_of_loop(self._core), self._beta)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, or refuse a state that [does not fit](sampling.md#states).

        Args:
            state: The `state_dict` of a sampler with the same order, on the same data.
        """
        self._beta = self._states.load(state)
        self._core.set_beta(self._beta)
        self._leave()
        self._part.moved(self._core, "state")

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle

        kept = ("_options", "_shares", "_device", "_resident", "_distributed", "_seed", "_beta", "_part")
        pickled: dict[str, Any] = {
            "attributes": {name: getattr(self, name) for name in kept},
            "is_child": workers.is_spawning(),
        }
        if pickled["is_child"]:
            self._watch_workers(loaders.Loop())
            self._part.follow_workers(self._core)
            state = self._states.save(tell(self._core), self._beta)
        else:
            state = self.state_dict()
        return pickled | {"state": state, "transform": cloudpickle.dumps(self._transform)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        self._transform = pickle.loads(pickled["transform"])
        self._start(self._part)
        self._states.load(pickled["state"], is_copy=True)
        if not pickled["is_child"]:
            self._part.copied(self._core)

    def __repr__(self) -> str:
        plain = {"order": "uniform", "n_step": 1, "frame_stack": 1, "prefetch": 0}
        plain |= {"pad_mode": "edge", "stride": 1, "include_final": False, "drop_last": False}
        given = [f"{name}={value!r}" for name, value in vars(self._options).items() if value != plain.get(name)]
        return f"Sampler({', '.join(given)})"


class _Pass:
    """The rest of a pass. With its own state, which torchdata saves, a pass that was finished stays so."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._number, self._is_over = sampler, sampler._core.passes(), False

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Any:
        sampler = self._sampler
        while not self._is_over and sampler._core.passes() == self._number:
            batch = sampler._next(0)
            if batch is not None:
                return batch if sampler._transform is None else sampler._transform(batch)
        if not self._is_over:
            self._is_over = True
            sampler._part.finish(sampler._core)
        raise StopIteration

    def state_dict(self) -> dict[str, int]:
        return {"pass": self._number}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._number = state["pass"]
        self._sampler._part.moved(self._sampler._core, "state", self._number)


_LIVE: weakref.WeakSet[Sampler] = weakref.WeakSet()


def _after_fork() -> None:
    """The child may be a DataLoader worker, which each sampler finds out before it next draws."""
    for sampler in _LIVE:
        sampler._arriving = threading.Lock()  # Its holder is not in this process.
        sampler._leave()


def _after_fork_in_parent() -> None:
    if worker_info():
        return
    loop = loaders.Loop()
    for sampler in _LIVE:
        sampler._watch_workers(loop)


system.register_at_fork(after_in_child=_after_fork, after_in_parent=_after_fork_in_parent)
