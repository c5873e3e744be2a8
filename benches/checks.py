"""What a batch drawn from `Steps` must hold, worked out with NumPy alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from benches.harness import expect
from benches.steps import Array, Steps, flatten

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
N_STEP, SLICE, STACK = 3, 64, 4

Window = Callable[[Steps, Array], dict[str, Array]]
"""The right batch, given the number of the step at which each of its windows starts."""


def single(steps: Steps, at: Array) -> dict[str, Array]:
    return {key: column[at] for key, column in steps.columns.items()}


def n_step(steps: Steps, at: Array) -> dict[str, Array]:
    taken = np.minimum(N_STEP, steps.length - at % steps.length)
    last = single(steps, at + taken - 1)
    rewards = steps["reward"].take(at[:, None] + np.arange(N_STEP), mode="clip")
    weights = GAMMA ** np.arange(N_STEP) * (np.arange(N_STEP) < taken[:, None])
    return last | {
        "obs": steps["obs"][at],
        "action": steps["action"][at],
        "reward": (rewards * weights).sum(1).astype(np.float32),
        "discount": (GAMMA**taken * ~last["terminated"]).astype(np.float32),
    }


def slices(steps: Steps, at: Array) -> dict[str, Array]:
    expect((at % steps.length + SLICE <= steps.length).all(), "slices within one episode")
    return single(steps, at[:, None] + np.arange(SLICE))


def stacks(steps: Steps, at: Array) -> dict[str, Array]:
    first = at - at % steps.length
    obs = steps["obs"][np.maximum(at[:, None] + np.arange(1 - STACK, 1), first[:, None])]
    next_obs = np.concatenate([obs[:, 1:], steps["next_obs"][at, None]], axis=1)
    return single(steps, at) | {"obs": obs, "next_obs": next_obs}


def numbers(batch: Mapping[str, Any]) -> Array:
    """The number of the first step in each of a batch's windows."""
    action = batch["action"].numpy()
    return np.asarray(action.reshape(len(action), -1)[:, 0], np.int64)


def check(batch: Mapping[str, Any], steps: Steps, window: Window = single, *, strict: bool = True) -> None:
    """Raise `WrongOutput` unless the batch is right.

    Ours are held to every key, shape, dtype and row. A peer (not `strict`) may leave out keys, use
    other dtypes and trailing axes, and do as it likes near an episode's ends.
    """
    got = flatten(batch)
    at = numbers(got)
    rows = np.full(len(at), True)
    if not strict:
        place = at % steps.length
        rows = (place >= STACK) & (place < steps.length - (SLICE if window is slices else STACK))
    for key, right in window(steps, at[rows]).items():
        if key not in got and not strict:
            continue
        expect(isinstance(got.get(key), torch.Tensor), f"a tensor for {key}")
        value = got[key].numpy()[rows]
        if strict:
            form = (right.shape, right.dtype)
            expect((value.shape, value.dtype) == form, f"{key} as {form}")
        value = value.reshape(right.shape)
        computed = window is n_step and key in ("reward", "discount")
        same = np.allclose(value, right, atol=1e-5) if computed else np.array_equal(value, right)
        expect(same, f"the stored values of {key}")
