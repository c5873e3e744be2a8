"""Looks at the envs after each reset and each step: on a screen, or into a video file for each episode."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.batch import Rows
from rollstore.extras import require


class Screen:
    """Renders the envs, and waits `delay` seconds after each step."""

    def __init__(self, envs: Envs, delay: float) -> None:
        self._envs, self._delay = envs, delay

    def started(self, envs: Rows, ids: Rows) -> None:
        pass

    def stepped(self, envs: Rows, ended: Rows | None) -> None:
        self._envs.render(envs)
        time.sleep(self._delay)


class Video:
    """An episode of T steps gets T + 1 frames."""

    def __init__(self, envs: Envs, folder: Path) -> None:
        self._imageio = require("imageio.v2", "video")
        self._envs, self._folder = envs, folder
        self._fps = envs.metadata.get("render_fps") or 30
        self._files: dict[int, Any] = {}

    def started(self, envs: Rows, ids: Rows) -> None:
        """Open a file for each new episode."""
        frames = self._frames(envs)
        self._folder.mkdir(parents=True, exist_ok=True)
        for env, episode, frame in zip(envs.tolist(), ids.tolist(), frames, strict=True):
            file = self._folder / f"episode-{episode}.mp4"
            self._files[env] = self._imageio.get_writer(file, format="FFMPEG", fps=self._fps, macro_block_size=2)
            self._files[env].append_data(frame)

    def stepped(self, envs: Rows, ended: Rows | None) -> None:
        """Add a frame for each env, and finish the files of episodes that ended."""
        for env, frame in zip(envs.tolist(), self._frames(envs), strict=True):
            self._files[env].append_data(frame)
        for env in () if ended is None else ended.tolist():
            self._files.pop(env).close()

    def close(self) -> None:
        """Finish the files of episodes that were interrupted."""
        while self._files:
            self._files.popitem()[1].close()

    def _frames(self, envs: Rows) -> list[Any]:
        frames = self._envs.render(envs)
        for frame in frames:
            if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
                raise ValueError(
                    f"video: expected an image from render(), got {type(frame).__name__}; "
                    'make the env with render_mode="rgb_array"'
                )
        # H.264 needs even sides.
        return [np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge") for frame in frames]
