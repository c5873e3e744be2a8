"""A sampler's place and priorities as plain values, which JSON and `torch.load` both take."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore import _core
from rollstore.arguments import real_number, whole_number
from rollstore.sampling.epochs import worker_info
from rollstore.sampling.options import Spec

_VERSION = 1


class Stream(NamedTuple):
    """Which random numbers are used, and which part of a pass is taken."""

    seed: int
    salt: int
    rank: int
    ranks: int
    workers: int


class Position(NamedTuple):
    """The batches drawn in this pass, the passes finished, and the positions of this pass that are used up."""

    batches: int = 0
    passes: int = 0
    taken: int = 0


def tell(core: _core.Sampler) -> tuple[Stream, Position]:
    stream, position = core.tell()
    return Stream(*stream), Position(*position)


def _order(spec: Spec) -> Any:
    return {"prioritized": {"alpha": spec.alpha}} if spec.order == "prioritized" else spec.order


def save(core: _core.Sampler, spec: Spec, beta: float) -> dict[str, Any]:
    stream, position = tell(core)
    priorities = [
        {"step_id": _encode(ids), "scaled": _encode(scaled), "largest": largest}
        for ids, scaled, largest in core.save_priorities()
    ]
    worker = worker_info()
    place = {"stream": stream._asdict() | {"worker": worker.id if worker else 0}, "position": position._asdict()}
    return {"version": _VERSION, "order": _order(spec), **place, "beta": beta, "priorities": priorities}


def load(core: _core.Sampler, spec: Spec, state: Mapping[str, Any], *, is_copy: bool = False) -> float:
    """Move `core` to a saved state, or raise and leave it as it was. Returns the saved beta."""
    before = tell(core)

    def numbers(name: str, keys: tuple[str, ...]) -> list[int]:
        return [whole_number(f"state: {key}", state[name][key], most=2**64 - 1) for key in keys]

    try:
        if (state["version"], state["order"]) != (_VERSION, _order(spec)):
            got = f"{state['version']} of {state['order']}"
            raise ValueError(f"state: expected version {_VERSION} of {_order(spec)}, got {got}")
        beta = real_number("beta", state["beta"])
        stream, position = Stream(*numbers("stream", Stream._fields)), Position(*numbers("position", Position._fields))
        priorities = [
            (_decode(saved["step_id"], "<u8"), _decode(saved["scaled"], "<f8"), float(saved["largest"]))
            for saved in state["priorities"]
        ]
    except (KeyError, TypeError) as error:
        raise ValueError(f"state: expected a sampler's state_dict(), got {state!r:.80}") from error
    if stream.workers not in (1, getattr(worker_info(), "num_workers", 1)) and not is_copy:
        raise ValueError(
            f"state: it is that of one of {stream.workers} DataLoader workers, and covers only that worker's batches. "
            "Load it with as many workers, or go on with sampler.seek(epoch, batch)"
        )
    core.seek((stream, position))
    try:
        core.load_priorities(priorities)
    except ValueError:
        core.seek(before)
        raise
    return beta


def _encode(array: NDArray[Any]) -> str:
    return base64.b64encode(array.data).decode()


def _decode(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)
