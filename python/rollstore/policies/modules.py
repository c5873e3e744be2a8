"""Runs torch modules as policies. This module imports torch, so it is imported only once the user has."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import distributions

from rollstore.arrays import kind_of
from rollstore.nested import map_leaves
from rollstore.policies.base import Context, Policy
from rollstore.tensors import to_tensor

_RANDOM_DRAWS = frozenset(
    ["rand", "rand_like", "randint", "randn", "randn_like", "normal", "normal_", "multinomial", "sample", "rsample"]
)
_TORCH_REGULARIZERS = (torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd)
_PLAIN_LAYERS = {f"torch.nn.modules.{name}" for name in ("activation", "container", "conv", "flatten", "linear")}
_FLOAT32 = torch.float32, torch.float32
_HOST_DTYPES: dict[torch.dtype, Any] = {torch.float64: np.float64, torch.int64: np.int64}


class ModulePolicy(Policy):
    """Gives a module tensors on its own device, and samples if it returns a distribution.

    They are float32, unless the module's first call fails on those: then they are in the dtype of its weights, or
    integers stay integers, as an `Embedding` needs.
    """

    _may_change_obs = _may_give_extras = False

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.name = type(module).__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return ModulePolicy, (self.module,)

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._space = action_space
        self._exploring = Forward(self.module, _in_exploring_mode(self.module, self.module))
        self._deterministic = Forward(self.module, _in_eval_mode(self.module, self.module))

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, None, None]:
        forward = self._deterministic if context.deterministic else self._exploring
        output = forward.call(obs)
        return output if type(output) is torch.Tensor else actions_of(output, self._space, context), None, None


class Forward:
    """Calls a module's `function` with observations of any kind."""

    def __init__(self, module: torch.nn.Module, function: Callable[[Any], Any]) -> None:
        self._module, self._function = module, function
        # Moving a module changes its parameters in place, so this one keeps telling the device.
        self._weight = next(itertools.chain(module.parameters(), module.buffers()), None)
        self._dtypes: tuple[torch.dtype, torch.dtype] | None = None  # For floats and for integers.

    def call(self, obs: Any) -> Any:
        if self._dtypes is None:
            return self._find_dtypes(obs)
        is_on_host = self._weight is None or self._weight.is_cpu
        if is_on_host and self._dtypes is _FLOAT32 and type(obs) is np.ndarray and obs.dtype.kind in "biuf":
            return self._function(torch.from_numpy(obs.astype(np.float32)))
        return self._function(_tensors(obs, None if self._weight is None else self._weight.device, self._dtypes))

    def _find_dtypes(self, obs: Any) -> Any:
        floats = dict.fromkeys([torch.float32, *(w.dtype for w in self._module.parameters() if w.is_floating_point())])
        alike = dict.fromkeys([_FLOAT32, *((each, each) for each in floats)])
        errors = []
        for self._dtypes in [*alike, *((each, torch.int64) for each in floats)]:
            try:
                return self.call(obs)
            except (RuntimeError, IndexError) as error:
                errors.append(error)
                if not re.search(r"(?i)type|long|index tensor", str(error)):
                    break
        self._dtypes = None
        raise errors[0] if len(errors) == 2 * len(floats) else errors[-1]


def _tensors(obs: Any, device: torch.device | None, dtypes: tuple[torch.dtype, torch.dtype]) -> Any:
    if type(obs) is not np.ndarray:
        return _from_any(obs, device, dtypes)
    if (kind := obs.dtype.kind) in "OU":
        return obs.tolist()
    dtype = dtypes[kind != "f"]
    # Pixels travel as bytes.
    host = np.uint8 if obs.dtype == np.uint8 else _HOST_DTYPES.get(dtype, np.float32)
    return torch.from_numpy(obs.astype(host)).to(device).to(dtype)


def _from_any(obs: Any, device: torch.device | None, dtypes: tuple[torch.dtype, torch.dtype]) -> Any:
    if kind_of(obs) != "numpy":
        tensor = to_tensor(obs, device)
        # A layer that works in place must not write into a JAX array.
        return tensor.to(dtypes[not tensor.is_floating_point()], copy=kind_of(obs) == "jax")
    if isinstance(obs, dict | tuple):
        return map_leaves(lambda leaf: _tensors(leaf, device, dtypes), obs)
    if hasattr(obs, "apply"):  # A TensorDict stays one.
        return obs.apply(lambda leaf: _tensors(leaf, device, dtypes), device=device)
    return _tensors(dict(obs) if isinstance(obs, Mapping) else np.asarray(obs), device, dtypes)


def actions_of(output: Any, space: Any, context: Context) -> Any:
    """A module's output with an action in place of each distribution."""
    if isinstance(output, distributions.Distribution):
        inner = output.base_dist if isinstance(output, distributions.Independent) else output
        drawn = _most_likely(output) if context.deterministic else output.sample()
        start = getattr(space, "start", 0) if isinstance(inner, distributions.Categorical) else 0
        return drawn + torch.as_tensor(start, device=drawn.device) if np.any(start) else drawn
    parts = getattr(space, "spaces", None)
    if isinstance(output, dict):
        named = parts if isinstance(parts, dict) else {}
        return {key: actions_of(part, named.get(key), context) for key, part in output.items()}
    if isinstance(output, (tuple, list)):
        own = parts if isinstance(parts, tuple) and len(parts) == len(output) else [None] * len(output)
        return tuple(actions_of(*pair, context) for pair in zip(output, own, strict=True))
    return output


def _most_likely(distribution: distributions.Distribution) -> Any:
    if isinstance(distribution, distributions.Independent):
        return _most_likely(distribution.base_dist)
    if isinstance(distribution, distributions.Bernoulli):
        return distribution.probs > 0.5  # Its `mode` is NaN at one half.
    if isinstance(distribution, distributions.MixtureSameFamily):
        # Its mean may lie between the components, where it would never act.
        modes = _most_likely(distribution.component_distribution).movedim(len(distribution.batch_shape), 0)
        best = distribution.log_prob(modes).argmax(0, keepdim=True)
        return modes.take_along_dim(best.reshape(best.shape + (1,) * len(distribution.event_shape)), 0)[0]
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


def acting(module: torch.nn.Module, act: Callable[[Any, Any, Context], Any]) -> Callable[[Any, Any, Context], Any]:
    """Wrap the `act` of a policy that is a module, so that it runs in the modes that `ModulePolicy` would set."""
    exploring, deterministic = _in_exploring_mode(module, act), _in_eval_mode(module, act)

    def call(obs: Any, state: Any, context: Context) -> Any:
        if context.deterministic:
            return deterministic(obs, state, context)
        return exploring(obs, state, context)

    return call


def _keeps_its_mode(part: torch.nn.Module) -> bool:
    """Whether it is a layer of the user's own, whose training mode may be what explores or keeps statistics.

    Torch's own layers are not: batch normalization would mix the envs, and dropout is no way to explore. Nor is a
    module that only joins others, unless it draws random numbers itself, or one whose `train` prepares it for acting.
    """
    if isinstance(part, _TORCH_REGULARIZERS) or type(part).train is not torch.nn.Module.train:
        return False
    if hasattr(part, "original_name"):  # TorchScript keeps no more of a class than its name.
        is_own, draws = not hasattr(torch.nn, str(part.original_name)), False
    else:
        methods = [vars(base).get(name) for base in type(part).__mro__ for name in ("forward", "act")]
        own = [
            each
            for each in methods
            if inspect.isfunction(each) and not (each.__module__ or "torch.").startswith("torch.")
        ]
        is_own, draws = bool(own), any(_RANDOM_DRAWS.intersection(each.__code__.co_names) for each in own)
    has_state = bool([*part.parameters(recurse=False), *part.buffers(recurse=False)])
    return is_own and (has_state or draws or not list(part.children()))


def _ignores_its_mode(part: torch.nn.Module) -> bool:
    """Whether it is one of torch's own layers that never look at `training`."""
    has_hooks = bool(part._forward_hooks or part._forward_pre_hooks)
    if type(part).__module__ not in _PLAIN_LAYERS or has_hooks or "forward" in vars(part):
        return False
    return "training" not in type(part).forward.__code__.co_names


def _in_exploring_mode(module: torch.nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    return _in_eval_mode(module, function, {part for part in module.modules() if _keeps_its_mode(part)})


def _in_eval_mode(
    module: torch.nn.Module, function: Callable[..., Any], kept: Collection[torch.nn.Module] = ()
) -> Callable[..., Any]:
    """Wrap `function` so that each call is without gradients and `module` in eval mode, and as it was afterwards.

    Args:
        kept: The parts that stay in the mode that they are in.
    """
    parts = list(module.modules())
    # Module.eval() takes longer than a small network does. Where it would only set flags, set them directly.
    if all(type(part).train is torch.nn.Module.train and "training" in vars(part) for part in parts):
        flagged = [part for part in parts if part not in kept and not _ignores_its_mode(part)]
        return _with_flags_off(flagged, function) if flagged else without_gradients(function)

    def call(*args: Any) -> Any:
        modes = [getattr(part, "training", False) for part in parts]
        if not any(modes):
            return function(*args)
        module.eval()
        try:
            for part, mode in zip(parts, modes, strict=True):
                if mode and part in kept:
                    part.training = True
            return function(*args)
        finally:
            for part, mode in zip(parts, modes, strict=True):
                if part.training != mode:
                    part.train(mode)

    return without_gradients(call)


def _with_flags_off(parts: list[torch.nn.Module], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that each call is without gradients, and with `training` false in these parts alone."""
    attributes = [vars(part) for part in parts]
    is_enabled, enable = torch.is_grad_enabled, torch._C._set_grad_enabled

    def call(*args: Any) -> Any:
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

    return call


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
        self._always = [torch.default_generator]
        if torch.backends.mps.is_available():
            self._always.append(torch.mps._get_default_mps_generator())
        self._on_gpus: Sequence[torch.Generator] | None = None
        self._others: list[list[Any]] = []  # Each generator, with its state that is not in use.

    def __enter__(self) -> None:
        if torch.cuda.default_generators is not self._on_gpus:  # There are none until CUDA is in use.
            self._on_gpus = torch.cuda.default_generators
            for generator in (*self._always, *torch.cuda.default_generators)[len(self._others) :]:
                own = torch.Generator(generator.device).manual_seed(self._seed + len(self._others))
                self._others.append([generator, own.get_state()])
        self.__exit__()

    def state(self) -> tuple[int, list[Any]]:
        """The seed, and the stream's state on each device."""
        return self._seed, [state.numpy() for _, state in self._others]

    @classmethod
    def restored(cls, seed: int, states: list[Any]) -> TorchStream:
        stream = cls(seed)
        if len(states) > len(stream._always) and torch.cuda.is_available():
            torch.cuda.init()
        generators = *stream._always, *torch.cuda.default_generators
        stream._others = [[own, torch.tensor(state)] for own, state in zip(generators, states, strict=False)]
        return stream

    def __exit__(self, *exception: object) -> None:
        for pair in self._others:
            generator, state = pair
            pair[1] = generator.get_state()
            generator.set_state(state)
