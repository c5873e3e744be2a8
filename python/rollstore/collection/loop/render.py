"""Looks at the envs after each reset and each step: on a screen, or into a video file for each episode."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.wrappers import all_layers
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
    """An episode of T steps gets T + 1 frames, or T if the env resets within the step and never shows the last."""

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
        lanes = block.lanes
        if ended is not None and self._envs.resets_in_step:
            lanes = lanes[~(block.columns["terminated"] | block.columns["truncated"])]
        for lane, frame in zip(lanes.tolist(), self._frames(lanes), strict=True):
            self._files[lane].append_data(frame)
        if ended is not None:
            for lane in ended.tolist():
                self._files.pop(lane).close()

    def close(self) -> None:
        """Finish the files of episodes that were interrupted."""
        while self._files:
            self._files.popitem()[1].close()

    def _frames(self, lanes: Indices) -> list[Any]:
        if not len(lanes):
            return []
        frames = [self._checked(frame) for frame in self._envs.pictures(lanes)]
        # H.264 needs even sides.
        return [np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge") for frame in frames]

    def _checked(self, frame: Any) -> Any:
        got = type(frame).__name__
        if hasattr(frame, "shape"):
            frame = to_numpy(frame)
            if frame.ndim == 3 and frame.shape[2] in (1, 3, 4):
                return frame
            got = f"shape {frame.shape}"
        advice = 'make the env with render_mode="rgb_array"'
        if any(getattr(layer, "render_mode", None) == "rgb_array" for layer in all_layers(self._envs.originals[0])):
            advice = 'this env gives none though its render_mode is "rgb_array", so use its own way to record videos'
        raise ValueError(f"video: expected an image from render(), got {got}; {advice}")
