"""What the groups share whose workers are in other processes: everything reaches those by pickling."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.workers.group import WorkerGroup
from rollstore.collection.workers.messages import Report, WorkerConfig
from rollstore.collection.workers.mirror import Buffers, Original, Update
from rollstore.collection.workers.pickling import dumps


class RemoteGroup(WorkerGroup):
    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Any) -> None:
        super().__init__(config, envs, into)
        self._original: Original | None = None  # None while no workers run.
        self._warned: set[Any] = set()
        self._generation = 0

    @abstractmethod
    def _send_update(self, update: Update, buffers: Buffers) -> None:
        """Give it to every worker. The buffers must be copied before this returns."""

    def _first_update(self) -> tuple[Update, Buffers]:
        """All settings, for workers that start now."""
        original = Original()
        first = original.update(self.config.settings())
        assert first is not None
        self._original = original
        return first

    def _pickled_config(self) -> bytes:
        """The config without the settings, which come as updates."""
        bare = self.config.with_settings({"policies": (), "noise": None, "preprocess": None, "on_step": None})
        return dumps(replace(bare, options=replace(bare.options, reward_metric=np.sum)))

    def unused_generation(self) -> int:
        return self.config.generation + ((self._generation + 1) << 16)

    def update(self, *, policy: bool) -> None:
        if self._original is None:  # The next workers will start with it all.
            return
        changes = self._original.update(self.config.settings(policies=policy))
        if changes is not None:
            self._send_update(*changes)

    def _warn(self, report: Report) -> None:
        for warning in report.warnings:
            if warning not in self._warned and len(self._warned) < 1000:
                self._warned.add(warning)
                warnings.warn_explicit(*warning)
