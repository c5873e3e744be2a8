"""Finds or starts the cluster, and says what a worker asks of it."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import signal
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import ray

# The resources that a task asks for by an option of their own.
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_NAMES = {option: name for name, option in _OPTIONS.items()}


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


def task_options(wanted: Mapping[str, float]) -> dict[str, Any]:
    """Return the options with which a task asks for these resources."""
    custom = {name: amount for name, amount in wanted.items() if name not in _OPTIONS}
    return {_OPTIONS[name]: wanted[name] for name in wanted.keys() - custom.keys()} | {"resources": custom}


@contextlib.contextmanager
def connected(wanted: Mapping[str, float]) -> Iterator[None]:
    """Use the cluster that the program or RAY_ADDRESS names, or else run one on this machine for a while."""
    with contextlib.ExitStack() as stack:
        may_grow = True
        if not ray.is_initialized():
            address = os.environ.get("RAY_ADDRESS") or "local"
            may_grow = address != "local"
            stack.callback(_disconnect, signal.getsignal(signal.SIGTERM))
            ray.init(address, include_dashboard=None if may_grow else False)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(all(node.get(name, 0) >= amount for name, amount in wanted.items()) for node in nodes):
            most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in wanted}
            problem = f"resources: expected a node with {dict(wanted)}, but the most that one has is {most}"
            if not may_grow:
                raise ValueError(problem)
            warnings.warn(f"{problem}. The workers wait until such a node joins", stacklevel=5)
        yield


def _disconnect(on_sigterm: Any) -> None:
    ray.shutdown()
    if on_sigterm is not None and signal.getsignal(signal.SIGTERM) != on_sigterm:  # ray.init replaces it for good.
        signal.signal(signal.SIGTERM, on_sigterm)
