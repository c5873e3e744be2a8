"""Pickles envs and policies so that another process gets them as they are now."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import cloudpickle
import numpy as np

from rollstore.arrays import kind_of
from rollstore.collection.envs import copying
from rollstore.policies.adapters import FunctionPolicy
from rollstore.storage.sharing import Shared, reduce_for_process

_LOADER: ContextVar[Loader] = ContextVar("loader")


class Loader:
    """Unpickles for one worker. Each of the user's random generators is made once, so it is never rewound.

    Args:
        salt: Sets this worker's generators and JAX keys apart from its siblings'. None leaves them as they were.
    """

    def __init__(self, salt: int | None) -> None:
        self._salt = salt
        self._generators: dict[int, Any] = {}
        self._loads_with_keys = 0
        self._has_key = False

    def loads(self, pickled: bytes) -> Any:
        return self.load_several(pickled, 1)[0]

    def load_several(self, pickled: bytes, count: int, find: Callable[[Any], Any] | None = None) -> list[Any]:
        """Return the values of `count` dumps of one pickler. `find` gives the object of a persistent id."""
        unpickler = _Unpickler(io.BytesIO(pickled))
        unpickler.find = find
        token = _LOADER.set(self)
        try:
            return [unpickler.load() for _ in range(count)]
        finally:
            _LOADER.reset(token)
            self._loads_with_keys += self._has_key
            self._has_key = False

    def generator(self, key: int, copy: Any) -> Any:
        if type(self._generators.get(key)) is not type(copy):
            self._generators[key] = copy if self._salt is None else copying.reseeded(copy, self._salt)
        return self._generators[key]

    def jax_key(self, key: Any) -> Any:
        """A key that arrives again, as part of a new policy, must not repeat its draws either."""
        self._has_key = True
        if self._salt is None and not self._loads_with_keys:
            return key
        entropy = [self._salt or 0, self._loads_with_keys]
        return _folded(key, int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class _Unpickler(pickle.Unpickler):
    find: Any = None

    def persistent_load(self, name: Any) -> Any:
        return self.find(name)


def _generator(key: int, pickled: bytes) -> Any:
    loader, copy = _LOADER.get(None), pickle.loads(pickled)
    return copy if loader is None else loader.generator(key, copy)


def _jax_key(pickled: bytes) -> Any:
    loader, key = _LOADER.get(None), pickle.loads(pickled)
    return key if loader is None else loader.jax_key(key)


@contextlib.contextmanager
def refusing_unpicklable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"workers get the env, the policy, the hooks and the tasks by pickling, which failed: {error}. "
            "Pass an id or a function that makes the env, or use workers=0"
        ) from error


def dumps(value: Any) -> bytes:
    """Pickle `value`, with its lambdas, closures, and the classes of scripts and notebooks."""
    file = io.BytesIO()
    with refusing_unpicklable():
        Pickler(file).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Cloudpickle's, for envs and policies.

    Attributes:
        copied_code: The `id` of each function and class that went by value, and not by name.
    """

    def __init__(self, file: io.BytesIO, modules_to_copy: Iterable[str] = ()) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.copied_code: set[int] = set()
        self._modules_to_copy = set(modules_to_copy)

    def dump(self, value: Any) -> None:
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        with contextlib.ExitStack() as self._registrations:
            super().dump(value)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Shared):
            return reduce_for_process(thing)
        if copying.is_generator(thing):
            return _generator, (id(thing), pickle.dumps(thing))
        if _is_jax_key(thing):
            return _jax_key, (pickle.dumps(thing),)
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:  # Such as `torch.ops`.
            name = next((name for name, module in list(sys.modules.items()) if module is thing), None)
            if name is not None:
                return importlib.import_module, (name,)
        if copying.is_remade(thing):
            can_pickle = functools.partial(self._can_pickle, thing)
            return copying.reduce_faithfully(thing, can_pickle)
        if "torch" in sys.modules and (reduced := self._torch.reduce(thing)) is not None:
            return reduced
        if type(thing) is FunctionPolicy:
            self._copy_module_of(thing.function)
        if isinstance(thing, (type, types.FunctionType)):
            return self._reduce_code(thing)
        return super().reducer_override(thing)

    def _copy_module_of(self, function: Any) -> None:
        """By name, a function would find a global network as its module builds it, not as it was trained."""
        module = getattr(function, "__module__", None)
        if module is None or module in self._modules_to_copy or module == "__main__":
            return
        with contextlib.suppress(TypeError, pickle.PicklingError):  # Then it does go by name.
            Pickler(io.BytesIO(), [module]).dump(function)
            self._modules_to_copy.add(module)

    def _reduce_code(self, code: Any) -> Any:
        self._copy_if_not_importable(str(code.__module__).partition(".")[0])
        if isinstance(code, types.FunctionType) and code.__module__ in self._modules_to_copy:
            reduced = super().reducer_override(_nameless(code))
        else:
            reduced = super().reducer_override(code)
        if reduced is not NotImplemented and code.__module__ != "builtins":
            self.copied_code.add(id(code))
        return reduced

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


def _is_jax_key(thing: Any) -> bool:
    """A key of `jax.random.key`, or the two words that `jax.random.PRNGKey` gives."""
    if kind_of(thing) != "jax":
        return False
    jax = sys.modules["jax"]
    is_typed = jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key)
    return bool(is_typed or (thing.dtype == np.uint32 and thing.shape == (2,)))


def _folded(keys: Any, salt: int) -> Any:
    jax = sys.modules["jax"]
    if keys.ndim and jax.dtypes.issubdtype(keys.dtype, jax.dtypes.prng_key):
        return jax.vmap(lambda key: _folded(key, salt))(keys)
    return jax.random.fold_in(keys, np.uint32(salt))


def _nameless(function: types.FunctionType) -> types.FunctionType:
    """Return a twin that cannot be found under its name, and so is pickled with its code and the globals it uses."""
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
