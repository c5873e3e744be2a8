"""`Collector`: envs and a policy that are kept between calls."""

from __future__ import annotations

import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

from gymnasium import Space
from typing_extensions import Self, Unpack

from rollstore.arguments import flag, real_number, whole_number
from rollstore.collection.background import Background
from rollstore.collection.envs.make import divide
from rollstore.collection.episode_log import Totals
from rollstore.collection.loop.destinations import Destination, Given, Lanes, Series, check_info, check_target
from rollstore.collection.loop.new_dataset import NewDataset, check_free
from rollstore.collection.loop.on_policy import as_tensors, side_by_side
from rollstore.collection.loop.output import check_room
from rollstore.collection.loop.quotas import check_counts
from rollstore.collection.options import Engine, Options, RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.shares import TaskFeed
from rollstore.collection.state import loading
from rollstore.collection.state.layout import State, check_run, moment_of, record_of, rows_since
from rollstore.collection.state.worker import Loading, outlines
from rollstore.collection.stats import Counters, Labels, Stats
from rollstore.collection.workers import engines
from rollstore.collection.workers.errors import Failure
from rollstore.collection.workers.group import WorkerGroup, combined
from rollstore.collection.workers.jobs import Collect, Rollout
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import WorkerConfig
from rollstore.collection.workers.pickling import dumps
from rollstore.interrupts import Hold
from rollstore.policies.adapters import as_policy
from rollstore.storage.access import close_hooks, core_source
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.folder import locate
from rollstore.storage.shares import reserve_series
from rollstore.storage.writer import DatasetWriter


class Collector:
    """Runs a policy in envs between gradient steps, or in the background. Episodes stay open between calls.

    Use it as a context manager, or call `close`. After an error it can go on collecting.

    Args:
        env: An id, a function that makes an env, an env, a vector env, or a list with an entry for each env. See
            [Envs](collecting.md#envs).
        policy: Any [policy](policies.md#accepted-policies), or None for random actions. Each call uses its current
            weights.
        into: Where the steps go: a `ReplayBuffer`, a `DatasetWriter`, the path of a new dataset, or None for nowhere. A
            dataset is flushed after each call, except a call of at most `num_envs` steps.
        engine: "local" runs the workers on this machine, and "ray" on a [Ray cluster](collecting.md#ray).
        resources: What each worker [asks of the Ray cluster](collecting.md#resources).
        keep_episodes: Keep only the newest N episodes in `totals.episodes`, and so in `state_dict`. Counts and
            summaries still cover all. By default all are kept, the older ones in a temporary file.
        **rollout: The rollout options below, which `collect` and `evaluate` take too.

    Keyword Args:
        num_envs (int): The number of envs over all workers. By default that of `into`, or else one for each worker.
        workers (int): The number of [worker processes](collecting.md#workers). The default, 0, stays in this process.
        seed (int): [Seeds](collecting.md#seeding) the resets, `Context.rng` and torch's draws. By default it is random.
        deterministic (bool): Take the most likely action rather than a sample. False by default, except in `evaluate`.
        noise (Noise): An [exploration noise](policies.md#exploration-noise), applied after the policy and before
            clipping.
        clip_actions (bool): Clip Box actions to their bounds. True by default. The stored action is the one that the
            env received. An action outside any other space raises, unless this is False. A NaN always does.
        action_mask (bool): Read the legal actions from `env.action_masks()`, or from `action_mask` in the info or the
            observation. The mask goes to `Context.action_mask`, restricts random actions and `EpsilonGreedy`, and is
            stored as the extra `action_mask`. False by default.
        frame_stack (int): The policy sees this many of each env's newest observations, stacked as a `Sampler` stacks
            them. Single frames are stored. 1 by default.
        seed_episodes (bool): By default each episode gets a reset seed. False seeds only each env's first reset, for
            envs that are slow to reseed.
        arrays (str): "numpy" (the default), or "torch" or "jax" for [tensor envs](collecting.md#tensor-envs).
        autoreset (str): "next_step", "same_step" or "disabled": how a vector env resets. By default it is
            [detected](collecting.md#autoreset).
        info (list[str] | bool): The [info keys](datasets.md#infos) to store, or True for whole infos. By default no
            infos are stored.
        exclude (list[str]): Extras that reach `Stats` and `rollout` but are not stored, such as `["cost"]` for a buffer
            without that field. `"info"` does the same for infos.
        preprocess (Callable): A [hook](collecting.md#hooks), `preprocess(fields)`, that returns the fields to replace.
        on_step (Callable): A [hook](collecting.md#hooks), `on_step(fields, infos)`, that only watches.
        reward_metric (Callable): Reduces a vector return to one number in `Stats`. `np.sum` by default.
        env_kwargs (dict): Keywords for `gymnasium.make`, or for the function that makes an env.
        step_timeout (float | None): A worker counts as hung after this many seconds in one step or reset: 60 by
            default, and 300 more while it starts. None waits forever.
        trust (bool): Let a checkpoint that is given as the policy [run its code](policies.md#trust). False by default.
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
        options = parse(rollout)
        adapted = as_policy(policy, trust=options.trust)
        make_group = engines.choose(engine, options.workers, resources, for_one_job=False)
        workers = max(1, options.workers)
        self._is_local = make_group is LocalGroup
        self._keep = None if keep_episodes is None else whole_number("keep_episodes", keep_episodes)
        self._buffer = into if isinstance(into, ReplayBuffer) else None
        self._labels = Labels(options.seed, [adapted.name], options.reward_metric, options.info)
        self._totals = Totals(self._keep, options.reward_metric)
        self._feed: TaskFeed | None = None
        self._task_place: tuple[int, int | None] | None = None
        self._background: Background | None = None
        self._last_background: Stats | None = None
        self._env_kinds: list[dict[str, Any]] = []
        self._closed, self._pid = False, os.getpid()
        room = getattr(into, "num_envs", None)
        envs = divide(env, options.num_envs, workers, options.env_kwargs, room and max(room, workers))
        destination = _destination(into, options, adapted.name, is_local=self._is_local)
        self._new = destination if isinstance(destination, NewDataset) else None
        self._make_group = lambda config: make_group(config, envs, destination)
        self._open(
            WorkerConfig((adapted,), options, workers),
            None if room is None or isinstance(destination, Series) else into,
        )
        if self._buffer is not None and not self._is_local:
            _release_on_close(self, self._buffer)

    def _open(self, config: WorkerConfig, target: Any = None) -> None:
        self._group: WorkerGroup = self._make_group(config)
        with Hold():
            try:
                described = [done.spaces for done in self._group.call("describe")]
                self._spaces, self._num_envs = described[0], self._group.num_envs()
                # Envs that are made later have what `set_attr` has set.
                self._env_kinds = self._env_kinds or [kind for spaces in described for kind in spaces.env_kinds]
                if target is not None:
                    check_room(target, self._num_envs)
            except BaseException:
                self._group.abort()
                self._group.close()
                raise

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
        """Collect more steps, and return the statistics of this call.

        An error or Ctrl-C cuts the open episodes, and keeps their steps.

        Args:
            steps: Take exactly this many steps, and leave the episodes open. If it is not a multiple of `num_envs`, the
                envs take turns.
            episodes: Start exactly this many episodes, and finish them and any that were open. A list gives each env
                its own count, and an env with 0 stays as it is.
            tasks: One [task](collecting.md#tasks) for each episode, passed as `reset(options=item)`.
            random: Take uniformly random actions, to warm up a buffer.
            render: Render after each step, and wait this many seconds.
        """
        if type(steps) is not int or steps < 0 or episodes is not None or tasks is not None:
            check_quota(steps, episodes, tasks)
            steps, episodes = None if steps is None else whole_number("steps", steps), episode_quota(episodes)
            if isinstance(episodes, tuple):
                check_counts(episodes, self._num_envs)
        return self._collect(Collect(0, steps, episodes, tasks, random, render))

    def _collect(self, job: Collect) -> Stats:
        if self._closed or self._background is not None:
            raise self._unavailable()
        if job.render is not None:
            job.render = _delay(job.render)
        if job.tasks is not None:
            if self._feed is None or not self._feed.continues(job.tasks):
                self._feed, self._task_place = TaskFeed(job.tasks, self._task_place), None
            job.tasks = self._feed
        began = perf_counter()
        with Hold():
            try:
                counters = self._group.collect(job)
            except BaseException:
                self._abort()
                raise
            counters.total = perf_counter() - began
            self._totals.add(counters)
        return Stats(counters, self._labels)

    def rollout(self, steps: int) -> dict[str, Any]:
        """Step every env `steps` times, and return an on-policy batch of tensors of shape (steps, envs, ...).

        [The keys of a rollout](training.md#the-keys-of-a-rollout) are a step's fields, the policy's extras,
        `policy_action`, `is_first`, `mask` and `has_final_obs`. The steps also go to `into`, and count in `totals`.

        Args:
            steps: The number of steps for each env.
        """
        began, group, steps = perf_counter(), self._group, whole_number("steps", steps, least=1)
        if self._closed or self._background is not None:
            raise self._unavailable()
        with Hold():
            try:
                group.update(policy=True)
                results = [done.result for done in group.run([Rollout(group.next_id, steps)] * group.config.workers)]
                arrays = results[0] if self._is_local else side_by_side(results)
            except BaseException:
                self._abort()
                raise
            counters = combined(group.take_counters())
            counters.total = perf_counter() - began
            self._totals.add(counters)
        return as_tensors(arrays)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, through its wrappers, and return a list of the results.

        Background actors pause meanwhile. A vector env that is not made of single envs counts as one env.

        Args:
            name: The method's name. For an attribute that is not a method, the results are its values.
            *args: The method's positional arguments.
            **kwargs: Its keyword arguments.
        """
        return list(itertools.chain(*self._on_envs("call", name, args, kwargs)))

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of every env, in the wrapper that has it. It reaches the same envs as `call`.

        Background actors pause meanwhile. Workers that are replaced later get the value too.

        Args:
            name: The attribute's name.
            value: Its new value.
        """
        self._on_envs("set_attr", name, value)
        self._group.configure(attributes={**self._group.config.attributes, name: value})

    def _on_envs(self, method: str, name: str, *arguments: Any) -> list[Any]:
        if not isinstance(name, str):
            raise TypeError(f"name: expected the name of an attribute, got {name!r:.80}")
        if not self._is_local:
            dumps(arguments)  # What cannot be pickled is refused before any worker is disturbed.
        with self._paused():
            results = self._call("on_envs", method, name, *arguments)
        for number, result in enumerate(results):
            if isinstance(result, Failure | Exception):
                raise result.error(f"worker {number}") if isinstance(result, Failure) else result
        return results

    def _paused(self) -> AbstractContextManager[None]:
        if self._closed:
            raise self._unavailable()
        return nullcontext() if self._background is None else self._background.paused()

    def state_dict(self) -> dict[str, Any]:
        """Return the collector's part of a checkpoint, as plain values that JSON and `torch.load` both accept.

        Call `buffer.save` at the same moment. [Resuming a run](training.md#resuming-a-run) says what the state holds,
        and when the run continues bit for bit.
        """
        if self._background is None and not self._closed:
            self._group.update(policy=True)  # What the workers' policy then holds beyond this one is its own.
        with self._paused():
            group, options = self._group, self._group.config.options
            originals = None
            if not self._is_local:
                originals = outlines(group.config.policies[0], options.preprocess, options.on_step)
            workers = self._call("checkpoint", originals)
            return State(
                seed=self.seed,
                run=record_of(options, self._env_kinds),
                spaces=self._described(),
                num_envs=self._num_envs,
                generation=group.unused_generation(),
                next_episode_id=group.next_id,
                turn=group.turn,
                buffer=moment_of(self._buffer, self._num_envs),
                was_running=self._background is not None,
                tasks=self._task_place if self._feed is None else self._feed.place(),
                noise={} if options.noise is None else vars(options.noise),
                attributes=dict(group.config.attributes),
                totals=self._totals.snapshot(),
                workers=workers,
            ).as_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], *, trust: bool = False, assume_same: str | Iterable[str] = ()
    ) -> None:
        """Continue from a checkpoint, as [Resuming a run](training.md#resuming-a-run) describes.

        A state of other envs or options is refused. A state that is refused changes nothing.

        Args:
            state: What `state_dict` returned.
            trust: Let the state run its code, if it holds objects that need it. An ordinary state does not.
            assume_same: "env" if the envs are the same in effect although their arguments differ, as a path may.
        """
        if self._closed or self._background is not None:
            raise self._unavailable()
        trust, config = flag("trust", trust), self._group.config
        saved = loading.read(state, lambda stored: self._call("unpack", stored)[0], trust=trust)
        if saved.spaces != self._described():
            raise ValueError(f"state: expected one of envs with the spaces {self._described()}, got {saved.spaces}")
        check_run(saved, record_of(config.options, self._env_kinds), assume_same)
        added = rows_since(saved, self._buffer)
        is_alike = (saved.num_envs, len(saved.workers)) == (self._num_envs, config.workers)
        continues = self._buffer is not None and moment_of(self._buffer, self._num_envs) == saved.buffer
        self._group.update(policy=True)
        parts = loading.checked_parts(
            saved, config.workers, self._check_state, trust=trust, may_go_on=is_alike and not added, continues=continues
        )
        self._load(saved, parts)
        self._group.next_id = saved.next_episode_id + len(saved.workers) * added

    def _check_state(self, parts: Sequence[Loading]) -> list[ValueError | None]:
        return self._call("check_state", each=[(part,) for part in parts])

    def _load(self, saved: State, parts: Sequence[Loading]) -> None:
        config = self._group.config
        options = dataclasses.replace(config.options, seed=saved.seed)
        changes: dict[str, Any] = {"options": options, "generation": saved.generation, "attributes": saved.attributes}
        if options.noise is not None:
            vars(options.noise).update(saved.noise)
        if parts[0].goes_on:
            if self._buffer is not None and parts[0].output_has_them:
                core_source(self._buffer).keep_open(self._num_envs)
            self._group.configure(**changes)
        else:
            self._group.close()
            if self._buffer is not None:
                self._buffer.cut(range(self._num_envs))
            self._open(dataclasses.replace(config, **changes))
        self._call("restore", each=[(part, not self._is_local) for part in parts])
        self._group.take_counters()
        self._group.turn, self._feed, self._task_place = saved.turn, None, saved.tasks
        self._labels = dataclasses.replace(self._labels, seed=saved.seed)
        self._totals = Totals(self._keep, options.reward_metric)
        self._totals.restore(saved.totals)

    def _described(self) -> str:
        stack = self._group.config.options.frame_stack
        spaces = f"{self.observation_space} and {self.action_space}"
        if stack > 1:
            return f"{spaces} in stacks of {stack}"
        return spaces

    def _abort(self) -> None:
        self._group.abort()
        self._totals.add(combined(self._group.take_counters()))

    def _call(self, method: str, *arguments: Any, each: Sequence[Sequence[Any]] | None = None) -> list[Any]:
        """Each worker's result. `each` has arguments that differ between them."""
        with Hold():
            try:
                self._group.submit(method, each or [arguments] * self._group.config.workers)
                return [done.result for done in self._group.wait()]
            except BaseException:
                self._abort()
                raise

    def _release(self) -> None:
        if not self._closed and self._background is None:
            self._call("release")

    def reset(self) -> None:
        """Cut the open episodes and keep their steps, so that every env starts anew. A list of tasks is rewound."""
        if self._closed or self._background is not None:
            raise self._unavailable()
        self._call("cut")
        if self._feed is not None and self._feed.can_rewind():
            self._feed = None

    def start(self, *, samples_per_insert: float | None = None, warmup: int | None = None) -> None:
        """Collect in the background while the learner trains: in the workers, or in a thread if `workers=0`.

        The actors run until `stop` or `close`, or until the learner dies. They use a copy of the policy, which
        `update_policy` replaces. An actor's error is raised by the next `stats`, `update_policy` or `stop`, or by the
        next `sample` of a sampler on the buffer.

        Args:
            samples_per_insert: The replay ratio: the actors or the buffer's samplers wait, so that this many rows are
                drawn for each new step. A sampler that finds nothing to draw lets the actors continue.
            warmup: The first draw waits for this many steps, and the ratio counts from there. Without it, the actors
                run freely until the first draw.
        """
        if self._closed or self._background is not None:
            raise self._unavailable()
        if samples_per_insert is not None:
            samples_per_insert = real_number("samples_per_insert", samples_per_insert, positive=True)
        if self._buffer is None and (samples_per_insert is not None or warmup is not None):
            raise ValueError("into: expected a ReplayBuffer, whose samplers samples_per_insert and warmup hold back")
        warmup = None if warmup is None else whole_number("warmup", warmup)
        with Hold():
            try:
                self._group.update(policy=True)
                self._group.call("describe")  # Workers that have failed are replaced.
                totals = self._totals, Totals(self._keep, self._labels.reward_metric)
                self._background = Background(self._group, self._buffer, totals, samples_per_insert, warmup)
                self._background.start()
            except BaseException:
                self._background = None
                self._abort()
                raise

    def update_policy(self, policy: Any, *, trust: bool = False) -> None:
        """Act with `policy` from now on.

        Background actors switch to a complete copy of it between two steps. The call does not wait for them.

        Args:
            policy: Any [policy](policies.md#accepted-policies), including the present one with new weights.
            trust: Let a checkpoint run its code. A collector that was made with `trust=True` lets every one.
        """
        if self._closed:
            raise self._unavailable()
        adapted = as_policy(policy, trust=trust or self._group.config.options.trust)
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
            with Hold():
                background, self._background = self._background, None
                counters, error = background.stop()
                self._last_background = Stats(counters, self._labels)
            if error is not None:
                raise error
        return self.stats()

    def close(self) -> None:
        """Stop, cut the open episodes and keep their steps, and close the envs and the dataset that this made."""
        if self._closed or os.getpid() != self._pid:  # A forked child leaves its parent's workers alone.
            return
        with Hold():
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
        if self._closed:
            return RuntimeError("this collector is closed")
        return RuntimeError("this collector is running in the background: stop() it first")


def collect_until(collector: Collector, until: Callable[[], bool], **arguments: Any) -> Stats:
    """As `collect` without a quota, until `until()` is true after a step. For a collector without workers."""
    return collector._collect(Collect(until=until, **arguments))


def _release_on_close(collector: Collector, buffer: ReplayBuffer) -> None:
    """Have the workers give up their lanes when the buffer closes, for as long as the collector lives."""
    method, hooks = weakref.WeakMethod(collector._release), close_hooks(buffer)

    def release() -> None:
        live = method()
        if live is not None:
            live()

    def forget() -> None:
        if release in hooks:
            hooks.remove(release)

    hooks.append(release)
    weakref.finalize(collector, forget)


def _destination(into: Any, options: Options, policy: str, *, is_local: bool) -> Destination | NewDataset:
    """What a `WorkerGroup` takes for the user's `into`."""
    if isinstance(into, (str, os.PathLike)):
        check_free(locate(into), "to add to it, pass a DatasetWriter made with append=True")
        return NewDataset(locate(into), {"policies": [{"name": policy}], "seed": options.seed}, options.stored_info)
    if into is None:
        return Destination()
    check_target(into)
    check_info(into, options.stored_info, is_in_stats=True)
    if isinstance(into, DatasetWriter) and not is_local:
        return Series(*reserve_series(into), is_inferred=False)
    check_room(into, options.num_envs or options.workers)
    if is_local:
        return Given(into)
    if not isinstance(into, ReplayBuffer):
        raise TypeError("into: expected the buffer itself when there are workers, got a handle")
    if into.device is not None:
        raise ValueError(f"workers: a buffer on {into.device} belongs to this process, so expected workers=0")
    into.close()  # The workers are to write these envs.
    return Lanes(into)


def _delay(render: float) -> float | None:
    if isinstance(render, bool):
        return 0.0 if render else None
    return real_number("render", render)
