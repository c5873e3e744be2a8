"""Stable-Baselines3's `VecEnv`, whose `reset` takes no seed and returns no info."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from rollstore.arrays import ArrayKind
from rollstore.collection.envs import attributes
from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.legacy_gym import current_space
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.envs.vector_step import VectorStep
from rollstore.collection.envs.wrappers import all_layers
from rollstore.collection.options import Autoreset


class Sb3Envs(VectorEnvs):
    usual_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return hasattr(type(env), "env_method")

    def single_spaces(self) -> tuple[Space[Any], Space[Any]]:
        return current_space(self.env.observation_space), current_space(self.env.action_space)

    def stated_autoreset(self) -> Autoreset | None:
        return None  # Its metadata is that of an env inside it.

    def reset_all(self, seed: int | None) -> Any:
        return self._seed_and_reset(seed)

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        return result, getattr(self.env, "reset_infos", {})

    def all_pictures(self) -> Any:
        """Its own `render` tiles them."""
        return self.env.get_images()

    def all_action_masks(self) -> Any:
        masks = super().all_action_masks()
        if masks is None and self.env.has_attr("action_masks"):
            return self.env.env_method("action_masks")
        return masks

    def call_envs(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        if arguments or keywords or callable(self.env.get_attr(name, 0)[0]):
            return list(self.env.env_method(name, *arguments, **keywords))
        return list(self.env.get_attr(name))

    def set_in_envs(self, name: str, value: Any) -> None:
        if not all(self.env.env_method("has_wrapper_attr", name)):
            raise attributes.unknown_attribute(self.env, name)
        self.env.env_method("set_wrapper_attr", name, value)


class SimulatorSb3Envs(Sb3Envs):
    """Isaac Lab's and ManiSkill's wrappers, which may give the next episode's first observation as the final one.

    Isaac Lab's does so if the env has no other. ManiSkill's gives a view of the array that its reset overwrites.
    """

    @staticmethod
    def recognises(env: Any) -> bool:
        return Sb3Envs.recognises(env) and (is_from("isaaclab", env) or is_from("mani_skill", env))

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        super().__init__(supply, arrays, autoreset)
        layers = list(all_layers(self.env))
        if is_from("isaaclab", self.env):
            is_wrapped = any(isinstance(layer, gymnasium.ObservationWrapper) for layer in layers)
            self._has_none = is_wrapped or not getattr(self.env.unwrapped.cfg, "compute_final_obs", False)
        else:  # In a stack, the false observation would not show.
            self._has_none = any("stacked_obs" in dir(layer) for layer in layers)

    def has_final_obs(self, step: VectorStep) -> NDArray[np.bool_]:
        if self._has_none:
            return np.zeros(self.num_envs, np.bool_)
        given = step.has_final_obs()
        lanes = (given & step.done).nonzero()[0]
        if len(lanes):
            final = step.final_obs(lanes)
            differs = [(final[name] != step.obs[name][lanes]).reshape(len(lanes), -1).any(axis=1) for name in final]
            given[lanes] = np.any(differs, axis=0)
        return given

    def all_pictures(self) -> Any:
        *_, simulator = all_layers(self.env)
        return simulator.render()


def to_drive(env: Any) -> Any:
    """SuperSuit's `VecEnv` cannot be seeded and hides truncations, so a collector drives the env behind it."""
    if Sb3Envs.recognises(env) and type(env).__module__.startswith("supersuit"):
        return env.venv
    return env
