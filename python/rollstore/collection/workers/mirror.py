"""Keeps workers' copies of the policy, the noise and the hooks in step with the learner's originals.

An `Original` compares the learner's objects with what it last sent, part by part, and an `Update` holds only what the
learner has changed. A `Mirror` writes that into its own objects. All else stays as the worker left it: counters,
running statistics and random keys.
"""

from __future__ import annotations

import io
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rollstore import _core
from rollstore.collection.workers import parts
from rollstore.collection.workers.parts import Key, Parts
from rollstore.collection.workers.pickling import Loader, Pickler, refusing_unpicklable

_ROOT = 0  # The number of the dict of settings.
_Payload = TypeVar("_Payload")
Buffers = Sequence[NDArray[np.uint8]]


class Update(NamedTuple):
    """What has changed. Objects are named by numbers, which the original and its mirrors share.

    It comes with buffers: a pickle of the assigned values and of the objects that are new, and then each of `weights`.

    Attributes:
        assigned: The parts that get another value, each as its object and its key.
        weights: The arrays and tensors that get other values in place.
        new: The objects that it is the first to send.
        used: The older objects that it writes to or refers to.
        live: All objects that the settings now consist of.
        replaces: An object that changed could not be written to, and is replaced by a new copy.
    """

    version: int
    assigned: tuple[tuple[int, Key], ...]
    weights: tuple[int, ...]
    new: tuple[int, ...]
    used: frozenset[int]
    live: frozenset[int]
    replaces: bool


@dataclass(slots=True)
class _Sent:
    """One object as it was last sent: its parts, or else a fingerprint of its weights or of its pickle."""

    number: int
    thing: Any
    parts: Parts | None = None
    layout: tuple[Any, ...] | None = None
    fingerprint: int = 0


@dataclass
class _Changes:
    """What a comparison has found, by the `id` of each object."""

    now: dict[int, _Sent] = field(default_factory=dict)
    stale: set[int] = field(default_factory=set)  # Those that must be sent anew.
    weights: dict[int, NDArray[np.uint8]] = field(default_factory=dict)


class Original:
    """The learner's side.

    Args:
        classes: For a mirror in this process, where a copy of a class would overwrite the class itself. Classes are
            then not copied, but put into this dict for the mirror.
    """

    def __init__(self, classes: dict[int, type] | None = None) -> None:
        self._classes = classes
        self._root: dict[Any, Any] = {}
        self._sent = {id(self._root): _Sent(_ROOT, self._root, Parts({}, can_be_set=True))}
        self._numbers = self._version = 0

    def update(self, settings: Mapping[str, Any]) -> tuple[Update, Buffers] | None:
        """Return what has changed in these settings since they were sent, if anything.

        A setting that is left out stays as it was sent, with all that it holds. The buffers may be views of weights.
        """
        before = self._sent[id(self._root)].parts
        assert before is not None
        left_out = [value for name, value in before.values.items() if name not in settings]
        self._root.update(before.values)
        self._root.update(settings)
        with refusing_unpicklable():
            changes = self._compare(self._held_by(left_out))
            assigned = self._assignments(changes)
            if not assigned and not changes.weights:
                return None
            kept = {key: sent for key, sent in changes.now.items() if key not in changes.stale}
            pickler = _UpdatePickler(kept, self._classes)
            new: list[_Sent] = []
            if assigned:
                pickler.dump(list(assigned.values()))
                kept, new = self._reachable(kept, pickler)
                pickler.dump([sent.thing for sent in new])

        weights = {kept[key].number: content for key, content in changes.weights.items() if key in kept}
        self._sent = kept
        self._version += 1
        update = Update(
            self._version,
            tuple(assigned),
            tuple(weights),
            tuple(sent.number for sent in new),
            frozenset([*pickler.used, *weights, *(number for number, _ in assigned)]),
            frozenset(sent.number for sent in kept.values()),
            replaces=bool(changes.stale),
        )
        return update, [np.frombuffer(pickler.file.getbuffer(), np.uint8), *weights.values()]

    def _held_by(self, things: list[Any]) -> set[int]:
        """The `id` of each object that these consisted of when they were sent."""
        held = set()
        while things:
            sent = self._sent.get(id(things.pop()))
            if sent is not None and id(sent.thing) not in held:
                held.add(id(sent.thing))
                things += () if sent.parts is None else sent.parts.values.values()
        return held

    def _compare(self, skipped: set[int]) -> _Changes:
        changes = _Changes()
        for key, before in self._sent.items():
            if key in skipped:
                changes.now[key] = before
                continue
            now, content = _look_at(before.number, before.thing)
            changes.now[key] = now
            if not _can_follow(before, now):
                changes.stale.add(key)
            elif content is not None and now.fingerprint != before.fingerprint:
                changes.weights[key] = content
        _spread_staleness(changes)
        return changes

    def _assignments(self, changes: _Changes) -> dict[tuple[int, Key], Any]:
        assigned = {}
        for key, now in changes.now.items():
            before = self._sent[key].parts
            if now.parts is None or before is None or key in changes.stale or not now.parts.can_be_set:
                continue
            for name, value in now.parts.values.items():
                is_new = name not in before.values or not parts.is_same(before.values[name], value)
                # The worker may have replaced an array that is now overwritten. A module keeps its parameters.
                is_rewritten = id(value) in changes.weights and not getattr(value, "requires_grad", False)
                if is_new or is_rewritten or id(value) in changes.stale:
                    assigned[now.number, name] = value
        return assigned

    def _reachable(self, known: dict[int, _Sent], pickler: Pickler) -> tuple[dict[int, _Sent], list[_Sent]]:
        """Return all objects of the settings, and those among them that the pickler has just sent."""
        found: dict[int, _Sent] = {}
        new, waiting = [], [self._root]
        while waiting:
            thing = waiting.pop()
            if id(thing) in found or parts.is_constant(thing):
                continue
            sent = known.get(id(thing))
            if sent is None:
                if isinstance(thing, type | types.FunctionType) and id(thing) not in pickler.copied_code:
                    continue
                self._numbers += 1
                sent, _ = _look_at(self._numbers, thing)
                new.append(sent)
            found[id(thing)] = sent
            if sent.parts is not None:
                waiting += sent.parts.values.values()
        return found, new


def _look_at(number: int, thing: Any) -> tuple[_Sent, NDArray[np.uint8] | None]:
    """Return what the object is now, and its bytes if it is weights."""
    if parts.is_weights(thing):
        content = parts.weights_bytes(thing)
        return _Sent(number, thing, None, parts.weights_layout(thing), _core.fingerprint(content)), content
    own = parts.parts_of(thing)
    if own is not None:
        return _Sent(number, thing, own), None
    pickled = io.BytesIO()
    Pickler(pickled).dump(thing)
    return _Sent(number, thing, fingerprint=_core.fingerprint(np.frombuffer(pickled.getbuffer(), np.uint8))), None


def _can_follow(before: _Sent, now: _Sent) -> bool:
    """Whether a mirror's copy can be brought up to date in place. Assignments remove nothing, and lengthen no list."""
    if before.layout is not None or now.layout is not None:
        return before.layout == now.layout
    if before.parts is None or now.parts is None:
        return before.parts is now.parts and before.fingerprint == now.fingerprint
    old, new = before.parts.values, now.parts.values
    if not now.parts.can_be_set:
        return list(old) == list(new) and all(map(parts.is_same, old.values(), new.values()))
    added = list(new)[len(old) :]
    return list(old) == list(new)[: len(old)] and all(type(key) is str for key in added)


def _spread_staleness(changes: _Changes) -> None:
    """An object that cannot be written to, such as a tuple, is stale if any of its parts is."""
    count = 0
    while count < len(changes.stale):
        count = len(changes.stale)
        for key, now in changes.now.items():
            if now.parts is None or now.parts.can_be_set:
                continue
            if any(id(value) in changes.stale for value in now.parts.values.values()):
                changes.stale.add(key)


class _UpdatePickler(Pickler):
    """Names the objects that the mirrors have, in place of copying them again."""

    def __init__(self, known: Mapping[int, _Sent], classes: dict[int, type] | None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._known, self._classes = known, classes
        self.used: set[int] = set()

    def persistent_id(self, thing: Any) -> int | None:
        sent = self._known.get(id(thing))
        if sent is not None:
            self.used.add(sent.number)
            return sent.number
        if self._classes is not None and isinstance(thing, type):
            self._classes[-id(thing)] = thing
            return -id(thing)
        return None


def still_needed(backlog: Iterable[tuple[Update, _Payload]]) -> list[tuple[Update, _Payload]]:
    """Return the updates, oldest first, without those that later ones make needless."""
    needed: list[tuple[Update, _Payload]] = []
    written: set[tuple[int, Key | None]] = set()
    used: set[int] = set()
    replaces = False
    for update, payload in reversed(list(backlog)):
        writes = {*update.assigned, *((number, None) for number in update.weights)}
        if not needed:
            used |= update.live.difference(update.new)
        matters = any(place not in written and place[0] in used for place in writes)
        replaces |= update.replaces
        if not needed or matters or not used.isdisjoint(update.new):
            needed.append((update, payload))
            written |= writes
            used |= update.used
    if replaces:
        needed[0] = needed[0][0]._replace(replaces=True), needed[0][1]
    return needed[::-1]


class Mirror:
    """A worker's side. Any thread may post, and the worker's own catches up between two steps.

    Args:
        classes: As for `Original`.
        release: Told the version up to which the updates' buffers are no longer needed.

    Attributes:
        backlog: The updates that wait.
    """

    def __init__(self, classes: Mapping[int, type] | None = None, release: Callable[[int], object] = int) -> None:
        self.settings: dict[str, Any] = {}
        self.backlog: list[tuple[Update, Buffers]] = []
        self._release = release
        self._objects: dict[int, Any] = {_ROOT: self.settings}
        self._classes = {} if classes is None else classes
        self._lock = threading.Lock()
        self._is_reading = False

    def post(self, update: Update, buffers: Buffers) -> None:
        with self._lock:
            self.backlog = still_needed([*self.backlog, (update, buffers)])
            if not self._is_reading:
                self._release(self.backlog[0][0].version - 1)

    def catch_up(self, loader: Loader) -> dict[str, Any]:
        """Apply the updates that wait, and return the settings that are now other objects or hold new copies."""
        with self._lock:
            updates, self.backlog = self.backlog, []
            self._is_reading = True
        before = dict(self.settings)
        for update, buffers in updates:
            self._apply(update, buffers, loader)
        with self._lock:
            self._is_reading = False
            if updates:
                self._release(updates[-1][0].version)
        if any(update.replaces for update, _ in updates):
            return dict(self.settings)
        return {name: value for name, value in self.settings.items() if before.get(name) is not value}

    def _apply(self, update: Update, buffers: Buffers, loader: Loader) -> None:
        pickled, *weights = buffers
        for number, content in zip(update.weights, weights, strict=True):
            parts.write_weights(self._objects[number], content)
        if not update.assigned:
            return
        values, new = loader.load_several(pickled.tobytes(), 2, self._object)
        for (number, key), value in zip(update.assigned, values, strict=True):
            parts.set_part(self._objects[number], key, value)
        self._objects.update(zip(update.new, new, strict=True))
        self._objects = {number: thing for number, thing in self._objects.items() if number in update.live}

    def _object(self, number: int) -> Any:
        if number < 0:
            return self._classes[number]
        return self._objects[number]
