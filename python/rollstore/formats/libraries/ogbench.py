"""OGBench's npz: `terminals` marks a trajectory's last state, whose action leads nowhere. There are no rewards."""

import numpy as np

from rollstore.formats.steps.columns import constant, marks, spans, where
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording


def recognise(reading: Reading) -> bool:
    """Whether it has states, actions and terminals, and nothing that D4RL-style arrays would add."""
    others = ("rewards", "reward", "timeouts", "next_observations")
    return reading.has("observations", "actions", "terminals") and not any(map(reading.has, others))


def read(reading: Reading) -> Recording:
    """Make L - 1 steps of each trajectory's L rows."""
    fields = Fields(reading)
    obs, action, terminals = fields.tree("observations"), fields.tree("actions"), fields.flag("terminals")
    extras, total = fields.extras(), fields.rows()
    flagged = where(terminals)
    lasts = np.union1d(flagged, [total - 1]) if total else flagged
    lengths = np.diff(lasts, prepend=-1) - 1
    starts, ends, steps = lasts - lengths, np.cumsum(lengths), int(lengths.sum())
    reading.origin["columns"].pop("terminals")  # They mean something else under D4RL's name.
    reading.note("OGBench has no rewards, so all are 0")
    reading.note("each trajectory's last row gives its final observation; that row's action and extras are left out")
    rows = Rows(
        obs=spans(obs, starts, lengths),
        action=spans(action, starts, lengths),
        reward=constant(0.0, steps),
        next_obs=spans(obs, starts + 1, lengths),
        truncated=marks(ends[(lengths > 0) & np.isin(lasts, flagged)] - 1, steps),
        extras=spans(extras, starts, lengths),
    )
    return record(rows, reading)
