"""The envs in a state: a copy of them all if they can go on, and in any case what their wrappers have gathered."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.utils import EzPickle

from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.families import family_of
from rollstore.collection.envs.families.sb3 import Sb3Envs
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.state import generators, objects
from rollstore.collection.state.code import GLOBAL, Code, is_description
from rollstore.collection.state.errors import CannotRebuild, Inexact, OtherRun
from rollstore.collection.state.graph import KEEP, Graph, Stored, is_node, leading_to
from rollstore.collection.state.rebuilding import Rebuilder, pack, unpack
from rollstore.collection.state.trial import try_copies
from rollstore.storage.block import Indices
from rollstore.storage.metadata import is_secret

Commit = Callable[[], object]
Attributes = Callable[[Any], Mapping[str, Any]]
INNER = ("env", "venv", "aec_env")
_PASSIVE = ("PassiveEnvChecker", "OrderEnforcing")
_STATISTICS = ("obs_rms", "return_rms")


def chain(env: Any, attributes: Attributes = objects.attributes_of) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    layers = [env]
    while True:
        own = attributes(layers[-1])
        inner = next((own[name] for name in INNER if own.get(name) is not None), None)
        if inner is None or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def inner_envs(env: Any, attributes: Attributes = objects.attributes_of) -> list[Any]:
    """The single envs that a vector env steps in this process."""
    found = attributes(chain(env, attributes)[-1]).get("envs")
    return found if type(found) is list else []


def _is_kept(code: Code, holder: Any, name: str, value: Any) -> bool:
    """The paths and the secrets with which an env was made stay as the loading program gives them."""
    if isinstance(value, str | os.PathLike) and name not in code.assigned:
        is_path = isinstance(value, os.PathLike) or os.path.isabs(value)
        if is_path or is_secret(name, value):
            return objects.is_env(holder)
    return is_description(holder, name, value)


def _graph_of(roots: Sequence[Any], code: Code) -> Graph:
    return Graph(roots, names=code.names(), keeps=functools.partial(_is_kept, code))


def save_copy(envs: Envs, open_envs: Indices, code: Code) -> dict[str, Any]:
    """The envs' attributes, once copies with them have passed the trial. Raises `Inexact` otherwise."""
    if not envs.originals:
        raise Inexact("the envs are hidden behind an adapter")
    if code.escapes:
        raise Inexact(f"an env may reach outside itself: {code.escapes[0]}")
    graph = _graph_of(envs.originals, code)
    stored = graph.stored()
    if graph.gaps:
        raise Inexact(f"an env holds a {graph.gaps[0]}, which cannot be copied")
    try:
        drawn_from = try_copies(envs, open_envs, graph, stored, code)
    except Inexact:
        raise
    except Exception as error:  # What is pickled may raise anything when it is loaded.
        raise Inexact(f"copying the envs failed with {error!r:.200}") from error
    states = {name: state for name, state in generators.global_states().items() if name in drawn_from}
    return {"objects": stored, "generators": states}


def load_copy(envs: Envs, saved: Mapping[str, Any], code: Code, *, trust: bool) -> Commit:
    """Return what puts the saved attributes into the live envs."""
    if code.escapes:
        raise CannotRebuild(f"state: an env may reach outside what it holds: {code.escapes[0]}")
    rebuilder = Rebuilder(saved["objects"], _graph_of(envs.originals, code), code, reuse="own", trust=trust)
    if [id(env) for env in rebuilder.roots] != [id(env) for env in envs.originals]:
        raise CannotRebuild("state: its envs are not those of this collector")
    for env in filter(objects.is_env, rebuilder.lacking):
        if getattr(type(env), "__setstate__", EzPickle.__setstate__) is not EzPickle.__setstate__:
            raise CannotRebuild(f"state: it lacks what the pickle of a {type(env).__name__} leaves out")
    for state in saved["generators"].values():
        generators.rebuild(state)

    def commit() -> None:
        rebuilder.commit()
        generators.set_global_states(saved["generators"])

    return commit


def save_wrappers(env: Any, code: Code) -> dict[str, Any]:
    """The classes of an env's layers, and those of each wrapper's own attributes that can be stored."""
    layers = chain(env)
    return {
        "classes": [type(layer).__name__ for layer in layers],
        "num_envs": _size(env),
        "wrappers": [_stored_wrapper(layer, code) for layer in layers[:-1]],
        "inner": [save_wrappers(inner, code) for inner in inner_envs(env)],
        "remote": pack(_remote_statistics(layers[-1])),
    }


def _stored_wrapper(wrapper: Any, code: Code) -> Stored | None:
    if objects.package_of(wrapper) == "rollstore":  # A `Recorder` belongs with the dataset that it writes.
        return None
    graph = _wrapper_graph(wrapper, code)
    stored = graph.stored()
    if not graph.gaps:
        return stored
    live = {number for number, node in enumerate(stored["nodes"]) if node["kind"] == "live"}
    broken = leading_to(live, stored["nodes"])
    parts = stored["nodes"][1].get("parts", {})
    return _only(stored, [name for name, value in parts.items() if not is_node(value) or value[0] not in broken])


def _size(env: Any) -> int | None:
    family = family_of(env)
    return family.count_envs(env) if issubclass(family, VectorEnvs) else None


def _wrapper_graph(wrapper: Any, code: Code) -> Graph:
    others = {id(layer): f"{GLOBAL}layer {depth}" for depth, layer in enumerate(chain(wrapper)[1:])}

    def keeps(holder: Any, name: str, value: Any) -> bool:
        return id(value) in others or _is_kept(code, holder, name, value)

    return Graph([wrapper], names=code.names() | others, keeps=keeps)


def check_classes(env: Any, saved: Mapping[str, Any]) -> None:
    """Raise unless the env has the layers that the saved one had."""
    found, expected = [type(layer).__name__ for layer in chain(env)], saved["classes"]
    behaving, behaved = ([name for name in names if name not in _PASSIVE] for names in (found, expected))
    # A wrapper's pickle may have left out its env, and an env may make an inner one when it is reset.
    if any(own != then for own, then in zip(behaving, behaved, strict=False)):
        raise OtherRun(f"env: expected the classes {behaved}, with which this state was saved, got {behaving}")
    for inner, own in zip(inner_envs(env), saved["inner"], strict=False):
        check_classes(inner, own)


def check_all_layers(env: Any, saved: Mapping[str, Any]) -> None:
    """Raise unless the state has a copy of each of the env's layers."""
    found = [type(layer).__name__ for layer in chain(env)]
    if found != saved["classes"][: len(found)]:
        raise CannotRebuild(f"state: it has copies of {saved['classes']}, and the envs are {found}")
    for inner, own in zip(inner_envs(env), saved["inner"], strict=False):
        check_all_layers(inner, own)


def load_wrappers(env: Any, saved: Mapping[str, Any], code: Code, *, trust: bool) -> list[Commit]:
    """Return what gives the wrappers their saved attributes, for an env that is reset before its next step."""
    layers, commits = chain(env), list[Commit]()
    waiting = list(zip(saved["classes"], saved["wrappers"], strict=False))
    for layer in layers[:-1]:
        position = next((at for at, (name, _) in enumerate(waiting) if name == type(layer).__name__), None)
        stored = None if position is None else waiting.pop(position)[1]
        if stored is None:
            continue
        graph = _wrapper_graph(layer, code)
        if saved["num_envs"] != _size(env):
            stored = _only_statistics(stored)
        stored = _without_flags(stored)
        try:
            commits.append(Rebuilder(stored, graph, code, reuse="own", trust=trust).commit)
        except CannotRebuild:
            commits.append(Rebuilder(_only_statistics(stored), graph, code, reuse="own", trust=trust).commit)
    for inner, own in zip(inner_envs(env), saved["inner"], strict=False):
        commits += load_wrappers(inner, own, code, trust=trust)
    statistics = unpack(saved["remote"], trust=trust, like=[_remote_statistics(layers[-1])])
    return [*commits, functools.partial(_set_remote_statistics, layers[-1], statistics)]


def _without_flags(stored: Stored) -> Stored:
    """A wrapper's flags tell where the env inside it is, as whether its next reset is only for a lost life."""
    parts = stored["nodes"][1].get("parts", {})
    return _only(stored, [name for name, value in parts.items() if type(value) is not bool])


def _only_statistics(stored: Stored) -> Stored:
    """A wrapper's other attributes may have a row for each env."""
    return _only(stored, [name for name in stored["nodes"][1].get("parts", {}) if name.endswith("_rms")])


def _only(stored: Stored, names: Collection[str]) -> Stored:
    """A stored wrapper that leaves all other attributes as they are."""
    root, wrapper, *rest = stored["nodes"]
    parts = {name: value if name in names else KEEP for name, value in wrapper.get("parts", {}).items()}
    return stored | {"nodes": [root, wrapper | {"parts": parts}, *rest]}


def _call_remote(env: Any, method: str, name: str) -> list[Any]:
    """Call a method of the envs that a vector env keeps in other processes. Empty for any other env."""
    if isinstance(env, gymnasium.vector.AsyncVectorEnv) and hasattr(gymnasium.Env, "has_wrapper_attr"):
        return list(env.call(method, name))
    if type(env).__name__ == "SubprocVecEnv" and hasattr(gymnasium.Env, "has_wrapper_attr"):
        return list(env.env_method(method, name))
    return []


def _remote_statistics(env: Any) -> dict[str, list[Any]]:
    """The running statistics of the normalizing wrappers in those processes."""
    found = {}
    for name in _STATISTICS:
        has_it = _call_remote(env, "has_wrapper_attr", name)
        if has_it and all(has_it):
            found[name] = _call_remote(env, "get_wrapper_attr", name)
    return found


def _set_remote_statistics(env: Any, saved: Mapping[str, list[Any]]) -> None:
    for name, now in _remote_statistics(env).items():
        values = saved.get(name, [])[: len(now)]
        if Sb3Envs.recognises(env):
            for number, value in enumerate(values):
                env.env_method("set_wrapper_attr", name, value, indices=number)
        else:
            env.set_attr(name, values + now[len(values) :])
