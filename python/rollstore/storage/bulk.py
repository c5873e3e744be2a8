"""Storing many steps in one call. These work on writers, buffers and handles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollstore import _core
from rollstore.arrays import checked_cast, to_numpy
from rollstore.nested import matched
from rollstore.storage import infos as stored_infos
from rollstore.storage import values
from rollstore.storage.block import FIRST, NO_OBS, SKIP, START, UNKNOWN_START, Block, Columns, Transitions
from rollstore.storage.schema import STEP_KEYS, Schema

# Steps may carry their infos under this key, in the form in which they are stored.
ENCODED_INFO = "\0info"


def is_target(thing: Any) -> bool:
    """Whether steps can be added to it."""
    return isinstance(thing, _core.Target)


def writer_of(target: Any) -> Callable[[Block], None]:
    """Return a function that stores a block of rows in `target`, or raises and stores none of them.

    A `START` row cuts its lane's open episode, and is stored with the step that follows it. If anybody else cuts or
    writes a lane meanwhile, this function's next step there starts an episode from its own last observation, with an
    unknown start. In a lane where it has had no row, a step goes on with the episode that others left unfinished.
    """
    write: Callable[[Block], None] = target._row_writer()
    if target._schema.info:
        return functools.partial(_write_with_infos, write, target._schema)
    return write


def _write_with_infos(write: Callable[[Block], None], schema: Schema, block: Block) -> None:
    if len(block.infos):
        is_unread = block.rows_marked(SKIP if schema.info is True else SKIP | START)
        infos = stored_infos.split(block.infos, len(block.lanes))
        infos = [{} if unread else info for info, unread in zip(infos, is_unread.tolist(), strict=True)]
        columns = block.columns | _info_columns(schema, stored_infos.encode(infos, schema.info))
        block = Block(block.lanes, columns, (), block.marks, block.origins)
    write(block)


def _info_columns(schema: Schema, encoded: Sequence[Any]) -> Columns:
    return {schema.fields[number].name: encoded[position] for position, number in enumerate(schema.info_fields)}


def columns_of(schema: Schema, key: str, value: Any) -> Columns:
    """Return the leaves of one key of some steps, by the names of their fields."""
    tree = schema.tree["obs" if key == "next_obs" else key]
    if type(tree) is int:
        return {schema.fields[tree].name: value}
    columns: Columns = {}

    def take(name: str, number: int, leaf: Any) -> None:
        columns[schema.fields[number].name] = leaf

    matched(take, tree, value, key)
    return columns


def columns_after(schema: Schema, steps: Mapping[str, Any]) -> Columns:
    """Return the columns of the rows that these steps end in."""
    columns: Columns = {}
    for key in (*STEP_KEYS[1:], *schema.extras):
        if key in steps:
            columns |= columns_of(schema, key, steps[key])
    return columns


def add_rollout(target: Any, envs: Sequence[int], batch: Mapping[str, Any], autoreset: str | None) -> None:
    """Store arrays of shape (steps, envs, ...), as a call of `add` for each step would."""
    schema: Schema = target._schema
    shape = _rollout_shape(schema, batch, len(envs))
    before = _by_rows(schema, columns_of(schema, "obs", batch["obs"]), shape, "")
    columns = _by_rows(schema, columns_after(schema, batch), shape, "next_")
    block = Transitions(np.tile(envs, shape[0]), columns, before=before, width=len(envs), autoreset=autoreset)
    if "mask" in batch:
        block.mark(~_flags("mask", batch["mask"], shape), SKIP)
    if "is_first" in batch:
        is_first = _flags("is_first", batch["is_first"], shape)
        block.mark(is_first, FIRST)
        block.mark(~is_first, UNKNOWN_START)
    if "has_final_obs" in batch:
        block.mark(~_flags("has_final_obs", batch["has_final_obs"], shape), NO_OBS)
    if shape[0]:
        target._write(None, block)


def _rollout_shape(schema: Schema, batch: Mapping[str, Any], num_envs: int) -> tuple[int, ...]:
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch: expected a dict, as rollout() returns, got {type(batch).__name__}")
    keys, given = (*STEP_KEYS, *schema.extras), {*batch.keys()}
    missing = [key for key in keys if key not in given]
    if missing:
        raise ValueError(f"batch: expected the keys {', '.join(keys)}, got none for {', '.join(missing)}")
    if "cost" in given and "cost" not in keys:
        raise ValueError("cost: the buffer has no such extra. Declare it in extras=, or leave it out of the batch")
    shape = tuple(np.shape(batch["terminated"]))
    if len(shape) != 2 or shape[1] != num_envs:
        raise ValueError(f"terminated: expected the shape (steps, {num_envs}), for {num_envs} envs, got {shape}")
    return shape


def _by_rows(schema: Schema, columns: Columns, shape: tuple[int, ...], obs_prefix: str) -> Columns:
    """Return a rollout's columns with their two leading axes as one."""
    rows: Columns = {}
    for field in schema.fields:
        if field.name in columns:
            name = obs_prefix + field.name if field.role == "obs" else field.name
            rows[field.name] = _merged(name, columns[field.name], shape, () if field.variable else field.shape)
    return rows


def _merged(name: str, leaf: Any, shape: tuple[int, ...], own_shape: Sequence[int]) -> Any:
    if not hasattr(leaf, "reshape"):
        leaf = to_numpy(leaf)
    expected = (*shape, *own_shape)
    if tuple(np.shape(leaf)) != expected:
        raise ValueError(f"{name}: expected shape {expected}, got {tuple(np.shape(leaf))}")
    return leaf.reshape((shape[0] * shape[1], *own_shape))


def _flags(name: str, leaf: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    return checked_cast(name, to_numpy(_merged(name, leaf, shape, ())), np.bool_)[0]


def add_steps(
    target: Any,
    steps: Mapping[str, Any],
    *,
    first: ArrayLike | None = None,
    unknown_start: ArrayLike | None = None,
    no_next_obs: ArrayLike | None = None,
    seed: ArrayLike | None = None,
    has_seed: ArrayLike | None = None,
    policy: ArrayLike | None = None,
    task: ArrayLike | None = None,
    env: ArrayLike | None = None,
    reset_infos: Sequence[Mapping[Any, Any] | str] | None = None,
    is_one_episode: bool = False,
) -> None:
    """Store consecutive steps, with the keys of `data[a:b]`, in one native call.

    An episode starts after a flag, where `obs` is not the last `next_obs`, and where `first` is true; it may run on
    into the next call. `no_next_obs` marks a last step whose `next_obs` is unknown. The other arrays, or scalars,
    are read at the steps that start an episode. `reset_infos` has one entry for each true `first`.
    With `is_one_episode`, a step that does not follow on is refused, and the last one ends its episode.
    """
    count, schema = len(steps["terminated"]), target._schema
    marks = np.zeros(count, np.uint8)
    for bit, flags in ((FIRST, first), (UNKNOWN_START, unknown_start), (NO_OBS, no_next_obs)):
        if flags is not None:
            marks |= np.asarray(flags, bool) * np.uint8(bit)
    origins = {"seed": seed, "has_seed": has_seed, "task": task, "policy": policy, "env": 0 if env is None else env}
    before, columns = columns_of(schema, "obs", steps["obs"]), columns_after(schema, steps)
    infos = steps.get("infos", steps.get("info")) if schema.info else None
    encoded = steps.get(ENCODED_INFO) if infos is None else target._encode_info(infos, count)
    if encoded is not None:
        columns |= _info_columns(schema, encoded)
    if reset_infos is not None and schema.info is True:
        before |= _info_columns(schema, [_encode_resets(reset_infos, marks)])
    lanes = np.full(count, target._lane(env))
    target._write(None, Transitions(lanes, columns, (), marks, origins, before=before, is_whole=is_one_episode))


def _encode_resets(infos: Sequence[Mapping[Any, Any] | str], marks: NDArray[np.uint8]) -> list[str]:
    """Return the JSON of the info before each step that is marked `FIRST`, and nothing for the other steps."""
    texts = [""] * len(marks)
    for row, info in zip(np.flatnonzero(marks & FIRST).tolist(), infos, strict=False):
        texts[row] = info if isinstance(info, str) else values.dumps(info, "info")
    return texts
