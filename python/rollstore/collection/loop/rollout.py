"""The one stepping loop, which `collect`, `evaluate` and `Collector` all run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.batch import Rows, check_rows, copy, put, take, widen
from rollstore.collection.envs.infos import keys_in
from rollstore.collection.envs.status import FIRST_ENV, HOOK, IDLE, POLICY, STEPS, STORING, WHERE, place
from rollstore.collection.episode_log import EpisodeLog
from rollstore.collection.loop.actor import Actor
from rollstore.collection.loop.episodes import OpenEpisodes
from rollstore.collection.loop.frames import Frames
from rollstore.collection.loop.output import Begin, Output
from rollstore.collection.loop.quotas import Quota, Starts, Trims
from rollstore.collection.loop.render import Screen, Video
from rollstore.collection.loop.step import Step, preprocessed
from rollstore.collection.loop.trajectory import Trajectory
from rollstore.collection.options import Fields, Options
from rollstore.collection.seeds import Seeds
from rollstore.collection.stats import TASK, Counters


class Rollout:
    """Steps one worker's envs with one actor into one output. Episodes stay open between runs.

    An env is reset only just before the first step of its episode. So nothing is started, and no task drawn, that a
    quota then leaves unused.

    Attributes:
        log: Where the episodes that end are described, if anywhere.
        held: A step that was taken and is not stored yet: the first, until there is a dataset, or the part of a vector
            env's that was beyond the last run's budget.
        policy_number: The `policy` column of the episodes that start from now on.
        finished: The number of episodes that have ended.
        trajectory: Also gets each step, while there is one.
        unseen: The keys of `info` that no step has had.
    """

    def __init__(self, envs: Envs, actor: Actor, output: Output, options: Options, seeds: Seeds) -> None:
        self.envs, self.actor, self.output = envs, actor, output
        self.open = OpenEpisodes(envs.num_envs, envs.status[FIRST_ENV], options.info)
        self.log: EpisodeLog | None = None
        self.viewer: Screen | Video | None = None
        self.preprocess, self.on_step = options.preprocess, options.on_step
        self.exclude = options.exclude
        self.held: Step | None = None
        self.policy_number = self.finished = 0
        self.unseen = set() if isinstance(options.info, bool) else set(options.info)
        self.trajectory: Trajectory | None = None
        self.frames = Frames(options.frame_stack, envs.num_envs) if options.frame_stack > 1 else None
        # Unless every episode is seeded, the envs that have not been yet.
        self._unseeded = None if options.seed_episodes else np.ones(envs.num_envs, np.bool_)
        self._seeds, self._status = seeds, envs.status
        self._all = np.arange(envs.num_envs, dtype=np.int64)
        self._obs: Any = None
        self._ended_by_env: Any = None  # The flags of the held step, before `preprocess` changed them.
        self._turn = self._rounds = self._first_round = 0
        self._env_seconds = self._policy_seconds = self._reset_seconds = 0.0
        self._reported = 0, 0.0, 0.0, 0.0

    def take_counters(self) -> Counters:
        """The counts since the last time. Another thread may ask while this one steps."""
        steps, env, policy, reset = self._reported
        now = self._reported = self._status[STEPS], self._env_seconds, self._policy_seconds, self._reset_seconds
        ended = () if self.log is None else self.log.take()
        return Counters(now[0] - steps, 0.0, now[1] - env, now[2] - policy, now[3] - reset, ended)

    def state(self) -> dict[str, Any]:
        return self.open.state() | {
            "obs": self._obs,
            "frames": None if self.frames is None else self.frames.stacks,
            "unseeded": self._unseeded,
            "turn": self._turn,
            "unstored_step": None if self.held is None else self.held.state(),
            "ended_by_env": self._ended_by_env,
        }

    def restore(self, state: Mapping[str, Any], seed: int, *, continues: bool) -> None:
        """Unless the output `continues` the open episodes, it gets their rest as episodes of unknown start."""
        self.open.restore(state)
        self._seeds, self._unseeded, self._turn = Seeds(seed), state["unseeded"], state["turn"]
        self._obs, self._ended_by_env = state["obs"], state["ended_by_env"]
        self.held = None if state["unstored_step"] is None else Step(**state["unstored_step"])
        if self.frames is not None:
            self.frames.stacks = state["frames"]
        if not continues and len(envs := self.open.is_open.nonzero()[0]):
            ids, infos = self.open.ids[envs], [dict[str, Any]() for _ in envs]
            self.output.begin(Begin(envs, take(self._obs, envs), infos, ids, unknown_start=True))

    def prepare(self, quota: Quota) -> None:
        """Tell the envs about a quota, before its first run."""
        self._first_round = self._rounds
        if quota.has_tasks:
            self.envs.expect_tasks()
        if not self.open.count and quota.left and quota.budget:
            self.envs.regroup()

    def run(self, quota: Quota, pause: Callable[[], bool] | None = None) -> bool:
        """Step until the quota is met, and return True.

        Returns False sooner if a dataset or tasks are needed, or if `pause`, which is asked after each round, says so.
        An exception may leave envs stepped and their steps unstored, so it cuts the open episodes.
        """
        try:
            with self.actor.torch_stream():
                while quota.budget > 0:
                    if (done := self._round(quota)) is not None:
                        break
                    if pause is not None and pause():
                        done = False
                        break
                else:
                    done = True
            self._status[WHERE] = STORING
            self.output.wait()
            self._status[WHERE] = IDLE
        except BaseException as error:
            self.abandon()
            if isinstance(error, Exception) and self._status[WHERE] not in (STORING, IDLE):
                vars(error).setdefault("__notes__", []).append(f"Raised {place(self._status)}.")
            raise
        return done

    def abandon(self) -> None:
        """Give up the open episodes, whatever state things are in. The output cuts each when its env next starts."""
        self.held = None
        self.open.close_all()
        self.envs.forget()

    def cut(self, envs: Rows | None = None) -> None:
        """Give up the open episodes of these envs, or of all. Their steps stay stored."""
        if envs is None:
            self.held, envs = None, self.open.is_open.nonzero()[0]
        self.open.close(envs)
        self.output.cut(envs)

    def trim(self, trims: Trims) -> None:
        if len(trims):
            self.output.trim(trims)

    def _round(self, quota: Quota) -> bool | None:
        """Take and store a step, or return what `run` is to."""
        step, self.held = self.held, None
        if step is None:
            envs = self._all
            if self.open.count < len(envs) or quota.budget < len(envs) or quota.moving is not None:
                self._status[WHERE] = STORING
                chosen = self._start_episodes(quota)
                if chosen is None or not len(chosen):
                    return chosen is not None
                envs = chosen
            step = self._step(envs)
        if self.output.is_pending:
            self.held = step
            return False
        if quota.budget < len(step.envs):
            n = int(quota.budget)
            step, self.held = step.part(0, n), step.part(n, len(step.envs))
        self._store(step, quota)
        return None

    def _start_episodes(self, quota: Quota) -> Rows | None:
        """Start the episodes that the quota wants, and return the envs that step now; or None for want of tasks."""
        running, pausable = self.open, self.envs.pausable
        while True:
            moving, turn = quota.moving if pausable else None, self._turn
            if pausable and quota.budget < len(self._all):
                moving, turn = self._next_in_turn(quota)
            if quota.left and running.count < len(self._all):
                idle = ~running.is_open if moving is None else moving & ~running.is_open
                ready = self.envs.ready()
                chosen = quota.choose((idle if ready is None else idle & ready).nonzero()[0], running)
                if len(chosen):
                    if not quota.can_draw(len(chosen)):
                        return None
                    self._start(quota.draw(chosen), quota)
                elif ready is not None and not running.count and len(quota.choose(idle.nonzero()[0], running)):
                    before = perf_counter()
                    self.envs.make_ready(self.actor.rng)
                    self._reset_seconds += perf_counter() - before
                    continue
            self._turn = turn
            envs = (running.is_open if moving is None else running.is_open & moving).nonzero()[0]
            # If it was the turn of idle envs only, and their tasks had run out, the open ones go instead.
            if len(envs) or not running.count or quota.moving is not None:
                return envs

    def _next_in_turn(self, quota: Quota) -> tuple[Any, int]:
        """Pick the envs for a round that is not full, so that over several calls all get the same share."""
        order = (self._all + self._turn) % len(self._all)
        chosen = (order if quota.left else order[self.open.is_open[order]])[: int(quota.budget)]
        moving = np.zeros(len(self._all), np.bool_)
        moving[chosen] = True
        return moving, int(chosen[-1]) + 1 if len(chosen) else self._turn

    def _start(self, starts: Starts, quota: Quota) -> None:
        envs, ids, tasks = starts
        if not len(envs):
            return
        is_seeded = self.envs.seeded
        if self._unseeded is not None:
            if (is_first := self._unseeded[envs]).any() and not is_first.all():
                for rows in (is_first, ~is_first):
                    self._start(Starts(envs[rows], ids[rows], tasks and list(itertools.compress(tasks, rows))), quota)
                return
            is_seeded, self._unseeded[envs] = is_seeded and is_first[0], False
        seeds = [self._seeds.episode(k) for k in ids.tolist()] if is_seeded else None
        positions = None if tasks is None else np.array([position for position, _ in tasks], np.int64)
        before = perf_counter()
        obs, infos = self.envs.reset(envs, seeds, None if tasks is None else [item for _, item in tasks])
        self._reset_seconds += perf_counter() - before
        self.actor.restart(envs, obs, infos)
        if self.preprocess is not None:
            self._status[WHERE] = HOOK
            arrays = self.envs.arrays
            obs = copy(
                arrays.take_in(preprocessed(self.preprocess, {"obs": arrays.hand_out(copy(obs))}).get("obs", obs))
            )
            check_rows("preprocess's obs", obs, len(envs))
        self._status[WHERE] = STORING
        self._obs = put(widen(obs, len(self._all)) if self._obs is None else self._obs, envs, obs)
        if self.frames is not None:
            self.frames.restart(envs, obs)
        if quota.fragments:
            self.trim(quota.drop_fragments(ids.tolist()))
        self.output.begin(Begin(envs, obs, infos, ids, seeds, positions, self.policy_number))
        self.open.start(envs, ids, seeds, positions, self.policy_number)
        if self.viewer is not None:
            self.viewer.started(envs, ids)

    def _step(self, envs: Rows) -> Step:
        actor, obs = self.actor, self._obs if len(envs) == len(self._all) else take(self._obs, envs)
        self._status[WHERE] = POLICY
        before = perf_counter()
        own = self.envs.own_obs if obs is self._obs and self.preprocess is None else None
        action, extras = actor.act(obs, envs, own) if self.frames is None else actor.act(self.frames.of(envs), envs)
        between = perf_counter()
        step = Step(envs, obs, action, *self.envs.step(envs, action), self.envs.no_final_obs, actor.is_random)
        self._env_seconds += perf_counter() - between
        step.policy_action = actor.own_action
        self._policy_seconds += between - before
        if extras:
            if clash := extras.keys() & step.extras.keys():
                raise ValueError(f"extras: the policy and the env both give {sorted(clash)}")
            step.extras.update(extras)
        if actor.masks is not None:
            actor.masks.stepped(step)
        if self.preprocess is not None:
            self._status[WHERE] = HOOK
            self._ended_by_env = put(np.zeros(len(self._all), np.bool_), envs, step.terminated | step.truncated)
            step.replace(preprocessed(self.preprocess, {**self._fields(step), "info": step.infos}), self.envs.arrays)
        return step

    def _store(self, step: Step, quota: Quota) -> None:
        n, running, status = len(step.envs), self.open, self._status
        status[WHERE] = STORING
        self.output.add(step.without(self.exclude) if self.exclude else step)
        status[STEPS] += n
        if self.trajectory is not None:
            self.trajectory.add(step, self.frames and self.frames.of(step.envs), running.lengths[step.envs] == 0)
        if self.frames is not None:
            self.frames.push(step.envs, step.next_obs)
        rows, ended = running.add(step), None
        self._obs = step.next_obs if n == len(self._all) else put(self._obs, step.envs, step.next_obs)
        if self._ended_by_env is not None:  # `preprocess` may have taken away the flags that would end them in storage.
            flagged, by_env = step.terminated | step.truncated, self._ended_by_env[step.envs]
            self.output.cut(step.envs[by_env & ~flagged])
            rows = np.flatnonzero(by_env | flagged)
        if rows is not None and len(rows):
            ended = step.envs[rows]
            running.close(ended)
            self.finished += len(rows)
            if self.log is not None:
                self.log.add(running.report(step, rows, self._rounds - self._first_round))
        if self.unseen:
            self.unseen -= keys_in(step.infos, self.unseen)
        if self.on_step is not None:
            status[WHERE] = HOOK
            self.on_step(self._fields(step), step.infos)
            status[WHERE] = STORING
        if self.viewer is not None:
            self.viewer.stepped(step.envs, ended)
        if surplus := quota.count(n, ended, running):
            self.cut(surplus[0])
            self.trim(surplus[1])
        self._rounds += 1
        if not self._rounds & 255:
            running.warn_if_endless(self.envs.limit)

    def _fields(self, step: Step) -> Fields:
        return {
            **self.envs.arrays.hand_out(step.fields()),
            "env": step.envs + self._status[FIRST_ENV],
            "episode_id": self.open.ids[step.envs],
            "task": self.open.tags[step.envs, TASK],
        }
