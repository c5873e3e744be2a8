"""The steps of `Collector.rollout`, as arrays of shape (steps, envs, ...)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.arrays import beside, copy_of, put_rows, upload
from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.trees import Nesting, Tree, is_under
from rollstore.collection.loop.loop import Loop
from rollstore.collection.loop.observations import LaneTable
from rollstore.collection.loop.stage import Stage
from rollstore.nested import leaves, map_leaves
from rollstore.policies.base import Context
from rollstore.sampling.narrowing import is_blurred
from rollstore.storage.block import NO_OBS, Columns, Indices
from rollstore.storage.schema import STEP_KEYS

_OWN_KEYS = ("is_first", "mask", "has_final_obs")
_ALWAYS_NARROWED = ("obs", "next_obs", "action", "policy_action", "reward", "cost")


class RolloutArrays(Stage):
    """Takes a row for each block of steps. Where a lane has no step, its values are zeros."""

    def __init__(self, loop: Loop, steps: int) -> None:
        self._loop, self._shape, self._row = loop, (steps, loop.envs.num_envs), 0
        self._policy_action = LaneTable(loop.envs.num_envs)
        self._arrays: Columns = {}
        self._names: set[str] = set()
        self._fitting: dict[str, Any] = {}  # The dtype and shape of each column's last values, which are known to fit.
        self._mask, self._has_final_obs = np.zeros(self._shape, np.bool_), np.ones(self._shape, np.bool_)

    def is_full(self) -> bool:
        return self._row == self._shape[0]

    def chosen(self, lanes: Indices, action: Columns, context: Context) -> Columns:
        own = {f"policy_{name}": copy_of(column) for name, column in action.items()}
        self._policy_action.put(lanes, own, own)
        return action

    def written(self, block: Arrived, ended: Indices | None) -> None:
        self._check_names(block.columns)
        for name, values in self._columns_of(block).items():
            self._put(name, block.lanes, values)
        self._mask[self._row, block.lanes] = True
        if block.marks is not None:
            self._has_final_obs[self._row, block.lanes] = ~block.rows_marked(NO_OBS)
        self._row += 1

    def _check_names(self, columns: Columns) -> None:
        if not self._row:
            self._names = set(columns)
            taken = [key for key in _OWN_KEYS if key in columns]
            if taken:
                raise ValueError(f"extras: expected names that a rollout does not use, got {taken}")
        odd = (columns.keys() ^ self._names) - {"cost"}  # An env may report a cost only when it has one.
        if odd:
            raise ValueError(
                f"extras: expected the same ones at each step of a rollout, got {sorted(odd)} at only some"
            )

    def _columns_of(self, block: Arrived) -> Columns:
        seen = self._loop.features.seen
        before, after = seen.columns_of(block.lanes), seen.after(block)
        columns = self._policy_action.of(block.lanes, self._policy_action.columns) | block.columns
        for name in seen.names:
            columns[name], columns[f"next_{name}"] = before[name], after[name]
        columns["is_first"] = self._loop.episodes.lengths[block.lanes] == 1
        return columns

    def _put(self, name: str, lanes: Indices, values: Any) -> None:
        if self._fitting.get(name) != (values.dtype, values.shape[1:]):
            self._fit(name, values)
        array = self._arrays[name]
        if type(array) is np.ndarray:
            array[self._row if len(lanes) == self._shape[1] else (self._row, lanes)] = values
            return
        values = beside(array, values) if type(values) is np.ndarray else values.to(array.dtype)
        if len(lanes) == self._shape[1]:
            array[self._row] = values
        else:
            put_rows(array[self._row], lanes, values)

    def _fit(self, name: str, values: Any) -> None:
        """Make the column's array, or widen its dtype for these values."""
        if name not in self._arrays:
            self._arrays[name] = self._zeros(name, values)
        array = self._arrays[name]
        if values.shape[1:] != array.shape[2:]:
            expected, got = tuple(array.shape[2:]), tuple(values.shape[1:])
            raise ValueError(f"{name}: expected the shape {expected} as at the first step, got {got}")
        if type(array) is np.ndarray and not array.dtype.hasobject:
            self._arrays[name] = array.astype(np.promote_types(array.dtype, _kept_dtype(name, values)), copy=False)
        self._fitting[name] = values.dtype, values.shape[1:]

    def _zeros(self, name: str, values: Any) -> Any:
        shape = *self._shape, *values.shape[1:]
        if type(values) is not np.ndarray:
            is_double = values.is_floating_point() and values.itemsize == 8
            return (values[:0].float() if is_double and _is_narrowed(name) else values).new_zeros(shape)
        if values.dtype.kind in "OU":
            return np.full(shape, "", object)
        return np.zeros(shape, _kept_dtype(name, values))

    def nested(self) -> dict[str, Any]:
        """Return the rollout by key, as `Collector.rollout` has it."""
        nesting = Nesting(self._loop.actor.nesting)
        for key, like in (("next_obs", nesting["obs"]), ("policy_action", self._loop.envs.actions)):
            nesting.setdefault(key, Tree(key, like.names))
        values = nesting.nest(self._arrays) | {"mask": self._mask, "has_final_obs": self._has_final_obs}
        first = {key: values.pop(key) for key in (*STEP_KEYS, "policy_action")}
        last = {key: values.pop(key) for key in _OWN_KEYS}
        rollout = first | values | last
        if not self._has_final_obs.all():
            rows = np.flatnonzero(~self._has_final_obs)
            for array in leaves(rollout["next_obs"]).values():
                _erase(array.reshape(-1, *array.shape[2:]), rows)
        return rollout


def _erase(array: Any, rows: Indices) -> None:
    if type(array) is np.ndarray:
        array[rows] = "" if array.dtype.hasobject else 0
    else:
        put_rows(array, rows, array.new_zeros((len(rows), *array.shape[1:])))


def _is_narrowed(name: str) -> bool:
    return any(is_under(name, key) for key in _ALWAYS_NARROWED)


def _kept_dtype(name: str, values: Any) -> Any:
    """As a sampler gives it. Whether float32 suits an extra shows only when the rollout is whole."""
    return np.float32 if values.dtype == np.float64 and _is_narrowed(name) else values.dtype


def side_by_side(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return several workers' rollouts as one, in memory of its own. Zeros stand for a cost that a worker lacks."""
    joined = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        like = next(part[key] for part in parts if key in part)
        if key != "cost" and not all(key in part for part in parts):
            raise ValueError(f"extras: expected the same ones from each worker, got {key!r} from only some")
        each = [
            part[key] if key in part else np.zeros(part["mask"].shape + like.shape[2:], like.dtype) for part in parts
        ]
        joined[key] = map_leaves(lambda *columns: np.concatenate(columns, axis=1), *each)
    return joined


def as_tensors(rollout: dict[str, Any]) -> dict[str, Any]:
    """Return all but text as tensors, on the device of the rewards."""
    import torch

    reward = rollout["reward"]
    device = torch.device("cpu") if type(reward) is np.ndarray else reward.device

    def tensor(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype.hasobject:
            return leaf
        if type(leaf) is np.ndarray:
            return upload(torch.from_numpy(_narrowed(leaf)), device)
        return _narrowed(leaf)

    return {key: map_leaves(tensor, nested) for key, nested in rollout.items()}


def _narrowed(values: Any) -> Any:
    """float64 values as float32, unless that would blur them, as it does Unix times."""
    if "float64" not in str(values.dtype):
        return values
    narrow = values.astype(np.float32) if type(values) is np.ndarray else values.float()
    return values if is_blurred(values, narrow) else narrow
