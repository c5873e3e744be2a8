"""Describes envs, policies and arguments as JSON that is equal in every process in which they are the same."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import enum
import functools
import gc
import hashlib
import inspect
import json
import math
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rollstore.arrays import kind_of
from rollstore.policies.adapters import is_module
from rollstore.storage.metadata import publishable

_MOST_DEPTH = 12
_MOST_CHARACTERS = 500
_MOST_ELEMENTS = 4096
# Arguments that differ between the envs of one run, or say only where and how it is run.
_INCIDENTAL = {"seed", "num_envs", "n_envs", "device", "render_mode", "verbose", "trust", "disable_env_checker"}
# Whether Gymnasium adds these depends on how an env was made, and they change no step.
_PASSIVE_WRAPPERS = {"PassiveEnvChecker", "OrderEnforcing"}
_OPERATIONS = ("BINARY_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP")


def describe(value: Any) -> Any:
    """`value` as JSON, with a hash in place of each path and secret."""
    return publishable(_plain(value, 0), hashed=True)


def digest(value: Any) -> str:
    """A short text that changes whenever `describe(value)` does."""
    return _hash_json(_plain(value, 0))


def describe_env(env: Any) -> dict[str, Any]:
    """An env's spec, and the class and settings of each of its layers, from the outermost wrapper inwards."""
    layers = []
    for layer in _layers(env):
        if type(layer).__name__ not in _PASSIVE_WRAPPERS:
            layers.append({"name": type(layer).__name__, "kwargs": _describe_keywords(_layer_settings(layer))})
    return {"spec": describe_spec(getattr(env, "spec", None)), "layers": layers}


def describe_spec(spec: Any) -> dict[str, Any] | None:
    """What decides the steps, in an `EnvSpec` or in its JSON form."""
    if not isinstance(spec, Mapping):
        spec = getattr(spec, "__dict__", {})
    if not isinstance(spec.get("id"), str):
        return None
    wrappers = []
    for wrapper in spec.get("additional_wrappers") or ():
        fields = getattr(wrapper, "__dict__", wrapper)
        wrappers.append({"name": fields["name"], "kwargs": _describe_keywords(fields["kwargs"])})
    return {
        "id": describe(spec["id"]),
        "kwargs": _describe_keywords(spec.get("kwargs")),
        "max_episode_steps": describe(spec.get("max_episode_steps")),
        "wrappers": wrappers,
    }


def _layers(env: Any) -> Iterator[Any]:
    for _ in range(100):
        yield env
        attributes = _own_attributes(env, ("env", "venv", "_env", "envs", "_task"))
        inner = [attributes.get(name) for name in ("env", "venv", "_env")]
        if isinstance(attributes.get("envs"), list):
            inner += attributes["envs"][:1]
        inner = [each for each in inner if hasattr(each, "step")]
        if not inner:
            if "_task" in attributes and type(env).__module__.startswith("dm_control."):
                yield attributes["_task"]  # All of dm_control's envs are of two classes, and differ in their tasks.
            return
        env = inner[0]


def _layer_settings(layer: Any) -> Mapping[str, Any]:
    declared = _own_attributes(layer, ["_saved_kwargs"]).get("_saved_kwargs")  # Gymnasium's RecordConstructorArgs
    if isinstance(declared, Mapping):
        return declared
    settings = _settings(layer)
    for name, value in settings.items():
        if not isinstance(value, int | float | np.number):  # Text may be private, whatever its name.
            settings[name] = digest({name: value})
    return settings


def _describe_keywords(keywords: Mapping[str, Any] | None) -> dict[str, Any]:
    described = describe({name: value for name, value in (keywords or {}).items() if name not in _INCIDENTAL})
    for name, value in described.items():
        if len(json.dumps(value)) > _MOST_CHARACTERS:
            described[name] = _hash_json(value)
    return dict(described)


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return _plain_array(np.asarray(value), depth)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes):
        return _hash(value)
    if isinstance(value, type):
        return value.__name__
    if depth > _MOST_DEPTH:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(_plain(key, depth + 1)): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, depth + 1) for item in value), key=str)
    # An object's insides were never meant for the metadata.
    name = getattr(value, "__name__", type(value).__name__)
    return f"{name} {_hash_json(_plain(_parts(value), depth + 1))}"


def _plain_array(array: Any, depth: int) -> Any:
    if array.dtype.kind not in "biufOU" or (array.size > _MOST_ELEMENTS and not array.dtype.hasobject):
        return _hash(array.tobytes())
    if array.dtype.kind == "f":
        array = array.astype(np.float64)
    return _plain(array.tolist(), depth + 1)


def _parts(thing: Any) -> Any:
    """What makes an object or a function the one that it is."""
    if isinstance(thing, functools.partial):
        return {"function": thing.func, "args": thing.args, "kwargs": thing.keywords}
    if isinstance(thing, types.MethodType):
        return {"method": thing.__name__, "of": thing.__self__}
    if isinstance(thing, types.FunctionType):
        return {"function": thing.__name__, "code": _code(thing), "uses": _values_used(thing)}
    if kind_of(thing) == "torch":
        return _hash_tensor(thing)
    if _is_jax_floats(thing):
        return np.asarray(thing, np.float64)
    parts = {"class": type(thing).__name__, "settings": _settings(thing)}
    if is_module(thing):
        # Buffers are left out: running statistics and noise change while a module acts.
        parts["weights"] = _hash("".join(map(_hash_tensor, thing.parameters())).encode())
        parts["layers"] = [type(part).__name__ for part in thing.modules()]
    elif isinstance(thing, types.BuiltinFunctionType | np.ufunc):
        parts["function"] = thing.__name__
    return parts


def _settings(thing: Any) -> dict[str, Any]:
    """An object's networks, and the attributes that are named like its constructor's parameters.

    A list or a dict in an object of the user's may as well be a log, and a function a hook, so those are left out.
    """
    is_ours = type(thing).__module__.startswith("rollstore.")
    kind: Any = type(thing)
    parameters = _parameters(kind)
    settings = {}
    for attribute, value in _possible_settings(thing, parameters).items():
        name = str(attribute).lstrip("_")
        if name in _INCIDENTAL or (is_ours and name == "name"):
            continue
        if is_module(value) or (name in parameters and (is_ours or _is_constant(value))):
            settings[name] = value
    return settings


def _possible_settings(thing: Any, parameters: frozenset[str]) -> Mapping[str, Any]:
    """An object's attributes, or of an env without networks only those that are named like its parameters."""
    held = gc.get_referents(thing)
    held += [value for each in held if type(each) is dict for value in each.values()]
    if not hasattr(type(thing), "step") or any(map(is_module, held)):
        return getattr(thing, "__dict__", {})
    return _own_attributes(thing, [prefix + name for name in parameters - _INCIDENTAL for prefix in ("", "_")])


def _own_attributes(thing: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of these names that are in `vars(thing)`. A look at that would slow an env's steps by 4% on Python 3.11."""
    found = {}
    for name in names:
        if not any(name in vars(kind) for kind in type(thing).__mro__):
            with contextlib.suppress(AttributeError):
                found[name] = object.__getattribute__(thing, name)
        elif name in getattr(thing, "__dict__", {}):
            found[name] = vars(thing)[name]
    return found


@functools.lru_cache(maxsize=256)
def _parameters(kind: Any) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(kind).parameters)
    except (TypeError, ValueError):  # It is native, and has no signature.
        return frozenset()


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if dataclasses.is_dataclass(value) or _has_weights(value):
        return True
    return isinstance(value, int | float | str | enum.Enum | os.PathLike | np.generic)


def _has_weights(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f")
    if isinstance(value, type | types.ModuleType):
        return False
    if is_module(value) or kind_of(value) == "torch" or _is_jax_floats(value):
        return True
    return any(map(is_module, getattr(value, "__dict__", {}).values()))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)
        else:
            yield instruction


def _code(function: types.FunctionType) -> str:
    """A hash of its names, constants and operations. The bytecode itself also depends on where the function stands."""
    words = []
    for instruction in _instructions(function.__code__):
        if instruction.opcode in dis.hasname or instruction.opcode in dis.hasfree:
            words.append(instruction.argval)
        elif instruction.opcode in dis.hasconst or instruction.opname == "LOAD_SMALL_INT":
            words.append(_plain(instruction.argval, 0))
        elif instruction.opname.startswith(_OPERATIONS):
            words.append([instruction.opname, instruction.argrepr])
    return _hash_json(words)


def _values_used(function: types.FunctionType) -> dict[str, Any]:
    """The constants in its defaults and its closure, and the weights among its globals. What it assigns is state."""
    instructions = list(_instructions(function.__code__))
    read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    assigned = {each.argval for each in instructions if each.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    own = dict(function.__kwdefaults__ or {})
    for number, default in enumerate(function.__defaults__ or ()):
        own[str(number)] = default
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            own[name] = cell.cell_contents
        except ValueError:  # It has no value yet.
            continue
    used = {name: value for name, value in own.items() if _is_constant(value)}
    for name in read:
        if _has_weights(function.__globals__.get(name)):
            used[name] = function.__globals__[name]
    return {name: value for name, value in used.items() if name not in assigned and name not in _INCIDENTAL}


def _is_jax_floats(value: Any) -> bool:
    """Whether it is a JAX array of floats, or a tree of them as a network's parameters are. A random key is not."""
    if "jax" not in sys.modules or isinstance(value, list):  # A list may as well be a log.
        return False
    if isinstance(value, dict | tuple) and value:
        parts = value.values() if isinstance(value, dict) else value
        return all(map(_is_jax_floats, parts))
    return kind_of(value) == "jax" and "float" in str(value.dtype)


def _hash_tensor(tensor: Any) -> str:
    """From evenly spaced elements, so that a large network on a GPU costs little."""
    try:
        flat = tensor.detach().flatten()
        spaced = flat[:: max(1, len(flat) // _MOST_ELEMENTS)]
        return _hash(spaced.cpu().double().numpy().tobytes())
    except (RuntimeError, TypeError, ValueError):  # It is lazy, sparse or sharded, and has no elements to give.
        return type(tensor).__name__


def _hash_json(value: Any) -> str:
    """Secrets are taken out first, since this hash is quick enough to try guesses against."""
    return _hash(json.dumps(publishable(value, hashed=True), sort_keys=True).encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
