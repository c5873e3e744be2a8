"""What a worker is told of where its rows go. A destination can be sent to another process, and is opened there."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstore.collection.envs.base import Envs
from rollstore.collection.loop.output import Output, TargetOutput, check_room
from rollstore.collection.loop.stored_fields import StoredFields
from rollstore.collection.loop.writer_thread import ThreadedOutput
from rollstore.collection.options import InfoKeys
from rollstore.storage import folder
from rollstore.storage.access import mutable_extras, schema_of
from rollstore.storage.bulk import is_target
from rollstore.storage.shares import ShareWriter
from rollstore.storage.spaces import check_space, from_json
from rollstore.storage.writer import DatasetWriter


class Destination:
    """Nowhere."""

    def open(self, worker: int, lanes: range, exclude: Set[str]) -> Output:
        """Return the output of the worker that has these of the run's lanes."""
        return Output()

    def fields(self, exclude: Set[str]) -> StoredFields | None:
        """Return what it has a place for, without opening it."""
        return None

    def check_spaces(self, envs: Envs, *, are_stored: bool) -> None:
        """Raise if it could not store values of these envs. They `are_stored` as they are if no hook changes them."""
        return


class _Storing(Destination):
    def check_spaces(self, envs: Envs, *, are_stored: bool) -> None:
        check_space("obs", envs.observation_space)
        check_space("action", envs.action_space)


class Uncreated(_Storing):
    """A dataset that the first step creates. A worker asks its host for the true destination."""


@dataclass
class Given(_Storing):
    """The user's own buffer, handle or writer, in this process."""

    target: Any

    def open(self, worker: int, lanes: range, exclude: Set[str]) -> Output:
        return TargetOutput(self.target, len(lanes), exclude, owned=False)


@dataclass
class Lanes(_Storing):
    """A buffer, of which each worker writes its own lanes."""

    buffer: Any

    def open(self, worker: int, lanes: range, exclude: Set[str]) -> Output:
        check_room(self.buffer, lanes.stop)
        return TargetOutput(self.buffer.handle(lanes), len(lanes), exclude, owned=True)

    def fields(self, exclude: Set[str]) -> StoredFields:
        return StoredFields(schema_of(self.buffer), mutable_extras(self.buffer), is_inferred=False, exclude=exclude)


@dataclass
class Series(_Storing):
    """A series of episode ids in a dataset, of which each worker writes its own share.

    Attributes:
        is_inferred: The dataset's fields were inferred for this run, and not declared by the user.
    """

    path: Path
    number: int = 0
    is_inferred: bool = True

    def open(self, worker: int, lanes: range, exclude: Set[str]) -> Output:
        writer = ShareWriter(self.path, share=worker, num_envs=len(lanes), first_env=lanes.start, series=self.number)
        return TargetOutput(writer, len(lanes), exclude, owned=True, is_inferred=self.is_inferred)

    def check_spaces(self, envs: Envs, *, are_stored: bool) -> None:
        super().check_spaces(envs, are_stored=are_stored)
        schema = folder.given_schema(self.path)
        found = from_json(schema.about["observation_space"]), from_json(schema.about["action_space"])
        ours = envs.observation_space, envs.action_space
        if self.is_inferred and are_stored and not (envs.fits_space(found[0]) and found[1] == ours[1]):
            raise ValueError(f"env: expected the dataset's spaces, {found}, got {ours}")

    def fields(self, exclude: Set[str]) -> StoredFields:
        return StoredFields(folder.given_schema(self.path), (), is_inferred=self.is_inferred, exclude=exclude)


def for_tensors(output: Output) -> Output:
    """A dataset is written on a thread. A buffer is written at once, since its samplers expect the step."""
    if isinstance(output, TargetOutput) and isinstance(output.target, DatasetWriter):
        return ThreadedOutput(output)
    return output


def check_target(into: Any) -> None:
    """Raise unless steps can be added to `into`."""
    if not is_target(into):
        raise TypeError(f"into: expected a ReplayBuffer, a DatasetWriter or a path, got {type(into).__name__}")


def check_info(target: Any, info: InfoKeys, *, is_in_stats: bool) -> None:
    """Raise if infos are asked for that the user's target has no place for."""
    stored = getattr(target, "info", ())
    if not info or stored is True or (info is not True and set(info) <= set(stored or ())):
        return
    if isinstance(target, DatasetWriter):
        problem = f"info: it cannot be stored, because `into` has info={stored!r}. Make the writer with info={info!r}"
    else:
        problem = "info: it cannot be stored, because a buffer holds no infos. Store a number from them as an extra"
    if is_in_stats:
        problem += ", or pass exclude=['info'] to keep only each episode's last info, in `Stats`"
    raise ValueError(problem)
