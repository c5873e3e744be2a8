"""Gymnasium's vector envs that are made of single envs, and SuperSuit's, which have their interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from rollstore.arrays import ArrayKind
from rollstore.collection.envs import attributes
from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.infos import VectorInfos
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.options import Autoreset
from rollstore.storage.block import Columns, Indices


class GymnasiumVectorEnvs(VectorEnvs):
    """From Gymnasium 1.1 on, each of its envs can be reset by itself, with its own seed and options."""

    usual_autoreset = "same_step" if gymnasium.__version__.startswith("0.") else "next_step"

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        super().__init__(supply, arrays, autoreset)
        self._can_choose = hasattr(self.env.unwrapped, "autoreset_mode")
        # Vector wrappers that keep statistics do not all survive a partial reset, so none is made unasked.
        if self._can_choose and self.env is self.env.unwrapped and self.autoreset == "next_step":
            self._resets_by_hand = True
        self.seeded = self._can_choose and self._resets_by_hand

    @staticmethod
    def recognises(env: Any) -> bool:
        kinds = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
        return isinstance(getattr(env, "unwrapped", env), kinds)

    def expect_tasks(self) -> None:
        if not self._can_choose:
            super().expect_tasks()
        self._resets_by_hand = self.seeded = True

    def reset(self, lanes: Indices, seeds: list[int] | None, tasks: list[Any] | None) -> None:
        if tasks is None:
            super().reset(lanes, seeds, tasks)
            return
        if self._obs is None:
            self._reset_chosen(lanes, seeds)
        infos = []
        for row, task in enumerate(tasks):
            if not isinstance(task, dict | None):
                raise TypeError(f"tasks: a vector env takes dicts as reset options, got {type(task).__name__}")
            self._reset_chosen(lanes[row : row + 1], seeds and seeds[row : row + 1], task)
            infos.append(VectorInfos(self._info, lanes)[row])
        block = self._starts_of(lanes)
        block.infos = infos
        self.arrived.append(block)

    def seeds_of(self, lanes: Indices, seed: Any) -> list[Any]:
        if isinstance(seed, int):
            return [seed + lane for lane in lanes.tolist()]
        return [None if seed is None else seed[lane] for lane in lanes.tolist()]

    def _has_reset_others(self, lanes: Indices, before: Columns) -> bool:
        return False

    def _all_have(self, name: str) -> bool:
        """It is asked first, since Gymnasium ends its processes after an error in one."""
        return not self._can_choose or all(self.env.unwrapped.call("has_wrapper_attr", name))

    def all_action_masks(self) -> Any:
        masks = super().all_action_masks()
        if masks is None and self._can_choose and self._all_have("action_masks"):
            return self.env.unwrapped.call("action_masks")
        return masks

    def call_envs(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        if not self._all_have(name):
            raise AttributeError(f"the envs have no attribute {name!r}")
        return list(self.env.unwrapped.call(name, *arguments, **keywords))

    def set_in_envs(self, name: str, value: Any) -> None:
        if not self._all_have(name):
            raise attributes.unknown_attribute(self.env, name)
        self.env.unwrapped.set_attr(name, [value] * self.num_envs)


class SuperSuitEnvs(VectorEnvs):
    usual_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("supersuit", env) and VectorEnvs.recognises(env)

    def all_pictures(self) -> Any:
        return _pictures_of_games(self.env)


def _pictures_of_games(env: Any) -> Any:
    """Each agent gets the picture of its game. SuperSuit itself renders only the first game."""
    if hasattr(env, "vec_envs"):
        return [frame for part in env.vec_envs for frame in _pictures_of_games(part)]
    frame = env.render()
    if hasattr(env, "par_env") or env.num_envs == 1:
        return [frame] * env.num_envs
    return [frame]
