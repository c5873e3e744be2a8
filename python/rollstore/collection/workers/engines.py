"""Chooses where a group's workers run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.options import Engine
from rollstore.collection.workers.group import WorkerGroup
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import WorkerConfig
from rollstore.extras import require

MakeGroup = Callable[[WorkerConfig, Sequence[EnvSource], Any], WorkerGroup]


def choose(engine: Engine, workers: int, resources: Mapping[str, float] | None, *, for_one_job: bool) -> MakeGroup:
    """Return the class of the group, or raise before anything is made.

    Args:
        for_one_job: Each worker gets a single job, so on a cluster they can take turns and be retried.
    """
    if engine == "ray":
        require("ray", "ray")
        from rollstore.collection.workers import ray, ray_cluster, ray_collector, ray_share

        proxy = ray_share.ShareProxy if for_one_job else ray_collector.CollectorProxy
        return functools.partial(ray.RayGroup, resources=ray_cluster.demand(resources), proxy=proxy)
    if engine != "local":
        raise ValueError(f"engine: expected 'local' or 'ray', got {engine!r}")
    if resources is not None:
        raise ValueError("resources: expected engine='ray', as local workers share this machine's")
    if not workers:
        return LocalGroup
    from rollstore.collection.workers.processes import ProcessGroup

    return ProcessGroup
