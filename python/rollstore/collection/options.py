"""The options that `collect`, `evaluate` and `Collector` share, and the checks of their arguments."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from rollstore.arguments import flag, info_keys, real_number, whole_number
from rollstore.arrays import ArrayKind
from rollstore.policies.noise import Noise
from rollstore.storage.schema import STEP_KEYS

Fields = dict[str, Any]
InfoKeys = tuple[str, ...] | bool
Autoreset = Literal["next_step", "same_step", "disabled"]
Engine = Literal["local", "ray"]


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
    autoreset: Autoreset | None
    action_mask: bool
    frame_stack: int
    seed_episodes: bool
    arrays: ArrayKind
    exclude: Iterable[str]
    trust: bool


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
    autoreset: Autoreset | None = None
    action_mask: bool = False
    frame_stack: int = 1
    seed_episodes: bool = True
    arrays: ArrayKind = "numpy"
    exclude: frozenset[str] = frozenset()
    trust: bool = False

    @property
    def stored_info(self) -> InfoKeys:
        return () if "info" in self.exclude else self.info


def parse(given: Mapping[str, Any]) -> Options:
    """Check the keywords, and draw a seed if none was given."""
    known = RolloutOptions.__annotations__
    for name in given:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; the rollout options are {', '.join(known)}")
    values = dict(given)
    values["seed"] = secrets.randbits(48) if given.get("seed") is None else whole_number("seed", given["seed"])
    values["workers"] = whole_number("workers", given.get("workers", 0))
    values["frame_stack"] = whole_number("frame_stack", given.get("frame_stack", 1), least=1, most=1 << 16)
    for name in ("deterministic", "clip_actions", "action_mask", "seed_episodes", "trust"):
        if name in given:
            values[name] = flag(name, given[name])
    values["info"] = info_keys(given.get("info", ()))
    values["exclude"] = check_exclude(given.get("exclude", ()))
    values["autoreset"] = check_autoreset(given.get("autoreset"))
    if not isinstance(given.get("env_kwargs"), Mapping | None):
        raise TypeError(f"env_kwargs: expected a dict of keywords, got {given['env_kwargs']!r:.80}")
    values["env_kwargs"] = dict(given.get("env_kwargs") or {})
    if given.get("num_envs") is not None:
        values["num_envs"] = whole_number("num_envs", given["num_envs"], least=1)
    options = Options(**values)
    if options.arrays not in get_args(ArrayKind):
        raise ValueError(f"arrays: expected one of {get_args(ArrayKind)}, got {options.arrays!r:.80}")
    if not isinstance(options.noise, (Noise, type(None))):
        raise TypeError(
            "noise: expected GaussianNoise, OrnsteinUhlenbeckNoise or EpsilonGreedy from rollstore.policies, "
            f"got {options.noise!r}"
        )
    for name in ("preprocess", "on_step", "reward_metric"):
        value = getattr(options, name)
        if not callable(value) and (value is not None or name == "reward_metric"):
            raise TypeError(f"{name}: expected a function, got {value!r}")
    if options.step_timeout not in (None, math.inf):
        real_number("step_timeout", options.step_timeout, positive=True)
    return options


def check_autoreset(mode: Any) -> Autoreset | None:
    if mode is not None and mode not in get_args(Autoreset):
        raise ValueError(f"autoreset: expected one of {get_args(Autoreset)} or None, got {mode!r:.80}")
    return mode  # type: ignore[no-any-return]


def check_exclude(names: Any) -> frozenset[str]:
    is_list = isinstance(names, Iterable) and not isinstance(names, str)
    names = list(names) if is_list else names
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f"exclude: expected a list of names, such as ['cost'], got {names!r:.80}")
    for name in names:
        if name.partition("/")[0] in STEP_KEYS:
            raise ValueError(f"exclude: expected the names of extras, or 'info', got {name!r}")
    return frozenset(names)


def episode_quota(episodes: Any) -> int | tuple[int, ...] | None:
    """Return a total, or one count for each env."""
    if episodes is None:
        return None
    if isinstance(episodes, (list, tuple)) or getattr(episodes, "ndim", 0) == 1:
        return tuple(whole_number("episodes", each) for each in episodes)
    return whole_number("episodes", episodes)


def check_quota(steps: Any, episodes: Any, tasks: Any) -> None:
    """Raise unless the three arguments say, without contradiction, when to stop."""
    if steps is not None and episodes is not None:
        raise ValueError(f"expected steps or episodes, got both: steps={steps}, episodes={episodes}")
    if tasks is None:
        if steps is None and episodes is None:
            raise ValueError("expected a quota: one of steps, episodes and tasks")
    elif isinstance(tasks, (str, bytes, Mapping)) or not (isinstance(tasks, Iterable) or hasattr(tasks, "__getitem__")):
        raise TypeError(f"tasks: expected an iterable with one item for each episode, got {type(tasks).__name__}")
