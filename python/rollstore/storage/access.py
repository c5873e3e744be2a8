"""What rollstore's other packages may know of a dataset, a buffer or a writer, beyond its public interface."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import Array
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset
from rollstore.storage.schema import Described, Schema
from rollstore.storage.source import Source, Steps


def schema_of(store: Described) -> Schema:
    return store._schema


def core_source(source: Source) -> _core.Source:
    return source._source


def device_values(source: Source) -> Any:
    """The `DeviceValues` of a buffer on a device, or None."""
    return getattr(source, "_values", None)


def decode_infos(source: Source, steps: Steps) -> Steps:
    """Turn the JSON that the core gives under "info" into a column and a presence mask for each key."""
    return source._decoded(steps)


def stored_bytes(data: Dataset) -> int:
    """The size of the whole dataset's steps on the disk."""
    return data._snapshot.size()


def field_codecs(source: Source) -> dict[str, Any]:
    """Each stored field's, as a dataset's description spells it."""
    return source._codecs


def field_sizes(data: Dataset) -> dict[str, int]:
    """The bytes of each stored field in the whole dataset."""
    return dict(zip(data._codecs, data._snapshot.source().field_sizes(), strict=True))


def encoded_reader(data: Dataset, keys: Sequence[str], pictures: Collection[str]) -> _core.Reader:
    """Reads these keys of steps, with the pictures of these names as their encoded bytes."""
    return data._encoded_reader(keys, pictures)


def verify_episodes(data: Dataset) -> None:
    """Raise `FormatError` if an episode of this dataset or view is damaged. Others in its folder are not looked at."""
    data._snapshot.verify(lambda _: None, np.unique(data._raw_table()["id"]))
    data._covering.verify()


def episode_sums(source: Source, key: str) -> Array:
    """Each episode's sum of a field of numbers, element by element."""
    return source._episode_sums(key)


def episode_annotations(data: Dataset) -> list[str]:
    """The columns of `episodes` that `annotate` added."""
    return list(data._covering.of_episodes)


def task_texts(source: Source) -> list[str]:
    """Each of `tasks` as its JSON."""
    return source._annotations.tasks() if isinstance(source, Dataset) else []


def chunks(source: Source, max_bytes: int = 8 << 20) -> Iterator[tuple[Steps, dict[str, Array]]]:
    """All steps in order and in bounded memory, with each one's `episode` position, `timestep`, `first` and `last`."""
    for ids, places in source._stretches(source._raw_table(), max_bytes):
        yield source._decoded(source._steps.take(ids)), places


def draw_hooks(buffer: ReplayBuffer) -> list[Callable[[int, float], None]]:
    """What a sampler calls before it draws, with the number of steps and its `time.monotonic` deadline.

    A hook may block or raise. The list belongs to this process: it is empty in a forked child and in a pickled copy.
    """
    return buffer._draw_hooks


def close_hooks(buffer: ReplayBuffer) -> list[Callable[[], None]]:
    """What `buffer.close()` calls first, so that other writers can let go. It belongs to this process too."""
    return buffer._close_hooks


def mutable_extras(target: Any) -> Sequence[str]:
    """The extras of a buffer or a handle that `update` may rewrite."""
    ring = getattr(target, "_ring", None)
    return () if ring is None else ring.mutable
