"""The steps of `Collector.rollout`, as arrays of shape (steps, envs, ...)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.arrays import beside, to_numpy
from rollstore.collection.loop.frames import pushed
from rollstore.collection.loop.step import Step
from rollstore.nested import leaves, map_leaves

_OWN_KEYS = ("is_first", "mask", "has_final_obs")


class Trajectory:
    """Takes a row for each round of a rollout. Where an env has no step, it is zeros."""

    def __init__(self, steps: int, num_envs: int) -> None:
        self._steps, self._num_envs, self._rows = steps, num_envs, 0
        self._arrays: dict[str, Any] = {}
        self._kinds: dict[str, Any] = {}  # The dtype and shape of each key's last value, which are known to fit.

    def is_full(self) -> bool:
        return self._rows == self._steps

    def add(self, step: Step, stacks: Any, is_first: Any) -> None:
        """`stacks` are what the policy saw, if that is not `step.obs`."""
        row = {
            "obs": step.obs if stacks is None else stacks,
            "action": step.action,
            "reward": step.reward,
            "next_obs": step.next_obs if stacks is None else pushed(stacks, step.next_obs),
            "terminated": step.terminated,
            "truncated": step.truncated,
            "policy_action": step.policy_action,
            **step.extras,
            "is_first": is_first,
        }
        if not self._arrays:
            if taken := [key for key in _OWN_KEYS if key in step.extras]:
                raise ValueError(f"extras: expected names that a rollout does not use, got {taken}")
            shape, self._extras = (self._steps, self._num_envs), set(step.extras)
            self._arrays = {key: map_leaves(self._zeros, value) for key, value in row.items()}
            self._arrays |= {"mask": np.zeros(shape, bool), "has_final_obs": np.ones(shape, bool)}
        place = self._rows if len(step.envs) == self._num_envs else (self._rows, step.envs)
        odd = (step.extras.keys() ^ self._extras) - {"cost"}
        if odd:
            raise ValueError(
                f"extras: expected the same ones at each step of a rollout, got {sorted(odd)} at only some"
            )
        for key, value in row.items():
            if type(value) is np.ndarray and self._kinds.get(key) == (value.dtype, value.shape):
                self._arrays[key][place] = value
                continue
            if key not in self._arrays:  # Such as a cost that an env reports only when it has one.
                self._arrays[key] = map_leaves(self._zeros, value)
            self._arrays[key] = self._put(key, self._arrays[key], value, place)
            self._kinds[key] = (value.dtype, value.shape) if type(value) is np.ndarray else None
        self._arrays["mask"][place] = True
        if step.no_final_obs is not None:
            ended = self._rows, step.envs[step.no_final_obs]
            self._arrays["has_final_obs"][ended] = False
            for leaf in leaves(self._arrays["next_obs"]).values():
                leaf[ended] = "" if leaf.dtype == object else 0
        self._rows += 1

    def _zeros(self, values: Any) -> Any:
        shape = self._steps, self._num_envs, *values.shape[1:]
        if type(values) is not np.ndarray:
            is_double = values.is_floating_point() and values.itemsize == 8
            return (values[:0].float() if is_double else values).new_zeros(shape)
        if values.dtype.kind in "OU":
            return np.full(shape, "", object)
        return np.zeros(shape, _delivered(values.dtype))

    def _put(self, key: str, array: Any, values: Any, place: Any) -> Any:
        if isinstance(array, dict | tuple):
            return map_leaves(lambda own, part: self._put(key, own, part, place), array, values)
        if values.shape[1:] != array.shape[2:]:
            expected, got = tuple(array.shape[2:]), tuple(values.shape[1:])
            raise ValueError(f"{key}: expected the shape {expected} as at the first step, got {got}")
        if type(array) is not np.ndarray:
            values = beside(array, values) if type(values) is np.ndarray else values.to(array.dtype)
        elif values.dtype != array.dtype and array.dtype != np.float32:
            array = array.astype(np.promote_types(array.dtype, _delivered(values.dtype)), copy=False)
        array[place] = values
        return array

    def arrays(self, *, on_host: bool) -> dict[str, Any]:
        return to_numpy(self._arrays) if on_host else self._arrays


def _delivered(dtype: np.dtype[Any]) -> Any:
    """As a sampler gives it."""
    return np.float32 if dtype == np.float64 else dtype


def side_by_side(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The arrays of several workers as one, in memory of their own."""

    def joined(key: str) -> Any:
        like = next(part[key] for part in parts if key in part)
        each = [
            part[key]
            if key in part
            else map_leaves(lambda leaf, of=part["mask"]: np.zeros(of.shape + leaf.shape[2:], leaf.dtype), like)
            for part in parts
        ]
        return map_leaves(lambda *columns: np.concatenate(columns, axis=1), *each)

    return {key: joined(key) for key in dict.fromkeys(key for part in parts for key in part)}


def as_tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    """All but text as tensors, on the device of the rewards."""
    import torch

    device = None if type(arrays["reward"]) is np.ndarray else arrays["reward"].device

    def tensor(leaf: Any) -> Any:
        if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
            return leaf
        return torch.from_numpy(leaf) if device is None else torch.from_numpy(leaf).to(device)

    return {key: map_leaves(tensor, tree) for key, tree in arrays.items()}
