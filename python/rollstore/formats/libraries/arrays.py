"""Arrays under any of their usual names, in a dict or in any container."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps import names
from rollstore.formats.steps.columns import Array, Column, Lazy, differs, mapped, scan, take
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves


def recognise(reading: Reading) -> bool:
    """Whether any of the usual names is there, so that the error can name one that is not."""
    keys = {str(key).partition("/")[0] for key in reading.content} if isinstance(reading.content, Mapping) else set()
    return reading.container in ("dict", "table") or not keys.isdisjoint(names.OBS + names.ACTION + names.REWARD)


def read(reading: Reading) -> Recording:
    """Read observations, actions, rewards and whatever tells where episodes end."""
    return record(rows_of(Fields(reading), reading), reading)


def rows_of(fields: Fields, reading: Reading, *, is_marked: bool = False) -> Rows:
    """`is_marked` says that the caller knows where the episodes start."""
    n_step = fields.find("value_gamma") is not None
    rows = Rows(
        obs=fields.tree(*names.OBS),
        action=fields.tree(*names.ACTION),
        reward=fields.rewards(*names.REWARD),
        next_obs=fields.optional_tree(*names.NEXT_OBS),
        terminated=fields.optional_flag(*names.TERMINATED, "is_terminal"),
        truncated=fields.optional_flag(*names.TRUNCATED),
        done=fields.optional_flag(*names.DONE, "is_last"),
        first=fields.optional_flag(*names.FIRST),
    )
    if reading.container == "table" and (known := fields.optional_flag("has_next_obs")) is not None:
        rows.no_next_obs = mapped(known, np.logical_not, (), bool)
    numberings = [fields.find(*names.EPISODE), fields.find(*names.ENV)]
    rows.extras = fields.extras()

    agents = rows.reward.shape[1:2]
    per_agent = all(column.shape[1:2] == agents and len(column.shape) > 2 for column in leaves(rows.obs, "").values())
    if n_step or (agents and rows.terminated is None and not per_agent):
        raise n_step_error(rows.reward)
    episode, env = (_numbering(key, rows.extras.get(key or ""), reading) for key in numberings)
    if rows.first is None and episode is not None:
        rows.first = _changes(episode)
    elif rows.first is None and env is not None and rows.next_obs is None and reading.container == "table":
        rows.first = _changes(env)
    # With one of the two reasons beside it, a done flag that is set alone means the other.
    if rows.done is not None and (rows.terminated is not None or rows.truncated is not None):
        rows.done_means = "terminated" if rows.terminated is None else "truncated"
    marked = any(column is not None for column in (rows.truncated, rows.done, rows.first))
    if not marked and rows.terminated is not None:  # Flags that are never set would hide every time limit.
        marked = any(chunk.any() for _, chunk in scan(rows.terminated)) or not rows.terminated.shape[0]
    if not (marked or is_marked) and rows.next_obs is None and reading.episode_length is None:
        raise FormatError(
            "nothing tells where episodes end: expected a flag that is set in 'terminated' (or 'terminals'), the key "
            "'truncated', 'done' or 'next_obs', or the argument episode_length"
        )
    return rows


def n_step_error(reward: Column) -> FormatError:
    """The refusal of rows that each span several steps."""
    return FormatError(
        f"these rows are already n-step (they have 'value_gamma', or a 'reward' of shape {reward.shape}): next_obs "
        "and done belong to a later step. Convert the one-step data that they were made from, and sample with n_step"
    )


def _numbering(key: str | None, column: Any, reading: Reading) -> Column | None:
    """The column, if it numbers or names episodes or envs. Rows in which those take turns would make false steps."""
    kinds = "iufU" if reading.container == "table" else "iu"
    if getattr(column, "dtype", np.dtype("O")).kind not in kinds or len(column.shape) > 2 or column.shape[1:2] > (1,):
        return None
    first = column[:4096].ravel()
    changes = np.count_nonzero(first[1:] != first[:-1])
    if 2 * changes > len(first) and changes >= 2 * len(set(first.tolist())):
        raise FormatError(f"the rows take turns between several values of {key!r}: sort them by it, and then by time")
    return column  # type: ignore[no-any-return]


def _changes(column: Column) -> Column:
    def read(start: int, stop: int) -> Array:
        values = take(column, max(start - 1, 0), stop)
        return np.concatenate([np.ones(int(start == 0), bool), differs(values[:-1], values[1:])])

    return Lazy(column.shape[:1], np.dtype(bool), read)
