"""Copies of envs that are the env that was passed, with random streams of their own."""

from __future__ import annotations

import copy
import gc
import logging
import pickle
import random
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from rollstore.collection.envs.attributes import layers

# Windows, locks and logs, and Box2D's bodies, which each reset makes anew.
_WITHOUT_SETTINGS = ("pygame", "gymnasium.envs.mujoco.mujoco_rendering", "Box2D", "_thread", "threading", "logging")
# These lead out of an env, to all that the process holds.
_PROCESS_WIDE = (type, types.ModuleType, types.FrameType, logging.Logger)


def is_generator(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = np.random.Generator, np.random.RandomState, random.Random, torch and torch.Generator
    return type(thing) in kinds


def generators_in(env: Any) -> list[Any]:
    """The generators in an env's attributes, containers and closures at any depth, in the same order in each run."""
    found, waiting, seen = [], [env], {id(env)}
    while waiting:
        thing = waiting.pop()
        if is_generator(thing):
            found.append(thing)
            continue
        if type(thing) is types.FunctionType:
            parts = list(thing.__closure__ or ())
        else:
            parts = gc.get_referents(thing)
        for part in parts:
            if id(part) not in seen and not issubclass(type(part), _PROCESS_WIDE):
                seen.add(id(part))
                waiting.append(part)
    return found


def reseeded(generator: Any, salt: int) -> Any:
    """Move a generator to a stream that follows from its state and `salt`, and return it."""
    state = generator.get_state().numpy().tobytes() if hasattr(generator, "manual_seed") else pickle.dumps(generator)
    set_stream(generator, np.random.SeedSequence([zlib.crc32(state), salt]))
    return generator


def set_stream(generator: Any, sequence: np.random.SeedSequence) -> None:
    """Move a generator to the start of the stream that follows from `sequence` alone."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(sequence).state
    else:
        getattr(generator, "manual_seed", generator.seed)(int(sequence.generate_state(1)[0]))


def is_remade(thing: Any) -> bool:
    """Whether pickling or copying it would make it anew from its constructor's arguments."""
    return isinstance(thing, EzPickle) and type(thing).__getstate__ is EzPickle.__getstate__


def reduce_faithfully(env: Any, can_copy: Callable[[Any], bool]) -> tuple[Any, ...]:
    """As `__reduce__`: such an env is made anew, and then gets every attribute that can be copied.

    Any other attribute stays as the constructor makes it, which is refused unless that is known to change no step.
    """
    attributes = {name: value for name, value in vars(env).items() if can_copy(value)}
    settings = {name: _settings_of(value) for name, value in vars(env).items() if name not in attributes}
    unknown = sorted(name for name, own in settings.items() if own is None)
    if unknown:
        raise _uncopyable(type(env), f"{unknown} cannot be copied, and may have been changed since it was made")
    return _remake, (type(env), env.__getstate__(), settings), attributes, None, None, _set_attributes


def _settings_of(handle: Any) -> list[Any] | None:
    """What can be changed in something that cannot be copied, and matters to an episode. None if that is not known."""
    if isinstance(handle, list | tuple):
        return [] if all(_settings_of(part) == [] for part in handle) else None
    kind = type(handle)
    if kind.__name__ == "ALEInterface":
        state = handle.cloneState()
        numbers = [handle.getInt(name) for name in ("frame_skip", "max_num_frames_per_episode")]
        numbers += [state.getCurrentMode(), state.getDifficulty()]
        return [*numbers, handle.getFloat("repeat_action_probability"), handle.getBool("color_averaging")]
    if kind.__name__ == "b2World":
        return list(handle.gravity)
    has_none = kind.__module__.startswith(_WITHOUT_SETTINGS) or handle is None
    return [] if has_none else None


def _remake(kind: Any, arguments: Any, settings: dict[str, list[Any]]) -> Any:
    env = kind.__new__(kind)
    env.__setstate__(arguments)
    changed = sorted(name for name, own in settings.items() if own and _settings_of(vars(env).get(name)) != own)
    if changed:
        raise _uncopyable(kind, f"{changed} cannot be copied, and were changed since it was made")
    return env


def _uncopyable(kind: type, problem: str) -> ValueError:
    return ValueError(f"env: a copy of the {kind.__name__} is needed, but its {problem}. Pass a function that makes it")


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def copy_env(env: Any, salt: int) -> Any:
    inner = list(layers(env))[-1]
    inner = getattr(inner, "unwrapped", inner)  # PettingZoo's wrappers have another name for their env.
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
    try:
        twin = copy.deepcopy(env, memo)
    except RecursionError:  # From a wrapper that forwards every attribute, also before it has an env.
        raise TypeError(f"env: a {type(env).__name__} cannot be copied. Pass a function that makes one") from None
    for generator in filter(is_generator, list(memo.values())):
        reseeded(generator, salt)
    return twin
