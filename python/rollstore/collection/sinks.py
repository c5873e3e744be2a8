"""Where steps go: nowhere, into a buffer or a writer, or into a dataset that their first one creates."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.collection.envs.autoreset import VectorInfos
from rollstore.collection.envs.base import Infos
from rollstore.collection.envs.batch import Rows, first
from rollstore.collection.options import InfoKeys
from rollstore.collection.step import Step
from rollstore.storage.access import schema_of
from rollstore.storage.bulk import begin_episodes, is_target
from rollstore.storage.writer import DatasetWriter


class Sink:
    """Keeps nothing."""

    def begin(
        self, envs: Rows, ids: Rows | None, seeds: list[int] | None, tasks: Rows | None, policy: int, infos: Infos
    ) -> None:
        """Tag the episodes that these envs start now."""

    def add(self, step: Step) -> None:
        """Store a step."""

    def cut(self, envs: Rows) -> None:
        """End these envs' open episodes."""

    def trim(self, episode: int, length: int, keep: int) -> None:
        """Shorten an episode that is no longer open."""

    def flush(self) -> None:
        """Make what was stored visible to readers of a dataset."""

    def close(self) -> None:
        """Cut the open episodes and let go of the target."""


class TargetSink(Sink):
    """Writes to a buffer, a handle or a writer, whose first `num_envs` envs it uses.

    Args:
        owned: The target was opened for this sink, which closes it.
        numbered: The target takes its episode ids from the run.
        inferred: The target's fields come from a `Layout`, and not from the user.

    Attributes:
        fragments: The length, by id, of inherited episodes to drop when they are run again.
        may_fill: Says whether an extra that the policy does not give may be stored as zeros now.
    """

    def __init__(
        self, target: Any, num_envs: int, *, owned: bool, numbered: bool = False, inferred: bool = False
    ) -> None:
        check_room(target, num_envs)
        self.target = target
        self.fragments: dict[int, int] = {}
        self.may_fill: Callable[[], bool] = lambda: inferred
        self._num_envs, self._inferred = num_envs, inferred
        self._numbers = np.asarray(target.envs) if hasattr(target, "envs") else None  # A handle's, in its buffer.
        self._owned, self._numbered = owned, numbered
        self._single = target.num_envs is None
        self._full = target.num_envs
        self._extras: dict[str, Space[Any]] = dict(target.extras)
        self._info = getattr(target, "info", ())
        self._dropped: set[str] = set()
        # A cost that is never given stays hidden in a dataset that was created for the run.
        optional = ["cost"] if schema_of(target).about["optional_cost"] else []
        self._lacking = [name for name in self._extras if name not in optional]

    def begin(
        self, envs: Rows, ids: Rows | None, seeds: list[int] | None, tasks: Rows | None, policy: int, infos: Infos
    ) -> None:
        if self.fragments and ids is not None:
            for episode in self.fragments.keys() & ids.tolist():
                self.trim(episode, self.fragments.pop(episode), 0)
        begin_episodes(
            self.target,
            self._in_target(envs),
            ids=ids if self._numbered else None,
            seeds=None if seeds is None else np.array(seeds, np.uint64),
            tasks=tasks,
            policy=policy,
            infos=list(infos) if self._info is True else None,
        )

    def add(self, step: Step) -> None:
        extras = self._matched(step) if self._lacking or step.extras else None
        values = step.obs, step.action, step.reward, step.next_obs, step.terminated, step.truncated
        envs = None
        if self._single:
            values, extras = first(values), first(extras)
        elif len(step.envs) != self._full:
            envs = self._in_target(step.envs)
        if self._info:
            self.target.add(*values, extras=extras, envs=envs, info=self._infos(step.infos))
        else:
            self.target.add(*values, extras=extras, envs=envs)

    def _in_target(self, envs: Rows) -> Rows:
        return envs if self._numbers is None else self._numbers[envs]

    def _infos(self, infos: Infos) -> Any:
        if self._single:
            return infos[0]
        return infos.batched() if isinstance(infos, VectorInfos) and self._info is not True else list(infos)

    def _matched(self, step: Step) -> dict[str, Any] | None:
        """Return the extras that the target has a field for, with zeros for those that nobody gave this time."""
        given = step.extras
        if given.keys() == self._extras.keys():
            return given
        for name in given.keys() - self._extras.keys() - self._dropped:
            self._dropped.add(name)
            if name == "cost" or self._inferred:
                warnings.warn(f"{name}: not stored, because the target was created without this extra", stacklevel=2)
        extras = {name: value for name, value in given.items() if name in self._extras}
        for name in self._lacking:
            if name not in extras and (name == "cost" or self.may_fill()):
                extras[name] = _zeros(self._extras[name], len(step.envs))
        return extras or None

    def cut(self, envs: Rows) -> None:
        if len(envs):
            self.target.cut(None if self._single else self._in_target(envs))

    def trim(self, episode: int, length: int, keep: int) -> None:
        self.target.trim(episode, length, keep)

    def flush(self) -> None:
        if isinstance(self.target, DatasetWriter):
            self.target.flush()

    def close(self) -> None:
        if self._owned:
            self.target.close()
        elif not getattr(self.target, "closed", False):
            self.cut(np.arange(self._num_envs))
            self.flush()


class LateSink(Sink):
    """Opens its real sink at the first step, which alone shows the extras and the reward's shape."""

    def __init__(self, open_sink: Callable[[Step | None], TargetSink], *, infos: bool) -> None:
        self._open, self._keeps_infos = open_sink, infos
        self._sink = Sink()
        self._waiting: list[tuple[Any, ...]] | None = []

    def begin(
        self, envs: Rows, ids: Rows | None, seeds: list[int] | None, tasks: Rows | None, policy: int, infos: Infos
    ) -> None:
        if self._waiting is None:
            self._sink.begin(envs, ids, seeds, tasks, policy, infos)
        else:
            kept = copy.deepcopy(list(infos)) if self._keeps_infos else ()
            self._waiting.append((envs, ids, seeds, tasks, policy, kept))

    def add(self, step: Step) -> None:
        if self._waiting is not None:
            self.open(step)
        self._sink.add(step)

    def open(self, step: Step | None = None) -> None:
        """Open the real sink now, if that has not happened. Without a step, the spaces alone give the layout."""
        if self._waiting is not None:
            self._sink = self._open(step)
            waiting, self._waiting = self._waiting, None
            for arguments in waiting:
                self._sink.begin(*arguments)

    def cut(self, envs: Rows) -> None:
        self._sink.cut(envs)

    def trim(self, episode: int, length: int, keep: int) -> None:
        self._sink.trim(episode, length, keep)

    def flush(self) -> None:
        self._sink.flush()

    def close(self) -> None:
        self._sink.close()


def check_target(into: Any) -> None:
    """Raise unless steps can be added to `into`."""
    if not is_target(into):
        raise TypeError(f"into: expected a ReplayBuffer, a DatasetWriter or a path, got {type(into).__name__}")


def check_info(target: Any, info: InfoKeys) -> None:
    """Warn if infos are asked for that the user's target has no place for."""
    stored = getattr(target, "info", ())
    if info and stored is not True and (info is True or not set(info) <= set(stored or ())):
        warnings.warn(f"info: not stored, because `into` was not made with info={info!r}", stacklevel=3)


def check_room(target: Any, num_envs: int) -> None:
    """Raise unless the target has a place for each env."""
    if (target.num_envs or 1) < num_envs:
        raise ValueError(
            f"into: expected a {type(target).__name__} made with num_envs={num_envs}, got num_envs={target.num_envs}"
        )


def _zeros(space: Space[Any], n: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(part, n) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_zeros(part, n) for part in space.spaces)
    if isinstance(space, spaces.Text):
        return np.full(n, "", object)
    return np.zeros((n, *(space.shape or ())), space.dtype)
