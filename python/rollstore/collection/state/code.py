"""What the code of some live objects can reach, found by reading it."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import itertools
import pathlib
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstore.collection.state import generators, objects
from rollstore.collection.state.graph import Graph, nested_code, paths, pickled
from rollstore.collection.state.objects import BASES, last_name, name_of, package_of

# Their code works on its arguments alone, so it is not read further.
_SELF_CONTAINED = {
    *("numpy", "scipy", "pandas", "torch", "tensordict", "jax", "jaxlib", "flax", "chex", "numba", "networkx"),
    *("cv2", "PIL", "pygame", "typing_extensions", "_pytest", "rollstore"),
    *("gymnasium", "gym", "stable_baselines3", "pettingzoo", "mujoco", "ale_py", "brax", "gymnax"),
}
# The standard library's ways out of the process.
_WAYS_OUT = {
    *("os", "posix", "nt", "io", "_io", "shutil", "tempfile", "sqlite3", "_sqlite3", "shelve", "dbm", "mmap"),
    *("socket", "_socket", "ssl", "http", "urllib", "xmlrpc", "asyncio", "select"),
    *(
        "subprocess",
        "multiprocessing",
        "concurrent",
        "threading",
        "_thread",
        "signal",
        "ctypes",
        "_ctypes",
        "importlib",
    ),
}
_WRITERS = {
    *("write_text", "write_bytes", "unlink", "mkdir"),
    *("savez", "savez_compressed", "savetxt", "tofile", "to_csv", "imwrite", "savefig"),
}
# These say how an env was made, or is to be shown. They stay as the loading program has them.
DESCRIPTIONS = {
    *("spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "env_fns", "class_attributes"),
    *("metadata", "_metadata", "render_mode", "fullpath"),
}
GLOBAL = "the global "
_RECORDERS = ("Recorder", "RecordVideo", "VecVideoRecorder", "HumanRendering")
_ENTRIES = (
    *("step", "reset", "forward", "__call__", "__getattr__", "__setattr__", "__getitem__", "__setitem__"),
    *("__iter__", "__next__", "__len__", "__eq__", "__hash__", "__enter__", "__exit__", "action_masks"),
)
_NOT_IN_A_STEP = frozenset(["__init__", "render", "close"])
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_MUTABLE = (*BASES, "array", "object array", "generator")
_PLAIN_CLASSES = (bool, int, float, str, *BASES.values(), *objects.VALUES, *np.sctypeDict.values())


class Code:
    """Follows the methods that `step`, `reset` and a call of these objects can run, by the names in them.

    A state may make only what is found here, which the live program could have made itself.

    Attributes:
        outside: The globals and the classes' attributes that this code uses.
        shared: Their mutable objects, by name.
        variables: Each one's module's dict or class, and its name there.
        escapes: Why a step may have effects that no copy of the objects contains.
        assigned: The names of the attributes that any method but a constructor sets.
        draws_from: The keys in `generators.of_process` of the generators that it uses.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.escapes: list[str] = []
        self.assigned: set[str] = set()
        self.draws_from: set[str] = set()
        self.variables: list[tuple[Any, str]] = []
        self._named: dict[str, Any] = {name_of(cls): cls for cls in _PLAIN_CLASSES}
        self._functions: dict[str, dict[types.CodeType, dict[str, Any]]] = {}
        self._classes: dict[type, None] = {}
        self._reached = set(_ENTRIES)
        self._data: dict[str, Any] = {}
        self._followed: set[types.FunctionType] = set()
        held = Graph(roots, keeps=is_description)
        self._hold(held)
        # A script's lambda may use the env through a global. The env is no less a part of the state for that.
        envs = {id(thing): "env" for thing in held.objects if objects.is_env(thing)}
        self.outside = Graph([])
        known = None
        while known != self._sizes():
            known = self._sizes()
            for cls in list(self._classes):
                self._follow_members(cls)
            self.outside = Graph(list(self._data.values()), names=envs, keeps=is_description)
            self._hold(self.outside)
        self.shared = paths(self.outside, [f"{GLOBAL}{name}" for name in self._data], _MUTABLE)
        self._check_outside()

    def names(self) -> dict[int, str]:
        """What a `Graph` takes, so that an object which a module or a class holds stays that object."""
        return {id(thing): name for name, thing in self.shared.items()}

    def find(self, name: str) -> Any:
        """The object of this name, if the live code has it. Raises KeyError otherwise."""
        for table in (self._named, self.shared):
            if name in table:
                return table[name]
        module, _, last = name.rpartition(".")
        if module.startswith("gymnasium.spaces") or (
            package_of_name(module) not in _SELF_CONTAINED and any(cls.__module__ == module for cls in self._classes)
        ):
            found = getattr(sys.modules.get(module), "__dict__", {}).get(last)
            if isinstance(found, type) and name_of(found) == name and not _is_library(found, but="gymnasium"):
                return found
        moved = [cls for cls in self._classes if cls.__name__ == last_name(name)]
        if len(moved) != 1:
            raise KeyError(name)
        return moved[0]

    def function(self, name: str) -> tuple[types.CodeType, dict[str, Any]]:
        """The code and the globals of the one function of this name. Raises KeyError if there is not exactly one."""
        if len(self._functions.get(name, ())) != 1:
            raise KeyError(name)
        return next(iter(self._functions[name].items()))

    def _sizes(self) -> list[int]:
        return [len(found) for found in (self._classes, self._followed, self._reached, self._data)]

    def _hold(self, graph: Graph) -> None:
        for node, thing in zip(graph.nodes, graph.objects, strict=True):
            if node["kind"] == "name" and not objects.is_env(thing):
                self._named.setdefault(node["name"], thing)
                self._use(thing)
            elif node["kind"] == "function":
                self._follow(thing, is_held=True)
            elif node["kind"] == "method":
                self._reached.add(node["name"])
            elif objects.is_store(thing):
                if type(thing).__name__ != "Dataset":
                    self.escapes.append(f"it holds a {type(thing).__name__}")
            elif node["kind"] == "live" and hasattr(thing, "__wrapped__"):
                self._use(thing.__wrapped__)
            elif node["kind"] == "pickle" and not _is_library(thing):
                self.escapes.append(f"it holds a {node['class']}")
            elif "class" in node or node["kind"] == "object":
                self._add_class(type(thing))
            if isinstance(thing, pathlib.Path) and "open" in self._reached:
                self.escapes.append("it opens a path")

    def _add_class(self, cls: type) -> None:
        if cls in self._classes:
            return
        self._classes[cls] = None
        self._named.setdefault(name_of(cls), cls)
        for base in cls.__mro__:
            if (base.__name__ in _RECORDERS and _is_library(base)) or package_of(base) in _WAYS_OUT:
                self.escapes.append(f"it has a {base.__name__}")
            members = [member for name, member in vars(base).items() if name != "__init__"]
            for function in itertools.chain.from_iterable(map(_functions_in, members)):
                self.assigned |= _read(function.__code__).attributes_set

    def _follow_members(self, cls: type) -> None:
        for base in cls.__mro__:
            members = vars(base)
            for name in sorted(self._reached & members.keys()):
                functions = _functions_in(members[name])
                for function in functions:
                    self._follow(function)
                if not functions and not _is_library(base) and not hasattr(members[name], "__get__"):
                    self.variables += [(cls, name), (base, name)]
                    self._use_variable(f"{base.__name__}.{name}", members[name])

    def _follow(self, function: types.FunctionType, *, is_held: bool = False) -> None:
        """The closure of a function that an object holds is a part of that object, and any other is outside."""
        # There is no end to the code of a package that talks to the world, and no need to read it all.
        if function in self._followed or (self.escapes and objects.is_installed(function) and not is_held):
            return
        self._followed.add(function)
        is_library = _is_library(function)
        for code in nested_code(function.__code__):
            self._functions.setdefault(objects.code_name(code), {}).setdefault(code, function.__globals__)
            self._reached.update(set(code.co_names) - _NOT_IN_A_STEP)
            if is_library:
                continue
            uses = _read(code)
            self.escapes += [f"{code.co_name} calls {name}" for name in code.co_names if name in _WRITERS]
            self.escapes += [f"{code.co_name} sets {name}" for name in uses.globals_set]
            for module in uses.imports:
                if package_of_name(module) in _WAYS_OUT or not _is_library_name(package_of_name(module)):
                    self.escapes.append(f"{code.co_name} imports {module}")
            for chain in uses.chains:
                self._use_global(function.__globals__, chain)
        if not (is_library or is_held):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if name != "__class__":
                    self._data.setdefault(f"{function.__name__}.{name}", cell)

    def _use_global(self, namespace: dict[str, Any], chain: Sequence[str]) -> None:
        """`chain` is a global's name, and those of the attributes that are read from it."""
        name, *rest = chain
        if name not in namespace:
            self.variables.append((namespace, name))
            if name in ("open", "input"):
                self.escapes.append(f"it calls {name}")
            elif isinstance(getattr(builtins, name, None), type) and name not in ("type", "super"):
                self._named.setdefault(f"builtins.{name}", getattr(builtins, name))
            return
        value, module = namespace[name], str(namespace.get("__name__"))
        if isinstance(value, types.ModuleType) and rest:
            if rest[0] == "save" and _is_library(value):
                self.escapes.append(f"it calls {value.__name__}.save")
            if rest[0] in vars(value):
                self._use_global(vars(value), rest)
                return
        if _is_library_name(package_of_name(module)):
            self._use(value)
        else:
            self.variables.append((namespace, name))
            self._use_variable(f"{last_name(module)}.{name}", value)

    def _use_variable(self, name: str, value: Any) -> None:
        if isinstance(value, type | types.ModuleType | types.FunctionType | types.BuiltinFunctionType):
            self._use(value)
        else:
            self._data.setdefault(name, value)

    def _use(self, thing: Any) -> None:
        """Note a module, a class or a function that the code names."""
        for key, generator in generators.of_process().items():
            if getattr(thing, "__self__", None) is generator:
                self.draws_from.add(key)
        if package_of(thing) in _WAYS_OUT and (callable(thing) or isinstance(thing, types.ModuleType)):
            self.escapes.append(f"it uses {package_of(thing)}")
        elif isinstance(thing, types.FunctionType):
            if not _is_library(thing):
                self._named.setdefault(name_of(thing), thing)
                self._follow(thing)
        elif isinstance(thing, type):
            self._use_class(thing)
        elif isinstance(thing, np.ufunc):
            self._named.setdefault(name_of(thing), thing)
        elif not _is_library(thing):
            self.escapes.append(f"it uses {package_of(thing)}, whose code cannot be read")

    def _use_class(self, cls: type) -> None:
        if _is_library(cls, but="gymnasium"):
            return
        self._add_class(cls)
        is_value = issubclass(cls, tuple | enum.Enum | BaseException)
        if objects.base_of(cls) is None and not (is_value or _is_library(cls)):
            self.escapes.append(f"it uses {name_of(cls)}, whose code cannot be read")
        if hasattr(cls, "step") and hasattr(cls, "reset"):  # An env names its class for its attributes.
            return
        for base in cls.__mro__:
            for name in _CONSTRUCTORS:
                for function in _functions_in(vars(base).get(name)):
                    self._follow(function)

    def _check_outside(self) -> None:
        for node, thing in zip(self.outside.nodes, self.outside.objects, strict=True):
            is_moving = node["kind"] == "mujoco" or isinstance(thing, Iterator)
            if is_moving or (node["kind"] == "pickle" and pickled(thing) is None):
                self.escapes.append(f"it uses a global {type(thing).__name__}")
        for cls in self._classes:
            if any("__del__" in vars(base) and not _is_library(base) for base in cls.__mro__):
                self.escapes.append(f"{cls.__name__} releases something in __del__")


def is_description(holder: Any, name: str, value: Any) -> bool:
    return name in DESCRIPTIONS and objects.is_env(holder)


def package_of_name(name: str) -> str:
    return name.partition(".")[0]


def _is_library_name(package: str) -> bool:
    return package in _SELF_CONTAINED or (package in sys.stdlib_module_names and package != "__main__")


def _is_library(thing: Any, but: str | None = None) -> bool:
    return package_of(thing) != but and _is_library_name(package_of(thing))


def _functions_in(member: Any) -> list[types.FunctionType]:
    """The functions behind a method, a property or the like."""
    if isinstance(member, types.FunctionType):
        return [member, *_functions_in(vars(member).get("__wrapped__"))]
    if isinstance(member, property):
        return _functions_in(member.fget) + _functions_in(member.fset)
    if isinstance(member, functools.cached_property):
        return _functions_in(member.func)
    if hasattr(type(member), "__get__") and hasattr(member, "__wrapped__"):
        return _functions_in(member.__wrapped__)
    return []


class _Uses(NamedTuple):
    """What some code does.

    Attributes:
        chains: The globals that it uses, each with the attributes that it reads from it.
        attributes_set: The names of the attributes that it sets.
        globals_set: The globals that it sets, or sets an attribute of.
    """

    chains: list[list[str]]
    imports: list[str]
    attributes_set: set[str]
    globals_set: list[str]


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> _Uses:
    uses, is_in_chain = _Uses([], [], set(), []), False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            uses.chains.append([step.argval])
            is_in_chain = True
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and is_in_chain:
            uses.chains[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            is_in_chain = False
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") and is_in_chain:
            uses.globals_set.append(".".join(uses.chains[-1]))
            is_in_chain = False
        if step.opname == "IMPORT_NAME":
            uses.imports.append(step.argval)
        elif step.opname == "STORE_ATTR":
            uses.attributes_set.add(step.argval)
    return uses
