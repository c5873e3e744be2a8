"""robomimic's HDF5 files, which LIBERO, MimicGen and RoboCasa write too. A group is an episode."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.containers import in_order
from rollstore.formats.steps.columns import joined, stretch
from rollstore.formats.steps.episodic import Episode, last_is_set, record_episodes
from rollstore.formats.steps.fields import checked_columns
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves, map_leaves


def recognise(reading: Reading) -> bool:
    return reading.has("data") and any(
        str(name).startswith("demo_") for name in getattr(reading.content["data"], "keys", list)()
    )


def read(reading: Reading) -> Recording:
    if reading.container != "hdf5" or not recognise(reading):
        raise FormatError("expected an HDF5 file with the groups data/demo_0 and so on")
    data = reading.content["data"]
    masks = {name: set(names.asstr()[:]) for name, names in reading.content.get("mask", {}).items()}
    is_split = reading.split is not None
    wanted = masks[reading.chosen(masks)[0]] if is_split else set(data)
    if missing := wanted - set(data):
        raise FormatError(f"the mask lists {in_order(missing)[0]}, which the file lacks")
    if arguments := _json(data.attrs.get("env_args")):
        reading.metadata["env"] = {"id": arguments.get("env_name"), "arguments": arguments}
        if isinstance(keywords := arguments.get("env_kwargs"), dict) and "control_freq" in keywords:
            reading.metadata["fps"] = keywords["control_freq"]
    names = in_order(wanted)
    entries = ((f"the episode {name}", partial(_episode, reading, data, name, masks)) for name in names)
    return record_episodes(reading, entries, sum(len(data[name].get("actions", ())) for name in names))


def _json(text: Any) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        return dict(json.loads(text))
    return {}


def _episode(reading: Reading, data: Any, name: str, masks: dict[str, set[str]]) -> Episode:
    parts = dict(data[name].items())
    if "actions" not in parts or not (parts.get("obs") or "states" in parts):
        raise FormatError(f"expected actions, and obs or states, got {list(parts)}")
    if not parts.get("obs"):
        reading.note("there are no observations, so the simulator's states stand in for them")
        parts["obs"] = parts.pop("states")
    obs, action, following = checked_columns("obs", parts.pop("obs")), parts.pop("actions"), parts.pop("next_obs", None)
    has_final_obs = (
        bool(following) and leaves(following := checked_columns("next_obs", following)).keys() == leaves(obs).keys()
    )
    if has_final_obs:
        obs = map_leaves(_with_last, obs, following)
    said = _json(data.attrs.get("problem_info")).get("language_instruction") or _json(
        data[name].attrs.get("ep_meta")
    ).get("lang")
    if isinstance(said, str):
        parts["instruction"] = np.full(len(action), said)
    return Episode(
        obs=obs,
        action=action,
        reward=parts.pop("rewards", None),
        has_final_obs=has_final_obs,
        done=last_is_set(parts.get("dones")),  # Earlier ones mark success, and end nothing.
        extras=parts,
        columns={"demo": name} | {f"in_{mask}": name in members for mask, members in masks.items()},
    )


def _with_last(obs: Any, next_obs: Any) -> Any:
    parts = obs, stretch(next_obs, max(0, len(next_obs) - 1), len(next_obs))
    return joined(parts.__getitem__, [part.shape[0] for part in parts], obs.shape[1:], obs.dtype)
