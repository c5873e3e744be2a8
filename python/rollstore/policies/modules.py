"""Runs torch modules as policies. This module imports torch, so it is imported only once the user has."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import distributions

from rollstore.policies.base import Context, Policy


class ModulePolicy(Policy):
    """Gives a module float32 tensors on its own device, and samples if it returns a distribution."""

    _may_change_obs = _may_give_extras = False

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.name = type(module).__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return ModulePolicy, (self.module,)

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        # Moving a module changes its parameters in place, so this one keeps telling the device.
        self._weight = next(itertools.chain(self.module.parameters(), self.module.buffers()), None)
        self._forward = in_eval_mode(self.module, self.module)

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, None, None]:
        device = None if self._weight is None or self._weight.is_cpu else self._weight.device
        return _actions(self._forward(_tensors(obs, device)), context.deterministic), None, None


def _tensors(obs: Any, device: torch.device | None) -> Any:
    if isinstance(obs, dict):
        return {key: _tensors(part, device) for key, part in obs.items()}
    if isinstance(obs, tuple):
        return tuple(_tensors(part, device) for part in obs)
    if obs.dtype.kind == "O":
        return obs.tolist()
    if device is None:
        return torch.from_numpy(obs.astype(np.float32))
    narrow = obs if obs.dtype == np.uint8 else obs.astype(np.float32, copy=False)  # Pixels travel as bytes.
    return torch.from_numpy(narrow).to(device).float()


def _actions(output: Any, deterministic: bool) -> Any:
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, distributions.Distribution):
        return _most_likely(output) if deterministic else output.sample()
    if isinstance(output, dict):
        return {key: _actions(part, deterministic) for key, part in output.items()}
    if isinstance(output, (tuple, list)):
        return tuple(_actions(part, deterministic) for part in output)
    return output


def _most_likely(distribution: distributions.Distribution) -> Any:
    if isinstance(distribution, distributions.Independent):
        return _most_likely(distribution.base_dist)
    if isinstance(distribution, distributions.Bernoulli):
        return distribution.probs > 0.5  # Its `mode` is NaN at one half.
    try:
        return distribution.mode
    except NotImplementedError:
        if not isinstance(distribution, distributions.TransformedDistribution):
            return distribution.mean
    # A squashed Gaussian: by custom, the squashed mean.
    action = _most_likely(distribution.base_dist)
    for transform in distribution.transforms:
        action = transform(action)
    return action


def in_eval_mode(module: torch.nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that each call is without gradients and `module` in eval mode, and as it was afterwards."""
    parts = list(module.modules())
    # Module.eval() takes longer than a small network does. Where it would only set flags, set them directly.
    plain = all(type(part).train is torch.nn.Module.train and "training" in vars(part) for part in parts)
    attributes = [vars(part) for part in parts]
    is_enabled, enable = torch.is_grad_enabled, torch._C._set_grad_enabled

    def with_flags(*args: Any) -> Any:
        training, before = [], is_enabled()
        try:
            enable(False)
            for part in attributes:
                if part["training"]:
                    training.append(part)
                    part["training"] = False
            return function(*args)
        finally:
            enable(before)
            for part in training:
                part["training"] = True

    def with_methods(*args: Any) -> Any:
        modes = [getattr(part, "training", False) for part in parts]
        if not any(modes):
            return function(*args)
        module.eval()
        try:
            return function(*args)
        finally:
            for part, mode in zip(parts, modes, strict=True):
                if part.training != mode:
                    part.train(mode)

    return with_flags if plain else without_gradients(with_methods)


def without_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` as `torch.no_grad` would, at a fraction of the cost per call."""
    is_enabled, enable = torch.is_grad_enabled, torch._C._set_grad_enabled

    def call(*args: Any) -> Any:
        before = is_enabled()
        enable(False)
        try:
            return function(*args)
        finally:
            enable(before)

    return call


class TorchStream:
    """A seeded stream that stands in for torch's global generators, which are all that `sample()` can use.

    Inside a ``with`` block torch draws from it. The user's own stream is left exactly as it was.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._others: list[tuple[torch.Generator, torch.Tensor]] = []  # Each generator's state that is not in use.

    def __enter__(self) -> None:
        if len(self._others) <= len(torch.cuda.default_generators):  # It has none until CUDA is in use.
            for generator in (torch.default_generator, *torch.cuda.default_generators)[len(self._others) :]:
                own = torch.Generator(generator.device).manual_seed(self._seed + len(self._others))
                self._others.append((generator, own.get_state()))
        self.__exit__()

    def __exit__(self, *exception: object) -> None:
        others = self._others
        for number, (generator, state) in enumerate(others):
            others[number] = generator, generator.get_state()
            generator.set_state(state)
