"""What the stepping loop needs of a group of envs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from rollstore.collection.envs.arrays import Arrays
from rollstore.collection.envs.batch import Rows, batcher
from rollstore.collection.envs.status import new_status
from rollstore.policies.agents import AgentLayout

Infos = Sequence[dict[str, Any]]
# next_obs, reward (float64), terminated, truncated, extras such as "cost", infos
Outcome = tuple[Any, Any, NDArray[np.bool_], NDArray[np.bool_], dict[str, Any], Infos]


class Envs(ABC):
    """Envs with the same spaces, any subset of which can be reset or stepped.

    `envs` arguments are ascending. Results have one row for each, and the caller owns their arrays.
    """

    pausable = True
    """Whether envs that are left out of a step stand still. If not, they move on unrecorded."""
    seeded = True
    """Whether `reset` applies its seeds."""
    no_final_obs: NDArray[np.bool_] | None = None
    """The rows of the last step that ended an episode without its true observation, if there are any."""
    own_obs: Any = None
    """The newest observations of all envs, as the env returned them, if the policy is to get those."""
    agents: AgentLayout | None = None
    spec: Any = None
    originals: Sequence[Any] = ()
    """The user's own env objects."""
    metadata: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self, num_envs: int, observation_space: Space[Any], action_space: Space[Any], arrays: Arrays | None = None
    ) -> None:
        self.arrays = arrays or Arrays()
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self.observations = batcher("obs", observation_space, self.arrays)
        self.actions = batcher("action", action_space, self.arrays, warn=False)
        self.status = new_status()

    def _explain(self, error: Exception) -> None:
        """Raise a better error, if there is one, for this of the very first step."""
        if advice := self.arrays.advice():
            raise TypeError(f"env.step: {type(error).__name__}: {error}. {advice}") from error

    @property
    def limit(self) -> int | None:
        """The greatest length of an episode, if it is known."""
        limit = getattr(self.spec, "max_episode_steps", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @abstractmethod
    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        """Start an episode in each of `envs`, and return their observations and infos."""

    @abstractmethod
    def step(self, envs: Rows, action: Any) -> Outcome:
        """Step `envs`, leaving `action` unchanged. The observation of an episode's last step is its true one."""

    def ready(self) -> NDArray[np.bool_] | None:
        """Return which envs could start an episode now, or None if any can."""
        return None

    def make_ready(self, rng: np.random.Generator) -> None:
        """Make more envs ready. Called only while no episode is open."""
        return

    def regroup(self) -> None:
        """Learn that a run begins with no episode open."""
        return

    def forget(self) -> None:
        """Learn that a call may have been interrupted, so that nothing is known of the envs' state."""
        return

    def action_masks(self, envs: Rows) -> Any:
        """Return what these envs' own `action_masks` do, if they have that method."""
        return None

    def expect_tasks(self) -> None:
        """Prepare for resets with options, or raise if these envs cannot take any."""
        return

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """Return what each env's method of this name does, or the attribute if it is no method."""
        raise AttributeError(f"{type(self).__name__} passes on no calls, such as {name}")

    def set_attr(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} passes on no attributes, such as {name}")

    def over(self, copies: Sequence[Any]) -> Envs:
        """Return the same kind of object for copies of `originals`."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """Return what a collector's state needs, apart from `originals`."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, now that `originals` have their saved attributes."""
        return

    def render(self, envs: Rows) -> list[Any]:
        """Render `envs`, and return their frames if the render mode makes any."""
        raise ValueError(f"render: {type(self).__name__} cannot render")

    def close(self) -> None:
        """Close the envs that were made for this object, and leave the user's own open."""
        return
