"""Turns whatever the user passed as `env` into envs, in the process that will step them."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.copying import copy_env
from rollstore.collection.envs.single import SingleEnvs
from rollstore.collection.envs.status import FIRST_ENV, NUM_ENVS, WorkerStatus
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.envs.vector_kinds import describe_vector, is_envpool, is_vector
from rollstore.collection.options import Options


@dataclass(frozen=True)
class EnvSource:
    """How one worker gets its envs.

    Attributes:
        recipe: An id, a spec, a function or an env; or a list of them, one for each env.
        count: The number of envs, or None for as many as one use of the recipe gives.
        first: The number of its first env in the run, or None if all workers have equally many.
    """

    recipe: Any
    count: int | None
    kwargs: Mapping[str, Any]
    first: int | None = None

    def open(
        self, worker: int, is_repeat: bool, status: WorkerStatus, options: Options, rng: np.random.Generator
    ) -> Envs:
        """Make a worker's envs, which will show where they are in `status`. If that fails, those made are closed.

        Args:
            is_repeat: Another worker, or an earlier run into the same dataset, uses the recipe too.
        """
        owned: list[Any] = []
        try:
            envs = self.recipe if isinstance(self.recipe, Envs) else self._open(owned, is_repeat, options, rng)
        except BaseException:
            for env in owned:
                with contextlib.suppress(Exception):
                    env.close()
            raise
        envs.status = status
        status[FIRST_ENV], status[NUM_ENVS] = (
            worker * envs.num_envs if self.first is None else self.first,
            envs.num_envs,
        )
        return envs

    def _open(self, owned: list[Any], is_repeat: bool, options: Options, rng: np.random.Generator) -> Envs:
        def make(recipe: Any, *, again: bool = False) -> Any:
            if _is_env(recipe) and not again:
                return recipe
            seed = int(rng.integers(1 << 30))
            if _is_env(recipe):
                owned.append(copy_env(recipe, seed))
            else:
                owned.append(
                    _make(recipe, {**self.kwargs, "seed": seed} if _wants_seed(recipe, self.kwargs) else self.kwargs)
                )
            return owned[-1]

        if isinstance(self.recipe, list):
            envs = [make(recipe) for recipe in self.recipe]
        elif is_vector(first := make(self.recipe)):
            if self.count not in (None, n := describe_vector(first)[0]):
                raise ValueError(f"num_envs: expected {self.count} envs here, but the vector env has {n}")
            if type(first) is gymnasium.vector.SyncVectorEnv:
                return SingleEnvs(first.envs, owned, options.arrays)
            if is_repeat:
                self.check_repeatable(first)
            return VectorEnvs(first, options.autoreset, options.arrays, owned=bool(owned))
        else:
            envs = [first, *(make(self.recipe, again=True) for _ in range((self.count or 1) - 1))]
        if len({id(env) for env in envs}) < len(envs):
            raise ValueError("env: expected a separate env for each of num_envs, got the same object more than once")
        if any(is_vector(env) for env in envs):
            raise ValueError("env: expected single envs in a list, got a vector env")

        def remake(number: int) -> Any:
            recipe = self.recipe[number] if isinstance(self.recipe, list) else self.recipe
            return None if _is_env(recipe) else make(recipe)

        return SingleEnvs(envs, owned, options.arrays, remake)

    def check_repeatable(self, pool: Any) -> None:
        """Raise if the recipe gave an EnvPool, unless each one that it gives has a seed of its own."""
        if not is_envpool(pool):
            return
        is_made_here = not _is_env(self.recipe)
        if is_made_here and _wants_seed(self.recipe, self.kwargs):
            return
        if is_made_here:
            with contextlib.closing(_make(self.recipe, self.kwargs)) as other:
                if other.unwrapped.config["seed"] != pool.unwrapped.config["seed"]:
                    return
        raise ValueError(
            "env: EnvPool is seeded when it is made, so workers and resumed runs would repeat episodes. "
            "Pass a function that takes a seed: lambda seed: envpool.make(..., seed=seed)"
        )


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
        sources.append(EnvSource(env[first : first + count] if isinstance(env, list) else env, count, kwargs, first))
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
