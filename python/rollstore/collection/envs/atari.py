"""Seeded resets of ALE's Atari envs, without the load of the ROM that takes nearly all of their time.

A seeded reset loads the ROM and then resets the game. Every load leaves the same emulator, except for the generator
of sticky actions. So the first load is kept, and later ones restore it with the generator that their seed gives.
ALE's own `reset` and the wrappers around it still do everything else.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

# The settings of ALE that take effect at a load, by their getters.
_SETTINGS = {
    "getBool": ("color_averaging", "truncate_on_loss_of_life"),
    "getFloat": ("repeat_action_probability",),
    "getInt": (
        "frame_skip",
        "max_num_frames_per_episode",
        "paddle_max",
        "paddle_min",
        "random_seed",  # It differs from our last one if somebody else has reset the env with a seed.
        "reward_max",
        "reward_min",
        "system_random_seed",
    ),
    "getString": ("cpu", "rom_file"),
}

# `ALEState.serialize` writes six numbers and a length, the emulator's bytes, and two more numbers.
_EMULATOR = slice(28, -8)
_LENGTH_BYTES = 4


def without_reloads(env: Any) -> Callable[..., Any]:
    """Return a function that does what `env.reset` does, and does it faster if the env is one of ALE's."""
    ale = sys.modules.get("ale_py.env")
    game: Any = getattr(env, "unwrapped", env)
    if ale is None or type(game) is not ale.AtariEnv:  # A subclass may load in its own way.
        return cast("Callable[..., Any]", env.reset)
    resets = _Resets(game)

    def reset(*arguments: Any, **keywords: Any) -> Any:
        if "reset" in vars(game) or "load_game" in vars(game):
            return env.reset(*arguments, **keywords)
        with _replaced(game, "reset", resets.reset):
            # Looked up here, because an env without wrappers is the game itself.
            return env.reset(*arguments, **keywords)

    return reset


class _Resets:
    """Resets one `AtariEnv`, and compares each restored start with the one that followed a true load."""

    def __init__(self, game: Any) -> None:
        self._game = game
        self._can_restore = True
        self._loaded: _Loaded | None = None
        self._settings: list[Any] = []
        self._start: tuple[Any, bytes] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        game = self._game
        reset = type(game).reset
        if seed is None or not self._can_restore or _has_outputs(game):
            return reset(game, seed=seed, options=options)
        if self._loaded is None or self._settings != _settings_of(game):
            self._settings = []  # Until the load, the start and the settings belong together again.
            with _replaced(game, "load_game", self._load_and_keep):
                result = reset(game, seed=seed, options=options)
            self._start = _start_of(game)
            self._settings = _settings_of(game)
            return result
        with _replaced(game, "load_game", self._loaded.restore):
            result = reset(game, seed=seed, options=options)
        if _start_of(game) == self._start:
            self._settings = _settings_of(game)
            return result
        # The start depends on the seed, as in Adventure's higher modes, or on something that a state does not hold.
        self._can_restore = False
        return reset(game, seed=seed, options=options)

    def _load_and_keep(self) -> None:
        type(self._game).load_game(self._game)
        try:
            self._loaded = _Loaded(self._game.ale)
        except (TypeError, ValueError):
            self._can_restore = False


class _Loaded:
    """The emulator just after a load. Its bytes end with the generator, as a length and a text.

    Raises:
        TypeError, ValueError: This release of ALE writes its states in another way, or the load drew a number.
    """

    def __init__(self, ale: Any) -> None:
        self._ale = ale
        self._state = ale.cloneState(include_rng=True)
        emulator = self._state.serialize()[_EMULATOR]
        before, _, self._after_words = emulator.rpartition(self._seeded_words())
        self._before_length = before[:-_LENGTH_BYTES]
        if self._seeded_state() != self._state:
            raise ValueError("expected a state that ends with a newly seeded generator")

    def restore(self) -> None:
        self._ale.restoreState(self._seeded_state())

    def _seeded_state(self) -> Any:
        text = self._seeded_words() + self._after_words
        emulator = self._before_length + len(text).to_bytes(_LENGTH_BYTES, "little") + text
        return type(self._state)(self._state, emulator)

    def _seeded_words(self) -> bytes:
        """The words of a `std::mt19937` with ALE's present seed. `RandomState` seeds the same generator alike."""
        seed = self._ale.getInt("random_seed") % 2**32
        state: Any = np.random.RandomState(seed).get_state(legacy=False)
        return " ".join(map(str, state["state"]["key"].tolist())).encode()


def _settings_of(game: Any) -> list[Any]:
    """All that decides what a load leaves."""
    settings = [game.ale, game._game, game._game_mode, game._game_difficulty]
    for getter, names in _SETTINGS.items():
        settings += map(getattr(game.ale, getter), names)
    return settings


def _has_outputs(game: Any) -> bool:
    """Whether the emulator makes sound, a window or files. A load starts those anew, and a state does not hold them."""
    is_live = any(map(game.ale.getBool, ("display_screen", "sound", "sound_obs")))
    return is_live or any(map(game.ale.getString, ("record_screen_dir", "record_sound_filename")))


def _start_of(game: Any) -> tuple[Any, bytes]:
    """The emulator without its generator, and the screen, which a state does not hold."""
    return game.ale.cloneState(), game.ale.getScreen().tobytes()


@contextmanager
def _replaced(game: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Let `method` stand in for one of the class's, on this object alone."""
    try:
        setattr(game, name, method)
        yield
    finally:
        vars(game).pop(name, None)
