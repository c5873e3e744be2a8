"""d3rlpy's HDF5: flat arrays up to version 1, and a few datasets for each episode in version 2."""

from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Column, Lazy, joined, marks, squeezed, where
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.formats.steps.trajectories import Trajectories
from rollstore.nested import map_leaves


def recognise(reading: Reading) -> bool:
    """Whether it has either version's own keys."""
    return reading.has("num_episodes", "columns") or reading.has("discrete_action") or reading.has("episode_terminals")


def read(reading: Reading) -> Recording:
    """Read either version."""
    rows = _version_2(reading) if reading.has("num_episodes") else _version_1(reading)
    if not isinstance(rows.action, (dict, tuple)) and rows.action.dtype.kind in "iu":
        rows.action = squeezed(rows.action)
    reading.note(
        "d3rlpy does not tell truncated episodes from unfinished ones, so all that did not terminate are truncated"
    )
    return record(rows, reading)


def _version_1(reading: Reading) -> Rows:
    fields = Fields(reading)
    is_before_1 = fields.drop("version") is None and reading.has("discrete_action")
    for key in ("discrete_action", "create_mask", "mask_size"):
        fields.drop(key)
    obs, action, reward = fields.tree("observations"), fields.tree("actions"), fields.numbers("rewards")
    terminals = fields.flag("terminals")
    ends = fields.optional_flag("episode_terminals") or terminals
    if is_before_1:  # A row has the reward that led to it, and an episode's last only its final observation.
        extras, episodes = fields.extras(), Trajectories(where(ends), fields.rows())
        return Rows(
            obs=episodes.before(obs),
            action=episodes.before(action),
            reward=episodes.after(reward),
            next_obs=episodes.after(obs),
            terminated=episodes.ends(episodes.is_set(terminals)),
            truncated=episodes.ends(episodes.is_set(ends) & ~episodes.is_set(terminals)),
            extras=episodes.before(extras),
        )

    def terminated(start: int, stop: int) -> Any:
        flags, last = terminals[start:stop], ends[start:stop]
        if (flags & ~last).any():
            reading.note("'terminals' is also set on rows that do not end an episode, where it is ignored")
        return flags & last

    return Rows(
        obs=obs,
        action=action,
        reward=reward,
        terminated=Lazy(ends.shape, ends.dtype, terminated),
        truncated=Lazy(ends.shape, ends.dtype, lambda start, stop: ends[start:stop] & ~terminals[start:stop]),
        extras=fields.extras(),
    )


def _version_2(reading: Reading) -> Rows:
    file = reading.content

    def member(key: str) -> Any:
        if key not in file:
            raise FormatError(f"the key {key!r} is missing")
        return file[key]

    count = int(member("num_episodes")[()])
    if count < 1:
        raise FormatError("it holds no episodes")
    lengths = np.array([len(member(f"rewards_{i}")) for i in range(count)])
    terminated = np.array([bool(member(f"terminated_{i}")[()]) for i in range(count)])

    def column(name: str, suffix: str = "") -> Column:
        model = member(f"{name}_0{suffix}")

        def part(i: int) -> Any:
            dataset, shape = member(f"{name}_{i}{suffix}"), (int(lengths[i]), *model.shape[1:])
            if dataset.shape != shape or not np.can_cast(dataset.dtype, model.dtype):
                key = f"{name}_{i}{suffix}"
                raise FormatError(f"{key!r} must be {model.dtype} {shape}, got {dataset.dtype} {dataset.shape}")
            return dataset

        return joined(part, lengths, model.shape[1:], model.dtype)

    def tree(name: str) -> Any:
        width = next(j for j in range(len(file) + 1) if f"{name}_0_{j}" not in file)
        return map_leaves(lambda suffix: column(name, suffix), tuple(f"_{j}" for j in range(width)) or "")

    known = ("observations", "actions", "rewards", "terminated")
    if others := [name for name in member("columns").asstr()[()] if name not in known]:
        reading.note(f"left out: the columns {others}")
    lasts, steps = np.cumsum(lengths) - 1, int(lengths.sum())
    return Rows(
        obs=tree("observations"),
        action=tree("actions"),
        reward=squeezed(column("rewards")),
        terminated=marks(lasts[terminated & (lengths > 0)], steps),
        truncated=marks(lasts[~terminated & (lengths > 0)], steps),
    )
