"""The options that `collect`, `evaluate` and `Collector` share, and the checks of their arguments."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from rollstore.policies.noise import Noise

Fields = dict[str, Any]
InfoKeys = tuple[str, ...] | bool


class RolloutOptions(TypedDict, total=False):
    """The keywords that `collect`, `evaluate` and `Collector` take alike. `Collector` describes them."""

    num_envs: int | None
    workers: int
    seed: int | None
    deterministic: bool
    noise: Noise | None
    clip_actions: bool
    info: Iterable[str] | bool
    preprocess: Callable[[Fields], Mapping[str, Any] | None] | None
    on_step: Callable[[Fields, Sequence[dict[str, Any]]], object] | None
    reward_metric: Callable[[Any], Any]
    env_kwargs: Mapping[str, Any] | None
    step_timeout: float | None


@dataclass(frozen=True)
class Options:
    """`RolloutOptions`, checked and with the defaults filled in."""

    seed: int
    num_envs: int | None = None
    workers: int = 0
    deterministic: bool = False
    noise: Noise | None = None
    clip_actions: bool = True
    info: InfoKeys = ()
    preprocess: Callable[[Fields], Mapping[str, Any] | None] | None = None
    on_step: Callable[[Fields, Sequence[dict[str, Any]]], object] | None = None
    reward_metric: Callable[[Any], Any] = np.sum
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    step_timeout: float | None = 60.0


def parse(given: Mapping[str, Any]) -> Options:
    """Check the keywords, and draw a seed if none was given."""
    known = RolloutOptions.__annotations__
    for name in given:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; the rollout options are {', '.join(known)}")
    values = dict(given)
    values["seed"] = secrets.randbits(48) if given.get("seed") is None else count("seed", given["seed"])
    values["workers"] = count("workers", given.get("workers", 0))
    values["info"] = info_keys(given.get("info", ()))
    values["env_kwargs"] = dict(given.get("env_kwargs") or {})
    if given.get("num_envs") is not None:
        values["num_envs"] = count("num_envs", given["num_envs"], least=1)
    options = Options(**values)
    if not isinstance(options.noise, (Noise, type(None))):
        raise TypeError(
            "noise: expected GaussianNoise, OrnsteinUhlenbeckNoise or EpsilonGreedy from rollstore.policies, "
            f"got {options.noise!r}"
        )
    for name in ("preprocess", "on_step", "reward_metric"):
        value = getattr(options, name)
        if not callable(value) and (value is not None or name == "reward_metric"):
            raise TypeError(f"{name}: expected a function, got {value!r}")
    if options.step_timeout is not None and not options.step_timeout > 0:
        raise ValueError(f"step_timeout: expected a positive number of seconds or None, got {options.step_timeout}")
    return options


def count(name: str, value: Any, *, least: int = 0) -> int:
    """Return a whole number. A float such as 1e6 is one."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name}: expected a whole number, got {value!r}")
        if not float(value).is_integer():
            raise ValueError(f"{name}: expected a whole number, got {value!r}")
        value = int(value)  # type: ignore[call-overload]
    if value < least:
        raise ValueError(f"{name}: expected at least {least}, got {value}")
    return int(value)


def episode_quota(episodes: Any) -> int | tuple[int, ...] | None:
    """Return a total, or one count for each env."""
    if episodes is None:
        return None
    if isinstance(episodes, (list, tuple)) or getattr(episodes, "ndim", 0) == 1:
        return tuple(count("episodes", each) for each in episodes)
    return count("episodes", episodes)


def check_quota(steps: Any, episodes: Any, tasks: Any) -> None:
    """Raise unless the three arguments say, without contradiction, when to stop."""
    if steps is not None and episodes is not None:
        raise ValueError(f"expected steps or episodes, got both: steps={steps}, episodes={episodes}")
    if tasks is None:
        if steps is None and episodes is None:
            raise ValueError("expected a quota: one of steps, episodes and tasks")
    elif isinstance(tasks, (str, bytes, Mapping)) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
        raise TypeError(f"tasks: expected an iterable with one item for each episode, got {type(tasks).__name__}")


def info_keys(info: Any) -> InfoKeys:
    """Return True for whole infos, or else the keys wanted."""
    if info is True:
        return True
    keys = (info,) if isinstance(info, str) else tuple(info or ())
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"info: expected True or the names of info keys, got {info!r}")
    return keys
