"""A dataset's annotations and tasks as they were when it was opened, and which of them some episodes have."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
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

RawTable = dict[str, Array]


def fingerprints(raw: RawTable) -> Array:
    """For each episode, what tells it from one that has grown since, or has taken its id."""
    return np.stack([raw["id"], raw["length"], raw["reward"].view(np.int64)], axis=1)


class Annotation:
    """An entry with its files, which are mapped, and so stay readable if it is replaced."""

    def __init__(self, path: Path, entry: Entry) -> None:
        self.entry, self.files, self.fault = entry, [], None
        try:
            self.files = [_core.Annotation(path / name) for name in entry.files]
        except (FileNotFoundError, FormatError) as error:
            self.fault = str(error)

    @cached_property
    def content(self) -> Any:
        if self.fault:
            raise FormatError(self.fault)
        return values.loads(self.files[0].content().decode())

    def rows(self, raw: RawTable) -> Array:
        """For each of these episodes, its row among the annotated ones, or -1."""
        known, wanted = self.content["episodes"], fingerprints(raw)
        if not len(known):
            return np.full(len(wanted), -1)
        order = np.argsort(known[:, 0])
        rows = order[np.searchsorted(known[:, 0], wanted[:, 0], sorter=order).clip(max=len(known) - 1)]
        return np.where((known[rows] == wanted).all(axis=1), rows, -1)

    def why_lacking(self, pin: str, table: Callable[[], RawTable]) -> str | None:
        """Why some episodes of a snapshot cannot have it, or None if they all do."""
        name = f"the annotation {self.entry.name!r}"
        try:
            if not self.fault and self.entry.pin == pin:
                return None
            missing = np.count_nonzero(self.rows(table()) < 0)
        except FormatError as error:
            return f"{name} was replaced since this snapshot was taken, or is damaged ({error})"
        cure = "annotate the dataset again, or select the episodes that have it"
        return (
            f"{missing:,} episodes lack {name}, since it was made before them or on a view: {cure}" if missing else None
        )


class Annotations:
    """All that a snapshot's folder has. Those that are damaged are left out, until they are asked for or verified."""

    def __init__(self, path: Path, uid: int, entries: Sequence[Entry] | None = None) -> None:
        self.all: list[Annotation] = []
        self._fault: str | None = None
        if entries is not None:
            self.all = [Annotation(path, entry) for entry in entries]
            return
        try:
            # Files may be replaced between reading the list and opening them.
            while (listed := manifest.read(path, uid)) != self.entries():
                self.all = [Annotation(path, entry) for entry in listed]
        except FormatError as error:
            self._fault = str(error)
            warnings.warn(f"the dataset is opened without its annotations and tasks: {error}", stacklevel=4)

    def entries(self) -> list[Entry]:
        return [annotation.entry for annotation in self.all]

    def verify(self) -> None:
        if fault := self._fault or next((annotation.fault for annotation in self.all if annotation.fault), None):
            raise FormatError(fault)
        for annotation in self.all:
            for file in annotation.files:
                file.verify()

    def tasks(self) -> list[str]:
        """Each as its JSON."""
        return next((annotation.content for annotation in self.all if annotation.entry.kind == "tasks"), [])


class Covering:
    """The annotations that all of some episodes have.

    Attributes:
        schema: The stored one, with those of steps as extras, and with the reason why each other one is lacking.
    """

    def __init__(self, annotations: Annotations, stored: Schema, pin: str, table: Callable[[], RawTable]) -> None:
        self._stored = stored
        self._of_steps: dict[str, Annotation] = {}
        self.of_episodes: dict[str, Annotation] = {}
        lacking = {}
        for annotation in annotations.all:
            kind, name = annotation.entry[:2]
            if kind == "tasks" or name in stored.tree:
                continue
            if reason := annotation.why_lacking(pin, table):
                lacking[name] = reason
            else:
                (self._of_steps if kind == "steps" else self.of_episodes)[name] = annotation
        spaces = {name: annotation.entry.space or {} for name, annotation in self._of_steps.items()}
        self.schema = stored.annotated(spaces, lacking) if spaces or lacking else stored

    def verify(self) -> None:
        for annotation in self._of_steps.values():
            for file in annotation.files:
                file.verify()

    def source(self, stored: _core.Source) -> _core.Source:
        files = [file for annotation in self._of_steps.values() for file in annotation.files[1:]]
        return stored.annotated(self.schema.fields[len(self._stored.fields) :], files) if files else stored

    def columns(self, raw: RawTable) -> dict[str, Any]:
        """What they add to the table of these episodes."""
        return {
            name: map_leaves(itemgetter(annotation.rows(raw)), annotation.content["values"])
            for name, annotation in self.of_episodes.items()
        }
