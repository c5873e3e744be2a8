"""The interface between the stepping loop and whatever chooses actions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gymnasium import Space


@dataclass(slots=True)
class Context:
    """What `Policy.act` is told besides the observations.

    Attributes:
        envs: The env that each row of the batch comes from, numbered over all workers.
        rng: The RNG to draw from, so that the run can be repeated from its seed.
        deterministic: Whether to take the most likely action rather than a sample.
        action_mask: With `action_mask=True`, a row of flags for each env, true for the legal actions.
    """

    envs: NDArray[np.int64]
    rng: np.random.Generator
    deterministic: bool = False
    action_mask: NDArray[np.bool_] | None = None


class Policy:
    """Base class for a policy with recurrent state, extras or seeded randomness. A subclass defines `act`.

    A plain function or a `torch.nn.Module` needs none of this, and can be passed as it is.
    """

    _may_change_obs = True
    _may_give_extras = True
    _needs_action_mask = False
    _needs_numpy = False

    @property
    def name(self) -> str:
        """What summaries and a dataset's metadata call this policy. May be assigned."""
        return str(vars(self).get("name", type(self).__name__))

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name: expected a string, got {name!r:.80}")
        vars(self)["name"] = name

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Receive the env's spaces. It is called before the first step, where the envs run, and may be called again.

        Args:
            observation_space: One env's observation space.
            action_space: One env's action space.
        """

    def initial_state(self, n: int) -> Any:
        """Return the recurrent state in which episodes start. An env's state restarts with each episode.

        That is None, or an array or tensor with a leading axis of `n`, or dicts and tuples of them.

        Args:
            n: The number of episodes.
        """
        return None

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, Mapping[str, Any] | None]:
        """Return `(action, state, extras)` for a batch of observations.

        `extras` maps names to one value for each row, such as a `log_prob`, and may be empty or None. A dataset that
        the run creates stores all extras. One of floats is NaN for the steps of a policy that does not give it, and any
        other must be given by all. A buffer or a writer that you pass stores the extras that it was made with.

        Args:
            obs: The observations, as the kind of array that the option `arrays` names. The batch holds only the envs
                that step now, whose numbers are in `context.envs`.
            state: The matching rows of the recurrent state.
            context: The envs' numbers, the RNG, the action mask, and whether to act deterministically.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(obs, state, context)")
