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
    """What a policy is told beside the observations.

    Attributes:
        envs: The env that each row of the batch comes from, numbered over all workers.
        rng: The generator to draw from, so that a run can be repeated from its seed.
        deterministic: Whether the most likely action is wanted rather than a sample.
        action_mask: With `action_mask=True`, a row of flags for each env that says which actions are legal.
    """

    envs: NDArray[np.int64]
    rng: np.random.Generator
    deterministic: bool = False
    action_mask: NDArray[np.bool_] | None = None


class Policy:
    """Base class for policies that have recurrent state or give more than an action.

    A plain function or a ``torch.nn.Module`` needs none of this and can be passed as it is.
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
        vars(self)["name"] = name

    def _may_draw_from_torch(self) -> bool:
        return True

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Learn the spaces of one env. Called before first use, and perhaps again later."""

    def initial_state(self, n: int) -> Any:
        """Return the state in which `n` episodes start.

        That is None, or an array or tensor with a leading axis of `n`, or dicts and tuples of them.
        """
        return None

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, Mapping[str, Any] | None]:
        """Return ``(action, state, extras)`` for a batch of observations, of the kind that `arrays=` names.

        The batch holds only the envs that step now, and `state` has the matching rows. `extras`
        maps names to one value per row, and is stored with the step; it may be empty or None.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(obs, state, context)")
