"""The expert npz of stable-baselines: starts are flagged, with no final observations and no reason for ending."""

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import marks, where
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording


def recognise(reading: Reading) -> bool:
    """Whether it has episode starts and returns."""
    return reading.has("episode_starts", "episode_returns")


def read(reading: Reading) -> Recording:
    """End each episode before the next start."""
    fields = Fields(reading)
    obs, action, reward = fields.tree("obs"), fields.tree("actions"), fields.numbers("rewards")
    first = fields.flag("episode_starts")
    fields.drop("episode_returns")  # the sums of the rewards
    extras, steps = fields.extras(), fields.rows()
    if not isinstance(obs, (dict, tuple)) and obs.dtype.kind == "U":
        raise FormatError("'obs' holds the names of image files: load them, and pass a dict of arrays")
    if reading.done is None:
        reading.note("the file does not say why its episodes ended, so they are truncated; done= can say otherwise")
    ends = np.append(where(first), steps) - 1
    done = marks(ends[ends >= 0], steps)
    rows = Rows(obs=obs, action=action, reward=reward, done=done, done_means="truncated", extras=extras)
    return record(rows, reading)
