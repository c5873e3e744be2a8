"""Brax's and gymnax's wrappers for Gym. Their envs reset within the step, even the single ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from rollstore.arrays import ArrayKind
from rollstore.collection.envs.base import Arrived, is_from
from rollstore.collection.envs.families.gymnasium import GymnasiumEnvs
from rollstore.collection.envs.legacy_gym import current_space
from rollstore.collection.envs.serial import Infos
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.vector import VectorEnvs, warn_of_no_final_obs
from rollstore.collection.envs.vector_spaces import one_row
from rollstore.collection.envs.wrappers import FinalObsWrappers
from rollstore.collection.options import Autoreset
from rollstore.storage.block import NO_OBS, Columns


class BraxEnvs(VectorEnvs):
    """Its wrapper for old Gym has only the spaces of all envs, and its `reset` takes no seed and gives no info."""

    usual_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("brax", env) and hasattr(env, "num_envs")

    def single_spaces(self) -> tuple[Space[Any], Space[Any]]:
        return one_row(current_space(self.env.observation_space)), one_row(current_space(self.env.action_space))

    def reset_all(self, seed: int | None) -> Any:
        return self._seed_and_reset(seed)

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        return result, {}

    def all_pictures(self) -> Any:
        return self.env.render(mode="rgb_array")


class GymnaxEnvs(VectorEnvs):
    usual_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("gymnax", env) and VectorEnvs.recognises(env)

    def all_pictures(self) -> Any:
        raise ValueError("video: gymnax draws a Matplotlib figure of its first env, and gives no pictures")


class SingleJaxEnvs(GymnasiumEnvs):
    """gymnax keeps the final observation in the info. Brax drops it, if its `AutoResetWrapper` is in use."""

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        super().__init__(supply, arrays, autoreset)
        self._wrappers = FinalObsWrappers(supply.envs[0], ("gymnasium.",))
        self._is_gymnax = is_from("gymnax", supply.envs[0])
        self._lacks_final_obs = np.zeros(0, np.bool_)  # For each row of the newest steps.
        self._has_warned = False

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("gymnax", env) or is_from("brax", env)

    @property
    def resets_in_step(self) -> bool:
        return True

    def read_steps(self, results: list[Any]) -> tuple[Columns, Infos]:
        steps, lacks = zip(*map(self._true_step, results), strict=True)
        self._lacks_final_obs = np.array(lacks)
        return super().read_steps(list(steps))

    def _true_step(self, result: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        """Return the step as a Gymnasium env would, and whether its observation is of the next episode all the same."""
        obs, reward, *flags, info = result
        if len(flags) == 1:
            is_truncated = bool(flags[0]) and bool(info.get("truncation", info.get("TimeLimit.truncated")))
            flags = [bool(flags[0]) and not is_truncated, is_truncated]
        was_reset = any(flags) and (self._is_gymnax or "first_obs" in info)
        final = self._wrappers.applied_to(info).get("final_observation") if was_reset else None
        info = {key: value for key, value in info.items() if key != "final_observation"}
        return (obs if final is None else final, reward, *flags, info), was_reset and final is None

    def receive(self) -> Arrived:
        block = super().receive()
        if block.has_steps and self._lacks_final_obs.any():
            block.mark(self._lacks_final_obs, NO_OBS)
            if not self._has_warned:
                self._has_warned = True
                warn_of_no_final_obs(self.originals[0])
        return block
