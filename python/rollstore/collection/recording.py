"""Follows the resets and steps of an env that someone else drives, for `Recorder`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.make import describe
from rollstore.collection.envs.trees import Nesting
from rollstore.collection.loop.destinations import Given, Uncreated, check_info, check_target, for_tensors
from rollstore.collection.loop.new_dataset import NewDataset, StepSpaces, check_free
from rollstore.collection.loop.output import FirstStepOutput, Output
from rollstore.collection.options import InfoKeys
from rollstore.interrupts import Hold
from rollstore.storage.block import Indices, take_columns
from rollstore.storage.folder import locate


class Wanted(NamedTuple):
    """What a `Recorder` is to store, and where."""

    into: Any
    episodes: int | None
    info: InfoKeys
    exclude: Set[str]

    def checked(self) -> Wanted:
        """Raise if nothing could be stored there."""
        if not isinstance(self.into, str | os.PathLike):
            check_target(self.into)
            check_info(self.into, self.info, is_in_stats=False)
            return self
        path = locate(self.into)
        check_free(path, "to add to it, pass a DatasetWriter made with append=True")
        return self._replace(into=path)


class Recording:
    """Writes what arrives from the envs' adapter, for the episodes that the quota has room for."""

    def __init__(self, envs: Envs, wanted: Wanted) -> None:
        self._envs, self._wanted = envs, wanted
        Uncreated().check_spaces(envs, are_stored=True)
        envs.expect_infos(wanted.info or getattr(wanted.into, "info", ()))
        self._is_open = np.zeros(envs.num_envs, np.bool_)
        self._to_start = self._to_end = math.inf if wanted.episodes is None else wanted.episodes
        self._spaces = StepSpaces(envs.observation_space, envs.action_space, describe(envs.spec))
        self._new: NewDataset | None = None
        self._output: Output
        if isinstance(wanted.into, os.PathLike):
            self._new = NewDataset(locate(wanted.into), {}, wanted.info)
            self._output = FirstStepOutput(self._create_dataset, wanted.info)
        else:
            self._output = Given(wanted.into).open(0, range(envs.num_envs), wanted.exclude)
        self._is_closed = False

    def _create_dataset(self, first: Arrived) -> Output:
        assert self._new is not None
        values = Nesting(obs=self._envs.observations, action=self._envs.actions).nest(first.on_host().columns)
        self._new.create(self._spaces.fitted(values, self._wanted.exclude))
        output = self._new.destination().open(0, range(self._envs.num_envs), self._wanted.exclude)
        return output if self._envs.arrays.own == "numpy" else for_tensors(output)

    @property
    def finished(self) -> bool:
        """Whether the quota of episodes is met."""
        return self._to_end <= 0

    def reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Reset the env with these arguments, and return its result."""
        return self._follow(self._envs.follow_reset, arguments, keywords)

    def step(self, action: Any) -> Any:
        """Step the env, and return its result."""
        lanes = self._is_open.nonzero()[0]
        if not len(lanes) and not self._to_start:
            return self._envs.originals[0].step(action)
        if self._to_start and not (self._is_open | self._envs.restarting()).all():
            raise RuntimeError(
                "Recorder: no episode is open, so this step could not be recorded. Call the Recorder's reset() first, "
                "and again after an episode's end or an error. If the env resets itself, pass autoreset="
            )
        if len(lanes):
            self._envs.check_action(action)
        return self._follow(self._envs.follow_step, action, lanes)

    def _follow(self, call: Callable[..., Any], *arguments: Any) -> Any:
        with Hold():
            try:
                result = call(*arguments)
                while self._envs.arrived:
                    self._write(self._envs.receive())
            except BaseException:
                self.abandon()
                raise
        return result

    def abandon(self) -> None:
        """After a call that was interrupted or not stored, the next step would be joined to the wrong observation."""
        self._envs.forget()
        self._cut(self._envs.all_lanes)

    def _cut(self, lanes: Indices) -> None:
        """Cut these lanes' open episodes, whose places in the quota become free."""
        lanes = lanes[self._is_open[lanes]]
        self._is_open[lanes] = False
        self._to_start += len(lanes)
        self._output.cut(lanes)

    def _write(self, block: Arrived) -> None:
        if not block.has_steps:
            self._write_starts(block)
            return
        self._output.write(block)
        ended = block.lanes[block.columns["terminated"] | block.columns["truncated"]]
        if len(ended):
            self._is_open[ended] = False
            self._to_end -= len(ended)
            if self.finished:
                self._output.flush()

    def _write_starts(self, block: Arrived) -> None:
        self._cut(block.lanes)
        count = int(min(len(block.lanes), self._to_start))
        if not count:
            return
        if count < len(block.lanes):
            origins = block.origins and take_columns(block.origins, np.arange(count))
            block, _ = block.split(count)
            block.origins = origins
        self._output.write(block)
        self._is_open[block.lanes] = True
        self._to_start -= count

    def close(self, keywords: Mapping[str, Any]) -> None:
        """Close the output and then the env, once."""
        if self._is_closed:
            return
        self._is_closed, self._to_start = True, 0
        self._is_open[:] = False
        try:
            with Hold():
                if self._new is not None:
                    self._new.create(self._spaces)
                self._output.close()
        finally:
            env = self._envs.originals[0]
            if hasattr(env, "close"):
                env.close(**keywords)
