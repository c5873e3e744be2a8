"""Turns whatever the user passed as `env` into envs, in the process that will step them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollstore.collection.envs import families
from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.copying import copy_env
from rollstore.collection.envs.families import is_vector
from rollstore.collection.envs.families.sb3 import to_drive
from rollstore.collection.envs.status import FIRST_ENV, NUM_ENVS, WorkerStatus
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.options import Options
from rollstore.interrupts import interruptible


@dataclass(frozen=True)
class EnvSource:
    """How one worker gets its envs.

    Attributes:
        recipe: An id, a spec, a function or an env; or a list of them, one for each env.
        count: The number of envs, or None for as many as one use of the recipe gives.
        first: The number of its first env in the run, or None if all workers have equally many.
        total: The number of envs of all workers, or None likewise.
    """

    recipe: Any
    count: int | None
    kwargs: Mapping[str, Any]
    first: int | None = None
    total: int | None = None

    def open(
        self, worker: int, is_repeat: bool, status: WorkerStatus, options: Options, rng: np.random.Generator
    ) -> Envs:
        """Make a worker's envs, which will show where they are in `status`. If that fails, those made are closed.

        Args:
            is_repeat: Another worker, or an earlier run into the same dataset, uses the recipe too.
        """
        maker = _Maker(self, rng)
        try:
            envs = self.recipe if isinstance(self.recipe, Envs) else maker.adapter(options, is_repeat)
        except BaseException:
            for env in maker.made:
                with contextlib.suppress(Exception):
                    env.close()
            raise
        envs.status = status
        status[FIRST_ENV] = worker * envs.num_envs if self.first is None else self.first
        status[NUM_ENVS] = envs.num_envs
        return envs

    def check_repeats(self, envs: Envs) -> None:
        """Raise if another use of the recipe would give the same episodes as these envs."""
        if not isinstance(envs, VectorEnvs):
            return
        if _is_env(self.recipe) or isinstance(self.recipe, Envs):
            envs.check_repeats(None)
        elif not _wants_seed(self.recipe, self.kwargs):
            envs.check_repeats(functools.partial(_make, self.recipe, self.kwargs))


class _Maker:
    """Makes the envs of a source, each with a seed from `rng`."""

    def __init__(self, source: EnvSource, rng: np.random.Generator) -> None:
        self._source, self._rng = source, rng
        self.made: list[Any] = []

    @interruptible
    def adapter(self, options: Options, is_repeat: bool) -> Envs:
        recipe = self._source.recipe
        if isinstance(recipe, list):
            return self._single_envs([self._object_of(own) for own in recipe], options)
        first = self._object_of(recipe)
        if is_vector(first):
            return self._vector_env(first, options, is_repeat)
        others = [self._new(recipe) for _ in range((self._source.count or 1) - 1)]
        return self._single_envs([first, *others], options)

    def _single_envs(self, envs: list[Any], options: Options) -> Envs:
        if len({id(env) for env in envs}) < len(envs):
            raise ValueError("env: expected a separate env for each of num_envs, got the same object more than once")
        if any(map(is_vector, envs)):
            raise ValueError("env: expected single envs in a list, got a vector env")
        return families.adapt(Supply(envs, self.made, self._remake), options.arrays, None)

    def _vector_env(self, env: Any, options: Options, is_repeat: bool) -> Envs:
        source = self._source
        if type(env) is gymnasium.vector.SyncVectorEnv:
            supply = Supply(env.envs, self.made, functools.partial(_remake_in, env))
            envs = families.adapt(supply, options.arrays, None)
        else:
            envs = families.adapt(Supply([to_drive(env)], self.made, self._remake), options.arrays, options.autoreset)
        if source.count not in (None, envs.num_envs):
            raise ValueError(f"num_envs: expected {source.count} envs here, but the vector env has {envs.num_envs}")
        if is_repeat:
            source.check_repeats(envs)
        return envs

    def _object_of(self, recipe: Any) -> Any:
        return recipe if _is_env(recipe) else self._new(recipe)

    def _new(self, recipe: Any) -> Any:
        seed, kwargs = int(self._rng.integers(1 << 30)), self._source.kwargs
        if _is_env(recipe):
            env = copy_env(recipe, seed)
        elif _wants_seed(recipe, kwargs):
            env = _make(recipe, {**kwargs, "seed": seed})
        else:
            env = _make(recipe, kwargs)
        self.made.append(env)
        return env

    def _remake(self, position: int) -> Any:
        recipe = self._source.recipe
        if isinstance(recipe, list):
            recipe = recipe[position]
        if _is_env(recipe):
            return None
        self._new(recipe)
        return to_drive(self.made.pop())


def _remake_in(env: Any, position: int) -> Any:
    return env.env_fns[position]()


def divide(
    env: Any, num_envs: int | None, parts: int, kwargs: Mapping[str, Any], by_default: int | None = None
) -> list[EnvSource]:
    """Deal the envs out to `parts` workers. `by_default` is their number if nothing else gives one."""
    if type(env) is gymnasium.vector.SyncVectorEnv:
        env = env.envs
    if isinstance(env, (list, tuple)):
        if not env or num_envs not in (None, len(env)):
            raise ValueError(f"num_envs: expected {num_envs or 'some'} envs, but env has {len(env)}")
        env, num_envs = [_resolve(recipe, kwargs) for recipe in env], len(env)
    elif isinstance(env, Envs) or (_is_env(env) and is_vector(env)):
        if parts > 1:
            raise ValueError("env: a vector env cannot be divided among workers; pass a function that makes one")
    else:
        num_envs = num_envs or by_default
        env = _resolve(env, kwargs)
    if num_envs is None:
        return [EnvSource(env, None, kwargs)] * parts
    if num_envs < parts:
        raise ValueError(f"num_envs: expected at least one env for each of {parts} workers, got {num_envs}")
    sources: list[EnvSource] = []
    first = 0
    for part in range(parts):
        count = len(range(part, num_envs, parts))
        recipe = env[first : first + count] if isinstance(env, list) else env
        sources.append(EnvSource(recipe, count, kwargs, first, num_envs))
        first += count
    return sources


def _is_env(thing: Any) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "step") and hasattr(thing, "reset")


def _resolve(recipe: Any, kwargs: Mapping[str, Any]) -> Any:
    """Check a recipe, and replace an id by its spec, since a worker may not have seen the registration."""
    if isinstance(recipe, str):
        _import_family(recipe)
        if ":" in recipe or _is_safety(recipe) or not recipe.rpartition("-v")[2].isdigit():
            return recipe
        return gymnasium.spec(recipe)
    if _is_env(recipe):
        if kwargs:
            raise ValueError("env_kwargs: expected env to be an id or a function, got an env that is already made")
    elif not (callable(recipe) or isinstance(recipe, EnvSpec)):
        raise TypeError(f"env: expected an id, an env or a function that makes one, got {type(recipe).__name__}")
    return recipe


def _import_family(name: str) -> None:
    """Import the package that registers this id, for the families whose users expect the id to be enough."""
    if name in gymnasium.registry or ":" in name:
        return
    package = "ale_py" if name.startswith("ALE/") or "NoFrameskip-v" in name else None
    if name.startswith("Safety"):
        package = "safety_gymnasium"
    if package:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"env: {name} needs a package: pip install {package.replace('_', '-')}"
            ) from error


def _is_safety(name: str) -> bool:
    """Gymnasium's own wrappers fail on a six-value step, so such ids are made by their package."""
    entry_point = getattr(gymnasium.registry.get(name), "entry_point", None)
    return isinstance(entry_point, str) and entry_point.startswith("safety_gymnasium") and "Gymnasium" not in name


def _wants_seed(recipe: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a function with a parameter `seed` for which there is no value yet."""
    if isinstance(recipe, (str, EnvSpec)) or "seed" in kwargs:
        return False
    try:
        seed = inspect.signature(recipe).parameters.get("seed")
    except (TypeError, ValueError):  # It is native, and has no signature.
        return False
    return seed is not None and seed.default in (seed.empty, None) and seed.kind is not seed.POSITIONAL_ONLY


def _make(recipe: Any, kwargs: Mapping[str, Any]) -> Any:
    if isinstance(recipe, str):
        _import_family(recipe)
        if _is_safety(recipe):
            return importlib.import_module("safety_gymnasium").make(recipe, **kwargs)
    if isinstance(recipe, (str, EnvSpec)):
        # The loop checks every step itself.
        return gymnasium.make(recipe, **{"disable_env_checker": True, **kwargs})
    env = recipe(**kwargs)
    if not _is_env(env):
        raise TypeError(f"env: expected the function to return an env, got {type(env).__name__}")
    return env


def describe(spec: Any) -> dict[str, Any]:
    """Return the metadata of an env with this spec. A spec that holds code has no JSON form."""
    text = None
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        text = spec.to_json()
    name = getattr(spec, "id", None)
    return {"id": name if isinstance(name, str) else None, "spec": json.loads(text) if text else None}
