"""What a worker is made from, and what it says to its group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.loop.new_dataset import StepSpaces
from rollstore.collection.options import Options
from rollstore.collection.stats import Counters
from rollstore.policies.base import Policy


@dataclass(frozen=True)
class WorkerConfig:
    """What all workers of a group are made from.

    Attributes:
        reports_episodes: Each episode that ends is described to the caller.
        evaluating: Episodes get seeds that `collect` never uses.
        video: The folder for a video of each episode.
        generation: Differs from that of any earlier run into the same dataset, so that no random stream is repeated.
        attributes: What `set_attr` has set, for the envs of workers that start later.
    """

    policies: tuple[Policy, ...]
    options: Options
    workers: int
    reports_episodes: bool = True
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


class NeedsDataset(NamedTuple):
    """The worker waits with its first step, until it is given a dataset with these fields."""

    spaces: StepSpaces


class NeedsTasks(NamedTuple):
    """The worker waits for so many tasks. Fewer mean that there are no more."""

    count: int  # type: ignore[assignment]


class Done(NamedTuple):
    """The call is over.

    Attributes:
        spaces: What the envs declare.
        next_id: An id past every one that the worker has used.
        unseen: The keys of `info` that none of its steps has had, or None if it has taken none.
        result: What the call has to give.
    """

    spaces: StepSpaces
    next_id: int
    unseen: frozenset[str] | None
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
