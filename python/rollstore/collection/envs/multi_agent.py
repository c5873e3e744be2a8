"""Shows a PettingZoo parallel env as one env whose values have an agent axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from rollstore.collection.envs.arrays import reals
from rollstore.collection.envs.batch import batcher, first, zeros
from rollstore.policies.agents import AgentLayout


def is_parallel(env: Any) -> bool:
    """Tell a PettingZoo env by its spaces, which are functions of the agent."""
    if not callable(getattr(env, "observation_space", None)):
        return False
    if hasattr(type(env), "agent_iter"):
        raise TypeError("env: expected a PettingZoo parallel env, got a turn-based one" + _cure(env))
    return True


def _cure(env: Any) -> str:
    if getattr(env, "metadata", {}).get("is_parallelizable"):
        return "; make it with parallel_env()"
    return ". This game has no parallel form: wrap it as a Gymnasium env that plays one side"


class _AgentAxis:
    """Joins one value per agent: along a new axis if all have the same space, or else in a dict by name."""

    def __init__(self, name: str, by_agent: Mapping[Any, Space[Any]]) -> None:
        self._agents = list(by_agent)
        one = by_agent[self._agents[0]]
        self.is_alike = all(space == one for space in by_agent.values())
        self._batcher = batcher(name, one)
        self._absent = {agent: first(zeros(space, 1)) for agent, space in by_agent.items()}
        self.space: Space[Any] = (
            _with_axis(one, len(by_agent))
            if self.is_alike
            else spaces.Dict([(str(agent), space) for agent, space in by_agent.items()])
        )

    def join(self, values: Mapping[Any, Any]) -> Any:
        row = [values.get(agent, self._absent[agent]) for agent in self._agents]
        return self._batcher.stack(row) if self.is_alike else dict(zip(map(str, self._agents), row, strict=True))

    def split(self, value: Any) -> dict[Any, Any]:
        row = self._batcher.split(value) if self.is_alike else [value[str(agent)] for agent in self._agents]
        return dict(zip(self._agents, row, strict=True))


def _with_axis(space: Space[Any], n: int) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_axis(part, n)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_with_axis(part, n) for part in space.spaces])
    if isinstance(space, spaces.Text):
        raise ValueError(f"env: a Text space cannot have an agent axis, got {space}")
    return batch_space(space, n)


class Agents:
    """The agents are in the order of `possible_agents`. One that is absent reads as zeros."""

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise ValueError("env: a parallel env needs possible_agents, which fixes the order of the agent axis")
        self._env = env
        self._names = list(env.possible_agents)
        self.observations = _AgentAxis("obs", {name: env.observation_space(name) for name in self._names})
        self.actions = _AgentAxis("action", {name: env.action_space(name) for name in self._names})
        self.observation_space, self.action_space = self.observations.space, self.actions.space
        own = {name: (env.observation_space(name), env.action_space(name)) for name in self._names}
        self.layout = AgentLayout(own, (not self.observations.is_alike, not self.actions.is_alike))
        self._last: dict[str, list[Any]] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self._env.reset(seed=seed, options=options)
        return self.observations.join(obs), {str(name): info for name, info in infos.items()}

    def step(self, action: Any) -> tuple[Any, ...]:
        acting = list(self._env.agents)
        actions = self.actions.split(action)
        return self.join(acting, self._env.step({name: actions[name] for name in acting}))

    def join(self, acting: Sequence[Any], result: Sequence[Any]) -> tuple[Any, ...]:
        """Return a five-value step for what the env returned after the agents `acting` had acted."""
        obs, rewards, terminations, truncations, infos = result
        names = self._names
        self._last = {
            "agent_present": [name in acting for name in names],
            "agent_terminated": [bool(terminations.get(name, False)) for name in names],
            "agent_truncated": [bool(truncations.get(name, False)) for name in names],
        }
        if any("cost" in infos.get(name, ()) for name in names):
            self._last["cost"] = [infos.get(name, {}).get("cost", 0.0) for name in names]
        ends = zip(self._last["agent_terminated"], self._last["agent_truncated"], strict=True)
        ended = {name: end for name, end in zip(names, ends, strict=True) if any(end)}
        over = all(name in ended for name in self._env.agents)
        # If time ran out for any agent that was left, the team's future is not zero.
        terminated = over and bool(ended) and all(end[0] for end in ended.values())
        truncated = over and (not terminated or any(end[1] for end in ended.values()))
        reward = reals("reward", [rewards.get(name, 0.0) for name in names])
        info = {str(name): value for name, value in infos.items()}
        return self.observations.join(obs), reward, terminated, truncated, info

    @staticmethod
    def extras(envs: Sequence[Agents]) -> dict[str, Any]:
        """Return the per-agent extras of these envs' latest steps."""
        keys = ("agent_present", "agent_terminated", "agent_truncated")
        extras = {key: np.array([env._last[key] for env in envs]) for key in keys}
        if any("cost" in env._last for env in envs):
            extras["cost"] = reals("cost", [env._last.get("cost", [0.0] * len(env._names)) for env in envs])
        return extras
