"""Carrying annotations into a copy. One that only some episodes have is an annotation of just those there too."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.arrays import Array
from rollstore.errors import FormatError
from rollstore.storage.annotating import additions
from rollstore.storage.annotations import Annotation
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset
from rollstore.storage.manifest import Kind
from rollstore.storage.observed import concatenated

Copied = Dataset | ReplayBuffer
_CHUNK_BYTES = 4 << 20


class _Held(NamedTuple):
    """An annotation of source `number`, the positions of the episodes that have it, and their rows in it."""

    number: int
    data: Dataset
    annotation: Annotation
    positions: Array
    rows: Array


def _labels_of(source: Copied) -> list[Annotation]:
    if isinstance(source, Dataset):
        return source._annotations.labels()
    return []


def _without(source: Copied, omitted: Collection[Annotation]) -> Copied:
    if not omitted or not isinstance(source, Dataset):
        return source
    return source._derived(source._chosen, source._stored_source, source._annotations.without(omitted))


def keeping(sources: Sequence[Copied], names: Sequence[str]) -> list[Copied]:
    """The sources, as if they had only the annotations of these names."""
    known = sorted({each.entry.name for source in sources for each in _labels_of(source)})
    if not set(names) <= set(known):
        raise ValueError(f"annotations: expected a list of names among {known}, got {names!r}")
    return [
        _without(source, [each for each in _labels_of(source) if each.entry.name not in names]) for source in sources
    ]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Adds the way through to an error about one annotation."""
    cure = "Pass annotations= with the names of those to keep"
    try:
        yield
    except FormatError as error:
        raise FormatError(f"cannot copy the annotation {name!r}: {error}. {cure}") from None
    except ValueError as error:
        raise ValueError(f"cannot copy the annotation {name!r}: {error}. {cure}") from None


def _held(sources: Sequence[Copied], kind: Kind) -> dict[str, list[_Held]]:
    """By name, the annotations of one kind that some episode of the sources has."""
    found: dict[str, list[_Held]] = {}
    for number, data in enumerate(sources):
        if not isinstance(data, Dataset):
            continue
        for annotation in data._annotations.labels():
            name = annotation.entry.name
            if annotation.entry.kind != kind:
                continue
            with _explained(name):
                annotation.verify()
                rows = annotation.rows(data._identities)
                positions = np.flatnonzero(rows >= 0)
                if len(positions) and kind == "steps" and name in data._stored_schema.tree:
                    raise ValueError("a field of that name was stored later, and hides it")
            if len(positions):
                found.setdefault(name, []).append(_Held(number, data, annotation, positions, rows[positions]))
    return found


def _is_left_out(held: _Held, extras: Sequence[str] | None) -> bool:
    """Whether it reads as an extra, and `extras` does not name it."""
    name = held.annotation.entry.name
    return extras is not None and name not in extras and name in held.data._schema.extras


class CopiedLabels:
    """The annotations of sources whose episodes are copied one for one.

    Attributes:
        sources: The sources, with only those annotations of steps that all steps have, and that become extras.
        extras: `extras`, without the names of the others.
    """

    def __init__(self, sources: Sequence[Copied], extras: Sequence[str] | None) -> None:
        self._of_episodes, self._values = _held(sources, "episodes"), {}
        for name, each in self._of_episodes.items():
            with _explained(name):
                self._values[name] = concatenated(name, [held.annotation.values(held.rows) for held in each])
        self._of_steps: dict[str, list[_Held]] = {}
        self.sources = list(sources)
        for name, each in _held(sources, "steps").items():
            if all(name in source._schema.extras for source in sources):
                continue
            self._of_steps[name] = [held for held in each if not _is_left_out(held, extras)]
            for held in each:
                self.sources[held.number] = _without(self.sources[held.number], [held.annotation])
        self.extras = extras
        if extras is not None:
            stored = {name for source in self.sources for name in source._schema.extras}
            self.extras = [name for name in extras if name in stored or name not in self._of_steps]

    def write(self, path: Path, firsts: Sequence[int]) -> None:
        """Annotate the copy at `path`, in which each source's episodes start at its position in `firsts`."""

        def positions(each: list[_Held]) -> Array:
            return np.concatenate([firsts[held.number] + held.positions for held in each])

        for name, each in self._of_episodes.items():
            add_column(path, name, positions(each), self._values[name])
        for name, each in self._of_steps.items():
            if not each:
                continue
            with _explained(name), additions(_episodes_at(path, positions(each))) as added:
                writer = added.of_steps(name)
                for held in each:
                    view = held.data.select(held.positions)
                    reader = view._reader([name])
                    for ids, _ in view._stretches(view._raw_table(), _CHUNK_BYTES):
                        writer.add(reader.take(ids)[name], len(ids), "steps")


class MappedLabels:
    """The annotations of episodes that a map is shown, and that its results inherit."""

    def __init__(self, sources: Sequence[Copied]) -> None:
        for name, each in _held(sources, "steps").items():
            with _explained(name):
                for held in each:
                    if name not in held.data._schema.extras:
                        raise ValueError(f"a map needs it for all steps, and {held.data._schema.lacking[name]}")
        self._held = _held(sources, "episodes")
        self.names = list(self._held)

    def at(self, number: int, position: int) -> dict[str, Any]:
        """Those that one episode of source `number` has, as arrays."""
        found = {}
        for name, each in self._held.items():
            for held in each:
                index = int(np.searchsorted(held.positions, position))
                if held.number == number and position in held.positions[index : index + 1]:
                    found[name] = held.annotation.values((held.rows[index], ...))
        return found


def _episodes_at(path: Path, positions: Array) -> Dataset:
    data = Dataset(path)
    if len(positions) == data._stored_source.episode_count():
        return data
    return data.select(positions)


def add_column(path: Path, name: str, positions: Array, values: Any) -> None:
    """Annotate the episodes at these ascending positions of a copy."""
    with additions(_episodes_at(path, positions)) as added:
        added.of_episodes(name, values)
