"""Tells apart the libraries' vector envs, and hides how they differ."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rollstore.arrays import to_numpy
from rollstore.collection.envs.legacy_gym import current_space, layers
from rollstore.collection.options import Autoreset

_MODES: dict[str, Autoreset] = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}


def _is_from(package: str, env: Any) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(getattr(env, "unwrapped", env)).__mro__)


def is_envpool(env: Any) -> bool:
    """EnvPool is seeded when it is made, and a partial reset returns only some rows."""
    return _is_from("envpool", env)


def is_sb3(env: Any) -> bool:
    """Stable-Baselines3's `VecEnv`, whose `reset` takes no seed and returns no info."""
    return hasattr(type(env), "env_method")


def _is_brax(env: Any) -> bool:
    """Brax's face for old Gym has only the spaces of all envs together, and resets as Stable-Baselines3 does."""
    return _is_from("brax", env) and hasattr(env, "num_envs")


def to_drive(env: Any) -> Any:
    """SuperSuit's face for Stable-Baselines3 cannot be seeded and hides truncations, so the env behind it is used."""
    return env.venv if is_sb3(env) and type(env).__module__.startswith("supersuit") else env


def is_vector(env: Any) -> bool:
    """Tell a vector env without touching the attributes that wrappers of single envs warn about."""
    if isinstance(env, gymnasium.Wrapper):
        env = env.unwrapped
    if _is_from("pufferlib", env):
        return hasattr(env, "single_observation_space") and hasattr(env, "num_agents")
    is_batched = hasattr(env, "single_observation_space") or hasattr(type(env), "step_wait") or _is_brax(env)
    is_batched = is_batched or (_is_from("isaaclab", env) or _is_from("mjlab", env))
    return is_envpool(env) or isinstance(env, gymnasium.vector.VectorEnv) or (is_batched and hasattr(env, "num_envs"))


def describe_vector(env: Any) -> tuple[int, Space[Any], Space[Any]]:
    """The number of envs, and one env's observation and action spaces."""
    inner = getattr(env, "unwrapped", env)
    if _is_from("pufferlib", env):
        n = env.num_agents
    else:
        holder = inner if isinstance(env, gymnasium.Wrapper) else env
        n = holder.num_envs if hasattr(holder, "num_envs") else env.config["num_envs"]
    if getattr(inner, "is_async", False) or (not _is_from("pufferlib", env) and getattr(inner, "batch_size", n) != n):
        raise ValueError(f"env: expected a vector env that steps all its {n} envs, got one with a smaller batch_size")
    return int(n), _single_space(env, "observation_space"), _single_space(env, "action_space")


def _single_space(env: Any, name: str) -> Any:
    # The wrappers of batched simulators are those of single envs, or their own, and pass on no `single_` space.
    for layer in [env] if is_sb3(env) else [*layers(env), getattr(env, "unwrapped", env)]:
        is_wrapper = isinstance(layer, gymnasium.Wrapper) and f"single_{name}" not in dir(layer)
        if is_wrapper and getattr(layer, name) is not getattr(layer.env, name):
            return _one_row(current_space(getattr(layer, name)))
        if not is_wrapper and (space := getattr(layer, f"single_{name}", None)) is not None:
            return current_space(space)
    space = current_space(getattr(env, name))
    return _one_row(space) if _is_brax(env) else space


def _one_row(space: Any) -> Any:
    """One env's part of the space of all."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _one_row(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.MultiDiscrete):
        return space[0]
    if not isinstance(space, spaces.Box) or not space.shape:
        raise ValueError(f"env: expected a single_observation_space and a single_action_space, got only {space}")
    return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.low.dtype.type)


def declared_mode(env: Any) -> Autoreset | None:
    """What the env or its library says. The attribute comes first: some releases share metadata between envs."""
    inner = getattr(env, "unwrapped", env)
    if _is_from("mani_skill", env):  # Only its vector wrapper resets.
        return "same_step" if any(vars(layer).get("auto_reset") for layer in layers(env)) else "disabled"
    if _is_from("isaaclab", env) or _is_from("mjlab", env):
        return "same_step" if getattr(getattr(inner, "cfg", None), "auto_reset", True) else "disabled"
    mode = getattr(inner, "autoreset_mode", None)
    if mode is None and not is_sb3(env):
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    if mode is not None:
        if (name := getattr(mode, "value", mode)) not in _MODES:
            raise ValueError(f"env: expected the autoreset mode NextStep, SameStep or Disabled, got {mode!r}")
        return _MODES[name]
    if is_envpool(env):
        return "next_step"
    if is_sb3(env) or _is_brax(env) or any(_is_from(name, env) for name in ("pufferlib", "supersuit", "gymnax")):
        return "same_step"
    if takes_seed_lists(env):
        return "same_step" if gymnasium.__version__.startswith("0.") else "next_step"
    return None


def takes_seed_lists(env: Any) -> bool:
    """Whether the env is made of single envs, each of which can be given its own seed."""
    return isinstance(getattr(env, "unwrapped", env), (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv))


def reset_all(env: Any, seed: int | None) -> Any:
    if seed is None or is_envpool(env):
        return env.reset()
    if is_sb3(env) or _is_brax(env) or not _takes_seed(env):
        getattr(env, "seed", lambda _: None)(seed)
        return env.reset()
    return env.reset(seed=seed)


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def choosing(env: Any, chosen: NDArray[np.bool_], options: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords with which `reset` resets only some envs."""
    if not (_is_from("mani_skill", env) or _is_from("isaaclab", env) or _is_from("mjlab", env)):
        return {"options": {**(options or {}), "reset_mask": chosen}}
    ids = sys.modules["torch"].from_numpy(chosen.nonzero()[0]).to(getattr(env, "unwrapped", env).device)
    return {"options": {"env_idx": ids}} if _is_from("mani_skill", env) else {"env_ids": ids}


def chosen_by(keywords: Mapping[str, Any]) -> Any:
    """The envs that a `reset` with these keywords is for, or None for all."""
    options = keywords["options"] if isinstance(keywords.get("options"), Mapping) else {}
    if options.get("reset_mask") is not None:
        return np.flatnonzero(to_numpy(options["reset_mask"]))
    ids = keywords["env_ids"] if keywords.get("env_ids") is not None else options.get("env_idx")
    return None if ids is None else np.unique(to_numpy(ids)).astype(np.int64)


def split_vector_reset(env: Any, result: Any) -> tuple[Any, Any]:
    """The observations and the info in what `reset` returned."""
    return (result, getattr(env, "reset_infos", {})) if is_sb3(env) or _is_brax(env) else result


def action_masks(env: Any) -> Any:
    """What each env's `action_masks` returns, or None if they have no such method."""
    if hasattr(env, "action_masks"):
        return env.action_masks()
    if is_sb3(env) and env.has_attr("action_masks"):
        return env.env_method("action_masks")
    if takes_seed_lists(env) and all(env.unwrapped.call("has_wrapper_attr", "action_masks")):
        return env.unwrapped.call("action_masks")
    return None
