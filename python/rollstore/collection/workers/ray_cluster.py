"""Finds or starts the cluster, and says what a worker asks of it."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import signal
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from rollstore.notices import Notice

# The resources that an actor asks for by an option of their own.
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_NAMES = {option: name for name, option in _OPTIONS.items()}
# For each group that uses a connection of rollstore's own: the handler of SIGTERM from before it.
_USERS: list[Any] = []


def demand(resources: Mapping[str, float] | None) -> dict[str, float]:
    """Check the user's `resources`, and return them under the names of `ray.cluster_resources()`."""
    if not isinstance(resources, Mapping | None):
        raise TypeError(f"resources: expected a dict such as {{'CPU': 2, 'GPU': 0.25}}, got {resources!r}")
    wanted = {"CPU": 1.0}
    for name, amount in (resources or {}).items():
        if not isinstance(name, str) or isinstance(amount, bool) or not isinstance(amount, numbers.Real):
            raise TypeError(f"resources: expected a name and a number, got {name!r}: {amount!r}")
        if not 0 <= float(amount) < math.inf:
            raise ValueError(f"resources: expected an amount of {name} that is finite and not negative, got {amount}")
        wanted[_NAMES.get(name, name)] = float(amount)
    return wanted


def actor_options(wanted: Mapping[str, float]) -> dict[str, Any]:
    """Return the options with which an actor asks for these resources."""
    custom = {name: amount for name, amount in wanted.items() if name not in _OPTIONS}
    return {_OPTIONS[name]: wanted[name] for name in wanted.keys() - custom.keys()} | {"resources": custom}


@contextlib.contextmanager
def connected(wanted: Mapping[str, float], at_once: int) -> Iterator[None]:
    """Use the cluster that the program or RAY_ADDRESS names, or else run one on this machine for a while.

    It should have room for `at_once` workers.
    """
    with contextlib.ExitStack() as stack:
        address = os.environ.get("RAY_ADDRESS") or "local"
        is_ours = bool(_USERS) or not ray.is_initialized()
        may_grow = address != "local" or not is_ours
        if is_ours:
            _USERS.append(_USERS[0] if _USERS else signal.getsignal(signal.SIGTERM))
            stack.callback(_disconnect)
            if len(_USERS) == 1:
                ray.init(address, include_dashboard=None if may_grow else False)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs = [(name, amount) for name, amount in wanted.items() if amount]
        room = sum(min((_room(node, *need) for need in needs), default=at_once) for node in nodes)
        if room < at_once:
            most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in wanted}
            problem = f"resources: expected a node with {dict(wanted)}, but the most that one has is {most}"
            if room:
                problem = f"workers: expected room for {at_once} with {dict(wanted)} each, but there is room for {room}"
            if not may_grow:
                raise ValueError(problem)
            Notice.NO_ROOM_ON_CLUSTER.warn(f"{problem}. The workers wait until such a node joins")
        yield


def _room(node: Mapping[str, float], name: str, amount: float) -> int:
    """A fraction of a GPU must lie within one GPU."""
    units = int(node.get(name, 0)) if name == "GPU" and amount < 1 else 0
    return units * int(1 / amount + 1e-9) if units else int(node.get(name, 0) / amount + 1e-9)


def _disconnect() -> None:
    on_sigterm = _USERS.pop()
    if _USERS:
        return
    ray.shutdown()
    if on_sigterm is not None and signal.getsignal(signal.SIGTERM) != on_sigterm:  # ray.init replaces it for good.
        signal.signal(signal.SIGTERM, on_sigterm)
