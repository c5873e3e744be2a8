"""What the groups share whose workers are in other processes: everything reaches those by pickling."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore import notices
from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import NUM_ENVS, STEPS
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.new_dataset import NewDataset
from rollstore.collection.stats import Counters
from rollstore.collection.workers.dealing import deal_steps, deal_tasks
from rollstore.collection.workers.group import WorkerGroup, combined
from rollstore.collection.workers.jobs import Collect
from rollstore.collection.workers.messages import Done, NeedsDataset, NeedsTasks, Report, WorkerConfig
from rollstore.collection.workers.mirror import Buffers, Original, Update
from rollstore.collection.workers.pickling import dumps


class RemoteGroup(WorkerGroup):
    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Destination | NewDataset) -> None:
        super().__init__(config, envs, into)
        self._original: Original | None = None  # None while no workers run.
        self._warned: set[Any] = set()
        self._generation = 0
        self._counters = [Counters() for _ in envs]
        self._env_counts: list[int] = []

    @abstractmethod
    def prepare(self) -> None:
        """Replace any workers that have ended, so that `statuses` are those of live ones."""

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

    def collect(self, job: Collect) -> Counters:
        self.update(policy=True)
        if job.steps is None:
            dealt = deal_tasks(job.tasks, job.episodes, len(self._envs))
            self.run([replace(job, first_id=self.next_id, tasks=tasks) for tasks in dealt])
        else:
            self._take_steps(job, job.steps)
        return combined(self.take_counters())

    def _take_steps(self, job: Collect, steps: int) -> None:
        """Give each env the same share of the steps. A worker whose tasks run out leaves its rest to the others."""
        self._tasks = iter(job.tasks or ())
        job = replace(job, tasks=None, asks_for_tasks=job.tasks is not None)
        counts = list(self._env_counts)
        while steps and any(counts):
            quotas = deal_steps(steps, counts, self.turn)
            self.turn += steps % sum(counts)
            self.prepare()
            before = [status[STEPS] for status in self.statuses]
            self.run([replace(job, first_id=self.next_id, steps=quota) for quota in quotas])
            for number, status in enumerate(self.statuses):
                taken = status[STEPS] - before[number]
                steps -= taken
                if taken < quotas[number]:
                    counts[number] = 0
        if steps and not job.asks_for_tasks:
            raise RuntimeError(f"steps: the workers stopped {steps:,} steps short of the quota")

    def take_counters(self) -> list[Counters]:
        with self._lock:
            counters, self._counters = self._counters, [Counters() for _ in self._envs]
        return counters

    def _count(self, number: int, counters: Counters) -> None:
        with self._lock:
            own = self._counters[number]
            own.add(counters)
            own.ended = [*own.ended, *counters.ended] if counters.ended else own.ended

    def _finish(self, number: int, done: Done) -> None:
        super()._finish(number, done)
        if len(self._done) == len(self._envs) and not self._env_counts:
            self._env_counts = [status[NUM_ENVS] for status in self.statuses]

    def _answer(self, need: NeedsDataset | NeedsTasks) -> Any:
        if isinstance(need, NeedsDataset):
            return self.create_dataset(need.spaces)
        return self.draw_tasks(need.count)

    def _warn(self, report: Report) -> None:
        for warning in report.warnings:
            if warning not in self._warned and len(self._warned) < 1000:
                self._warned.add(warning)
                notices.repeat(*warning)
