"""What a run reports. Tables are built only when they are read, so that a one-step call stays cheap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import concatenate, new_zeros, to_numpy
from rollstore.batched_infos import InfoColumns, join_infos
from rollstore.collection.intervals import Summary, summarize_values
from rollstore.storage.access import episode_sums
from rollstore.storage.infos import stack_column
from rollstore.terminal import printable

Column = Literal["return", "env_return", "cost", "length"]
ID, SEED, POLICY, TASK, ENV, TAGS = range(6)


class Ended(NamedTuple):
    """Some episodes that ended, one a row. Returns and costs still have their agent axis, and may be on a device.

    `moments` are the steps that each env of the worker had taken in its call. They order several workers' episodes.
    """

    tags: NDArray[np.int64]
    lengths: NDArray[np.int64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    returns: NDArray[np.float64]
    costs: NDArray[np.float64] | None
    infos: Sequence[dict[str, Any]] | None
    env_returns: NDArray[np.float64] | None = None
    no_final_obs: NDArray[np.bool_] | None = None
    moments: NDArray[np.int64] | None = None


def joined(parts: Sequence[Ended]) -> Ended:
    if not parts:
        none = np.zeros(0, np.bool_)
        return Ended(np.zeros((0, TAGS), np.int64), np.zeros(0, np.int64), none, none, np.zeros(0), None, None)
    tags, lengths, terminated, truncated, returns = (_column([part[i] for part in parts]) for i in range(5))
    infos = None if parts[0].infos is None else join_infos([part.infos or () for part in parts])
    own = None
    if any(part.env_returns is not None for part in parts):
        own = _column([part.returns if part.env_returns is None else part.env_returns for part in parts])
    keys = "costs", "no_final_obs", "moments"
    costs, lacking, moments = (_or_zeros(parts, [getattr(part, key) for part in parts]) for key in keys)
    return Ended(tags, lengths, terminated, truncated, returns, costs, infos, own, lacking, moments)


def in_order_of_ending(parts: Sequence[Ended]) -> Ended:
    """Join the episodes of workers that ran side by side."""
    ended = joined(parts)
    if ended.moments is None:
        return ended
    order = np.argsort(ended.moments, kind="stable")
    columns: dict[str, Any] = {name: own[order] for name, own in ended._asdict().items() if type(own) is np.ndarray}
    if isinstance(ended.infos, InfoColumns):
        columns["infos"] = ended.infos.take(order)
    elif ended.infos is not None:
        columns["infos"] = [ended.infos[row] for row in order.tolist()]
    return ended._replace(**columns)


def _column(parts: Sequence[Any]) -> Any:
    """One array on the host. Tensors that follow each other come in one copy."""
    runs = [to_numpy(concatenate(list(run))) for _, run in itertools.groupby(parts, type)]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _or_zeros(parts: Sequence[Ended], columns: Sequence[Any]) -> Any:
    if (like := next((column for column in columns if column is not None), None)) is None:
        return None
    pairs = zip(parts, columns, strict=True)
    return _column([new_zeros(like, (len(p.tags), *like.shape[1:])) if own is None else own for p, own in pairs])


@dataclass(slots=True)
class Counters:
    """The raw counts behind a `Stats`. The four times are in seconds.

    Attributes:
        summaries: Those of all episodes by column, in totals. `ended` may then have only the newest.
    """

    steps: int = 0
    total: float = 0.0
    env: float = 0.0
    policy: float = 0.0
    reset: float = 0.0
    ended: Iterable[Ended] = ()
    summaries: Mapping[str, Summary] | None = None

    def add(self, other: Counters) -> None:
        """Add the steps and times of another run."""
        self.steps += other.steps
        self.total += other.total
        self.env += other.env
        self.policy += other.policy
        self.reset += other.reset


@dataclass(frozen=True)
class Labels:
    """What is needed to present counters."""

    seed: int | None
    policies: Sequence[str]
    reward_metric: Callable[[Any], Any] = np.sum
    info: tuple[str, ...] | bool = ()
    rates: Sequence[float] = ()  # Each policy's steps a second.


class Stats:
    """The outcome of a run, which `evaluate` and `Collector` return. It prints as a summary for each policy."""

    def __init__(self, counters: Counters, labels: Labels) -> None:
        self._counters, self._labels = counters, labels

    def __reduce__(self) -> tuple[Any, ...]:
        # reward_metric may be a lambda, so the finished table travels in its place.
        labels = Labels(self._labels.seed, self._labels.policies)
        counters = replace(
            self._counters, ended=(), summaries=self._counters.summaries and dict(self._counters.summaries)
        )
        return Stats, (counters, labels), {"episodes": self.episodes}

    @property
    def steps(self) -> int:
        """The number of steps taken, including those of episodes that have not ended."""
        return self._counters.steps

    @property
    def seed(self) -> int | None:
        """The run's seed, also when it was drawn."""
        return self._labels.seed

    @property
    def seconds(self) -> dict[str, float]:
        """The ``total`` time, and its parts in ``env``, ``policy`` and ``reset``, averaged over any workers."""
        counters = self._counters
        return {"total": counters.total, "env": counters.env, "policy": counters.policy, "reset": counters.reset}

    @cached_property
    def episodes(self) -> dict[str, Any]:
        """The episodes that ended, in id order, with the columns of [the episode table](datasets.md#the-episode-table).

        `end_order` counts the episodes that ended before each, so the latest are at `np.argsort(end_order)[-n:]`. The
        last rows are not the latest: they are the short ones among those that started last.

        With several agents, `agent_return` has a column for each agent. If `preprocess` changes rewards, as Atari's
        reward clipping does, `return` sums the changed rewards and `env_return` the env's own.
        """
        ended = joined(list(self._counters.ended))
        order = np.argsort(ended.tags[:, ID], kind="stable")
        tags, returns = ended.tags[order], ended.returns[order]
        table = {
            "id": tags[:, ID].copy(),
            "length": ended.lengths[order],
            "return": per_episode(returns, self._labels.reward_metric),
            "start": np.full(len(order), "reset"),
            "end": np.select([ended.terminated, ended.truncated], ["terminated", "truncated"], "cut")[order],
            "seed": np.maximum(tags[:, SEED], 0).astype(np.uint64),
            "has_seed": tags[:, SEED] >= 0,
            "policy": tags[:, POLICY].copy(),
            "task": tags[:, TASK].copy(),
            "env": tags[:, ENV].copy(),
            "has_final_obs": np.ones(len(order), np.bool_)
            if ended.no_final_obs is None
            else ~ended.no_final_obs[order],
        }
        summaries = self._counters.summaries
        table["end_order"] = order if summaries is None else order + summaries["length"].count - len(order)
        if returns.ndim > 1:
            table["agent_return"] = returns
        if ended.env_returns is not None:
            table["env_return"] = per_episode(ended.env_returns[order], self._labels.reward_metric)
        if ended.costs is not None:
            table["cost"] = per_episode(ended.costs[order])
        if self._labels.info:
            table["info"] = _info_column(ended.infos or [], order, self._labels.info)
        return table

    def summary(self, key: Column = "return", *, policy: int | None = None) -> Summary:
        """Return the count, mean, standard deviation and 95% confidence interval of a column of `episodes`.

        Args:
            key: "return" or "length", or "env_return" or "cost" if there is such a column.
            policy: Only the episodes of the policy with this number. By default all count.
        """
        if key not in self._columns():
            raise KeyError(f"key: expected return, length, or if there is one cost or env_return; got {key!r}")
        if self._counters.summaries is not None and not policy:
            return self._counters.summaries[key]
        values = self.episodes[key]
        return summarize_values(values if policy is None else values[self.episodes["policy"] == policy])

    def _columns(self) -> Mapping[str, Any]:
        """What has a summary. Totals know that without building their table."""
        return self._counters.summaries or self.episodes

    def __str__(self) -> str:
        lines = [self._headline()]
        for policy, name in enumerate(self._labels.policies):
            lines += self._lines_of(policy, name)
        return "\n".join(lines)

    def _headline(self) -> str:
        line = f"{_counted(self.steps, 'step')}, {_counted(self.summary('length').count, 'episode')}"
        total = self._counters.total
        if total > 0:
            line += f" in {total:.2f} s ({self.steps / total:,.0f} steps/s)"
        if total > 0 and self._counters.env > 0:
            line += ": " + ", ".join(f"{key} {self.seconds[key] / total:.0%}" for key in ("env", "policy", "reset"))
        return line

    def _lines_of(self, policy: int, name: str) -> list[str]:
        episodes = self.summary("length", policy=policy).count
        lines = [f"policy {policy} ({printable(name)}): {_counted(episodes, 'episode')} ended"]
        if policy < len(self._labels.rates) and self._labels.rates[policy]:
            lines[0] += f", {self._labels.rates[policy]:,.0f} steps/s"
        if not episodes:
            return lines
        for key in get_args(Column):
            if key in self._columns():
                lines.append(f"  {key:<6}  {self.summary(key, policy=policy)}")
        if self._has_agents():
            returns = self.episodes["agent_return"][self.episodes["policy"] == policy]
            lines.append(f"  agents  mean returns {', '.join(f'{mean:.6g}' for mean in returns.mean(axis=0).ravel())}")
        return lines

    def _has_agents(self) -> bool:
        if "episodes" in vars(self):
            return "agent_return" in self.episodes
        first = next(iter(self._counters.ended), None)
        return first is not None and first.returns.ndim > 1

    __repr__ = __str__


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def per_episode(sums: NDArray[np.float64], metric: Callable[[Any], Any] = np.sum) -> NDArray[np.float64]:
    """One number for each episode, from sums that may have an agent axis."""
    if sums.ndim == 1:
        return sums
    if metric is np.sum:
        return np.asarray(sums.sum(axis=tuple(range(1, sums.ndim))))
    return np.array([float(metric(vector)) for vector in sums])


def _info_column(infos: Sequence[dict[str, Any]], order: NDArray[np.intp], keys: tuple[str, ...] | bool) -> Any:
    column = {}
    if isinstance(infos, InfoColumns) and not isinstance(keys, bool):
        for key in keys:
            values, given = infos.columns.get(key, (np.zeros(len(order)), np.zeros(len(order), np.bool_)))
            column[key], column[f"_{key}"] = values[order], given[order]
            column[key][~given[order]] = 0
        return column
    infos = [infos[row] for row in order.tolist()]
    if isinstance(keys, bool):
        return np.fromiter(infos, object, len(infos))
    for key in keys:
        given = np.array([key in info for info in infos], np.bool_)
        column[key], column[f"_{key}"] = stack_column([info[key] for info in infos if key in info], given), given
    return column


def summarize(source: Any, *, rates: Sequence[float] = (), reward_metric: Callable[[Any], Any] = np.sum) -> Stats:
    """Return the `Stats` of a dataset or a buffer. Fragments count as steps, and stay out of the means."""
    table = {key: column for key, column in source.episodes.items() if key != "info"}
    whole = np.flatnonzero((table["end"] != "cut") & (table["start"] == "reset"))
    metadata = getattr(source, "metadata", {})
    names = [str(policy.get("name", "unnamed")) for policy in metadata.get("policies", ())]
    names += ["unnamed"] * (int(table["policy"].max(initial=0)) + 1 - len(names))
    stats = Stats(Counters(len(source)), Labels(metadata.get("seed"), names, rates=rates))
    stats.episodes = {key: column[whole] for key, column in table.items()}
    if source.reward_shape:
        returns = stats.episodes["agent_return"] = episode_sums(source, "reward")[whole]
        stats.episodes["return"] = per_episode(returns, reward_metric)
    return stats
