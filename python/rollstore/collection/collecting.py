"""`collect`: runs policies until a new dataset is complete."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from rollstore.arguments import whole_number
from rollstore.collection.envs.make import divide, known_id
from rollstore.collection.loop.new_dataset import NewDataset, check_free
from rollstore.collection.options import Engine, Options, RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.resume import EarlierCall, as_json, split_steps
from rollstore.collection.shares import deal_tasks, expected_episodes, first_ids, run_once
from rollstore.collection.stats import summarize
from rollstore.collection.workers import engines
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import Request, WorkerConfig
from rollstore.policies.adapters import as_policy
from rollstore.policies.base import Policy
from rollstore.storage.codecs import Compress, checked, recorded
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import is_dataset, locate, staged, update_metadata
from rollstore.storage.spaces import dtype_name
from rollstore.storage.tasks import TaskLog


def collect(
    env: Any,
    policy: Any,
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    episodes: int | Sequence[int] | None = None,
    tasks: Iterable[Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    compress: Compress = False,
    dtypes: Mapping[str, Any] | None = None,
    progress: bool = True,
    engine: Engine = "local",
    resources: Mapping[str, float] | None = None,
    **rollout: Unpack[RolloutOptions],
) -> Dataset:
    """Run a policy in envs until a quota is met, and return the dataset that this writes.

    Give `steps`, `episodes` or `tasks` as the [quota](collecting.md#quotas). An error or Ctrl-C keeps every step, and
    [`resume=True`](collecting.md#interruptions-and-resume) completes the dataset.

    Args:
        env: An id, a function that makes an env, an env, a vector env, or a list with an entry for each env. See
            [Envs](collecting.md#envs).
        policy: Any [policy](policies.md#accepted-policies), or None for random actions. A list of `(policy, steps)`
            pairs makes a mixed dataset, in which each policy's episodes follow those of the one before.
        path: The dataset's folder.
        steps: Store exactly this many steps. At most one episode per policy and worker is cut.
        episodes: Start exactly this many episodes and finish them all. A list gives each env its own count.
        tasks: One [task](collecting.md#tasks) for each episode, passed as `reset(options=item)`. They are stored as
            `Dataset.tasks`.
        resume: Keep the finished episodes at `path`, and run the missing ones.
        overwrite: Replace the dataset at `path`, once the new one is complete. Other files in its folder stay.
        compress: True for lossless LZ4, an `rs.Jpeg` or an `rs.Video` for images, or a dict of these by key. See
            [Compression](datasets.md#compression).
        dtypes: Narrower dtypes to store fields in, such as `{"obs": "float32"}`.
        progress: Show a progress bar, and then print a summary for each policy.
        engine: "local" runs the workers on this machine, and "ray" on a [Ray cluster](collecting.md#ray).
        resources: What each worker [asks of the Ray cluster](collecting.md#resources).
        **rollout: The rollout options, such as `num_envs`, `workers` and `seed`, which
            [`Collector`](collecting.md#rollstore.Collector) lists.

    Raises:
        FileExistsError: `path` is taken, and neither `resume` nor `overwrite` is set.
        WorkerError: A worker raised, died or hung.
    """
    path = locate(path)
    if resume and overwrite:
        raise ValueError("expected resume or overwrite, got both")
    earlier = EarlierCall(path) if resume and is_dataset(path) else None
    replacing = overwrite and is_dataset(path)
    if earlier is None and not replacing:
        check_free(path, "pass resume=True to complete it, or overwrite=True to replace it")
    if earlier is not None and rollout.get("seed") is None:
        rollout["seed"] = earlier.seed
    if not isinstance(dtypes, Mapping | None):
        raise TypeError(f"dtypes: expected a dict from field names to dtypes, got {dtypes!r:.80}")
    options, by_episode = parse(rollout), episode_quota(episodes)
    policies, by_step = _mix(policy, steps, by_episode, tasks, options.trust)
    make_group = engines.choose(engine, options.workers, resources)
    shares = max(1, options.workers)
    if by_step is not None and tasks is not None:
        if options.workers or engine != "local":
            warnings.warn(
                "with both steps and tasks, collect runs in this process, so that no task is lost", stacklevel=2
            )
        make_group, shares = LocalGroup, 1
    arguments = _recorded(options, by_step, by_episode, tasks is not None, dtypes, compress)
    if earlier is not None:
        earlier.check(arguments, options.seed, known_id(env))
        options, shares = _as_begun(earlier, options, shares), earlier.shares
    arguments["shares"] = shares

    envs = divide(env, options.num_envs, shares, options.env_kwargs)
    total = expected_episodes(by_episode, tasks) if by_step is None else sum(by_step)
    complete = earlier is not None and by_step is None and earlier.has_episodes(total)
    split = [split_steps(quota, shares) for quota in by_step or ()]
    if earlier is not None and by_step is not None:
        found = [earlier.split(number, quota) for number, quota in enumerate(by_step)]
        split, complete = [parts for parts, _ in found], all(there for _, there in found)
    elif earlier is not None and isinstance(by_episode, int):
        by_episode = earlier.id_limit(by_episode)

    rates: list[float] = []
    if not complete:
        config = WorkerConfig(policies, options, shares, once=True, generation=earlier.episodes if earlier else 0)
        log = TaskLog({} if earlier is None else earlier.tasks)
        numbered = None if tasks is None else log.numbered(tasks)
        requests = [
            [
                Request(first_id, split[number][worker] if split else None, by_episode, own_tasks, policy=number)
                for number, first_id in enumerate(first_ids(by_step or (), shares))
            ]
            for worker, own_tasks in enumerate(
                deal_tasks(numbered, by_episode, shares, lazily=make_group is LocalGroup)
            )
        ]
        metadata = {"policies": [{"name": each.name} for each in policies], "seed": options.seed, "collect": arguments}
        if earlier is not None:
            update_metadata(
                path, {"collect": {**earlier.arguments, "steps": by_step, "episodes": arguments["episodes"]}}
            )
        with staged(path, overwrite=True, keep=True) if replacing else contextlib.nullcontext(path) as draft:
            new = NewDataset(Path(draft), metadata, options.info, dtypes, compress, exists=earlier is not None)
            unit = "episode" if by_step is None else "step"
            log.path, store = Path(draft), None if tasks is None else log.store
            try:
                results = run_once(make_group(config, envs, new), requests, "collect", total, progress, unit, store)
                new.create(results[0].spaces)  # For a run without a single step.
            finally:
                log.store(at_once=True)
        side_by_side = np.mean if make_group is LocalGroup else np.sum
        rates = side_by_side([result.rates for result in results], axis=0).tolist()
    data = Dataset(path)
    if progress:
        print(summarize(data, rates=rates, reward_metric=options.reward_metric))
    return data


def _mix(
    policy: Any, steps: Any, episodes: Any, tasks: Any, trust: bool
) -> tuple[tuple[Policy, ...], list[int] | None]:
    """Return the policies, and the steps of each if the quota is of steps."""
    if not isinstance(policy, (list, tuple)):
        check_quota(steps, episodes, tasks)
        return (as_policy(policy, trust=trust),), None if steps is None else [whole_number("steps", steps)]
    if not policy or not all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in policy):
        raise TypeError(f"policy: expected a list of (policy, steps) pairs, got {policy!r}")
    by_step = [whole_number("steps", quota) for _, quota in policy]
    check_quota(sum(by_step), episodes, tasks)
    if steps is not None and steps != sum(by_step):
        raise ValueError(f"steps: expected the sum of the policies' steps, {sum(by_step)}, got {steps}")
    return tuple(as_policy(each, trust=trust) for each, _ in policy), by_step


def _recorded(
    options: Options, steps: Any, episodes: Any, has_tasks: bool, dtypes: Mapping[str, Any] | None, compress: Compress
) -> dict[str, Any]:
    """Return the arguments as the metadata keeps them, for a later `resume` to compare."""
    return {
        "steps": steps,
        "episodes": as_json(episodes),
        "tasks": has_tasks,
        "num_envs": options.num_envs,
        "deterministic": bool(options.deterministic),
        "clip_actions": bool(options.clip_actions),
        "noise": None if options.noise is None else repr(options.noise),
        "env_kwargs": as_json(options.env_kwargs),
        "info": options.info is True or list(options.info or ()),
        "dtypes": {name: dtype_name(f"dtypes[{name!r}]", dtype) for name, dtype in dtypes.items()} if dtypes else None,
        "compress": recorded(checked(compress)),
    }


def _as_begun(earlier: EarlierCall, options: Options, shares: int) -> Options:
    """Fit the options to a dataset whose episodes are already divided into shares."""
    if options.workers and shares != earlier.shares:
        warnings.warn(
            f"workers: this dataset was begun with {earlier.shares}, and is resumed with as many", stacklevel=3
        )
    num_envs = options.num_envs and max(options.num_envs, earlier.shares)
    return dataclasses.replace(options, num_envs=num_envs)
