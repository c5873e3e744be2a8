"""`collect`: runs policies until a new dataset is complete."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from rollstore.arguments import whole_number
from rollstore.collection import run_record, survey
from rollstore.collection.envs.make import divide
from rollstore.collection.loop.new_dataset import NewDataset, check_free
from rollstore.collection.loop.quotas import Task
from rollstore.collection.options import Engine, Options, RolloutOptions, check_quota, episode_quota, parse
from rollstore.collection.resume import EarlierCall, assumed_arguments, split_steps
from rollstore.collection.run_record import Record
from rollstore.collection.shares import expected_episodes, first_ids, run_once, tasks_by_share
from rollstore.collection.stats import summarize
from rollstore.collection.workers import engines
from rollstore.collection.workers.local import LocalGroup
from rollstore.collection.workers.messages import WorkerConfig
from rollstore.collection.workers.share_job import FillShare, PolicyPart
from rollstore.notices import Notice
from rollstore.policies.adapters import as_policy
from rollstore.policies.base import Policy
from rollstore.storage.codecs import Compress, checked, recorded
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import check_no_unfinished_overwrite, is_dataset, locate, staged, update_metadata
from rollstore.storage.metadata import publishable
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
    assume_same: str | Iterable[str] = (),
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
        resume: Keep the finished episodes at `path`, and run the missing ones. A call that is not the same run, with
            the same env, policies, tasks, seed and options, is refused.
        assume_same: With `resume`, those of "env", "policy", "noise", "preprocess" and "tasks" that are the same in
            effect although they differ from the record, as after a bug was fixed or a file was moved.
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
    assumed = assumed_arguments(assume_same)
    if assumed and not resume:
        raise ValueError("assume_same: expected resume=True, without which nothing is compared")
    if resume:
        check_no_unfinished_overwrite(path)
    earlier = EarlierCall(path, assumed) if resume and is_dataset(path) else None
    replacing = overwrite and is_dataset(path)
    if earlier is None and not replacing:
        check_free(path, "pass resume=True to complete it, or overwrite=True to replace it")
    if earlier is not None and rollout.get("seed") is None:
        rollout["seed"] = earlier.seed
    if not isinstance(dtypes, Mapping | None):
        raise TypeError(f"dtypes: expected a dict from field names to dtypes, got {dtypes!r:.80}")
    options, by_episode = parse(rollout), episode_quota(episodes)
    policies, by_step = _mix(policy, steps, by_episode, tasks, options.trust)
    make_group = engines.choose(engine, options.workers, resources, for_one_job=True)
    shares = max(1, options.workers)
    if by_step is not None and tasks is not None:
        if options.workers or engine != "local":
            Notice.TASKS_IN_THIS_PROCESS.warn(
                "with both steps and tasks, collect runs in this process, so that no task is lost"
            )
        make_group, shares = LocalGroup, 1
    record = _record(policies, options, by_step, by_episode, tasks is not None, dtypes, compress)
    if earlier is not None:
        earlier.check(record)
        options, shares = _as_begun(earlier, options, shares), earlier.shares
        if tasks is not None:
            tasks = earlier.checked_tasks(tasks)
    record["shares"] = shares

    envs = divide(env, options.num_envs, shares, options.env_kwargs)
    total = expected_episodes(by_episode, tasks) if by_step is None else sum(by_step)
    complete = earlier is not None and by_step is None and earlier.has_episodes(total)
    split = [split_steps(quota, shares) for quota in by_step or ()]
    if earlier is not None and by_step is not None:
        found = [earlier.split(number, quota) for number, quota in enumerate(by_step)]
        split, complete = [parts for parts, _ in found], all(there for _, there in found)
    elif earlier is not None and isinstance(by_episode, int):
        by_episode = earlier.id_limit(by_episode)

    config = WorkerConfig(
        policies, options, shares, reports_episodes=False, generation=earlier.episodes if earlier else 0
    )
    rates: list[float] = []
    with contextlib.ExitStack() as stack:
        # A new dataset learns of its envs from the first step, unless other workers may have other envs.
        if earlier is not None or (shares > 1 and isinstance(envs[0].recipe, list)):
            if make_group is LocalGroup:
                found_envs, envs = survey.in_this_process(envs, config, stack)
            else:
                found_envs = survey.in_a_worker(envs, config, make_group)
            record |= found_envs
            if earlier is not None:
                earlier.check_envs(found_envs)
        if not complete:
            log = TaskLog({} if earlier is None else earlier.tasks)
            numbered = None if tasks is None else log.numbered(tasks)
            dealt = tasks_by_share(numbered, by_episode, shares, is_local=make_group is LocalGroup)
            jobs = _jobs(by_step, split, by_episode, dealt)
            if earlier is not None:
                update_metadata(path, {"collect": earlier.continued(record)})
            draft = path
            if replacing:
                draft = stack.enter_context(staged(path, overwrite=True, keep=True))
            metadata = {"policies": [{"name": each.name} for each in policies], "seed": options.seed, "collect": record}
            new = NewDataset(draft, metadata, options.stored_info, dtypes, compress, exists=earlier is not None)
            unit = "episode" if by_step is None else "step"
            log.path, store = draft, None if tasks is None else log.store
            try:
                results = run_once(make_group(config, envs, new), jobs, "collect", total, progress, unit, store)
                new.create(results[0].spaces)  # For a run without a single step.
            finally:
                log.store(at_once=True)
            side_by_side = np.mean if make_group is LocalGroup else np.sum
            rates = side_by_side([result.result for result in results], axis=0).tolist()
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


def _jobs(
    by_step: list[int] | None,
    split: Sequence[Sequence[int]],
    by_episode: int | tuple[int, ...] | None,
    dealt: Sequence[Iterable[Task] | None],
) -> list[FillShare]:
    """Return each share's job. `split` has each policy's steps by share, and `dealt` the tasks."""
    jobs = []
    for share, tasks in enumerate(dealt):
        parts = []
        for policy, first_id in enumerate(first_ids(by_step or (), len(dealt))):
            parts.append(PolicyPart(first_id, split[policy][share] if split else None))
        jobs.append(FillShare(parts, by_episode, tasks))
    return jobs


def _record(
    policies: Sequence[Policy],
    options: Options,
    steps: list[int] | None,
    episodes: int | tuple[int, ...] | None,
    has_tasks: bool,
    dtypes: Mapping[str, Any] | None,
    compress: Compress,
) -> Record:
    """Return the run as the metadata keeps it, for a later `resume` to compare. Only the envs are still to come."""
    quota = {
        "steps": steps,
        "episodes": list(episodes) if isinstance(episodes, tuple) else episodes,
        "tasks": has_tasks,
        "num_envs": options.num_envs,
    }
    storage = {
        "info": options.info is True or list(options.info or ()),
        "dtypes": {name: dtype_name(f"dtypes[{name!r}]", dtype) for name, dtype in dtypes.items()} if dtypes else None,
        "compress": recorded(checked(compress)),
    }
    return {**quota, **run_record.of_options(options), **run_record.of_policies(policies), **publishable(storage)}


def _as_begun(earlier: EarlierCall, options: Options, shares: int) -> Options:
    """Fit the options to a dataset whose episodes are already divided into shares."""
    if options.workers and shares != earlier.shares:
        Notice.WORKERS_AS_BEGUN.warn(
            f"workers: this dataset was begun with {earlier.shares}, and is resumed with as many"
        )
    num_envs = options.num_envs and max(options.num_envs, earlier.shares)
    return dataclasses.replace(options, num_envs=num_envs)
