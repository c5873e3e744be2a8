"""A dataset's annotations and tasks as they were when it was opened, and which of them some episodes have."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import Array
from rollstore.errors import FormatError
from rollstore.nested import map_leaves
from rollstore.storage import manifest, values
from rollstore.storage.manifest import Entry
from rollstore.storage.schema import Schema

_NAMED_IDS = 5


class Identities:
    """What tells each episode of a dataset or view from all others.

    An id does not: `resume` runs an episode again under its id, and ids shift while an earlier writer goes on.
    """

    def __init__(self, source: _core.Source) -> None:
        self._source = source

    @cached_property
    def summaries(self) -> Array:
        """Each episode's id, its length and the bits of its return."""
        raw = self._source.episodes()
        return np.stack([raw["id"], raw["length"], raw["reward"].view(np.int64)], axis=1)

    @cached_property
    def places(self) -> Array:
        """The segment and number of each episode's first row, and its length. No row is ever written twice."""
        return np.column_stack([_core.Annotation.origins(self._source).reshape(-1, 4), self.summaries[:, 1]])


class _Lookup:
    """Finds rows in a table of integers."""

    def __init__(self, table: Array) -> None:
        keys = self._keys(table)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]

    @staticmethod
    def _keys(table: Array) -> Array:
        return np.ascontiguousarray(table, ">i8").view(f"S{8 * table.shape[1]}").reshape(-1)

    def find(self, rows: Array) -> Array:
        """The position of each of `rows`, or -1."""
        keys = self._keys(rows)
        nearest = np.searchsorted(self._sorted, keys).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == keys, self._order[nearest], -1)


class Annotation:
    """An entry with its files, which are mapped, and so stay readable if it is replaced."""

    def __init__(self, path: Path, entry: Entry) -> None:
        self._path, self.entry, self.files, self.fault = path, entry, [], None
        try:
            self.files = [_core.Annotation(path / name) for name in entry.files]
        except (FileNotFoundError, FormatError) as error:
            self.fault = str(error)

    @cached_property
    def content(self) -> Any:
        if self.fault:
            raise FormatError(self.fault)
        return values.loads(self.files[0].content().decode())

    @cached_property
    def _by_place(self) -> _Lookup | None:
        if "places" in self.content:
            return _Lookup(self.content["places"])
        if self.entry.pin is not None:  # Version 0.1 stored no places, but the snapshot that it annotated has them.
            with suppress(FormatError, OSError):
                return _Lookup(Identities(_core.Snapshot(self._path, self.entry.pin).source()).places)
        return None

    def rows(self, episodes: Identities) -> Array:
        """For each of these episodes, its row among the annotated ones, or -1."""
        if self._by_place is None:
            return _Lookup(self.content["episodes"]).find(episodes.summaries)
        return self._by_place.find(episodes.places)

    def values(self, rows: Any) -> Any:
        """The values of an annotation of episodes, at one of its rows or at an array of them."""
        return map_leaves(itemgetter(rows), self.content["values"])

    def verify(self) -> None:
        if self.fault:
            raise FormatError(self.fault)
        for file in self.files:
            file.verify()

    def why_lacking(self, pin: str, episodes: Callable[[], Identities]) -> str | None:
        """Why some episodes of a snapshot cannot have it, or None if they all do."""
        name = f"the annotation {self.entry.name!r}"
        if not self.fault and self.entry.pin == pin:
            return None
        try:
            ids = episodes().summaries[self.rows(episodes()) < 0, 0]
        except FormatError as error:
            return f"{name} was replaced since this snapshot was taken, or is damaged ({error})"
        if not len(ids):
            return None
        named = ", ".join(map(str, ids[:_NAMED_IDS]))
        if len(ids) > _NAMED_IDS:
            named += f", ..., {ids[-1]}"
        return (
            f"{len(ids):,} episodes lack {name}, since it was made before them or on a view (ids {named}): "
            "annotate the dataset again, or select the episodes that have it"
        )


class Annotations:
    """All that a snapshot's folder has. One whose files are damaged raises when it is asked for or verified."""

    def __init__(self, path: Path, uid: int, entries: Sequence[Entry] | None = None) -> None:
        self.all: list[Annotation] = []
        if entries is not None:
            self.all = [Annotation(path, entry) for entry in entries]
            return
        listed = manifest.read(path, uid)
        # Files may be replaced between reading the list and opening them.
        while listed != self.entries():
            self.all = [Annotation(path, entry) for entry in listed]
            listed = manifest.read(path, uid)

    def entries(self) -> list[Entry]:
        return [annotation.entry for annotation in self.all]

    def labels(self) -> list[Annotation]:
        """All but the tasks."""
        return [annotation for annotation in self.all if annotation.entry.kind != "tasks"]

    def without(self, omitted: Collection[Annotation]) -> Annotations:
        rest = copy.copy(self)
        rest.all = [annotation for annotation in self.all if annotation not in omitted]
        return rest

    def verify(self) -> None:
        for annotation in self.all:
            annotation.verify()

    def tasks(self) -> list[str]:
        """Each as its JSON."""
        return next((annotation.content for annotation in self.all if annotation.entry.kind == "tasks"), [])


def check_not_hidden(path: Path, extras: Collection[str]) -> None:
    """Refuse to store extras that are annotations. A dataset that has reserved `cost` would otherwise take that."""
    path = _core.follow(path)
    for entry in manifest.read(path, _core.Snapshot(path).uid()):
        if entry.kind == "steps" and entry.name in extras:
            raise ValueError(
                f"extras: {entry.name!r} is an annotation of {path}, which stored values would hide. Leave it out and "
                "annotate again, or first make it an extra with rs.save"
            )


class Covering:
    """The annotations that all of some episodes have.

    Attributes:
        schema: The stored one, with those of steps as extras, and with the reason why each other one is lacking.
    """

    def __init__(self, annotations: Annotations, stored: Schema, pin: str, episodes: Callable[[], Identities]) -> None:
        self._stored = stored
        self._of_steps: dict[str, Annotation] = {}
        self.of_episodes: dict[str, Annotation] = {}
        lacking = {}
        for annotation in annotations.labels():
            kind, name = annotation.entry[:2]
            if kind == "steps" and name in stored.tree:
                continue
            reason = annotation.why_lacking(pin, episodes)
            if reason:
                lacking[name] = reason
            elif kind == "steps":
                self._of_steps[name] = annotation
            else:
                self.of_episodes[name] = annotation
        spaces = {name: annotation.entry.space or {} for name, annotation in self._of_steps.items()}
        self.schema = stored.annotated(spaces, lacking) if spaces or lacking else stored

    def verify(self) -> None:
        for annotation in self._of_steps.values():
            annotation.verify()

    def source(self, stored: _core.Source) -> _core.Source:
        files = [file for annotation in self._of_steps.values() for file in annotation.files[1:]]
        return stored.annotated(self.schema.fields[len(self._stored.fields) :], files) if files else stored

    def columns(self, episodes: Identities) -> dict[str, Any]:
        """What they add to the table of these episodes."""
        return {name: annotation.values(annotation.rows(episodes)) for name, annotation in self.of_episodes.items()}
