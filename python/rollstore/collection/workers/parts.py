"""What a policy or a hook consists of: attributes, items, and the variables of its functions."""

from __future__ import annotations

import collections
import copyreg
import dis
import enum
import functools
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import kind_of
from rollstore.collection.envs.copying import is_generator

Key = str | int
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)
_CONSTANTS = (np.generic, np.dtype, np.ufunc, enum.Enum, types.ModuleType, types.BuiltinFunctionType)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_MOST_ITEMS = 10_000  # A larger container is compared faster as one pickle.
_NEW_OBJECT = vars(copyreg)["__newobj__"]


class Parts(NamedTuple):
    """The values that an object holds, and whether `set_part` can replace one of them."""

    values: Mapping[Key, Any]
    can_be_set: bool


def is_constant(thing: Any) -> bool:
    """Whether it stays as it is. A random generator counts as constant, since each worker draws from its own."""
    if type(thing) in _SCALARS or isinstance(thing, _CONSTANTS):
        return True
    return is_generator(thing) or kind_of(thing) == "jax"


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return type(first) is type(second) and type(first) in _SCALARS and bool(first == second)


def parts_of(thing: Any) -> Parts | None:
    """Return the object's parts, or None if pickling it takes more than them."""
    kind = type(thing)
    if kind in _DICTS:
        has_plain_keys = len(thing) <= _MOST_ITEMS and all(type(key) in (str, int) for key in thing)
        if has_plain_keys:
            return Parts(dict(thing), can_be_set=True)
        return None
    if kind in (list, set, frozenset) or isinstance(thing, tuple):
        if len(thing) <= _MOST_ITEMS:
            return Parts(dict(enumerate(thing)), can_be_set=kind is list)
        return None
    if kind is types.FunctionType:
        return Parts(_variables(thing), can_be_set=True)
    if kind is types.MethodType:
        return Parts({"self": thing.__self__, "function": thing.__func__}, can_be_set=False)
    if kind is functools.partial:
        return Parts({"function": thing.func, "args": thing.args, "keywords": thing.keywords}, can_be_set=False)
    if kind in (staticmethod, classmethod):
        return Parts({"function": thing.__func__}, can_be_set=False)
    if kind is property:
        return Parts({"get": thing.fget, "set": thing.fset}, can_be_set=False)
    if isinstance(thing, type):
        return Parts(_class_attributes(thing), can_be_set=True)
    return _attributes(thing)


def set_part(thing: Any, key: Any, value: Any) -> None:
    """Replace or add the part that `parts_of` gives under this key."""
    if isinstance(thing, dict):
        thing[key] = _beside(thing.get(key), value)
    elif isinstance(thing, list):
        thing[key] = value
    elif isinstance(thing, types.FunctionType) and isinstance(key, int):
        (thing.__closure__ or ())[key].cell_contents = value
    elif isinstance(thing, types.FunctionType) and key != "__defaults__":
        thing.__globals__[key] = value
    elif isinstance(thing, type | types.FunctionType):
        setattr(thing, key, value)
    elif isinstance(getattr(type(thing), key, None), types.MemberDescriptorType):
        object.__setattr__(thing, key, value)
    else:
        vars(thing)[key] = _beside(vars(thing).get(key), value)


def _beside(old: Any, new: Any) -> Any:
    """A tensor goes to the device to which the worker has moved the one that it replaces."""
    if kind_of(old) == kind_of(new) == "torch" and new.is_cpu and not new.requires_grad:
        return new.to(old.device)
    return new


def _variables(function: types.FunctionType) -> dict[Key, Any]:
    """A function's defaults, its closure by position, and the globals that it reads by name."""
    variables: dict[Key, Any] = {"__defaults__": function.__defaults__}
    for position, cell in enumerate(function.__closure__ or ()):
        try:
            variables[position] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            variables[name] = function.__globals__[name]
    return variables


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


def _class_attributes(kind: type) -> dict[Key, Any]:
    attributes: dict[Key, Any] = {"__bases__": kind.__bases__}
    for name, value in vars(kind).items():
        is_pythons_own = name.startswith(("__", "_abc_")) or isinstance(value, types.MemberDescriptorType)
        if isinstance(value, types.FunctionType) or not is_pythons_own:
            attributes[name] = value
    return attributes


def _attributes(thing: Any) -> Parts | None:
    try:
        reduced: Sequence[Any] = thing.__reduce_ex__(2)
        make, arguments, state, *items = [*reduced, None]
    except Exception:  # It may still pickle in another way, as a TorchScript module does.
        return None
    if any(items) or isinstance(thing, _DICTS):
        return None
    if make is not _NEW_OBJECT or len(arguments) > 1:
        return _constructor_arguments(thing, arguments, state)

    slots = None
    if isinstance(state, tuple) and len(state) == 2:
        state, slots = state
    if not isinstance(state, dict | None) or not isinstance(slots, dict | None):
        return None
    own = getattr(thing, "__dict__", {})
    values: dict[Key, Any] = {"__class__": type(thing)}
    for name, value in (state or {}).items():
        if name not in own or own[name] is not value:
            return None
        values[name] = value
    return Parts(values | (slots or {}), can_be_set=True)


def _constructor_arguments(thing: Any, arguments: Any, state: Any) -> Parts | None:
    """The parts of an object that is made anew from some of its attributes."""
    own = {id(value) for value in getattr(thing, "__dict__", {}).values()}
    if state is None and all(id(argument) in own for argument in arguments):
        return Parts(dict(enumerate(arguments)), can_be_set=False)
    return None


def is_weights(thing: Any) -> bool:
    """Whether it is an array or a tensor of numbers that `write_weights` can overwrite."""
    if type(thing) is np.ndarray:
        return bool(thing.dtype.kind in "biufc" and thing.flags.writeable)
    torch = sys.modules.get("torch")
    if torch is None or type(thing) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if thing.layout is not torch.strided or thing.is_quantized or thing.is_meta:
        return False
    return 0 not in thing.stride()


def weights_layout(weights: Any) -> tuple[Any, ...]:
    """What a copy of the weights must have in common with them, for their bytes to fit."""
    return weights.shape, weights.dtype, getattr(weights, "device", None)


def weights_bytes(weights: Any) -> NDArray[np.uint8]:
    """The elements in row-major order, on the host. They are copied only if they lie otherwise."""
    if type(weights) is np.ndarray:
        return np.ascontiguousarray(weights).reshape(-1).view(np.uint8)
    flat = weights.detach().cpu().contiguous().reshape(-1)
    return flat.view(sys.modules["torch"].uint8).numpy()  # type: ignore[no-any-return]


def write_weights(weights: Any, content: NDArray[np.uint8]) -> None:
    """Overwrite the weights in place with what `weights_bytes` gave for their original."""
    if type(weights) is np.ndarray:
        weights[...] = content.view(weights.dtype).reshape(weights.shape)
        return
    torch = sys.modules["torch"]
    values = torch.from_numpy(np.require(content, requirements="W")).view(weights.dtype).reshape(weights.shape)
    with torch.no_grad():
        weights.copy_(values)
