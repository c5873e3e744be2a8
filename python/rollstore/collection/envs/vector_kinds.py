"""Tells apart the libraries' vector envs, and hides how they differ."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium import Space

from rollstore.collection.envs.legacy_gym import current_space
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


def to_drive(env: Any) -> Any:
    """SuperSuit's face for Stable-Baselines3 cannot be seeded and hides truncations, so the env behind it is used."""
    return env.venv if is_sb3(env) and type(env).__module__.startswith("supersuit") else env


def is_vector(env: Any) -> bool:
    """Tell a vector env without touching the attributes that wrappers of single envs warn about."""
    if isinstance(env, gymnasium.Wrapper):
        env = env.unwrapped
    if _is_from("pufferlib", env):
        return hasattr(env, "single_observation_space") and hasattr(env, "num_agents")
    is_batched = hasattr(env, "single_observation_space") or hasattr(type(env), "step_wait")
    return is_envpool(env) or isinstance(env, gymnasium.vector.VectorEnv) or (is_batched and hasattr(env, "num_envs"))


def describe_vector(env: Any) -> tuple[int, Space[Any], Space[Any]]:
    """The number of envs, and one env's observation and action spaces."""
    if _is_from("pufferlib", env):
        n = env.num_agents
    else:
        n = env.num_envs if hasattr(env, "num_envs") else env.config["num_envs"]
    inner = getattr(env, "unwrapped", env)
    if getattr(inner, "is_async", False) or (not _is_from("pufferlib", env) and getattr(inner, "batch_size", n) != n):
        raise ValueError(f"env: expected a vector env that steps all its {n} envs, got one with a smaller batch_size")
    prefix = "single_" if getattr(env, "single_observation_space", None) is not None else ""
    observation_space, action_space = (getattr(env, f"{prefix}{name}_space") for name in ("observation", "action"))
    return int(n), current_space(observation_space), current_space(action_space)


def declared_mode(env: Any) -> Autoreset | None:
    """What the env or its library says. The attribute comes first: some releases share metadata between envs."""
    mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if mode is None and not is_sb3(env):
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    if mode is not None:
        if (name := getattr(mode, "value", mode)) not in _MODES:
            raise ValueError(f"env: expected the autoreset mode NextStep, SameStep or Disabled, got {mode!r}")
        return _MODES[name]
    if is_envpool(env):
        return "next_step"
    if is_sb3(env) or _is_from("pufferlib", env) or _is_from("supersuit", env):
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
    if is_sb3(env):
        getattr(env, "seed", lambda _: None)(seed)
        return env.reset()
    return env.reset(seed=seed)


def split_vector_reset(env: Any, result: Any) -> tuple[Any, Any]:
    """The observations and the info in what `reset` returned."""
    return (result, getattr(env, "reset_infos", {})) if is_sb3(env) else result


def action_masks(env: Any) -> Any:
    """What each env's `action_masks` returns, or None if they have no such method."""
    if hasattr(env, "action_masks"):
        return env.action_masks()
    if is_sb3(env) and env.has_attr("action_masks"):
        return env.env_method("action_masks")
    if takes_seed_lists(env) and all(env.unwrapped.call("has_wrapper_attr", "action_masks")):
        return env.unwrapped.call("action_masks")
    return None
