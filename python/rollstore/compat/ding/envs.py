"""The envs of a DI-engine config or `env_setting`, as Gymnasium envs that take the policy's own actions."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from rollstore.collection.envs.legacy_gym import current_space
from rollstore.compat.ding.installed import easy_dict, is_installed, refused_on_failure
from rollstore.policies.checkpoints.actions import check_bounded, scale
from rollstore.policies.checkpoints.ding.config import Config

# DI-engine's env types that are a Gymnasium env, and its id unless the config has to give one.
_TYPES = {
    "acrobot": "Acrobot-v1",
    "bipedalwalker": "BipedalWalker-v3",
    "cartpole": "CartPole-v0",
    "lunarlander": None,
    "mountain_car": "MountainCar-v0",
    "mujoco": None,
    "pendulum": "Pendulum-v1",
}
_WRAPPING = (
    "action_bins_per_branch",
    "norm_obs.use_norm",
    "norm_reward.use_norm",
    "obs_plus_prev_action_reward",
    "rew_clip",
)
_ADVICE = "pass env_setting=[env_fn, collector_cfgs, evaluator_cfgs], where env_fn(cfg=...) makes one env"


@contextlib.contextmanager
def opened_envs(
    config: Config,
    env_setting: Sequence[Any] | None,
    role: Literal["collector", "evaluator"],
    *,
    video: str | os.PathLike[str] | None = None,
) -> Iterator[list[Any]]:
    """Make the envs of one role, and close them afterwards."""
    with contextlib.ExitStack() as stack:
        envs = []
        for env in _from_config(config, role, video) if env_setting is None else _from_setting(env_setting, role):
            stack.callback(getattr(env, "close", lambda: None))
            if "seed" in inspect.signature(env.reset).parameters or isinstance(env, gymnasium.Wrapper):
                envs.append(_with_actions(env, config))
            else:
                envs.append(DingEnv(env, video))
        yield envs


def _from_setting(env_setting: Sequence[Any], role: str) -> Iterator[Any]:
    if not (isinstance(env_setting, Sequence) and len(env_setting) == 3 and callable(env_setting[0])):
        raise TypeError(f"env_setting: got {env_setting!r}; {_ADVICE}")
    env_fn, configs = env_setting[0], env_setting[1 if role == "collector" else 2]
    if isinstance(configs, Mapping) or not configs:
        raise ValueError(f"env_setting: expected a list with a config for each {role} env, got {configs!r}")
    return (env_fn(cfg=cfg) for cfg in configs)


def _from_config(config: Config, role: str, video: object) -> Iterator[Any]:
    """Gymnasium's envs where they equal DI-engine's, and otherwise DI-engine's own."""
    count = config.count(f"env.{role}_env_num", 1)
    try:
        env_id = _gymnasium_id(config)
    except ValueError as error:
        if not is_installed():
            raise
        if not config.trusted:
            raise ValueError(f"{error}. Or pass trust=True, for the env that the file's import_names define") from None
        return _own_envs(config, role, count, refusal=error)
    return (_gymnasium_env(env_id, video) for _ in range(count))


def _gymnasium_id(config: Config) -> str:
    """The id of the Gymnasium env that behaves as the config's. Raises ValueError if there is none."""
    kind, given = config.get("env.type"), config.get("env.env_id")
    is_stock = all(str(module).startswith("dizoo.") for module in config.get("env.import_names", ()))
    is_bare = kind in (*_TYPES, None, "gym", "gymnasium") or kind in gymnasium.registry
    if not (is_stock and is_bare) or config.get("env.env_wrapper", "default") != "default":
        raise ValueError(f"{config.name}: an env of type {kind!r} may have wrappers of its own; {_ADVICE}")
    wrapping = [key for key in _WRAPPING if config.get(f"env.{key}")]
    if config.get("env.delay_reward_step", 0) not in (0, 1):
        wrapping.append("delay_reward_step")
    if wrapping:
        raise ValueError(f"{config.name}: env.{wrapping[0]} needs DI-engine's own env; {_ADVICE}")
    env_id = next((name for name in (given, kind, _TYPES.get(kind)) if name in gymnasium.registry), None)
    name = str(given).rpartition("-v")[0]
    versions = [spec for spec in gymnasium.registry.values() if spec.name == name and spec.namespace is None]
    if versions and (given not in gymnasium.registry or _is_retired(gymnasium.registry[given])):
        newest = max(versions, key=lambda spec: spec.version or 0).id
        raise ValueError(
            f"{config.name}: Gymnasium no longer has {given}. Set env.env_id to {newest!r}, after checking that its "
            f"observations are those that the policy was trained on; or {_ADVICE}"
        )
    if env_id is None or (given not in (None, env_id) and "-v" in str(given)):
        raise ValueError(
            f"{config.name}: expected env.env_id to be an id that Gymnasium knows, or env.type to be one of "
            f"{', '.join(name for name in _TYPES if _TYPES[name])}, got {given!r} and {kind!r}. "
            f"For another env, {_ADVICE}"
        )
    return str(env_id)


def _gymnasium_env(env_id: str, video: object) -> Any:
    options: dict[str, Any] = {"render_mode": "rgb_array"} if video else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*CartPole-v0 is out of date")  # It is the one that DI-engine runs.
        return gymnasium.make(env_id, **options)


def _own_envs(config: Config, role: str, count: int, refusal: ValueError) -> Iterator[Any]:
    given = easy_dict({**config.section("env"), f"{role}_env_num": count})
    try:
        kind = import_module("ding.envs").get_env_cls(given)
    except (AttributeError, ImportError, KeyError) as error:
        raise ValueError(f"{refusal}. DI-engine has no such env either ({error!r})") from error
    with refused_on_failure(config, f"{given.type!r} env"):
        defaults = kind.default_config() if hasattr(kind, "config") else {}
        settings = easy_dict(import_module("ding.utils").deep_merge_dicts(defaults, given))
        for own in getattr(kind, f"create_{role}_env_cfg")(settings):
            yield kind(cfg=own)


def _is_retired(spec: Any) -> bool:
    """Gymnasium keeps the ids of MuJoCo's versions 2 and 3, only to say that they are gone."""
    return getattr(spec.entry_point, "__name__", "").startswith("_raise")


def _with_actions(env: Any, config: Config) -> Any:
    if not isinstance(env.action_space, spaces.Box):
        return env
    kind = config.get("env.type")
    levels = 11 if kind == "pendulum" and not config.flag("env.continuous", default=True) else None
    # Each of these two types reads only the other setting.
    scaled = config.flag("env.act_scale") and kind != "mujoco"
    clipped = config.flag("env.action_clip") and kind != "pendulum"
    return _Actions(env, levels=levels, scaled=scaled) if levels or scaled or clipped else env


class _Actions(gymnasium.ActionWrapper[Any, Any, Any]):
    """Takes actions in [-1, 1], or one of `levels` spread over that range; clips them, and perhaps scales them."""

    def __init__(self, env: gymnasium.Env[Any, Any], *, levels: int | None, scaled: bool) -> None:
        super().__init__(env)
        self._levels = levels
        self._bounds = check_bounded("env.act_scale", env.action_space) if scaled else None
        self.action_space = spaces.Discrete(levels) if levels else spaces.Box(-1, 1, env.action_space.shape)

    def action(self, action: Any) -> Any:
        if self._levels:
            action = np.array([2 * action / (self._levels - 1) - 1], np.float32)
        action = np.clip(action, -1, 1)
        return action if self._bounds is None else scale(action[None], self._bounds)[0]


class DingEnv:
    """A DI-engine `BaseEnv`, which is seeded apart from its reset and has arrays of shape (1,) for scalars."""

    def __init__(self, env: Any, video: str | os.PathLike[str] | None) -> None:
        self._env = env
        if video:
            if not hasattr(env, "enable_save_replay"):
                raise ValueError(f"replay_path: {type(env).__name__} has no enable_save_replay")
            env.enable_save_replay(os.fspath(video))
        obs, _ = self.reset(seed=0)  # Many make the real env, and learn its spaces, at their first reset.
        self.observation_space = _as_observed(current_space(env.observation_space), obs)
        self.action_space = current_space(env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and hasattr(self._env, "seed"):
            # Dynamic seeding would fold the seeds into 999. These envs seed NumPy's global generator, of 32 bits.
            fixed = {"dynamic_seed": False} if "dynamic_seed" in inspect.signature(self._env.seed).parameters else {}
            self._env.seed(seed % 2**32, **fixed)
        return self._env.reset(), {}

    def step(self, action: Any) -> Any:
        if isinstance(self.action_space, spaces.Discrete):
            action = np.array([action])
        obs, reward, done, info = self._env.step(action)
        if info.get("abnormal"):
            raise RuntimeError(f"{type(self._env).__name__} reports an abnormal step, which is no data: {info}")
        return obs, reward, done, info


def _as_observed(space: Any, obs: Any) -> Any:
    """DI-engine checks no observation against its space, so a declared shape may be wrong."""
    if isinstance(space, spaces.Dict) and isinstance(obs, Mapping) and obs.keys() == space.spaces.keys():
        return spaces.Dict({key: _as_observed(space[key], part) for key, part in obs.items()})
    if isinstance(space, spaces.Box) and not isinstance(obs, Mapping) and space.shape != np.shape(obs):
        return spaces.Box(space.low.min(), space.high.max(), np.shape(obs), space.low.dtype.type)
    return space
