"""The summaries of all of a run's episodes, in a time that does not grow with their number."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.collection.intervals import Summary, merge, summarize_values
from rollstore.collection.stats import Ended, joined, per_episode

# Episodes are summed in groups of exactly this many, so that rounding does not depend on how calls divided them.
_GROUP = 1024
# Summing brings returns from their device, so it waits for a reader, or until so many episodes have gathered.
_MOST_WAITING = 64 * _GROUP
_Values = dict[str, NDArray[Any]]


class RunningSums:
    def __init__(self, reward_metric: Callable[[Any], Any]) -> None:
        self._metric = reward_metric
        self._summed: dict[str, Summary] = {}
        self._waiting: list[Ended] = []
        self._count = 0  # Of the episodes that wait.

    def add(self, ended: Ended) -> None:
        self._waiting.append(ended._replace(infos=None))
        self._count += len(ended.lengths)
        if self._count >= _MOST_WAITING or len(self._waiting) >= _GROUP:
            self._sum_whole_groups()

    def _sum_whole_groups(self) -> None:
        waiting = joined(self._waiting)
        whole = self._count - self._count % _GROUP
        for start in range(0, whole, _GROUP):
            self._summed = _with_more(self._summed, _values_of(_part(waiting, start, start + _GROUP), self._metric))
        self._waiting, self._count = [_part(waiting, whole, self._count)], self._count - whole

    def restore(self, summaries: Mapping[str, Summary]) -> None:
        self._summed, self._waiting, self._count = dict(summaries), [], 0

    def summaries(self) -> Mapping[str, Summary]:
        """Return those of the episodes until now, by column. They are worked out when they are first read."""
        # Reading them after every call joins each episode only a few times.
        if self._count >= _GROUP or len(self._waiting) > 8:
            self._sum_whole_groups()
        return _Summaries(self._summed, list(self._waiting), self._metric)


class _Summaries(Mapping[str, Summary]):
    def __init__(self, summed: dict[str, Summary], waiting: Sequence[Ended], metric: Callable[[Any], Any]) -> None:
        self._summed, self._waiting, self._metric = summed, waiting, metric

    @cached_property
    def _all(self) -> dict[str, Summary]:
        return _with_more(self._summed, _values_of(joined(self._waiting), self._metric))

    def __getitem__(self, key: str) -> Summary:
        return self._all[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)


def _part(ended: Ended, start: int, stop: int) -> Ended:
    return Ended._make(None if column is None else column[start:stop] for column in ended)


def _values_of(ended: Ended, metric: Callable[[Any], Any]) -> _Values:
    values = {"length": ended.lengths, "return": per_episode(ended.returns, metric)}
    if ended.env_returns is not None:
        values["env_return"] = per_episode(ended.env_returns, metric)
    if ended.costs is not None:
        values["cost"] = per_episode(ended.costs)
    return values


def _with_more(summed: Mapping[str, Summary], values: _Values) -> dict[str, Summary]:
    """Episodes without a cost had none, and those without a changed reward had the env's own."""
    none = summarize_values(np.zeros(0))
    count = summed.get("length", none)
    earlier = {"env_return": summed.get("return", none), "cost": count._replace(mean=0.0, std=0.0), **summed}
    later = {"env_return": values["return"], "cost": np.zeros(len(values["length"])), **values}
    return {key: merge(earlier.get(key, none), summarize_values(later[key])) for key in {**summed, **values}}
