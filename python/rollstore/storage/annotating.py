"""Writing annotations. Values go to their files as they come, so a dataset of any size takes little memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from rollstore import _core
from rollstore.errors import FormatError
from rollstore.nested import leaves, map_leaves
from rollstore.storage import manifest, values
from rollstore.storage.annotations import Annotations, Identities
from rollstore.storage.manifest import Change, Entry, Kind
from rollstore.storage.observed import Observed, as_arrays, check_length, stacked
from rollstore.storage.schema import MAX_VALUE_BYTES, RESERVED
from rollstore.storage.source import LINE_KEYS

if TYPE_CHECKING:
    from rollstore.storage.dataset import Dataset

_CHUNK_BYTES = 4 << 20
# The core's limits. An annotation of steps is read as a field, and is stored as one by `save`.
_MAX_AXES, _MAX_FIELDS, _MAX_COST_BYTES = 16, 1024, 1 << 20


class StepWriter:
    """Writes one name's values for consecutive steps."""

    def __init__(self, name: str, source: _core.Source, change: Change) -> None:
        self._name, self._source, self._change, self._written = name, source, change, 0
        self._observed: Observed | None = None
        self._writers: dict[str, _core.AnnotationWriter] = {}
        self.files: list[str] = []

    def _begin(self, first: Any) -> Observed:
        _check_leaves(self._name, first)
        observed = Observed(self._name, first)
        for name, leaf in observed.leaves.items():
            size = None if leaf.is_text else math.prod(leaf.shape) * leaf.dtype.itemsize
            most = _MAX_COST_BYTES if name == "cost" else MAX_VALUE_BYTES
            if size is not None and size > most:
                raise ValueError(f"{name}: expected at most {most:,} bytes a step, got {size:,}")
            file = self._change.new_file()
            self._writers[name] = _core.AnnotationWriter(file, self._source, size)
            self.files.append(file.name)
        return observed

    def add(self, given: Any, count: int, each: str) -> None:
        tree = as_arrays(self._name, given)
        check_length(self._name, tree, count, each)
        self._observed = self._observed or self._begin(tree)
        size = max(1, _CHUNK_BYTES // (64 + sum(rows[:1].nbytes for rows in leaves(tree).values())))
        for start in range(0, count, size):
            chunk = map_leaves(lambda rows, start=start: rows[start : start + size], tree)
            for name, rows in self._observed.take(chunk).items():
                if rows.dtype.hasobject:
                    try:
                        self._writers[name].write_texts(self._written + start, rows.tolist())
                    except UnicodeEncodeError as error:
                        raise ValueError(f"{name}: expected text that UTF-8 can encode ({error})") from None
                else:
                    raw = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
                    self._writers[name].write(self._written + start, len(rows), raw)
        self._written += count

    def finish(self) -> Observed:
        assert self._observed is not None
        for writer in self._writers.values():
            writer.finish()
        return self._observed


class Additions:
    """Changes to the annotations of a dataset or view, which are committed together."""

    def __init__(self, data: Dataset, change: Change) -> None:
        self._data, self._change = data, change
        self._pin = data._snapshot.pin() if data._chosen is None else None
        self._writers: dict[str, StepWriter] = {}
        self._entries: dict[tuple[Kind, str], Entry | None] = {}

    def remove(self, kind: Kind, name: str) -> None:
        self._entries[kind, name] = None

    def of_steps(self, name: str) -> StepWriter:
        self._writers[name] = StepWriter(name, self._data._stored_source, self._change)
        return self._writers[name]

    def of_episodes(self, name: str, tree: Any) -> None:
        _check_leaves(name, tree)
        self._entries["episodes", name] = Entry("episodes", name, self._pin, None, [self._listing(name, values=tree)])

    def _listing(self, name: str, **content: Any) -> str:
        episodes = self._data._identities
        return self._change.publish(
            values.dumps({"episodes": episodes.summaries, "places": episodes.places} | content, name)
        )

    def commit(self) -> None:
        for name, writer in self._writers.items():
            space = writer.finish().space()
            self._entries["steps", name] = Entry("steps", name, self._pin, space, [self._listing(name), *writer.files])
        self._change.commit(self._entries, self._check)

    def _check(self) -> None:
        data = self._data
        _check_covers(data, self._entries)
        if not self._writers:
            return
        listed = {(entry.kind, entry.name): entry for entry in _listed(data)} | self._entries
        spaces = {entry.name: entry.space for entry in listed.values() if entry and entry.space}
        schema = data._stored_schema.annotated(spaces, {})
        if len(schema.fields) > _MAX_FIELDS:
            raise ValueError(
                f"steps: expected at most {_MAX_FIELDS:,} fields with the stored ones, got {len(schema.fields):,}"
            )
        stored = leaves(data._stored_schema.tree).keys()
        for name in self._writers:
            hidden = stored & leaves(schema.tree[name], name).keys()
            if hidden:
                raise ValueError(
                    f"steps: expected new names for the leaves of {name!r}, got the stored {min(hidden)!r}"
                )


@contextmanager
def additions(data: Dataset) -> Iterator[Additions]:
    """Commits what was added within it, unless there is an exception."""
    with manifest.changing(data.path, data._snapshot.uid()) as change:
        added = Additions(data, change)
        yield added
        added.commit()


def _listed(data: Dataset) -> list[Entry]:
    """What the dataset has now, which may be more than the snapshot knows."""
    return manifest.read(_core.follow(data.path), data._snapshot.uid())


def _check_leaves(name: str, tree: Any) -> None:
    for path, rows in leaves(tree, name).items():
        try:
            path.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name!r}: expected names that UTF-8 can encode, got {path!r}") from None
        if rows.ndim - 1 > _MAX_AXES:
            raise ValueError(f"{path}: expected values of at most {_MAX_AXES} axes, got {rows.ndim - 1}")


def _check_covers(data: Dataset, replaced: Collection[tuple[Kind, str]]) -> None:
    """A name's values are replaced or removed together, so `data` must have each episode that has one now."""
    entries = [entry for entry in _listed(data) if (entry.kind, entry.name) in replaced]
    if not entries:
        return
    now = manifest.check_same(data.path, data._snapshot.uid())
    if data._chosen is None and now.pin() == data._snapshot.pin():
        return
    every = Identities(now.source())
    for old in Annotations(now.folder(), now.uid(), entries).all:
        try:
            rows = old.rows(every)
        except FormatError:  # A damaged annotation has nothing to lose.
            continue
        others = np.setdiff1d(rows[rows >= 0], old.rows(data._identities))
        if len(others):
            raise ValueError(
                f"{old.entry.name}: expected a view with all the episodes that have this annotation, got one without "
                f"{len(others):,} of them. Open the dataset again, and annotate all of them or remove it with None"
            )


def _checked_names(data: Dataset, steps: Any, episodes: Any) -> dict[Kind, dict[str, Any]]:
    """The arguments as dicts. An episode has its steps and its columns under one set of names, so each is used once."""
    arguments: dict[Kind, Any] = {"steps": steps, "episodes": episodes}
    for kind, given in arguments.items():
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{kind}: expected a dict from names to arrays or functions, got {type(given).__name__}")
        arguments[kind] = dict(given or {})
    listed = _listed(data)
    before = {kind: [entry.name for entry in listed if entry.kind == kind] for kind in arguments}
    taken = {*RESERVED, *LINE_KEYS, *data._stored_schema.tree}
    for kind, other in zip(arguments, reversed(arguments), strict=True):
        for name, value in arguments[kind].items():
            if name in before[kind] and (value is None or name not in data._stored_schema.tree):
                continue
            if not isinstance(name, str) or not name or "/" in name:
                raise ValueError(f"{kind}: expected names without a slash, got {name!r:.80}")
            if name in taken or (kind, name) == ("episodes", "cost"):
                raise ValueError(
                    f"{kind}: expected a new name, got {name!r}, which is stored or reserved; rs.save(map=) changes "
                    "fields"
                )
            if value is None:
                raise ValueError(f"{kind}: None removes one of the annotations {before[kind]}, got {name!r}")
            is_removed = name in arguments[other] and arguments[other][name] is None
            if name in (*before[other], *arguments[other]) and not is_removed:
                raise ValueError(f"{kind}: expected a new name, got {name!r}, which is an annotation of {other}")
    return arguments


def annotate(data: Dataset, steps: Any, episodes: Any) -> None:
    """Commit all of these, or none."""
    given = _checked_names(data, steps, episodes)
    steps = {name: value for name, value in given["steps"].items() if value is not None}
    episodes = {name: value for name, value in given["episodes"].items() if value is not None}
    raw = data._raw_table()
    count = len(raw["id"])
    if (steps or episodes) and not count:
        raise ValueError("annotate: expected a dataset with steps, got an empty one")
    if len(np.unique(raw["id"])) < count:
        raise ValueError("annotate: expected a view that has each episode once, since each has one value")
    changed = [(kind, name) for kind, values_by_name in given.items() for name in values_by_name]
    _check_covers(data, changed)  # Before the work, as well as at the commit.
    with additions(data) as added:
        for kind, name in changed:
            added.remove(kind, name)
        for name, value in episodes.items():
            if not callable(value):
                tree = as_arrays(name, value)
                check_length(name, tree, count, "episodes")
                added.of_episodes(name, tree)
        writers = {name: added.of_steps(name) for name in steps}
        for name, value in steps.items():
            if not callable(value):
                writers.pop(name).add(value, len(data), "steps")
        columns: dict[str, list[Any]] = {name: [] for name, value in episodes.items() if callable(value)}
        for position in range(count if writers or columns else 0):
            episode, each = data._episode_on_demand(position), f"steps of episode {raw['id'][position]}"
            for name, writer in writers.items():
                writer.add(steps[name](copy.copy(episode)), int(raw["length"][position]), each)
            for name, column in columns.items():
                # A copy, since a view would keep the whole episode in memory.
                column.append(map_leaves(np.copy, as_arrays(name, episodes[name](copy.copy(episode)))))
        for name, column in columns.items():
            added.of_episodes(name, stacked(name, column))
