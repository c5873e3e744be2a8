"""Simulators that step thousands of envs as tensors: Isaac Lab and mjlab, ManiSkill, Brax and gymnax."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from rollstore.arrays import to_numpy, upload
from rollstore.collection.envs.attributes import layers
from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.legacy_gym import current_space
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.envs.vector_spaces import one_row
from rollstore.collection.options import Autoreset
from rollstore.storage.block import Indices


class IsaacEnvs(VectorEnvs):
    """Isaac Lab's envs, and mjlab's, which have their interface."""

    @staticmethod
    def recognises(env: Any) -> bool:
        return (is_from("isaaclab", env) or is_from("mjlab", env)) and hasattr(_inner(env), "num_envs")

    def stated_autoreset(self) -> Autoreset | None:
        config = getattr(_inner(self.env), "cfg", None)
        return "same_step" if getattr(config, "auto_reset", True) else "disabled"

    def choosing(self, lanes: Indices) -> dict[str, Any]:
        return {"env_ids": _on_its_device(lanes, self.env)}

    def chosen_by(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Indices:
        return _lanes_or(keywords.get("env_ids"), self.all_lanes)


class ManiSkillEnvs(VectorEnvs):
    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("mani_skill", env) and VectorEnvs.recognises(env)

    def stated_autoreset(self) -> Autoreset | None:
        """Only its vector wrapper resets."""
        return "same_step" if any(vars(layer).get("auto_reset") for layer in layers(self.env)) else "disabled"

    def choosing(self, lanes: Indices) -> dict[str, Any]:
        return {"options": {"env_idx": _on_its_device(lanes, self.env)}}

    def chosen_by(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Indices:
        return _lanes_or((keywords.get("options") or {}).get("env_idx"), self.all_lanes)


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


class GymnaxEnvs(VectorEnvs):
    usual_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("gymnax", env) and VectorEnvs.recognises(env)


def _inner(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _on_its_device(lanes: Indices, env: Any) -> Any:
    return upload(lanes, sys.modules["torch"].device(_inner(env).device))


def _lanes_or(chosen: Any, all_lanes: Indices) -> Indices:
    if chosen is None:
        return all_lanes
    return np.unique(to_numpy(chosen)).astype(np.int64)
