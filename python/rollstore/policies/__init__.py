"""Policies, exploration noises, and the loader of checkpoints."""

from __future__ import annotations

import os
from typing import Any

from rollstore.policies.base import Context, Policy
from rollstore.policies.noise import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise

__all__ = ["Context", "EpsilonGreedy", "GaussianNoise", "OrnsteinUhlenbeckNoise", "Policy", "load"]


def load(path: str | os.PathLike[str], *, model: Any = None) -> Policy:
    """Read a checkpoint as a policy that gives the env's actions.

    The policy's normalizer is frozen, and its output before scaling is the extra ``policy_action``.

    Args:
        path: An OmniSafe run or checkpoint, a DI-engine checkpoint, a ``torch.export`` program or
            a Stable-Baselines3 zip.
        model: The network to load the weights into, where the file does not describe it.
    """
    from rollstore.policies import checkpoints  # Late, because it imports torch.

    return checkpoints.load(path, model=model)
