"""EnvPool, which is seeded when it is made, and whose partial reset returns only the rows that it reset."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.collection.envs.base import Arrived, is_from
from rollstore.collection.envs.infos import VectorInfos, per_env
from rollstore.collection.envs.vector import VectorEnvs, check_steps_all
from rollstore.interrupts import interruptible
from rollstore.storage.block import Indices, take_columns


class EnvPoolEnvs(VectorEnvs):
    usual_autoreset = "next_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("envpool", env)

    @classmethod
    def count_envs(cls, env: Any) -> int:
        if not hasattr(env, "observation_space"):
            raise TypeError(f'env: expected an EnvPool made with env_type="gymnasium", got {type(env).__name__}')
        return check_steps_all(env, int(_config(env)["num_envs"]))

    def draw_seed(self, rng: np.random.Generator) -> int | None:
        return None

    def check_repeats(self, make_another: Any) -> None:
        if make_another is not None:
            with contextlib.closing(make_another()) as other:
                if _config(other)["seed"] != _config(self.env)["seed"]:
                    return
        raise ValueError(
            "env: EnvPool is seeded when it is made, so workers and resumed runs would repeat episodes. "
            "Pass a function that takes a seed: lambda seed: envpool.make(..., seed=seed)"
        )

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        chosen = keywords.get("env_id", arguments[0] if arguments else None)
        if chosen is None and len(self.chosen_by(arguments, keywords)) == self.num_envs:
            return super().follow_reset(arguments, keywords)
        result = self._in_env(lambda: self.env.reset(*arguments, **keywords))
        obs, info = self.read_reset(result)
        lanes = np.asarray(info["env_id"], np.int64)  # It returns only the envs that it has reset.
        rows = np.argsort(lanes)
        self._is_first[lanes], self._is_last[lanes] = True, False
        columns = take_columns(self.observations.conform(obs, len(lanes)), rows)
        self.arrived.append(Arrived.of_starts(lanes[rows], columns, VectorInfos(per_env(info, len(lanes)), rows)))
        return result

    @interruptible
    def render(self, lanes: Indices) -> list[Any]:
        return [self.env.render(lane)[0] for lane in lanes.tolist()]

    def pictures(self, lanes: Indices) -> list[Any]:
        return self.render(lanes)


def _config(env: Any) -> Mapping[str, Any]:
    config: Mapping[str, Any] = getattr(env, "unwrapped", env).config
    return config
