"""Turns whatever the user passed as `policy` into a `Policy`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rollstore.policies.agents import AgentPolicies
from rollstore.policies.base import Context, Policy
from rollstore.policies.checkpoints import load
from rollstore.policies.uniform import RandomPolicy


class FunctionPolicy(Policy):
    """A function from a batch of observations to a batch of actions."""

    _may_give_extras = False

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, None, None]:
        return self.function(obs), None, None


def is_module(thing: Any) -> bool:
    """Whether `thing` is a torch module, found out without importing torch."""
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].nn.Module)


def _is_sb3(kind: type) -> bool:
    return kind.__module__.startswith("stable_baselines3.")


def as_policy(policy: Any, *, trust: bool = False) -> Policy:
    """Return a `Policy` that shares the weights of `policy`. With `trust`, a checkpoint may run its code."""
    if policy is None:
        return RandomPolicy()
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, (str, os.PathLike)):
        return load(policy, trust=trust)
    if isinstance(policy, Mapping):
        return AgentPolicies({agent: as_policy(own, trust=trust) for agent, own in policy.items()})
    if any(kind.__name__ in ("BaseAlgorithm", "BasePolicy") and _is_sb3(kind) for kind in type(policy).__mro__):
        from rollstore.policies.checkpoints.sb3 import from_live

        return from_live(policy)
    if is_module(policy):
        from rollstore.policies.modules import ModulePolicy

        return ModulePolicy(policy)
    if callable(policy) and not isinstance(policy, type):
        return FunctionPolicy(policy)
    got = f"the class {policy.__name__}" if isinstance(policy, type) else type(policy).__name__
    raise TypeError(
        f"policy: expected None, a function, a torch.nn.Module, a checkpoint's path or a rollstore.Policy, got {got}"
    )
