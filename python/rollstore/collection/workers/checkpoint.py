"""All that one worker needs to go on exactly where it was."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import numpy as np

from rollstore.collection.loop.rollout import Rollout
from rollstore.collection.workers.pickling import dumps_faithfully


def save(rollout: Rollout, *, with_globals: bool) -> bytes | None:
    """None if its envs cannot be copied faithfully. `with_globals` is for a process that is the worker's own."""
    try:
        envs = rollout.envs.state()
        own = envs, rollout.state(), rollout.actor.state(), _global_generators() if with_globals else None
        return None if envs is None else dumps_faithfully(own)
    except Exception:  # A simulator may raise anything when it is asked to pickle.
        return None


def restore(rollout: Rollout, saved: bytes, *, with_globals: bool, continues: bool) -> None:
    """`continues` says that the output has the open episodes as they were."""
    envs, loop, actor, generators = pickle.loads(saved)
    rollout.envs.restore(envs)
    rollout.actor.restore(actor)
    rollout.restore(loop, continues=continues)
    if with_globals and generators is not None:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        if generators[2] is not None:
            import torch

            torch.set_rng_state(generators[2])


def _global_generators() -> tuple[Any, ...]:
    return (
        random.getstate(),
        np.random.get_state(),
        sys.modules["torch"].get_rng_state() if "torch" in sys.modules else None,
    )
