"""What a group asks of a worker, and what the worker answers. A worker never calls its group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.loop.new_dataset import StepSpaces
from rollstore.collection.loop.quotas import Task
from rollstore.collection.options import Options
from rollstore.collection.stats import Counters
from rollstore.policies.base import Policy


@dataclass(frozen=True)
class WorkerConfig:
    """What all workers of a group are made from.

    Attributes:
        once: It runs one call and closes. It goes on from what its share of the dataset holds, so that a retry and a
            resume are the same thing.
        evaluating: Episodes get seeds that `collect` never uses.
        video: The folder for a video of each episode.
        generation: Differs from that of any earlier run into the same dataset, so that no random stream is repeated.
        attributes: What `set_attr` has set, for the envs of workers that start later.
    """

    policies: tuple[Policy, ...]
    options: Options
    workers: int
    once: bool = False
    evaluating: bool = False
    video: Path | None = None
    generation: int = 0
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def settings(self, *, policies: bool = True) -> dict[str, Any]:
        """The user's objects that may change during a run."""
        settings = {name: getattr(self.options, name) for name in ("noise", "preprocess", "on_step")}
        if policies:
            settings["policies"] = self.policies
        return settings

    def with_settings(self, settings: Mapping[str, Any]) -> WorkerConfig:
        options = dict(settings)
        policies = options.pop("policies")
        return replace(self, policies=policies, options=replace(self.options, **options))


class Assignment(NamedTuple):
    """What is one worker's alone.

    Attributes:
        generation: The config's, plus the workers that have had this number before.
    """

    number: int
    envs: EnvSource
    generation: int = 0


@dataclass(slots=True)
class Request:
    """A quota. Worker w of W gives its episodes the ids ``first_id + w``, and then every W-th.

    Attributes:
        steps: This worker's. If it runs `once` it keeps the first so many in id order, and else it takes so many.
        episodes: Those of all workers; or a count for each of all envs.
        tasks: This worker's; or with a count for each env, everyone's.
        asks: It asks for each task when it needs one.
        policy: The position of the policy in the config's.
        started: With a count for each env, the ids that are not to be run.
        until: Ends the request when it returns true after a step. Only for a worker in this process.
        rounds: It steps every env so many times, and its result is those steps.
    """

    first_id: int = 0
    steps: int | None = None
    episodes: int | tuple[int, ...] | None = None
    tasks: Iterable[Task] | None = None
    random: bool = False
    render: float | None = None
    asks: bool = False
    policy: int = 0
    started: Sequence[int] = ()
    until: Callable[[], bool] | None = None
    rounds: int | None = None


class NeedsDataset(NamedTuple):
    """The worker holds its first step, until it is given a dataset with these fields."""

    spaces: StepSpaces


class NeedsTasks(NamedTuple):
    """The worker waits for so many tasks. Fewer mean that there are no more."""

    count: int  # type: ignore[assignment]


class Paused:
    """The worker has come back so that its progress can be looked at."""


class Done(NamedTuple):
    """The call is over.

    Attributes:
        spaces: What the envs declare.
        next_id: An id past every one that the worker has used.
        unseen: The keys of `info` that none of its steps has had, or None if it has taken none.
        rates: Each request's steps a second.
        result: What the call has to give.
    """

    spaces: StepSpaces
    next_id: int
    unseen: frozenset[str] | None
    rates: Sequence[float] = ()
    result: Any = None


class Report(NamedTuple):
    """What comes from a worker in another process: when a call ends or needs something, and when it is polled.

    Attributes:
        reply: One of the classes above, a `Failure`, or None.
        warnings: Each with its message, category, file and line.
        stack: Where the worker is, if that was asked.
    """

    reply: Any
    counters: Counters
    warnings: list[tuple[str, type[Warning], str, int]]
    stack: str = ""
