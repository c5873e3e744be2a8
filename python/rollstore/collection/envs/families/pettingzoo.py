"""PettingZoo's parallel envs. Each is one lane, whose values have an agent axis in the order of `possible_agents`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from rollstore.collection.envs.arrays import reals
from rollstore.collection.envs.base import Arrived, seed_origins
from rollstore.collection.envs.results import step_columns
from rollstore.collection.envs.serial import Infos, SerialEnvs
from rollstore.collection.envs.values import values_of, zero
from rollstore.interrupts import interruptible
from rollstore.policies.agents import AgentLayout
from rollstore.storage.block import Columns, Indices


class ParallelEnvs(SerialEnvs):
    """An agent that is absent reads as zeros."""

    @staticmethod
    def recognises(env: Any) -> bool:
        """Its spaces are functions of the agent."""
        return callable(getattr(env, "observation_space", None))

    def spaces_of(self, env: Any) -> tuple[Space[Any], Space[Any]]:
        _check_is_parallel(env)
        self._names = list(env.possible_agents)
        own = {name: (env.observation_space(name), env.action_space(name)) for name in self._names}
        self._obs_axis = _AgentAxis("obs", {name: pair[0] for name, pair in own.items()})
        self._action_axis = _AgentAxis("action", {name: pair[1] for name, pair in own.items()})
        self.agents = AgentLayout(own, (not self._obs_axis.is_alike, not self._action_axis.is_alike))
        return self._obs_axis.space, self._action_axis.space

    def resetter(self, env: Any) -> Callable[[int | None, Any], Any]:
        return lambda seed, task: env.reset(seed=seed, options=task)

    def stepper(self, env: Any) -> Callable[[Any], Any]:
        return functools.partial(self._step_env, env)

    def _step_env(self, env: Any, action: Any) -> Any:
        actions = self._action_axis.split(action)
        return _with_agents(env, {name: actions[name] for name in env.agents})

    def read_reset(self, result: Any) -> tuple[Any, dict[str, Any]]:
        obs, infos = result
        return self._obs_axis.join(obs), _by_name(infos)

    def read_steps(self, results: list[Any]) -> tuple[Columns, Infos]:
        acting, left, steps = zip(*results, strict=True)
        obs, rewards, terminations, truncations, infos = zip(*steps, strict=True)
        agents = {
            "agent_present": np.array([[name in own for name in self._names] for own in acting]),
            "agent_terminated": np.array(self._in_order(terminations, False), np.bool_),
            "agent_truncated": np.array(self._in_order(truncations, False), np.bool_),
        }
        costs = [{name: info["cost"] for name, info in own.items() if self._has_cost(name, info)} for own in infos]
        if any(costs):
            agents["cost"] = reals("cost", self._in_order(costs, 0.0))

        ends = map(self._team_flags, left, agents["agent_terminated"], agents["agent_truncated"])
        terminated, truncated = zip(*ends, strict=True)
        columns = self.observations.stack([self._obs_axis.join(own) for own in obs])
        columns |= step_columns(self._in_order(rewards, 0.0), terminated, truncated)
        return columns | agents, [_by_name(own) for own in infos]

    def _has_cost(self, name: Any, info: Any) -> bool:
        return name in self._names and "cost" in info

    def _in_order(self, by_env: Sequence[Mapping[Any, Any]], absent: Any) -> list[list[Any]]:
        return [[values.get(name, absent) for name in self._names] for values in by_env]

    def _team_flags(self, left: Sequence[Any], terminated: Any, truncated: Any) -> tuple[bool, bool]:
        """The episode ends when no agent is left. It is truncated if time ran out for one of the last."""
        ended = terminated | truncated
        if not all(ended[self._names.index(name)] for name in left):
            return False, False
        has_terminated = bool(ended.any() and terminated[ended].all())
        return has_terminated, not has_terminated or bool(truncated.any())

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        result = super().follow_reset(arguments, keywords)
        if arguments:
            self.arrived[-1].origins = seed_origins(arguments[:1])
        return result

    def check_action(self, action: Any) -> None:
        super().check_action(self._action_axis.join(action))

    def follow_step(self, action: Any, lanes: Indices) -> Any:
        sent = self.actions.stack([self._action_axis.join(action)])
        result = _with_agents(self.originals[0], action)
        own, infos = self.read_steps([result])
        self.arrived.append(Arrived.of_steps(lanes, own, sent, infos))
        return result[2]


@interruptible
def _with_agents(env: Any, actions: Mapping[Any, Any]) -> tuple[list[Any], list[Any], Any]:
    """Step the env. Returns the agents that acted, those that it still lists, and its result."""
    acting = list(env.agents)
    result = env.step(actions)
    return acting, list(env.agents), result


def _by_name(infos: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): info for name, info in infos.items()}


def _check_is_parallel(env: Any) -> None:
    if hasattr(type(env), "agent_iter"):
        problem = "env: expected a PettingZoo parallel env, got a turn-based one"
        if getattr(env, "metadata", {}).get("is_parallelizable"):
            raise TypeError(f"{problem}; make it with parallel_env()")
        raise TypeError(f"{problem}. This game has no parallel form: wrap it as a Gymnasium env that plays one side")
    if not getattr(env, "possible_agents", None):
        raise ValueError("env: a parallel env needs possible_agents, which fixes the order of the agent axis")


class _AgentAxis:
    """Joins one value per agent: along a new axis if all have the same space, or else in a dict by name."""

    def __init__(self, key: str, by_agent: Mapping[Any, Space[Any]]) -> None:
        self._agents = list(by_agent)
        one = by_agent[self._agents[0]]
        self.is_alike = all(space == one for space in by_agent.values())
        self._values = values_of(key, one)
        self._absent = {agent: zero(space) for agent, space in by_agent.items()}
        self.space: Space[Any]
        if self.is_alike:
            self.space = _with_axis(one, len(by_agent))
        else:
            self.space = spaces.Dict([(str(agent), space) for agent, space in by_agent.items()])

    def join(self, values: Mapping[Any, Any]) -> Any:
        row = [values.get(agent, self._absent[agent]) for agent in self._agents]
        if self.is_alike:
            return self._values.nest(self._values.stack(row))
        return dict(zip(map(str, self._agents), row, strict=True))

    def split(self, value: Any) -> dict[Any, Any]:
        if not self.is_alike:
            return {agent: value[str(agent)] for agent in self._agents}
        row = self._values.split(self._values.conform(value, len(self._agents)))
        return dict(zip(self._agents, row, strict=True))


def _with_axis(space: Space[Any], count: int) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_axis(part, count)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_with_axis(part, count) for part in space.spaces])
    if isinstance(space, spaces.Text):
        raise ValueError(f"env: a Text space cannot have an agent axis, got {space}")
    return batch_space(space, count)
