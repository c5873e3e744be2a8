"""Synthetic steps that check themselves: the first value of each action is the step's number."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Array = NDArray[Any]
Step = tuple[Any, ...]
"""The values of `KEYS`, for one env or for a vector of them."""

Kind = Literal["vectors", "dicts", "images", "scalars"]

KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")

_LEAVES: dict[Kind, dict[str, tuple[int, ...]]] = {
    "vectors": {"": (17,)},
    "dicts": {"/goal": (3,), "/position": (8,), "/velocity": (6,)},
    "images": {"": (84, 84)},
    "scalars": {"": (1,)},
}


@dataclass(frozen=True)
class Steps:
    """Episodes of one length, end to end. The leaves of a dict are columns like "obs/goal"."""

    columns: dict[str, Array]
    length: int

    @classmethod
    def make(cls, count: int, kind: Kind = "vectors", *, length: int = 1000) -> "Steps":
        """Random episodes, which end by termination and by truncation in turn."""
        rng = np.random.default_rng(0)

        def draw(rows: int, shape: tuple[int, ...]) -> Array:
            if kind == "images":
                words = rng.integers(0, 2**64, rows * int(np.prod(shape)) // 8, np.uint64)
                return words.view(np.uint8).reshape(rows, *shape)
            return rng.random((rows, *shape), np.float32)

        columns = {}
        for leaf, shape in _LEAVES[kind].items():
            columns[f"obs{leaf}"] = obs = draw(count, shape)
            columns[f"next_obs{leaf}"] = next_obs = np.roll(obs, -1, axis=0)
            next_obs[length - 1 :: length] = draw(count // length, shape)
        columns["action"] = rng.random((count, 6 if kind in ("vectors", "dicts") else 1), "f4")
        columns["action"][:, 0] = np.arange(count)
        columns["reward"] = rng.random(count, np.float32)
        for flag, first in (("terminated", length - 1), ("truncated", 2 * length - 1)):
            columns[flag] = np.zeros(count, bool)
            columns[flag][first :: 2 * length] = True
        return cls(columns, length)

    def __len__(self) -> int:
        return len(self.columns["action"])

    def __getitem__(self, key: str) -> Any:
        """A column, or a dict of them."""
        if key in self.columns:
            return self.columns[key]
        named = ((name.partition("/"), column) for name, column in self.columns.items())
        return {leaf: column for (field, _, leaf), column in named if field == key}

    def copy(self) -> "Steps":
        return replace(self, columns={key: value.copy() for key, value in self.columns.items()})

    def space(self, key: str) -> spaces.Space[Any]:
        def box(column: Array) -> spaces.Box:
            high = 255 if column.dtype == np.uint8 else 2**24
            return spaces.Box(0, high, column.shape[1:], column.dtype.type)

        value = self[key]
        if isinstance(value, dict):
            return spaces.Dict({leaf: box(column) for leaf, column in value.items()})
        return box(value)

    @property
    def step_bytes(self) -> int:
        """The bytes of one step as a batch holds it."""
        return sum(column[:1].nbytes for column in self.columns.values())

    @property
    def stored_bytes(self) -> int:
        """The bytes of one step if each observation is stored once."""
        twice = [value for key, value in self.columns.items() if key.startswith("next_obs")]
        return self.step_bytes - sum(column[:1].nbytes for column in twice)

    def episodes(self) -> list["Steps"]:
        """Each episode, as views."""
        return [
            Steps({key: value[at : at + self.length] for key, value in self.columns.items()}, self.length)
            for at in range(0, len(self), self.length)
        ]

    def stream(self, num_envs: int | None = None) -> list[Step]:
        """One episode for each env, a step at a time, as an env or a vector env gives them."""
        if num_envs is None:
            columns = [self[key][: self.length] for key in KEYS]
            columns = [column.tolist() if column.ndim == 1 else column for column in columns]
        else:
            order = np.arange(num_envs * self.length).reshape(num_envs, -1).T.copy()
            columns = [self[key][order] for key in KEYS]
        return list(zip(*columns, strict=True))


def flatten(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch under the names of `Steps.columns`."""
    flat = {}
    for key, value in batch.items():
        if hasattr(value, "items"):
            flat.update({f"{key}/{leaf}": part for leaf, part in value.items()})
        else:
            flat[key] = value
    return flat
