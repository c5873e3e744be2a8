"""Which peers run which job, and in which configurations. A peer is imported when first needed."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from benches.halves import Halves
from benches.harness import Bench

_NAMES = {
    "cpprb": "cpprb",
    "d3rlpy": "d3rlpy",
    "gymnasium": "Gymnasium",
    "minari": "Minari",
    "numpy": "NumPy",
    "rlox": "rlox",
    "sb3": "SB3",
    "tianshou": "Tianshou",
    "torch": "torch",
    "torchrl": "TorchRL",
}

_ANY_SPACE = "numpy.Columns torch.Columns cpprb.Ring sb3.Ring torchrl.Ring tianshou.Ring"
_IN_PROCESS = "gymnasium.Sync sb3.HandWritten sb3.InProcess torchrl.InProcess tianshou.InProcess minari.Recorded"
# "*2" runs a loop in each of two processes. Those come first, to fork before anything has started a thread.
_COLLECTORS = f"{_IN_PROCESS.replace(' ', '*2 ')}*2 {_IN_PROCESS} torchrl.Workers"
_PACKED = "numpy.Packed torch.Packed"
_JOBS = {
    "alone": "",
    "uniform": f"{_ANY_SPACE} {_PACKED} rlox.Ring rlox.Offline torchrl.Tree",
    "uniform, any space": f"{_ANY_SPACE} torchrl.Tree",
    "prioritized": "rlox.Prioritized cpprb.Prioritized torchrl.Prioritized tianshou.Prioritized",
    "n-step": "numpy.NStep torch.NStep cpprb.NStep sb3.NStep",
    "slices": "numpy.Slices numpy.PackedSlices rlox.Slices torchrl.Slices d3rlpy.Slices",
    "slices, adding": "rlox.Slices torchrl.Slices d3rlpy.Slices",
    "stacks": "numpy.Stacks torch.Stacks cpprb.Stacks tianshou.Stacks",
    "add": "numpy.Columns rlox.Ring cpprb.Ring sb3.Ring torchrl.Ring tianshou.Ring",
    "add vector": "numpy.Vector rlox.Vector cpprb.Ring sb3.Vector torchrl.Vector tianshou.Vector",
    "shared": "cpprb.Shared torchrl.Shared",
    "step": "gymnasium.Sync*2 gymnasium.Sync gymnasium.Async",
    "collect": _COLLECTORS,
    # A process for each env can pay only where a step takes longer than a message.
    "collect, slow envs": f"{_COLLECTORS} sb3.Subprocesses tianshou.Subprocesses",
    "collect one step": "sb3.HandWritten",
}


def build(bench: Bench, job: str, argument: Callable[[], Any]) -> Iterator[tuple[str, Any]]:
    """Each peer's name with each of its stores or loops for a job; those that fail are noted."""
    for entry in _JOBS[job].split():
        module, kind = entry.removesuffix("*2").split(".")
        if bench.wants_peer(name := _NAMES[module]):
            built = None
            with bench.attempt(f"{name} ({job})", "peer"):
                make = getattr(importlib.import_module(f"{__name__}.{module}"), kind)
                built = Halves(make, argument()) if entry.endswith("*2") else make(argument())
            if built is not None:
                yield name, built
