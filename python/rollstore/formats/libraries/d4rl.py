"""D4RL's HDF5, and DSRL's, which adds costs: arrays that are flat over steps, with per-step `infos/*`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.containers import hdf5
from rollstore.formats.steps.columns import Array
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves
from rollstore.storage.access import chunks

_FIELDS = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_obs",
    "terminals": "terminated",
    "timeouts": "truncated",
    "costs": "cost",
}


def recognise(reading: Reading) -> bool:
    """Whether it has at least three of the four required keys, and no flags under other names."""
    present = sum(map(reading.has, ("observations", "actions", "rewards", "terminals")))
    is_demonstration = not reading.has("rewards") and not reading.has("timeouts")
    return (
        present >= 3
        and not is_demonstration
        and not any(map(reading.has, ("done", "dones", "terminated", "terminations")))
    )


def read(reading: Reading) -> Recording:
    """Read every row. An episode ends at a terminal or a timeout, and never borrows the next one's observation."""
    fields = Fields(reading)
    if isinstance(metadata := fields.drop("metadata"), Mapping):
        reading.origin["metadata"] = _scalars(metadata, "metadata", reading)
    rows = Rows(
        obs=fields.tree("observations"),
        action=fields.tree("actions"),
        reward=fields.numbers("rewards"),
        next_obs=fields.optional_tree("next_observations"),
        terminated=fields.flag("terminals"),
        truncated=fields.optional_flag("timeouts"),
        extras=fields.extras(),
    )
    if rows.truncated is None and rows.next_obs is None and reading.episode_length is None:
        raise FormatError(
            "it has no timeouts and no next observations, so an episode that hit a time limit would run on into the "
            "next: pass episode_length= with the limit, or with the number of rows if there was none"
        )
    return record(rows, reading)


def _scalars(group: Mapping[str, Any], prefix: str, reading: Reading) -> dict[str, Any]:
    scalars = {}
    for name, member in group.items():
        key = f"{prefix}/{name}"
        if isinstance(member, Mapping):
            scalars.update(_scalars(member, key, reading))
            continue
        value = (
            np.asarray(member[()] if hasattr(member, "shape") else member).item() if np.shape(member) == () else None
        )
        if isinstance(value, (bytes, str, int)) or (isinstance(value, float) and np.isfinite(value)):
            scalars[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
        else:
            reading.note(f"left out: the arrays in {prefix!r}")
    return scalars


def write(outgoing: Outgoing, path: Path, *, compress: bool = False) -> None:
    """Write every step. Other extras and stored info keys go under `infos/`."""
    outgoing.require_arrays(obs=outgoing.data.observation_space, action=outgoing.data.action_space)
    outgoing.require_scalar_reward()
    constants = outgoing.origin.get("metadata") if outgoing.origin.get("format") == "d4rl" else None
    hdf5.write(path, _blocks(outgoing), compress=compress, constants=constants)


def _blocks(outgoing: Outgoing) -> Iterator[dict[str, Array]]:
    data, table = outgoing.data, outgoing.table
    fields = {key: field for key, field in _FIELDS.items() if field != "cost" or "cost" in data.extras}
    places = outgoing.origin.get("extras", {}) if "observations" in outgoing.origin.get("columns", {}) else {}
    extras = {name: places.get(name, f"infos/{name}") for name in data.extras if name != "cost"}
    if not table["has_final_obs"].all():
        del fields["next_observations"]
        if count := int(table["has_final_obs"].sum()):
            outgoing.losses.append(f"only {count} episodes have a final observation, so next_observations is left out")
    if text := [
        key for key, values in leaves({name: data[:0][name] for name in extras}).items() if values.dtype == object
    ]:
        outgoing.losses.append(f"the extras {text} are left out: D4RL holds no text. 'minari' does")
    infos = _info_models(outgoing)
    restorers = {key: outgoing.restorer(key, field) or np.asarray for key, field in fields.items()}

    # D4RL's loaders take the next row as the next observation unless a flag is set, so a cut becomes a timeout.
    # The end of the file needs none, and a file that came with unmarked cuts goes back as it came.
    cut = table["end"] == "cut"
    cut[-1:] = False
    if outgoing.origin.get("format") == "d4rl" and "next_observations" in fields:
        cut[:] = False
    for steps, marks in outgoing.steps(whole=False):
        steps = {**steps, "truncated": steps["truncated"] | (marks["last"] & cut[marks["episode"]])}
        block = {key: restorers[key](steps[field]) for key, field in fields.items()}
        others = {}
        for name, place in extras.items():
            others.update(leaves(steps[name], place))
        for name, model in infos.items():
            present = steps["info"][f"_{name}"]
            others[f"infos/{name}"] = np.zeros((len(present), *model.shape[1:]), model.dtype)
            if present.any():
                others[f"infos/{name}"][:] = steps["info"][name]
            others[f"infos/_{name}"] = present
        yield {key: values for key, values in others.items() if isinstance(values, np.ndarray)} | block


def _info_models(outgoing: Outgoing) -> dict[str, Array]:
    """For each stored info key that has numbers of one shape, an empty array with a dtype that holds them all."""
    keys = outgoing.data.info
    if isinstance(keys, bool) or not keys:
        return {}
    found: dict[str, set[tuple[np.dtype[Any], tuple[int, ...]]]] = {key: set() for key in keys}
    for steps, _ in chunks(outgoing.data):
        for key in keys:
            if steps["info"][f"_{key}"].any():
                found[key].add((steps["info"][key].dtype, steps["info"][key].shape[1:]))
    models = {}
    for key, kinds in found.items():
        dtypes, shapes = {dtype for dtype, _ in kinds}, {shape for _, shape in kinds}
        if len(shapes) == 1 and all(dtype.kind in "biuf" for dtype in dtypes):
            models[key] = np.empty((0, *shapes.pop()), np.result_type(*dtypes))
        elif kinds:
            outgoing.losses.append(f"the info key {key!r} is left out: its values are not numbers of one shape")
    return models
