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
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.options import Engine, RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.shares import expected_episodes, run_once, tasks_by_share
from rollstore.collection.stats import Labels, Stats
from rollstore.collection.workers import engines
from rollstore.collection.workers.group import combined
from rollstore.collection.workers.jobs import Evaluate
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import WorkerConfig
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
    """Measure a policy on whole episodes, and return their `Stats`. No steps are stored.

    The policy is deterministic unless you pass `deterministic=False`. The episodes' seeds differ from each other, and
    from those that `collect` uses for the same `seed`.

    Args:
        env: An id, a function that makes an env, an env, a vector env, or a list with an entry for each env. See
            [Envs](collecting.md#envs).
        policy: Any [policy](policies.md#accepted-policies), or None for random actions.
        episodes: Start exactly this many episodes and finish them all. A list gives each env its own count.
        tasks: One [task](collecting.md#tasks) for each episode, passed as `reset(options=item)`.
        video: A folder to write `episode-<id>.mp4` into. It needs `rollstore[video]`, and `render_mode="rgb_array"` on
            an env that is not given by id.
        progress: Show a progress bar.
        engine: "local" runs the workers on this machine, and "ray" on a [Ray cluster](collecting.md#ray).
        resources: What each worker [asks of the Ray cluster](collecting.md#resources).
        **rollout: The rollout options, such as `num_envs`, `workers` and `seed`, which
            [`Collector`](collecting.md#rollstore.Collector) lists.
    """
    began = time.perf_counter()
    if episodes is None and tasks is None:
        raise ValueError("expected a quota: episodes or tasks")
    check_quota(None, episodes, tasks)
    options, quota = parse({"deterministic": True, **rollout}), episode_quota(episodes)
    make_group, shares = engines.choose(engine, options.workers, resources, for_one_job=True), max(1, options.workers)
    if video is not None:
        require("imageio", "video")
        require("imageio_ffmpeg", "video")
        if isinstance(env, (str, EnvSpec)):
            options = dataclasses.replace(options, env_kwargs={"render_mode": "rgb_array", **options.env_kwargs})
    folder = None if video is None else locate(video)
    adapted = as_policy(policy, trust=options.trust)
    config = WorkerConfig((adapted,), options, shares, evaluating=True, video=folder)
    group = make_group(config, divide(env, options.num_envs, shares, options.env_kwargs), Destination())
    numbered = None if tasks is None else enumerate(tasks)
    jobs = [Evaluate(quota, own) for own in tasks_by_share(numbered, quota, shares, is_local=make_group is LocalGroup)]
    run_once(group, jobs, "evaluate", expected_episodes(quota, tasks), progress, "episode")
    counters = combined(group.take_counters())
    counters.total = time.perf_counter() - began
    return Stats(counters, Labels(options.seed, [adapted.name], options.reward_metric, options.info))
