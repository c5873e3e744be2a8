"""Fits the extras of steps to the fields of the buffer or dataset that is to store them."""

from __future__ import annotations

from collections.abc import Collection, Set

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.envs.trees import is_under
from rollstore.nested import leaves
from rollstore.storage.block import Block, Columns
from rollstore.storage.schema import Field, Schema

_AGENT_FLAGS = ("agent_present", "agent_terminated", "agent_truncated")


class StoredFields:
    """What a target has a place for.

    Args:
        mutable: The extras that are to be rewritten later, which start as zeros where nobody gives them.
        is_inferred: The fields come from the run's first step, and were not declared by the user.
        exclude: The extras that the user wants left out.
    """

    def __init__(self, schema: Schema, mutable: Collection[str], *, is_inferred: bool, exclude: Set[str]) -> None:
        self.info = schema.info
        self._mutable, self._is_inferred, self._exclude = mutable, is_inferred, exclude
        # The key of each column, and its field.
        self._fields: dict[str, tuple[str, Field]] = {}
        for key, numbers in schema.tree.items():
            for number in leaves(numbers).values():
                self._fields[schema.fields[number].name] = key, schema.fields[number]
        self._extras = list(schema.extras)
        # A dataset that was created for the run has room for a cost, which stays hidden if none is ever given.
        self._optional = {"cost"} if schema.about["optional_cost"] else set()
        self._usual = self._fields.keys() - self._optional - exclude

    def fit(self, block: Block, is_random: bool) -> Block:
        """Return the block with the target's columns. Raises if one that matters would be lost."""
        if block.columns.keys() == self._usual or not block.has_steps:
            return block
        columns: Columns = {}
        for name, column in block.columns.items():
            if self._exclude and any(is_under(name, key) for key in self._exclude):
                continue
            if name in self._fields:
                columns[name] = column
            else:
                self._check_may_drop(name, block)
        for name, (key, field) in self._fields.items():
            if name not in columns and name not in self._optional:
                columns[name] = self._missing(key, field, len(block.lanes), is_random)
        return Block(block.lanes, columns, block.infos, block.marks, block.origins)

    def _check_may_drop(self, name: str, block: Block) -> None:
        """A target that the user made stores the extras that it was made with, and the policy may give more."""
        for key in ("obs", "action", *self._extras):
            if is_under(name, key):
                own = [field for field in self._fields if is_under(field, key)]
                raise ValueError(f"{key}: expected the parts {own}, got {name!r}")
        if self._is_inferred:
            cause = "it was not among the extras of the first step, from which the dataset has its fields"
            cure = "Give it at every step"
        elif _is_needed(name, block.columns):
            cause = f"`into` has only the extras {self._extras}"
            cure = f"Make `into` with {name!r} in its extras"
        else:
            return
        raise ValueError(f"{name}: it cannot be stored, because {cause}. {cure}, or pass exclude=[{name!r}]")

    def _missing(self, key: str, field: Field, count: int, is_random: bool) -> object:
        """Return what stands for a column that nobody gave."""
        shape = count, *field.shape
        if key == "cost" or key in self._mutable:
            return np.zeros(shape, field.dtype)
        if key not in self._extras or not (self._is_inferred or is_random):
            raise ValueError(f"{field.name}: expected it at every step, since `into` has this field, got none")
        if field.variable:
            return np.full(count, "", object)
        if np.dtype(field.dtype).kind == "f":
            return np.full(shape, np.nan, field.dtype)
        raise ValueError(
            f"{key}: some steps come without this extra, and {field.dtype} has no value that says so. "
            "Give it at every step, in preprocess for random actions, or make it a float"
        )


def _is_needed(name: str, columns: Columns) -> bool:
    """Whether an extra is the env's, and says something about these steps that their other columns do not."""
    if name == "env_discount":
        return bool((to_numpy(columns[name]) != ~columns["terminated"]).any())
    return name == "cost" or (name in _AGENT_FLAGS and _has_agent_left(columns))


def _has_agent_left(columns: Columns) -> bool:
    """Whether an agent's episode differs from its team's, so that its steps would be misread without its flags."""
    team = {"agent_present": True, "agent_terminated": columns["terminated"], "agent_truncated": columns["truncated"]}
    return any((team[name] != to_numpy(columns[name]).T).any() for name in _AGENT_FLAGS if name in columns)
