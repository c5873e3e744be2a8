"""Opening a replay buffer's ring, and writing some of its lanes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.arguments import whole_number
from rollstore.storage.bulk import add_rollout
from rollstore.storage.schema import Schema, slot_schema
from rollstore.storage.spaces import Json
from rollstore.storage.target import Target
from rollstore.storage.updates import mutable_fields

Self = TypeVar("Self", bound="RingTarget")


class Ring(NamedTuple):
    """All that another process needs to open a ring."""

    path: Path | None
    uid: int
    about: Json
    capacity: int
    num_envs: int | None
    compress: bool
    mutable: Sequence[str]
    device: str | None

    def stored(self) -> Schema:
        """What the ring itself holds."""
        return Schema(self.about) if self.device is None else slot_schema()

    def open(self, *, attach: bool) -> _core.Source:
        mutable, size = mutable_fields(Schema(self.about), self.mutable), (self.capacity, self.num_envs or 1)
        described = self.stored().fields, json.dumps(self.about), *size, self.compress, () if self.device else mutable
        return _core.Source.open_ring(self.path, self.uid, attach, *described)


class RingTarget(Target):
    """Writes some of a ring's lanes."""

    _can_store_infos = False

    def _attach(self, ring: Ring, source: _core.Source, envs: ArrayLike | None) -> None:
        self._ring, self._source, self._schema = ring, source, Schema(ring.about)
        self._open_ring(source, ring.stored().arguments(), envs, ring.num_envs is not None)
        self._envs: list[int] = list(range(ring.num_envs or 1)) if envs is None else np.ravel(envs).tolist()
        self.num_envs = ring.num_envs and len(self._envs)

    def extend(self, batch: Mapping[str, Any], *, autoreset: str | None = None) -> None:
        """Add a rollout, such as `Collector.rollout` returns. Open episodes continue in the next call.

        Args:
            batch: Arrays or tensors of shape (steps, envs, ...), for the six keys of a step and the extras. Three more
                are used if they are there: steps whose `mask` is false are skipped, `is_first` starts an episode, and a
                false `has_final_obs` ends one without its `next_obs`. Other keys, such as advantages, are
                not stored. A `cost` is refused unless it is an extra.
            autoreset: As for `add`, if the rollout is of your own making. Where `add` refuses a step, the earlier ones
                stay.
        """
        add_rollout(self, self._envs, batch, autoreset)

    def _env_for(self, env: Any, steps: int) -> int:
        preferred = None
        if env is not None:
            preferred = whole_number("env", env)
            if preferred not in self._envs:
                preferred = self._envs[preferred % len(self._envs)]
        return self._claim_for_episode(preferred, steps)

    def _lane(self, env: Any) -> int:
        return int(env)

    def close(self) -> None:
        """Cut the open episodes and release the envs to other writers, until the next `add`.

        When the last writer of a buffer with a `path` closes, the file is synced and is safe from power loss.
        """
        self._close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Handle(RingTarget):
    """Writes some envs of a replay buffer, from any thread or process. `ReplayBuffer.handle` makes one.

    It has the buffer's `add`, `add_episode`, `extend`, `cut` and `close`, and is a context manager.
    """

    @property
    def envs(self) -> tuple[int, ...]:
        """The buffer's envs that it writes."""
        return tuple(self._envs)

    def __setstate__(self, state: tuple[Ring, list[int]]) -> None:
        self._attach(state[0], state[0].open(attach=True), state[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (), (self._ring, self._envs)

    def __repr__(self) -> str:
        return f"<handle for envs {self._envs} of a ReplayBuffer>"
