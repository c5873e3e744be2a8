"""`ReplayBuffer(device=)`: the ring on the host, and `DeviceValues` beside it. Importing this imports torch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.arrays import Array, indexable, kind_of, to_numpy
from rollstore.errors import FormatError
from rollstore.interrupts import deferred
from rollstore.nested import map_leaves, matched
from rollstore.storage.columns import Columns, stored_tree
from rollstore.storage.device_values import DeviceValues, Fields, differs
from rollstore.storage.folder import PathLike
from rollstore.storage.ring import Handle, RingTarget
from rollstore.storage.schema import STEP_KEYS, Schema, slot_schema
from rollstore.storage.source import Source, Steps
from rollstore.storage.spaces import Json
from rollstore.storage.updates import update_parts
from rollstore.tensors import Checks, resolve_device, to_tensor

_FLAGS = ("terminated", "truncated")
_WHOLE_EPISODE = 1
_WRITERS = itertools.count(2)


class _Given(NamedTuple):
    """Some steps on the device: the fields of `obs`, and all fields with `next_obs` as the observation."""

    before: Fields
    after: Fields
    flags: list[Any]
    checks: Checks


class DeviceTarget(RingTarget):
    """What a buffer on a device and its handles share.

    Attributes:
        _last_writers: For each lane, the `_adder` that wrote it last, or 0 for `add`, or `_WHOLE_EPISODE`; or -1 if
            an episode was begun since.
        _observations: The `obs` and `next_obs` that are being added.
    """

    _values: DeviceValues
    _last_writers: Array
    _observations: tuple[Any, ...] = ()

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Mapping[str, Any] | None = None,
        envs: ArrayLike | None = None,
        info: Any = None,
        autoreset: str | None = None,
    ) -> None:
        if info is not None:
            self._encode_info(info, None)
        self._add(
            0, obs, action, reward, next_obs, terminated, truncated, extras=extras, envs=envs, autoreset=autoreset
        )

    add.__doc__ = RingTarget.add.__doc__

    def _adder(self) -> Callable[..., None]:
        """Its caller says where episodes begin, so nothing has to be compared, and nothing waits for the device."""
        return functools.partial(self._add, next(_WRITERS))

    def _tag(self, envs: ArrayLike, tags: tuple[Any, ...]) -> None:
        super()._tag(envs, tags)
        self._last_writers[self._choose(envs)] = -1

    def _weigh(self, suspects: Sequence[tuple[int, bool, bool, bool, bool]], obs: Any, next_obs: Any) -> bool:
        """The ring was given only the slots of the observations."""
        return super()._weigh(suspects, *self._observations)

    def _add(self, writer: int, *step: Any, extras: Any, envs: Any, autoreset: str | None = None) -> None:
        envs = None if envs is None else to_numpy(envs)
        lanes, values = self._choose(envs), self._values
        if self.num_envs is None and not len(lanes):
            raise ValueError("envs: expected the env that the step is from, got none")
        with values.turn():
            given = self._conform([*step, extras], () if self.num_envs is None else (len(lanes),))
            counts, last_writers = values.counts[lanes], self._last_writers[lanes]
            if writer and ((last_writers == writer) | (last_writers < 0)).all():
                found: tuple[Any, Any] = last_writers < 0, np.ones(len(lanes), np.bool_)
            else:
                found = differs(given.before, self._newest(given, lanes), len(lanes), values.device), self._earns(given)
            is_new, row = self._ring_steps(given, found, lanes, lambda is_new: counts + is_new, counts == 0)
            invented = lanes[:0]
            if autoreset == "next_step":
                # The ring cannot leave these out, because each would take a slot and no row.
                is_invented = np.array(self._just_ended(lanes), np.bool_) & (~is_new | (last_writers == _WHOLE_EPISODE))
                invented = lanes[is_invented]
                if len(invented):
                    real = np.flatnonzero(~is_invented)
                    given, row = self._only(given, row, real)
                    envs, counts, is_new = lanes[real], counts[real], is_new[real]
                    lanes = envs
            write = self._writing(given, row, is_new, None)
            if self.num_envs is None and len(lanes):
                row[:4] = [column[0] for column in row[:4]]
            self._observations = step[0], step[3]
            with deferred():
                if len(lanes):
                    RingTarget.add(self, *row, envs=envs, autoreset=autoreset)
                write()
                values.counts[lanes], self._last_writers[lanes] = counts + is_new + 1, writer
                if len(invented):
                    self.cut(invented)
            self._observations = ()

    def _only(self, given: _Given, row: list[Any], steps: Array) -> tuple[_Given, list[Any]]:
        """Some of the steps, on the device and for the ring."""
        rows = self._values.upload(steps)
        given = given._replace(before=_rows(given.before, rows), after=_rows(given.after, rows))
        return given, [np.atleast_1d(column)[steps] for column in row]

    def _extend(self, lane: Any, fields: Sequence[Any], info: Any, flags: Any, *rest: Any) -> None:
        lanes, values, count = self._choose(lane), self._values, len(flags)
        with values.turn():
            given, taken = self._conform(fields, (count,)), values.counts[lanes]
            newest = self._newest(given, lanes)
            earlier = {number: _joined(newest[number], given.after[number][:-1]) for number in newest}
            found = differs(given.before, earlier, count, values.device), self._earns(given)

            def counts(is_new: Array) -> Array:
                return taken + np.cumsum(is_new + 1) - 1  # type: ignore[no-any-return]

            is_new, row = self._ring_steps(given, found, lanes, counts, (np.arange(count) == 0) & (taken == 0))
            ends = counts(is_new)
            write = self._writing(
                given, row, is_new & values.is_kept(ends - 1, ends[-1]), values.is_kept(ends, ends[-1])
            )
            with deferred():
                super()._extend(lane, [*row, {}], info, flags, *rest)
                write()
                values.counts[lanes], self._last_writers[lanes] = ends[-1] + 1, _WHOLE_EPISODE

    def _conform(self, step: Sequence[Any], leading: tuple[int, ...]) -> _Given:
        schema, checks = self._schema, Checks()
        given = dict(zip((*STEP_KEYS, "extras"), step, strict=True))
        before: dict[int, torch.Tensor] = {}
        after: dict[int, torch.Tensor] = {}

        def take(fields: dict[int, torch.Tensor], name: str, number: int, value: Any) -> None:
            fields[number] = self._values.conform(name.removeprefix("extras/"), number, value, leading, checks)

        for key in ("obs", "action", "reward", "next_obs"):
            matched(
                functools.partial(take, before if key == "obs" else after), stored_tree(schema, key), given[key], key
            )
        if schema.extras or given["extras"]:
            matched(functools.partial(take, after), schema.extras, given["extras"], "extras")
        flags = [given[key] for key in _FLAGS]
        for position, name in enumerate(_FLAGS):
            if kind_of(flags[position]) != "numpy":
                flags[position] = checks.cast(name, to_tensor(flags[position]), np.bool_, None)
        return _Given(before, after, flags, checks)

    def _newest(self, given: _Given, lanes: Array) -> Fields:
        """Each lane's last observation."""
        slots = self._values.upload(self._values.slots(lanes, self._values.counts[lanes] - 1))
        return {number: self._values.read(number, slots) for number in given.before}

    def _earns(self, given: _Given) -> torch.Tensor:
        """Whether each reward is other than 0, by which the core tells the steps that autoreset invents."""
        reward = given.after[self._schema.tree["reward"]]
        return (reward != 0).flatten(1).any(dim=1) if reward.ndim > 1 else reward != 0

    def _ring_steps(
        self, given: _Given, found: Sequence[Any], lanes: Array, counts: Callable[[Array], Array], is_empty: Array
    ) -> tuple[Array, list[Any]]:
        """Whether each `obs` takes a slot of its own, and the ring's six arguments. This waits for the device."""
        tensors = [flag for flag in given.flags if isinstance(flag, torch.Tensor)]
        is_new, earns, *fetched = given.checks.fetch(*found, *tensors)
        flags = [fetched.pop(0) if isinstance(flag, torch.Tensor) else flag for flag in given.flags]
        ends = counts(is_new := is_new | is_empty)
        before, after = self._values.slots(lanes, ends - 1), self._values.slots(lanes, ends)
        return is_new, [before, after, earns.astype(np.float64), after, *flags]

    def _writing(self, given: _Given, row: list[Any], is_new: Array, is_kept: Array | None) -> Callable[[], None]:
        """All that takes memory is done now, so that the tables are sure to get what the ring has taken."""
        values, new = self._values, is_new.nonzero()[0]
        kept = np.zeros(0, np.int64) if is_kept is None else is_kept.nonzero()[0]
        parts = [row[0][new], new, row[1] if is_kept is None else row[1][kept], kept]
        first_slots, first_rows, slots, rows = values.upload(np.concatenate(parts)).split([len(p) for p in parts])
        firsts = _rows(given.before, first_rows) if len(new) else {}
        after = given.after if is_kept is None else _rows(given.after, rows)

        def write() -> None:
            values.write(first_slots, firsts)
            values.write(slots, after)

        return write

    def __reduce__(self) -> NoReturn:
        self._reduce_to_address()

    def _reduce_to_address(self) -> NoReturn:
        raise TypeError(
            f"a buffer on {self._values.device} belongs to one process, so it cannot be pickled; buffer.save keeps it"
        )


def _rows(fields: Fields, rows: torch.Tensor) -> Fields:
    return {number: indexable(values).index_select(0, rows).view(values.dtype) for number, values in fields.items()}


def _joined(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.cat([indexable(first), indexable(second)]).view(first.dtype)


class DeviceHandle(DeviceTarget, Handle):
    """Writes some envs of a buffer on a device, from any thread."""


class OnDevice(DeviceTarget, Source):
    """What a `ReplayBuffer` does otherwise when it has a `device`. It comes before that class."""

    _is_on_host = False

    def _create(self, path: PathLike | None, *arguments: Any) -> None:
        about, capacity, num_envs, compress, mutable, wanted = arguments
        device = resolve_device(wanted)
        if path is not None or compress:
            raise ValueError(
                f"device: a buffer on {device} has no file and is not compressed; `save` writes a snapshot"
            )
        schema = Schema(_without_float64(about) if device.type == "mps" else about)
        if texts := [field.name for field in schema.fields if field.variable]:
            raise ValueError(f"device: expected only numbers in a buffer on {device}, got the text {texts}")
        super()._create(None, schema.about, capacity, num_envs, False, mutable, str(device))  # type: ignore[misc]
        self._values = DeviceValues(schema, capacity, num_envs or 1, device)
        self._last_writers = np.zeros(num_envs or 1, np.int64)
        columns = Columns(slot_schema())
        template = {key: columns.stored(key) for key in ("obs", "action", "next_obs", *_FLAGS)}
        self._slots = _core.Reader(self._source, columns.columns, template)

    @property
    def device(self) -> torch.device:
        return self._values.device

    def _new_handle(self) -> Handle:
        handle = DeviceHandle()
        handle._values, handle._last_writers = self._values, self._last_writers
        return handle

    def update(self, step_id: Any, values: Mapping[str, Any]) -> None:
        ids, is_step, given = update_parts(self._schema, self._ring.mutable, step_id, values, self._source)
        own, checks = self._values, Checks()
        with own.turn():
            fields = {
                n: own.conform(self._schema.fields[n].name, n, leaf, ids.shape, checks) for n, leaf in given.items()
            }
            checks.fetch()
            rows = np.flatnonzero(is_step)[::-1]
            ids, last = np.unique(ids.ravel()[rows], return_index=True)  # Writes to one slot would be mixed.
            is_there = self._source.holds(ids)
            slots = self._slots.take(ids[is_there])["action"]
            own.write(own.upload(slots), _rows(fields, own.upload(rows[last[is_there]])))

    def _save(self, path: Path, arguments: str) -> None:
        with self._values.turn():
            pieces = (to_numpy(piece).tobytes() for piece in self._values.pieces())
            self._source.save(path, arguments, lambda: next(pieces, b""))

    def _load(self, path: Path) -> None:
        pieces = self._values.pieces()

        def fill(saved: bytes) -> None:
            if len(piece := next(pieces, ())) != len(saved) or not isinstance(piece, torch.Tensor):
                raise FormatError(f"{path} is damaged, or was cut short")
            piece.copy_(to_tensor(np.frombuffer(saved, np.uint8)))

        with self._values.turn():
            self._source.load(path, fill)

    def _reader(self, keys: Sequence[str], source: _core.Source | None = None) -> Any:
        return _HostReader(self._slots, self._values, {key: stored_tree(self._schema, key) for key in keys})

    def _read_table(self) -> dict[str, Array]:
        keys = ["reward", "cost"] if self._schema.has_cost else ["reward"]
        with self._values.turn():
            raw, reader = self._source.episodes(), self._reader(keys)
            raw |= {key: np.zeros(len(raw["id"])) for key in keys}
            for ids, places in self._stretches(raw, 8 << 20):
                for key, steps in reader.take(ids).items():
                    sums = steps.reshape(len(ids), -1).sum(axis=1, dtype=np.float64)
                    raw[key] += np.bincount(places["episode"], sums, len(raw["id"]))
        return raw


def _without_float64(about: Json) -> Json:
    """Apple's GPUs have none."""
    wide = [field.name for field in Schema(about).fields if field.dtype == "float64"]
    if others := [name for name in wide if name != "reward"]:
        raise ValueError(f"dtypes: expected float32 for {others}, since the device mps has no float64")
    return about | {"dtypes": about["dtypes"] | dict.fromkeys(wide, "float32")}


class _HostReader:
    """Brings steps to the host, as the core's reader gives them."""

    def __init__(self, slots: _core.Reader, values: DeviceValues, trees: dict[str, Any]) -> None:
        self._slots, self._values, self._trees = slots, values, trees

    def run(self, first: int, count: int) -> Steps:
        return self.take(np.arange(first, first + count))

    def take(self, step_ids: Array) -> Steps:
        with self._values.turn():
            found = self._slots.take(step_ids)

            def read(key: str, tree: Any) -> Any:
                slots = found.get(key, found["action"])
                return slots if key in _FLAGS else map_leaves(lambda n: self._values.on_host(n, slots), tree)

            return {key: read(key, tree) for key, tree in self._trees.items()}
