"""Pickles envs and policies so that another process gets them as they are now."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import pickle
import sys
import types
from contextvars import ContextVar
from typing import Any

import cloudpickle

from rollstore.collection.envs import copying
from rollstore.collection.workers.shared_views import SharedViews
from rollstore.policies.adapters import FunctionPolicy

_LOADER: ContextVar[Loader] = ContextVar("loader")


class Loader:
    """Unpickles for one worker. Each of the user's random generators is made once, so it is never rewound.

    Args:
        salt: Sets this worker's generators apart from its siblings'. None leaves them as they were pickled.
    """

    def __init__(self, salt: int | None) -> None:
        self._salt = salt
        self._generators: dict[int, Any] = {}

    def loads(self, pickled: bytes) -> Any:
        token = _LOADER.set(self)
        try:
            return pickle.loads(pickled)
        finally:
            _LOADER.reset(token)

    def generator(self, key: int, copy: Any) -> Any:
        if type(self._generators.get(key)) is not type(copy):
            self._generators[key] = copy if self._salt is None else copying.reseeded(copy, self._salt)
        return self._generators[key]


def _generator(key: int, pickled: bytes) -> Any:
    loader, copy = _LOADER.get(None), pickle.loads(pickled)
    return copy if loader is None else loader.generator(key, copy)


def dumps(value: Any) -> bytes:
    """Pickle `value`, with its lambdas, closures, and the classes of scripts and notebooks."""
    try:
        return _dumps(value)
    except Exception as error:
        raise TypeError(
            f"workers get the env, the policy, the hooks and the tasks by pickling, which failed: {error}. "
            "Pass an id or a function that makes the env, or use workers=0"
        ) from error


def dumps_faithfully(value: Any) -> bytes:
    """As `dumps`, but it raises if any part of an env would be made anew."""
    views = SharedViews()
    while True:
        with contextlib.ExitStack() as registrations:
            pickler = _Pickler(file := io.BytesIO(), None, registrations)
            pickler.views = views
            pickler.dump(value)
        if not views.resolve():
            return file.getvalue()


def _dumps(value: Any, module_to_copy: str | None = None) -> bytes:
    file = io.BytesIO()
    with contextlib.ExitStack() as registrations:
        _Pickler(file, module_to_copy, registrations).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    views: SharedViews | None = None  # Only for a faithful copy.

    def __init__(self, file: io.BytesIO, module_to_copy: str | None, registrations: contextlib.ExitStack) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._module_to_copy, self._registrations = module_to_copy, registrations
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, thing: Any) -> Any:
        if self.views is not None and (view := self.views.reduce(thing)) is not None:
            return view
        if copying.is_generator(thing):
            return _generator, (id(thing), pickle.dumps(thing))
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:  # Such as `torch.ops`.
            name = next((name for name, module in list(sys.modules.items()) if module is thing), None)
            if name is not None:
                return importlib.import_module, (name,)
        if copying.is_remade(thing):
            can_pickle = functools.partial(self._can_pickle, thing)
            return copying.reduce_faithfully(thing, can_pickle, strict=self.views is not None)
        if "torch" in sys.modules and (reduced := self._torch.reduce(thing)) is not None:
            return reduced
        if type(thing) is FunctionPolicy and self._module_to_copy is None:
            # By name, a function would find a global network as its module builds it, not as it was trained.
            # One whose globals cannot be pickled does go by name.
            with contextlib.suppress(TypeError, pickle.PicklingError):
                return pickle.loads, (_dumps(thing, getattr(thing.function, "__module__", None) or ""),)
        if isinstance(thing, (type, types.FunctionType)):
            self._copy_if_not_importable(str(thing.__module__).partition(".")[0])
            if isinstance(thing, types.FunctionType) and thing.__module__ == self._module_to_copy:
                thing = _nameless(thing)
        return super().reducer_override(thing)

    @functools.cached_property
    def _torch(self) -> Any:
        from rollstore.policies.pickling import TorchReducer

        return TorchReducer()

    def _can_pickle(self, owner: Any, value: Any) -> bool:
        trial = cloudpickle.CloudPickler(io.BytesIO())
        trial.persistent_id = lambda thing: "owner" if thing is owner else None
        try:
            trial.dump(value)
        except Exception:
            return False
        return True

    def _copy_if_not_importable(self, name: str) -> None:
        """A module that was loaded straight from a file, as plugins and tests are, has to travel by value."""
        if name in self._seen or name not in sys.modules:
            return
        self._seen.add(name)
        if name in sys.stdlib_module_names or any(finder.find_spec(name, None) for finder in sys.meta_path):
            return
        cloudpickle.register_pickle_by_value(sys.modules[name])
        self._registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])


def _nameless(function: types.FunctionType) -> types.FunctionType:
    """Return a twin that cannot be found under its name, and so is pickled with its code and the globals it uses."""
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
