"""Reads LeRobot 2.x and 3.0. Frames are found by their numbers, and the files are believed over the metadata."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.formats.containers import check_is_data, pictures
from rollstore.formats.steps.columns import Array, Column, Encoded
from rollstore.formats.steps.episodic import Episode, last_is_set, record_episodes
from rollstore.formats.steps.recording import Reading, Recording

INFO = "meta/info.json"
BOOKKEEPING = ("frame_index", "episode_index", "index", "task_index")
_PREFIX = "observation."


class _Line(NamedTuple):
    """An episode, its Parquet file, and for each camera its video file and first frame there."""

    number: int
    length: int
    data: str
    videos: dict[str, tuple[str, int]]


def recognise(reading: Reading) -> bool:
    """Whether the folder has LeRobot's metadata."""
    return bool((reading.content / INFO).is_file())


def read(reading: Reading) -> Recording:
    """Read the episodes in the order of their numbers."""
    if reading.container != "folder" or not recognise(reading):
        raise FormatError(f"expected a folder with {INFO}")
    folder = _Folder(reading)
    reading.stack.callback(folder.close)
    lines = sorted(folder.lines())
    if reading.split is not None:
        first, stop = map(int, folder.info["splits"][reading.chosen(folder.info.get("splits", {}))[0]].split(":"))
        lines = [line for line in lines if first <= line.number < stop]
    reading.metadata |= {key: folder.info[key] for key in ("fps", "robot_type") if folder.info.get(key) is not None}
    reading.origin |= {"features": folder.features, "keys": {}}  # For `export`.
    entries = ((f"episode {line.number}", partial(folder.episode, line)) for line in lines)
    return record_episodes(reading, entries, sum(line.length for line in lines))


def episode_rows(parquet: Any, path: Path) -> list[dict[str, Any]]:
    """The rows of one of version 3.0's tables of episodes, without their statistics."""
    names = [name for name in parquet.read_schema(path).names if not name.startswith("stats/")]
    return list(parquet.read_table(path, columns=names).to_pylist())


def data_file(info: dict[str, Any], row: dict[str, Any]) -> str:
    """The Parquet file that has the steps of this row's episode."""
    template: str = info["data_path"]
    return template.format(chunk_index=row["data/chunk_index"], file_index=row["data/file_index"])


def video_file(info: dict[str, Any], row: dict[str, Any], key: str) -> str:
    """The file that has the frames of the camera `key` for this row's episode."""
    template: str = info["video_path"]
    place = {name: row[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
    return template.format(video_key=key, **place)


class _Folder:
    """Keeps one Parquet file and one video of each camera open."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._root, self._parquet = reading, reading.content, require("pyarrow.parquet", "robots")
        self.info = json.loads(self._file(INFO).read_text("utf-8-sig"))
        self._version = str(self.info.get("codebase_version"))
        if not self._version.startswith(("v2.", "v3.")):
            raise FormatError(f"expected LeRobot's version 2 or 3, got {self._version}")
        self.features: dict[str, Any] = self.info["features"]
        self._cameras = [key for key, feature in self.features.items() if feature["dtype"] == "video"]
        self._videos: dict[str, tuple[str, pictures.VideoFile]] = {}
        self._lengths: dict[str, dict[int, int]] = {}  # For each video file, its episodes' by their first frames.
        self._table: tuple[str, Any, Any] = ("", None, None)
        if self._version.startswith("v2."):
            self._tasks = {line["task_index"]: line["task"] for line in self._json_lines("meta/tasks.jsonl")}
        else:
            columns = self._parquet.read_table(self._file("meta/tasks.parquet")).to_pydict()
            numbers = columns.pop("task_index")
            self._tasks = dict(zip(numbers, columns.get("task") or next(iter(columns.values())), strict=True))

    def close(self) -> None:
        for _, video in self._videos.values():
            video.close()

    def _file(self, name: str) -> Path:
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise FormatError(f"expected the files of a dataset within its folder, got {name!r}")
        path = self._root / name
        if (
            not path.exists()
            and len(
                found := [own for top in self._root.iterdir() if (own := top.joinpath(*Path(name).parts[1:])).is_file()]
            )
            == 1
        ):
            self._reading.note(f"files that the metadata has in {Path(name).parts[0]}/ are in another folder")
            path = found[0]
        check_is_data(path)
        return path  # type: ignore[no-any-return]

    def _json_lines(self, name: str) -> list[Any]:
        return [json.loads(line) for line in self._file(name).read_text("utf-8-sig").split("\n") if line.strip()]

    def lines(self) -> list[_Line]:
        data, video, lines = self.info["data_path"], self.info.get("video_path"), []
        if self._version.startswith("v2."):
            for line in self._json_lines("meta/episodes.jsonl"):
                number = line["episode_index"]
                words = {"episode_chunk": number // self.info.get("chunks_size", 1000), "episode_index": number}
                videos = {key: (video.format(video_key=key, **words), 0) for key in self._cameras}
                lines.append(_Line(number, line["length"], data.format(**words), videos))
            return lines
        if not (files := sorted(self._root.glob("meta/episodes/*/*.parquet"))):
            raise FormatError("meta/episodes has no Parquet file: a recording that was not finalised lacks them")
        for path in files:
            check_is_data(path)
            for row in episode_rows(self._parquet, path):
                videos = {}
                for key in self._cameras:
                    first = round(row[f"videos/{key}/from_timestamp"] * self.info["fps"])
                    videos[key] = video_file(self.info, row, key), first
                file = data_file(self.info, row)
                lines.append(_Line(row["episode_index"], row["length"], file, videos))
        for line in lines:
            for file, first in line.videos.values():
                self._lengths.setdefault(file, {})[first] = line.length
        return lines

    def _first_frame(self, name: str, first: int, count: int, times: Array) -> int:
        """An episode's start in the metadata is a frame's number only while the video's frames come evenly."""
        self._reading.note("a video's frames are unevenly timed; each step takes the next frame")
        lengths, fps = self._lengths.get(name, {first: count}), self.info["fps"]
        if sum(lengths.values()) == len(times):
            return sum(length for start, length in lengths.items() if start < first)
        if first:
            first = int(np.abs(times - first / fps).argmin())
        own = times[first : first + count]
        drift = (own - own[:1]) * fps - np.arange(len(own))
        if (np.abs(drift) > 0.5).any():
            raise FormatError(
                f"{name} has neither one frame for each step nor {fps} frames a second, so a step's frame is not "
                f"known. Encode it again at that rate, as `ffmpeg -vf fps={fps}` does"
            )
        return first

    def _rows(self, line: _Line) -> Any:
        if self._table[0] != line.data:
            self._table = ("", None, None)  # So that two are never in memory.
            table = self._parquet.ParquetFile(self._file(line.data)).read()
            self._table = line.data, table, table["episode_index"].to_numpy()
        _, table, episodes = self._table
        rows = np.flatnonzero(episodes == line.number)
        part = table.slice(rows[0], rows[-1] + 1 - rows[0]) if len(rows) else table.slice(0, 0)
        part = part if len(part) == len(rows) else table.take(rows)
        frames = _numbers("frame_index", part["frame_index"]).ravel()
        if not np.array_equal(np.sort(frames), np.arange(line.length)):
            raise FormatError(f"expected its frames 0 to {line.length - 1} in {line.data}, got {len(frames)} rows")
        return part if (np.diff(frames) > 0).all() else part.take(np.argsort(frames))

    def episode(self, line: _Line) -> Episode:
        table, columns = self._rows(line), dict[str, Any]()
        if not line.length:
            return Episode(obs=np.zeros(0), action=np.zeros(0), reward=None)
        for key, feature in self.features.items():
            if key in line.videos:
                columns[key] = self._camera(key, *line.videos[key], line.length)
            elif key not in table.column_names:
                self._reading.note(f"{key!r} is among the features, and not in the data")
            elif key not in BOOKKEEPING and (column := self._column(key, feature, table[key])) is not None:
                columns[key] = column
        keys = self._reading.origin["keys"]

        def take(name: str, *known: str) -> Any:
            key = next((key for key in known if key in columns), None)
            keys.update({name: key} if key else {})
            return columns.pop(key) if key else None

        def group(name: str, prefix: str, chosen: list[str]) -> dict[str, Any]:
            return {key.removeprefix(prefix): take(f"{name}/{key.removeprefix(prefix)}", key) for key in chosen}

        action = take("action", "action", "actions")
        if action is None and not (
            action := group("action", "action.", [k for k in columns if k.startswith("action.")])
        ):
            raise FormatError(f"the feature 'action' is missing; there are {list(self.features)}")
        seen = [
            k
            for k in columns
            if k.startswith(_PREFIX) or k == "state" or self.features[k]["dtype"] in ("video", "image")
        ]
        obs, reward, done = (
            group("obs", _PREFIX, seen),
            take("reward", "next.reward", "reward"),
            last_is_set(columns.get("next.done")),
        )
        tasks = _numbers("task_index", table["task_index"]).ravel().tolist()
        if unknown := set(tasks) - self._tasks.keys():
            raise FormatError(f"it has the task_index {min(unknown)}, which the list of tasks lacks")
        columns["instruction"] = np.array([str(self._tasks[task]) for task in tasks])
        return Episode(obs=obs, action=action, reward=reward, done=done, extras=columns)

    def _camera(self, key: str, name: str, first: int, count: int) -> Column:
        if self._videos.get(key, ("",))[0] != name:
            if key in self._videos:
                self._videos.pop(key)[1].close()
            self._videos[key] = name, pictures.VideoFile(self._file(name))
        video, about = (
            self._videos[key][1],
            self.features[key].get("info") or self.features[key].get("video_info") or {},
        )
        if not video.stream.is_even:
            first = self._first_frame(name, first, count, video.stream.times)
        column = video.column(first, count, is_depth=bool(about.get("is_depth_map") or about.get("video.is_depth_map")))
        if not isinstance(column, Encoded):
            self._reading.note(f"{key!r} has its video's quantised depths, whose range is in the source's features")
        if about.get("video.codec", video.stream.codec) != video.stream.codec:
            self._reading.note(f"{key!r} is said to be {about['video.codec']}, and is {video.stream.codec}")
        self._check_size(key, video.stream.size, name)
        return column

    def _check_size(self, key: str, size: tuple[int, ...], file: str) -> None:
        shape = tuple(self.features[key].get("shape") or size)
        if size not in (shape[:2], shape[-2:]):
            raise FormatError(f"{key}: expected pictures of shape {shape} in {file}, got {size[0]}×{size[1]}")

    def _column(self, key: str, feature: dict[str, Any], values: Any) -> Column | None:
        if feature["dtype"] == "image":

            def files(start: int, stop: int) -> list[bytes]:
                cells = values.slice(start, stop - start).to_pylist()
                return [cell["bytes"] or self._file(cell["path"]).read_bytes() for cell in cells]

            column = pictures.from_files(f"{key} in {self._table[0]}", len(values), files)
            self._check_size(
                key, (column.picture if isinstance(column, Encoded) else column.shape[1:])[:2], self._table[0]
            )
            return column
        if feature["dtype"] == "string":
            return np.array([text or "" for text in values.to_pylist()], str)
        if not feature["dtype"].startswith(("bool", "int", "uint", "float")):
            self._reading.note(f"left out: {key!r}, of the dtype {feature['dtype']}")
            return None
        return _numbers(f"{key} in {self._table[0]}", values)


def _numbers(name: str, column: Any) -> Array:
    """Nested lists of one shape."""
    values, shape = column.combine_chunks(), [len(column)]
    values = getattr(values, "storage", values)
    while hasattr(values.type, "value_type") and not values.null_count:
        sizes = np.unique(require("pyarrow.compute", "robots").list_value_length(values))
        if len(sizes) > 1:
            raise FormatError(f"{name}: expected rows of one shape, got lists of {sizes[0]} and of {sizes[-1]} values")
        shape.append(int(sizes[0]) if len(sizes) else 0)
        values = values.flatten()
    if values.null_count:
        raise FormatError(f"{name}: expected a value in each row, got {values.null_count} nulls")
    return np.reshape(values.to_numpy(zero_copy_only=False), shape)
