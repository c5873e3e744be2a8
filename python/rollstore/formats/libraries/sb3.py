"""Stable-Baselines3's replay buffers, saved or as their attributes: rings with an axis for the envs."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Column, Lazy, Tree, joined, mapped, marks, scan, spans
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.given_spaces import with_spaces
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import map_leaves


def recognise(reading: Reading) -> bool:
    """Whether it has a ring's position."""
    return reading.has("pos", "full", "observations", "dones")


def read(reading: Reading) -> Recording:
    """Read the rows in use, env by env, oldest first."""
    content, fields = reading.content, Fields(reading)
    numbers = [content[fields.require(key)] for key in ("pos", "full")]
    position, is_full = (int(number[()] if hasattr(number, "shape") else number) for number in numbers)
    dones = fields.tree("dones")
    if len(dones.shape) != 2 or not 0 <= position <= dones.shape[0]:
        raise FormatError(f"expected 'dones' of shape (rows, envs) and 'pos' among those rows, got {dones.shape}")
    (capacity, envs), shares_obs = dones.shape, content.get("next_observations") is None
    # With optimize_memory_usage, the newest next observation has overwritten the oldest row's.
    oldest = position + shares_obs
    starts, lengths = ([oldest, 0], [max(capacity - oldest, 0), position]) if is_full else ([0], [position])
    count = sum(lengths)

    def by_env(tree: Tree) -> Any:
        def join(column: Column) -> Column:
            shape = column.shape[2:]
            ring = lambda env: spans(mapped(column, lambda rows: rows[:, env], shape, column.dtype), starts, lengths)  # noqa: E731
            return joined(ring, [count] * envs, shape, column.dtype)

        return map_leaves(join, tree)

    def flag(column: Column) -> Column:
        return mapped(by_env(column), lambda values: values != 0, (), bool)

    firsts = np.arange(envs) * count
    rows = Rows(
        obs=by_env(fields.tree("observations")),
        action=by_env(fields.tree("actions")),
        reward=by_env(fields.tree("rewards")),
        next_obs=None if shares_obs else by_env(fields.tree("next_observations")),
        done=flag(dones),
        first=marks(firsts, count * envs),
        unknown_start=marks(firsts if is_full and oldest else [], count * envs),
        env=Lazy((count * envs,), np.dtype(np.int64), lambda start, stop: np.arange(start, stop) // count),
    )
    if fields.find("timeouts") and content.get("handle_timeout_termination", True):
        rows.truncated, rows.done_means = flag(fields.tree("timeouts")), "terminated"
    known = [content.get(key) for key in ("observation_space", "action_space")]
    observation_space, action_space = (space if isinstance(space, spaces.Space) else None for space in known)
    if isinstance(action_space, spaces.Box) and _is_scaled(rows.action, action_space):
        reading.note("Stable-Baselines3 stores actions scaled to [-1, 1]: those are the extra 'policy_action'")
        low, high, own = action_space.low.ravel(), action_space.high.ravel(), rows.action
        rows.action = mapped(
            own, lambda a: low + 0.5 * (a + 1) * (high - low), own.shape[1:], np.result_type(own.dtype, low)
        )
        rows.extras["policy_action"] = own
    reading.origin["columns"].clear()
    rows.action_space = action_space
    return with_spaces(record(rows, reading), observation_space, action_space, reading)


def _is_scaled(actions: Column, space: spaces.Box) -> bool:
    """Its algorithms scale them. A loop of somebody's own that uses its buffer does not."""
    is_unit = (space.low == -1).all() and (space.high == 1).all()
    return bool(
        space.is_bounded() and not is_unit and all(np.abs(chunk).max() <= 1 + 1e-6 for _, chunk in scan(actions))
    )
