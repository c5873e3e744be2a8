"""Copies of envs that are the env that was passed, with random streams of their own."""

from __future__ import annotations

import copy
import pickle
import random
import sys
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from rollstore.collection.envs.legacy_gym import layers


def is_generator(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = np.random.Generator, np.random.RandomState, random.Random, torch and torch.Generator
    return type(thing) in kinds


def reseeded(generator: Any, salt: int) -> Any:
    """Move a generator to a stream that follows from its state and `salt`, and return it."""
    state = generator.get_state().numpy().tobytes() if hasattr(generator, "manual_seed") else pickle.dumps(generator)
    sequence = np.random.SeedSequence([zlib.crc32(state), salt])
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(sequence).state
    else:
        getattr(generator, "manual_seed", generator.seed)(int(sequence.generate_state(1)[0]))
    return generator


def is_remade(thing: Any) -> bool:
    """Whether pickling or copying it would make it anew from its constructor's arguments."""
    return isinstance(thing, EzPickle) and type(thing).__getstate__ is EzPickle.__getstate__


def reduce_faithfully(env: Any, can_copy: Callable[[Any], bool], *, strict: bool = False) -> tuple[Any, ...]:
    """As `__reduce__`: such an env is made anew, and then gets every attribute that can be copied."""
    attributes = {name: value for name, value in vars(env).items() if can_copy(value)}
    if remade := sorted(vars(env).keys() - attributes.keys()):
        if strict:
            raise pickle.PicklingError(f"{remade} of {type(env).__name__} cannot be copied")
        warnings.warn(
            f"env: {remade} of {type(env).__name__} cannot be copied, so each copy makes its own, without any change "
            "that was made to them since. If there was one, pass a function that makes the env",
            stacklevel=1,
        )
    return _remake, (type(env), env.__getstate__()), attributes, None, None, _set_attributes


def _remake(kind: Any, arguments: Any) -> Any:
    env = kind.__new__(kind)
    env.__setstate__(arguments)
    return env


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def copy_env(env: Any, salt: int) -> Any:
    inner = list(layers(env))[-1]
    memo: dict[int, Any] = {}
    if is_remade(inner):

        def can_copy(value: Any) -> bool:
            try:
                copy.deepcopy(value, {id(inner): inner})
            except Exception:
                return False
            return True

        _, arguments, attributes, *_ = reduce_faithfully(inner, can_copy)
        memo[id(inner)] = _remake(*arguments)
        _set_attributes(memo[id(inner)], copy.deepcopy(attributes, memo))
    twin = copy.deepcopy(env, memo)
    for generator in filter(is_generator, list(memo.values())):
        reseeded(generator, salt)
    return twin
