"""The imitation library's npz files: trajectories cut at `indices`, and the older flat transitions."""

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import marks, spans
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves


def recognise(reading: Reading) -> bool:
    """Whether it has either layout's own keys."""
    return reading.has("acts", "indices") or reading.has("obs_old") or reading.has("obs_new")


def read(reading: Reading) -> Recording:
    """Read either layout."""
    fields = Fields(reading)
    return record(
        _transitions(fields) if fields.find("obs_old", "obs_new") else _trajectories(fields, reading), reading
    )


def _transitions(fields: Fields) -> Rows:
    return Rows(
        obs=fields.tree("obs_old"),
        action=fields.tree("act"),
        reward=fields.numbers("rew"),
        next_obs=fields.tree("obs_new"),
        done=fields.optional_flag("done", "dones"),
        extras=fields.extras(),
    )


def _trajectories(fields: Fields, reading: Reading) -> Rows:
    action = fields.tree("acts")
    reward = fields.rewards("rews")
    obs = fields.tree("obs", aligned=False)
    cuts = fields.numbers("indices", aligned=False)[:]
    ended = fields.flag("terminal", aligned=False)[:]
    extras, steps = fields.extras(), fields.rows()

    edges = np.concatenate([[0], cuts.astype(np.int64).ravel(), [steps]])
    lengths = np.diff(edges)
    if (lengths < 0).any() or not np.array_equal(edges[1:-1], cuts):
        raise FormatError(f"'indices' must be ascending row numbers between 0 and {steps}")
    if len(ended) != len(lengths):
        raise FormatError(
            f"'terminal' has {len(ended)} rows, where one for each of {len(lengths)} episodes is expected"
        )
    for key, column in leaves(obs, "obs").items():
        if column.shape[0] != steps + len(lengths):
            raise FormatError(
                f"{key!r} has {column.shape[0]} rows, where {steps + len(lengths)} are expected: "
                "one for each step and one more for each episode"
            )
    starts = edges[:-1] + np.arange(len(lengths))
    return Rows(
        obs=spans(obs, starts, lengths),
        action=action,
        reward=reward,
        next_obs=spans(obs, starts + 1, lengths),
        done=marks(edges[1:][ended & (lengths > 0)] - 1, steps),  # It is set at time limits too.
        first=marks(edges[:-1], steps),
        extras=extras,
    )
