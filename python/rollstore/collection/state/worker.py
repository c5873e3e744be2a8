"""One worker's part of a state.

| key | holds |
|---|---|
| `envs` | for each env object, the classes of its layers and its wrappers' attributes |
| `copy` | the envs' attributes, or None if their episodes cannot go on |
| `lanes` | with a copy: for each lane its open episode, and what the policy and the noise remember of it |
| `vector` | with a copy of a vector env: where each of its envs is in an episode |
| `generators` | those of the worker's process, if it has one |
| `own` | what the worker's policy and hooks hold that the collector's do not |
| `inexact_because` | why one of these is not whole, or None |
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollstore.collection.envs.status import FIRST_ENV
from rollstore.collection.loop.loop import Loop
from rollstore.collection.state import envs, generators, objects
from rollstore.collection.state.arrays import Node
from rollstore.collection.state.changes import keep_only_changes, outline
from rollstore.collection.state.code import Code
from rollstore.collection.state.envs import Commit
from rollstore.collection.state.errors import CannotRebuild, Inexact, OtherRun, reading
from rollstore.collection.state.graph import Graph, Stored, are_alike
from rollstore.collection.state.lanes import lanes_of, restore_lanes
from rollstore.collection.state.rebuilding import Rebuilder, pack, unpack
from rollstore.interrupts import deferred
from rollstore.policies.adapters import FunctionPolicy, is_module
from rollstore.policies.agents import AgentPolicies


class Loading(NamedTuple):
    """What a worker is to take from a state.

    Attributes:
        saved: A worker's part, perhaps with the `envs` of several.
        attributes: What `set_attr` has set, whose classes and functions the envs may hold.
        goes_on: The open episodes go on. Otherwise the envs are new, and only their wrappers are restored.
        output_has_them: The output has the open episodes as they were.
    """

    saved: Mapping[str, Any]
    seed: int
    attributes: Mapping[str, Any]
    trust: bool
    goes_on: bool
    output_has_them: bool = False


def outlines(policy: Any, preprocess: Any, on_step: Any) -> dict[str, list[Node]]:
    """What a worker compares its policy and hooks with, to find what is its own."""
    settings = {"policy": policy, "preprocess": preprocess, "on_step": on_step}
    return {name: outline(_own_graph(setting), weights=False) for name, setting in settings.items()}


def save(loop: Loop, originals: Mapping[str, list[Node]] | None) -> dict[str, Any]:
    """`originals` are the `outlines` of the collector's policy and hooks, if the worker has a process of its own."""
    code = Code(loop.envs.originals)
    wrappers = [envs.save_wrappers(env, code) for env in loop.envs.originals]
    saved: dict[str, Any] = {"envs": wrappers, "copy": None, "own": {}, "inexact_because": None}
    try:
        saved["copy"] = envs.save_copy(loop.envs, loop.episodes.open_lanes(), code)
    except Inexact as reason:
        saved["inexact_because"] = str(reason)
    else:
        saved["lanes"] = pack(lanes_of(loop))
        saved["vector"] = pack(loop.envs.state())
        saved["generators"] = {} if originals is None else generators.global_states()
    for name, original in (originals or {}).items():
        graph = _own_graph(_settings(loop)[name])
        if keep_only_changes(graph, original):
            saved["own"][name] = graph.stored()
        if graph.gaps:
            saved["inexact_because"] = f"a worker's {name} holds a {graph.gaps[0]}, which cannot be copied"
    return saved


def unpack_beside_envs(loop: Loop, stored: Stored) -> Any:
    """A value that may have the classes of the envs, such as one from `set_attr`. None if these are not enough."""
    try:
        with reading("one that is damaged"):
            return unpack(stored, trust=False, like=loop.envs.originals)
    except ValueError:
        return None


def check(loop: Loop, loading: Loading) -> None:
    """Raise a `ValueError` if the worker cannot `load` this. Nothing changes."""
    _prepare(loop, loading)


def load(loop: Loop, loading: Loading, *, has_process: bool) -> None:
    if loading.goes_on:  # New envs have these already.
        for name, value in loading.attributes.items():
            with contextlib.suppress(AttributeError):  # One that an env gets when it is reset comes with the copy.
                loop.envs.set_attr(name, value)
    commits = _prepare(loop, loading)
    with deferred():
        for commit in commits:
            commit()
        if has_process and loading.goes_on:
            generators.set_global_states(loading.saved["generators"])


def _prepare(loop: Loop, loading: Loading) -> list[Commit]:
    saved, trust, originals = loading.saved, loading.trust, loop.envs.originals
    held = [*originals, *loading.attributes.values()]
    code = Code(held)
    with reading("one that is damaged"):
        first = 0 if loading.goes_on else loop.envs.status[FIRST_ENV] * len(originals) // loop.envs.num_envs
        pairs = list(zip(originals, saved["envs"][first:], strict=False))
        for env, own in pairs:
            envs.check_classes(env, own)
        commits = [_load_own(name, _settings(loop)[name], stored, trust) for name, stored in saved["own"].items()]
        if not loading.goes_on:
            for env, own in pairs:
                commits += envs.load_wrappers(env, own, code, trust=trust)
            return commits
        for env, own in pairs:
            envs.check_all_layers(env, own)
        commits.append(envs.load_copy(loop.envs, saved["copy"], code, trust=trust))
        like = [*held, loop.actor.state()["policy_state"]]
        lanes, vector = (unpack(saved[key], trust=trust, like=like) for key in ("lanes", "vector"))
        _check_lanes(loop, lanes, vector)
        for state in saved["generators"].values():
            generators.rebuild(state)
    return [
        *commits,
        functools.partial(loop.envs.restore, vector),
        functools.partial(restore_lanes, loop, lanes, loading.seed, continues=loading.output_has_them),
    ]


def _check_lanes(loop: Loop, lanes: Mapping[str, Any], vector: Mapping[str, Any]) -> None:
    own = lanes_of(loop)
    if own.keys() - lanes.keys() or loop.envs.state().keys() - vector.keys():
        raise KeyError("a part of its lanes is missing")
    if len(lanes["is_open"]) != loop.envs.num_envs:
        raise CannotRebuild(f"state: a worker had {len(lanes['is_open'])} envs, and has {loop.envs.num_envs}")
    for name in loop.episodes.state():
        if lanes[name] is not None and own[name] is not None and len(lanes[name]) != len(own[name]):
            raise ValueError(f"its lanes' {name} has {len(lanes[name])} rows")
    if (lanes["unseeded"] is None) != (own["unseeded"] is None):
        raise OtherRun(f"seed_episodes: expected {lanes['unseeded'] is None}, with which this state was saved")
    if (lanes["policy_state"] is None) != (own["policy_state"] is None):
        raise OtherRun("policy: expected one that has a recurrent state exactly if the saved one had")


def _settings(loop: Loop) -> dict[str, Any]:
    hooks = {"preprocess": loop.features.preprocess, "on_step": loop.features.on_step}
    return {"policy": loop.actor.policy} | {name: hook and hook.function for name, hook in hooks.items()}


def _users_objects(setting: Any) -> Sequence[Any]:
    """What the user passed, without the adapters around it."""
    if isinstance(setting, AgentPolicies):
        return [own for policy in setting.policies.values() for own in _users_objects(policy)]
    if isinstance(setting, FunctionPolicy):
        return [setting.function]
    if type(setting).__module__.startswith("rollstore."):
        return [value for _, value in sorted(vars(setting).items()) if is_module(value)]
    return [setting]


def _own_graph(setting: Any) -> Graph:
    return Graph(_users_objects(setting), keeps=_is_machinery, with_globals=True)


def _is_machinery(holder: Any, name: str, value: Any) -> bool:
    """A module's hooks, compiled code and optimizer differ in each copy, and acting changes none of them."""
    if not is_module(holder) or name in ("_modules", "_buffers", "_parameters"):
        return False
    return "hook" in name or objects.package_of(holder) in ("torch", "stable_baselines3", "sb3_contrib")


def _load_own(name: str, setting: Any, stored: Mapping[str, Any], trust: bool) -> Commit:
    live, nodes = _own_graph(setting), stored["nodes"]
    expected, found = ([each[root[0]] for root in each[0]["items"] if root] for each in (nodes, live.nodes))
    is_alike = all(any(are_alike(node, other) for other in found) for node in expected)
    try:
        if not is_alike:
            raise CannotRebuild("it is of another class")
        return Rebuilder(dict(stored), live, Code(_users_objects(setting)), reuse="all", trust=trust).commit
    except CannotRebuild as error:
        classes = [node.get("class", node["kind"]) for node in expected]
        raise OtherRun(
            f"{name}: expected one like {classes}, whose own state in the workers is a part of this state, got "
            f"{setting!r:.80}. Load the state into a collector with that {name}, and change it afterwards"
        ) from error
