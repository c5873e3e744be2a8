"""Creating a dataset for a run, with the fields that its first step shows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.collection import run_record
from rollstore.collection.loop.step import Step
from rollstore.collection.options import InfoKeys
from rollstore.interrupts import deferred
from rollstore.storage.codecs import Compress
from rollstore.storage.folder import check_vacant, create_dataset, is_dataset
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

    def fitted(self, step: Step, other_extras: Mapping[str, Any]) -> StepSpaces:
        """Return the spaces that hold `step`, whose fields `preprocess` may have changed, and `other_extras`."""
        extras = {name: space_of(name, value) for name, value in {**other_extras, **step.extras}.items()}
        if "cost" in extras and extras["cost"].shape == step.reward.shape[1:]:
            del extras["cost"]  # Every dataset has room for such a cost.
        return StepSpaces(
            _fit("obs", self.observation_space, step.next_obs),
            _fit("action", self.action_space, step.action),
            self.env,
            extras,
            step.reward.shape[1:],
            self.env_kinds,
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

    @deferred()  # Or Ctrl-C could come between making it and knowing that it is ours.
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


def space_of(name: str, batch: Any) -> Space[Any]:
    """Return the widest space of this batch's structure, shapes and dtypes."""
    if isinstance(batch, dict):
        return spaces.Dict([(key, space_of(f"{name}/{key}", part)) for key, part in batch.items()])
    if isinstance(batch, tuple):
        return spaces.Tuple([space_of(f"{name}/{key}", part) for key, part in enumerate(batch)])
    shape, dtype = batch.shape[1:], batch.dtype
    if dtype.kind in "biuf":
        return widest_space(name, shape, dtype)
    if not shape and all(isinstance(value, str) for value in batch):
        return spaces.Text(1 << 20, min_length=0)
    raise ValueError(f"{name}: expected numbers or one string for each env, got an array of {dtype}")


def _fit(name: str, space: Space[Any], batch: Any) -> Space[Any]:
    if isinstance(space, spaces.Dict) and isinstance(batch, dict) and batch.keys() == space.spaces.keys():
        return spaces.Dict([(key, _fit(f"{name}/{key}", part, batch[key])) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space):
        return spaces.Tuple([_fit(f"{name}/{key}", part, batch[key]) for key, part in enumerate(space.spaces)])
    if isinstance(batch, np.ndarray):
        text = isinstance(space, spaces.Text) and batch.dtype.kind in "OU"
        if text or (batch.shape[1:] == space.shape and batch.dtype == space.dtype):
            return space
    return space_of(name, batch)
