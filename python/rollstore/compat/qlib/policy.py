"""Tianshou 0.3's policies and action noises, in the form that the stepping loop drives."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rollstore.arrays import to_numpy
from rollstore.collection.envs.trees import copy, put, take, widen
from rollstore.compat.qlib.batch import as_batch, as_tree
from rollstore.nested import map_leaves
from rollstore.policies import Context, Policy
from rollstore.policies.noise import Noise
from rollstore.storage.block import Indices


def takes_batches(policy: Any) -> bool:
    """Whether it is called as ``policy(batch, state)``, rather than in one of rollstore's ways."""
    if isinstance(policy, Policy) or not callable(policy):
        return False
    if hasattr(policy, "process_fn"):
        return True
    parameters = inspect.signature(policy.forward if isinstance(policy, torch.nn.Module) else policy).parameters
    positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(second.default is second.empty or "state" in second.name for second in positional[1:2])


class BatchPolicy(Policy):
    """Calls ``policy(batch, state)`` in whichever mode, training or evaluation, its owner left it.

    Such a policy shows its state only by returning one, so that is kept here rather than by the loop.

    Attributes:
        latest: The `policy` part of the last result, with the new state as `_state`.
    """

    def __init__(self, policy: Any, num_envs: int, explores: bool) -> None:
        self.policy, self._explores = policy, explores
        self.no_grad = True
        self.latest: dict[str, Any] = {}
        self._num_envs = num_envs
        self._state: Any = None

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, None, None]:
        empty: dict[str, Any] = {key: {} for key in ("act", "rew", "done", "info", "obs_next", "policy", "state")}
        with torch.set_grad_enabled(not self.no_grad):
            batch = as_batch({"obs": obs, **empty})
            result = self.policy(batch, as_batch(take(self._state, context.envs)))
            parts = as_tree(result) if hasattr(result, "keys") else getattr(result, "__dict__", {})
            if "act" not in parts:
                raise TypeError(f"policy: expected it to return a Batch with `act`, got {type(result).__name__}")
            self.latest = dict(as_tree(parts.get("policy")) or {})
            state = as_tree(parts.get("state"))
            if state is not None and not (isinstance(state, dict) and not state):
                self.latest["_state"] = copy(state)
                known = _zeroed(widen(state, self._num_envs)) if self._state is None else copy(self._state)
                self._state = put(known, context.envs, state)
        return (
            self.policy.exploration_noise(to_numpy(parts["act"]), batch) if self._explores else parts["act"],
            None,
            None,
        )

    def restart(self, envs: Indices | None = None) -> None:
        """Zero the state of these envs, or forget all state."""
        if envs is None or self._state is None:
            self._state = None
        elif len(envs):
            with torch.set_grad_enabled(not self.no_grad):
                self._state = put(copy(self._state), envs, _zeroed(take(self._state, envs)))


def _zeroed(state: Any) -> Any:
    def zero(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.zeros_like(leaf)
        return np.full_like(leaf, None if leaf.dtype == object else 0)

    return map_leaves(zero, state)


class CalledNoise(Noise):
    """Adds ``noise(shape)`` to a batch of actions."""

    def __init__(self, noise: Any) -> None:
        if not callable(noise):
            raise TypeError(f"action_noise: expected a function of the actions' shape, got {noise!r}")
        self._noise = noise

    def _apply(self, action: Any, state: Any, space: Space[Any], context: Context) -> tuple[Any, Any]:
        noise = np.asarray(self._noise(action.shape))
        if not np.can_cast(noise.dtype, action.dtype, "same_kind"):
            raise ValueError(f"action_noise: cannot add {noise.dtype} noise to {action.dtype} actions")
        return (action + noise).astype(action.dtype), None
