"""Arrays under any of their usual names, in a dict or in any container."""

from collections.abc import Mapping

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Array, Column, Lazy, differs
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves

_OBS = ("obs", "observations", "observation", "states", "state")
_NEXT_OBS = ("next_obs", "next_observations", "next_observation", "obs_next", "next_states", "next_state")
_ACTION = ("action", "actions", "act", "acts")
_REWARD = ("reward", "rewards", "rew", "rews")
_TERMINATED = ("terminated", "terminations", "terminals", "terminal")
_TRUNCATED = ("truncated", "truncations", "timeouts", "timeout")
_DONE = ("done", "dones")
_FIRST = ("episode_starts", "is_first")
_EPISODE = ("episode", "episode_id")


def recognise(reading: Reading) -> bool:
    """Whether any of the usual names is there, so that the error can name one that is not."""
    names = {str(key).partition("/")[0] for key in reading.content} if isinstance(reading.content, Mapping) else set()
    return reading.container == "dict" or not names.isdisjoint(_OBS + _ACTION + _REWARD)


def read(reading: Reading) -> Recording:
    """Read observations, actions, rewards and whatever tells where episodes end."""
    fields = Fields(reading)
    n_step = fields.find("value_gamma") is not None
    rows = Rows(
        obs=fields.tree(*_OBS),
        action=fields.tree(*_ACTION),
        reward=fields.numbers(*_REWARD),
        next_obs=fields.optional_tree(*_NEXT_OBS),
        terminated=fields.optional_flag(*_TERMINATED),
        truncated=fields.optional_flag(*_TRUNCATED),
        done=fields.optional_flag(*_DONE),
        first=fields.optional_flag(*_FIRST),
    )
    numbering = fields.find(*_EPISODE)
    rows.extras = fields.extras()

    agents = rows.reward.shape[1:2]
    per_agent = all(column.shape[1:2] == agents and len(column.shape) > 2 for column in leaves(rows.obs, "").values())
    if n_step or (agents and rows.terminated is None and not per_agent):
        raise n_step_error(rows.reward)
    if rows.first is None and numbering and getattr(rows.extras.get(numbering), "dtype", np.dtype("O")).kind in "iu":
        rows.first = _changes(rows.extras[numbering])
    # With one of the two reasons beside it, a done flag that is set alone means the other.
    if rows.done is not None and (rows.terminated is not None or rows.truncated is not None):
        rows.done_means = "terminated" if rows.terminated is None else "truncated"
    marked = any(column is not None for column in (rows.terminated, rows.truncated, rows.done, rows.first))
    if not marked and rows.next_obs is None and reading.episode_length is None:
        raise FormatError(
            "nothing tells where episodes end: expected the key 'terminated' (or 'terminals'), 'truncated', "
            "'done' or 'next_obs', or the argument episode_length"
        )
    return record(rows, reading)


def n_step_error(reward: Column) -> FormatError:
    """The refusal of rows that each span several steps."""
    return FormatError(
        f"these rows are already n-step (they have 'value_gamma', or a 'reward' of shape {reward.shape}): next_obs "
        "and done belong to a later step. Convert the one-step data that they were made from, and sample with n_step"
    )


def _changes(column: Column) -> Column:
    def read(start: int, stop: int) -> Array:
        values = column[max(start - 1, 0) : stop]
        return np.concatenate([np.ones(int(start == 0), bool), differs(values[:-1], values[1:])])

    return Lazy(column.shape[:1], np.dtype(bool), read)
