"""`Collector`: envs and a policy that are kept between calls."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

from gymnasium import Space
from typing_extensions import Self, Unpack

from rollstore.arguments import real_number, whole_number
from rollstore.collection.background import Background
from rollstore.collection.envs.make import divide
from rollstore.collection.envs.status import NUM_ENVS, STEPS
from rollstore.collection.episode_log import Totals
from rollstore.collection.loop.new_dataset import NewDataset, check_free
from rollstore.collection.loop.output import Lanes, Series, check_info, check_room, check_target
from rollstore.collection.loop.quotas import check_counts
from rollstore.collection.options import Engine, Options, RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.shares import TaskFeed, deal_tasks
from rollstore.collection.stats import Counters, Labels, Stats
from rollstore.collection.workers import engines
from rollstore.collection.workers.group import combined
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import Request, WorkerConfig
from rollstore.policies.adapters import as_policy
from rollstore.storage.access import close_hooks
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.folder import locate
from rollstore.storage.shares import reserve_series
from rollstore.storage.writer import DatasetWriter


class Collector:
    """Runs a policy in envs on request, or in the background. Episodes stay open between calls.

    Args:
        env: An id, a function that makes an env, an env, a vector env, or a list with an entry for each env.
            Envs that are passed ready-made are not closed.
        policy: None for random actions, a function of a batch of observations, a `torch.nn.Module`, a
            checkpoint's path or a `Policy`. Each call uses its weights as they are then.
        into: A `ReplayBuffer`, a `DatasetWriter`, the path of a new dataset, or None to store nothing.
        engine: Where the workers run: on this machine, or on a Ray cluster.
        resources: What each worker asks of the Ray cluster.
        keep_episodes: `totals.episodes` has only the newest so many, while counts and summaries cover all.
        num_envs: The total over all workers. By default that of `into`, or else one for each worker.
        workers: The number of processes, each with its own envs and a copy of the policy. 0 stays in this one.
        seed: Fixes every episode's reset seed, `Context.rng` and torch's draws. Drawn if not given.
        deterministic: Take the most likely action rather than a sample.
        noise: An exploration noise from `rollstore.policies`.
        clip_actions: Clip Box actions to their bounds before the env gets them.
        info: The info keys to store, or True for whole infos.
        preprocess: Takes a dict of one vector step's fields and returns those to replace. At resets it gets
            ``obs`` alone. The policy sees the observations that it returns.
        on_step: Called with copies of one vector step's fields, and with the infos, where the envs run.
        reward_metric: Reduces a vector return to one number.
        env_kwargs: Keywords for `gymnasium.make`, or for the function that makes an env.
        step_timeout: The seconds after which a worker that is stuck in one step counts as hung. None waits for ever.
        autoreset: "next_step", "same_step" or "disabled", for a vector env that does not say.
        action_mask: Take the legal actions from ``env.action_masks()``, or from ``action_mask`` in the info or the
            observation. They go to `Context.action_mask`, bind random actions, and are stored as that extra.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        into: Any = None,
        *,
        engine: Engine = "local",
        resources: Mapping[str, float] | None = None,
        keep_episodes: int | None = None,
        **rollout: Unpack[RolloutOptions],
    ) -> None:
        options, adapted = parse(rollout), as_policy(policy)
        make_group, workers = engines.choose(engine, options.workers, resources), max(1, options.workers)
        self._is_local = make_group is LocalGroup
        self._keep = None if keep_episodes is None else whole_number("keep_episodes", keep_episodes)
        self._buffer = into if isinstance(into, ReplayBuffer) else None
        self._labels = Labels(options.seed, [adapted.name], options.reward_metric, options.info)
        self._totals = Totals(self._keep, options.reward_metric)
        self._feed: TaskFeed | None = None
        self._background: Background | None = None
        self._last_background: Stats | None = None
        self._closed, self._turn, self._pid = False, 0, os.getpid()
        room = getattr(into, "num_envs", None)
        envs = divide(env, options.num_envs, workers, options.env_kwargs, room and max(room, workers))
        destination = _destination(into, options, adapted.name, is_local=self._is_local)
        self._new = destination if isinstance(destination, NewDataset) else None
        self._group = make_group(WorkerConfig((adapted,), options, workers), envs, destination)
        try:
            self._spaces = self._group.call("describe")[0].spaces
            self._num_envs = self._group.num_envs()
            if room is not None and not isinstance(destination, Series):
                check_room(into, self._num_envs)
        except BaseException:
            self._group.abort()
            self._group.close()
            raise
        if self._buffer is not None and not self._is_local:
            release, hooks = weakref.WeakMethod(self._release), close_hooks(self._buffer)
            hooks.append(hook := lambda: (release() or (lambda: None))())
            weakref.finalize(self, lambda: hooks.remove(hook) if hook in hooks else None)

    @property
    def num_envs(self) -> int:
        """The number of envs, over all workers."""
        return self._num_envs

    @property
    def observation_space(self) -> Space[Any]:
        """One env's observation space."""
        return self._spaces.observation_space

    @property
    def action_space(self) -> Space[Any]:
        """One env's action space."""
        return self._spaces.action_space

    @property
    def seed(self) -> int:
        """The seed, also when it was drawn."""
        return self._group.config.options.seed

    @property
    def totals(self) -> Stats:
        """The statistics of everything that this collector has done."""
        if self._background is not None:
            self._background.counters()
        return Stats(self._totals.snapshot(), self._labels)

    def collect(
        self,
        *,
        steps: int | None = None,
        episodes: int | Sequence[int] | None = None,
        tasks: Iterable[Any] | None = None,
        random: bool = False,
        render: float | None = None,
    ) -> Stats:
        """Collect some more, and return the statistics of this call. An error or Ctrl-C cuts the open episodes.

        Args:
            steps: Take exactly this many steps, and leave the episodes open.
            episodes: Start exactly this many episodes, and finish them and those that were open. A list gives
                each env its own count, and an env with 0 stays as it is.
            tasks: Each item is passed once, as ``reset(options=item)``. Without a quota all are run. With one
                they may be endless, and the same object passed again carries on where it stopped.
            random: Take uniformly random actions, as a learner does to warm up.
            render: Render after each step, and wait this many seconds.
        """
        began = perf_counter()
        if type(steps) is not int or steps < 0 or episodes is not None or tasks is not None:
            check_quota(steps, episodes, tasks)
            steps, episodes = None if steps is None else whole_number("steps", steps), episode_quota(episodes)
            if isinstance(episodes, tuple):
                check_counts(episodes, self._num_envs)
        elif self._is_local and not (random or render is not None or self._closed):
            try:
                counters = self._group.extend(steps)  # type: ignore[attr-defined]
            except BaseException:
                self._abort()
                raise
            if counters is not None:
                return self._counted(counters, began)
        return self._collect(Request(0, steps, episodes, tasks, random, render), began)

    def _collect(self, request: Request, began: float) -> Stats:
        if self._closed or self._background is not None:
            raise self._unavailable()
        group = self._group
        if request.render is not None:
            request.render = _delay(request.render)
        if request.tasks is not None:
            if self._feed is None or not self._feed.continues(request.tasks):
                self._feed = TaskFeed(request.tasks)
            request.tasks = self._feed
        try:
            if self._is_local and not isinstance(request.episodes, tuple):
                request.first_id = group.next_id
                group.run(((request,),))
                counters = group.take_counters()[0]
            else:
                counters = self._share_out(request)
        except BaseException:
            self._abort()
            raise
        return self._counted(counters, began)

    def _abort(self) -> None:
        self._group.abort()
        self._totals.add(combined(self._group.take_counters()))

    def _counted(self, counters: Counters, began: float) -> Stats:
        counters.total = perf_counter() - began
        self._totals.add(counters)
        return Stats(counters, self._labels)

    def _share_out(self, request: Request) -> Counters:
        group, workers = self._group, self._group.config.workers
        group.update(policy=True)
        if request.steps is not None:
            return self._take_steps(request, request.steps)
        dealt, first_id = deal_tasks(request.tasks, request.episodes, workers, lazily=False), group.next_id
        group.run([[dataclasses.replace(request, first_id=first_id, tasks=tasks)] for tasks in dealt])
        return combined(group.take_counters())

    def _take_steps(self, request: Request, steps: int) -> Counters:
        """Give each env the same share of the steps. A worker whose tasks run out leaves its rest to the others."""
        group, workers = self._group, self._group.config.workers
        group.tasks = iter(request.tasks or ())
        request = dataclasses.replace(request, tasks=None, asks=request.tasks is not None)
        owners = [number for number, status in enumerate(group.statuses) for _ in range(status[NUM_ENVS])]
        while steps and owners:
            each, more = divmod(steps, len(owners))
            quotas = [0] * workers
            for env, owner in enumerate(owners):
                quotas[owner] += each + ((env - self._turn) % len(owners) < more)
            self._turn += more
            group.prepare()
            before = [status[STEPS] for status in group.statuses]
            group.run([[dataclasses.replace(request, first_id=group.next_id, steps=quota)] for quota in quotas])
            taken = [status[STEPS] - earlier for status, earlier in zip(group.statuses, before, strict=True)]
            owners, steps = [owner for owner in owners if taken[owner] == quotas[owner]], steps - sum(taken)
        return combined(group.take_counters())

    def _call(self, method: str) -> None:
        try:
            self._group.call(method)
        except BaseException:
            self._group.abort()
            raise

    def _release(self) -> None:
        if not self._closed and self._background is None:
            self._call("release")

    def reset(self) -> None:
        """Cut the open episodes, so that every env starts a new one, and go back to the top of a list of tasks."""
        if self._closed or self._background is not None:
            raise self._unavailable()
        self._call("cut")
        if self._feed is not None and self._feed.can_rewind():
            self._feed = None

    def start(self, *, samples_per_insert: float | None = None, warmup: int | None = None) -> None:
        """Collect in the background until `stop`: in the workers, or in a thread if there are none.

        The actors use a copy of the policy, which `update_policy` replaces. An actor's error is raised by
        the next `stats`, `update_policy`, `stop`, or draw from a sampler of the buffer.

        Args:
            samples_per_insert: Hold the actors or the buffer's samplers back, so that this many rows are
                drawn for each new step.
            warmup: The first draw waits for this many steps, and the ratio counts from there. Without
                it, the actors run freely until the first draw.
        """
        if self._closed or self._background is not None:
            raise self._unavailable()
        if samples_per_insert is not None:
            samples_per_insert = real_number("samples_per_insert", samples_per_insert, positive=True)
        if self._buffer is None and (samples_per_insert is not None or warmup is not None):
            raise ValueError("into: expected a ReplayBuffer, whose samplers samples_per_insert and warmup hold back")
        warmup = None if warmup is None else whole_number("warmup", warmup)
        try:
            self._group.update(policy=True)
            self._group.call("describe")  # Workers that have failed are replaced.
            totals = self._totals, Totals(self._keep, self._labels.reward_metric)
            self._background = Background(self._group, self._buffer, totals, samples_per_insert, warmup)
            self._background.start()
        except BaseException:
            self._background = None
            self._group.abort()
            raise

    def update_policy(self, policy: Any) -> None:
        """Act with `policy` from now on. Background actors get a whole copy of it between two of their steps."""
        if self._closed:
            raise self._unavailable()
        adapted = as_policy(policy)
        self._group.use(adapted)
        if self._background is not None:
            self._background.update_policy()
        self._labels = dataclasses.replace(self._labels, policies=[adapted.name])

    def stats(self) -> Stats:
        """Return the background actors' statistics since the latest `start`."""
        if self._background is not None:
            return Stats(self._background.counters(), self._labels)
        return self._last_background or Stats(Counters(), self._labels)

    def stop(self) -> Stats:
        """Stop the background actors after their current step, and return `stats()`. Episodes stay open."""
        if self._background is not None:
            background, self._background = self._background, None
            counters, error = background.stop()
            self._last_background = Stats(counters, self._labels)
            if error is not None:
                raise error
        return self.stats()

    def close(self) -> None:
        """Stop, cut the open episodes, and close the envs and the dataset that this collector made."""
        if self._closed or os.getpid() != self._pid:  # A forked child leaves its parent's workers alone.
            return
        try:
            self.stop()
        finally:
            self._closed = True
            self._group.close()
        if self._new is not None:
            self._new.create(self._spaces)  # For a collector that never took a step.
        self._group.warn_of_unseen_infos()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self._new = None  # Leave no empty dataset in the way of the next try.
        self.close()

    def _unavailable(self) -> RuntimeError:
        return RuntimeError(
            "this collector is closed"
            if self._closed
            else "this collector is running in the background: stop() it first"
        )


def collect_until(collector: Collector, until: Callable[[], bool], **arguments: Any) -> Stats:
    """As `collect` without a quota, until `until()` is true after a step. For a collector without workers."""
    return collector._collect(Request(until=until, **arguments), perf_counter())


def _destination(into: Any, options: Options, policy: str, *, is_local: bool) -> Any:
    """What a `WorkerGroup` takes for the user's `into`."""
    if isinstance(into, (str, os.PathLike)):
        check_free(locate(into), "to add to it, pass a DatasetWriter made with append=True")
        return NewDataset(locate(into), {"policies": [{"name": policy}], "seed": options.seed}, options.info)
    if into is None:
        return None
    check_target(into)
    check_info(into, options.info)
    if isinstance(into, DatasetWriter) and not is_local:
        path, number = reserve_series(into)
        return Series(path, into.info, number, is_own=False)
    check_room(into, options.num_envs or options.workers)
    if is_local:
        return into
    if not isinstance(into, ReplayBuffer):
        raise TypeError("into: expected the buffer itself when there are workers, got a handle")
    into.close()  # The workers are to write these envs.
    return Lanes(into)


def _delay(render: float) -> float | None:
    return (0.0 if render else None) if isinstance(render, bool) else real_number("render", render)
