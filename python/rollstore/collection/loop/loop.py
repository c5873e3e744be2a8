"""The one stepping loop, which `collect`, `evaluate` and `Collector` all run: receive, write, act, send."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from rollstore import interrupts
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.status import IDLE, KEPT_EPISODES, POLICY, STEPS, STORING, WHERE, place
from rollstore.collection.episode_log import EpisodeLog
from rollstore.collection.loop.actor import NO_STREAM, Actor
from rollstore.collection.loop.episodes import OpenEpisodes
from rollstore.collection.loop.features import Features
from rollstore.collection.loop.output import Output
from rollstore.collection.loop.quotas import Quota
from rollstore.collection.loop.schedule import Schedule
from rollstore.collection.loop.stage import Stage
from rollstore.collection.options import Options
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import Counters
from rollstore.storage.block import Indices

Pause = Callable[[], bool]


class Loop:
    """Steps one worker's envs with one actor into one output. Episodes stay open between runs.

    Args:
        log: Gets a description of each episode that ends.

    Attributes:
        held: The part of a vector env's step that was beyond the last run's quota, and is not written yet.
    """

    def __init__(
        self, envs: Envs, actor: Actor, output: Output, options: Options, seeds: Seeds, log: EpisodeLog | None
    ) -> None:
        self.envs, self.actor, self.output = envs, actor, output
        envs.expect_infos(options.info)
        self.episodes = OpenEpisodes(envs, options.info, log)
        self.schedule = Schedule(envs, self.episodes, seeds, seeds_every_episode=options.seed_episodes)
        self.features = Features(envs, actor, self.episodes, options)
        self.held: Arrived | None = None
        self._status, self._log = envs.status, log
        self._env_seconds = self._policy_seconds = 0.0
        self._reported = 0, 0.0, 0.0, 0.0

    def run(self, quota: Quota, pause: Pause | None = None, stages: Sequence[Stage] = ()) -> None:
        """Step until the quota is met, or until `pause`, which is asked after each step, returns True.

        An exception may leave envs stepped and their steps unwritten, so it cuts the open episodes.
        """
        try:
            if stages or self.features.run_stages:
                self.features.begin_run(stages)
            self.schedule.begin_run(quota)
            is_random = quota.is_random or self.actor.is_random
            with NO_STREAM if is_random else self.actor.torch_stream:
                self._run(quota, pause)
            self._status[WHERE] = STORING
            self.output.wait()
            self._status[WHERE] = IDLE
        except BaseException as error:
            self.abandon()
            if isinstance(error, Exception) and self._status[WHERE] not in (STORING, IDLE):
                vars(error).setdefault("__notes__", []).append(f"Raised {place(self._status)}.")
            raise

    def _run(self, quota: Quota, pause: Pause | None) -> None:
        envs = self.envs
        while quota.steps > 0:
            if self.held is not None:
                block, self.held = self.held, None
            elif envs.arrived:
                block = envs.receive()
                if not block.has_steps:
                    self._write_starts(block)
                    continue
                block.is_random = quota.is_random or self.actor.is_random
                for stepped in self.features.calls.stepped:
                    stepped(block)
            else:
                interrupts.deliver()
                lanes = self.schedule.next_lanes(quota, self.actor.rng)
                if len(lanes):
                    self._act_and_send(lanes, quota)
                elif not envs.wait():
                    return
                continue
            self._write_steps(block, quota)
            if pause is not None and pause():
                return

    def _write_starts(self, block: Arrived) -> None:
        block.origins = self.episodes.origins(block.lanes)
        for started in self.features.calls.started:
            started(block)
        self._status[WHERE] = STORING
        self.output.write(block)
        self.episodes.open(block.lanes)

    def _write_steps(self, block: Arrived, quota: Quota) -> None:
        status, count = self._status, len(block.lanes)
        status[WHERE] = STORING
        if count > quota.steps:
            count = int(quota.steps)
            block, self.held = block.split(count)
        self.output.write(block)
        status[STEPS] += count
        ended = self.episodes.add(block)
        if ended is not None:
            status[KEPT_EPISODES] += len(ended)
        for written in self.features.calls.written:
            written(block, ended)
        status[WHERE] = STORING
        surplus = quota.count(count, ended, self.episodes)
        if surplus is not None:
            self.cut(surplus.lanes)
            self.output.trim(surplus.trims)

    def _act_and_send(self, lanes: Indices, quota: Quota) -> None:
        self._status[WHERE] = POLICY
        began = perf_counter()
        if quota.is_random:
            columns = self.actor.act_randomly(lanes)
        else:
            columns = self.actor.act(lanes, self.features.shown(lanes), self.features.calls.chosen)
        acted = perf_counter()
        self.envs.send(lanes, columns)
        self._env_seconds += perf_counter() - acted
        self._policy_seconds += acted - began

    def cut(self, lanes: Indices | None = None) -> None:
        """Give up the open episodes of these lanes, or of all. Their steps stay stored."""
        if lanes is None:
            self.held, lanes = None, self.episodes.open_lanes()
        self.episodes.close(lanes)
        self.output.cut(lanes)

    def abandon(self) -> None:
        """Give up the open episodes after an exception. The output cuts each when its lane next starts one."""
        self.held = None
        self.episodes.close(self.episodes.open_lanes())
        self.envs.forget()

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Go on with other `WorkerConfig.settings`."""
        if "policies" in settings:
            self.actor.set_policy(settings["policies"][0], keep_state=True)
        self.features.apply(settings)

    def take_counters(self) -> Counters:
        """The counts since the last time. Another thread may ask while this one steps."""
        steps, env, policy, reset = self._reported
        now = self._status[STEPS], self._env_seconds, self._policy_seconds, self.schedule.reset_seconds
        self._reported = now
        ended = () if self._log is None else self._log.take()
        return Counters(now[0] - steps, 0.0, now[1] - env, now[2] - policy, now[3] - reset, ended)
