"""RLDS as TensorFlow Datasets writes it: each record is an episode, whose features are flat lists."""

import json
import math
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.containers import check_is_data, in_order, pictures, tfrecord
from rollstore.formats.libraries import dreamer
from rollstore.formats.steps.columns import Column, Encoded, Lazy, mapped, stretch
from rollstore.formats.steps.episodic import Entry, Episode, record_episodes
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves

_INFO = "dataset_info.json"
_SHARDS = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction")


def _root(folder: Path) -> Path | None:
    """The folder itself, or its newest version."""
    found = [*folder.glob(_INFO)] or [*folder.glob(f"*/{_INFO}")] or [*folder.glob(f"*/*/{_INFO}")]
    found = [file.parent for file in found if (file.parent / "features.json").is_file()]
    if len({version.parent for version in found}) > 1:
        raise FormatError(
            f"it holds several datasets: give one of {sorted({str(version.parent) for version in found})}"
        )
    return in_order(found)[-1] if found else None


def recognise(reading: Reading) -> bool:
    return _root(reading.content) is not None


def read(reading: Reading) -> Recording:
    """Arrays that follow RLDS's rules are read as other flagged rows are."""
    if reading.container != "folder":
        return dreamer.read(reading, writer="rlds")
    if (root := _root(reading.content)) is None:
        raise FormatError(f"expected a {_INFO} and a features.json in the folder")
    info, features = (json.loads((root / name).read_text("utf-8-sig")) for name in (_INFO, "features.json"))
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise FormatError(f"expected shards of tfrecord, got {info['fileFormat']}")
    splits, described = {split["name"]: split for split in info["splits"]}, _described(features)
    if not isinstance(described.get("steps"), dict) or not {"action", "observation"} <= described["steps"].keys():
        raise FormatError(f"expected the features steps/action and steps/observation, got {list(leaves(described))}")
    chosen = reading.chosen(splits)

    def entries() -> Iterator[Entry]:
        for name in chosen:
            lengths = list(map(int, splits[name]["shardLengths"]))
            for shard, expected in enumerate(lengths):
                words = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": "tfrecord", "SHARD_INDEX": f"{shard:05}"}
                words |= {"NUM_SHARDS": f"{len(lengths):05}", "SHARD_X_OF_Y": f"{shard:05}-of-{len(lengths):05}"}
                check_is_data(path := root / Path(splits[name].get("filepathTemplate", _SHARDS).format(**words)).name)
                count = 0
                for count, record in enumerate(tfrecord.records(path), 1):
                    yield f"episode {count - 1} of {path.name}", partial(_episode, reading, described, record, name)
                if count < expected:
                    raise FormatError(f"{path} is short: expected {expected} episodes, got {count}")

    return record_episodes(reading, entries(), None)


class _Leaf:
    """A feature that has a list in each record."""

    def __init__(self, kind: str, about: dict[str, Any]) -> None:
        self.kind, self.encoding = kind, about.get("encoding", "none").lower()
        self.shape = tuple(map(int, about.get("shape", {}).get("dimensions", ())))
        self.dtype = about.get("dtype", "string" if kind == "text" else "int64")

    def column(self, name: str, values: Any, rows: int) -> Column:
        if self.kind == "image":
            return self._pictures(name, values)
        if self.dtype in ("string", "object") and not self.shape:
            return np.array([value.decode("utf-8", "backslashreplace") for value in values], str)
        if self.encoding in ("bytes", "zlib"):
            data = b"".join(map(zlib.decompress, values) if self.encoding == "zlib" else values)
            flat = np.frombuffer(data, self.dtype)
        else:  # A float64 was stored as a float32, and a uint64 as the int64 of its bits.
            flat = np.array(values, np.float32 if "float" in self.dtype else np.int64).astype(self.dtype)
        if flat.size != rows * math.prod(self.shape):
            raise FormatError(f"{name}: expected {rows} values of shape {self.shape}, got {flat.size} numbers")
        return flat.reshape(rows, *self.shape)

    def _pictures(self, name: str, files: Any) -> Column:
        column = pictures.from_files(name, len(files), lambda start, stop: files[start:stop])
        got = column.picture if isinstance(column, Encoded) else column.shape[1:]
        if len(files) and -1 not in self.shape[:2] and got[:2] != self.shape[:2]:
            raise FormatError(f"{name}: expected pictures of shape {self.shape}, got {got}")
        if self.dtype == "float32" and isinstance(column, Lazy):  # Its four bytes are the channels of a PNG.
            return mapped(column, lambda pixels: np.ascontiguousarray(pixels).view("<f4"), (*got[:2], 1), np.float32)
        return column

    def is_readable(self) -> bool:
        is_array = self.kind in ("tensor", "classLabel", "text") and -1 not in self.shape
        return self.kind == "image" or (is_array and not (self.dtype in ("string", "object") and self.shape))


def _described(feature: dict[str, Any], *, in_steps: bool = False) -> Any:
    if "featuresDict" in feature:
        parts = feature["featuresDict"]["features"].items()
        return {key: _described(part, in_steps=in_steps) for key, part in sorted(parts)}
    if "sequence" in feature and not in_steps:
        return _described(feature["sequence"]["feature"], in_steps=True)
    kind = next((key for key in feature if key not in ("pythonClassName", "description")), "unknown")
    return _Leaf(kind, feature[kind] if isinstance(feature.get(kind), dict) else {})


def _episode(reading: Reading, described: dict[str, Any], record: bytes, split: str) -> Episode:
    lists = tfrecord.example(record)
    if not (
        rows := max(len(lists.get(f"steps/{key}", ())) for key in ("is_first", "is_last", "is_terminal", "reward"))
    ):
        name, leaf = next(iter(leaves(described["steps"]["action"], "steps/action").items()))
        rows = len(lists.get(name, ())) // (math.prod(leaf.shape) if leaf.encoding == "none" else 1)

    def read(name: str, tree: Any, count: int) -> Any:
        if isinstance(tree, dict):
            parts = {key: read(f"{name}/{key}", part, count) for key, part in tree.items()}
            return {key: part for key, part in parts.items() if part is not None} or None
        if not tree.is_readable():
            reading.note(f"left out: {name!r} is of the kind {tree.kind}, with the shape {tree.shape}")
            return None
        return tree.column(name, lists.get(name, []), count)

    steps = read("steps", described["steps"], rows)
    _, last, terminal = (steps.pop(key, np.zeros(rows, bool)) for key in ("is_first", "is_last", "is_terminal"))
    obs, action, reward = steps.pop("observation"), steps.pop("action"), steps.pop("reward", None)
    for holder in (steps, obs) if isinstance(obs, dict) else (steps,):
        if (key := next((key for key in _INSTRUCTIONS if key in holder), None)) and "instruction" not in steps:
            steps["instruction"] = holder.pop(key) if holder is steps else holder[key]
    is_last, is_terminal = bool(last[-1:].any()), bool(terminal[-1:].any())
    has_final_obs = reading.last_row == "final" or (reading.last_row is None and is_last)
    if has_final_obs and reward is not None and reward[-1:].any():
        dreamer.leave_out_last_rewards(reading)
    if not is_last and reading.last_row is None:
        reading.note("where is_last is not set, every row is read as a step, and the final observation is unknown")
    others = {key: tree for key, tree in described.items() if key != "steps"}
    about = {
        key: read(key, tree, 1)
        for key, tree in others.items()
        if not isinstance(tree, dict) or key.endswith("metadata")
    }
    single = {name: column for name, column in leaves(about).items() if isinstance(column, np.ndarray)}
    kept = partial(stretch, start=0, stop=max(0, rows - has_final_obs))
    return Episode(
        obs=obs,
        action=kept(action),
        reward=None if reward is None else kept(reward),
        has_final_obs=has_final_obs,
        terminated=is_terminal,
        truncated=is_last and not is_terminal,
        extras=kept(steps),
        columns={"split": split} | {name.split("/", 1)[-1]: values[0] for name, values in single.items()},
    )
