"""Reading a Minari dataset. The env that it names is never imported."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.batched_infos import unbatch
from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.formats.libraries.minari import arrow
from rollstore.formats.libraries.minari.spaces import is_picture, parse
from rollstore.formats.steps.columns import Array, Column, Lazy, Tree, chunks, mapped, spans, take
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.inference import action_space_of, extremes, space_of
from rollstore.formats.steps.recording import Piece, Reading, Recording
from rollstore.nested import map_leaves

# What describes the data rather than its files. The writer gives these back.
DESCRIPTION = (
    "algorithm_name",
    "author",
    "author_email",
    "code_permalink",
    "description",
    "eval_env_spec",
    "num_episodes_average_score",
    "ref_max_score",
    "ref_min_score",
    "requirements",
)
EXTRAS = "rollstore_extras"  # the spaces of those infos that were extras before an export

Episode = tuple[str, Mapping[str, Any], Mapping[str, Any]]  # its name, its arrays and its attributes


def recognise(reading: Reading) -> bool:
    """Whether it is a dataset's folder, its data folder, or its HDF5 file."""
    if reading.container == "folder":
        return any((_folder(reading) / name).is_file() for name in ("metadata.json", "main_data.hdf5"))
    return reading.has("episode_0")


def read(reading: Reading) -> Recording:
    """Read the episodes in the order of their numbers, with their seeds and whole infos."""
    metadata, episodes = _open(reading)
    first = next(episodes(), None)
    observation_space, action_space = (
        parse(json.loads(metadata[key])) if key in metadata else _inferred(name, episodes, reading)
        for key, name in (("observation_space", "observations"), ("action_space", "actions"))
    )
    extras = {name: parse(space) for name, space in metadata.get(EXTRAS, {}).items()}
    exported = list(extras)
    reward_shape = Fields(reading, first[1]).numbers("rewards").shape[1:] if first else ()
    cost = first[1].get("infos", {}).get("cost") if first else None
    if (
        cost is not None
        and not isinstance(cost, Mapping)
        and cost.dtype.kind in "biuf"
        and cost.shape[1:] == reward_shape
    ):
        extras.setdefault("cost", spaces.Box(-np.inf, np.inf, reward_shape, np.float64))
    infos = any(set(arrays.get("infos", ())) - set(exported) for _, arrays, _ in episodes())

    if spec := json.loads(metadata.get("env_spec") or "null"):
        reading.metadata["env"] = {"id": spec["id"], "spec": spec}
    if name := metadata.get("algorithm_name"):
        reading.metadata["policies"] = [{"name": name}]
    reading.origin["minari"] = {key: metadata[key] for key in ("dataset_id", *DESCRIPTION) if key in metadata}
    if reading.done or reading.episode_length:
        reading.note("done= and episode_length= were not needed: Minari says where and why its episodes end")

    def pieces() -> Iterator[Piece]:
        steps = 0
        for episode in episodes():
            try:
                for piece in _pieces(episode, recording, exported, reading):
                    steps += len(piece[0]["reward"])
                    yield piece
            except FormatError as error:
                raise FormatError(f"{episode[0]}: {error}") from None
        if metadata.get("total_steps", steps) != steps:
            reading.note(f"the metadata counts {metadata['total_steps']} steps, but the episodes hold {steps}")

    recording = Recording(
        observation_space, action_space, extras, reward_shape, infos, metadata.get("total_steps"), pieces()
    )
    return recording


def _folder(reading: Reading) -> Path:
    if reading.path is None:
        raise FormatError("a Minari dataset is a folder, not a dict")
    if reading.container != "folder":
        return reading.path.parent
    return reading.path / "data" if (reading.path / "data").is_dir() else reading.path


def _open(reading: Reading) -> tuple[dict[str, Any], Callable[[], Iterator[Episode]]]:
    """The metadata, and a function that goes through the episodes."""
    folder = _folder(reading)
    described = (folder / "metadata.json").is_file()
    metadata = json.loads((folder / "metadata.json").read_bytes()) if described else {}
    if metadata.get("data_format", "hdf5") == "hdf5":
        file = reading.content
        if reading.container != "hdf5":
            file = reading.stack.enter_context(require("h5py", "formats").File(folder / "main_data.hdf5", "r"))
        if not described:  # Minari 0.4 kept it in the file.
            metadata = {key: np.asarray(value).tolist() for key, value in file.attrs.items()}
        names = _numbered(list(file), "episode_", metadata)
        return metadata, lambda: ((name, file[name], file[name].attrs) for name in names)

    def episodes() -> Iterator[Episode]:
        for name in names:
            attributes = folder / name / "metadata.json"
            found = json.loads(attributes.read_bytes()) if attributes.exists() else {}
            yield f"episode {name}", arrow.read(folder / name), found

    names = _numbered([entry.name for entry in folder.iterdir()], "", metadata)
    return metadata, episodes


def _numbered(names: list[str], prefix: str, metadata: dict[str, Any]) -> list[str]:
    names = sorted((name for name in names if re.fullmatch(rf"{prefix}\d+", name)), key=lambda name: (len(name), name))
    if len(names) < metadata.get("total_episodes", 0):
        raise FormatError(f"'total_episodes' is {metadata['total_episodes']}, but only {len(names)} episodes are there")
    return names


def _inferred(key: str, episodes: Callable[[], Iterator[Episode]], reading: Reading) -> Space[Any]:
    def nested(node: Any) -> Tree:
        if not isinstance(node, Mapping):
            return _readable(node)
        if len(node) and all(re.fullmatch(r"(_index_)?\d+", name) for name in node):
            return tuple(nested(node[name]) for name in sorted(node, key=lambda name: (len(name), name)))
        return {name: nested(node[name]) for name in node}

    reading.note(f"the space of the {key} is not recorded, and was inferred from the data")
    if (first := next(episodes(), None)) is None:
        raise FormatError("it has neither spaces nor episodes")
    tree = nested(_member(first[1], key))
    if key == "actions" and not isinstance(tree, (dict, tuple)) and tree.dtype.kind in "iu" and len(tree.shape) == 1:
        return action_space_of(np.ravel([extremes(arrays[key]) for _, arrays, _ in episodes()]), reading)
    return space_of(tree)


def _pieces(episode: Episode, recording: Recording, exported: list[str], reading: Reading) -> Iterator[Piece]:
    _, arrays, attributes = episode
    fields = Fields(reading, arrays)
    reward, terminated, truncated = fields.numbers("rewards"), fields.flag("terminations"), fields.flag("truncations")
    length = fields.rows()
    obs = _decode(_member(arrays, "observations"), recording.observation_space, "observations", length + 1, reading)
    action = _decode(_member(arrays, "actions"), recording.action_space, "actions", length, reading)
    stored = arrays.get("infos", {})
    extras = {
        name: _decode(_member(stored, name), recording.extras[name], name, length + 1, reading) for name in exported
    }
    infos = _infos({key: stored[key] for key in stored if key not in exported}, "infos", length + 1, reading)
    if any(key.startswith("options") for key in attributes):
        reading.note("left out: the options with which each episode was reset")

    columns = {"action": action, "reward": reward, "terminated": terminated, "truncated": truncated}
    for start, stop in chunks((obs, columns, extras, infos), length):
        both = take(obs, start, stop + 1)
        steps = take(columns, start, stop) | take(extras, start + 1, stop + 1)
        steps |= {"obs": map_leaves(lambda x: x[:-1], both), "next_obs": map_leaves(lambda x: x[1:], both)}
        steps["reward"] = steps["reward"].astype(np.float64, copy=False)
        if (steps["terminated"] | steps["truncated"])[: length - start - 1].any():
            reading.note("some episodes have an end flag before their last step, and were split there")
        marks: dict[str, Any] = {"first": np.arange(start, stop) == 0}
        if not start and isinstance(seed := attributes.get("seed"), (int, np.integer)) and 0 <= seed < 2**64:
            marks["seed"] = np.uint64(seed)
        if recording.infos:
            before, *steps["infos"] = unbatch(take(infos, start, stop + 1), range(stop - start + 1))
            marks["reset_infos"] = [] if start else [before]
            if "cost" in recording.extras and "cost" not in extras:
                zero = np.zeros(recording.reward_shape)
                steps["cost"] = np.array([info.get("cost", zero) for info in steps["infos"]], np.float64)
        yield steps, marks


def _member(node: Any, *names: str) -> Any:
    for name in names:
        if isinstance(node, Mapping) and name in node:
            return node[name]
    raise FormatError(f"the key {names[0]!r} is missing")


def _decode(node: Any, space: Space[Any], key: str, rows: int, reading: Reading) -> Tree:
    """The columns of a space's values."""
    if isinstance(space, spaces.Dict):
        return {k: _decode(_member(node, k), member, f"{key}/{k}", rows, reading) for k, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        parts = [_member(node, f"_index_{j}", str(j)) for j in range(len(space))]
        return tuple(_decode(part, space[j], f"{key}/{j}", rows, reading) for j, part in enumerate(parts))
    if node.shape[0] != rows:
        raise FormatError(f"{key!r} has {node.shape[0]} rows, where {rows} are expected")
    if isinstance(space, spaces.Text):
        return _readable(node)
    shape = space.shape or ()
    if is_picture(space) and (node.dtype.hasobject or (len(node.shape) == 2 and node.shape[1] != math.prod(shape))):
        reading.note(f"{key!r} was stored as JPEG, so its pixels are not exactly those that the env gave")
        return mapped(node, lambda frames: np.stack([_pixels(frame, shape) for frame in frames]), shape, np.uint8)
    if math.prod(node.shape[1:]) != math.prod(shape) or node.dtype.kind not in "biuf":
        raise FormatError(
            f"the rows of {key!r} must be numbers of the shape {shape}, got {node.dtype} {node.shape[1:]}"
        )
    return mapped(node, lambda values: values.reshape(len(values), *shape), shape, node.dtype)


def _pixels(frame: Any, shape: tuple[int, ...]) -> Array:
    with require("PIL.Image", "formats").open(io.BytesIO(bytes(frame)), formats=["JPEG"]) as image:
        if (image.height, image.width) != shape[:2]:
            raise FormatError(f"a frame must have the size {shape[:2]}, got {(image.height, image.width)}")
        return np.asarray(image).reshape(shape)


def _readable(node: Any) -> Column:
    """HDF5 gives text as bytes unless asked."""
    if hasattr(node, "asstr") and require("h5py", "formats").check_string_dtype(node.dtype):
        return Lazy(node.shape, np.dtype(object), lambda start, stop: node.asstr("utf-8")[start:stop])
    return node  # type: ignore[no-any-return]


def _infos(group: Mapping[str, Any], prefix: str, rows: int, reading: Reading) -> dict[str, Tree]:
    infos: dict[str, Tree] = {}
    for key, node in group.items():
        if isinstance(node, Mapping):
            infos[key] = _infos(node, f"{prefix}/{key}", rows, reading)
        elif node.shape[:1] == (rows,):
            infos[key] = _readable(node)
        elif node.shape[:1] == (rows - 1,):  # The reset did not give it.
            infos[key] = spans(_readable(node), [0, 0], [1, rows - 1])
            infos[f"_{key}"] = np.arange(rows) > 0
        else:
            reading.note(f"left out: '{prefix}/{key}' does not have a row for each step")
    return infos
