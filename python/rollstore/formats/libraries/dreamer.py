"""Arrays with `is_first`, `is_last` and `is_terminal`, in which an episode of T steps has T + 1 rows.

=================  ====================  ======================
writer             a row has the action  and the reward
=================  ====================  ======================
RLDS               taken there           of that action
DreamerV3          taken there           that led there
dreamerv3-torch    that led there        that led there
=================  ====================  ======================
"""

from typing import Literal

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps import names
from rollstore.formats.steps.columns import Array, Tree, constant, marks, scan, where
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.formats.steps.trajectories import Trajectories
from rollstore.nested import leaves

_NO_OBS = ("discount", "logprob", "stepid", "log_")


def recognise(reading: Reading) -> bool:
    """Whether it has these flags, and no other way to say what follows a step."""
    has_flags = reading.has("is_last") or reading.has("is_first", "is_terminal")
    return has_flags and not any(map(reading.has, (*names.NEXT_OBS, *names.TERMINATED, *names.DONE)))


def read(reading: Reading, writer: Literal["rlds", "dreamer"] | None = None) -> Recording:
    """Read the rows by the writer's convention, which without its name is told from where the zeros are."""
    fields = Fields(reading)
    action = fields.tree(*names.ACTION)
    reward, total = fields.rewards(*names.REWARD), fields.rows()
    first, last, terminal = (fields.optional_flag(key) for key in ("is_first", "is_last", "is_terminal"))
    is_v3 = fields.drop("stepid") is not None
    loose = [key for key in fields.keys() if not key.startswith(_NO_OBS)]  # noqa: SIM118
    obs = fields.tree(*names.OBS) if fields.find(*names.OBS) or not loose else {key: fields.tree(key) for key in loose}
    extras, never = fields.extras(), constant(False, total)
    lasts = np.union1d(where(first or never) - 1, np.union1d(where(last or never), where(terminal or never)))
    episodes = Trajectories(lasts[lasts >= 0], total)
    terminated = episodes.is_set(terminal or never)
    # Without is_last, an episode that another follows has ended.
    ended = episodes.is_set(last) if last else episodes.lasts < total - 1
    unknown_start = marks([0] if first and total and not first[:1][0] else [], total)

    firsts = episodes.firsts[np.isin(episodes.firsts, where(first))] if first else episodes.firsts
    no_first_reward, no_last_reward = _all_zero(reward, firsts), _all_zero(reward, episodes.lasts[ended | terminated])
    no_first_action, no_last_action = _all_zero(action, firsts), _all_zero(action, episodes.lasts[ended | terminated])
    action_led_there = no_first_action and not is_v3 and (last is None or not no_last_action)
    if writer is None and reading.last_row is None and no_first_reward and not _all_zero(reward, None):
        if is_v3 or action_led_there or (no_last_action and not no_last_reward):
            writer = "dreamer"
        elif last is not None and ended.any():
            raise FormatError(
                "with 'is_first' and 'is_last', a reward may be that of its row's action or of the one before, and "
                "the values do not show which. Pass format='rlds' or format='dreamer'; or last_row='step' if an "
                "episode's last row is a real step"
            )
    elif writer is None and reading.last_row is None and no_first_reward and action_led_there:
        writer = "dreamer"

    if writer != "dreamer" and (reading.last_row == "step" or not (reading.last_row or (last and ended.any()))):
        reading.note("every row is read as a step, so the final observations are unknown")
        rows = Rows(obs=obs, action=action, reward=reward, extras=extras, first=marks(episodes.firsts, total))
        rows.terminated, rows.truncated = (marks(episodes.lasts[e], total) for e in (terminated, ended & ~terminated))
        rows.unknown_start = unknown_start
        return record(rows, reading)
    if writer != "dreamer" and not no_last_reward:
        leave_out_last_rewards(reading)
    of_reward = episodes.after if writer == "dreamer" else episodes.before
    of_action = episodes.after if writer == "dreamer" and action_led_there else episodes.before
    library = "RLDS" if writer != "dreamer" else "dreamerv3-torch" if action_led_there else "DreamerV3"
    reading.note(f"the rows are read as {library} writes them: an episode's last has its final observation")
    for key in ("is_terminal", "is_last", "is_first"):
        reading.origin["columns"].pop(key, None)
    rows = Rows(
        obs=episodes.before(obs),
        action=of_action(action),
        reward=of_reward(reward),
        next_obs=episodes.after(obs),
        terminated=episodes.ends(terminated),
        truncated=episodes.ends(ended & ~terminated),
        first=episodes.starts(),
        unknown_start=episodes.before(unknown_start),
        extras={key: (of_reward if key in ("discount_", "cost") else of_action)(tree) for key, tree in extras.items()},
    )
    return record(rows, reading)


def leave_out_last_rewards(reading: Reading) -> None:
    """RLDS gives the reward of an `is_last` row no meaning, but some writers put a real step there."""
    if reading.last_row is None:
        raise FormatError(
            "the last rows of episodes have rewards: pass last_row='step' if those rows are real steps, or "
            "last_row='final' to keep only their observations"
        )
    reading.note("rewards in the last rows of episodes are left out")


def _all_zero(tree: Tree, rows: Array | None) -> bool:
    for column in leaves(tree).values():
        for start, chunk in scan(column):
            if (chunk if rows is None else chunk[rows[(start <= rows) & (rows < start + len(chunk))] - start]).any():
                return False
    return True
