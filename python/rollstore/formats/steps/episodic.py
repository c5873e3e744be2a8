"""Sources that keep each episode apart. They are opened one at a time, and must all be like the first."""

import itertools
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.errors import FormatError
from rollstore.formats.steps.blame import blaming
from rollstore.formats.steps.columns import Column, Encoded, Tree, constant, marks, squeezed, stretch
from rollstore.formats.steps.fields import checked_columns
from rollstore.formats.steps.flat import Rows, pieces
from rollstore.formats.steps.inference import space_of
from rollstore.formats.steps.names import REWARD
from rollstore.formats.steps.recording import Piece, Reading, Recording
from rollstore.nested import leaves
from rollstore.storage.schema import RESERVED

_LONGEST_TEXT = 1 << 16
# So many episodes that all end with a done flag after equally many steps show a time limit. The first few decide.
_FEWEST_ALIKE, _FIRST_FEW = 3, 10
_SHORTEST_TIME_LIMIT = 50


@dataclass(kw_only=True)
class Episode:
    """Its steps are its actions. `obs` has a row for each, and one more if `has_final_obs`.

    Attributes:
        done: It ends with a flag that does not say why. Robot formats set it at success, so it is a
            termination, unless the user says otherwise or the episodes look timed.
        columns: Its values for the table of episodes.
    """

    obs: Tree
    action: Tree
    reward: Column | None
    has_final_obs: bool = False
    terminated: bool = False
    truncated: bool = False
    done: bool = False
    unknown_start: bool = False
    seed: int | None = None
    extras: dict[str, Tree] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)


Entry = tuple[str, Callable[[], Episode]]  # Its name and its file, for messages, and what opens it.


def record_episodes(reading: Reading, entries: Iterable[Entry], steps: int | None) -> Recording:
    """`steps` is their total, if that is known."""
    opened = _opened(reading, entries)
    reading.stack.callback(getattr(entries, "close", list))  # A generator may hold a file open.
    if (first := next(opened, None)) is None:
        raise FormatError("it has no episode with a step")
    rows, like = first[2], _described(first[2])

    def stream() -> Iterator[Piece]:
        for label, episode, own in itertools.chain([first], opened):
            with blaming(label):
                found = _described(own)
                if name := next((name for name in like | found if like.get(name) != found.get(name)), None):
                    expected, got = (side.get(name, "no such field") for side in (like, found))
                    raise FormatError(f"expected {name} to be {expected}, as in the first episode, got {got}")
                for name, value in episode.columns.items():
                    reading.episodes.setdefault(name, []).append(value)
                for chunk, given in pieces(own, reading):
                    yield chunk, given | {"seed": episode.seed}

    encoded = {name: column.codec for name, column in _leaves(rows).items() if isinstance(column, Encoded)}
    extras = {name: _space(tree) for name, tree in rows.extras.items()}
    return Recording(
        _space(rows.obs), _space(rows.action), extras, rows.reward.shape[1:], False, steps, stream(), encoded
    )


def _opened(reading: Reading, entries: Iterable[Entry]) -> Iterator[tuple[str, Episode, Rows]]:
    empty = []
    flagged_at: list[int | None] = []
    for label, open_episode in entries:
        with blaming(label):
            rows = _rows(episode := open_episode(), reading)
        if rows is None:
            empty.append(label)
            continue
        flagged_at.append(rows.reward.shape[0] if episode.done else None)
        if len(flagged_at) == _FIRST_FEW:
            _check_no_time_limit(flagged_at, reading)
        yield label, episode, rows
    _check_no_time_limit(flagged_at, reading)
    if empty:
        reading.note(f"{len(empty)} episodes have no step, and are left out; the first is {empty[0]}")


def _check_no_time_limit(flagged_at: list[int | None], reading: Reading) -> None:
    """`flagged_at` has the length of each episode that ends with a done flag, and None for any other."""
    if reading.done or reading.episode_length or len(flagged_at) < _FEWEST_ALIKE:
        return
    length = flagged_at[0]
    if length is not None and length >= _SHORTEST_TIME_LIMIT and set(flagged_at) == {length}:
        raise FormatError(
            f"its first {len(flagged_at)} episodes all have their done flag on step {length}, as at a time limit: "
            f"pass episode_length={length} if it is one, and otherwise done='terminated'"
        )


def _rows(episode: Episode, reading: Reading) -> Rows | None:
    obs, action = checked_columns("obs", episode.obs), checked_columns("action", episode.action)
    if not (count := next(iter(leaves(action).values())).shape[0]):
        return None
    for key in list(episode.extras):
        if episode.reward is None and key.lower() in REWARD:
            episode.reward = episode.extras.pop(key)
    if episode.reward is None:
        reading.note("there are no rewards, so all are 0")
    reward = constant(0.0, count) if episode.reward is None else squeezed(checked_columns("reward", episode.reward))
    extras: dict[str, Tree] = {}
    for key, value in episode.extras.items():
        name = key.replace("/", "_")
        while name in RESERVED or name in extras:
            name += "_"
        try:
            extras[name] = checked_columns(key, value)
        except FormatError as error:
            reading.note(f"left out: {error}")
    for name, column in leaves({"obs": obs, "action": action, "reward": reward, **extras}).items():
        if column.shape[0] != (expected := count + (episode.has_final_obs and name.split("/")[0] == "obs")):
            raise FormatError(f"expected {expected} rows of {name}, for {count} actions, got {column.shape[0]}")
    if episode.done and not (reading.done or reading.episode_length or episode.terminated or episode.truncated):
        reading.note("a done flag at an episode's last step is taken as terminated; pass done='truncated' if it is not")
    last = {key: marks([count - 1] * getattr(episode, key), count) for key in ("terminated", "truncated", "done")}
    return Rows(
        obs=stretch(obs, 0, count),
        next_obs=stretch(obs, 1, count + 1) if episode.has_final_obs else None,
        action=action,
        reward=reward,
        extras=extras,
        terminated=last["terminated"],
        truncated=last["truncated"],
        done=last["done"],
        done_means="terminated",
        first=marks([0], count),
        unknown_start=marks([0] * episode.unknown_start, count),
    )


def _leaves(rows: Rows) -> dict[str, Any]:
    return leaves({"obs": rows.obs, "action": rows.action, "reward": rows.reward, **rows.extras})


def _described(rows: Rows) -> dict[str, str]:
    def describe(name: str, column: Any) -> str:
        if isinstance(column, Encoded):
            return f"{next(iter(column.codec))} pictures of shape {column.picture}"
        dtype = "numbers" if name == "reward" else column.dtype.name
        return "text" if column.dtype.kind == "U" else f"{dtype} of shape {tuple(column.shape[1:])}"

    return {name: describe(name, column) for name, column in _leaves(rows).items()}


def _space(tree: Tree) -> Space[Any]:
    """It must hold the episodes that have not been seen yet."""
    if isinstance(tree, dict):
        return spaces.Dict({key: _space(part) for key, part in tree.items()})
    if not isinstance(tree, tuple) and tree.dtype.kind == "U":
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    return space_of(tree)


def last_is_set(flags: Column | None) -> bool:
    return flags is not None and bool(np.any(flags[-1:]))
