"""A sampler's place and priorities as plain values, which JSON and `torch.load` both take."""

import base64
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstore import _core
from rollstore.arguments import real_number, whole_number
from rollstore.sampling.epochs import worker_info
from rollstore.sampling.options import Options, Source
from rollstore.sampling.orders import Prioritized
from rollstore.sampling.record import Record, is_written
from rollstore.storage.buffer import ReplayBuffer

_VERSION = 1
# A source's own ids of its steps, their priorities to the power of alpha, and the largest of those so far.
_Priorities = tuple[NDArray[np.uint64], NDArray[np.float64], float]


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


Place = tuple[Stream, Position]


def tell(core: _core.Sampler) -> Place:
    stream, position = core.tell()
    return Stream(*stream), Position(*position)


class States:
    """Saves and loads the states of one sampler."""

    def __init__(self, core: _core.Sampler, sources: Sequence[Source], options: Options) -> None:
        self._core, self._sources, self._record = core, sources, Record(sources, options, core)
        self._has_buffer = any(isinstance(source, ReplayBuffer) for source in sources)
        self._order: Any = options.order
        if isinstance(options.order, Prioritized):
            self._order = {"prioritized": {"alpha": float(options.order.alpha)}}

    def save(self, place: Place, beta: float) -> dict[str, Any]:
        stream, position = place
        state = {
            "version": _VERSION,
            "order": copy.deepcopy(self._order),
            "stream": stream._asdict(),
            "position": position._asdict(),
            "beta": beta,
            "priorities": [
                {"step_id": _encode(ids), "scaled": _encode(scaled), "largest": largest}
                for ids, scaled, largest in self._core.save_priorities()
            ],
        }
        # Only priorities and a pass that is under way name steps. Any other state fits any data.
        if state["priorities"] or position.taken:
            state["record"] = copy.deepcopy(self._record.describe())
        steps = self._pass_steps(position)
        if steps is not None:
            state["pass_steps"] = _encode(steps)
        return state

    def load(self, state: Mapping[str, Any], *, is_copy: bool = False) -> float:
        """Move the core to a saved state, or raise and leave it as it was. Returns the saved beta.

        Releases before 0.2.0 saved no "record" and no "pass_steps".
        """
        try:
            if (state["version"], state["order"]) != (_VERSION, self._order):
                got = f"{state['version']} of {state['order']}"
                raise ValueError(f"state: expected version {_VERSION} of {self._order}, got {got}")
            beta = real_number("beta", state["beta"])
            stream = Stream(*_numbers(state["stream"], Stream._fields))
            position = Position(*_numbers(state["position"], Position._fields))
            priorities = [
                (_decode(saved["step_id"], "<u8"), _decode(saved["scaled"], "<f8"), float(saved["largest"]))
                for saved in state["priorities"]
            ]
            steps = _decode(state["pass_steps"], "<u8") if "pass_steps" in state else None
            if "record" in state and not is_copy:
                self._record.check(state["record"])
                priorities = self._of_written_steps(priorities)
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError(f"state: expected a sampler's state_dict(), got {state!r:.80}") from error
        if stream.workers not in (1, getattr(worker_info(), "num_workers", 1)) and not is_copy:
            raise ValueError(
                f"state: it is that of one of {stream.workers} DataLoader workers, and covers only that worker's "
                "batches. Load it with as many workers, or go on with sampler.seek(epoch, batch)"
            )
        before = tell(self._core)
        steps_before = self._pass_steps(before[1])
        try:
            self._go_to((stream, position), steps)
            self._core.load_priorities(priorities)
        except BaseException:
            self._go_to(before, steps_before)
            raise
        return beta

    def _pass_steps(self, position: Position) -> NDArray[np.uint64] | None:
        """The steps that a pass over a buffer began with, if one is under way."""
        if self._has_buffer and position.taken:
            return self._core.pass_steps()
        return None

    def _go_to(self, place: Place, steps: NDArray[np.uint64] | None) -> None:
        self._core.seek(place)
        if steps is not None:
            self._core.set_pass_steps(steps)

    def _of_written_steps(self, priorities: Sequence[_Priorities]) -> list[_Priorities]:
        """Background actors add steps between the saves of a buffer and of its sampler."""
        if len(priorities) != len(self._sources):
            return list(priorities)
        kept = []
        for source, (ids, scaled, largest) in zip(self._sources, priorities, strict=True):
            written = is_written(source, ids)
            kept.append((ids[written], scaled[written], largest))
        return kept


def _numbers(saved: Mapping[str, Any], keys: Sequence[str]) -> list[int]:
    return [whole_number(f"state: {key}", saved[key], most=2**64 - 1) for key in keys]


def _encode(array: NDArray[Any]) -> str:
    return base64.b64encode(array.data).decode()


def _decode(text: str, dtype: str) -> NDArray[Any]:
    try:
        return np.frombuffer(base64.b64decode(text), dtype)
    except ValueError as error:
        raise ValueError(f"state: expected an array in base64, got {text!r:.80}") from error
