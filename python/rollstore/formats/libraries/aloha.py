"""ALOHA's and ACT's recordings: an HDF5 file for each episode."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rollstore.errors import FormatError
from rollstore.formats.containers import in_order, open_hdf5, pictures
from rollstore.formats.steps.blame import blaming
from rollstore.formats.steps.episodic import Entry, Episode, record_episodes
from rollstore.formats.steps.recording import Reading, Recording


def _files(folder: Path) -> list[Path]:
    return in_order(folder.glob("episode_*.hdf5"))


def recognise(reading: Reading) -> bool:
    return (
        bool(_files(reading.content)) if reading.container == "folder" else reading.has("action", "observations/qpos")
    )


def read(reading: Reading) -> Recording:
    if reading.path is None or not (paths := _files(reading.path) if reading.path.is_dir() else [reading.path]):
        raise FormatError("expected an HDF5 file, or a folder with episode_0.hdf5 and so on")

    def entries() -> Iterator[Entry]:
        for path in paths:
            with blaming(path.name):
                file = open_hdf5(path)
            with file:
                yield path.name, partial(_episode, file)

    return record_episodes(reading, entries(), None)


def _episode(file: Any) -> Episode:
    parts = {name: part for name, part in file.items() if name != "compress_len"}
    if not {"action", "observations"} <= parts.keys():
        raise FormatError(f"expected action and observations, got {list(parts)}")
    obs = dict(parts.pop("observations").items())
    if cameras := dict(obs.pop("images", {}).items()):
        obs["images"] = {name: _camera(name, frames) for name, frames in cameras.items()}
    return Episode(obs=obs, action=parts.pop("action"), reward=parts.pop("reward", None), extras=parts)


def _camera(name: str, frames: Any) -> Any:
    """Compressed frames are JPEG files padded with zeros. OpenCV made them, and took red for blue."""
    if frames.ndim > 2:
        return frames
    return pictures.from_files(name, len(frames), lambda start, stop: list(map(bytes, frames[start:stop])), bgr=True)
