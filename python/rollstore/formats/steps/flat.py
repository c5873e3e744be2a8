"""From columns with a row for each step to episodes. Every boundary rule of the flat formats is here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Array, Column, Tree, chunks, constant, differs, mapped, take, where
from rollstore.formats.steps.inference import action_space_of, space_of
from rollstore.formats.steps.recording import Ending, Piece, Reading, Recording
from rollstore.nested import leaves, map_leaves


@dataclass(kw_only=True)
class Rows:
    """A flat recording. Without `next_obs`, it is the following row's `obs`, and unknown where an episode ends."""

    obs: Tree
    action: Tree
    reward: Column
    next_obs: Tree | None = None
    terminated: Column | None = None
    truncated: Column | None = None
    done: Column | None = None  # an end without a reason
    done_means: Ending | None = None  # the reason, if the format implies one and the user gives none
    first: Column | None = None
    unknown_start: Column | None = None
    interleaved: bool = False  # whether fragments from several envs may alternate
    no_next_obs: Column | None = None
    env: Column | None = None
    extras: dict[str, Tree] = field(default_factory=dict)
    infos: Sequence[dict[str, Any]] | None = None
    reset_infos: Mapping[int, dict[str, Any]] | None = None  # by the row at which `first` is set
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None


def record(rows: Rows, reading: Reading) -> Recording:
    """Describe these rows, and prepare to stream them."""
    if rows.next_obs is not None:
        rows.obs, rows.next_obs = _alike(rows.obs, rows.next_obs)
    if rows.interleaved and _has_unmarked_break(rows):
        rows.unknown_start = constant(True, rows.reward.shape[0])
        if rows.done is not None and not (reading.done or rows.done_means) and len(where(rows.done)):
            raise FormatError(
                "its done flags do not say why their episodes ended, and it holds fragments, so no episode's length "
                "shows it either: pass done='terminated' or done='truncated'"
            )
    if reading.done and rows.done is None:
        reading.note(f"done={reading.done!r} was not needed: the source says why its episodes end")
    return Recording(
        observation_space=space_of(rows.obs) if rows.observation_space is None else rows.observation_space,
        action_space=action_space_of(rows.action, reading) if rows.action_space is None else rows.action_space,
        extras={name: space_of(tree) for name, tree in rows.extras.items()},
        reward_shape=rows.reward.shape[1:],
        infos=rows.infos is not None,
        steps=rows.reward.shape[0],
        pieces=pieces(rows, reading),
    )


def _alike(obs: Tree, next_obs: Tree) -> tuple[Tree, Tree]:
    """Bring both to one dtype that loses nothing of either."""
    shapes = [{key: column.shape[1:] for key, column in leaves(tree, "obs").items()} for tree in (obs, next_obs)]
    if shapes[0] != shapes[1]:
        raise FormatError(f"the rows of next_obs must be like those of obs, {shapes[0]}, got {shapes[1]}")

    def widen(column: Column, other: Column) -> Column:
        dtype = np.result_type(column.dtype, other.dtype)
        if dtype == column.dtype.newbyteorder("="):
            return column
        return mapped(column, lambda values: values.astype(dtype), column.shape[1:], dtype)

    return map_leaves(widen, obs, next_obs), map_leaves(widen, next_obs, obs)


def _has_unmarked_break(rows: Rows) -> bool:
    for start, stop in chunks((rows.obs, rows.next_obs), rows.reward.shape[0] - 1):
        breaks = differs(take(rows.next_obs, start, stop), take(rows.obs, start + 1, stop + 1))
        if (
            breaks & ~np.any([_flags(c, start, stop) for c in (rows.done, rows.terminated, rows.truncated)], axis=0)
        ).any():
            return True
    return False


def pieces(rows: Rows, reading: Reading) -> Iterator[Piece]:
    total, limit = rows.reward.shape[0], reading.episode_length
    columns = {"action": rows.action, "reward": rows.reward, **rows.extras}
    if rows.next_obs is not None:
        columns["next_obs"] = rows.next_obs
    elapsed, was_unknown = 0, False
    for start, stop in chunks({"obs": rows.obs, **columns}, total):
        steps = take(columns, start, stop)
        steps["reward"] = steps["reward"].astype(np.float64, copy=False)
        terminated, truncated, done = (_flags(c, start, stop) for c in (rows.terminated, rows.truncated, rows.done))
        first = _flags(rows.first, start, stop + 1)
        ends = terminated | truncated | done | first[1:]
        ends[-1] |= stop == total

        if rows.next_obs is None or limit:
            steps["obs"], following = _with_following(rows.obs, start, stop, total)
            steps.setdefault("next_obs", following)
        else:
            steps["obs"] = take(rows.obs, start, stop)

        bare = done & ~terminated & ~truncated
        meaning = reading.done or rows.done_means
        unknown_start = _flags(rows.unknown_start, start, stop)
        if limit:
            if rows.next_obs is not None:
                ends |= differs(steps["next_obs"], following)
            counts = _step_counts(ends, elapsed)
            elapsed = 0 if ends[-1] else int(counts[-1])
            timeouts = (counts % limit == 0) & ~terminated
            if reading.done:
                timeouts &= ~bare
            starts = np.arange(len(counts)) + 1 - counts
            uncounted = np.where(starts < 0, was_unknown, unknown_start[starts.clip(0)])
            was_unknown = bool(uncounted[-1])
            if meaning is None and (bare & uncounted).any():
                reading.note("an episode of unknown start may have reached the time limit, so it is truncated")
                timeouts |= bare & uncounted
            truncated, bare, ends = truncated | timeouts, bare & ~timeouts, ends | timeouts
        elif meaning is None and bare.any():
            raise FormatError(
                "its done flags do not say why their episodes ended: pass episode_length= with the time limit, or "
                "done='terminated' or done='truncated' if all ended for that reason"
            )
        steps["terminated"] = terminated if meaning == "truncated" else terminated | bare
        steps["truncated"] = truncated | bare if meaning == "truncated" else truncated

        marks: dict[str, Any] = {
            "first": first[:-1],
            "unknown_start": unknown_start,
            "no_next_obs": ends if rows.next_obs is None else _flags(rows.no_next_obs, start, stop),
        }
        if rows.env is not None:
            marks["env"] = rows.env[start:stop]
        if rows.infos is not None and rows.reset_infos is not None:
            steps["infos"] = rows.infos[start:stop]
            marks["reset_infos"] = [rows.reset_infos[start + int(row)] for row in np.flatnonzero(first[:-1])]
        yield steps, marks


def _flags(column: Column | None, start: int, stop: int) -> Array:
    """Read flags, which are false past the last row and where there is no column."""
    flags = np.zeros(stop - start, bool)
    if column is not None:
        stored = column[start:stop]
        flags[: len(stored)] = stored
    return flags


def _with_following(obs: Tree, start: int, stop: int, total: int) -> tuple[Tree, Tree]:
    """Read observations, and those one row on. The very last is followed by itself."""
    both = take(obs, start, stop + 1)
    if stop == total:
        both = map_leaves(lambda x: x + x[-1:] if isinstance(x, list) else np.concatenate([x, x[-1:]]), both)
    return map_leaves(lambda x: x[:-1], both), map_leaves(lambda x: x[1:], both)


def _step_counts(ends: Array, elapsed: int) -> Array:
    """For each row, how many steps its episode has had, itself included. The first had `elapsed` before these."""
    rows = np.arange(len(ends))
    starts = np.where(np.roll(ends, 1), rows, -elapsed)
    starts[0] = -elapsed
    return rows - np.maximum.accumulate(starts) + 1
