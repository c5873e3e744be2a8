"""Writing annotations. Values go to their files as they come, so a dataset of any size takes little memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rollstore import _core
from rollstore.nested import leaves, map_leaves
from rollstore.storage import manifest, values
from rollstore.storage.annotations import Annotations, fingerprints
from rollstore.storage.manifest import Change, Entry, Kind
from rollstore.storage.observed import Observed, as_arrays, check_length
from rollstore.storage.schema import MAX_VALUE_BYTES, RESERVED
from rollstore.storage.source import LINE_KEYS

if TYPE_CHECKING:
    from rollstore.storage.dataset import Dataset

_CHUNK_BYTES = 4 << 20


class _StepWriter:
    """Writes one name's values for consecutive steps."""

    def __init__(self, name: str, source: _core.Source, change: Change) -> None:
        self._name, self._source, self._change, self._written = name, source, change, 0
        self._observed: Observed | None = None
        self._writers: dict[str, _core.AnnotationWriter] = {}
        self.files: list[str] = []

    def _begin(self, first: Any) -> Observed:
        observed = Observed(self._name, first)
        for name, leaf in observed.leaves.items():
            size = None if leaf.is_text else math.prod(leaf.shape) * leaf.dtype.itemsize
            if size is not None and size > MAX_VALUE_BYTES:
                raise ValueError(f"{name}: expected at most {MAX_VALUE_BYTES:,} bytes a step, got {size:,}")
            self._writers[name] = _core.AnnotationWriter(file := self._change.new_file(), self._source, size)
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
                    self._writers[name].write_texts(self._written + start, rows.tolist())
                else:
                    raw = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
                    self._writers[name].write(self._written + start, len(rows), raw)
        self._written += count

    def finish(self) -> Observed:
        assert self._observed is not None
        for writer in self._writers.values():
            writer.finish()
        return self._observed


def stacked(name: str, each: list[Any]) -> Any:
    """The arrays of one value for each episode."""
    trees = [map_leaves(lambda value: value[None], as_arrays(name, value)) for value in each]
    shapes = [{key: (v.shape[1:], v.dtype.hasobject) for key, v in leaves(tree, name).items()} for tree in trees]
    if (odd := next((number for number, shape in enumerate(shapes) if shape != shapes[0]), None)) is not None:
        raise ValueError(f"{name}: expected values like the first, {each[0]!r:.80}, got {each[odd]!r:.80} at {odd}")
    return as_arrays(name, map_leaves(lambda *rows: np.concatenate(rows), *trees))


def _check_names(data: Dataset, kind: Kind, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{kind}: expected a dict from names to arrays or functions, got {type(given).__name__}")
    stored = data._stored_schema
    taken = {*RESERVED, *stored.tree, *((*LINE_KEYS, "cost") if kind == "episodes" else ())}
    annotated = [
        entry.name for entry in manifest.read(data._snapshot.folder(), data._snapshot.uid()) if entry.kind == kind
    ]
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"{kind}: expected names without a slash, got {name!r:.80}")
        if name in taken:
            raise ValueError(
                f"{kind}: expected a new name, got {name!r}, which is stored or reserved; rs.save(map=) changes fields"
            )
        if value is None and name not in annotated:
            raise ValueError(f"{kind}: None removes one of the annotations {annotated}, got {name!r}")
    return dict(given or {})


def _check_covers(data: Dataset, replaced: Mapping[str, Any]) -> None:
    """An annotation is replaced whole, so a view must have all of the episodes that have it."""
    for old in Annotations(data._snapshot.folder(), data._snapshot.uid()).all:
        if old.entry.name in replaced.get(old.entry.kind, ()) and not old.fault:
            others = np.setdiff1d(old.content["episodes"][:, 0], data._raw_table()["id"])
            if len(others):
                raise ValueError(
                    f"{old.entry.name}: expected a view with all the episodes that have this annotation, got one "
                    f"without {len(others):,} of them. Annotate them all, or first remove it with None"
                )


def annotate(data: Dataset, steps: Any, episodes: Any) -> None:
    """Commit all of these, or none."""
    steps, episodes = _check_names(data, "steps", steps), _check_names(data, "episodes", episodes)
    raw, source = data._raw_table(), data._stored_source
    count, changes = len(raw["id"]), dict[tuple[Kind, str], Entry | None]()
    changes |= {("steps", name): None for name in steps} | {("episodes", name): None for name in episodes}
    steps, episodes = ({name: v for name, v in given.items() if v is not None} for given in (steps, episodes))
    if (steps or episodes) and not count:
        raise ValueError("annotate: expected a dataset with steps, got an empty one")
    if len(np.unique(raw["id"])) < count:
        raise ValueError("annotate: expected a view that has each episode once, since each has one value")
    if data._chosen is not None:
        _check_covers(data, {"steps": steps, "episodes": episodes})
    columns: dict[str, Any] = {
        name: [] if callable(given) else as_arrays(name, given) for name, given in episodes.items()
    }
    for name in columns.keys() - {name for name, given in episodes.items() if callable(given)}:
        check_length(name, columns[name], count, "episodes")
    with manifest.changing(data.path, data._snapshot.uid()) as change:
        writers = {name: _StepWriter(name, source, change) for name in steps}
        for name, given in steps.items():
            if not callable(given):
                writers[name].add(given, len(data), "steps")
        for position in range(count if any(map(callable, (*steps.values(), *episodes.values()))) else 0):
            episode, each = data._episode_on_demand(position), f"steps of episode {raw['id'][position]}"
            for name, given in steps.items():
                if callable(given):
                    writers[name].add(given(copy.copy(episode)), int(raw["length"][position]), each)
            for name, given in episodes.items():
                if callable(given):
                    # A copy, since a view would keep the whole episode in memory.
                    columns[name].append(map_leaves(np.copy, as_arrays(name, given(copy.copy(episode)))))
        pin, covered = data._snapshot.pin() if data._chosen is None else None, {"episodes": fingerprints(raw)}
        for name, writer in writers.items():
            space, listing = writer.finish().space(), change.publish(values.dumps(covered, name))
            changes["steps", name] = Entry("steps", name, pin, space, [listing, *writer.files])
        for name, column in columns.items():
            tree = stacked(name, column) if isinstance(column, list) else column
            listing = change.publish(values.dumps(covered | {"values": tree}, name))
            changes["episodes", name] = Entry("episodes", name, pin, None, [listing])
        change.commit(changes)
