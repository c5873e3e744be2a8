"""What the steps in a sampler's state are steps of. A state that names steps fits only the same data."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import Array
from rollstore.sampling.options import Options, Source
from rollstore.storage.access import core_source
from rollstore.storage.buffer import ReplayBuffer


class Record:
    """Describes a sampler's sources and passes, and compares them with what a state says of its own."""

    def __init__(self, sources: Sequence[Source], options: Options, core: _core.Sampler) -> None:
        self._sources, self._options, self._core = sources, options, core
        self._has_buffer = any(isinstance(source, ReplayBuffer) for source in sources)

    def describe(self) -> dict[str, Any]:
        """As plain values."""
        return self._describe() if self._has_buffer else self._fixed

    @cached_property
    def _fixed(self) -> dict[str, Any]:
        return self._describe()

    def _describe(self) -> dict[str, Any]:
        return {"sources": [_identity(source) for source in self._sources], "pass": self._pass()}

    def _pass(self) -> dict[str, Any]:
        """What decides the batches of a pass. The steps of a pass over a buffer are in the state itself."""
        if not self._options.has_passes:
            return {}
        names = ("batch_size", "drop_last", "sequence_length", "stride")
        described = {name: getattr(self._options, name) for name in names} | {"boundary": self._options.shape}
        if not self._has_buffer:
            described["a checksum of the steps that can be drawn"] = zlib.crc32(self._core.pass_steps().data)
        return described

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless `saved` is what `describe` gave for these sources, perhaps before they grew, and this pass."""
        if len(saved["sources"]) != len(self._sources):
            raise ValueError(f"state: expected that of {len(self._sources)} sources, got {len(saved['sources'])}")
        for source, identity in zip(self._sources, saved["sources"], strict=True):
            if not _is_same(source, identity):
                raise ValueError(
                    f"state: it names steps of other data than {source!r}. Give the sampler the dataset that it had, "
                    "or the buffer that was saved with it"
                )
        for name, own in self._pass().items():
            if saved["pass"][name] != own:
                raise ValueError(
                    f"state: it is in the middle of a pass with {name} {saved['pass'][name]}, and this sampler has "
                    f"{own}. Use the same options, or begin that pass again with sampler.seek(epoch) in its place"
                )


def _identity(source: Source) -> dict[str, int]:
    table = core_source(source).episodes()
    count = len(table["id"])
    identity = {"episodes": count, "checksum": _checksum(table, count)}
    if isinstance(source, ReplayBuffer):
        identity["lineage"] = core_source(source).lineage()
    return identity


def _is_same(source: Source, identity: Mapping[str, int]) -> bool:
    """A buffer keeps its lineage when it is written, saved or loaded. Other data must begin with the same episodes."""
    if isinstance(source, ReplayBuffer) and identity.get("lineage") == core_source(source).lineage():
        return True
    return _checksum(core_source(source).episodes(), identity["episodes"]) == identity["checksum"]


def _checksum(table: Mapping[str, Array], count: int) -> int:
    """Of the first `count` episodes."""
    return zlib.crc32(
        b"".join(table[key][:count].tobytes() for key in ("id", "first_step", "length", "reward", "seed"))
    )


def is_written(source: Source, own_ids: Array) -> Array:
    """False for the steps that a buffer does not have yet, because they were added after it was saved."""
    if not isinstance(source, ReplayBuffer):
        return np.ones(len(own_ids), bool)
    oldest, heads, _ = np.array(core_source(source).lanes(), np.uint64).T
    lanes = np.maximum(np.searchsorted(oldest, own_ids, side="right") - 1, 0)
    return np.asarray(own_ids + 1 < heads[lanes])
