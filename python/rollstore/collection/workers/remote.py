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
from rollstore.collection.workers.pickling import dumps

_SETTINGS = ("noise", "preprocess", "on_step")


class RemoteGroup(WorkerGroup):
    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Any) -> None:
        super().__init__(config, envs, into)
        self._sent: dict[str, bytes] = {}
        self._warned: set[Any] = set()
        self._generation = 0

    @abstractmethod
    def _send_settings(self, names: tuple[str, ...], pickled: bytes) -> None:
        """Give every worker a pickled dict of these settings."""

    def _pickled_config(self) -> bytes:
        """For workers that start now."""
        self._sent = (
            {} if self.config.once else {name: dumps({name: value}) for name, value in self._settings().items()}
        )
        return self._dumped_config()

    def _dumped_config(self) -> bytes:
        return dumps(replace(self.config, options=replace(self.config.options, reward_metric=np.sum)))

    def unused_generation(self) -> int:
        return self.config.generation + ((self._generation + 1) << 16)

    def _settings(self) -> dict[str, Any]:
        values = {name: getattr(self.config.options, name) for name in _SETTINGS}
        return {"policy": self.config.policies[0]} | {
            name: value for name, value in values.items() if value is not None
        }

    def update(self, *, policy: bool) -> None:
        if not self._sent:  # No workers are running, and the next will start with it all.
            return
        # Only what has changed here is sent, since a worker's own copy of a hook may have a state.
        settings = {name: value for name, value in self._settings().items() if policy or name != "policy"}
        pickled = {name: dumps({name: value}) for name, value in settings.items()}
        if changed := tuple(name for name in settings if pickled[name] != self._sent.get(name)):
            together = pickled[changed[0]] if len(changed) == 1 else dumps({name: settings[name] for name in changed})
            self._send_settings(changed, together)
            self._sent |= pickled

    def _warn(self, report: Report) -> None:
        for warning in report.warnings:
            if warning not in self._warned and len(self._warned) < 1000:
                self._warned.add(warning)
                warnings.warn_explicit(*warning)
