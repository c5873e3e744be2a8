"""Writing to a buffer on a device. Importing this imports torch.

A block's values are checked and stay on the device. Its flags and marks go through the native write, which says which
slot each row has got, and the values are then copied there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.arrays import Array, checked_cast, to_numpy
from rollstore.interrupts import deferred
from rollstore.nested import matched
from rollstore.storage.autoreset import Suspects
from rollstore.storage.block import BREAK, SKIP, START, Block, Columns, Indices, Transitions
from rollstore.storage.bulk import columns_after, columns_of
from rollstore.storage.device_values import FLAGS, DeviceValues, Fields, any_in_rows, as_array, differs, take_rows
from rollstore.storage.ring import RingTarget
from rollstore.tensors import Checks, put_rows

_BREAK = np.array(BREAK, np.uint8)


class DeviceTarget(RingTarget):
    """What a buffer on a device and its handles share.

    Attributes:
        _observations: The observations before and after the transitions that are being stored.
    """

    _values: DeviceValues
    _observations: tuple[Any, ...] = ()

    @cached_property
    def _lanes(self) -> Indices:
        return np.array(self._envs, np.int64)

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
        schema, lanes = self._schema, self._lanes_of(envs)
        step = {"action": action, "reward": reward, "next_obs": next_obs}
        if schema.extras or extras:
            step |= matched(lambda name, number, leaf: leaf, schema.extras, extras, "extras")
        columns = columns_after(schema, step) | {"terminated": terminated, "truncated": truncated}
        before = columns_of(schema, "obs", obs)
        block = Transitions(lanes, columns, before=before, width=len(lanes), autoreset=autoreset)
        self._write_transitions(block, () if self.num_envs is None else (len(lanes),))

    add.__doc__ = RingTarget.add.__doc__

    def _lanes_of(self, envs: ArrayLike | None) -> Indices:
        if envs is None:
            return self._lanes
        lanes = np.atleast_1d(to_numpy(np.asarray(envs) if isinstance(envs, tuple) else envs))
        is_sound = lanes.ndim == 1 and (lanes.dtype.kind in "iu" or not len(lanes))
        if not is_sound or not np.isin(lanes, self._lanes).all() or (self.num_envs is None and len(lanes) != 1):
            raise ValueError(f"envs: expected a sequence of env numbers among {self._envs!r:.80}, got {envs!r:.80}")
        return lanes.astype(np.int64)

    def _write(self, author: _core.Author | None, block: Block) -> None:
        assert author is None and isinstance(block, Transitions)
        self._write_transitions(block, (len(block.lanes),))

    def _row_writer(self) -> Callable[[Block], None]:
        return _RowWriter(self)

    def _weigh_block(self, suspects: Suspects, block: Transitions) -> bool:
        """The ring's block has no observations."""
        return self._evidence.weigh(suspects, *self._observations)

    def _write_transitions(self, block: Transitions, leading: tuple[int, ...]) -> None:
        """This waits for the device, once."""
        values, lanes, checks = self._values, block.lanes, Checks()
        with values.turn():
            before = self._conform(block.before, values.obs_fields, leading, checks)
            after = self._conform(block.columns, values.tables, leading, checks, "next_")
            # The core tells the steps that autoreset invents by their reward of 0.
            earns = any_in_rows(after[self._schema.tree["reward"]].bool())
            is_break = differs(before, self._earlier_observations(block, after), len(lanes))
            flags = [_conform_flag(name, block.columns[name], leading, checks) for name in FLAGS]
            is_break, earns, *flags = checks.fetch(is_break, earns, *flags)
            if block.autoreset == "next_step":
                # What an invented step would follow is no longer the lane's last row.
                is_break = is_break & ((values.has_whole_episode[lanes] == 0) | (_earlier_rows(block) >= 0))
            marks = is_break * _BREAK
            if block.marks is not None:
                marks |= block.marks
            for_ring = Transitions(
                lanes,
                _ring_columns(lanes, earns, *flags),
                (),
                marks,
                block.origins,
                before={"obs": lanes},
                width=block.width,
                autoreset=block.autoreset,
                is_whole=block.is_whole,
            )

            def copy_values(first_slots: Array, slots: Array) -> None:
                self._observations = ()
                if np.count_nonzero(first_slots != values.nowhere):
                    values.write(values.upload(first_slots), before)
                values.write(values.upload(slots), after)

            self._observations = before, after
            self._store(None, for_ring, copy_values)

    def _earlier_observations(self, block: Transitions, after: Fields) -> Fields:
        """The last observation of each row's lane, before that row."""
        values = self._values
        found = values.newest(block.lanes)
        if block.width != len(block.lanes):
            earlier = _earlier_rows(block)
            rows = np.flatnonzero(earlier >= 0)
            own = take_rows({number: after[number] for number in found}, values.upload(earlier[rows]))
            for number, table in found.items():
                put_rows(table, values.upload(rows), own[number])
        return found

    def _conform(
        self, columns: Columns, numbers: Iterable[int], leading: tuple[int, ...], checks: Checks, obs_prefix: str = ""
    ) -> Fields:
        conformed = {}
        for number in numbers:
            field = self._schema.fields[number]
            if field.name not in columns:
                raise ValueError(f"{field.name}: expected a value for each step, got none")
            prefix = obs_prefix if field.role == "obs" else ""
            conformed[number] = self._values.conform(number, columns[field.name], leading, checks, prefix)
        return conformed

    def _store(self, author: _core.Author | None, block: Block, copy_values: Callable[[Array, Array], None]) -> None:
        """Write the ring's block, and call `copy_values` with the slots of the episodes' first rows and of the steps.

        Everything large has been allocated by now, so that the tables are sure to get what the ring has taken.
        """
        count = len(block.lanes)
        slots = np.empty(2 * count, np.int64)
        slots.fill(self._values.nowhere)
        with deferred():
            try:
                self._write_slots(author, block, self._values.lane_table, slots)
            finally:
                copy_values(slots[:count], slots[count:])

    def __reduce__(self) -> NoReturn:
        self._reduce_to_address()

    def _reduce_to_address(self) -> NoReturn:
        raise TypeError(
            f"a buffer on {self._values.device} belongs to one process, so it cannot be pickled; buffer.save keeps it"
        )


class _RowWriter:
    """Stores one author's blocks. It waits for the device only if a cast has to be checked, or a flag is there."""

    def __init__(self, target: DeviceTarget) -> None:
        self._target, self._values, self._author = target, target._values, _core.Author()
        # Its own last observation in each lane, from which an episode starts. One more row takes all others.
        self._last = self._values.new_tables(self._values.obs_fields, len(self._values.counts) + 1)
        self._has_last = np.zeros(len(self._values.counts), np.bool_)

    def __call__(self, block: Block) -> None:
        target, values, lanes = self._target, self._values, block.lanes
        is_row = ~block.rows_marked(SKIP)
        if not is_row.any():
            _core.Target._write(target, self._author, block)
            return
        if lanes.min() < 0 or lanes.max() >= len(self._has_last):
            target._lanes_of(lanes)
        leading, checks, has_steps = (len(lanes),), Checks(), block.step_count() > 0
        with values.turn():
            fields = target._conform(block.columns, values.tables if has_steps else self._last, leading, checks)
            flags = [_conform_flag(name, block.columns[name], leading, checks) for name in FLAGS if has_steps]
            columns = _ring_columns(lanes, np.zeros(len(lanes)), *checks.fetch(*flags))
            obs, earlier = {number: fields[number] for number in self._last}, _earlier_rows(block)
            self._adopt(lanes[~block.rows_marked(START | SKIP) & (earlier < 0)])

            def copy_values(first_slots: Array, slots: Array) -> None:
                if has_steps:
                    self._copy_first_rows(first_slots, lanes, earlier, obs)
                    values.write(values.upload(slots), fields)

            with deferred():
                target._store(self._author, Block(lanes, columns, (), block.marks, block.origins), copy_values)
                is_row[earlier[earlier >= 0]] = False
                self._keep(np.where(is_row, lanes, len(self._has_last)), obs)
                self._has_last[lanes[is_row]] = True

    def _adopt(self, lanes: Indices) -> None:
        """Where it has had no row, a step goes on from the lane's last observation."""
        lanes = lanes[~self._has_last[lanes]]
        if self._values.has_whole_episode[lanes].any():
            raise ValueError("expected an episode's first observation before each step, got none")
        if len(lanes):
            self._keep(lanes, self._values.newest(lanes))

    def _keep(self, lanes: Indices, obs: Fields) -> None:
        rows = self._values.upload(lanes)
        for number, table in self._last.items():
            put_rows(table, rows, obs[number])

    def _copy_first_rows(self, slots: Array, lanes: Indices, earlier: Indices, obs: Fields) -> None:
        """An episode starts from the row before its first step, which is in this block or in `_last`."""
        values = self._values
        is_first = slots != values.nowhere
        for is_there, rows, source in ((earlier < 0, lanes, self._last), (earlier >= 0, earlier, obs)):
            chosen = is_first & is_there
            if source and chosen.any():
                own_slots = np.full(len(source[0]), values.nowhere)
                own_slots[rows[chosen]] = slots[chosen]
                values.write(values.upload(own_slots), source)


def _ring_columns(lanes: Indices, reward: Array, *flags: Array) -> Columns:
    """The core puts the slots in place of `obs` and `action`. A block without steps has no flags."""
    columns = {"obs": lanes, "action": lanes, "reward": reward}
    for name, flag in zip(FLAGS, flags, strict=False):
        columns[name] = flag.reshape(-1)
    return columns


def _conform_flag(name: str, flag: Any, leading: tuple[int, ...], checks: Checks) -> Any:
    flag = as_array(flag)
    if flag.shape != leading:
        raise ValueError(f"{name}: expected shape {leading}, got {tuple(flag.shape)}")
    if flag.dtype is torch.bool or flag.dtype == np.bool_:
        return flag
    if isinstance(flag, np.ndarray):
        return checked_cast(name, flag, np.bool_)[0]
    return checks.cast(name, flag, np.bool_, None)


def _earlier_rows(block: Block) -> Indices:
    """For each row, the last one before it that has its lane, or -1. `SKIP` rows have none and are none."""
    lanes, earlier = block.lanes, np.full(len(block.lanes), -1)
    if (lanes[1:] > lanes[:-1]).all():
        return earlier
    rows = np.flatnonzero(~block.rows_marked(SKIP))
    rows = rows[np.argsort(lanes[rows], kind="stable")]
    is_same = lanes[rows[1:]] == lanes[rows[:-1]]
    earlier[rows[1:][is_same]] = rows[:-1][is_same]
    return earlier
