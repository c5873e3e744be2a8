"""What a writer is given: a dataset's steps or episodes, with no invented observation among them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollstore.batched_infos import unbatch
from rollstore.formats.steps.columns import Array
from rollstore.nested import map_leaves
from rollstore.storage.access import chunks, schema_of
from rollstore.storage.dataset import Dataset
from rollstore.storage.metadata import publishable
from rollstore.storage.schema import STEP_KEYS


class Episode(NamedTuple):
    """An episode's steps and extras, its T + 1 infos if any are stored, and its line of the episode table."""

    steps: dict[str, Any]
    infos: list[dict[str, Any]]
    length: int
    end: str
    env: int
    seed: int | None

    def observations(self) -> Any:
        """All T + 1."""
        return map_leaves(_append_last, self.steps["obs"], self.steps["next_obs"])


class Outgoing:
    """One export."""

    def __init__(
        self, data: Dataset, format: str, target: Path, drop_last_step: bool, advance: Callable[[int], object]
    ) -> None:
        self.data, self.format, self.advance = data, format, advance
        self.target = target  # where the draft that is written will go
        self._drop_last_step = drop_last_step
        self.table = data.episodes
        # What older releases stored may hold paths and secrets.
        self.metadata: dict[str, Any] = publishable(data.metadata)
        origin = self.metadata.get("source")
        self.origin: dict[str, Any] = origin if isinstance(origin, dict) else {}
        self.losses = list(schema_of(data).lacking.values())  # each becomes a warning

    def action_space(self, action: str) -> Space[Any]:
        """The space of the field that is written as the action."""
        if action == "action":
            return self.data.action_space
        if action not in self.data.extras:
            raise ValueError(f"action must be 'action' or one of the extras {list(self.data.extras)}, got {action!r}")
        return self.data.extras[action]

    def require_arrays(self, **fields: Space[Any]) -> None:
        """Refuse spaces whose values are not one array each."""
        for name, space in fields.items():
            if isinstance(space, (spaces.Dict, spaces.Tuple, spaces.Text)):
                kind = type(space).__name__
                raise ValueError(f"{self.format!r} needs {name} to be one array, got a {kind} space; 'minari' takes it")

    def require_scalar_reward(self) -> None:
        """Refuse a reward with an agent axis."""
        if np.prod(self.data.reward_shape) != 1:
            raise ValueError(
                f"{self.format!r} needs one reward a step, got the shape {self.data.reward_shape}; "
                "'minari' and 'openrl' take several"
            )

    def restorer(self, key: str, field: str) -> Callable[[Array], Array] | None:
        """If `field` was imported from `key`, a function that gives it back the dtype and shape that it had there."""
        if key not in self.origin.get("columns", {}):
            return None
        dtype, shape = self.origin["columns"][key]
        # Only these are ever widened. Steps that were added since may need the wider dtype.
        if field == "reward" or (field == "action" and isinstance(self.data.action_space, spaces.Discrete)):
            if not all(np.array_equal(s[field].astype(dtype), s[field], equal_nan=True) for s, _ in chunks(self.data)):
                return None
        elif field not in ("terminated", "truncated"):
            dtype = None
        return lambda values: np.asarray(values, dtype).reshape(len(values), *shape)

    def steps(self, *, whole: bool = True) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
        """Chunks of steps and their marks, at least one. With `whole`, for formats that always hold a `next_obs`."""
        lengths = self._lengths() if whole else self.table["length"]
        shortened = lengths < self.table["length"]
        timed_out = shortened & (self.table["end"] == "truncated")
        if not len(self.data):
            none = np.zeros(0, np.int64)
            yield self.data[0:0], {"episode": none, "timestep": none, "first": none > 0, "last": none > 0}
        for steps, marks in chunks(self.data):
            count = len(marks["episode"])
            if shortened[marks["episode"]].any():
                left = lengths[marks["episode"]].astype(np.int64) - marks["timestep"].astype(np.int64)
                marks = {**marks, "last": left == 1}
                steps = {**steps, "truncated": steps["truncated"] | (marks["last"] & timed_out[marks["episode"]])}
                steps, marks = select((steps, marks), np.flatnonzero(left > 0))
            yield _with_lists(steps), marks
            self.advance(count)

    def episodes(self) -> Iterator[Episode]:
        """One episode after another."""
        keys = (*STEP_KEYS, *self.data.extras)
        for position, length in enumerate(self._lengths().tolist()):
            stored = self.data.episode(position)
            line = {key: self.table[key][position].item() for key in ("length", "end", "env", "seed", "has_seed")}
            if length:
                steps = _with_lists({key: stored[key] for key in keys})
                infos = stored.get("infos") or (
                    [{}, *unbatch(stored["info"], range(line["length"]))] if "info" in stored else []
                )
                if length < line["length"]:
                    steps, infos = select(steps, np.arange(length)), infos[:-1]
                    steps["truncated"][-1] = line["end"] == "truncated"
                yield Episode(
                    steps, infos, length, line["end"], line["env"], line["seed"] if line["has_seed"] else None
                )
            self.advance(line["length"])

    def _lengths(self) -> Array:
        """How many steps of each episode can be written: one that would bootstrap from a made-up value cannot."""
        lacking = ~self.table["has_final_obs"]
        dropped = lacking & (self.table["end"] != "terminated")
        if dropped.any() and not self._drop_last_step:
            raise ValueError(
                f"{self.format!r} needs a final observation, which {dropped.sum()} episodes that did not terminate "
                "lack. Pass drop_last_step=True to leave out their last step and its reward; 'd4rl', 'lerobot' and "
                "'parquet' keep every step"
            )
        zeroed = int((lacking & ~dropped).sum())
        if zeroed:
            self.losses.append(f"{zeroed} terminated episodes lack their final observation, which is written as zeros")
        return self.table["length"] - dropped  # type: ignore[no-any-return]


def items(tree: Any) -> list[Any]:
    """Split arrays, or dicts and tuples of them, into an item for each row."""
    if isinstance(tree, dict):
        return [dict(zip(tree, row, strict=True)) for row in zip(*map(items, tree.values()), strict=True)]
    return list(zip(*map(items, tree), strict=True)) if isinstance(tree, tuple) else list(tree)


def select(tree: Any, rows: Array) -> Any:
    """These rows of every array, and of every list of text."""
    return map_leaves(lambda x: x[rows] if isinstance(x, np.ndarray) else [x[row] for row in rows], tree)


def _with_lists(tree: Any) -> Any:
    """Text as lists, so that every array holds numbers."""
    return map_leaves(lambda values: values.tolist() if values.dtype.hasobject else values, tree)


def _append_last(obs: Any, next_obs: Any) -> Any:
    return np.concatenate([obs, next_obs[-1:]]) if isinstance(obs, np.ndarray) else [*obs, next_obs[-1]]
