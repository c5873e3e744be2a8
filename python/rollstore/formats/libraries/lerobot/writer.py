"""Writes LeRobot 3.0. Video and JPEG are copied, and other pictures become PNG files, so no value changes."""

import io
import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.arguments import real_number
from rollstore.extras import require
from rollstore.formats.libraries.lerobot.reader import BOOKKEEPING, INFO, data_file, episode_rows, video_file
from rollstore.formats.steps.columns import Array
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.nested import leaves
from rollstore.storage import codecs
from rollstore.storage.access import encoded_reader, field_codecs, schema_of
from rollstore.storage.schema import Field

_STATISTICS, _TASKS = "meta/stats.json", "meta/tasks.parquet"
_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_FILE_BYTES, _FILES_IN_A_CHUNK, _CHUNK_BYTES = 100 << 20, 1000, 32 << 20
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_PICTURES = 100


def own_files(folder: Path) -> list[str]:
    """The files of the LeRobot 3.0 dataset in a folder, as its metadata has them. None if that cannot be read."""
    parquet = require("pyarrow.parquet", "robots")
    files = {INFO, _STATISTICS, _TASKS}
    try:
        info = json.loads((folder / INFO).read_bytes())
        if not info["codebase_version"].startswith("v3."):
            return []
        cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
        for table in folder.glob("meta/episodes/chunk-*/file-*.parquet"):
            files.add(table.relative_to(folder).as_posix())
            for row in episode_rows(parquet, table):
                files.add(data_file(info, row))
                files.update(video_file(info, row, key) for key in cameras)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    return sorted(files)


def write(outgoing: Outgoing, path: Path, *, fps: float | None = None) -> None:
    """`fps` is by default the one in the dataset's metadata."""
    data = outgoing.data
    if not len(data):
        raise ValueError("'lerobot' needs at least one episode, got none")
    fps = _rate(outgoing, fps)
    if final := int(outgoing.table["has_final_obs"].sum()):
        outgoing.losses.append(f"{final} final observations are left out, since the format has no place for them")
    if truncated := int((outgoing.table["end"] == "truncated").sum()):
        outgoing.losses.append(f"{truncated} truncated episodes have no flag: next.done marks terminations")
    if data.info:
        outgoing.losses.append("the infos are left out")
    with ExitStack() as stack:
        _Writer(outgoing, path, int(fps) if fps % 1 == 0 else fps, stack).run()


def _rate(outgoing: Outgoing, fps: float | None) -> float:
    if fps is None:
        fps = outgoing.metadata.get("fps")
    if fps is not None:
        return real_number("fps", fps, positive=True)
    if outgoing.table["length"].max() > 1:
        raise ValueError("'lerobot' needs the steps a second, and the dataset has no metadata['fps']: pass fps=")
    return 1  # No step follows another, so every timestamp is 0 at any rate.


class _Writer:
    def __init__(self, outgoing: Outgoing, root: Path, fps: float, stack: ExitStack) -> None:
        self._outgoing, self._data, self._root, self._fps, self._stack = outgoing, outgoing.data, root, fps, stack
        self._arrow, self._parquet = require("pyarrow", "robots"), require("pyarrow.parquet", "robots")
        schema, stored = schema_of(self._data), field_codecs(self._data)
        self._origin = outgoing.origin if outgoing.origin.get("format") == "lerobot" else {}
        fields = [schema.fields[number] for number in leaves(schema.tree).values()]
        left_out = {
            "terminated",
            "truncated",
            *(["reward"] if self._origin and "reward" not in self._origin["keys"] else []),
        }
        if "reward" in left_out and outgoing.table["return"].any():
            left_out.remove("reward")
        self._fields = {self._key(field): field for field in fields if field.name not in left_out}
        if len(self._fields) < len(fields) - len(left_out) or self._fields.keys() & {*BOOKKEEPING, "task"}:
            raise ValueError(
                f"'lerobot' needs a name of its own for each field, none of {BOOKKEEPING}; got {list(self._fields)}"
            )
        self._kinds = {key: _kind(field, stored.get(field.name, "raw")) for key, field in self._fields.items()}
        for field in (self._fields[key] for key, kind in self._kinds.items() if kind == "png"):
            if not isinstance(stored.get(field.name, "raw"), str):
                outgoing.losses.append(f"LeRobot would misread {field.name} as it is encoded, so it becomes PNG files")
        self._has_done = "next.done" not in self._fields and bool((outgoing.table["end"] == "terminated").any())
        copied = [self._fields[key].name for key, kind in self._kinds.items() if kind in ("video", "jpeg")]
        self._reader = encoded_reader(self._data, ["obs", "action", "reward", "terminated", *schema.extras], copied)
        self._chunk = max(1, 2 * _CHUNK_BYTES // schema.step_bytes())
        self._cameras: dict[str, Any] = {}
        for key in (key for key, kind in self._kinds.items() if kind == "video"):
            from rollstore.formats.libraries.lerobot.videos import Camera

            size: Any = tuple(self._fields[key].shape[:2])
            self._cameras[key] = stack.enter_context(closing(Camera(root, key, size, fps)))
        self._pool = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
        self._tasks: dict[str, int] = {}
        self._file, self._bytes = -1, _FILE_BYTES
        self._writer: Any = None

    def _key(self, field: Field) -> str:
        if field.name in self._origin.get("keys", {}):
            return str(self._origin["keys"][field.name])
        if field.name == "obs":
            return "observation.image" if codecs.is_picture(field) else "observation.state"
        name = "observation" + field.name[3:] if field.role == "obs" else field.name
        return "next.reward" if name == "reward" else name.replace("/", ".")

    def run(self) -> None:
        lines, first = [], 0
        for number, length in enumerate(self._outgoing.table["length"].tolist()):
            lines.append(self._episode(number, first, length))
            first += length
        self._writer.close()
        for camera in self._cameras.values():
            camera.finish()
        self._write(self._arrow.Table.from_pylist(lines), "meta/episodes/chunk-000/file-000.parquet")
        # LeRobot reads the texts as the index of a DataFrame.
        kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
        columns = [
            {"name": n, "field_name": n, "pandas_type": p, "numpy_type": t, "metadata": None}
            for n, (p, t) in kinds.items()
        ]
        about = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        self._write(self._arrow.table(tasks, metadata=about), _TASKS)
        (self._root / INFO).write_text(json.dumps(self._info(len(lines)), indent=4), "utf-8")
        (self._root / _STATISTICS).write_text(json.dumps(self._statistics(), indent=4), "utf-8")

    def _write(self, table: Any, name: str) -> None:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        self._parquet.write_table(table, self._root / name)

    def _episode(self, number: int, first: int, length: int) -> dict[str, Any]:
        if self._bytes >= _FILE_BYTES:
            self._file, self._bytes = self._file + 1, 0
            self._writer = self._writer and self._writer.close()
        frames: dict[str, list[bytes]] = {key: [] for key in self._cameras}
        tasks: dict[str, None] = {}
        tables = []
        for start in range(0, length, self._chunk):
            steps = leaves(self._reader.run(first + start, count := min(self._chunk, length - start)))
            values = {key: steps[field.name] for key, field in self._fields.items()}
            for key, own in frames.items():
                own += values.pop(key).tolist()
            texts = values.pop("instruction").tolist() if self._kinds.get("instruction") == "string" else [""] * count
            tasks |= dict.fromkeys(texts)
            places = np.arange(start, start + count)
            values |= {"timestamp": (places / self._fps).astype(np.float32)}
            values |= {"next.done": steps["terminated"]} if self._has_done else {}
            values |= {"frame_index": places, "episode_index": np.full(count, number), "index": first + places}
            values["task_index"] = np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts])
            tables.append(self._arrow.table({key: self._column(key, own) for key, own in values.items()}))
            if start + count == length or sum(table.nbytes for table in tables) > _CHUNK_BYTES:
                self._append(self._arrow.concat_tables(tables))
                tables = []
            self._outgoing.advance(count)
        chunk, file = divmod(self._file, _FILES_IN_A_CHUNK)
        line = {"episode_index": number, "tasks": list(tasks), "length": length}
        line |= {"data/chunk_index": chunk, "data/file_index": file}
        line |= {"dataset_from_index": first, "dataset_to_index": first + length}
        for key, camera in self._cameras.items():
            line |= camera.add(frames[key], length)
        return line | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _append(self, table: Any) -> None:
        if self._writer is None:
            chunk, file = divmod(self._file, _FILES_IN_A_CHUNK)
            (path := self._root / _DATA.format(chunk_index=chunk, file_index=file)).parent.mkdir(
                parents=True, exist_ok=True
            )
            self._writer = self._stack.enter_context(self._parquet.ParquetWriter(path, table.schema))
        self._writer.write_table(table)
        self._bytes += table.nbytes

    def _column(self, key: str, values: Array) -> Any:
        arrow, kind = self._arrow, self._kinds.get(key)
        if kind in ("jpeg", "png"):
            files = values.tolist() if kind == "jpeg" else self._pool.map(_png, values)
            kinds = arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())])
            return arrow.array([{"bytes": file} for file in files], kinds)
        if kind == "string":
            return arrow.array(values.tolist(), arrow.string())
        column, shape = arrow.array(values.reshape(-1)), values.shape[1:]
        if len(shape) == 1 and shape != (1,):
            return arrow.FixedSizeListArray.from_arrays(column, shape[0])
        for size in reversed(shape if len(shape) > 1 else ()):
            column = arrow.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
        return column

    def _features(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for key, field in self._fields.items():
            kind, names = self._kinds[key], self._origin.get("features", {}).get(key, {}).get("names")
            if kind in ("video", "jpeg", "png"):
                shape = [*field.shape, 1][:3]
                feature: dict[str, Any] = {"dtype": "video" if kind == "video" else "image", "shape": shape}
                feature["names"] = ["height", "width", "channels"]
                if kind == "video":
                    about = {"height": shape[0], "width": shape[1], "channels": 3, "codec": self._cameras[key].codec}
                    about |= {"pix_fmt": self._cameras[key].layout, "fps": self._fps, "is_depth_map": False}
                    feature["info"] = {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
                yield key, feature
            elif key != "instruction" or kind != "string":
                yield key, {"dtype": kind, "shape": [1] if field.variable else field.shape or [1], "names": names}
        usual = {"next.done": "bool"} if self._has_done else {}
        for key, dtype in (usual | {"timestamp": "float32"} | dict.fromkeys(BOOKKEEPING, "int64")).items():
            yield key, {"dtype": dtype, "shape": [1], "names": None}

    def _info(self, episodes: int) -> dict[str, Any]:
        videos = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        return {
            "codebase_version": "v3.0",
            "robot_type": self._outgoing.metadata.get("robot_type"),
            "fps": self._fps,
            "total_episodes": episodes,
            "total_frames": len(self._data),
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_IN_A_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{episodes}"},
            "data_path": _DATA,
            "video_path": videos if self._cameras else None,
            "features": dict(self._features()),
        }

    def _statistics(self) -> dict[str, Any]:
        """Exact for numbers. For pictures they are by channel, from 0 to 1, and of a sample."""
        found, steps = {}, len(self._data)
        for key, field in self._fields.items():
            if self._kinds[key] in ("video", "jpeg", "png"):
                rows = np.unique(np.linspace(0, steps - 1, _SAMPLED_PICTURES).astype(np.int64))
                reader, side = (
                    encoded_reader(self._data, [field.name.split("/")[0]], ()),
                    math.ceil(max(field.shape) / 64),
                )
                parts = [leaves(reader.take(own))[field.name][:, ::side, ::side] for own in np.array_split(rows, 10)]
                pixels = np.concatenate(parts).reshape(-1, [*field.shape, 1][2], 1, 1) / 255
                own = {name: getattr(pixels, name)(axis=0) for name in ("min", "max", "mean", "std")}
                own["quantiles"], count = np.quantile(pixels, list(_QUANTILES.values()), axis=0), len(rows)
            elif not field.variable:
                own, count = self._data.statistics([field.name], quantiles=list(_QUANTILES.values()))[field.name], steps
            else:
                continue
            own |= dict(zip(_QUANTILES, own.pop("quantiles"), strict=True))
            found[key] = {name: np.atleast_1d(values).tolist() for name, values in own.items()} | {"count": [count]}
        return found


def _kind(field: Field, codec: Any) -> str:
    """What the field becomes: "video", "jpeg", "png", "string" or a dtype."""
    if field.variable:
        return "string"
    if codecs.kind_of(codec) == "video" and field.shape[2:] == [3]:
        from rollstore.storage.video import coded_size

        if codec["video"]["crf"] is None or list(coded_size(*field.shape[:2])) == field.shape[:2]:
            return "video"
    if codecs.kind_of(codec) == "jpeg" and not codec["jpeg"]["bgr"]:
        return "jpeg"
    return "png" if codecs.is_picture(field) or not isinstance(codec, str) else field.dtype


def _png(pixels: Array) -> bytes:
    image = require("PIL.Image", "robots").fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
