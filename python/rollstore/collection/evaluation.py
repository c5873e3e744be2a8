"""`evaluate`: measures a policy on episodes of its own, and stores nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium.envs.registration import EnvSpec

from rollstore.collection import engines, quotas
from rollstore.collection.options import RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.progress import ProgressBar
from rollstore.collection.seat import seats
from rollstore.collection.seeds import Seeds
from rollstore.collection.share import Job, Share
from rollstore.collection.stats import Labels, Stats, Tally
from rollstore.extras import require
from rollstore.policies.adapters import as_policy
from rollstore.storage.folder import locate

if TYPE_CHECKING:
    from collections.abc import Mapping

    from typing_extensions import Unpack


def evaluate(
    env: Any,
    policy: Any,
    *,
    episodes: int | Sequence[int] | None = None,
    tasks: Iterable[Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    progress: bool = False,
    engine: engines.EngineName = "local",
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
    run, shares = engines.choose(engine, options.workers, resources), max(1, options.workers)
    if video is not None:
        require("imageio", "video")
        require("imageio_ffmpeg", "video")
        if isinstance(env, (str, EnvSpec)):
            options = dataclasses.replace(options, env_kwargs={"render_mode": "rgb_array", **options.env_kwargs})
    folder = None if video is None else locate(video)
    job = Job((as_policy(policy),), options, Seeds(options.seed, evaluating=True), episodes=quota, video=folder)
    places = seats(env, options, shares)
    with contextlib.closing(
        ProgressBar("evaluate", quotas.expected_episodes(quota, tasks), "episodes", show=progress)
    ) as bar:
        dealt = quotas.deal_tasks(tasks, quota, shares, lazily=run is engines.in_this_process)
        work = [Share(seat, tasks=dealt[seat.number]) for seat in places]
        results = run(job, work, None, create=lambda layout: None, report=bar.report)
    tally = Tally()
    for result in results:
        tally.add(result.tally, among=shares)
    tally.total = time.perf_counter() - began
    return Stats(tally, Labels(options.seed, [job.policies[0].name], options.reward_metric, options.info))
