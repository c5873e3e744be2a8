"""One policy for each agent of a PettingZoo env."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from rollstore.arrays import to_numpy
from rollstore.nested import leaves, map_leaves
from rollstore.policies.base import Context, Policy


class AgentLayout(NamedTuple):
    """How an env's values are made of its agents'.

    Attributes:
        spaces: Each agent's observation and action spaces, in the order of the agent axis.
        by_name: For observations and for actions: whether they are a dict by agent, and have no agent axis.
    """

    spaces: Mapping[Any, tuple[Space[Any], Space[Any]]]
    by_name: tuple[bool, bool]


class AgentPolicies(Policy):
    """Each sees its own agent's values, without the agent axis. Extras get that axis, and NaN where not given."""

    _needs_numpy = True

    def __init__(self, policies: Mapping[Any, Policy]) -> None:
        self.policies = dict(policies)
        self.name = ", ".join(f"{agent}: {policy.name}" for agent, policy in self.policies.items())
        self._may_give_extras = any(policy._may_give_extras for policy in self.policies.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return AgentPolicies, (self.policies,)

    def bind_agents(self, layout: AgentLayout | None, guarded: Callable[[Policy], Callable[..., Any]]) -> None:
        """`guarded` gives what is to be called in place of a policy's `act`."""
        if layout is None or layout.spaces.keys() != self.policies.keys():
            expected = "a PettingZoo parallel env" if layout is None else f"the agents {list(layout.spaces)}"
            raise ValueError(
                f"policy: a dict has a policy for each agent; expected {expected}, got {list(self.policies)}"
            )
        self._layout = layout
        for agent, spaces in layout.spaces.items():
            self.policies[agent].bind(*spaces)
        self._acts = {agent: guarded(self.policies[agent]) for agent in layout.spaces}

    def initial_state(self, n: int) -> Any:
        states = {str(agent): policy.initial_state(n) for agent, policy in self.policies.items()}
        return states if any(state is not None for state in states.values()) else None

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        results, masks = {}, context.action_mask
        for number, (agent, act) in enumerate(self._acts.items()):
            own = (
                obs[str(agent)]
                if self._layout.by_name[0]
                else map_leaves(lambda leaf, at=number: leaf[:, at].copy(), obs)
            )
            mask = None if masks is None else masks.reshape(len(masks), len(self._acts), -1)[:, number]
            results[str(agent)] = act(own, state and state[str(agent)], replace(context, action_mask=mask))
        actions = {agent: to_numpy(result[0]) for agent, result in results.items()}
        given = [to_numpy(dict(result[2] or {})) for result in results.values()]
        extras = {name: _joined(name, given) for name in dict.fromkeys(name for own in given for name in own)}
        action = actions if self._layout.by_name[1] else _stacked("action", list(actions.values()))
        return action, state and {agent: result[1] for agent, result in results.items()}, extras


def _joined(name: str, given: Sequence[Mapping[str, Any]]) -> Any:
    def missing(leaf: Any) -> Any:
        if leaf.dtype.kind != "f":
            raise ValueError(
                f"{name}: expected this extra from every agent's policy, since {leaf.dtype} has no NaN to stand for a "
                "missing value. Give it as floats, or from all"
            )
        return np.full_like(leaf, np.nan)

    example = next(own[name] for own in given if name in own)
    return _stacked(name, [own[name] if name in own else map_leaves(missing, example) for own in given])


def _stacked(name: str, each: Sequence[Any]) -> Any:
    shapes = [{key: leaf.shape for key, leaf in leaves(own, name).items()} for own in each]
    if odd := next((shape for shape in shapes if shape != shapes[0]), None):
        raise ValueError(f"policy: expected the same shape from every agent's, {shapes[0]}, got {odd}")
    return map_leaves(lambda *parts: np.stack(parts, axis=1), *each)
