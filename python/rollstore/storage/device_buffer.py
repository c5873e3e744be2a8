"""`ReplayBuffer(device=)`: the ring on the host, and `DeviceValues` beside it. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollstore import _core
from rollstore.arrays import Array, to_numpy
from rollstore.errors import FormatError
from rollstore.nested import map_leaves
from rollstore.storage.columns import Columns, stored_tree
from rollstore.storage.device_target import DeviceTarget
from rollstore.storage.device_values import FLAGS, DeviceValues, take_rows
from rollstore.storage.folder import PathLike
from rollstore.storage.ring import Handle
from rollstore.storage.schema import Schema, slot_schema
from rollstore.storage.source import Source, Steps
from rollstore.storage.spaces import Json
from rollstore.storage.updates import update_parts
from rollstore.tensors import Checks, resolve_device, to_tensor


class DeviceHandle(DeviceTarget, Handle):
    """Writes some envs of a buffer on a device, from any thread."""


class OnDevice(DeviceTarget, Source):
    """What a `ReplayBuffer` does otherwise when it has a `device`. It comes before that class."""

    _is_on_host = False

    def _create(self, path: PathLike | None, *arguments: Any) -> None:
        about, capacity, num_envs, compress, mutable, wanted = arguments
        device = resolve_device(wanted)
        if path is not None or compress:
            raise ValueError(
                f"device: a buffer on {device} has no file and is not compressed; `save` writes a snapshot"
            )
        schema = Schema(_without_float64(about) if device.type == "mps" else about)
        if texts := [field.name for field in schema.fields if field.variable]:
            raise ValueError(f"device: expected only numbers in a buffer on {device}, got the text {texts}")
        super()._create(None, schema.about, capacity, num_envs, False, mutable, str(device))  # type: ignore[misc]
        self._values = DeviceValues(schema, capacity, num_envs or 1, device)
        columns = Columns(slot_schema())
        template = {key: columns.stored(key) for key in ("obs", "action", "next_obs", *FLAGS)}
        self._slots = _core.Reader(self._source, columns.columns, template)

    @property
    def device(self) -> torch.device:
        return self._values.device

    def _new_handle(self) -> Handle:
        handle = DeviceHandle()
        handle._values = self._values
        return handle

    def update(self, step_id: Any, values: Mapping[str, Any]) -> None:
        ids, is_step, given = update_parts(self._schema, self._ring.mutable, step_id, values, self._source)
        own, checks = self._values, Checks()
        with own.turn():
            fields = {n: own.conform(n, leaf, ids.shape, checks) for n, leaf in given.items()}
            checks.fetch()
            rows = np.flatnonzero(is_step)[::-1]
            ids, last = np.unique(ids.ravel()[rows], return_index=True)  # Writes to one slot would be mixed.
            is_there = self._source.holds(ids)
            slots = self._slots.take(ids[is_there])["action"]
            own.write(own.upload(slots), take_rows(fields, own.upload(rows[last[is_there]])))

    def _save(self, path: Path, arguments: str) -> None:
        with self._values.turn():
            pieces = (to_numpy(piece).tobytes() for piece in self._values.pieces())
            self._source.save(path, arguments, lambda: next(pieces, b""))

    def _load(self, path: Path) -> None:
        pieces = self._values.pieces()

        def fill(saved: bytes) -> None:
            if len(piece := next(pieces, ())) != len(saved) or not isinstance(piece, torch.Tensor):
                raise FormatError(f"{path} is damaged, or was cut short")
            piece.copy_(to_tensor(np.frombuffer(saved, np.uint8)))

        with self._values.turn():
            self._source.load(path, fill)
            self._values.note_load()

    def _reader(self, keys: Sequence[str], source: _core.Source | None = None) -> Any:
        return _HostReader(self._slots, self._values, {key: stored_tree(self._schema, key) for key in keys})

    def _read_table(self) -> dict[str, Array]:
        keys = ["reward", "cost"] if self._schema.has_cost else ["reward"]
        with self._values.turn():
            raw, reader = self._source.episodes(), self._reader(keys)
            raw |= {key: np.zeros(len(raw["id"])) for key in keys}
            for ids, places in self._stretches(raw, 8 << 20):
                for key, steps in reader.take(ids).items():
                    sums = steps.reshape(len(ids), -1).sum(axis=1, dtype=np.float64)
                    raw[key] += np.bincount(places["episode"], sums, len(raw["id"]))
        return raw


def _without_float64(about: Json) -> Json:
    """Apple's GPUs have none."""
    wide = [field.name for field in Schema(about).fields if field.dtype == "float64"]
    if others := [name for name in wide if name != "reward"]:
        raise ValueError(f"dtypes: expected float32 for {others}, since the device mps has no float64")
    return about | {"dtypes": about["dtypes"] | dict.fromkeys(wide, "float32")}


class _HostReader:
    """Brings steps to the host, as the core's reader gives them."""

    def __init__(self, slots: _core.Reader, values: DeviceValues, trees: dict[str, Any]) -> None:
        self._slots, self._values, self._trees = slots, values, trees

    def run(self, first: int, count: int) -> Steps:
        return self.take(np.arange(first, first + count))

    def take(self, step_ids: Array) -> Steps:
        with self._values.turn():
            found = self._slots.take(step_ids)

            def read(key: str, tree: Any) -> Any:
                slots = found.get(key, found["action"])
                return slots if key in FLAGS else map_leaves(lambda n: self._values.on_host(n, slots), tree)

            return {key: read(key, tree) for key, tree in self._trees.items()}
