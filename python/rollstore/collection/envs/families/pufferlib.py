"""PufferLib's vector envs, in which each agent is a lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.options import Autoreset


class PufferEnvs(VectorEnvs):
    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("pufferlib", env) and hasattr(env, "single_observation_space") and hasattr(env, "num_agents")

    @classmethod
    def count_envs(cls, env: Any) -> int:
        count = int(env.num_agents)
        if getattr(env, "agents_per_batch", count) != count:
            raise ValueError(f"env: expected a vector env that steps all its {count} agents, got a smaller batch_size")
        return count

    def stated_autoreset(self) -> Autoreset | None:
        """A native env resets within the step. An emulated one is reset in the next, by a vector env around it."""
        if not getattr(getattr(self.env, "driver_env", self.env), "emulated", False):
            return "same_step"
        return "next_step" if hasattr(self.env, "driver_env") else "disabled"

    def make_ready(self, rng: np.random.Generator) -> None:
        self._was_seeded = False  # Without a seed it takes 42, and would repeat its episodes.
        super().make_ready(rng)

    def read_step(self, result: Sequence[Any]) -> Sequence[Any]:
        if np.ndim(result[1]):
            return result
        obs, *numbers, info = result  # Those of one emulated env have no axis for the agents.
        return obs, *(np.reshape(number, 1) for number in numbers), [info]
