"""Turns a stored graph into objects again, or into changes of live ones. It runs no code that the state names."""

from __future__ import annotations

import collections
import enum
import functools
import pickle
import pkgutil
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from rollstore.collection.envs.copying import is_generator
from rollstore.collection.state import arrays, generators, objects
from rollstore.collection.state.arrays import Node, from_text
from rollstore.collection.state.code import GLOBAL, Code
from rollstore.collection.state.errors import CannotRebuild, NeedsTrust
from rollstore.collection.state.graph import (
    KEEP,
    Graph,
    Stored,
    counterparts,
    edges,
    globals_of,
    is_node,
    pairs,
    pickled,
)
from rollstore.collection.state.objects import BASES, DICTS

# Which live objects take the stored values: none; envs, and what only they hold; or all that are in the same place.
Reuse = Literal["none", "own", "all"]
_MISSING = object()
_CONTAINER_METHODS = ("append", "appendleft", "add", "extend", "get", "pop", "update", "__getitem__")


class Rebuilder:
    """Making it builds all that is new, and may raise. The live objects change only in `commit`, which does not.

    Attributes:
        roots: The rebuilt roots.
        lacking: The live objects that have attributes from their constructor which the state has not.
    """

    def __init__(self, stored: Stored, live: Graph, code: Code, *, reuse: Reuse, trust: bool) -> None:
        self._stored, self._nodes = stored, stored["nodes"]
        self._live, self._code, self._trust = live, code, trust
        self._places = counterparts(self._nodes, live.nodes)
        self._reused = set() if reuse == "none" else self._reusable(everything=reuse == "all")
        self._built: dict[int, Any] = {}
        self._blocks: dict[int, bytearray] = {}
        self._unfilled: collections.deque[int] = collections.deque()
        self._new_items: list[Callable[[], object]] = []
        self._writes: list[Callable[[], object]] = []
        self.lacking: list[Any] = []
        self.roots: list[Any] = self._get(0)
        while self._unfilled:
            self._fill(self._unfilled.popleft())
        for write in reversed(self._new_items):  # A key's hash needs its attributes.
            write()

    def commit(self) -> None:
        for write in self._writes:
            write()

    def _reusable(self, *, everything: bool) -> set[int]:
        """An object that is held in other places than it was may be another one, such as one of the user's levels."""
        found = list(pairs(self._nodes, self._live.nodes))
        together = collections.Counter((number, place) for number, place, _ in found)
        holders, live_holders = _count_holders(self._nodes), _count_holders(self._live.nodes)
        reused: set[int] = set()
        taken: set[int] = set()
        for number, place, parent in found:
            if place in taken or self._places[number] != place:
                continue
            is_held_alike = holders[number] == together[number, place] == live_holders[place]
            is_own = is_held_alike and parent in reused and self._nodes[parent]["kind"] not in objects.SEQUENCES
            if everything or is_own or objects.is_env(self._live.objects[place]):
                reused.add(number)
                taken.add(place)
        return reused

    def _counterpart(self, number: int) -> Any:
        return self._live.objects[self._places[number]] if number in self._places else _MISSING

    def _value(self, value: Any) -> Any:
        if is_node(value):
            return self._get(value[0])
        if isinstance(value, list | dict):
            raise CannotRebuild("state: it leaves a value to an object that this program does not have")
        return value

    def _get(self, number: int) -> Any:
        if number not in self._built:
            self._built[number] = self._make(number, self._nodes[number])
        return self._built[number]

    def _make(self, number: int, node: Node) -> Any:
        kind = node["kind"]
        if kind in BASES or kind in ("cell", "function", "object array"):
            self._unfilled.append(number)
            return self._empty(number, node)
        if kind in ("array", "generator"):
            return self._leaf(number, node)
        if kind in ("pickle", "live"):
            return self._native(number, node)
        if kind == "name":
            is_there = number in self._places and self._live.nodes[self._places[number]] == node
            return self._counterpart(number) if is_there else self._find(node["name"])
        if "items" in node:
            return self._composed(number, node, self._items(number, node))
        return _constant(node)

    def _find(self, name: str) -> Any:
        try:
            return self._code.find(name)
        except KeyError:
            if not (self._trust or name.startswith(GLOBAL)):
                raise NeedsTrust(name) from None
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError):
            raise CannotRebuild(f"state: it holds {name}, which this program does not have") from None

    def _class(self, number: int, node: Node) -> Any:
        live = self._counterpart(number)
        return self._find(node["class"]) if live is _MISSING or node["kind"] == "call" else type(live)

    def _empty(self, number: int, node: Node) -> Any:
        """The object that is to get a node's values."""
        kind, live = node["kind"], self._counterpart(number)
        if kind == "function":
            return self._function(number, node)
        if kind == "object array":
            return np.empty(len(node["items"]), object).reshape(node["shape"])
        if number in self._reused and (kind != "deque" or live.maxlen == node["maxlen"]):
            return live
        if kind == "cell":
            return types.CellType()
        cls = self._class(number, node) if "class" in node else BASES[kind]
        if not isinstance(cls, type) or objects.base_of(cls) != kind:
            raise CannotRebuild(f"state: it holds a {node['class']} that is not what this program has by that name")
        made = BASES[kind].__new__(cls)
        if kind == "deque":
            collections.deque.__init__(made, (), node["maxlen"])
        return made

    def _function(self, number: int, node: Node) -> Any:
        live = self._counterpart(number)
        cells = tuple(self._value(cell) for cell in node["items"])
        if live is not _MISSING and len(cells) == len(live.__closure__ or ()):
            has_its_cells = all(cell is own for cell, own in zip(cells, live.__closure__ or (), strict=True))
            has_values = any(value is not None for value in node["parts"].values())
            if has_its_cells and (number in self._reused or not has_values):
                return live
            return types.FunctionType(live.__code__, live.__globals__, closure=cells)
        try:
            code, namespace = self._code.function(node["class"])
        except KeyError:
            if not self._trust:
                raise NeedsTrust(f"the function {node['class']}") from None
            data = self._stored["code"][node["code"]] if "code" in node else None
            if data is None:
                raise CannotRebuild(f"state: it holds {node['class']}, which this program does not have") from None
            function = pickle.loads(from_text(data))
            code, namespace = function.__code__, function.__globals__
        return types.FunctionType(code, namespace, closure=cells)

    def _leaf(self, number: int, node: Node) -> Any:
        live = self._counterpart(number)
        if node["kind"] == "generator":
            made = generators.rebuild(node)
            if number not in self._reused or not _is_same_algorithm(node, generators.state_of(live)):
                return made
            self._writes.append(functools.partial(generators.set_state, live, node))
            return live
        made = arrays.rebuild(node, self._block, self._simulator)
        if number in self._reused and arrays.is_parameter(live) and live.shape == made.shape:
            self._writes.append(functools.partial(live.data.copy_, made.detach()))  # An optimizer may hold it.
            return live
        return made

    def _block(self, number: int) -> bytearray:
        if number not in self._blocks:
            self._blocks[number] = bytearray(from_text(self._stored["memory"][number]))
        return self._blocks[number]

    def _simulator(self, number: int) -> Any:
        if self._nodes[number]["kind"] != "mujoco":
            raise ValueError("an array lies in what is no simulator")
        return self._get(number)

    def _native(self, number: int, node: Node) -> Any:
        live = self._counterpart(number)
        if node["kind"] == "live":
            if live is _MISSING:
                raise CannotRebuild(f"state: it needs a {node['class']} where this program has none")
            return live
        data = from_text(node["data"])
        if self._trust:
            return pickle.loads(data)
        own = None if live is _MISSING else pickled(live)
        if own != data:
            raise NeedsTrust(f"a {node['class']}")
        return live if number in self._reused else pickle.loads(own)

    def _composed(self, number: int, node: Node, items: list[Any]) -> Any:
        """An object that is made from its values at once."""
        kind = node["kind"]
        if kind == "partial":
            return functools.partial(items[0], *items[1], **dict(self._items_now(node["items"][2])))
        if kind == "bound function":
            return types.MethodType(*items)
        if kind == "method":
            return _method(items[0], node["name"])
        if kind == "device view":
            return items[0].as_strided(*node["view"])
        if "class" not in node:
            return tuple(items)
        if node["class"] == "torch.Size":
            return objects.torch().Size(items)
        cls = self._class(number, node)
        if isinstance(cls, type) and issubclass(cls, tuple) and not issubclass(cls, enum.Enum):
            return tuple.__new__(cls, items)
        if not (cls in objects.VALUES or isinstance(cls, enum.EnumMeta) or self._trust):
            raise NeedsTrust(f"a {node['class']}")
        if cls is frozenset:
            return frozenset(self._items_now(node["items"][0]))
        return cls(*items)

    def _items_now(self, value: Any) -> list[Any]:
        """The items of a container that is needed before its turn to be filled."""
        return self._items(value[0], self._nodes[value[0]])

    def _items(self, number: int, node: Node) -> list[Any]:
        """A node's items. A dict's are pairs."""
        live, values = self._counterpart(number), node.get("items", ())
        if node["kind"] not in DICTS:
            has_own = isinstance(live, list | tuple)
            return [
                live[at] if value == KEEP and has_own and at < len(live) else self._value(value)
                for at, value in enumerate(values)
            ]
        items = []
        for key, value in zip(map(self._value, node["keys"]), values, strict=True):
            if value != KEEP:
                items.append((key, self._value(value)))
            elif live is not _MISSING and key in live:
                items.append((key, live[key]))
        return items

    def _fill(self, number: int) -> None:
        node, made, live = self._nodes[number], self._built[number], self._counterpart(number)
        kind, is_live = node["kind"], made is live
        if kind == "function":
            parts = {name: self._value(value) for name, value in node["parts"].items() if value != KEEP}
            if not self._live.with_globals and any(name.startswith("global ") for name in parts):
                raise ValueError("an env's function comes with globals")
            kept = {} if is_live or live is _MISSING else objects.function_attributes(live)
            self._do(is_live, _set_function, made, kept | parts)
        elif kind == "cell":
            is_kept = node["items"] == [KEEP] and live is not _MISSING
            for value in objects.contents_of(live) if is_kept else self._items(number, node):
                self._do(is_live, setattr, made, "cell_contents", value)
        elif kind == "object array":
            for at, value in enumerate(self._items(number, node)):
                made.reshape(-1)[at] = value
        else:
            self._do(is_live, objects.set_attributes, made, self._attributes(node, live))
            items = self._items(number, node)
            first = BASES[kind]() if is_live else made  # A spare container shows that the keys can be hashed.
            self._new_items.append(functools.partial(objects.set_items, first, kind, items))
            if is_live:
                self._writes.append(functools.partial(objects.set_items, made, kind, items))

    def _do(self, is_live: bool, write: Callable[..., object], *arguments: Any) -> None:
        if is_live:
            self._writes.append(functools.partial(write, *arguments))
        else:
            write(*arguments)

    def _attributes(self, node: Node, live: Any) -> dict[str, Any]:
        own = {} if live is _MISSING else objects.attributes_of(live)
        parts, attributes = node.get("parts", {}), {}
        for name, value in parts.items():
            if value != KEEP:
                attributes[name] = self._value(value)
            elif name in own:
                attributes[name] = own[name]
        # A newer version of a class may have more attributes. Any other that the state lacks came later in the run.
        for name in own.keys() - parts.keys():
            if name in _constructor_names(type(live)):
                attributes[name] = own[name]
                self.lacking.append(live)
        return attributes


def _count_holders(nodes: Sequence[Node]) -> collections.Counter[int]:
    return collections.Counter(value[0] for node in nodes for value in edges(node).values() if is_node(value))


def _is_same_algorithm(state: Node, other: Node) -> bool:
    if state["library"] != other["library"] or state.get("device") != other.get("device"):
        return False
    return "numpy" not in state["library"] or state["state"]["bit_generator"] == other["state"]["bit_generator"]


def _constant(node: Node) -> Any:
    kind = node["kind"]
    if kind == "none":
        return None
    if kind == "float":
        return float(node["text"])
    if kind == "bytes":
        return from_text(node["data"])
    if kind == "bytearray":
        return bytearray(from_text(node["data"]))
    if kind == "mujoco":
        return arrays.simulator(node["class"], from_text(node["data"]))
    if kind == "untrusted":
        raise NeedsTrust(f"a {node['class']}")
    torch = objects.torch()
    if kind == "torch.device":
        return torch.device(node["text"])
    dtype = vars(torch).get(node.get("text", ""))
    if kind != "torch.dtype" or not isinstance(dtype, torch.dtype):
        raise ValueError(f"a node of the unknown kind {kind!r}")
    return dtype


def _method(holder: Any, name: str) -> Any:
    """A method of the program's own, of a generator or of a container. An array's `tofile`, for one, is none."""
    member = getattr(type(holder), name, None)
    if isinstance(member, types.FunctionType) and objects.base_of(objects.class_of(holder)) is not None:
        return types.MethodType(member, holder)
    is_container = type(holder) in BASES.values() and name in _CONTAINER_METHODS
    if not (is_container or (is_generator(holder) and not name.startswith("_"))):
        raise CannotRebuild(f"state: it holds the method {type(holder).__name__}.{name}, which is not rebuilt")
    return getattr(holder, name)


def _set_function(function: types.FunctionType, parts: dict[str, Any]) -> None:
    for name, value in parts.items():
        if name in ("__defaults__", "__kwdefaults__"):
            setattr(function, name, value)
        elif not name.startswith("global "):
            vars(function)[name] = value
        elif name.removeprefix("global ") in globals_of(function.__code__):
            function.__globals__[name.removeprefix("global ")] = value


def _constructor_names(cls: type) -> set[str]:
    constructors = [vars(base).get("__init__") for base in cls.__mro__]
    return {name for each in constructors if isinstance(each, types.FunctionType) for name in each.__code__.co_names}


def pack(value: Any) -> Stored:
    """A value that belongs to no live object, such as the lanes' observations. What cannot be stored becomes None."""
    stored = Graph([value]).stored()
    for node in stored["nodes"]:
        if node["kind"] == "live":
            node.update(kind="none")
    return stored


def can_pack(value: Any) -> bool:
    """Whether `pack` keeps all of it."""
    return all(node["kind"] != "live" for node in Graph([value]).stored()["nodes"])


def unpack(stored: Stored, *, trust: bool, like: Sequence[Any] = ()) -> Any:
    """Undo `pack`. The value may have the classes that the objects `like` have."""
    return Rebuilder(stored, Graph([]), Code(like), reuse="none", trust=trust).roots[0]
