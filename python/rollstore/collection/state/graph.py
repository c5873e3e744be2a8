"""Python objects as a table of plain nodes, which JSON and `torch.load(weights_only=True)` both take.

A value is None, a bool, a finite number or a string as it is; `[n]` for node n; or `KEEP` for whatever the live object
has in that place. Node 0 is the list of the roots. A node has a `kind`, perhaps a `class`, and values in `parts` (by
name) and in `items` (by position, or with `keys`). No object's own `__getstate__` decides what is left out.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import itertools
import logging
import math
import pathlib
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollstore.collection.envs.copying import is_generator
from rollstore.collection.state import arrays, generators, objects
from rollstore.collection.state.arrays import Node, to_text
from rollstore.collection.state.objects import BASES, DICTS, SEQUENCES, name_of

Stored = dict[str, Any]
Label = tuple[str, Any]
KEEP: list[int] = []


class Graph:
    """All that can be reached from `roots`. Making it copies no data.

    Args:
        names: Objects that are stored as a name, by their ids.
        keeps: Whether an attribute, given as its holder, name and value, is left to the live object.
        with_globals: The globals that a script's function uses are parts of it.

    Attributes:
        objects: The object of each node.
        gaps: The classes of the objects that `stored` could not store.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        *,
        names: Mapping[int, str] | None = None,
        keeps: Callable[[Any, str, Any], bool] | None = None,
        with_globals: bool = False,
    ) -> None:
        self.objects: list[Any] = [list(roots)]
        self.nodes: list[Node] = []
        self.gaps: list[str] = []
        self._names, self._keeps, self.with_globals = names or {}, keeps, with_globals
        self._numbers: dict[int, int] = {}
        while len(self.nodes) < len(self.objects):
            thing = self.objects[len(self.nodes)]
            try:
                self.nodes.append(self.describe(thing))
            except Exception:  # A proxy may raise anything when it is looked at.
                self.nodes.append({"kind": "pickle", "class": name_of(type(thing))})

    def over(self, roots: Sequence[Any]) -> Graph:
        """The graph of other roots, by the same rules."""
        return Graph(roots, names=self._names, keeps=self._keeps, with_globals=self.with_globals)

    def value(self, thing: Any) -> Any:
        if thing is None or type(thing) in (bool, int, str) or (type(thing) is float and math.isfinite(thing)):
            return thing
        if id(thing) not in self._numbers:
            self._numbers[id(thing)] = len(self.objects)
            self.objects.append(thing)
        return [self._numbers[id(thing)]]

    def values(self, things: Any) -> list[Any]:
        return [self.value(thing) for thing in things]

    def parts(self, holder: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
        parts = {}
        for name, value in attributes.items():
            is_kept = self._keeps is not None and self._keeps(holder, name, value)
            parts[name] = KEEP if is_kept else self.value(value)
        return parts

    def describe(self, thing: Any) -> Node:
        """An object's node, without its data."""
        if type(thing) in weakref.ProxyTypes:  # It passes for its object, which a copy of it must not step.
            return {"kind": "pickle", "class": name_of(type(thing))}
        if id(thing) in self._names:
            return {"kind": "name", "name": self._names[id(thing)]}
        if type(thing) is float:
            return {"kind": "float", "text": repr(thing)}
        if type(thing) in (bytes, bytearray):
            return {"kind": type(thing).__name__}
        if arrays.is_array(thing):
            return self._array(thing)
        if type(thing) is np.ndarray and thing.dtype == object:
            return {"kind": "object array", "shape": list(thing.shape), "items": self.values(thing.flat)}
        if is_generator(thing):
            return {"kind": "generator", "class": type(thing).__name__}
        if objects.is_mujoco(thing):
            return {"kind": "mujoco", "class": type(thing).__name__}
        return self._code(thing) or self._call(thing) or self._object(thing)

    def _array(self, thing: Any) -> Node:
        base = None if getattr(thing, "is_cpu", True) else thing._base
        if base is None or base.dtype != thing.dtype or not base.is_contiguous() or base.storage_offset():
            return {"kind": "array"}
        view = [list(thing.shape), list(thing.stride()), thing.storage_offset()]
        return {"kind": "device view", "view": view, "items": [self.value(base)]}

    def _code(self, thing: Any) -> Node | None:
        if isinstance(thing, type | types.ModuleType | np.ufunc):
            return {"kind": "name", "name": name_of(thing)}
        if isinstance(thing, types.FunctionType):
            return self._function(thing)
        if isinstance(thing, types.CellType):
            return {"kind": "cell", "items": self.values(objects.contents_of(thing))}
        if type(thing) is functools.partial:
            return {"kind": "partial", "items": self.values([thing.func, thing.args, thing.keywords])}
        if not isinstance(thing, types.MethodType | types.BuiltinFunctionType):
            return None
        if thing.__self__ is None or isinstance(thing.__self__, types.ModuleType):
            return {"kind": "name", "name": name_of(thing)}
        if any(thing.__self__ is generator for generator in generators.of_process().values()):
            return {"kind": "name", "name": f"{objects.package_of(thing.__self__)}.global.{thing.__name__}"}
        if isinstance(thing, types.MethodType) and thing.__func__ is not getattr(
            type(thing.__self__), thing.__name__, None
        ):
            return {"kind": "bound function", "items": self.values([thing.__func__, thing.__self__])}
        return {"kind": "method", "name": thing.__name__, "items": [self.value(thing.__self__)]}

    def _function(self, function: types.FunctionType) -> Node:
        is_installed = objects.is_installed(function)
        if is_installed and "<" not in function.__qualname__:
            return {"kind": "name", "name": name_of(function)}
        parts = objects.function_attributes(function)
        if self.with_globals and not is_installed:
            used = sorted(globals_of(function.__code__) & function.__globals__.keys())
            parts |= {f"global {name}": function.__globals__[name] for name in used}
        return {
            "kind": "function",
            "class": objects.code_name(function.__code__),
            "parts": self.parts(function, parts),
            "items": self.values(function.__closure__ or ()),
        }

    def _call(self, thing: Any) -> Node | None:
        """A value that its class makes from some arguments."""
        cls: Any = type(thing)
        if isinstance(thing, enum.Enum):
            arguments = [thing.value]
        elif cls is tuple:
            return {"kind": "tuple", "items": self.values(thing)}
        elif isinstance(thing, tuple) and (hasattr(cls, "_fields") or name_of(cls) == "torch.Size"):
            return {"kind": "tuple", "class": name_of(cls), "items": self.values(thing)}
        elif isinstance(thing, pathlib.PurePath):
            cls, arguments = pathlib.Path if isinstance(thing, pathlib.Path) else pathlib.PurePath, [str(thing)]
        elif isinstance(thing, np.dtype) and thing.kind not in "VT":
            cls, arguments = np.dtype, [thing.str]
        elif cls is np.str_:
            arguments = [str(thing)]
        elif cls is frozenset:
            arguments = [objects.members_of(thing)]
        elif cls is complex:
            arguments = [thing.real, thing.imag]
        elif cls is itertools.count and repr(thing)[6:-1].isdigit():
            arguments = [int(repr(thing)[6:-1])]
        elif cls in objects.VALUES and cls is not itertools.count:
            arguments = list(thing.__reduce__()[1])
        elif name_of(cls) in ("torch.device", "torch.dtype"):
            return {"kind": name_of(cls), "text": str(thing).removeprefix("torch.")}
        else:
            return None
        return {"kind": "call", "class": name_of(cls), "items": self.values(arguments)}

    def _object(self, thing: Any) -> Node:
        kind = objects.base_of(objects.class_of(thing))
        node: Node = {"kind": kind, "class": name_of(type(thing))}
        is_wrapper = kind is None and callable(thing) and hasattr(thing, "__wrapped__")
        is_compiled = is_wrapper or type(thing).__name__ == "PjitFunction"
        if is_compiled or isinstance(thing, logging.Logger) or objects.is_store(thing):
            return node | {"kind": "live"}
        attributes = {} if kind is None else objects.attributes_of(thing)
        if kind is None or not all(type(name) is str for name in attributes):
            return node | {"kind": "pickle"}
        if type(thing) is BASES[kind]:
            del node["class"]
        if attributes:
            node["parts"] = self.parts(thing, attributes)
        items = objects.items_of(thing, kind)
        if kind in DICTS:
            node["keys"] = self.values(key for key, _ in items)
            node["items"] = self.values(value for _, value in items)
        elif kind in SEQUENCES:
            node["items"] = self.values(items)
        if kind == "deque":
            node["maxlen"] = thing.maxlen
        return node

    def stored(self) -> Stored:
        """The nodes with their data. An object that cannot even be pickled is left to the live one, and is a gap."""
        nodes = [dict(node) for node in self.nodes]
        found, simulators = [], {}
        code: dict[types.CodeType, int] = {}
        blocks: list[str | None] = []
        self.gaps = []
        for number, (node, thing) in enumerate(zip(nodes, self.objects, strict=True)):
            if node["kind"] == "array":
                found.append((node, thing))
            elif node["kind"] in ("bytes", "bytearray"):
                node["data"] = to_text(thing)
            elif node["kind"] == "generator":
                node.update(generators.state_of(thing))
            elif node["kind"] == "mujoco":
                node["data"], simulators[number] = to_text(thing.__getstate__()), thing
            elif node["kind"] == "function" and isinstance(thing, types.FunctionType):
                if thing.__code__ not in code:
                    code[thing.__code__] = len(blocks)
                    blocks.append(_pickled_code(thing))
                node["code"] = code[thing.__code__]
            elif node["kind"] == "pickle":
                self._pickle(node, thing)
        return {"nodes": nodes, "memory": arrays.store(found, simulators), "code": blocks}

    def _pickle(self, node: Node, thing: Any) -> None:
        # An env with native parts is made anew by its pickle, and a proxy's is that of its object.
        data = None if objects.is_env(thing) or type(thing) in weakref.ProxyTypes else pickled(thing)
        if data is None:
            node["kind"] = "live"
            self.gaps.append(node["class"])
        else:
            node["data"] = to_text(data)


def pickled(thing: Any) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception:  # A simulator may raise anything when it is asked to pickle.
        return None


def _pickled_code(function: types.FunctionType) -> str | None:
    """A script's function without its closure, for a program that trusts the state and does not have the function."""
    if objects.is_installed(function):
        return None
    cells = tuple(types.CellType() for _ in function.__code__.co_freevars)
    data = pickled(types.FunctionType(function.__code__, function.__globals__, closure=cells))
    return None if data is None else to_text(data)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def globals_of(code: types.CodeType) -> set[str]:
    steps = (step for part in nested_code(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}


def is_node(value: Any) -> bool:
    return type(value) is list and len(value) == 1


def edges(node: Node) -> dict[Label, Any]:
    """A node's values, by labels that mean the same place in another node of its class."""
    found = {("part", name): value for name, value in node.get("parts", {}).items()}
    keys = node.get("keys")
    for position, value in enumerate(node.get("items", ())):
        if keys is None or type(keys[position]) is list:
            found["item", position] = value
        else:
            found["key", keys[position]] = value
    for position, key in enumerate(keys or ()):
        if type(key) is list:
            found["key at", position] = key
    return found


def are_alike(node: Node, other: Node) -> bool:
    classes = {objects.last_name(each.get("class", "")) for each in (node, other)}
    if node["kind"] == other["kind"] == "function" and "<lambda>" in classes:  # A pickle does not say which lambda.
        return all(name.startswith("<lambda") for name in classes)
    kinds = {"pickle" if each["kind"] == "live" else each["kind"] for each in (node, other)}
    return len(kinds) == len(classes) == 1


def pairs(nodes: Sequence[Node], others: Sequence[Node]) -> Iterator[tuple[int, int, int]]:
    """Walk two graphs side by side. For each edge to alike nodes in both, give these and the first's parent."""
    queue, seen = collections.deque([(0, 0)]), {0}
    while queue:
        parent, other_parent = queue.popleft()
        theirs = edges(others[other_parent])
        for label, value in edges(nodes[parent]).items():
            other: Any = theirs.get(label)
            if is_node(value) and is_node(other) and are_alike(nodes[value[0]], others[other[0]]):
                yield value[0], other[0], parent
                if value[0] not in seen:
                    seen.add(value[0])
                    queue.append((value[0], other[0]))


def counterparts(nodes: Sequence[Node], others: Sequence[Node]) -> dict[int, int]:
    """For each node that has one, the node that stands in its place in the other graph."""
    found = {0: 0}
    for number, other, _ in pairs(nodes, others):
        found.setdefault(number, other)
    return found


def leading_to(numbers: Collection[int], nodes: Sequence[Node]) -> set[int]:
    """These nodes, and all from which one of them can be reached."""
    holders = collections.defaultdict(set)
    for number, node in enumerate(nodes):
        for value in filter(is_node, edges(node).values()):
            holders[value[0]].add(number)
    found, queue = set(numbers), list(numbers)
    for number in queue:
        new = holders[number] - found
        found |= new
        queue.extend(new)
    return found


def paths(graph: Graph, roots: Sequence[str], kinds: Collection[str]) -> dict[str, Any]:
    """The objects of these kinds, by the way to each from the names of the roots."""
    ways: dict[int, str] = {}
    for root, value in zip(roots, graph.nodes[0]["items"], strict=True):
        if is_node(value):
            ways.setdefault(value[0], root)
    for number, node in enumerate(graph.nodes[1:], 1):
        for (_, step), value in edges(node).items():
            if is_node(value):
                ways.setdefault(value[0], f"{ways[number]}[{step!r}]")
    return {way: graph.objects[number] for number, way in ways.items() if graph.nodes[number]["kind"] in kinds}
