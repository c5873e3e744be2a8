"""ManiSkill's trajectories: an HDF5 file with a group for each episode, and a JSON file beside it."""

import json
import re
from functools import partial
from typing import Any

from rollstore.errors import FormatError
from rollstore.formats.containers import in_order, open_hdf5
from rollstore.formats.steps.columns import stretch
from rollstore.formats.steps.episodic import Episode, last_is_set, record_episodes
from rollstore.formats.steps.fields import checked_columns
from rollstore.formats.steps.recording import Reading, Recording

_FLAGS = ("terminated", "truncated")


def recognise(reading: Reading) -> bool:
    if reading.container == "folder":
        return any(file.with_suffix(".json").is_file() for file in reading.content.glob("*.h5"))
    return any(re.fullmatch(r"traj_\d+", name) and "actions" in reading.content[name] for name in reading.content)


def read(reading: Reading) -> Recording:
    file, path = reading.content, reading.path
    if reading.container == "folder":
        if len(found := sorted(file.glob("*.h5"))) != 1:
            raise FormatError(f"expected one .h5 file in the folder, got {[own.name for own in found]}: give one")
        file = reading.stack.enter_context(open_hdf5(path := found[0]))
    elif reading.container != "hdf5":
        raise FormatError("expected an HDF5 file with the groups traj_0 and so on")
    about = {}
    if path is not None and path.with_suffix(".json").is_file():
        about = json.loads(path.with_suffix(".json").read_text("utf-8-sig"))
        reading.metadata["env"] = {"id": about.get("env_info", {}).get("env_id"), "arguments": about.get("env_info")}
    lines = {f"traj_{line['episode_id']}": line for line in about.get("episodes", ())}
    names = in_order(name for name in file if name.startswith("traj_"))
    # An episode may run on after a flag, which then has to be kept as an extra.
    runs_on = [flag for flag in _FLAGS if any(flag in file[name] and file[name][flag][:-1].any() for name in names)]
    for flag in runs_on:
        reading.note(f"episodes go on after {flag!r} is set, so each step's is kept as the extra '{flag}_'")
    entries = (
        (f"the episode {name}", partial(_episode, reading, file[name], lines.get(name, {}), runs_on)) for name in names
    )
    return record_episodes(reading, entries, sum(len(file[name].get(_FLAGS[0], ())) for name in names) or None)


def _episode(reading: Reading, group: Any, line: dict[str, Any], runs_on: list[str]) -> Episode:
    parts = {name: found for name, part in group.items() if (found := _without_empty_groups(part)) is not None}
    if "actions" not in parts or not parts.keys() & {"obs", "env_states"}:
        raise FormatError(f"expected actions, and obs or env_states, got {list(parts)}")
    if "obs" not in parts:
        reading.note("there are no observations, so the simulator's states stand in for them")
    obs, action = parts.pop("obs" if "obs" in parts else "env_states"), parts.pop("actions")
    terminated, truncated = (
        last_is_set(parts.get(flag) if flag in runs_on else parts.pop(flag, None)) for flag in _FLAGS
    )
    if "env_states" in parts:
        count = len(next(iter(action.values())) if isinstance(action, dict) else action)
        parts["env_states"] = stretch(checked_columns("env_states", parts["env_states"]), 0, count)
    seed = line.get("episode_seed")
    return Episode(
        obs=obs,
        action=action,
        reward=parts.pop("rewards", None),
        has_final_obs=True,
        terminated=terminated,
        truncated=truncated,
        seed=seed if isinstance(seed, int) and seed >= 0 else None,
        extras=parts,
    )


def _without_empty_groups(part: Any) -> Any:
    if not hasattr(part, "items"):
        return part
    return {name: found for name, own in part.items() if (found := _without_empty_groups(own)) is not None} or None
