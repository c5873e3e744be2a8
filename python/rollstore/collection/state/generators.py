"""The states of Python's, NumPy's and torch's random generators, as plain values."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.collection.state import objects
from rollstore.collection.state.arrays import from_text, to_text

_ALGORITHMS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def state_of(generator: Any) -> dict[str, Any]:
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return {"library": "python", "state": [version, list(words), gauss]}
    if isinstance(generator, np.random.RandomState):
        return {"library": "numpy legacy", "state": objects.plain(generator.get_state(legacy=False))}
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        return {
            "library": "numpy",
            "state": objects.plain(bits.state),
            "seed": objects.plain(getattr(bits._seed_seq, "state", None)),
        }
    state = to_text(generator.get_state().numpy().tobytes())
    return {"library": "torch", "state": state, "device": str(generator.device)}


def set_state(generator: Any, saved: Mapping[str, Any]) -> None:
    state = saved["state"]
    if saved["library"] == "python":
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif saved["library"] == "numpy legacy":
        generator.set_state(state)
    elif saved["library"] == "numpy":
        generator.bit_generator.state = state
    else:
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(from_text(state), np.uint8).copy()))


def rebuild(saved: Mapping[str, Any]) -> Any:
    generator: Any
    if saved["library"] == "python":
        generator = random.Random()
    elif saved["library"] == "torch":
        generator = objects.torch().Generator(saved["device"])
    else:
        algorithm = saved["state"]["bit_generator"]
        if algorithm not in _ALGORITHMS:
            raise ValueError(f"expected a generator of {_ALGORITHMS}, got {algorithm!r}")
        bits = getattr(np.random, algorithm)(np.random.SeedSequence(**saved.get("seed") or {}))
        generator = np.random.Generator(bits) if saved["library"] == "numpy" else np.random.RandomState(bits)
    set_state(generator, saved)
    return generator


def of_process() -> dict[str, Any]:
    """The generators behind `random.random`, `np.random.random` and `torch.rand`."""
    found = {"python": vars(random)["_inst"], "numpy": vars(np.random.mtrand)["_rand"]}
    if "torch" in sys.modules:
        found["torch"] = sys.modules["torch"].default_generator
    return found


def global_states() -> dict[str, Any]:
    return {name: state_of(generator) for name, generator in of_process().items()}


def set_global_states(states: Mapping[str, Any]) -> None:
    if "torch" in states:
        objects.torch()
    for name, state in states.items():
        set_state(of_process()[name], state)
