"""Divides a quota among workers that run side by side."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from rollstore.collection.loop.quotas import Task
from rollstore.collection.workers.jobs import draw_from


def deal_tasks(
    tasks: Iterable[Task] | None, episodes: int | tuple[int, ...] | None, workers: int
) -> Sequence[Iterable[Task] | None]:
    """Give task k to the worker that owns episode k. No more tasks are drawn than the quota can use."""
    if tasks is None:
        return [None] * workers
    if isinstance(episodes, tuple):  # It is the envs that own the episodes, and each worker picks out its own.
        return [draw_from(iter(tasks), sum(episodes))] * workers
    drawn = draw_from(iter(tasks), episodes)
    return [drawn[worker::workers] for worker in range(workers)]


def deal_steps(steps: int, env_counts: Sequence[int], turn: int) -> list[int]:
    """Return each worker's steps, such that all envs get as many. What is over goes to the envs from `turn` on."""
    each, more = divmod(steps, sum(env_counts))
    if not more:
        return [each * count for count in env_counts]
    owners = np.repeat(np.arange(len(env_counts)), env_counts)
    extra = np.bincount(np.roll(owners, -turn)[:more], minlength=len(env_counts))
    return [each * count + int(own) for count, own in zip(env_counts, extra, strict=True)]
