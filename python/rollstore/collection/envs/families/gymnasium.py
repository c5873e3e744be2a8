"""Single envs of Gymnasium, and those that differ from them in little: Safety-Gymnasium's and old Gym's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import NDArray

from rollstore import _core
from rollstore.arrays import ArrayKind
from rollstore.collection.envs.atari import without_reloads
from rollstore.collection.envs.attributes import layers
from rollstore.collection.envs.legacy_gym import current_space, split_reset
from rollstore.collection.envs.results import unpack, without_unit_axis
from rollstore.collection.envs.serial import Infos, SerialEnvs
from rollstore.collection.envs.supply import Supply
from rollstore.collection.options import Autoreset
from rollstore.storage.block import Columns, Indices

_SET_ASIDE = ("final_observation", "final_info")


class GymnasiumEnvs(SerialEnvs):
    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        super().__init__(supply, arrays, autoreset)
        self._autoreset = autoreset or _wrapped_autoreset(supply.envs[0])
        self._resets_in_step = self._autoreset == "same_step" or "same_step" in map(_wrapped_autoreset, supply.envs)
        self._is_restarting = False
        # What the native reader takes an observation to be. None once an env has returned something unusual.
        self._plain_obs = None
        if isinstance(self.observation_space, Box):
            self._plain_obs = np.empty(self.observation_space.shape, self.observation_space.dtype)

    @staticmethod
    def recognises(env: Any) -> bool:
        return True

    def spaces_of(self, env: Any) -> tuple[Space[Any], Space[Any]]:
        return current_space(env.observation_space), current_space(env.action_space)

    def resetter(self, env: Any) -> Callable[[int | None, Any], Any]:
        # Wrappers pass everything on, so the innermost env's signature is the one that tells.
        parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        takes_seed = takes_any or "seed" in parameters
        takes_options = takes_any or "options" in parameters
        reset_env = without_reloads(env)

        def reset(seed: int | None, task: Any) -> Any:
            keywords: dict[str, Any] = {}
            if takes_seed:
                keywords["seed"] = seed
            elif hasattr(env, "seed"):
                env.seed(seed)
            if task is None:
                return reset_env(**keywords)
            if takes_options:
                return reset_env(options=task, **keywords)
            return reset_env(task, **keywords)

        return reset

    def read_reset(self, result: Any) -> tuple[Any, dict[str, Any]]:
        return split_reset(result, self.observation_space)

    def read_steps(self, results: list[Any]) -> tuple[Columns, Infos]:
        if self._resets_in_step:
            results = [_before_autoreset(result) for result in results]
        if self._plain_obs is not None:
            plain = _core.plain_columns(results, self._plain_obs)
            if plain is not None:
                return plain
            self._plain_obs = None
        obs, columns, infos = unpack(results)
        columns["reward"] = without_unit_axis(columns["reward"])
        return self.observations.stack(obs) | columns, infos

    def restarting(self) -> NDArray[np.bool_]:
        return np.array([self._is_restarting])

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self._is_restarting = False
        return super().follow_reset(arguments, keywords)

    def follow_step(self, action: Any, lanes: Indices) -> Any:
        if self._is_restarting:
            self._is_restarting = False
            (result,) = self._step_each(self.all_lanes, [action])
            self._follow_autoreset(result)
            return result
        result = super().follow_step(action, lanes)
        columns = self.arrived[-1].columns
        if columns["terminated"][0] or columns["truncated"][0]:
            self._is_restarting = self._autoreset == "next_step"
            if self._autoreset == "same_step":
                self._follow_autoreset(result)
        return result

    def _follow_autoreset(self, result: Sequence[Any]) -> None:
        info = {key: value for key, value in result[-1].items() if key not in _SET_ASIDE}
        self.arrived.append(self._starts_of(self.all_lanes, [(result[0], info)]))


def _wrapped_autoreset(env: Any) -> Autoreset | None:
    """Return the mode in which a wrapper resets this env, if one does. Releases differ in name and in mode."""
    for layer in list(layers(env))[:-1]:
        if type(layer).__name__.endswith("AutoResetWrapper"):
            return "same_step"
        if type(layer).__name__ == "Autoreset":
            return "next_step"
    return None


def _before_autoreset(result: Sequence[Any]) -> Sequence[Any]:
    """Return the true step from one in which the `AutoResetWrapper` of Gym or Gymnasium 0.x may have reset the env."""
    info = result[-1]
    if "final_observation" in info:
        return info["final_observation"], *result[1:-1], info["final_info"]
    return result
