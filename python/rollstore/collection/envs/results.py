"""The columns of what several single envs' `step` returned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.envs.arrays import flags, reals
from rollstore.storage.block import Columns


def step_columns(rewards: Sequence[Any], terminated: Sequence[Any], truncated: Sequence[Any]) -> Columns:
    """Return the columns that every step has beside its observation and action, from each env's values."""
    count = len(rewards)
    return {
        "reward": reals("reward", rewards),
        "terminated": flags("terminated", terminated, count),
        "truncated": flags("truncated", truncated, count),
    }


def unpack(results: Sequence[Sequence[Any]]) -> tuple[Sequence[Any], Columns, Sequence[dict[str, Any]]]:
    """Return the observations, the other columns and the infos of steps of four, five or six values."""
    values = tuple(zip(*results, strict=True))
    costs: Sequence[Any] | None = None
    terminated: Sequence[Any]
    truncated: Sequence[Any]
    if len(values) == 5:
        obs, rewards, terminated, truncated, infos = values
    elif len(values) == 6:
        obs, rewards, costs, terminated, truncated, infos = values
    elif len(values) == 4:
        obs, rewards, done, infos = values
        truncated = [bool(end and info.get("TimeLimit.truncated")) for end, info in zip(done, infos, strict=True)]
        terminated = [bool(end) and not timeout for end, timeout in zip(done, truncated, strict=True)]
    else:
        raise ValueError(f"env.step: expected 4, 5 or 6 values, got {len(values)}")

    columns = step_columns(rewards, terminated, truncated)
    if costs is None and any(infos):
        costs = costs_in(infos)
    if costs is not None:
        columns["cost"] = without_unit_axis(reals("cost", costs))
    return obs, columns, infos


def without_unit_axis(column: Any) -> Any:
    """An env may give a number as an array of one."""
    if column.shape[1:] == (1,):
        return column[:, 0]
    return column


def is_numeric(cost: Any) -> bool:
    """An info's "cost" may be something else than a safety cost."""
    try:
        return type(cost) is float or np.asarray(to_numpy(cost)).dtype.kind in "biuf"
    except (ValueError, TypeError, RuntimeError):
        return False


def costs_in(infos: Sequence[Mapping[str, Any]]) -> list[Any] | None:
    """Return each info's cost, 0 where it has none, or None if no info has one."""
    for info in infos:
        if "cost" in info and is_numeric(info["cost"]):
            zero = np.zeros(np.shape(info["cost"]))[()]
            return [info.get("cost", zero) for info in infos]
    return None
