"""`evaluate`: measures a policy on episodes of its own, and stores nothing."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec
from typing_extensions import Unpack

from rollstore.collection.envs.make import divide
from rollstore.collection.options import Engine, RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.shares import deal_tasks, expected_episodes, run_once
from rollstore.collection.stats import Labels, Stats
from rollstore.collection.workers import engines
from rollstore.collection.workers.group import combined
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import Request, WorkerConfig
from rollstore.extras import require
from rollstore.policies.adapters import as_policy
from rollstore.storage.folder import locate


def evaluate(
    env: Any,
    policy: Any,
    *,
    episodes: int | Sequence[int] | None = None,
    tasks: Iterable[Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    progress: bool = False,
    engine: Engine = "local",
    resources: Mapping[str, float] | None = None,
    **rollout: Unpack[RolloutOptions],
) -> Stats:
    """Run whole episodes, each with a seed of its own that `collect` never uses, and return their `Stats`.

    Args:
        env: As for `collect`.
        policy: As for `collect`, but a single one.
        episodes: Start exactly this many episodes and finish them all. A list gives each env its own count.
        tasks: Each item is passed once, as ``reset(options=item)``. The ``task`` column gives its position.
        video: A folder for ``episode-<id>.mp4``. An env that is not given by id needs ``render_mode="rgb_array"``.
        progress: Show a progress bar.
        engine: Where the workers run: on this machine, or on a Ray cluster.
        resources: What each worker asks of the Ray cluster.
        **rollout: The options that `Collector` describes. Here `deterministic` is true unless it is given.
    """
    began = time.perf_counter()
    if episodes is None and tasks is None:
        raise ValueError("expected a quota: episodes or tasks")
    check_quota(None, episodes, tasks)
    options, quota = parse({"deterministic": True, **rollout}), episode_quota(episodes)
    make_group, shares = engines.choose(engine, options.workers, resources), max(1, options.workers)
    if video is not None:
        require("imageio", "video")
        require("imageio_ffmpeg", "video")
        if isinstance(env, (str, EnvSpec)):
            options = dataclasses.replace(options, env_kwargs={"render_mode": "rgb_array", **options.env_kwargs})
    folder = None if video is None else locate(video)
    config = WorkerConfig((as_policy(policy),), options, shares, once=True, evaluating=True, video=folder)
    group = make_group(config, divide(env, options.num_envs, shares, options.env_kwargs), None)
    dealt = deal_tasks(None if tasks is None else enumerate(tasks), quota, shares, lazily=make_group is LocalGroup)
    requests = [[Request(episodes=quota, tasks=own)] for own in dealt]
    run_once(group, requests, "evaluate", expected_episodes(quota, tasks), progress, "episode")
    counters = combined(group.take_counters())
    counters.total = time.perf_counter() - began
    return Stats(counters, Labels(options.seed, [config.policies[0].name], options.reward_metric, options.info))
