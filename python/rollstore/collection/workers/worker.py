"""The owner of one rollout, wherever it runs."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore.collection.envs.make import describe
from rollstore.collection.envs.status import (
    ALLOWANCE,
    IDLE,
    KEPT_EPISODES,
    KEPT_STEPS,
    STARTING,
    STEPS,
    STOP,
    STORING,
    WHERE,
    WorkerStatus,
    env_range,
)
from rollstore.collection.episode_log import EpisodeLog
from rollstore.collection.fingerprints import describe_env
from rollstore.collection.loop.actor import Actor
from rollstore.collection.loop.chunks import ChunkOutput, hand_over
from rollstore.collection.loop.new_dataset import StepSpaces
from rollstore.collection.loop.output import TargetOutput, open_output
from rollstore.collection.loop.overlap import overlapped
from rollstore.collection.loop.quotas import AskedTasks, ExactStepQuota, Ids, PerEnvQuota, Quota, check_counts
from rollstore.collection.loop.render import Screen, Video
from rollstore.collection.loop.rollout import Rollout
from rollstore.collection.loop.step import Step
from rollstore.collection.loop.trajectory import Trajectory
from rollstore.collection.resume import NOTHING, Kept, ResumeState
from rollstore.collection.run_record import distinct
from rollstore.collection.seeds import Seeds
from rollstore.collection.state import worker as worker_state
from rollstore.collection.state.errors import CannotRebuild
from rollstore.collection.workers.errors import Failure
from rollstore.collection.workers.messages import (
    Assignment,
    Done,
    NeedsDataset,
    NeedsTasks,
    Paused,
    Request,
    WorkerConfig,
)
from rollstore.collection.workers.mirror import Mirror
from rollstore.collection.workers.pickling import Loader, dumps
from rollstore.storage.spaces import check_space

NEW_DATASET = "a dataset that the first step creates"
WAIT_SECONDS = 0.0005  # Between looks at the status, for a side that the rate limit holds back.
Reply = Done | NeedsDataset | NeedsTasks | Paused


class Worker:
    """Keeps envs, their open episodes and an output between calls.

    Args:
        into: `NEW_DATASET`, or what `open_output` takes.

    Attributes:
        has_process: It has a process to itself.
        is_steered: Its status and the attributes below are looked at after each step.
        peers: The statuses whose steps count towards its allowance.
        mirror: Brings the settings that it is to take up before its next step.
        loader: Unpickles them.
        is_behind: Whether it is to wait for its steps to be fetched.
        pause_seconds: How long it runs before it replies `Paused`.
    """

    def __init__(self, config: WorkerConfig, own: Assignment, into: Any, status: WorkerStatus) -> None:
        self._config, self._number, self._status = config, own.number, status
        self._source = own.envs
        options, seeds = config.options, Seeds(config.options.seed, config.evaluating)
        self.has_process, self.is_steered, self.pause_seconds = False, False, math.inf
        self.peers: Sequence[WorkerStatus] = [status]
        self.mirror, self.loader = Mirror(), Loader(None)
        self.is_behind: Callable[[], bool] = lambda: False
        self._past_ids, self._ids = 0, Ids(0)
        with contextlib.ExitStack() as stack:
            is_repeat = config.workers > 1 or own.generation > 0
            envs = own.envs.open(own.number, is_repeat, status, options, seeds.others(own.number, own.generation))
            stack.callback(envs.close)
            for name, value in config.attributes.items():
                envs.set_attr(name, value)
            if into is not None and getattr(into, "stores", True):
                check_space("obs", envs.observation_space)
                check_space("action", envs.action_space)
            is_new = isinstance(into, str)
            output = (
                ChunkOutput(options.info, is_pending=True)
                if is_new
                else open_output(into, own.number, env_range(status))
            )
            outputs = self._outputs = [output]
            stack.callback(lambda: outputs[-1].close())
            self._past = ResumeState(None)
            if config.once and isinstance(output, TargetOutput):
                self._past = ResumeState(output.target.inherited())
                found, ours = ((side.observation_space, side.action_space) for side in (output.target, envs))
                if options.preprocess is None and found != ours:
                    raise ValueError(f"env: expected the dataset's spaces, {found}, got {ours}")
            outputs[-1] = overlapped(output, envs.num_envs) if options.arrays != "numpy" else output
            rng = seeds.generator(own.number, len(self._past) if config.once else own.generation)
            self.rollout = Rollout(envs, Actor(config.policies[0], envs, options, rng), outputs[-1], options, seeds)
            if config.evaluating or not config.once:
                self.rollout.log = EpisodeLog()
            if config.video is not None:
                self.rollout.viewer = stack.enter_context(contextlib.closing(Video(envs, config.video)))
            self._close = stack.pop_all().close
        kinds = distinct(map(describe_env, envs.originals))
        self._spaces = StepSpaces(envs.observation_space, envs.action_space, describe(envs.spec), env_kinds=kinds)
        self._call: Generator[Reply, Any, None]
        self._unseen: frozenset[str] | None = None
        self._extensible: Quota | None = None
        status[WHERE] = IDLE

    @property
    def next_id(self) -> int:
        """Past every id that was used. It is worked out when asked for, since Ctrl-C could skip an assignment."""
        return max(self._past_ids, self._ids.next - self._config.workers + 1)

    def run(self, *requests: Request) -> Reply:
        """Carry out the requests in turn. Until the reply is `Done`, `resume` takes the answer to it."""
        self._call = self._run(requests)
        return self.resume(None)

    def resume(self, answer: Any) -> Reply:
        reply = self._call.send(answer)
        if type(reply) is Done:
            next(self._call, None)  # Running out costs less than being closed.
        return reply

    def extend(self, steps: int) -> bool:
        """Take so many more steps on the last request's terms, if it was for steps alone and needs no answer.

        A learner asks for a few between its gradient steps, where setting up a request costs as much as the policy.
        """
        if self._extensible is None or steps > self.rollout.envs.num_envs:
            return False
        quota = self._extensible
        quota.budget = steps
        self.rollout.prepare(quota)
        self.rollout.run(quota)
        return True

    def describe(self, rates: Sequence[float] = (), result: Any = None) -> Done:
        if self._status[STEPS] and (self._unseen is None or self._unseen):
            self._unseen = frozenset(self.rollout.unseen)
        return Done(self._spaces, self.next_id, self._unseen, rates, result)

    def cut(self) -> Done:
        """Cut the open episodes."""
        self.rollout.cut()
        return self.describe()

    def on_envs(self, method: str, *arguments: Any) -> Done:
        """Use the envs' `call` or `set_attr`. An error is the result, since it has harmed no episode."""
        try:
            result = getattr(self.rollout.envs, method)(*arguments)
            if self.has_process:
                dumps(result)
        except Exception as error:
            result = Failure.of(error, self._status) if self.has_process else error
        self._status[WHERE] = IDLE
        return self.describe(result=result)

    def checkpoint(self, originals: Mapping[str, Any] | None) -> Done:
        self._take_updates()
        self._status[WHERE] = STORING
        self.rollout.output.flush()
        self._status[WHERE] = STARTING  # Copying the envs may take as long as making them.
        return self.describe(result=worker_state.save(self.rollout, originals))

    def unpack(self, stored: dict[str, Any]) -> Done:
        return self.describe(result=worker_state.unpack_beside_envs(self.rollout, stored))

    def check_state(self, loading: worker_state.Loading) -> Done:
        """An error is the result, since it has changed nothing."""
        self._take_updates()
        try:
            for env in () if loading.goes_on else self.rollout.envs.originals:
                self._source.check_repeatable(env)
            worker_state.check(self.rollout, loading)
        except ValueError as error:
            kind = CannotRebuild if isinstance(error, CannotRebuild) else ValueError
            return self.describe(result=kind(str(error)))
        return self.describe()

    def restore(self, loading: worker_state.Loading) -> Done:
        self._status[WHERE], self._extensible = STARTING, None
        self._take_updates()
        worker_state.load(self.rollout, loading, has_process=self.has_process)
        self._past_ids, self._ids = 0, Ids(0)
        return self.describe()

    def release(self) -> Done:
        """Cut the open episodes, and leave a buffer's lanes to others until the next step."""
        self.rollout.cut()
        self._status[WHERE] = STORING
        self.rollout.output.release()
        return self.describe()

    def close(self) -> Done:
        """Commit the steps, and close the output and the envs. Safe to call twice."""
        where, self._status[WHERE] = self._status[WHERE], STORING
        self._close()
        self._status[WHERE] = where  # An error's message names it.
        return self.describe()

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Go on with other `WorkerConfig.settings`."""
        for name, value in settings.items():
            if name == "policies":
                self.rollout.actor.set_policy(value[0], keep_state=True)
            else:
                setattr(self.rollout.actor if name == "noise" else self.rollout, name, value)

    def _take_updates(self) -> None:
        if self.mirror.backlog:
            self._status[WHERE] = STARTING  # Unpickling may import.
            self.apply(self.mirror.catch_up(self.loader))

    def _run(self, requests: Sequence[Request]) -> Generator[Reply, Any, None]:
        rollout, once, rates = self.rollout, self._config.once, []
        trajectory: Trajectory | None = None
        kept, settled, self._extensible = [NOTHING] * len(requests), 0, None
        if once:
            kept = [self._past.settle(request.policy, request.steps) for request in requests]
            rollout.trim([trim for part in kept for trim in part.trims])
            settled = sum(part.steps for part in kept)
        self._take_updates()
        for request, part in zip(requests, kept, strict=True):
            ids = Ids(self._first_id(request) + self._number, self._config.workers, part.ids)
            self._past_ids, self._ids = self.next_id, ids
            asked = AskedTasks() if request.asks else None
            quota = self._quota(request, ids, asked, part, kept)
            self._begin(request)
            began = time.perf_counter()
            try:
                trajectory = None if request.rounds is None else self._begin_trajectory(request.rounds, ids)
                until = request.until if trajectory is None else trajectory.is_full
                pause = self._steering(quota, settled, until) if self.is_steered else until
                rollout.prepare(quota)
                while not (self.is_steered and self._wait()) and not rollout.run(quota, pause):
                    if rollout.held is not None and rollout.output.is_pending:
                        self._attach((yield NeedsDataset(self._spaces_of(rollout.held))))
                    elif asked is not None and asked.missing:
                        asked.supply((yield NeedsTasks(asked.missing)))
                    elif (until is not None and until()) or self._status[STOP]:
                        break
                    else:
                        yield Paused()
            finally:
                rollout.trajectory = None
            self._status[WHERE] = STORING
            if once:
                rollout.trim(() if self._status[STOP] else quota.drop_fragments())
                rates.append(quota.kept / (time.perf_counter() - began))
                self._status[KEPT_STEPS] = settled = settled + quota.kept
                self._status[KEPT_EPISODES] = self._past.finished + rollout.finished
            # A flush waits for the disk, which a call between two gradient steps should not.
            elif request.steps is None or request.steps > rollout.envs.num_envs:
                rollout.output.flush()
            elif not (request.random or request.until or quota.has_tasks or rollout.viewer or rollout.unseen):
                self._extensible = None if rollout.output.is_pending else quota
        if once:
            self.close()
        self._status[WHERE] = IDLE
        yield self.describe(rates, trajectory and trajectory.arrays(on_host=self.has_process))

    def _first_id(self, request: Request) -> int:
        """Its group may not have heard of the ids of a call that was interrupted."""
        return request.first_id if self._config.once else max(request.first_id, self.next_id)

    def _begin_trajectory(self, rounds: int, ids: Ids) -> Trajectory:
        rollout = self.rollout
        if rollout.held is not None:  # An earlier call has taken it, with the policy as it was then.
            rollout.run(Quota(ids, None, 0, len(rollout.held.envs)))
        rollout.trajectory = Trajectory(rounds, rollout.envs.num_envs)
        return rollout.trajectory

    def _begin(self, request: Request) -> None:
        rollout = self.rollout
        if request.policy != rollout.policy_number:
            rollout.actor.set_policy(self._config.policies[request.policy], keep_state=False)
            rollout.policy_number = request.policy
        rollout.actor.random = request.random
        if not self._config.once:
            rollout.viewer = None if request.render is None else Screen(rollout.envs, request.render)

    def _quota(self, request: Request, ids: Ids, asked: AskedTasks | None, part: Kept, kept: Sequence[Kept]) -> Quota:
        config, steps, episodes = self._config, request.steps, request.episodes
        tasks = asked if request.tasks is None else iter(request.tasks)
        quota: Quota
        if isinstance(episodes, tuple):
            if config.once:
                check_counts(episodes, config.options.num_envs or config.workers * self.rollout.envs.num_envs)
            by_rank = None if tasks is None else dict(enumerate(tasks))
            done = [*part.ids.tolist(), *request.started]
            quota = PerEnvQuota(episodes, env_range(self._status), request.first_id, by_rank, done)
            count = sum(episodes) if by_rank is None else len(by_rank)
            self._past_ids = max(self.next_id, request.first_id + count)
        else:
            if tasks is not None and len(self._past):
                run_before = set(np.concatenate([each.tasks for each in kept]).tolist())
                tasks = (task for task in tasks if task[0] not in run_before)
            if config.once and steps is not None:
                quota = ExactStepQuota(steps - part.steps, ids, tasks, self.rollout.envs.limit)
            elif episodes is None:
                quota = Quota(ids, tasks, math.inf, math.inf if steps is None else steps)
            else:
                owed = len(range(self._number, episodes, config.workers)) - np.count_nonzero(part.ids < episodes)
                quota = Quota(ids, tasks, int(owed))
        quota.fragments.update(part.fragments)
        return quota

    def _spaces_of(self, step: Step) -> StepSpaces:
        """The first step's spaces, with the extras of the policies that are not acting yet."""
        actor, others = self.rollout.actor, dict[str, Any]()
        for policy in self._config.policies if self._config.once else [actor.policy]:
            if policy is not actor.policy or actor.random:
                frames = self.rollout.frames
                others.update(actor.extras_of(policy, frames.of(step.envs) if frames else step.obs, step.envs))
        others = {name: value for name, value in others.items() if name not in self.rollout.exclude}
        return self._spaces.fitted(step.without(self.rollout.exclude).on_host(), others)

    def _attach(self, into: Any) -> None:
        self._status[WHERE] = STORING
        output = open_output(into, self._number, env_range(self._status))
        has_tensors = self._config.options.arrays != "numpy"
        self._outputs.append(overlapped(output, self.rollout.envs.num_envs) if has_tensors else output)
        self.rollout.output = hand_over(self.rollout.output, self._outputs[-1], self.rollout.envs.num_envs)

    def _steering(self, quota: Quota, settled: int, until: Callable[[], bool] | None) -> Callable[[], bool]:
        """What runs after each step: it shows the progress, and says whether to pause."""
        status, pause_at = self._status, time.monotonic() + self.pause_seconds

        def pause() -> bool:
            nonlocal pause_at
            status[KEPT_STEPS], status[KEPT_EPISODES] = (
                settled + quota.kept,
                self._past.finished + self.rollout.finished,
            )
            if time.monotonic() < pause_at:
                return (until is not None and until()) or self._wait()
            pause_at = time.monotonic() + self.pause_seconds
            return True

        return pause

    def is_held(self) -> bool:
        """Whether its allowance is used up."""
        allowance = self._status[ALLOWANCE]
        return bool(allowance >= 0 and sum([peer[STEPS] for peer in self.peers]) >= allowance)

    def is_idle(self) -> bool:
        return bool(self._status[WHERE] == IDLE)

    def _wait(self) -> bool:
        """Wait until it may take a step, and take up new settings. Returns True if it is to stop."""
        while not self._status[STOP]:
            if not (self.is_held() or self.is_behind()):
                self._take_updates()
                return False
            self._status[WHERE] = IDLE
            time.sleep(WAIT_SECONDS)
        return True


def remainder(request: Request, steps: int, started: Sequence[int], workers: int) -> Request:
    """What is left of a request for the next worker, after one has stored `steps` and started some episodes."""
    request = replace(request, steps=None if request.steps is None else max(0, request.steps - steps))
    if isinstance(request.episodes, tuple):
        return replace(request, started=(*request.started, *started))
    used = workers * len(started)
    episodes = None if request.episodes is None else max(0, request.episodes - used)
    tasks = None if request.tasks is None else list(request.tasks)[len(started) :]
    return replace(request, first_id=request.first_id + used, episodes=episodes, tasks=tasks)
