"""Finds out what a run's envs are before any worker joins the dataset, so that a refusal changes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from rollstore.collection import run_record
from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import new_status
from rollstore.collection.fingerprints import describe_env
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.run_record import Record
from rollstore.collection.seeds import Seeds
from rollstore.collection.workers.group import WorkerGroup
from rollstore.collection.workers.messages import WorkerConfig


def in_this_process(
    sources: Sequence[EnvSource], config: WorkerConfig, closing: contextlib.ExitStack
) -> tuple[Record, list[EnvSource]]:
    """The envs' record, and sources that give the same envs to the run: some simulators can be made only once."""
    seeds = Seeds(config.options.seed)
    opened = []
    for number, source in enumerate(sources):
        is_repeat = config.workers > 1 or config.generation > 0
        envs = source.open(number, is_repeat, new_status(), config.options, seeds.others(number, config.generation))
        closing.callback(envs.close)
        opened.append(replace(source, recipe=envs))
    return run_record.of_envs(describe_env(env) for source in opened for env in source.recipe.originals), opened


def in_a_worker(sources: Sequence[EnvSource], config: WorkerConfig, make_group: Callable[..., WorkerGroup]) -> Record:
    """The envs' record, from one worker that stores nothing. A cluster may have no room for all workers at once."""
    source = sources[0]
    if isinstance(source.recipe, list):
        recipes = [recipe for each in sources for recipe in each.recipe]
        source = replace(source, recipe=recipes, count=len(recipes))
    with contextlib.closing(make_group(replace(config, workers=1), [source], Destination())) as group:
        return run_record.of_envs(group.call("describe")[0].spaces.env_kinds)
