"""OGBench's npz: `terminals` marks a trajectory's last state, whose action leads nowhere. There are no rewards."""

from rollstore.formats.steps.columns import constant, where
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.formats.steps.trajectories import Trajectories


def recognise(reading: Reading) -> bool:
    """Whether it has states, actions and terminals, and nothing that D4RL-style arrays would add."""
    others = ("rewards", "reward", "timeouts", "next_observations")
    return reading.has("observations", "actions", "terminals") and not any(map(reading.has, others))


def read(reading: Reading) -> Recording:
    """Make L - 1 steps of each trajectory's L rows."""
    fields = Fields(reading)
    obs, action, terminals = fields.tree("observations"), fields.tree("actions"), fields.flag("terminals")
    extras, total = fields.extras(), fields.rows()
    episodes = Trajectories(where(terminals), total)
    reading.origin["columns"].pop("terminals")  # They mean something else under D4RL's name.
    reading.note("OGBench has no rewards, so all are 0")
    reading.note("each trajectory's last row gives its final observation; that row's action and extras are left out")
    rows = Rows(
        obs=episodes.before(obs),
        action=episodes.before(action),
        reward=constant(0.0, episodes.steps),
        next_obs=episodes.after(obs),
        truncated=episodes.ends(episodes.is_set(terminals)),
        extras=episodes.before(extras),
    )
    return record(rows, reading)
