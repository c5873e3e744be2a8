"""Collects the rows that DI-engine's own policy makes of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rollstore.collection.collector import Collector
from rollstore.compat.ding.own_policy import OwnPolicy, Row

_STEPS_BETWEEN_CHECKS = 16


class _Episodes:
    """An `on_step` hook that keeps each episode's rows, by episode id."""

    def __init__(self, policy: OwnPolicy) -> None:
        self._policy = policy
        self.rows: dict[int, list[Row]] = defaultdict(list)
        self.ended: set[int] = set()

    def __call__(self, fields: Mapping[str, Any], infos: Sequence[Mapping[str, Any]]) -> None:
        ids = fields["episode_id"]
        for episode, row in zip(ids.tolist(), self._policy.transitions(fields, infos), strict=True):
            self.rows[episode].append(row)
        self.ended.update(ids[fields["terminated"] | fields["truncated"]].tolist())


def collect_episodes(envs: list[Any], policy: OwnPolicy, count: int, seed: int) -> list[list[Row]]:
    """The rows of `count` episodes, in the order in which they started."""
    episodes = _Episodes(policy)
    with Collector(envs, policy, seed=seed, clip_actions=False, on_step=episodes) as collector:
        collector.collect(episodes=count)
    return [episodes.rows[episode] for episode in sorted(episodes.rows)]


def collect_samples(envs: list[Any], policy: OwnPolicy, count: int, seed: int) -> list[Row]:
    """The first `count` train samples, episode after episode in the order in which they started."""
    episodes = _Episodes(policy)
    samples: list[Row] = []
    with Collector(envs, policy, seed=seed, clip_actions=False, on_step=episodes) as collector:
        while len(samples) < count:
            oldest = min(episodes.rows, default=-1)
            steps = len(episodes.rows.get(oldest, ()))
            if oldest in episodes.ended or steps >= policy.steps_for(count - len(samples)):
                samples += policy.train_samples(episodes.rows.pop(oldest))
            else:
                collector.collect(steps=len(envs) * _STEPS_BETWEEN_CHECKS)
    return samples[:count]
