"""Shows that stored envs behave as the originals do, without stepping those."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollstore.arrays import kind_of
from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.trees import copy as copy_arrays
from rollstore.collection.state import arrays, generators, objects
from rollstore.collection.state.changes import changed_nodes, outline
from rollstore.collection.state.code import Code
from rollstore.collection.state.errors import Inexact
from rollstore.collection.state.graph import Graph, Stored
from rollstore.collection.state.rebuilding import Rebuilder, pack, unpack
from rollstore.interrupts import deferred
from rollstore.policies.uniform import uniform
from rollstore.storage.block import Indices

_STEPS = 3
_ABSENT = object()
PutBack = Callable[[], bool]  # Returns whether there was a change to undo.


def try_copies(envs: Envs, open_envs: Indices, graph: Graph, stored: Stored, code: Code) -> set[str]:
    """Rebuild the envs twice, and step and reset the copies.

    They pass if each has all that the originals have, if both give the same steps, and if they change nothing but
    themselves. Returns the process's generators that they draw from, or raises `Inexact`.
    """
    before, drawn_from = generators.global_states(), set(code.draws_from)
    put_backs = [*_put_backs(graph), *_put_backs(code.outside), *(_variable(*each) for each in code.variables)]
    original = outline(graph, pickles=False)  # A copy's pickle need not have the bytes of the original's.
    results = []
    try:
        for _ in range(2):
            copies = Rebuilder(stored, graph, code, reuse="none", trust=True).roots
            copied = graph.over(copies)
            is_whole = not changed_nodes(outline(copied, pickles=False), original)
            _silence(copied)
            if not is_whole:
                raise Inexact("a copy of the envs differs from them")
            try:
                results.append(outline(Graph([_steps(envs, copies, open_envs)])))
            finally:
                now = generators.global_states()
                moved = {name: state for name, state in before.items() if now[name] != state}
                generators.set_global_states(moved)
                drawn_from.update(moved)
    finally:
        with deferred():
            changes = [put_back() for put_back in put_backs]
    if any(changes):
        raise Inexact("a step changes something outside its env, such as a global or an attribute of a class")
    if changed_nodes(*results):
        raise Inexact("two copies of the envs give different steps")
    return drawn_from


def _silence(copies: Graph) -> None:
    """A copy opens no window, and is never closed."""
    for node, thing in zip(copies.nodes, copies.objects, strict=True):
        if node["kind"] == "object" and objects.is_env(thing):
            attributes = objects.attributes_of(thing)
            if attributes.get("render_mode") == "human":
                attributes["render_mode"] = None
            if isinstance(thing, gymnasium.vector.VectorEnv):
                attributes["closed"] = True
            objects.set_attributes(thing, attributes)


def _steps(envs: Envs, copies: Sequence[Any], open_envs: Indices) -> list[Any]:
    """What the copies give for random actions, in the open episodes and then in new ones."""
    rng, everyone, found = np.random.default_rng(0), np.arange(envs.num_envs), list[Any]()
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        twin = envs.over(copies)
        twin.restore(unpack(pack(envs.state()), trust=True))
        # An env may refuse a random action, or a reset without a task. The other copy then has to do so too.
        with _noting_errors(found):
            _play(twin, open_envs, rng, found)
        with _noting_errors(found):
            twin.forget()
            if twin.ready() is not None:
                twin.make_ready(rng)
            twin.reset(everyone, everyone.tolist() if twin.seeded else None, None)
            found.append(copy_arrays(twin.receive().columns))
            _play(twin, everyone, rng, found)
    return found


@contextlib.contextmanager
def _noting_errors(found: list[Any]) -> Any:
    try:
        yield
    except Exception as error:
        found.append(type(error).__name__)


def _play(envs: Envs, rows: Indices, rng: np.random.Generator, found: list[Any]) -> None:
    for _ in range(_STEPS):
        if not len(rows):
            return
        envs.send(rows, envs.actions.conform(uniform(envs.action_space)(rng, len(rows)), len(rows)))
        columns = envs.receive().columns
        found.append(copy_arrays(columns))
        rows = rows[~(columns["terminated"] | columns["truncated"])]


def _put_backs(graph: Graph) -> list[PutBack]:
    """For each mutable object, what makes it as it is now."""
    found = []
    for node, thing in zip(graph.nodes[1:], graph.objects[1:], strict=True):
        kind = node["kind"]
        if kind in objects.BASES:
            found.append(_guard(thing, objects.attributes_of, objects.set_attributes, _have_same_objects))
            get, put = functools.partial(objects.items_of, kind=kind), functools.partial(_set_items, kind=kind)
            found.append(_guard(thing, get, put, _have_same_objects))
        elif kind == "cell" and objects.contents_of(thing):
            found.append(_guard(thing, objects.contents_of, _set_cell, _have_same_objects))
        elif kind == "generator":
            found.append(_guard(thing, generators.state_of, generators.set_state, operator.eq))
        elif kind == "array" and (type(thing) is np.ndarray or kind_of(thing) == "torch"):
            found.append(_guard(thing, _copy_array, _set_array, arrays.are_equal))
    return found


def _guard(
    thing: Any, get: Callable[[Any], Any], put: Callable[[Any, Any], None], are_same: Callable[[Any, Any], bool]
) -> PutBack:
    before = get(thing)

    def put_back() -> bool:
        has_changed = not are_same(before, get(thing))
        if has_changed:
            put(thing, before)
        return has_changed

    return put_back


def _have_same_objects(before: Any, now: Any) -> bool:
    """For two dicts of attributes, or two lists of items or of a dict's pairs."""
    if isinstance(before, dict):
        return before.keys() == now.keys() and all(before[name] is now[name] for name in before)
    if len(before) != len(now):
        return False
    pairs = zip(before, now, strict=True)
    return all(a is b or (type(a) is type(b) is tuple and _have_same_objects(a, b)) for a, b in pairs)


def _set_items(thing: Any, items: list[Any], kind: str) -> None:
    objects.set_items(thing, kind, items)


def _set_cell(cell: Any, contents: list[Any]) -> None:
    cell.cell_contents = contents[0]


def _copy_array(array: Any) -> Any:
    return copy.copy(array) if type(array) is np.ndarray else array.detach().clone()


def _set_array(array: Any, values: Any) -> None:
    (array if type(array) is np.ndarray else array.data)[...] = values


def _variable(holder: Any, name: str) -> PutBack:
    """For a global in its module's dict, or an attribute of a class."""
    is_class = isinstance(holder, type)

    def get(holder: Any) -> Any:
        return (vars(holder) if is_class else holder).get(name, _ABSENT)

    def put(holder: Any, value: Any) -> None:
        if value is _ABSENT:
            (delattr if is_class else operator.delitem)(holder, name)
        else:
            (setattr if is_class else operator.setitem)(holder, name, value)

    return _guard(holder, get, put, operator.is_)
