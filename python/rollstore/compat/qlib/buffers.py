"""Hands whole episodes to either kind of buffer."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.compat.qlib.batch import as_batch
from rollstore.nested import map_leaves

Row = dict[str, Any]
"""Tianshou's keys: obs, act, rew, done, obs_next, info and policy."""


def is_vectorized(buffer: Any) -> bool:
    """Whether it is one of Tianshou's buffers from 0.4 on, which take a batch with a row for each env."""
    return hasattr(buffer, "last_index")


def store_vectorized(buffer: Any, rows: list[Row], env: int, *, truncated: bool) -> int:
    """Add an episode to such a buffer, and return the index of its first row."""
    batch = sys.modules["tianshou.data"].Batch
    for row in rows:
        flags = {"terminated": row["done"] and not truncated, "truncated": row["done"] and truncated}
        policy = {"hidden_state" if key == "_state" else key: value for key, value in row["policy"].items()}
        *_, starts = buffer.add(
            batch([{**row, **flags, "policy": policy}]), buffer_ids=[env % getattr(buffer, "buffer_num", 1)]
        )
    return int(starts[0])


def store(buffer: Any, rows: list[Row], *, truncated: bool) -> None:
    """Add an episode to one of rollstore's buffers or writers, or to one of Tianshou 0.3's buffers."""
    if not hasattr(type(buffer), "add_episode"):
        for row in rows:
            buffer.add(**{key: as_batch(value) for key, value in row.items()})
        return
    if missing := [name for name in buffer.extras if name not in rows[0]["policy"]]:
        raise ValueError(f"buffer: its extras {missing} are not among the policy's, {list(rows[0]['policy'])}")
    last = np.arange(len(rows)) == len(rows) - 1
    names = {"obs": "obs", "action": "act", "reward": "rew", "next_obs": "obs_next"}
    episode = {name: _stack([row[key] for row in rows]) for name, key in names.items()}
    episode |= {name: _stack([row["policy"][name] for row in rows]) for name in buffer.extras}
    buffer.add_episode({**episode, "terminated": last & (not truncated), "truncated": last & truncated})


def clear(buffer: Any) -> None:
    """Empty a buffer. A writer keeps what it has written."""
    if not hasattr(type(buffer), "add_episode"):
        buffer.reset()
    elif hasattr(buffer, "clear"):
        buffer.clear()


def _stack(values: list[Any]) -> Any:
    return map_leaves(lambda *leaves: np.stack([to_numpy(leaf) for leaf in leaves]), *values)
