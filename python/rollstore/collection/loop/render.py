"""Looks at the envs after each reset and each step: on a screen, or into a video file for each episode."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.loop.stage import Stage
from rollstore.extras import require
from rollstore.interrupts import interruptible
from rollstore.storage.block import Indices


class Screen(Stage):
    """Renders the envs, and waits `delay` seconds after each step."""

    def __init__(self, envs: Envs, delay: float) -> None:
        self._envs, self._delay = envs, delay

    @interruptible
    def written(self, block: Arrived, ended: Indices | None) -> None:
        self._envs.render(block.lanes)
        time.sleep(self._delay)


class Video(Stage):
    """An episode of T steps gets T + 1 frames."""

    def __init__(self, envs: Envs, folder: Path) -> None:
        self._imageio = require("imageio.v2", "video")
        self._envs, self._folder = envs, folder
        self._fps = envs.metadata.get("render_fps") or 30
        self._files: dict[int, Any] = {}

    def started(self, block: Arrived) -> None:
        assert block.origins is not None
        frames = self._frames(block.lanes)
        self._folder.mkdir(parents=True, exist_ok=True)
        for lane, episode, frame in zip(block.lanes.tolist(), block.origins["id"].tolist(), frames, strict=True):
            file = self._folder / f"episode-{episode}.mp4"
            self._files[lane] = self._imageio.get_writer(file, format="FFMPEG", fps=self._fps, macro_block_size=2)
            self._files[lane].append_data(frame)

    def written(self, block: Arrived, ended: Indices | None) -> None:
        for lane, frame in zip(block.lanes.tolist(), self._frames(block.lanes), strict=True):
            self._files[lane].append_data(frame)
        if ended is not None:
            for lane in ended.tolist():
                self._files.pop(lane).close()

    def close(self) -> None:
        """Finish the files of episodes that were interrupted."""
        while self._files:
            self._files.popitem()[1].close()

    def _frames(self, lanes: Indices) -> list[Any]:
        frames = self._envs.render(lanes)
        for frame in frames:
            if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
                raise ValueError(
                    f"video: expected an image from render(), got {type(frame).__name__}; "
                    'make the env with render_mode="rgb_array"'
                )
        # H.264 needs even sides.
        return [np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge") for frame in frames]
