"""Evaluates a small, plain `nn.Sequential` with NumPy, on the module's own memory.

For a batch of a few dozen rows nearly all of torch's time is dispatch, and that can rival a cheap env's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.modules import module as registry

Array = NDArray[np.float32]

_MAX_PRODUCTS = 1 << 18  # In one layer, for a whole batch. Beyond it arithmetic dominates, and BLAS starts threads.
_ZERO = np.zeros((), np.float32)
_ACTIVATIONS: dict[type, Callable[[Array], Array]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: functools.partial(np.maximum, _ZERO),
    nn.Identity: np.asarray,
}


class Perceptron:
    """Follows a module: weights that change in place are seen at once, and any other change by `is_current`."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._children = module, list(module._modules.values())
        parts = [part for part in (module, *self._children) if part is not None]
        # Each of these dicts keeps its identity for the module's life.
        self._parameters = [part._parameters for part in parts if part._parameters]
        self._hooks = [registry._global_forward_hooks, registry._global_forward_pre_hooks]
        self._hooks += [hooks for part in parts for hooks in (part._forward_hooks, part._forward_pre_hooks)]
        self._layers = [_layer(part) for part in (parts[1:] if type(module) is nn.Sequential else parts)]
        weights = [part.weight.numel() for part in parts if type(part) is nn.Linear]
        usable = weights and all(self._layers) and "forward" not in vars(module)
        self.max_rows = _MAX_PRODUCTS // max(1, *weights) if usable else 0
        self._addresses = self._current_addresses() if usable else []

    def _current_addresses(self) -> list[int]:
        return [tensor.data_ptr() for table in self._parameters for tensor in table.values() if tensor is not None]

    def is_current(self) -> bool:
        """Whether the module still has the same layers, with their weights in the same memory."""
        return list(self._module._modules.values()) == self._children and self._current_addresses() == self._addresses

    def takes(self, obs: Any) -> bool:
        """Whether this is a batch for NumPy, and no hook is waiting to see it."""
        return type(obs) is np.ndarray and obs.ndim == 2 and len(obs) <= self.max_rows and not any(self._hooks)

    def __call__(self, obs: NDArray[Any]) -> Array:
        x = obs.astype(np.float32, copy=False)
        for layer in self._layers:
            x = layer(x)
        return x


def _layer(module: Any) -> Any:
    """Return a function that does what the module does, or None."""
    if "forward" in getattr(module, "__dict__", ()):
        return None
    if type(module) is not nn.Linear:
        return _ACTIVATIONS.get(type(module))
    tensors = [tensor for tensor in (module.weight, module.bias) if tensor is not None]
    if not all(type(t) is nn.Parameter and t.is_cpu and t.dtype == torch.float32 and not t.is_sparse for t in tensors):
        return None
    weight = module.weight.detach().numpy().T
    bias = _ZERO if module.bias is None else module.bias.detach().numpy()

    def linear(x: Array) -> Array:
        y: Array = x.dot(weight)
        y += bias
        return y

    return linear
