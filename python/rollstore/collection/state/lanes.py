"""A loop's lanes as the plain values of a state, in which observations and actions are nested as the user has them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.collection.envs.base import Arrived
from rollstore.collection.loop.loop import Loop
from rollstore.collection.seeds import Seeds
from rollstore.storage.block import CUT, NO_OBS, UNKNOWN_START, Columns, Indices


def lanes_of(loop: Loop) -> dict[str, Any]:
    features, held = loop.features, loop.held
    ended_by_env = None
    if held is not None:
        ended_by_env = np.isin(loop.envs.all_lanes, held.lanes[held.rows_marked(CUT)])
    own = {
        "obs": features.newest.state(),
        "frames": None if features.seen is features.newest else features.seen.state(),
        "noise_state": None if features.exploration is None else features.exploration.state,
        "unseeded": loop.schedule.unseeded,
        "turn": loop.schedule.turn,
        "unstored_step": None if held is None else _step_of(loop, held),
        "ended_by_env": ended_by_env,
    }
    return loop.episodes.state() | loop.actor.state() | own


def _step_of(loop: Loop, block: Arrived) -> dict[str, Any]:
    extras = loop.actor.nesting.nest(block.columns)
    step = {key: extras.pop(key) for key in ("action", "reward", "terminated", "truncated")}
    return step | {
        "envs": block.lanes,
        "next_obs": extras.pop("obs"),
        "extras": extras,
        "infos": list(block.infos),
        "no_final_obs": block.rows_marked(NO_OBS),
        "is_random": block.is_random,
        "env_reward": block.env_reward,
    }


def restore_lanes(loop: Loop, state: Mapping[str, Any], seed: int, *, continues: bool) -> None:
    """Unless the output `continues` the open episodes, it gets their rest as episodes of unknown start."""
    features, schedule = loop.features, loop.schedule
    loop.episodes.restore(state)
    loop.actor.restore(state)
    schedule.seeds, schedule.unseeded, schedule.turn = Seeds(seed), state["unseeded"], state["turn"]
    features.newest.restore(state["obs"])
    if features.seen is not features.newest:
        features.seen.restore(state["frames"])
    if features.exploration is not None:
        features.exploration.state = state["noise_state"]
    loop.held = None
    if state["unstored_step"] is not None:
        loop.held = _block_of(loop, state["unstored_step"], state["ended_by_env"])

    loop.output.forget()
    is_open, has_steps = loop.episodes.is_open, loop.episodes.lengths > 0
    # A first row is stored only with the step that follows it.
    lanes = (is_open & ~has_steps).nonzero()[0]
    if len(lanes):
        loop.output.write(_starts_of(loop, lanes, loop.episodes.origins(lanes)))
    lanes = (is_open & has_steps).nonzero()[0]
    if len(lanes) and not continues:
        block = _starts_of(loop, lanes, {"id": loop.episodes.ids[lanes]})
        block.mark(np.ones(len(lanes), np.bool_), UNKNOWN_START)
        loop.output.write(block)


def _starts_of(loop: Loop, lanes: Indices, origins: Columns) -> Arrived:
    newest = loop.features.newest
    columns = newest.columns_of(lanes)
    block = Arrived.of_starts(lanes, {name: columns[name] for name in newest.names}, [{} for _ in lanes])
    block.origins = origins
    return block


def _block_of(loop: Loop, step: Mapping[str, Any], ended_by_env: Any) -> Arrived:
    values = {key: step[key] for key in ("action", "reward", "terminated", "truncated")}
    block = Arrived(step["envs"], {}, step["infos"], is_random=step["is_random"], env_reward=step["env_reward"])
    for key, value in {"obs": step["next_obs"], **values, **step["extras"]}.items():
        block.columns |= loop.actor.nesting.flatten(key, value)
    if step["no_final_obs"] is not None and step["no_final_obs"].any():
        block.mark(step["no_final_obs"], NO_OBS)
    if ended_by_env is not None:
        is_cut = ended_by_env[block.lanes] & ~(step["terminated"] | step["truncated"])
        if is_cut.any():
            block.mark(is_cut, CUT)
    return block
