"""The one stepping loop, which `collect`, `evaluate` and `Collector` all run."""

from __future__ import annotations

import time
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from rollstore.collection import marks
from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.batch import Rows, check_rows, copy, put, take, to_numpy, widen
from rollstore.collection.episodes import OpenEpisodes
from rollstore.collection.loop.actor import Actor
from rollstore.collection.marks import HOOK, IDLE, POLICY, STEPS, STORING, WHERE
from rollstore.collection.options import Fields, Options
from rollstore.collection.plans import Plan, Starts
from rollstore.collection.seeds import Seeds
from rollstore.collection.sinks import Sink
from rollstore.collection.stats import TASK, Tally
from rollstore.collection.step import Step, preprocessed


class Viewer(Protocol):
    """Looks at envs after each reset and each step."""

    def started(self, envs: Rows, ids: Rows) -> None: ...
    def stepped(self, envs: Rows, ended: Rows | None) -> None: ...


class Screen:
    """Renders the envs, and waits `delay` seconds after each step."""

    def __init__(self, envs: Envs, delay: float) -> None:
        self._envs, self._delay = envs, delay

    def started(self, envs: Rows, ids: Rows) -> None:
        pass

    def stepped(self, envs: Rows, ended: Rows | None) -> None:
        self._envs.render(envs)
        time.sleep(self._delay)


class Rollout:
    """Steps one worker's envs with one actor into one sink. Episodes stay open between runs.

    An env is reset only just before the first step of its episode. So nothing is started, and no task
    drawn, that a quota then leaves unused.

    Attributes:
        tally: Where runs are counted, for its owner to take and replace. Without one, returns are not summed.
        policy_number: The `policy` column of the episodes that start from now on.
        finished: The number of episodes that have ended.
    """

    def __init__(self, envs: Envs, actor: Actor, sink: Sink, options: Options, seeds: Seeds) -> None:
        self.envs, self.actor, self.sink = envs, actor, sink
        self.open = OpenEpisodes(envs.num_envs, envs.marks[marks.FIRST_ENV], options.info)
        self.tally: Tally | None = None
        self.viewer: Viewer | None = None
        self.policy_number = 0
        self.finished = 0
        self._seeds, self._marks = seeds, envs.marks
        self._preprocess, self._on_step = options.preprocess, options.on_step
        self._all = np.arange(envs.num_envs)
        self._obs: Any = None
        self._held: tuple[Step, Any] | None = None  # Steps that a vector env took beyond the last run's budget.
        self._turn = 0
        self._rounds = 0
        self._untallied = Tally()

    def run(self, plan: Plan, until: Callable[[], bool] | None = None) -> None:
        """Step until the plan is fulfilled, or `until`, which is asked after each round, says so.

        An exception may leave envs stepped and their steps unstored, so it cuts the open episodes.
        """
        if plan.has_tasks:
            self.envs.expect_tasks()
        if not self.open.count and plan.left and plan.budget:
            self.envs.regroup()
        self._marks[WHERE] = STORING
        try:
            with self.actor.torch_stream():
                while plan.budget > 0 and self._round(plan) and not (until and until()):
                    pass
        except BaseException as error:
            if isinstance(error, Exception) and self._marks[WHERE] not in (STORING, IDLE):
                vars(error).setdefault("__notes__", []).append(f"Raised {marks.place(self._marks)}.")
            self._held = None
            self.open.close(self.open.is_open.nonzero()[0])  # The sink cuts them when it next hears of their envs.
            raise
        self._marks[WHERE] = IDLE

    def cut(self, envs: Rows | None = None) -> None:
        """Give up the open episodes of these envs, or of all. Their steps stay stored."""
        if envs is None:
            self._held, envs = None, self.open.is_open.nonzero()[0]
        self.open.close(envs)
        self.sink.cut(envs)

    def _round(self, plan: Plan) -> bool:
        if self._held is not None:
            step, done = self._held
            self._held = None
        else:
            envs = self._all
            if self.open.count < len(envs) or plan.budget < len(envs) or plan.moving is not None:
                envs = self._muster(plan)
                if not len(envs):
                    return False
            step = self._step(envs)
            done = step.terminated | step.truncated
            if self._preprocess is not None:
                self._marks[WHERE] = HOOK
                step.replace(preprocessed(self._preprocess, {**self._fields(step), "info": step.infos}))
                done |= step.terminated | step.truncated
        if plan.budget < len(done):
            n = int(plan.budget)
            self._held = step.part(n, len(done)), done[n:]
            step, done = step.part(0, n), done[:n]
        self._deliver(step, done, plan)
        return True

    def _muster(self, plan: Plan) -> Rows:
        """Start the episodes that the plan wants, and return the envs that step now."""
        running, pausable = self.open, self.envs.pausable
        while True:
            moving = plan.moving if pausable else None
            if pausable and plan.budget < len(self._all):
                moving = self._next_in_turn(plan)
            if plan.left and running.count < len(self._all):
                idle = ~running.is_open if moving is None else moving & ~running.is_open
                ready = self.envs.ready()
                chosen = plan.choose((idle if ready is None else idle & ready).nonzero()[0], self)
                if len(chosen):
                    self._start(plan.draw(chosen))
                elif ready is not None and not running.count and len(plan.choose(idle.nonzero()[0], self)):
                    before = perf_counter()
                    self.envs.make_ready(self.actor.rng)
                    (self.tally or self._untallied).reset += perf_counter() - before
                    continue
            envs = (running.is_open if moving is None else running.is_open & moving).nonzero()[0]
            # If it was the turn of idle envs only, and their tasks had run out, the open ones go instead.
            if len(envs) or not running.count or plan.moving is not None:
                return envs

    def _next_in_turn(self, plan: Plan) -> Any:
        """Pick the envs for a round that is not full, so that over several calls all get the same share."""
        order = (self._all + self._turn) % len(self._all)
        chosen = (order if plan.left else order[self.open.is_open[order]])[: int(plan.budget)]
        if len(chosen):
            self._turn = int(chosen[-1]) + 1
        moving = np.zeros(len(self._all), np.bool_)
        moving[chosen] = True
        return moving

    def _start(self, starts: Starts) -> None:
        envs, ids, tasks = starts
        if not len(envs):
            return
        seeds = [self._seeds.episode(k) for k in ids.tolist()] if self.envs.seeded else None
        positions = None if tasks is None else np.array([position for position, _ in tasks])
        before = perf_counter()
        obs, infos = self.envs.reset(envs, seeds, None if tasks is None else [item for _, item in tasks])
        (self.tally or self._untallied).reset += perf_counter() - before
        if self._preprocess is not None:
            self._marks[WHERE] = HOOK
            obs = copy(to_numpy(preprocessed(self._preprocess, {"obs": copy(obs)}).get("obs", obs)))
            check_rows("preprocess's obs", obs, len(envs))
        self._marks[WHERE] = POLICY
        self.actor.restart(envs)
        self._marks[WHERE] = STORING
        self._obs = put(widen(obs, len(self._all)) if self._obs is None else self._obs, envs, obs)
        self.sink.begin(envs, ids, seeds, positions, self.policy_number, infos)
        self.open.start(envs, ids, seeds, positions, self.policy_number)
        if self.viewer is not None:
            self.viewer.started(envs, ids)

    def _step(self, envs: Rows) -> Step:
        obs = self._obs if len(envs) == len(self._all) else take(self._obs, envs)
        self._marks[WHERE] = POLICY
        before = perf_counter()
        action, extras = self.actor.act(obs, envs)
        between = perf_counter()
        step = Step(envs, obs, action, *self.envs.step(envs, action))
        tally = self.tally or self._untallied
        tally.env += perf_counter() - between
        tally.policy += between - before
        if extras:
            if clash := extras.keys() & step.extras.keys():
                raise ValueError(f"extras: the policy and the env both give {sorted(clash)}")
            step.extras.update(extras)
        return step

    def _deliver(self, step: Step, done: Any, plan: Plan) -> None:
        n, running, tally = len(done), self.open, self.tally
        self._marks[WHERE] = STORING
        self.sink.add(step)
        self._marks[STEPS] += n
        running.add(step, sums=tally is not None)
        self._obs = step.next_obs if n == len(self._all) else put(self._obs, step.envs, step.next_obs)
        rows, ended = done.nonzero()[0], None
        if len(rows):
            ended = step.envs[rows]
            running.close(ended)
            self.finished += len(rows)
            if self._preprocess is not None:  # It may have taken away the flags that would end them in storage.
                self.sink.cut(ended[~(step.terminated | step.truncated)[rows]])
            if tally is not None:
                tally.record(running.report(step, rows))
        if tally is not None:
            tally.steps += n
        if self._on_step is not None:
            self._marks[WHERE] = HOOK
            self._on_step(self._fields(step), step.infos)
            self._marks[WHERE] = STORING
        if self.viewer is not None:
            self.viewer.stepped(step.envs, ended)
        plan.count(n, ended, self)
        self._rounds += 1
        if not self._rounds & 255:
            running.warn_if_endless(self.envs.limit)

    def _fields(self, step: Step) -> Fields:
        return {
            **step.fields(),
            "env": step.envs + self._marks[marks.FIRST_ENV],
            "episode_id": self.open.ids[step.envs],
            "task": self.open.tags[step.envs, TASK],
        }
