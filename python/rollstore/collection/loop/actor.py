"""From observations to the actions that envs receive: the policy, its state, noise and clipping."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Envs, Infos
from rollstore.collection.envs.batch import Rows, check_rows, copy, put, take
from rollstore.collection.envs.status import POLICY, WHERE, env_range
from rollstore.collection.loop.frames import stacked_space
from rollstore.collection.loop.masks import ActionMasks
from rollstore.collection.options import Options
from rollstore.policies.adapters import is_module
from rollstore.policies.agents import AgentPolicies
from rollstore.policies.base import Context, Policy
from rollstore.policies.uniform import RandomPolicy, legal, uniform

_NO_STREAM = contextlib.nullcontext()


class Actor:
    """Acts for one group of envs, and keeps the policy's and the noise's state for each.

    Attributes:
        random: While true, actions are uniformly random and neither state moves.
        own_action: The last ones, before noise and clipping.
        masks: The legal actions, if the user or the policy wants them.
    """

    def __init__(self, policy: Policy, envs: Envs, options: Options, rng: np.random.Generator) -> None:
        self.rng = rng
        self.random = False
        self._torch_stream: contextlib.AbstractContextManager[None] = _NO_STREAM
        self._torch_seed: int | None = int(rng.integers(1 << 62))
        self._envs, self._is_numpy = envs, envs.arrays.kind == "numpy"
        self._seen = (
            envs.observation_space
            if options.frame_stack == 1
            else stacked_space(envs.observation_space, options.frame_stack)
        )
        self.own_action: Any = None
        self._numbers = np.array(env_range(envs.status), np.int64)
        self._deterministic, self._clip = options.deterministic, options.clip_actions
        self._draw = uniform(envs.action_space)
        self.masks = ActionMasks(envs, stored=True) if options.action_mask else None
        self.noise = options.noise
        self._noise_state = None
        if self.noise:
            self.noise._check(envs.action_space)
            self._noise_state = self.noise._initial_state(envs.num_envs, envs.action_space)
        self._state: Any = None
        self.policy = policy
        self.set_policy(policy, keep_state=False)

    def set_policy(self, policy: Policy, *, keep_state: bool) -> None:
        """Act with `policy` from now on. Open episodes keep their state only if it is of the same class."""
        self._bind(policy)
        self._act = self._guarded(policy)
        self._keeps_obs = not policy._may_change_obs and self._is_numpy
        if not (keep_state and type(policy).__qualname__ == type(self.policy).__qualname__):
            self._state = self._initial_state(policy, self._envs.num_envs)
        self.policy = policy
        if policy._needs_action_mask and self.masks is None:
            self.masks = ActionMasks(self._envs, stored=False)

    def _bind(self, policy: Policy) -> None:
        if not isinstance(policy, AgentPolicies):
            policy.bind(self._seen, self._envs.action_space)
        elif self._seen is not self._envs.observation_space:
            raise ValueError("frame_stack: expected one policy for all agents, got a dict; stack frames in its state")
        else:
            policy.bind_agents(self._envs.agents, self._guarded)

    def state(self) -> dict[str, Any]:
        stream: Any = self._torch_stream
        return {
            "generator": self.rng,
            "torch_seed": self._torch_seed,
            "torch_stream": None if stream is _NO_STREAM else stream.state(),
            "policy_state": self._state,
            "noise_state": self._noise_state,
            "action_mask": None if self.masks is None else self.masks.flags,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.rng, self._state, self._noise_state = state["generator"], state["policy_state"], state["noise_state"]
        self._torch_seed, self._torch_stream = state["torch_seed"], _NO_STREAM
        if state["torch_stream"] is not None:
            from rollstore.policies.modules import TorchStream

            self._torch_stream = TorchStream.restored(*state["torch_stream"])
        self._act = self._guarded(self.policy)  # If the saved run had not imported torch, its stream begins now.
        if self.masks is not None and state["action_mask"] is not None:
            self.masks.flags = state["action_mask"]

    @property
    def is_random(self) -> bool:
        return self.random or type(self.policy) is RandomPolicy

    def torch_stream(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the policy's torch draws follow the seed."""
        return self._torch_stream if self.policy._may_draw_from_torch() and not self.random else _NO_STREAM

    def share_torch_stream(self) -> None:
        """Leave torch's global generators alone, as a thread beside the user's own must."""
        self._torch_seed, self._torch_stream = None, _NO_STREAM

    def restart(self, envs: Rows, obs: Any, infos: Infos) -> None:
        """Give these envs, which were just reset, the state in which an episode starts."""
        if self.masks is not None:
            self.masks.started(envs, obs, infos)
        self._envs.status[WHERE] = POLICY
        if self._state is not None:
            self._state = put(copy(self._state), envs, self._initial_state(self.policy, len(envs)))
        if self._noise_state is not None:
            self._noise_state[envs] = 0

    def act(self, obs: Any, envs: Rows, own_obs: Any = None) -> tuple[Any, dict[str, Any]]:
        """Return the actions and the policy's extras. `obs` is left unchanged, and `own_obs` is the env's own of it."""
        n, mask = len(envs), None if self.masks is None else self.masks.of(envs)
        if self.random:
            drawn = self._draw(self.rng, n) if mask is None else legal(self._envs.action_space, self.rng, mask)
            self.own_action = drawn if self._is_numpy else self._envs.arrays.take_in(drawn)
            return self.own_action, {}
        everyone = n == self._envs.num_envs
        state = self._state if everyone or self._state is None else take(self._state, envs)
        context = Context(self._numbers.take(envs), self.rng, self._deterministic, mask)
        result = self._act(obs if self._keeps_obs else self._shown(self.policy, obs, own_obs), state, context)
        action, state, extras = result if type(result) is tuple and len(result) == 3 else _three(result)
        if state is not None or self._state is not None:
            self._keep(state, envs, everyone)
        actions = self._envs.actions
        action = self.own_action = actions.conform(action, n)
        if not self._is_numpy:  # It may be a view of what the env is about to overwrite.
            self.own_action = copy(action)
        if self.noise is not None:
            drift = take(self._noise_state, envs)
            action, drift = self.noise._apply(action, drift, self._envs.action_space, context)
            action, self._noise_state = actions.conform(action, n), put(self._noise_state, envs, drift)
        return actions.confine(action, self._clip), self._extras(extras, n) if extras else {}

    def _shown(self, policy: Policy, obs: Any, own_obs: Any = None) -> Any:
        if self._is_numpy or policy._needs_numpy:
            return copy(to_numpy(obs))
        return self._envs.arrays.hand_out(copy(obs)) if own_obs is None else own_obs

    def _extras(self, extras: Any, n: int) -> dict[str, Any]:
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras: expected a dict from policy.act, got {type(extras).__name__}")
        arrays = {name: self._envs.arrays.take_in(value) for name, value in extras.items()}
        for name, value in arrays.items():
            check_rows(name, value, n)
        return arrays if self._is_numpy else copy(arrays)

    def extras_of(self, policy: Policy, obs: Any, envs: Rows) -> dict[str, Any]:
        """Return the extras that a policy which is not acting yet would give, so that they get a column."""
        if not policy._may_give_extras:
            return {}
        self._bind(policy)
        mask = None if self.masks is None else self.masks.of(envs)
        context = Context(self._numbers.take(envs), np.random.default_rng(0), self._deterministic, mask)
        result = self._guarded(policy)(self._shown(policy, obs), self._initial_state(policy, len(envs)), context)
        return to_numpy(self._extras(_three(result)[2] or {}, len(envs)))  # type: ignore[no-any-return]

    def _guarded(self, policy: Policy) -> Callable[..., Any]:
        if "torch" not in sys.modules or isinstance(policy, RandomPolicy):
            return policy.act
        from rollstore.policies import modules

        if self._torch_seed is not None:
            self._torch_stream, self._torch_seed = modules.TorchStream(self._torch_seed), None
        if isinstance(policy, modules.ModulePolicy):
            return policy.act
        module: Any = policy
        return modules.acting(module, policy.act) if is_module(policy) else modules.without_gradients(policy.act)

    def _initial_state(self, policy: Policy, n: int) -> Any:
        state = policy.initial_state(n)
        check_rows("initial_state", state, n)
        return state

    def _keep(self, state: Any, envs: Rows, everyone: bool) -> None:
        if (state is None) != (self._state is None):
            raise ValueError("state: expected act() to return a state exactly when initial_state() does")
        check_rows("state", state, len(envs))
        self._state = state if everyone else put(self._state, envs, state)


def _three(result: Any) -> tuple[Any, Any, Any]:
    if not isinstance(result, tuple) or len(result) != 3:
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"policy.act: expected (action, state, extras), got {got}")
    return result
