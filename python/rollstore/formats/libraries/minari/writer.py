"""Writing a Minari dataset. Pictures are stored raw, never as JPEG."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rollstore.extras import require
from rollstore.formats.containers import hdf5
from rollstore.formats.libraries.minari import arrow
from rollstore.formats.libraries.minari.reader import DESCRIPTION, EXTRAS
from rollstore.formats.libraries.minari.spaces import describe, has_pictures
from rollstore.formats.steps.infos import stack
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.nested import map_leaves

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def own_files(folder: Path) -> list[str]:
    """The files of the Minari dataset in a folder, as its metadata has them. None if that cannot be read."""
    try:
        metadata = json.loads((folder / "data/metadata.json").read_bytes())
        episodes = range(metadata["total_episodes"])
        data_format = metadata.get("data_format", "hdf5")
    except (OSError, ValueError, LookupError, TypeError):
        return []
    if data_format == "hdf5":
        return ["data/metadata.json", "data/main_data.hdf5"]
    names = ("metadata.json", f"part-0.{data_format}")
    return ["data/metadata.json", *(f"data/{episode}/{name}" for episode in episodes for name in names)]


def write(
    outgoing: Outgoing, path: Path, *, dataset_id: str | None = None, data_format: Literal["hdf5", "arrow"] = "hdf5"
) -> None:
    """Write `path/data`. Extras go into the infos, with zeros in the reset's row."""
    data = outgoing.data
    if data_format not in ("hdf5", "arrow"):
        raise ValueError(f"data_format must be 'hdf5' or 'arrow', got {data_format!r}")
    if dataset_id is None:
        dataset_id = _id_of(outgoing.target.parent, outgoing.target.name)
    if not _ID.fullmatch(dataset_id):
        raise ValueError(f"dataset_id must look like 'name-v0' or 'namespace/name-v0', got {dataset_id!r}")
    if data_format == "arrow" and outgoing.table["length"].max(initial=0) > arrow.LONGEST:
        raise ValueError(f"Minari misreads Arrow episodes of more than {arrow.LONGEST} steps; use data_format='hdf5'")

    pictures = has_pictures(data.observation_space) or has_pictures(data.action_space)
    names = [str(policy.get("name")) for policy in outgoing.metadata.get("policies", ())]
    metadata = {
        "dataset_id": dataset_id,
        "data_format": data_format,
        "minari_version": "0.5.4" if pictures else "0.5.0",  # Older readers may overlook jpeg_encoding.
        "jpeg_encoding": False,
        "observation_space": json.dumps(describe(data.observation_space)),
        "action_space": json.dumps(describe(data.action_space)),
        **({"algorithm_name": ", ".join(names)} if names else {}),
        **{key: value for key, value in outgoing.origin.get("minari", {}).items() if key in DESCRIPTION},
    }
    # Whole infos that hold a cost keep it, and it is found there again.
    if extras := {
        name: describe(space) for name, space in data.extras.items() if name != "cost" or data.info is not True
    }:
        metadata[EXTRAS] = extras
    env = outgoing.metadata.get("env")
    if spec := isinstance(env, dict) and env.get("spec"):
        metadata["env_spec"] = spec if isinstance(spec, str) else json.dumps(spec)

    folder = path / "data"
    folder.mkdir(parents=True)
    lengths = (_write_hdf5 if data_format == "hdf5" else _write_arrow)(folder, _episodes(outgoing))
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    metadata |= {"total_episodes": len(lengths), "total_steps": sum(lengths), "dataset_size": round(size / 1e6, 1)}
    (folder / "metadata.json").write_text(json.dumps(metadata))


def _id_of(parent: Path, name: str) -> str:
    """The id under which Minari finds this folder: below its root, the folders on the way are the namespace."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    name = name if _ID.fullmatch(name) else re.sub(r"[^-\w]", "_", name) + "-v0"
    while (parent / "namespace_metadata.json").is_file() or (parent != root and parent.is_relative_to(root)):
        parent, name = parent.parent, f"{parent.name}/{name}"
    return name


def _episodes(outgoing: Outgoing) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each episode's arrays and attributes."""
    refused: set[str] = set()
    restore = outgoing.origin.get("format") == "minari" and outgoing.restorer("rewards", "reward")
    for position, episode in enumerate(outgoing.episodes()):
        steps, reward = episode.steps, episode.steps["reward"]
        infos = stack(episode.infos, refused.add)
        for name in outgoing.data.extras:
            if not (isinstance(infos.get(name), np.ndarray) and np.array_equal(infos[name][1:], steps[name])):
                infos[name] = map_leaves(_after_reset, steps[name])
                infos.pop(f"_{name}", None)
        arrays = {
            "observations": episode.observations(),
            "actions": steps["action"],
            "rewards": restore(reward) if restore else reward,
            "terminations": steps["terminated"],
            "truncations": steps["truncated"],
        }
        attributes: dict[str, Any] = {"id": position, "total_steps": episode.length}
        attributes |= {
            f"rewards_{name}": float(getattr(np, name)(reward)) for name in ("sum", "mean", "std", "min", "max")
        }
        if episode.seed is not None:
            attributes["seed"] = episode.seed
        yield arrays | ({"infos": infos} if infos else {}), attributes
    if refused:
        outgoing.losses.append(
            f"the info keys {sorted(refused)} are left out: Minari needs arrays or text, and plain keys"
        )


def _after_reset(values: Any) -> Any:
    return np.concatenate([np.zeros_like(values[:1]), values]) if isinstance(values, np.ndarray) else ["", *values]


def _write_hdf5(folder: Path, episodes: Iterator[tuple[dict[str, Any], dict[str, Any]]]) -> list[int]:
    h5py = require("h5py", "formats")

    def fill(group: Any, tree: dict[str, Any]) -> None:
        for key, value in tree.items():
            if isinstance(value, dict):
                fill(group.create_group(key), value)
            elif isinstance(value, tuple):
                fill(group.create_group(key), {f"_index_{j}": member for j, member in enumerate(value)})
            else:
                group.create_dataset(key, data=value, dtype=h5py.string_dtype() if isinstance(value, list) else None)

    lengths = []
    with hdf5.created(folder / "main_data.hdf5", track_order=True) as (file, check):
        for arrays, attributes in episodes:
            group = file.create_group(f"episode_{attributes['id']}")
            group.attrs.update(attributes)
            fill(group, {"infos": {}} | arrays)
            lengths.append(attributes["total_steps"])
            check()
    return lengths


def _write_arrow(folder: Path, episodes: Iterator[tuple[dict[str, Any], dict[str, Any]]]) -> list[int]:
    lengths = []
    for arrays, attributes in episodes:
        place = folder / str(attributes["id"])
        place.mkdir()
        arrow.write(place, arrays)
        (place / "metadata.json").write_text(json.dumps(attributes))
        lengths.append(attributes["total_steps"])
    return lengths
