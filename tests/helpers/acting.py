"""Calls a loaded policy as the stepping loop does."""

from pathlib import Path

import numpy as np

from rollstore.policies import Context

DATA = Path(__file__).parent.parent / "data"


def act(policy, obs, *, rng=None):
    """The env's actions and the policy's own; sampled if there is a generator."""
    n = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    context = Context(np.arange(n), rng or np.random.default_rng(0), deterministic=rng is None)
    action, _, extras = policy.act(obs, policy.initial_state(n), context)
    return action, extras["policy_action"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)
