"""Writes lists of DI-engine's rows. A file is complete or unchanged."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollstore.formats.containers import hdf5
from rollstore.storage.folder import locate
from rollstore.storage.replacing import replacing_file


def write_pickle(items: Sequence[Any], path: Path) -> None:
    """Write rows, or episodes of them, as DI-engine's "naive" data type."""
    with replacing_file(locate(path)) as draft, draft.open("wb") as file:
        pickle.dump(items, file, protocol=4)


def write_hdf5(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Write the five arrays of DI-engine's "hdf5" data type."""
    arrays = {}
    for key in ("obs", "action", "reward", "done", "next_obs"):
        first = rows[0].get(key)
        if not isinstance(first, torch.Tensor | bool):
            raise ValueError(
                f"policy.collect.data_type: 'hdf5' needs one tensor as a row's {key!r}, and this policy gives "
                f"{type(first).__name__}: use 'naive'"
            )
        arrays[key] = np.stack([np.asarray(row[key]) for row in rows])
    with replacing_file(locate(path)) as draft:
        hdf5.write(draft, [arrays], compress=True)
