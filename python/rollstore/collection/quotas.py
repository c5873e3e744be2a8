"""Divides the quota of `collect` or `evaluate` among the shares."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from rollstore.collection.plans import Task


def split_steps(total: int, shares: int, at_least: Sequence[int] | None = None) -> list[int]:
    """Split `total` as evenly as is possible when each share gets `at_least` what it already has."""
    floors = list(at_least or [0] * shares)
    fixed: set[int] = set()
    while True:
        free = [share for share in range(shares) if share not in fixed]
        each, more = divmod(total - sum(floors[share] for share in fixed), len(free))
        even = {share: each + (rank < more) for rank, share in enumerate(free)}
        over = {share for share in free if floors[share] > even[share]}
        if not over:
            return [even.get(share, floors[share]) for share in range(shares)]
        fixed |= over


def first_ids(steps: Sequence[int], shares: int) -> tuple[int, ...]:
    """Return where each policy's ids begin: past the last that the one before could need, at one step an episode."""
    spans = (-(-quota // shares) * shares for quota in steps[:-1])
    return tuple(itertools.accumulate(spans, initial=0))


def deal_tasks(
    tasks: Iterable[Any] | None, episodes: int | tuple[int, ...] | None, shares: int, *, lazily: bool
) -> list[Iterable[Task] | None]:
    """Give task k to the share that owns episode k. No more tasks are drawn than the quota can use."""
    if tasks is None:
        return [None] * shares
    wanted = itertools.islice(enumerate(tasks), sum(episodes) if isinstance(episodes, tuple) else episodes)
    if lazily and shares == 1:
        return [wanted]
    drawn = list(wanted)
    # With a count for each env, it is the envs that own the episodes, and each share picks out its own.
    return [drawn if isinstance(episodes, tuple) else drawn[share::shares] for share in range(shares)]


def expected_episodes(episodes: int | tuple[int, ...] | None, tasks: Iterable[Any] | None) -> int | None:
    """Return the number of episodes that will be run, if it is known."""
    bounds = [len(tasks)] if isinstance(tasks, Sized) else []
    if episodes is not None:
        bounds.append(sum(episodes) if isinstance(episodes, tuple) else episodes)
    return min(bounds, default=None)
