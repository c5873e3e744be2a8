"""Generalised advantage estimation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arguments import real_number
from rollstore.arrays import to_numpy
from rollstore.nested import map_leaves


def gae(
    batch: Mapping[str, Any],
    value: Any,
    next_value: Any | Callable[[Any], Any],
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
    reward: str = "reward",
) -> tuple[Any, Any]:
    """Generalised advantage estimation: return each step's advantage, and its value target (advantage plus value).

    Nothing is bootstrapped after a termination, and no sum crosses the end of an episode. A truncation without a final
    observation is bootstrapped from the step's own value. With several agents, each has its own ends. Masked steps and
    absent agents have the advantage 0.

    Both results have the shape, dtype and device of `value`, and no gradients.

    Args:
        batch: What `Collector.rollout` returned, or any dict with a reward, `terminated` and `truncated` of shape
            (steps, envs).
        value: The value of each `obs`, in the shape of the reward.
        next_value: The value of each `next_obs`, in the same shape. Or a function of a batch of observations, such as
            the critic. It is called once, on those that have no value yet: after a truncation or a cut, and after the
            last step.
        gamma: The discount.
        lam: GAE's λ. 0 gives the one-step TD error, and 1 the whole return minus the value.
        reward: The key to sum. "cost" gives the cost advantage of safe RL.
    """
    gamma, lam = real_number("gamma", gamma, most=1), real_number("lam", lam, most=1)
    if missing := [key for key in (reward, "terminated", "truncated") if key not in batch]:
        raise ValueError(f"batch: expected a rollout with the key {missing[0]!r}, got the keys {list(batch)}")
    arrays = _Arrays(value)
    rewards = arrays.numbers(batch[reward])
    values = _shaped("value", arrays.numbers(value), rewards.shape)
    ends = _Ends(batch, arrays, tuple(rewards.shape))
    if callable(next_value):
        following = arrays.module.concatenate([values[1:], values[-1:]])
        if len((places := arrays.nonzero(ends.lacks_value))[0]):
            with arrays.without_gradients():
                found = next_value(map_leaves(lambda leaf: arrays.pick(leaf, places), batch["next_obs"]))
            following[places] = _shaped(
                "next_value's result", arrays.numbers(found), (len(places[0]), *values.shape[2:])
            )
    else:
        following = _shaped("next_value", arrays.numbers(next_value), rewards.shape)
    if ends.lacks_obs is not None:
        following = arrays.module.where(ends.widened(ends.lacks_obs), values, following)
    advantage = arrays.sums((rewards, values, following), (ends.bootstraps, ends.continues, ends.present), gamma, lam)
    return arrays.like_value(advantage), arrays.like_value(advantage + values)


def _shaped(name: str, array: Any, shape: Any) -> Any:
    """A network's last axis of one is dropped. Any other difference would be broadcast into something else."""
    if tuple(array.shape) not in (tuple(shape), (*shape, 1)) and (*array.shape, 1) != tuple(shape):
        raise ValueError(f"{name}: expected the shape {tuple(shape)}, as the rewards have, got {tuple(array.shape)}")
    return array.reshape(shape)


class _Ends:
    """The flags of `_core.gae`, in the shape of the rewards; and two for each step of an env.

    Attributes:
        lacks_value: Its `next_obs` is needed, and is not the `obs` of the next row.
        lacks_obs: Its `next_obs` is not known. None if all are.
    """

    def __init__(self, batch: Mapping[str, Any], arrays: _Arrays, shape: tuple[int, ...]) -> None:
        self._arrays, self._shape = arrays, shape
        terminated, truncated = arrays.flags(batch["terminated"]), arrays.flags(batch["truncated"])
        if terminated.ndim != 2 or tuple(terminated.shape) != shape[:2] or not shape[0]:
            raise ValueError(
                f"batch: expected flags of the shape (steps, envs) of {shape}, got {tuple(terminated.shape)}"
            )
        present = arrays.flags(batch["mask"]) if "mask" in batch else terminated | True
        goes_on = present & ~arrays.flags(batch["is_first"]) if "is_first" in batch else present
        continues = ~(terminated | truncated)
        continues[:-1] &= goes_on[1:]
        continues[-1] = False
        self.lacks_value, self.lacks_obs = present & ~(continues | terminated), None
        if "has_final_obs" in batch and arrays.may_have(lacks_obs := ~arrays.flags(batch["has_final_obs"])):
            self.lacks_value, self.lacks_obs = self.lacks_value & ~lacks_obs, lacks_obs
        self.bootstraps, self.continues, self.present = map(self.widened, (~terminated, continues, present))
        own = {
            key: self.widened(arrays.flags(batch[key]))
            for key in ("agent_terminated", "agent_truncated", "agent_present")
            if key in batch and tuple(batch[key].shape) == shape[:3]
        }
        if "agent_terminated" in own:
            self.bootstraps = self.bootstraps & ~own["agent_terminated"]
            self.continues = self.continues & ~own["agent_terminated"]
        if "agent_truncated" in own:
            self.continues = self.continues & ~own["agent_truncated"]
        if "agent_present" in own:
            self.present = self.present & own["agent_present"]

    def widened(self, flags: Any) -> Any:
        more = len(self._shape) - flags.ndim
        return self._arrays.module.broadcast_to(flags[(..., *[None] * more)], self._shape) if more else flags


class _Arrays:
    """NumPy and the core do the work on the CPU, and torch does on any other device, which nothing then leaves."""

    def __init__(self, value: Any) -> None:
        self._torch: Any = sys.modules["torch"] if hasattr(value, "detach") else None
        self._value = value if self._torch else np.asarray(value)
        if "float" not in str(self._value.dtype):
            raise TypeError(f"value: expected floats, got {self._value.dtype}")
        self._device = value.device if self._torch and not value.is_cpu else None
        self.module: Any = np if self._device is None else self._torch
        self._dtype = getattr(self.module, "float64" if str(self._value.dtype).endswith("64") else "float32")

    def numbers(self, array: Any) -> Any:
        if self._device is None:
            return np.asarray(to_numpy(array), self._dtype)
        return self._torch.as_tensor(array, dtype=self._dtype, device=self._device).detach()

    def flags(self, array: Any) -> Any:
        if self._device is None:
            return np.asarray(to_numpy(array), bool)
        return self._torch.as_tensor(array, dtype=self._torch.bool, device=self._device)

    def may_have(self, flags: Any) -> bool:
        """A look at a device's flags would wait for it."""
        return self._device is not None or bool(flags.any())

    def nonzero(self, flags: Any) -> Any:
        return divmod(np.flatnonzero(flags), flags.shape[1]) if self._device is None else flags.nonzero(as_tuple=True)

    def pick(self, leaf: Any, places: Any) -> Any:
        if hasattr(leaf, "detach"):
            return leaf[
                tuple(self._torch.as_tensor(index, device=leaf.device) for index in places) if self._torch else places
            ]
        return leaf[to_numpy(places)]

    def without_gradients(self) -> contextlib.AbstractContextManager[Any]:
        return self._torch.no_grad() if self._torch else contextlib.nullcontext()

    def sums(self, numbers: tuple[Any, ...], flags: tuple[Any, ...], gamma: float, lam: float) -> Any:
        if self._device is None:
            flat = [[np.ascontiguousarray(array).reshape(-1) for array in group] for group in (numbers, flags)]
            return _core.gae(flat[0], flat[1], max(1, numbers[0][0].size), gamma, lam).reshape(numbers[0].shape)
        (reward, value, following), (bootstraps, continues, present), where = numbers, flags, self._torch.where
        advantage = where(present, reward + gamma * where(bootstraps, following, 0) - value, 0)
        rows, decays = advantage.unbind(), ((continues & present).to(self._dtype) * (gamma * lam)).unbind()
        for time in reversed(range(len(rows) - 1)):
            rows[time].addcmul_(decays[time], rows[time + 1])
        return advantage

    def like_value(self, array: Any) -> Any:
        array = array.reshape(self._value.shape)
        if self._torch is None:
            return array.astype(self._value.dtype, copy=False)
        return (array if self._device is not None else self._torch.from_numpy(array)).to(self._value.dtype)
