"""From observations to the actions that envs receive: the policy, its recurrent state, and clipping."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.status import POLICY, WHERE, env_range
from rollstore.collection.envs.trees import Nesting, check_rows, copy, put, take
from rollstore.collection.loop.masks import ActionMasks
from rollstore.collection.loop.observations import stacked_space
from rollstore.collection.loop.stage import Stage
from rollstore.collection.options import Options
from rollstore.interrupts import interruptible
from rollstore.policies.adapters import is_module
from rollstore.policies.agents import AgentPolicies
from rollstore.policies.base import Context, Policy
from rollstore.policies.uniform import RandomPolicy, legal, uniform
from rollstore.storage.block import Columns, Indices
from rollstore.storage.schema import STEP_KEYS

NO_STREAM = contextlib.nullcontext()


class Memory(Stage):
    """A recurrent policy's state in each lane, which restarts with each episode."""

    def __init__(self, policy: Policy, envs: Envs) -> None:
        self.policy, self._envs = policy, envs
        self.state = initial_state(policy, envs.num_envs)

    def started(self, block: Arrived) -> None:
        self._envs.status[WHERE] = POLICY
        self.state = put(copy(self.state), block.lanes, initial_state(self.policy, len(block.lanes)))

    def of(self, lanes: Indices) -> Any:
        return self.state if len(lanes) == self._envs.num_envs else take(self.state, lanes)

    def keep(self, lanes: Indices, state: Any) -> None:
        check_rows("state", state, len(lanes))
        self.state = state if len(lanes) == self._envs.num_envs else put(self.state, lanes, state)


@interruptible
def initial_state(policy: Policy, count: int) -> Any:
    state = policy.initial_state(count)
    check_rows("initial_state", state, count)
    return state


def _checked(result: Any) -> tuple[Any, Any, Any]:
    """Return what a policy's `act` returned, if that is an action, a state and extras."""
    if not isinstance(result, tuple) or len(result) != 3:
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"policy.act: expected (action, state, extras), got {got}")
    return result


class Actor:
    """Acts for the lanes of one worker.

    Attributes:
        nesting: How the observations, the actions and the extras nest, as they are stored.
        memory: The policy's state, if it has one.
        torch_stream: The context in which torch's draws follow the seed.
        masks: The legal actions, if the user or the policy wants them.
        is_random: The policy is that of random actions.
        takes_loops_arrays: The policy can be given the loop's own observations, since it leaves them as they are.
        takes_envs_arrays: It can be given the env's own tensors.
    """

    def __init__(self, policy: Policy, envs: Envs, options: Options, rng: np.random.Generator) -> None:
        self._envs, self._is_numpy = envs, envs.arrays.kind == "numpy"
        self.nesting = Nesting(obs=envs.observations, action=envs.actions)
        self._seen_space = envs.observation_space
        if options.frame_stack > 1:
            self._seen_space = stacked_space(envs.observation_space, options.frame_stack)
        self._numbers = np.array(env_range(envs.status), np.int64)
        self._deterministic, self._clip = options.deterministic, options.clip_actions
        self._draw = uniform(envs.action_space)
        self.masks = ActionMasks(envs, stored=True) if options.action_mask else None
        self.memory: Memory | None = None
        self.policy = policy
        self._take_generator(rng)
        self.set_policy(policy, keep_state=False)

    def _take_generator(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._torch_seed: int | None = int(rng.integers(1 << 62))
        self.torch_stream: Any = NO_STREAM

    def reseed(self, rng: np.random.Generator) -> None:
        """Draw from another generator, as if the actor had been made with it."""
        self._take_generator(rng)
        self._act = self._guarded(self.policy)

    def set_policy(self, policy: Policy, *, keep_state: bool) -> None:
        """Act with `policy` from now on. Open episodes keep their state only if it is of the same class."""
        self._bind(policy)
        self._act = self._guarded(policy)
        if not (keep_state and type(policy).__qualname__ == type(self.policy).__qualname__):
            memory = Memory(policy, self._envs)
            self.memory = None if memory.state is None else memory
        if self.memory is not None:
            self.memory.policy = policy
        if policy._needs_action_mask and self.masks is None:
            self.masks = ActionMasks(self._envs, stored=False)
        self.policy, self.is_random = policy, type(policy) is RandomPolicy
        self.takes_loops_arrays = self._is_numpy and not policy._may_change_obs
        self.takes_envs_arrays = not self._is_numpy and not policy._needs_numpy

    @interruptible
    def _bind(self, policy: Policy) -> None:
        if not isinstance(policy, AgentPolicies):
            policy.bind(self._seen_space, self._envs.action_space)
        elif self._seen_space is not self._envs.observation_space:
            raise ValueError("frame_stack: expected one policy for all agents, got a dict; stack frames in its state")
        else:
            policy.bind_agents(self._envs.agents, self._guarded)

    def _guarded(self, policy: Policy) -> Callable[..., Any]:
        """Return the policy's `act`, without gradients and with its modules in the mode for acting."""
        if "torch" not in sys.modules or isinstance(policy, RandomPolicy):
            return policy.act
        from rollstore.policies import modules

        if self._torch_seed is not None:
            self.torch_stream, self._torch_seed = modules.TorchStream(self._torch_seed), None
        if isinstance(policy, modules.ModulePolicy):
            return policy.act
        module: Any = policy
        if is_module(policy):
            return modules.acting(module, policy.act)
        return modules.without_gradients(policy.act)

    def share_torch_stream(self) -> None:
        """Leave torch's global generators alone, as a thread beside the user's own must."""
        self._torch_seed, self.torch_stream = None, NO_STREAM

    @interruptible
    def act(self, lanes: Indices, obs: Any, stages: Sequence[Callable[..., Columns]]) -> Columns:
        """Return the columns of the actions and of the policy's extras. `stages` are the run's `Stage.chosen`."""
        actions, memory = self._envs.actions, self.memory
        context = Context(self._numbers.take(lanes), self.rng, self._deterministic, self._mask_of(lanes))
        action, state, extras = _checked(self._act(obs, memory and memory.of(lanes), context))
        if (state is None) != (memory is None):
            raise ValueError("state: expected act() to return a state exactly when initial_state() does")
        if memory is not None:
            memory.keep(lanes, state)
        columns = actions.conform(action, len(lanes))
        for chosen in stages:
            columns = chosen(lanes, columns, context)
        columns = actions.confine(columns, self._clip)
        if extras:
            columns |= self._extra_columns(extras, len(lanes))
        return columns

    def act_randomly(self, lanes: Indices) -> Columns:
        """Return the columns of uniformly random actions. Neither the policy's state moves, nor the noise's."""
        mask = self._mask_of(lanes)
        action = self._draw(self.rng, len(lanes)) if mask is None else legal(self._envs.action_space, self.rng, mask)
        return self._envs.actions.conform(action, len(lanes))

    def _mask_of(self, lanes: Indices) -> Any:
        return None if self.masks is None else self.masks.flags[lanes]

    def copy_for_policy(self, obs: Any, policy: Policy | None = None) -> Any:
        if self._is_numpy or (policy or self.policy)._needs_numpy:
            return copy(to_numpy(obs))
        return self._envs.arrays.hand_out(copy(obs))

    def _extra_columns(self, extras: Any, count: int) -> Columns:
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras: expected a dict from policy.act, got {type(extras).__name__}")
        columns: Columns = {}
        for key, given in extras.items():
            if key in STEP_KEYS:
                raise ValueError(f"extras: expected names other than those of a step's own fields, got {key!r}")
            value = self._envs.arrays.take_in(given)
            check_rows(key, value, count)
            # With tensor envs it may be a view of what the env is about to overwrite.
            columns |= self.nesting.flatten(key, value if self._is_numpy else copy(value))
        return columns

    @interruptible
    def extras_of(self, policy: Policy, obs: Any, lanes: Indices) -> Columns:
        """Return the extras that a policy which is not acting yet would give, so that they get their fields."""
        if not policy._may_give_extras:
            return {}
        with contextlib.suppress(Exception):  # A copy is asked where there can be one, so that its counters stay.
            policy = deepcopy(policy)
        self._bind(policy)
        context = Context(
            self._numbers.take(lanes), np.random.default_rng(0), self._deterministic, self._mask_of(lanes)
        )
        shown, state = self.copy_for_policy(obs, policy), initial_state(policy, len(lanes))
        _, _, extras = _checked(self._guarded(policy)(shown, state, context))
        return to_numpy(self._extra_columns(extras or {}, len(lanes)))  # type: ignore[no-any-return]

    def state(self) -> dict[str, Any]:
        return {
            "generator": self.rng,
            "torch_seed": self._torch_seed,
            "torch_stream": None if self.torch_stream is NO_STREAM else self.torch_stream.state(),
            "policy_state": None if self.memory is None else self.memory.state,
            "action_mask": None if self.masks is None else self.masks.flags,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.rng = state["generator"]
        self._torch_seed, self.torch_stream = state["torch_seed"], NO_STREAM
        if state["torch_stream"] is not None:
            from rollstore.policies.modules import TorchStream

            self.torch_stream = TorchStream.restored(*state["torch_stream"])
        self._act = self._guarded(self.policy)  # If the saved run had not imported torch, its stream begins now.
        if self.memory is not None:
            self.memory.state = state["policy_state"]
        if self.masks is not None and state["action_mask"] is not None:
            self.masks.flags = state["action_mask"]
