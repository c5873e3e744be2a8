"""What the tables, the plots and the filter agree on about a dataset's episodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.storage.dataset import Dataset


def whole(table: Mapping[str, Any]) -> NDArray[np.bool_]:
    """Which episodes run from a reset to an end. The others are fragments, whose returns are only part of one."""
    return np.asarray((table["start"] == "reset") & (table["end"] != "cut"))


def policy_names(data: Dataset) -> dict[int, str]:
    """The name of each policy that has episodes, by its number. Metadata is free-form, so it may have none."""
    listed = data.metadata.get("policies")
    entries = dict(enumerate(listed if isinstance(listed, list) else ()))
    names = {number: entry.get("name") if isinstance(entry, dict) else entry for number, entry in entries.items()}
    return {number: str(names.get(number) or "unnamed") for number in np.unique(data.episodes["policy"]).tolist()}


def env_name(data: Dataset) -> str | None:
    env = data.metadata.get("env")
    name = env.get("id") if isinstance(env, dict) else env
    return None if name is None else str(name)
