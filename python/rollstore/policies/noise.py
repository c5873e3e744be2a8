"""Exploration noises. They hold settings only: the stepping loop keeps any state, per env."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from rollstore.arrays import beside, copy_of, put_rows
from rollstore.nested import leaves, map_leaves
from rollstore.policies.base import Context
from rollstore.policies.uniform import legal, uniform

# Called after an assignment to any noise, so that background actors get the new value.
ON_CHANGE: list[Callable[[], None]] = []


class Noise:
    """Changes a batch of actions after the policy and before clipping. An assignment is checked as an argument is."""

    def __setattr__(self, name: str, value: Any) -> None:
        names = getattr(self, "__dataclass_fields__", {}).keys()
        if name not in names and type(self).__module__ == __name__:  # A subclass may have more.
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}, only {', '.join(names)}")
        settings = vars(self) | {name: value}
        if names <= settings.keys():  # The constructor has reached the last one.
            self._check_settings(settings)
        super().__setattr__(name, value)
        for notify in tuple(ON_CHANGE):
            notify()

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise if these are no valid settings."""

    def _check(self, space: Space[Any]) -> None:
        """Raise if this noise has no meaning for actions of `space`."""

    def _initial_state(self, n: int, space: Space[Any]) -> Any:
        return None

    def _apply(self, action: Any, state: Any, space: Space[Any], context: Context) -> tuple[Any, Any]:
        raise NotImplementedError


@dataclass
class GaussianNoise(Noise):
    """Adds independent normal noise to actions in a Box of floats.

    Args:
        sigma: The standard deviation, in the action's own units: one number, or one for each dimension.
    """

    sigma: ArrayLike = 0.1

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        _check_sigma(settings["sigma"])

    def _check(self, space: Space[Any]) -> None:
        _check_additive(self, self.sigma, space)

    def _apply(self, action: Any, state: Any, space: Space[Any], context: Context) -> tuple[Any, Any]:
        return action + beside(action, context.rng.standard_normal(action.shape) * self.sigma), None


@dataclass
class OrnsteinUhlenbeckNoise(Noise):
    """Adds noise that is correlated in time to actions in a Box of floats.

    Each env has its own `x`, which is 0 when an episode starts. At each step it moves by
    `-theta * x * dt + sigma * sqrt(dt) * normal` and is added to the action.

    Args:
        sigma: The scale, in the action's own units: one number, or one for each dimension.
        theta: How fast the noise returns to zero. `theta * dt` must be at least 0 and below 2.
        dt: The time that one step stands for.
    """

    sigma: ArrayLike = 0.2
    _: KW_ONLY
    theta: float = 0.15
    dt: float = 1.0

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        _check_sigma(settings["sigma"])
        theta, dt = _number("theta", settings["theta"]), _number("dt", settings["dt"])
        if not (dt > 0 and 0 <= theta * dt < 2):
            raise ValueError(f"theta and dt: expected dt > 0 and 0 <= theta * dt < 2, got theta={theta}, dt={dt}")

    def _check(self, space: Space[Any]) -> None:
        _check_additive(self, self.sigma, space)

    def _initial_state(self, n: int, space: Space[Any]) -> Any:
        return np.zeros((n, *(space.shape or ())))

    def _apply(self, action: Any, state: Any, space: Space[Any], context: Context) -> tuple[Any, Any]:
        kick = context.rng.standard_normal(action.shape) * self.sigma * self.dt**0.5
        state = state * (1 - self.theta * self.dt) + kick
        return action + beside(action, state), state


@dataclass
class EpsilonGreedy(Noise):
    """Sometimes replaces an env's whole action by a uniformly random one. It works in any action space.

    Args:
        epsilon: The probability of a random action.
    """

    epsilon: float = 0.1

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        if not 0 <= _number("epsilon", settings["epsilon"]) <= 1:
            raise ValueError(f"epsilon: expected a probability from 0 to 1, got {settings['epsilon']}")

    def _apply(self, action: Any, state: Any, space: Space[Any], context: Context) -> tuple[Any, Any]:
        n = len(next(iter(leaves(action, "action").values())))
        rows = (context.rng.random(n) < self.epsilon).nonzero()[0]
        if not len(rows):
            return action, None

        def replace(greedy: Any, drawn: Any) -> Any:
            return put_rows(copy_of(greedy), rows, beside(greedy, drawn))

        rng, mask = context.rng, context.action_mask
        drawn = uniform(space)(rng, len(rows)) if mask is None else legal(space, rng, mask[rows])
        return map_leaves(replace, action, drawn), None


def _number(name: str, value: Any) -> float:
    """An array or a tensor with one element counts too."""
    if isinstance(value, str) or not hasattr(value, "__float__") or np.size(np.asarray(value)) != 1:
        raise TypeError(f"{name}: expected a number, got {value!r:.80}")
    return float(np.asarray(value).item())


def _check_sigma(sigma: ArrayLike) -> None:
    values = np.asarray(sigma)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"sigma: expected a number, or one for each dimension, got {sigma!r:.80}")
    if not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(f"sigma: expected finite numbers that are not negative, got {sigma!r}")


def _check_additive(noise: Noise, sigma: ArrayLike, space: Space[Any]) -> None:
    if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f"):
        raise ValueError(
            f"noise: {type(noise).__name__} needs a Box of floats as the action space, got {space}; "
            "EpsilonGreedy works with any"
        )
    shape = np.shape(sigma)
    if shape != space.shape[len(space.shape) - len(shape) :]:
        raise ValueError(f"sigma: expected one number or shape {space.shape}, got shape {shape}")
