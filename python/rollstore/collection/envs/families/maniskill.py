"""ManiSkill's envs, bare or in its vector wrapper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.families.simulator import SimulatorEnvs
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.envs.wrappers import all_layers
from rollstore.collection.options import Autoreset
from rollstore.storage.block import Indices


class ManiSkillEnvs(SimulatorEnvs):
    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("mani_skill", env) and VectorEnvs.recognises(env)

    def stated_autoreset(self) -> Autoreset | None:
        """Only its vector wrapper resets. The metadata says so even with `auto_reset=False`, and of other envs too."""
        if any(vars(layer).get("auto_reset") for layer in all_layers(self.env)):
            return "same_step"
        return "disabled"

    def choosing(self, lanes: Indices) -> dict[str, Any]:
        return {"options": {"env_idx": self.on_its_device(lanes)}}

    def chosen_by(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Indices:
        options = keywords.get("options", arguments[1] if len(arguments) > 1 else None)
        return self.lanes_of((options or {}).get("env_idx"))

    def read_step(self, result: Sequence[Any]) -> Sequence[Any]:
        """When any env has ended, the info is the reset's. That of the step is set aside, for all envs."""
        *values, info = super().read_step(result)
        if isinstance(info.get("final_info"), Mapping):
            final = {key: info[key] for key in ("final_observation", "_final_observation") if key in info}
            info = {**info["final_info"], **final}
        return *values, info
