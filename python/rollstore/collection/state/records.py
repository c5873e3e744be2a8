"""Reads the pickles of a version 1 state as records: a name, arguments and attributes, with none of their code."""

from __future__ import annotations

import collections
import functools
import io
import pickle
import random
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from rollstore import unpickling
from rollstore.collection.state import arrays, generators, objects
from rollstore.collection.state.arrays import Node
from rollstore.collection.state.errors import NeedsTrust
from rollstore.collection.state.graph import Graph

# The allow-list reads these as they are.
_READ_AS_THEY_ARE = re.compile(
    r"numpy\.(dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|builtins\.(set|frozenset|complex|bytearray)|collections\.(OrderedDict|deque)|_codecs\.encode|torch\.Size"
)
_COPYING, _CLOUDPICKLE = "rollstore.collection.envs.copying", "cloudpickle.cloudpickle"


class Record(unpickling.Inert):
    def __call__(self, *arguments: Any) -> Record:
        return record_class("a call")(self, *arguments)


def record_class(name: str) -> type[Record]:
    return type("Record", (Record,), {"name": name})


def attributes_of(thing: Any) -> dict[str, Any]:
    """Those of a record, or of an object."""
    if not isinstance(thing, Record):
        return objects.attributes_of(thing)
    state = thing.state if isinstance(thing.state, tuple) else (thing.state,)
    return {name: value for part in state if isinstance(part, dict) for name, value in part.items()}


def class_name(thing: Any) -> str:
    return objects.last_name(thing.name) if isinstance(thing, Record) else type(thing).__name__


def loads(pickled: bytes, *, trust: bool) -> Any:
    """Without `trust` all objects are records, apart from arrays and the like. With it only rollstore's own are."""
    if trust:
        return _Trusting(io.BytesIO(pickled)).load()
    try:
        found = unpickling.loads(pickled, stand_in=_stand_in)
    except (TypeError, AttributeError) as error:  # Such as items for a record, which takes none.
        raise NeedsTrust("an object that is not only its attributes") from error
    return _Resolver().resolve(found)


class _Trusting(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("rollstore."):
            return super().find_class(module, name)
        own: dict[str, Any] = {
            "_generator": lambda key, pickled: pickle.loads(pickled),
            "_remake": lambda cls, arguments: cls(*arguments["_ezpickle_args"], **arguments["_ezpickle_kwargs"]),
            "_set_attributes": lambda env, attributes: env.__dict__.update(attributes),
            "_same": lambda thing: thing,
            "_tensor_over": lambda *view: _tensor(np.ndarray(*view)),
        }
        return own.get(name) or record_class(f"{module}.{name}")


def _set_state(record: Any, state: Any) -> None:
    if isinstance(record, Record):
        record.state = state


def _copied_class(metaclass: Any, name: str, bases: Any, attributes: dict[str, Any], *rest: Any) -> type[Record]:
    return record_class(f"{attributes.get('__module__')}.{name}")


_CALLS: dict[str, Callable[..., Any]] = {
    "builtins.list": list,
    "collections.defaultdict": collections.defaultdict,
    f"{_COPYING}._remake": lambda cls, arguments: record_class(cls.name)(),
    f"{_COPYING}._set_attributes": _set_state,
    f"{_CLOUDPICKLE}._function_setstate": _set_state,
    f"{_CLOUDPICKLE}._class_setstate": _set_state,
    f"{_CLOUDPICKLE}._make_skeleton_class": _copied_class,
    f"{_CLOUDPICKLE}._make_skeleton_enum": lambda bases, name, qualified, members, module, *rest: record_class(
        f"{module}.{qualified}"
    ),
    f"{_CLOUDPICKLE}._builtin_type": lambda name: record_class(f"types.{name}"),
    "rollstore.policies.pickling._same": lambda thing: thing,
}


def _stand_in(module: str, name: str) -> Any:
    key = f"{module}.{name}"
    if key in _CALLS:
        return functools.partial(_CALLS[key])  # A pickle can set attributes on whatever it names.
    return None if _READ_AS_THEY_ARE.fullmatch(key) else record_class(key)


class _Resolver:
    """Replaces the records of tensors, views, generators and MuJoCo's objects by these."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}

    def resolve(self, thing: Any) -> Any:
        has_objects = type(thing) is np.ndarray and thing.dtype.hasobject
        if not (has_objects or isinstance(thing, Record | dict | list | tuple | collections.deque)):
            return thing
        if id(thing) in self._seen:
            return self._seen[id(thing)][1]
        self._seen[id(thing)] = thing, thing
        if isinstance(thing, Record):
            thing.arguments, thing.state = self.resolve(thing.arguments), self.resolve(thing.state)
            self._seen[id(thing)] = thing, _data(thing)
        elif isinstance(thing, tuple):
            self._seen[id(thing)] = thing, tuple(map(self.resolve, thing))
        else:
            places = np.ndindex(thing.shape) if has_objects else thing if isinstance(thing, dict) else range(len(thing))
            for place in list(places):
                thing[place] = self.resolve(thing[place])
        return self._seen[id(thing)][1]


def _data(record: Record) -> Any:
    """What a record of mere data stands for, or else the record."""
    name, arguments = objects.last_name(record.name), record.arguments
    if record.name == "numpy.ndarray" or name == "_tensor_over":
        shape, dtype, whole, offset, strides = arguments
        if dtype.hasobject or whole.dtype.hasobject:
            raise ValueError("an array's bytes are to be taken for objects")
        view: Any = np.ndarray(shape, dtype, whole, offset, strides)
        return view if name == "ndarray" else _tensor(view)
    if record.name == "torch.storage._load_from_bytes":
        device = re.search(rb"(cuda|mps)(:\d+)?", arguments[0][:400])
        storage = _tensor(np.array(unpickling.read_storage(arguments[0])))
        return storage if device is None else storage.to(device[0].decode())
    if record.name == "torch._utils._rebuild_tensor_v2":
        storage, offset, shape, strides = arguments[:4]
        return storage.as_strided(shape, strides, offset)
    if record.name == "torch._utils._rebuild_parameter":
        return objects.torch().nn.Parameter(*arguments[:2])
    if record.name == "torch.device":
        return objects.torch().device(*arguments)
    if name == "a call" and arguments[0].arguments == ("numpy",):
        return arguments[1].numpy()
    if record.name in ("mujoco._structs.MjModel", "mujoco._structs.MjData"):
        return arrays.simulator(name, record.state)
    if record.name == "rollstore.collection.workers.pickling._generator":
        return _generator(loads(arguments[1], trust=False)) or record
    if record.name == "collections.Counter":
        return collections.Counter(*arguments)
    if name in ("_make_cell", "_make_empty_cell"):
        return types.CellType(*arguments)
    return record


def _tensor(array: Any) -> Any:
    return objects.torch().from_numpy(array)


def _generator(record: Record) -> Any:
    name = objects.last_name(record.name)
    if record.name == "random.Random":
        made = random.Random()
        made.setstate(record.state)
        return made
    if name == "__randomstate_ctor":
        return generators.rebuild({"library": "numpy legacy", "state": record.state})
    if name != "__generator_ctor":
        return None
    if record.state is not None:  # As NumPy 1 pickles it.
        return generators.rebuild({"library": "numpy", "state": record.state})
    state, sequence = record.arguments[0].state
    seed = None
    if sequence is not None:
        entropy, spawned, _, pool_size, spawn_key = sequence.state
        seed = {"entropy": entropy, "n_children_spawned": spawned, "pool_size": pool_size, "spawn_key": spawn_key}
    return generators.rebuild({"library": "numpy", "state": state, "seed": seed})


class RecordGraph(Graph):
    """A graph in which a record has the node that its object would have."""

    def describe(self, thing: Any) -> Node:
        if isinstance(thing, type) and issubclass(thing, Record):
            return {"kind": "name", "name": thing.name}
        if not isinstance(thing, Record) or id(thing) in self._names:
            return super().describe(thing)
        name, arguments = objects.last_name(thing.name), thing.arguments
        if name == "_make_function":
            own, slots = thing.state
            parts = own | {key: slots[key] for key in ("__defaults__", "__kwdefaults__")}
            cells = self.values(slots["__closure__"] or ())
            return {"kind": "function", "class": slots["__name__"], "parts": self.parts(thing, parts), "items": cells}
        if name == "subimport":
            return {"kind": "name", "name": arguments[0]}
        if thing.name == "builtins.getattr" and isinstance(arguments[1], str):
            return {"kind": "method", "name": arguments[1], "items": self.values(arguments[:1])}
        if thing.name == "types.MethodType":
            return {"kind": "bound function", "items": self.values(arguments)}
        if thing.name == "functools.partial":
            return {"kind": "partial", "items": self.values([*thing.state[:2], thing.state[2] or {}])}
        if arguments and thing.state is None:
            return {"kind": "call", "class": thing.name, "items": self.values(arguments)}
        states = thing.state if isinstance(thing.state, tuple) else (thing.state,)
        if arguments or not all(isinstance(state, dict | None) for state in states):
            return {"kind": "untrusted", "class": thing.name}
        parts = self.parts(thing, attributes_of(thing))
        if thing.name == "types.SimpleNamespace":
            return {"kind": "namespace", "parts": parts}
        return {"kind": "object", "class": thing.name, "parts": parts}
