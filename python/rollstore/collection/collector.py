"""`Collector`: envs and a policy that are kept between calls."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from gymnasium import Space

from rollstore.collection.background import Background
from rollstore.collection.crews import Crew, LocalCrew
from rollstore.collection.layout import Blueprint, check_free
from rollstore.collection.marks import NUM_ENVS
from rollstore.collection.options import RolloutOptions, check_quota, count, episode_quota, parse
from rollstore.collection.plans import check_counts
from rollstore.collection.seat import seats
from rollstore.collection.sinks import check_info, check_room, check_target
from rollstore.collection.station import Folder, Order
from rollstore.collection.stats import Labels, Stats, Tally
from rollstore.collection.tasks import TaskFeed
from rollstore.collection.worker_crew import WorkerCrew
from rollstore.policies.adapters import as_policy
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.folder import locate
from rollstore.storage.shares import reserve_series
from rollstore.storage.writer import DatasetWriter

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Collector:
    """Runs a policy in envs on request, or in the background. Episodes stay open between calls.

    Args:
        env: An id, a function that makes an env, an env, a vector env, or a list with an entry for each env.
            Envs that are passed ready-made are not closed.
        policy: None for random actions, a function of a batch of observations, a `torch.nn.Module`, a
            checkpoint's path or a `Policy`. Each call uses its weights as they are then.
        into: A `ReplayBuffer`, a `DatasetWriter`, the path of a new dataset, or None to store nothing.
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
    """

    def __init__(self, env: Any, policy: Any, into: Any = None, **rollout: Unpack[RolloutOptions]) -> None:
        options, adapted = parse(rollout), as_policy(policy)
        self._buffer = into if isinstance(into, ReplayBuffer) else None
        self._blueprint = None
        room = getattr(into, "num_envs", None)
        if isinstance(into, (str, os.PathLike)):
            metadata = {"policies": [{"name": adapted.name}], "seed": options.seed}
            self._blueprint = Blueprint(locate(into), metadata, options.info)
            check_free(self._blueprint.path, "to add to it, pass a DatasetWriter made with append=True")
            into = Folder(self._blueprint.path)
        elif into is not None:
            check_target(into)
            check_info(into, options.info)
            if options.workers and isinstance(into, DatasetWriter):
                into = Folder(*reserve_series(into))
            else:
                check_room(into, options.num_envs or options.workers)
            if options.workers and self._buffer is not None:
                self._buffer.close()  # The workers are to write these envs.
            elif options.workers and not isinstance(into, Folder):
                raise TypeError("into: expected the buffer itself when there are workers, got a handle")
        places = seats(env, options, max(1, options.workers), by_default=room and max(room, options.workers))
        create = self._blueprint.create if self._blueprint else lambda layout: None
        self._crew: Crew = (
            WorkerCrew(places, adapted, into, options, create)
            if options.workers
            else LocalCrew(places[0], adapted, into, options, create)
        )
        self._num_envs: int = sum(marks[NUM_ENVS] for marks in self._crew.marks)
        self._seed = options.seed
        self._labels = Labels(options.seed, [adapted.name], options.reward_metric, options.info)
        self._totals = Tally()
        self._feed: TaskFeed | None = None
        self._background: Background | None = None
        self._last_background: Stats | None = None
        self._closed = False

    @property
    def num_envs(self) -> int:
        """The number of envs, over all workers."""
        return self._num_envs

    @property
    def observation_space(self) -> Space[Any]:
        """One env's observation space."""
        return self._crew.layout.observation_space

    @property
    def action_space(self) -> Space[Any]:
        """One env's action space."""
        return self._crew.layout.action_space

    @property
    def seed(self) -> int:
        """The seed, also when it was drawn."""
        return self._seed

    @property
    def totals(self) -> Stats:
        """The statistics of everything that this collector has done."""
        totals = self._totals.copy()
        if self._background is not None:
            totals.add(self._background.tally())
        return Stats(totals, self._labels)

    def collect(
        self,
        *,
        steps: int | None = None,
        episodes: int | Sequence[int] | None = None,
        tasks: Iterable[Any] | None = None,
        random: bool = False,
        render: float | None = None,
        _until: Callable[[], bool] | None = None,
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
        if self._closed or self._background is not None:
            raise self._unavailable()
        if _until is None:
            check_quota(steps, episodes, tasks)
        quota = episode_quota(episodes)
        if isinstance(quota, tuple):
            check_counts(quota, self._num_envs)
        if render is not None:
            render = _delay(render)
        if tasks is not None and not (self._feed is not None and self._feed.continues(tasks)):
            self._feed = TaskFeed(tasks)
        feed = None if tasks is None else self._feed
        order = Order(self._crew.next_id, None if steps is None else count("steps", steps), quota, feed, random, render)
        try:
            tally = self._crew.fulfil(order, _until)
        except BaseException:
            self._totals.add(self._crew.salvage())
            raise
        tally.total = perf_counter() - began
        self._totals.add(tally)
        return Stats(tally, self._labels)

    def reset(self) -> None:
        """Cut the open episodes, so that every env starts a new one, and go back to the top of a list of tasks."""
        if self._closed or self._background is not None:
            raise self._unavailable()
        self._crew.reset()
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
        if samples_per_insert is not None and not 0 < samples_per_insert < math.inf:
            raise ValueError(f"samples_per_insert: expected a positive number, got {samples_per_insert}")
        if self._buffer is None and (samples_per_insert is not None or warmup is not None):
            raise ValueError("into: expected a ReplayBuffer, whose samplers samples_per_insert and warmup hold back")
        warmup = None if warmup is None else count("warmup", warmup)
        self._background = Background(self._crew, self._buffer, samples_per_insert, warmup)

    def update_policy(self, policy: Any) -> None:
        """Act with `policy` from now on. Background actors get a whole copy of it between two of their steps."""
        if self._closed:
            raise self._unavailable()
        adapted = as_policy(policy)
        if self._background is None:
            self._crew.use(adapted)
        else:
            self._background.publish(adapted)
        self._labels = dataclasses.replace(self._labels, policies=[adapted.name])

    def stats(self) -> Stats:
        """Return the background actors' statistics since the latest `start`."""
        if self._background is not None:
            return Stats(self._background.tally(), self._labels)
        return self._last_background or Stats(Tally(), self._labels)

    def stop(self) -> Stats:
        """Stop the background actors after their current step, and return `stats()`. Episodes stay open."""
        if self._background is not None:
            background, self._background = self._background, None
            tally, error = background.stop()
            self._totals.add(tally)
            self._last_background = Stats(tally, self._labels)
            if error is not None:
                raise error
        return self.stats()

    def close(self) -> None:
        """Stop, cut the open episodes, and close the envs and the dataset that this collector made."""
        if self._closed:
            return
        try:
            self.stop()
        finally:
            self._closed = True
            self._crew.close()
        if self._blueprint is not None:
            self._blueprint.create(self._crew.layout)  # For a collector that never took a step.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            self._blueprint = None  # Leave no empty dataset in the way of the next try.
        self.close()

    def _unavailable(self) -> RuntimeError:
        return RuntimeError(
            "this collector is closed"
            if self._closed
            else "this collector is running in the background: stop() it first"
        )


def _delay(render: float) -> float | None:
    if isinstance(render, bool):
        return 0.0 if render else None
    if not render >= 0:
        raise ValueError(f"render: expected a delay in seconds that is not negative, got {render}")
    return render
