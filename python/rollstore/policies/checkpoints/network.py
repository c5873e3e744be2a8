"""A torch network with saved weights as a policy, in DI-engine's conventions or plain ones."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rollstore.arrays import to_numpy
from rollstore.nested import map_leaves
from rollstore.policies.base import Context
from rollstore.policies.checkpoints.actions import check_bounded, choose, from_index, scale
from rollstore.policies.checkpoints.saved_policy import SavedPolicy
from rollstore.policies.modules import Forward, actions_of

Array = NDArray[Any]


class NetworkPolicy(SavedPolicy):
    """Runs a network and reads its output by its form.

    ======================================  ==============================================
    ``{"logit": scores}``, or a list        the best action; an actor's is sampled
    ``{"logit": (mu, sigma)}``              tanh of a Gaussian, in [-1, 1]
    ``{"logit": {"mu": _, "sigma": _}}``    a Gaussian, nominally in [-1, 1]
    ``{"action": a}``                       a, in [-1, 1] if continuous
    a tensor or a distribution              the env's action, or scores for a Discrete one
    ======================================  ==============================================

    An *actor* is a DI-engine network whose ``forward`` takes a ``mode``. With ``act_scale``, the
    outputs in [-1, 1] are stretched over the env's bounds.
    """

    _needs_numpy = True

    _caller: Forward | None = None

    def __init__(self, network: torch.nn.Module, *, name: str, act_scale: bool) -> None:
        self.name = name
        self._network = network.eval()
        self._act_scale = act_scale
        is_script = hasattr(network, "original_name")  # TorchScript's `forward` has no signature.
        is_actor = not is_script and "mode" in inspect.signature(network.forward).parameters
        self._options = {"mode": "compute_actor"} if is_actor else {}
        self._space: Space[Any] | None = None

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Take the env's action space."""
        self._space = action_space

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        """The env's actions, and the network's own as ``policy_action``."""
        output = self._forward(obs)
        if isinstance(output, Mapping):
            own, action = self._from_dict(output, context)
        else:
            own, action = self._from_plain(output, context)
        return action, state, {"policy_action": own}

    def _forward(self, obs: Any) -> Any:
        forward = self._caller = self._caller or Forward(self._network, partial(self._network, **self._options))
        try:
            with torch.no_grad():
                return forward.call(obs)
        except RuntimeError as error:
            shape = map_leaves(lambda leaf: list(np.shape(leaf)[1:]), obs)
            raise ValueError(f"{self.name} failed on the env's observations, of shape {shape}: {error}") from error

    def _from_plain(self, output: Any, context: Context) -> tuple[Array, Array]:
        if isinstance(output, torch.distributions.Distribution):
            output = actions_of(output, self._space, context)
        if not isinstance(output, torch.Tensor):
            raise TypeError(
                f"{self.name}: expected the network to give a tensor, a distribution or a dict "
                f"with 'logit' or 'action', got {type(output).__name__}"
            )
        own = choose(self.name, _array(output), self._space)
        scored = isinstance(self._space, spaces.Discrete) and output.is_floating_point()
        return own, from_index(own, self._space) if scored else own

    def _from_dict(self, output: Mapping[str, Any], context: Context) -> tuple[Array, Array]:
        logit = output.get("logit")
        if isinstance(output.get("action"), torch.Tensor):
            own = _array(output["action"])
            if own.dtype.kind != "f":
                return self._from_plain(output["action"], context)
            own = own[:, None] if own.ndim == 1 else own  # DI-engine squeezes an action of one number.
        elif isinstance(logit, Mapping) and {"mu", "sigma"} <= set(logit):
            own = _gaussian(logit["mu"], logit["sigma"], context)
        elif isinstance(logit, list | tuple) and self._is_gaussian(logit):
            own = np.tanh(_gaussian(logit[0], logit[1], context))
        elif isinstance(logit, list | tuple | torch.Tensor):
            own = self._discrete(logit, context)
            return own, from_index(own, self._space)
        else:
            raise TypeError(
                f"{self.name}: expected the network's dict to hold 'logit' or 'action' as "
                f"DI-engine's do, got the keys {list(output)}"
            )
        if not self._act_scale:
            return own, own
        if self._space is None:
            raise RuntimeError(f"{self.name} needs the env's action bounds: call bind() first")
        return own, scale(own, check_bounded(self.name, self._space))

    def _is_gaussian(self, logit: list[Any] | tuple[Any, ...]) -> bool:
        if self._space is None:
            return len(logit) == 2 and bool(self._options)
        return len(logit) == 2 and isinstance(self._space, spaces.Box)

    def _discrete(self, logit: Any, context: Context) -> Array:
        several = not isinstance(logit, torch.Tensor)
        scores = [_array(part) for part in (logit if several else [logit])]
        widths = [part.shape[-1] for part in scores]
        wanted = getattr(self._space, "nvec" if several else "n", None)
        if self._space is not None and np.atleast_1d(np.asarray(wanted)).tolist() != widths:
            raise ValueError(
                f"{self.name} scores {' x '.join(map(str, widths))} discrete actions, but the "
                f"env's action space is {self._space}. If it is no plain DQN, pass it as model="
            )
        if self._options and not context.deterministic:
            # The best of the scores plus Gumbel noise is a draw from their softmax.
            scores = [part + context.rng.gumbel(size=part.shape) for part in scores]
        best: list[Array] = [part.argmax(axis=-1) for part in scores]
        return np.stack(best, axis=-1) if several else best[0]


def _array(tensor: torch.Tensor) -> Array:
    return to_numpy(tensor)  # type: ignore[no-any-return]


def _gaussian(mu: torch.Tensor, sigma: torch.Tensor, context: Context) -> Array:
    mean = _array(mu)
    if context.deterministic:
        return mean
    draw: Array = mean + _array(sigma) * context.rng.standard_normal(mean.shape).astype(mean.dtype)
    return draw
