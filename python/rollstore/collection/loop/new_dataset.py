"""Creating a dataset for a run, with the fields that its first step shows."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.collection import run_record
from rollstore.collection.loop.destinations import Destination, Series, Uncreated
from rollstore.collection.options import InfoKeys
from rollstore.storage.codecs import Compress
from rollstore.storage.folder import check_vacant, create_dataset, is_dataset
from rollstore.storage.schema import STEP_KEYS
from rollstore.storage.spaces import widest_space


@dataclass(frozen=True)
class StepSpaces:
    """What only the envs and the policy can tell.

    Attributes:
        env: The env's entry in the metadata.
        env_kinds: What `describe_env` says of one worker's envs, each answer once.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    env: dict[str, Any]
    extras: dict[str, Space[Any]] = field(default_factory=dict)
    reward_shape: tuple[int, ...] = ()
    env_kinds: list[dict[str, Any]] = field(default_factory=list)

    def fitted(self, values: Mapping[str, Any], exclude: Set[str]) -> StepSpaces:
        """Return the spaces that hold these nested values of steps, which `preprocess` may have changed."""
        left_out = {*STEP_KEYS, *exclude}
        extras = {key: space_of(key, value) for key, value in values.items() if key not in left_out}
        reward_shape = values["reward"].shape[1:]
        if "cost" in extras and extras["cost"].shape == reward_shape:
            del extras["cost"]  # Every dataset has room for such a cost.
        return replace(
            self,
            observation_space=_fit("obs", self.observation_space, values["obs"]),
            action_space=_fit("action", self.action_space, values["action"]),
            extras=extras,
            reward_shape=reward_shape,
        )


@dataclass
class NewDataset:
    """What the arguments say about the dataset to create."""

    path: Path
    metadata: dict[str, Any]
    info: InfoKeys = ()
    dtypes: Mapping[str, Any] | None = None
    compress: Compress = False
    exists: bool = False

    def destination(self) -> Destination:
        return Series(self.path) if self.exists else Uncreated()

    def create(self, found: StepSpaces) -> None:
        """Create the dataset, empty, unless this run has. One that someone else has made meanwhile is an error."""
        if self.exists:
            return
        metadata = {"env": found.env, **self.metadata}
        if "collect" in metadata:
            metadata["collect"] = run_record.of_envs(found.env_kinds) | metadata["collect"]
        create_dataset(
            self.path,
            found.observation_space,
            found.action_space,
            extras=found.extras,
            reward_shape=found.reward_shape,
            dtypes=self.dtypes,
            info=self.info,
            metadata=metadata,
            compress=self.compress,
            optional_cost="cost" not in found.extras,
        )
        self.exists = True


def check_free(path: Path, advice: str) -> None:
    """Raise if something is at `path`, before any time is spent on envs."""
    if is_dataset(path):
        raise FileExistsError(f"{path} already holds a dataset: {advice}")
    check_vacant(path)


def space_of(name: str, values: Any) -> Space[Any]:
    """Return the widest space of these values' structure, shapes and dtypes."""
    if isinstance(values, dict):
        return spaces.Dict([(key, space_of(f"{name}/{key}", part)) for key, part in values.items()])
    if isinstance(values, tuple):
        return spaces.Tuple([space_of(f"{name}/{key}", part) for key, part in enumerate(values)])
    shape, dtype = values.shape[1:], values.dtype
    if dtype.kind in "biuf":
        return widest_space(name, shape, dtype)
    if not shape and all(isinstance(value, str) for value in values):
        return spaces.Text(1 << 20, min_length=0)
    raise ValueError(f"{name}: expected numbers or one string for each env, got an array of {dtype}")


def _fit(name: str, space: Space[Any], values: Any) -> Space[Any]:
    if isinstance(space, spaces.Dict) and isinstance(values, dict) and values.keys() == space.spaces.keys():
        return spaces.Dict([(key, _fit(f"{name}/{key}", part, values[key])) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple) and isinstance(values, tuple) and len(values) == len(space):
        return spaces.Tuple([_fit(f"{name}/{key}", part, values[key]) for key, part in enumerate(space.spaces)])
    if isinstance(values, np.ndarray):
        text = isinstance(space, spaces.Text) and values.dtype.kind in "OU"
        if text or (values.shape[1:] == space.shape and values.dtype == space.dtype):
            return space
    return space_of(name, values)
