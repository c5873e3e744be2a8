"""Composes the stages that a run's options ask for, so that a step tests for none of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.infos import keys_in
from rollstore.collection.loop.actor import Actor
from rollstore.collection.loop.episodes import OpenEpisodes
from rollstore.collection.loop.exploration import Exploration
from rollstore.collection.loop.hooks import HookFields, OnStep, Preprocess
from rollstore.collection.loop.observations import Newest, Stacks
from rollstore.collection.loop.stage import Calls, Stage
from rollstore.collection.options import Options
from rollstore.storage.block import Indices


class UnseenInfos(Stage):
    """The keys that `info` asks for, and that no step has had."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = set(keys)

    def written(self, block: Arrived, ended: Indices | None) -> None:
        if self.keys:
            self.keys -= keys_in(block.infos, self.keys)


class Features:
    """The stages of one loop. An attribute is None if its option is not set.

    Attributes:
        newest: The single observations.
        seen: What the policy sees: `newest`, or stacks.
        shown: Returns the observations for the policy to act on in some lanes.
        calls: Those of the present run.
    """

    def __init__(self, envs: Envs, actor: Actor, episodes: OpenEpisodes, options: Options) -> None:
        self._envs, self._actor = envs, actor
        self.newest = self.seen = Newest(envs.num_envs, actor.nesting)
        if options.frame_stack > 1:
            self.seen = Stacks(envs.num_envs, actor.nesting, options.frame_stack)

        fields = HookFields(envs, episodes, self.newest, actor.nesting)
        self.preprocess = self.on_step = self.exploration = self.unseen = None
        if options.preprocess is not None:
            self.preprocess = Preprocess(options.preprocess, fields)
        if options.on_step is not None:
            self.on_step = OnStep(options.on_step, fields)
        if options.noise is not None:
            self.exploration = Exploration(options.noise, envs)
        if isinstance(options.info, tuple) and options.info:
            self.unseen = UnseenInfos(options.info)
        self.run_stages: Sequence[Stage] = ()
        self._compose()

    def begin_run(self, stages: Sequence[Stage]) -> None:
        """Add these stages, in place of the last run's."""
        self.run_stages = stages
        self._compose()

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Go on with other hooks or another noise, and with whatever the actor's policy now needs."""
        for name, hook in (("preprocess", self.preprocess), ("on_step", self.on_step)):
            if hook is not None and name in settings:
                hook.function = settings[name]
        if self.exploration is not None and "noise" in settings:
            self.exploration.noise = settings["noise"]
        self._compose()

    def _compose(self) -> None:
        actor = self._actor
        # The run's own stages see the actions before the noise, and the steps before the observations move on.
        stages = [actor.masks, actor.memory, self.preprocess, *self.run_stages, self.exploration]
        stages += [self.unseen, self.on_step, self.newest]
        if self.seen is not self.newest:
            stages.append(self.seen)
        self.calls = Calls(stage for stage in stages if stage is not None)

        self.shown: Callable[[Indices], Any] = self.seen.of
        if not actor.takes_loops_arrays:
            is_raw = self.preprocess is None and self.seen is self.newest
            self.shown = self._own_obs if is_raw and actor.takes_envs_arrays else self._copied_obs

    def _copied_obs(self, lanes: Indices) -> Any:
        return self._actor.copy_for_policy(self.seen.of(lanes))

    def _own_obs(self, lanes: Indices) -> Any:
        if len(lanes) < self._envs.num_envs or self._envs.own_obs is None:
            return self._copied_obs(lanes)
        return self._envs.own_obs
