"""The option `noise`."""

from __future__ import annotations

from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.trees import put, take
from rollstore.collection.loop.stage import Stage
from rollstore.policies.base import Context
from rollstore.policies.noise import Noise
from rollstore.storage.block import Columns, Indices


class Exploration(Stage):
    """Keeps the noise's state for each lane, if it has one."""

    def __init__(self, noise: Noise, envs: Envs) -> None:
        noise._check(envs.action_space)
        self.noise, self._envs = noise, envs
        self.state = noise._initial_state(envs.num_envs, envs.action_space)

    def started(self, block: Arrived) -> None:
        if self.state is not None:
            self.state[block.lanes] = 0

    def chosen(self, lanes: Indices, action: Columns, context: Context) -> Columns:
        actions, state = self._envs.actions, take(self.state, lanes)
        noisy, state = self.noise._apply(actions.nest(action), state, self._envs.action_space, context)
        self.state = put(self.state, lanes, state)
        return actions.conform(noisy, len(lanes))
