"""PufferLib's vector envs, in which each agent is a lane."""

from __future__ import annotations

from typing import Any

from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.vector import VectorEnvs


class PufferEnvs(VectorEnvs):
    usual_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("pufferlib", env) and hasattr(env, "single_observation_space") and hasattr(env, "num_agents")

    @classmethod
    def count_envs(cls, env: Any) -> int:
        count = int(env.num_agents)
        if getattr(env, "agents_per_batch", count) != count:
            raise ValueError(f"env: expected a vector env that steps all its {count} agents, got a smaller batch_size")
        return count
