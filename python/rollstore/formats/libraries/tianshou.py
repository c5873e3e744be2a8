"""Tianshou's `save_hdf5`: one ring for each env, saved whole. Its pickled members are never opened."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Array, Lazy, marks, spans
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording


def recognise(reading: Reading) -> bool:
    """Whether it has Tianshou's data group."""
    return reading.has("_meta")


def read(reading: Reading) -> Recording:
    """Read the rows in use, env by env, oldest first."""
    file = reading.content
    if not reading.has("_meta", "last_index"):
        raise FormatError("a Tianshou buffer has the keys '_meta' and 'last_index'")
    fields = Fields(reading, _arrays(file["_meta"], reading))
    columns = {
        "obs": fields.tree("obs"),
        "action": fields.tree("act"),
        "reward": fields.numbers("rew"),
        "next_obs": fields.optional_tree("obs_next"),
    }
    if fields.find("terminated"):
        columns |= {"terminated": fields.flag("terminated"), "truncated": fields.flag("truncated")}
        fields.drop("done")
    else:  # from before Gym told the two apart
        columns["done"] = fields.flag("done")
    columns["extras"] = fields.extras()
    if "done" in columns and "TimeLimit.truncated" in columns["extras"]:
        columns["truncated"] = columns["extras"].pop("TimeLimit.truncated")

    offsets, sizes, capacities = _rings(file, fields.rows())
    newest = file["last_index"][()].astype(np.int64)
    # `from_data` fills a buffer without moving `last_index` or the place of the next row.
    is_from_data = "_offset" not in file and file.attrs.get("_insertion_idx", file.attrs.get("_index")) == newest == 0
    newest = sizes - 1 if is_from_data else newest
    if newest.shape != sizes.shape or ((sizes > 0) & ((newest < offsets) | (newest >= offsets + sizes))).any():
        raise FormatError(f"'last_index' must name a used row of each of the {len(sizes)} buffers, got {newest}")
    # A ring is two spans: from its oldest row to its end, then from its beginning to its newest row.
    turn = (newest - offsets + 1) % np.maximum(sizes, 1)
    starts = np.column_stack([offsets + turn, offsets]).ravel()
    lengths = np.column_stack([sizes - turn, turn]).ravel()
    ends, steps = np.cumsum(sizes), int(sizes.sum())
    if file.attrs.get("_save_only_last_obs"):
        reading.note("the buffer kept only the last frame of each observation; sample with frame_stack to restack them")
    rows = Rows(
        **{name: spans(tree, starts, lengths) for name, tree in columns.items() if tree is not None},
        done_means="terminated" if "truncated" in columns else None,
        first=marks(ends - sizes, steps),
        unknown_start=marks((ends - sizes)[(sizes == capacities) & (not is_from_data)], steps),
        env=Lazy((steps,), np.dtype(np.int64), lambda a, b: np.searchsorted(ends, np.arange(a, b), "right")),
    )
    return record(rows, reading)


def _rings(file: Any, capacity: int) -> tuple[Array, Array, Array]:
    """Each ring's first row, its rows in use, and its capacity."""
    offsets, sizes = (file["_offset"][()], file["_lengths"][()]) if "_offset" in file else ([0], [file.attrs["_size"]])
    offsets, sizes = np.asarray(offsets, np.int64), np.asarray(sizes, np.int64)
    capacities = np.diff(offsets, append=capacity)
    if sizes.shape != offsets.shape or (offsets < 0).any() or (sizes < 0).any() or (sizes > capacities).any():
        raise FormatError(f"buffers at the rows {offsets} with the lengths {sizes} do not fit in {capacity} rows")
    return offsets, sizes, capacities


def _arrays(group: Any, reading: Reading) -> dict[str, Any]:
    """The group's arrays, without pickles and empty groups."""
    arrays = {}
    for key, member in group.items():
        if isinstance(member, Mapping):
            if inner := _arrays(member, reading):
                arrays[key] = inner
        elif member.attrs.get("__data_type__", "ndarray") in ("ndarray", "Tensor"):
            arrays[key] = member
        elif member.name.split("/")[2] in ("obs", "obs_next", "act"):
            raise FormatError(f"{member.name!r} holds pickled objects, which are never opened")
        else:
            reading.note(f"left out: {member.name.lstrip('/')!r} holds pickled objects")
    return arrays
