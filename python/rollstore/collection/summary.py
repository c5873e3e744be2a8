"""Summarizes stored episodes in the form in which a run reports them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollstore.collection.envs.batch import take
from rollstore.collection.stats import Labels, Stats, Tally


def summarize(source: Any, *, rates: Sequence[float] = (), reward_metric: Callable[[Any], Any] = np.sum) -> Stats:
    """Return the `Stats` of a dataset or a buffer. Fragments count as steps, and stay out of the means."""
    table = {key: column for key, column in source.episodes.items() if key != "info"}
    whole = np.flatnonzero((table["end"] != "cut") & (table["start"] == "reset"))
    metadata = getattr(source, "metadata", {})
    names = [str(policy.get("name", "unnamed")) for policy in metadata.get("policies", ())]
    names += ["unnamed"] * (int(table["policy"].max(initial=0)) + 1 - len(names))
    stats = Stats(Tally(len(source)), Labels(metadata.get("seed"), names, rates=rates))
    stats.episodes = take(table, whole)
    if source.reward_shape and reward_metric is not np.sum:
        vectors = (source.episode(position)["reward"].sum(axis=0) for position in whole.tolist())
        stats.episodes["return"] = np.array([float(reward_metric(vector)) for vector in vectors])
    return stats
