"""Gives envs written for the old `gym` package the spaces and the `reset` of Gymnasium."""

from __future__ import annotations

import inspect
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

Reset = Callable[[int | None, Any], tuple[Any, dict[str, Any]]]


def current_space(space: Any) -> Any:
    """Gymnasium's equal of a space of old Gym or mjlab, and Text for another of strings, such as MiniGrid's mission.

    Anything else comes back as it is.
    """
    if getattr(getattr(space, "dtype", None), "kind", None) == "U" and not isinstance(space, spaces.Text):
        return spaces.Text(1 << 10, min_length=0, charset=string.printable)
    if isinstance(space, Space) and type(space) not in (spaces.Dict, spaces.Tuple):
        return space
    match type(space).__name__:
        case "Box":
            low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
            return spaces.Box(low, high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec, dtype=space.dtype)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict([(key, current_space(part)) for key, part in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple([current_space(part) for part in space.spaces])
    return space


def split_reset(result: Any, space: Any) -> tuple[Any, dict[str, Any]]:
    """Return ``(obs, info)`` from a `reset` that gave either that pair or the observation alone."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        return result, {}
    looks_like_a_pair = isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)
    if looks_like_a_pair and result[1].keys() == space[1].keys():
        return result, {}
    return result


def wrapped_autoreset(env: Any) -> Literal["next_step", "same_step"] | None:
    """Return the mode in which a wrapper resets this single env, if one does. Releases differ in name and in mode."""
    for layer in list(layers(env))[:-1]:
        if type(layer).__name__.endswith("AutoResetWrapper"):
            return "same_step"
        if type(layer).__name__ == "Autoreset":
            return "next_step"
    return None


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    yield env
    while (inner := _wrapped(env)) is not None and inner is not env:
        yield (env := inner)


def _wrapped(env: Any) -> Any:
    # `getattr` may forward, with a warning. A look at `__dict__` slows each later step by 4 to 7% on Python 3.11.
    try:
        return object.__getattribute__(env, "env")
    except AttributeError:
        return None


def before_autoreset(result: Sequence[Any]) -> Sequence[Any]:
    """Return the true step from one in which the `AutoResetWrapper` of Gym or Gymnasium 0.x may have reset the env."""
    info = result[-1]
    return (info["final_observation"], *result[1:-1], info["final_info"]) if "final_observation" in info else result


def resetter(env: Any) -> Reset:
    """Return a function ``(seed, options) -> (obs, info)`` that resets `env` in the way it knows."""
    space = current_space(env.observation_space)
    # Wrappers pass everything on, so the innermost env's signature is the one that tells.
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    takes_seed, takes_options = takes_any or "seed" in parameters, takes_any or "options" in parameters

    def reset(seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        keywords: dict[str, Any] = {}
        if takes_seed:
            keywords["seed"] = seed
        elif hasattr(env, "seed"):
            env.seed(seed)
        if options is None:
            result = env.reset(**keywords)
        elif takes_options:
            result = env.reset(options=options, **keywords)
        else:
            result = env.reset(options, **keywords)
        return split_reset(result, space)

    return reset
