"""A collector's state as plain values, which JSON and `torch.load` both take."""

from __future__ import annotations

import base64
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from rollstore.collection.stats import Counters
from rollstore.storage.access import core_source
from rollstore.storage.buffer import ReplayBuffer

_VERSION = 1
Moment = tuple[int, list[int], list[bool]]


@dataclass
class State:
    """What a collector is, apart from its arguments.

    Attributes:
        generation: Above that of every random stream that the run has used.
        workers: Each one's checkpoint, or None if its envs cannot be copied.
        moment: Which buffer it fills, and for each lane its head and whether it was cut.
        was_running: Its actors went on afterwards, so a save of the buffer is from another moment.
        tasks: How many of the last `tasks` it has drawn, and how many there are, if that is known.
    """

    seed: int
    generation: int
    next_id: int
    turn: int
    num_envs: int
    spaces: str
    totals: Counters
    workers: list[bytes | None]
    moment: Moment | None
    was_running: bool
    tasks: tuple[int, int | None] | None
    noise: Any
    attributes: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        pickled = base64.b64encode(zlib.compress(cloudpickle.dumps(vars(self)), 1)).decode()
        exact = all(self.workers)
        return {"version": _VERSION, "seed": self.seed, "steps": self.totals.steps, "exact": exact, "pickle": pickled}

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> State:
        try:
            if given["version"] != _VERSION:
                raise ValueError(f"version {given['version']}")
            pickled = zlib.decompress(base64.b64decode(given["pickle"]))
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise ValueError(f"state: expected a collector's state_dict(), got {given!r:.80}") from error
        return cls(**pickle.loads(pickled))


def moment_of(buffer: ReplayBuffer | None, num_envs: int) -> Moment | None:
    if buffer is None:
        return None
    source = core_source(buffer)
    _, heads, cuts = zip(*source.lanes()[:num_envs], strict=True)
    return source.lineage(), list(heads), list(cuts)


def rows_since(state: State, buffer: ReplayBuffer | None) -> int | None:
    """How many rows a buffer has had since the state, or None if it has none of the run. Raises if it is another's."""
    now = moment_of(buffer, state.num_envs)
    if state.moment is None or now is None:
        return None
    (lineage, then, _), (own, heads, _) = state.moment, now
    rows = sum(heads) - sum(then) if len(heads) == len(then) else 0
    if lineage != own or (heads != then and not state.was_running):
        got = (
            "another buffer" if lineage != own else f"one that has {abs(rows):,} rows {'more' if rows > 0 else 'less'}"
        )
        raise ValueError(
            f"state: expected the buffer as it was at state_dict(), got {got}. Call buffer.save and state_dict with no "
            "collecting between them, and make the collector with the buffer of ReplayBuffer.load"
        )
    return max(rows, 0)
