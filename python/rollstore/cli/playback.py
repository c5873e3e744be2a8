"""One episode from start to end: as a video, or on a timeline in Rerun."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import click
import numpy as np

from rollstore.cli.frames import as_pictures
from rollstore.extras import require
from rollstore.nested import leaves
from rollstore.storage.access import chunks
from rollstore.storage.dataset import Dataset
from rollstore.storage.replacing import replacing_file

_MOST_CURVES = 64  # Of one field.


def _steps(data: Dataset, episode: int | None) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The episode's timesteps and its leaves, some at a time."""
    ids = data.episodes["id"]
    if not len(found := np.flatnonzero(ids == (ids[:1] if episode is None else episode))):
        known = f"from {ids.min()} to {ids.max()}" if len(ids) else "but the dataset has none"
        raise click.UsageError(f"expected --episode to be an episode's id, {known}; got {episode}")
    each = chunks(data.select(found))
    return ((marks["timestep"], leaves({k: v for k, v in steps.items() if k != "next_obs"})) for steps, marks in each)


def _cameras(values: dict[str, Any]) -> dict[str, Any]:
    """As uint8 of shape (steps, height, width, 3)."""
    found = {}
    for name, own in values.items():
        if own.dtype == np.uint8 and own.ndim == 4 and own.shape[3] == 3 and min(own.shape[1:3]) >= 16:
            found[name] = own
        elif name.startswith("obs") and (shown := as_pictures(own)) is not None:
            pixels = (255 * shown).round().astype(np.uint8)
            found[name] = pixels if pixels.ndim == 4 else np.stack([pixels] * 3, axis=-1)
    return found


def _fps(data: Dataset) -> float | None:
    fps = data.metadata.get("fps")
    return fps if isinstance(fps, int | float) and fps > 0 else None


def write_video(data: Dataset, episode: int | None, path: Path) -> None:
    from rollstore.storage import video

    def pictures() -> Iterator[Any]:
        for _, values in _steps(data, episode):
            if not (cameras := _cameras(values).values()):
                raise click.UsageError("a video needs observations that are pictures, and this dataset has none")
            height = max(own.shape[1] for own in cameras)
            yield from np.concatenate(
                [np.pad(own, [(0, 0), (0, height - own.shape[1]), (0, 0), (0, 0)]) for own in cameras], 2
            )

    settings, rate = {"codec": "h264", "crf": 20, "keyframe_interval": 30}, Fraction(_fps(data) or 30)
    with replacing_file(path) as draft:
        video.write(str(draft), pictures(), settings, rate.limit_denominator(1001))


def show(data: Dataset, episode: int | None, path: Path | None) -> None:
    rerun, steps, fps = require("rerun", "view"), _steps(data, episode), _fps(data)
    stream, said = rerun.RecordingStream(f"rollstore {data.path.name}"), dict[str, Any]()
    stream.spawn() if path is None else stream.save(path)
    for timesteps, values in steps:
        times = [rerun.TimeColumn("step", sequence=timesteps)]
        times += [rerun.TimeColumn("time", duration=timesteps / fps)] if fps else []
        cameras = _cameras(values)
        for name, own in values.items():
            if name not in cameras and own.dtype.kind in "biuf" and 0 < own[0].size <= _MOST_CURVES:
                curves = rerun.Scalars.columns(scalars=own.reshape(-1).astype(np.float64))
                stream.send_columns(
                    rerun.new_entity_path(name.split("/")),
                    times,
                    curves.partition([own[0].size] * len(own)),
                    strict=True,
                )
        for row, timestep in enumerate(timesteps.tolist()):
            stream.set_time("step", sequence=timestep)
            if fps:
                stream.set_time("time", duration=timestep / fps)
            for name, pictures in cameras.items():
                stream.log(name.split("/"), rerun.Image(pictures[row]), strict=True)
            for name, own in values.items():
                if isinstance(text := own[row], str) and text != said.get(name):
                    said[name] = text
                    stream.log(name.split("/"), rerun.TextDocument(text, media_type="text/plain"))
    stream.disconnect()
