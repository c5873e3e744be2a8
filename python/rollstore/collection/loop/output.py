"""Where steps go: nowhere, or into a buffer or a writer."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Infos
from rollstore.collection.envs.batch import Rows, first, missing, zeros
from rollstore.collection.envs.infos import VectorInfos
from rollstore.collection.loop.quotas import Trims
from rollstore.collection.loop.step import Step
from rollstore.collection.options import InfoKeys
from rollstore.storage.access import mutable_extras, schema_of
from rollstore.storage.bulk import adder, begin_episodes, is_target, lack_next_obs
from rollstore.storage.shares import ShareWriter
from rollstore.storage.writer import DatasetWriter

AGENT_FLAGS = ("agent_present", "agent_terminated", "agent_truncated")


class Begin(NamedTuple):
    """Episodes that start, one in each of `envs`."""

    envs: Rows
    obs: Any
    infos: Infos
    ids: Rows | None = None
    seeds: list[int] | None = None
    tasks: Rows | None = None
    policy: int = 0
    unknown_start: bool = False


class Series(NamedTuple):
    """A series of episode ids in a dataset, of which each worker writes its own share.

    Attributes:
        is_own: The dataset's fields were inferred for this run, and not declared by the user.
    """

    path: Path
    info: InfoKeys
    number: int = 0
    is_own: bool = True


class Lanes(NamedTuple):
    """A buffer, of which each worker writes the lanes of its own envs."""

    buffer: Any


class Output:
    """Keeps nothing.

    Attributes:
        is_pending: It stands in for a dataset that does not exist yet, and takes no step.
    """

    is_pending = False

    def begin(self, begin: Begin) -> None:
        """Say where the episodes come from that start now."""

    def add(self, step: Step) -> None:
        """Store a step."""

    def cut(self, envs: Rows) -> None:
        """End these envs' open episodes."""

    def trim(self, trims: Trims) -> None:
        """Shorten episodes that are no longer open."""

    def wait(self) -> None:
        """Return when all steps until now are stored, or raise what kept one from that."""

    def flush(self) -> None:
        """Make what was stored visible to readers of a dataset."""

    def release(self) -> None:
        """Leave a buffer's lanes to other writers, until the next step."""

    def close(self) -> None:
        """Cut the open episodes and let go of the target."""


def open_output(into: Any, worker: int, envs: range) -> Output:
    """The output of a worker with these envs, for None, an `Output`, a `Series`, `Lanes`, or a target of its own."""
    if into is None or isinstance(into, Output):
        return into or Output()
    if isinstance(into, Series):
        writer = ShareWriter(into.path, share=worker, num_envs=len(envs), first_env=envs.start, series=into.number)
        return TargetOutput(writer, len(envs), owned=True, inferred=into.is_own)
    if isinstance(into, Lanes):
        check_room(into.buffer, envs.stop)
        return TargetOutput(into.buffer.handle(envs), len(envs), owned=True)
    return TargetOutput(into, len(envs), owned=False)


class TargetOutput(Output):
    """Writes to a buffer, a handle or a writer, whose first `num_envs` envs it uses.

    Args:
        owned: The target was opened for this output, which closes it.
        inferred: As `Series.is_own`.
    """

    def __init__(self, target: Any, num_envs: int, *, owned: bool, inferred: bool = False) -> None:
        check_room(target, num_envs)
        self.target, self._add = target, adder(target)
        self._num_envs, self._owned, self._inferred = num_envs, owned, inferred
        self._numbers = np.asarray(target.envs) if hasattr(target, "envs") else None  # A handle's, in its buffer.
        self._single = target.num_envs is None
        self._full = target.num_envs
        self._extras: dict[str, Space[Any]] = dict(target.extras)
        self._info = getattr(target, "info", ())
        # A cost that is never given stays hidden in a dataset that was created for the run.
        optional = ["cost"] if schema_of(target).about["optional_cost"] else []
        self._lacking = [name for name in self._extras if name not in optional]

    def begin(self, begin: Begin) -> None:
        begin_episodes(
            self.target,
            self._in_target(begin.envs),
            ids=begin.ids if isinstance(self.target, ShareWriter) else None,
            seeds=None if begin.seeds is None else np.array(begin.seeds, np.uint64),
            tasks=begin.tasks,
            policy=begin.policy,
            infos=list(begin.infos) if self._info is True else None,
            unknown_start=begin.unknown_start,
        )

    def add(self, step: Step) -> None:
        extras = self._matched(step) if self._lacking or step.extras else None
        values = step.obs, step.action, step.reward, step.next_obs, step.terminated, step.truncated
        envs = None
        if self._single:
            values, extras = first(values), first(extras)
        elif len(step.envs) != self._full:
            envs = self._in_target(step.envs)
        if step.no_final_obs is not None:
            lack_next_obs(self.target, self._in_target(step.envs[step.no_final_obs]))
        if self._info:
            self.target.add(*values, extras=extras, envs=envs, info=self._infos(step.infos))
        else:
            self._add(*values, extras=extras, envs=envs)

    def _in_target(self, envs: Rows) -> Rows:
        return envs if self._numbers is None else self._numbers[envs]

    def _infos(self, infos: Infos) -> Any:
        if self._single:
            return infos[0]
        return list(infos.only(self._info) if isinstance(infos, VectorInfos) and self._info is not True else infos)

    def _matched(self, step: Step) -> dict[str, Any] | None:
        """Return the extras that the target has a field for. Those that nobody gave this time are marked as missing."""
        given = step.extras
        if given.keys() == self._extras.keys():
            return given
        for name in given.keys() - self._extras.keys():
            if name == "cost" or self._inferred or (name in AGENT_FLAGS and _has_agent_left(step)):
                raise ValueError(self._no_field(name))
        extras = {name: value for name, value in given.items() if name in self._extras}
        for name in self._lacking:
            if name in extras:
                continue
            if name == "cost" or name in mutable_extras(self.target):
                extras[name] = zeros(self._extras[name], len(step.envs))
            elif self._inferred or step.is_random:
                extras[name] = missing(name, zeros(self._extras[name], len(step.envs)))
        return extras or None

    def _no_field(self, name: str) -> str:
        if self._inferred:
            cause = "it was not among the extras of the first step, from which the dataset has its fields"
            cure = "Give it at every step"
        else:
            cause = f"`into` has only the extras {list(self._extras)}"
            cure = f"Make `into` with {name!r} in its extras"
        return f"{name}: it cannot be stored, because {cause}. {cure}, or pass exclude=[{name!r}]"

    def cut(self, envs: Rows) -> None:
        if len(envs):
            self.target.cut(None if self._single else self._in_target(envs))

    def trim(self, trims: Trims) -> None:
        self.target.trim(*np.transpose(trims))

    def flush(self) -> None:
        if isinstance(self.target, DatasetWriter):
            self.target.flush()

    def release(self) -> None:
        if self._owned and not isinstance(self.target, DatasetWriter):
            self.target.close()

    def close(self) -> None:
        if self._owned:
            self.target.close()
        elif not getattr(self.target, "closed", False):
            self.cut(np.arange(self._num_envs))
            self.flush()


def check_target(into: Any) -> None:
    """Raise unless steps can be added to `into`."""
    if not is_target(into):
        raise TypeError(f"into: expected a ReplayBuffer, a DatasetWriter or a path, got {type(into).__name__}")


def _has_agent_left(step: Step) -> bool:
    """Whether an agent's episode differs from its team's, so that its steps would be misread without its flags."""
    flags = {name: to_numpy(step.extras[name]) for name in AGENT_FLAGS if name in step.extras}
    team = {"agent_present": True, "agent_terminated": step.terminated, "agent_truncated": step.truncated}
    return any((team[name] != own.T).any() for name, own in flags.items())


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


def check_room(target: Any, num_envs: int) -> None:
    """Raise unless the target has a place for each env."""
    if (target.num_envs or 1) < num_envs:
        raise ValueError(
            f"into: expected a {type(target).__name__} made with num_envs={num_envs}, got num_envs={target.num_envs}"
        )
