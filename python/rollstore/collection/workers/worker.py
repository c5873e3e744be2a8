"""The owner of one loop, wherever it runs. It is made, runs the jobs that it is given, and is closed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.make import describe
from rollstore.collection.envs.status import IDLE, STARTING, STEPS, STORING, WHERE, WorkerStatus, env_range
from rollstore.collection.episode_log import EpisodeLog
from rollstore.collection.fingerprints import describe_env
from rollstore.collection.loop.actor import Actor
from rollstore.collection.loop.destinations import Destination, Uncreated, for_tensors
from rollstore.collection.loop.loop import Loop, Pause
from rollstore.collection.loop.new_dataset import StepSpaces
from rollstore.collection.loop.output import FirstStepOutput, Output
from rollstore.collection.loop.quotas import Task
from rollstore.collection.run_record import distinct
from rollstore.collection.seeds import Seeds
from rollstore.collection.state import worker as worker_state
from rollstore.collection.state.errors import CannotRebuild
from rollstore.collection.workers.jobs import Job
from rollstore.collection.workers.messages import Assignment, Done, WorkerConfig


class Host(Protocol):
    """What a worker needs of whoever runs it."""

    def create_dataset(self, spaces: StepSpaces) -> Destination:
        """Create the run's dataset with these fields, unless another worker has, and return it."""

    def draw_tasks(self, count: int) -> list[Task]:
        """Return the run's next tasks: fewer, if they have run out."""

    def attempt(self, function: Callable[[], Any]) -> Any:
        """Return the function's result, or else its exception, in a form that can reach the caller."""


class Worker:
    """Keeps envs, their open episodes and an output between calls. A group calls its public methods by name."""

    def __init__(
        self, config: WorkerConfig, own: Assignment, into: Destination, status: WorkerStatus, host: Host
    ) -> None:
        self.config, self.number, self.status, self.host = config, own.number, status, host
        self._source = own.envs
        options, seeds = config.options, Seeds(config.options.seed, config.evaluating)
        with contextlib.ExitStack() as stack:
            is_repeat = config.workers > 1 or own.generation > 0
            envs = own.envs.open(own.number, is_repeat, status, options, seeds.others(own.number, own.generation))
            stack.callback(envs.close)
            for name, value in config.attributes.items():
                envs.set_attr(name, value)
            into.check_spaces(envs, are_stored=options.preprocess is None)
            output = self._open(into, envs)
            stack.callback(output.close)
            actor = Actor(config.policies[0], envs, options, seeds.generator(own.number, own.generation))
            self.loop = Loop(envs, actor, output, options, seeds, EpisodeLog() if config.reports_episodes else None)
            self._close = stack.pop_all().close
        self.total_envs = own.envs.total or config.workers * envs.num_envs
        kinds = distinct(map(describe_env, envs.originals))
        self._spaces = StepSpaces(envs.observation_space, envs.action_space, describe(envs.spec), env_kinds=kinds)
        status[WHERE] = IDLE

    def _open(self, into: Destination, envs: Envs) -> Output:
        options = self.config.options
        if isinstance(into, Uncreated):
            return FirstStepOutput(self._create_dataset, options.stored_info)
        output = into.open(self.number, env_range(self.status), options.exclude)
        return output if options.arrays == "numpy" else for_tensors(output)

    def _create_dataset(self, first: Arrived) -> Output:
        """Its fields are those of the first steps, and the extras of the policies that are not acting yet."""
        loop = self.loop
        columns: dict[str, Any] = {}
        for policy in self.config.policies[1:]:
            columns |= loop.actor.extras_of(policy, loop.features.seen.of(first.lanes), first.lanes)
        if first.is_random:
            columns |= loop.actor.extras_of(loop.actor.policy, loop.features.seen.of(first.lanes), first.lanes)
        values = loop.actor.nesting.nest(columns | first.on_host().columns)
        into = self.host.create_dataset(self._spaces.fitted(values, self.config.options.exclude))
        self.status[WHERE] = STORING
        return self._open(into, loop.envs)

    def done(self, result: Any) -> Done:
        """Return the reply to a call that had this result."""
        unseen = self.loop.features.unseen
        keys = frozenset(unseen.keys) if unseen is not None and self.status[STEPS] else None
        return Done(self._spaces, self.loop.schedule.next_id, keys, result)

    def describe(self) -> None:
        """Do nothing. The reply says what the envs are."""

    def run(self, job: Job, pause: Pause | None = None) -> Any:
        result = job.run(self, pause)
        self.status[WHERE] = IDLE
        return result

    def cut(self) -> None:
        """Cut the open episodes."""
        self.loop.cut()

    def release(self) -> None:
        """Cut the open episodes, and leave a buffer's lanes to others until the next step."""
        self.loop.cut()
        self.status[WHERE] = STORING
        self.loop.output.release()

    def on_envs(self, method: str, *arguments: Any) -> Any:
        """Use the envs' `call` or `set_attr`. An error is the result, since it has harmed no episode."""
        result = self.host.attempt(functools.partial(getattr(self.loop.envs, method), *arguments))
        self.status[WHERE] = IDLE
        return result

    def checkpoint(self, originals: Mapping[str, Any] | None) -> dict[str, Any]:
        self.status[WHERE] = STORING
        self.loop.output.flush()
        self.status[WHERE] = STARTING  # Copying the envs may take as long as making them.
        return worker_state.save(self.loop, originals)

    def unpack(self, stored: dict[str, Any]) -> Any:
        return worker_state.unpack_beside_envs(self.loop, stored)

    def check_state(self, loading: worker_state.Loading) -> ValueError | None:
        """An error is the result, since it has changed nothing."""
        try:
            if not loading.goes_on:
                self._source.check_repeats(self.loop.envs)
            worker_state.check(self.loop, loading)
        except CannotRebuild as error:
            return CannotRebuild(str(error))
        except ValueError as error:
            return ValueError(str(error))
        return None

    def restore(self, loading: worker_state.Loading, has_process: bool) -> None:
        self.status[WHERE] = STARTING
        worker_state.load(self.loop, loading, has_process=has_process)
        self.loop.schedule.next_id = 0

    def close(self) -> None:
        """Commit the steps, and close the output and the envs. Safe to call twice."""
        where, self.status[WHERE] = self.status[WHERE], STORING
        self._close()
        self.status[WHERE] = where  # An error's message names it.
