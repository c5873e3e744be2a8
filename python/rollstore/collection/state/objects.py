"""What kinds of Python objects there are to a state, and how to reach their attributes without running their code."""

from __future__ import annotations

import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import pathlib
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# The native classes that an object may derive from, by the kind of its node. Subclasses come first.
BASES: dict[str, Any] = {
    "ordered dict": collections.OrderedDict,
    "default dict": collections.defaultdict,
    "dict": dict,
    "list": list,
    "deque": collections.deque,
    "set": set,
    "namespace": types.SimpleNamespace,
    "object": object,
}
DICTS = ("ordered dict", "default dict", "dict")
SEQUENCES = ("list", "deque", "set")
# Calling one of these with any plain arguments only makes a value.
VALUES = (
    *(tuple, frozenset, complex, range, slice, itertools.count, decimal.Decimal, fractions.Fraction, np.dtype),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(pathlib.PurePath, pathlib.Path, type(pathlib.Path()), np.str_),
)
# Their objects are written in Python, but have native parts that only their own pickling knows.
_PICKLED_PACKAGES = ("numpy", "pandas", "scipy", "PIL", "jax", "jaxlib", "threading", "multiprocessing", "random")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"), "<frozen ")


def package_of(thing: Any) -> str:
    if isinstance(thing, types.ModuleType):
        return thing.__name__.partition(".")[0]
    named = thing if isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType) else type(thing)
    return str(named.__module__ or type(getattr(thing, "__self__", None)).__module__).partition(".")[0]


def name_of(thing: Any) -> str:
    """The full name of a module, a class or a function."""
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    if isinstance(thing, np.ufunc):
        return f"numpy.{thing.__name__}"
    return f"{thing.__module__}.{thing.__qualname__}"


def last_name(name: str) -> str:
    """A class stays the same when its script is imported, or moved."""
    return name.rpartition(".")[2]


def code_name(code: types.CodeType) -> str:
    """A function's name. Lambdas have none, and are told apart by the names and the numbers that they use."""
    if code.co_name != "<lambda>":
        return code.co_name
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    return f"<lambda {zlib.crc32(repr((code.co_names, code.co_freevars, numbers)).encode()):08x}>"


def is_installed(function: types.FunctionType) -> bool:
    return any(folder in function.__code__.co_filename for folder in _LIBRARY_FOLDERS)


def is_env(thing: Any) -> bool:
    return hasattr(type(thing), "step") and hasattr(type(thing), "reset")


def is_store(thing: Any) -> bool:
    """Whether it is a buffer, a dataset, a sampler or the like. They have states of their own."""
    return type(thing).__module__.startswith(("rollstore.storage.", "rollstore.sampling.", "rollstore._core"))


def is_mujoco(thing: Any) -> bool:
    mujoco = sys.modules.get("mujoco")
    return mujoco is not None and type(thing) in (mujoco.MjModel, mujoco.MjData)


@functools.lru_cache(maxsize=1024)
def base_of(cls: type) -> str | None:
    """The key in `BASES` of a class whose objects are only attributes and items, or None if they have native parts."""
    if package_of(cls) in _PICKLED_PACKAGES:
        return None
    native = next(base for base in cls.__mro__ if _is_native(base))
    return next((kind for kind, base in BASES.items() if base is native), None)


def class_of(thing: object) -> type:
    """As `type`, whose result for a value of unknown type mypy does not take to be hashable."""
    return type(thing)


def _is_native(cls: type) -> bool:
    if cls.__module__ == "typing":
        return False
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE:
        return True
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, Any]:
    bases = [base for base in cls.__mro__ if not _is_native(base) or base is collections.defaultdict]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if isinstance(member, types.MemberDescriptorType)}


def _own_dict(thing: Any) -> dict[str, Any] | None:
    try:
        own: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return own


def attributes_of(thing: Any) -> dict[str, Any]:
    """An object's own attributes, with those in its slots."""
    found = dict(_own_dict(thing) or {})
    for name, slot in _slots(class_of(thing)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(thing)
    return found


def set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    """Give an object these attributes, and no others."""
    slots, own = _slots(class_of(thing)), _own_dict(thing)
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(thing, attributes[name])
        else:
            with contextlib.suppress(AttributeError):
                slot.__delete__(thing)
    if own is not None:
        for name in own.keys() - attributes.keys():
            del own[name]
        own.update({name: value for name, value in attributes.items() if name not in slots})


def items_of(thing: Any, kind: str) -> list[Any]:
    """A container's items. A dict's are pairs."""
    if kind in DICTS:
        return list(BASES[kind].items(thing))
    if kind == "set":
        return members_of(set.__iter__(thing))
    return list(BASES[kind].__iter__(thing)) if kind in SEQUENCES else []


def members_of(members: Iterable[Any]) -> list[Any]:
    """A set's members, in an order that its copy gives too if they are plain values. Its own depends on its history."""
    found = list(members)
    if all(map(_is_plain, found)):
        found.sort(key=repr)
    return found


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | bytes | enum.Enum | np.generic | None)


def set_items(thing: Any, kind: str, items: list[Any]) -> None:
    base = BASES[kind]
    if kind in DICTS:
        base.clear(thing)
        for key, value in items:
            base.__setitem__(thing, key, value)
    elif kind in SEQUENCES:
        base.clear(thing)
        (base.update if kind == "set" else base.extend)(thing, items)


def contents_of(cell: types.CellType) -> list[Any]:
    """A closure's variable, or nothing if it has no value yet."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def function_attributes(function: types.FunctionType) -> dict[str, Any]:
    return {**vars(function), "__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}


def plain(nested: Any) -> Any:
    """Numbers and text in nested containers, with lists for the tuples and the arrays."""
    if isinstance(nested, Mapping):
        return {key: plain(value) for key, value in nested.items()}
    if isinstance(nested, list | tuple | np.ndarray):
        return [plain(value) for value in nested]
    return nested.item() if isinstance(nested, np.generic) else nested


def torch() -> Any:
    """For a state that has something of torch's in it."""
    import torch

    return torch
