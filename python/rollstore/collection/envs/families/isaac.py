"""Isaac Lab's envs and mjlab's, which have their interface, bare or in their wrappers for RSL-RL, skrl and rl_games."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import ArrayKind, concatenate
from rollstore.collection.envs.base import is_from
from rollstore.collection.envs.families.simulator import SimulatorEnvs
from rollstore.collection.envs.legacy_gym import current_space
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.values import values_of
from rollstore.collection.envs.vector_spaces import dtypes_of, is_unbatched, with_dtypes
from rollstore.collection.options import Autoreset
from rollstore.storage.block import Indices


class IsaacEnvs(SimulatorEnvs):
    """They declare every term as float32, even a camera's bytes, so the first observations decide the dtypes."""

    wrapper_packages = ("gymnasium.", "isaaclab", "mjlab.", "skrl.")

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        if hasattr(getattr(supply.envs[0], "unwrapped", supply.envs[0]), "possible_agents"):
            raise TypeError(
                "env: expected one observation and one reward for each env, got a DirectMARLEnv, which has them for "
                "each agent. Wrap it in isaaclab.envs.multi_agent_to_single_agent"
            )
        super().__init__(supply, arrays, autoreset)
        self._knows_dtypes = False
        if self.autoreset == "disabled" and hasattr(self.env, "get_observations"):
            raise ValueError(
                f"env: {type(self.env).__name__} cannot reset single envs, which auto_reset=False needs. "
                "Pass the env inside it, `env.unwrapped`"
            )

    @staticmethod
    def recognises(env: Any) -> bool:
        if not (is_from("isaaclab", env) or is_from("mjlab", env)):
            return False
        return hasattr(getattr(env, "unwrapped", env), "num_envs") and not is_unbatched(env)

    def single_spaces(self) -> tuple[Space[Any], Space[Any]]:
        observation_space, action_space = super().single_spaces()
        # Before Isaac Lab 2.3, the wrapper for RSL-RL gives only this group.
        if "num_privileged_obs" in dir(self.env) and isinstance(observation_space, spaces.Dict):
            return observation_space["policy"], action_space
        return observation_space, action_space

    def stated_autoreset(self) -> Autoreset | None:
        config = getattr(self.simulator, "cfg", None)
        return "same_step" if getattr(config, "auto_reset", True) else "disabled"

    def learn_from(self, obs: Any) -> None:
        if not self._knows_dtypes:
            self.observations = values_of("obs", with_dtypes(self.observation_space, dtypes_of(obs)), self.arrays)
            self._knows_dtypes = True

    def fits_space(self, stored: Space[Any]) -> bool:
        return bool(stored == with_dtypes(self.observation_space, dtypes_of(stored)))

    def choosing(self, lanes: Indices) -> dict[str, Any]:
        return {"env_ids": self.on_its_device(lanes)}

    def chosen_by(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Indices:
        """Releases differ in the position of `env_ids`."""
        positional = dict(zip(inspect.signature(self.simulator.reset).parameters, arguments, strict=False))
        return self.lanes_of(keywords.get("env_ids", positional.get("env_ids")))

    def read_step(self, result: Sequence[Any]) -> Sequence[Any]:
        *values, info = super().read_step(result)
        simulator = self.simulator
        if info.get("final_obs") is not None:
            info = {**info, "final_obs": self.as_given(info["final_obs"])}
            # They stay in the info from step to step, and a reset from the simulator's window does not renew them.
            if hasattr(simulator, "reset_buf"):
                info.setdefault("_final_obs", simulator.reset_buf)
        if len(values) == 3 and "time_outs" in info and hasattr(simulator, "reset_terminated"):
            # A wrapper's one flag hides that an env has failed in the very step in which its time ran out.
            values[2:] = simulator.reset_terminated, info["time_outs"]
        return *values, info

    def as_given(self, groups: Any) -> Any:
        """Return the simulator's observations in the form in which its wrapper gives them."""
        return groups


class RlGamesEnvs(IsaacEnvs):
    """The wrapper clips and joins the groups, and its `reset` gives no info."""

    @staticmethod
    def recognises(env: Any) -> bool:
        return is_from("isaaclab", env) and "rlg_num_states" in dir(env)

    def single_spaces(self) -> tuple[Space[Any], Space[Any]]:
        parts = {"obs": current_space(self.env.observation_space)}
        if self.env.rlg_num_states:
            parts["states"] = current_space(self.env.state_space)
        is_dict = "states" in parts or hasattr(self.env, "_obs_groups")  # Since Isaac Lab 2.3 it always is.
        return spaces.Dict(parts) if is_dict else parts["obs"], current_space(self.env.action_space)

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        return result, {}

    def as_given(self, groups: Any) -> Any:
        return self.env._process_obs(dict(groups))

    def all_pictures(self) -> Any:
        return self.simulator.render()


class SkrlEnvs(IsaacEnvs):
    """The wrapper flattens the policy's group, adds an axis to the rewards, and resets only the first time."""

    @staticmethod
    def recognises(env: Any) -> bool:
        return type(env).__module__.startswith("skrl") and is_from("isaaclab", env)

    def single_spaces(self) -> tuple[Space[Any], Space[Any]]:
        space = current_space(self.env.observation_space)
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            space = spaces.Box(-np.inf, np.inf, (_width(space),), np.float32)
        return space, current_space(self.env.action_space)

    def reset_all(self, seed: int | None) -> Any:
        self.env._reset_once, self.env._seed = True, None
        return super().reset_all(seed)

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._obs is not None:  # The episodes go on.
            return self._in_env(lambda: self.env.reset(*arguments, **keywords))
        self.env._reset_once = True
        return super().follow_reset(arguments, keywords)

    def read_step(self, result: Sequence[Any]) -> Sequence[Any]:
        obs, reward, *others = result
        return super().read_step((obs, reward.reshape(-1), *others))

    def as_given(self, groups: Any) -> Any:
        return _flat(groups["policy"])

    def all_pictures(self) -> Any:
        return self.simulator.render()


def _width(space: Any) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_width, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return sum(map(_width, space.spaces))
    return int(np.prod(space.shape))


def _flat(values: Any) -> Any:
    """One row for each env, with a dict's parts in the order of their keys."""
    if isinstance(values, Mapping):
        values = [values[key] for key in sorted(values.keys())]
    if isinstance(values, list | tuple):
        return concatenate([_flat(part) for part in values], axis=1)
    return values.reshape(len(values), -1)
