"""Adding a rollout of shape (steps, envs, ...) to a buffer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import Array, checked_cast, kind_of, to_numpy
from rollstore.nested import map_leaves, matched
from rollstore.storage.bulk import begin_episodes, in_mid_episode, lack_next_obs
from rollstore.storage.schema import STEP_KEYS, Field, Schema


def extend(target: Any, schema: Schema, envs: Sequence[int], batch: Mapping[str, Any], autoreset: str | None) -> None:
    """All shapes are checked before any step is stored."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch: expected a dict, as rollout() returns, got {type(batch).__name__}")
    keys, given = (*STEP_KEYS, *schema.extras), {*batch.keys()}
    if missing := [key for key in keys if key not in given]:
        raise ValueError(f"batch: expected the keys {', '.join(keys)}, got none for {', '.join(missing)}")
    if "cost" in given and "cost" not in keys:
        raise ValueError("cost: the buffer has no such extra. Declare it in extras=, or leave it out of the batch")
    shape = tuple(np.shape(batch["terminated"]))
    if len(shape) != 2 or shape[1] != len(envs):
        raise ValueError(f"terminated: expected the shape (steps, {len(envs)}), for {len(envs)} envs, got {shape}")
    flags = {"terminated", "truncated", "mask", "is_first", "has_final_obs"} & given
    values: dict[str, Any] = {key: _checked(key, Field(key, "step", "bool", []), batch[key], shape) for key in flags}
    on_host = getattr(target, "_values", None) is None
    for key in (key for key in keys if key not in flags):
        values[key] = matched(
            lambda name, number, leaf: _checked(name, schema.fields[number], leaf, shape, on_host),
            schema.tree["obs" if key == "next_obs" else key],
            batch[key],
            key,
        )
    lanes = np.array(envs)
    for step, mask in enumerate(values.get("mask", np.ones(shape, np.bool_))):
        if mask.any():
            _say_what_is_known(target, lanes[mask], {key: values[key][step, mask] for key in flags})
            rows = 0 if target.num_envs is None else slice(None) if mask.all() else mask.nonzero()[0]
            row = map_leaves(lambda leaf, at=(step, rows): leaf[at], {key: values[key] for key in keys})
            extras = {key: row.pop(key) for key in schema.extras}
            target.add(**row, extras=extras, envs=lanes[mask], autoreset=autoreset)


def _checked(name: str, field: Field, leaf: Any, shape: tuple[int, ...], on_host: bool = True) -> Any:
    leaf = to_numpy(leaf) if on_host or kind_of(leaf) == "numpy" else leaf
    if tuple(leaf.shape) != (expected := shape if field.variable else (*shape, *field.shape)):
        raise ValueError(f"{name}: expected shape {expected}, got {tuple(leaf.shape)}")
    if field.variable or type(leaf) is not np.ndarray or np.can_cast(leaf.dtype, field.dtype):
        return leaf
    cast, is_rounded = checked_cast(name, leaf, field.dtype)
    return leaf if is_rounded else cast  # `add` knows whether rounding was asked for.


def _say_what_is_known(target: Any, lanes: Array, flags: Mapping[str, Array]) -> None:
    if "is_first" in flags:
        begin_episodes(target, lanes[flags["is_first"]])
        in_mid_episode(target, lanes[~flags["is_first"]])
    if "has_final_obs" in flags:
        lack_next_obs(target, lanes[~flags["has_final_obs"]])
