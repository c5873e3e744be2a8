"""Migrates a state of version 1, which is a pickle of the collector's objects as they were named then."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.collection.envs.infos import VectorInfos
from rollstore.collection.state import envs, generators, objects
from rollstore.collection.state.arrays import from_text
from rollstore.collection.state.code import DESCRIPTIONS
from rollstore.collection.state.graph import Stored
from rollstore.collection.state.records import Record, RecordGraph, attributes_of, class_name, loads

_TAGS = ("id", "seed", "policy", "task", "env")
_ENDED = ("length", "terminated", "truncated", "return", "cost", "infos", "env_return", "no_final_obs")
_SUMMARY = ("count", "mean", "std", "low", "high")


def migrate(given: Mapping[str, Any], *, trust: bool) -> dict[str, Any]:
    """Return the same state in version 2."""
    old = loads(from_text(given["pickle"]), trust=trust)
    noise, moment = old["noise"], old["moment"]
    return {
        "version": 2,
        **{name: old[name] for name in ("seed", "spaces", "num_envs", "generation", "turn", "was_running", "tasks")},
        "run": {"noise": None if noise is None else class_name(noise)},
        "next_episode_id": old["next_id"],
        "buffer": moment and dict(zip(("lineage", "heads", "cuts"), moment, strict=True)),
        "noise": _pack({} if noise is None else attributes_of(noise)),
        "attributes": _pack(old["attributes"]),
        "totals": _pack(_totals(attributes_of(old["totals"]))),
        "workers": [_worker(pickled, trust) for pickled in old["workers"]],
    }


def _pack(value: Any) -> Stored:
    return RecordGraph([value]).stored()


def _totals(old: Mapping[str, Any]) -> dict[str, Any]:
    summaries = old.get("summaries")
    return {
        "steps": old["steps"],
        "seconds": {name: old[name] for name in ("total", "env", "policy", "reset")},
        "episodes": [_episodes(*block.arguments) for block in old["ended"]],
        "summaries": summaries
        and {name: dict(zip(_SUMMARY, own.arguments, strict=True)) for name, own in summaries.items()},
    }


def _episodes(tags: Any, *columns: Any) -> dict[str, Any]:
    episodes = dict(zip(_TAGS, tags.T.copy(), strict=True)) | dict(zip(_ENDED, columns, strict=False))
    if isinstance(episodes["infos"], Record):
        episodes["info_columns"] = attributes_of(episodes.pop("infos"))["columns"]
    return episodes


def _worker(pickled: bytes | None, trust: bool) -> dict[str, Any]:
    if pickled is None:
        return {"envs": [], "copy": None, "own": {}}
    copies, loop, actor, of_process = loads(pickled, trust=trust)
    vector = {}
    if isinstance(copies, tuple):
        copies, vector = [copies[0]], _vector(copies[1])
    return {
        "envs": [_wrappers(env) for env in copies],
        "copy": {"objects": RecordGraph(copies, keeps=_is_description).stored(), "generators": {}},
        "own": {},
        "lanes": _pack(_lanes(loop) | _actor(actor)),
        "vector": _pack(vector),
        "generators": {} if of_process is None else _global_generators(*of_process),
    }


def _is_description(holder: Any, name: str, value: Any) -> bool:
    return name in DESCRIPTIONS


def _wrappers(env: Any) -> dict[str, Any]:
    """The innermost layer may be a wrapper too, whose pickle left out its env."""
    layers = envs.chain(env, attributes_of)

    def keeps(holder: Any, name: str, value: Any) -> bool:
        return name in envs.INNER or name in DESCRIPTIONS or any(value is layer for layer in layers)

    inner = [attributes_of(layer) for layer in layers]
    return {
        "classes": [class_name(layer) for layer in layers],
        "num_envs": next((own["num_envs"] for own in inner if "num_envs" in own), None),
        "wrappers": [RecordGraph([layer], keeps=keeps).stored() for layer in layers],
        "inner": [_wrappers(own) for own in envs.inner_envs(env, attributes_of)],
        "remote": _pack({}),
    }


def _lanes(old: Mapping[str, Any]) -> dict[str, Any]:
    episodes = attributes_of(old["open"])
    tags = dict(zip(_TAGS, episodes["tags"].T.copy(), strict=True))
    return {
        "is_open": episodes["is_open"],
        "episode_id": tags["id"],
        **{name: tags[name] for name in ("seed", "policy", "task")},
        "timestep": episodes["lengths"],
        "return": episodes["_returns"],
        "env_return": episodes["_env_returns"],
        "cost": episodes["_costs"],
        "obs": old["_obs"],
        "frames": None if old["frames"] is None else attributes_of(old["frames"])["_stacks"],
        "unseeded": old["_unseeded"],
        "turn": old["_turn"],
        "unstored_step": None if old["held"] is None else _step(attributes_of(old["held"])),
        "ended_by_env": old["_ended_by_env"],
    }


def _step(old: Mapping[str, Any]) -> dict[str, Any]:
    infos = old["infos"]
    if isinstance(infos, Record):
        own = attributes_of(infos)
        infos = VectorInfos(own["_info"], own["_envs"], own["_final"])
    return {**old, "infos": list(infos)}


def _actor(old: Mapping[str, Any]) -> dict[str, Any]:
    seed, stream = old["torch"]
    return {
        "generator": old["rng"],
        "torch_seed": seed,
        "torch_stream": None if stream is None else stream.state,
        "policy_state": old["policy"],
        "noise_state": old["noise"],
        "action_mask": old["masks"],
    }


def _vector(old: Mapping[str, Any]) -> dict[str, Any]:
    autoreset, arrays = attributes_of(old["_state"]), attributes_of(old["arrays"])
    return {
        "autoreset": None if autoreset["_is_guess"] else autoreset["mode"],
        "is_first": autoreset["fresh"],
        "is_last": autoreset["ended"],
        "resets_by_hand": old["_manual"],
        "seeds_episodes": old["seeded"],
        "was_seeded": old["_was_seeded"],
        "action": old["_action"],
        "obs": old["_obs"],
        "info": old["_info"],
        "arrays": arrays["own"],
        "device": arrays["_env_device"],
    }


def _global_generators(python: Any, numpy: Any, torch: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"python": random.Random(), "numpy": np.random.RandomState()}
    found["python"].setstate(python)
    found["numpy"].set_state(numpy)
    if torch is not None:
        found["torch"] = objects.torch().Generator().set_state(torch)
    return {name: generators.state_of(generator) for name, generator in found.items()}
