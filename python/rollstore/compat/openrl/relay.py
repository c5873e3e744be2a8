"""Records an OpenRL vector env, by showing what it returned as a same-step Gymnasium vector env would have."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import to_numpy
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.loop.new_dataset import space_of
from rollstore.collection.recording import Recording, Wanted
from rollstore.nested import map_leaves


class Relay:
    """Returns the latest result that it was given.

    OpenRL's spaces describe one agent and not what is passed, so the spaces here take their shapes from the first
    observations and actions, and their bounds from the env. That is why a reset is held back until a step follows it.

    Attributes:
        obs: The latest observations.
        infos: The latest infos, without an ended episode's.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.num_envs: int = env.parallel_env_num
        self.autoreset_mode = "SameStep"
        self.obs: Any = None
        self.infos: list[dict[str, Any]] = []
        self._start: Any = None
        self._step: Any = None

    def describe(self, action: Any) -> None:
        """Take the spaces from the latest reset and these actions."""
        observed, acted = space_of("obs", self._start[0]), space_of("action", action)
        self.single_observation_space = _bounded(observed, getattr(self._env, "observation_space", None))
        self.single_action_space = _bounded(acted, getattr(self._env, "action_space", None))

    def give_reset(self, result: Any) -> None:
        """Take ``(obs, infos)``, or the observations alone."""
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], list | tuple | Mapping)
        obs, infos = result if paired else (result, ())
        infos = [_as_dict(info) for info in infos] if isinstance(infos, Sequence) else []
        self._start = copy.deepcopy((to_numpy(obs), infos or [{} for _ in range(self.num_envs)]))

    def give_step(self, obs: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        """Take a step's result. `done` has an agent axis."""
        obs, done = to_numpy(obs), np.array(done, np.bool_).reshape(self.num_envs, -1)
        infos, truncated = [_as_dict(info) for info in infos], np.zeros_like(done)
        for env in np.flatnonzero(done.all(axis=1)):
            info = infos[env]
            if "final_observation" not in info:
                raise ValueError(
                    f"env {env} is done, but its info has no final_observation: expected an env that resets itself"
                )
            # It bypasses the vector env's stacking, so it may be a list of arrays in another dtype.
            info["final_observation"] = map_leaves(_like_a_row, obs, info["final_observation"])
            info["final_info"] = _as_dict(info.get("final_info", {}))
            truncated[env] = np.any(info["final_info"].get("TimeLimit.truncated", False))
        reward = np.reshape(reward, (*done.shape, 1))
        self._step = obs, reward, done & ~truncated, truncated, infos
        self.obs = map_leaves(np.array, obs)
        self.infos = [{k: v for k, v in info.items() if k not in ("final_observation", "final_info")} for info in infos]

    def reset(self) -> Any:
        return self._start

    def step(self, action: Any) -> Any:
        return self._step


class OpenRLRecording:
    """As `Recording`, which it makes at the first step."""

    def __init__(self, env: Any, wanted: Wanted) -> None:
        self._env, self._relay, self._wanted = env, Relay(env), wanted
        self._inner: Recording | None = None
        self._was_reset = self._closed = False

    @property
    def finished(self) -> bool:
        return self._inner.finished if self._inner else self._wanted.episodes == 0

    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._env.reset(*args, **kwargs)
        self._relay.give_reset(result)
        self._was_reset = True
        return result

    def step(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        sent = copy.deepcopy(to_numpy(action))
        if self._inner is None:
            if not self._was_reset:
                raise RuntimeError("expected reset() before step()")
            self._relay.describe(sent)
            self._inner = Recording(VectorEnvs(Supply([self._relay]), "numpy"), self._wanted)
        if self._was_reset:
            self._inner.reset((), {})
            self._was_reset = False
        try:
            result = self._env.step(action, *args, **kwargs)
            self._relay.give_step(*result)
        except BaseException:
            self._inner.abandon()
            raise
        self._inner.step(sent)
        return result

    def close(self, kwargs: dict[str, Any]) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._inner is not None:
                self._inner.close({})
        finally:
            self._env.close(**kwargs)


def _bounded(passed: Space[Any], declared: Any) -> Space[Any]:
    """The space of what is passed, which has an agent axis, with the bounds that the env declares for one agent."""
    if isinstance(passed, spaces.Dict) and isinstance(declared, spaces.Dict):
        return spaces.Dict([(key, _bounded(part, declared.spaces.get(key))) for key, part in passed.spaces.items()])
    if not isinstance(passed, spaces.Box):
        return passed
    dtype: Any = passed.dtype
    if isinstance(declared, spaces.Discrete) and passed.shape[1:] in ((), (1,)) and declared.start == 0:
        return spaces.MultiDiscrete(np.full(passed.shape, declared.n))
    if passed.shape[1:] != getattr(declared, "shape", None):
        return passed
    if isinstance(declared, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(np.broadcast_to(declared.nvec, passed.shape))
    if isinstance(declared, spaces.MultiBinary):
        return spaces.MultiBinary(passed.shape)
    if isinstance(declared, spaces.Box) and np.can_cast(declared.low.dtype, dtype, "same_kind"):
        low, high = (np.broadcast_to(bound, passed.shape).astype(dtype) for bound in (declared.low, declared.high))
        return spaces.Box(low, high, dtype=dtype)
    return passed


def _as_dict(info: Any) -> dict[str, Any]:
    return dict(info) if isinstance(info, Mapping) else {"agents": list(info)}


def _like_a_row(batch: Any, value: Any) -> Any:
    return np.asarray(value, batch.dtype).reshape(batch.shape[1:])
