"""Where a worker's rows go: nowhere, or into a buffer or a writer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.infos import VectorInfos, kept_infos
from rollstore.collection.loop.quotas import Trims
from rollstore.collection.loop.stored_fields import StoredFields
from rollstore.collection.options import InfoKeys
from rollstore.storage.access import mutable_extras, schema_of
from rollstore.storage.block import Block, Indices
from rollstore.storage.bulk import writer_of
from rollstore.storage.shares import ShareWriter
from rollstore.storage.writer import DatasetWriter


class Output:
    """Keeps nothing."""

    def write(self, block: Arrived) -> None:
        """Store rows, whose arrays the caller may change afterwards."""

    def cut(self, lanes: Indices) -> None:
        """End these lanes' open episodes."""

    def trim(self, trims: Trims) -> None:
        """Shorten episodes that are no longer open."""

    def wait(self) -> None:
        """Return when all rows until now are stored, or raise what kept one from that."""

    def flush(self) -> None:
        """Make what was stored visible to readers of a dataset."""

    def release(self) -> None:
        """Leave a buffer's lanes to other writers, until the next row."""

    def forget(self) -> None:
        """Let the next steps go on from what the target has, and not from the rows that this output was given."""

    def inherited(self) -> dict[str, Any] | None:
        """Return the episode table of what earlier attempts at this share of a dataset have committed, if it is one."""
        return None

    def close(self) -> None:
        """Cut the open episodes and let go of the target."""


class TargetOutput(Output):
    """Writes to a buffer, a handle or a writer, whose first `num_envs` envs it uses.

    Args:
        owned: The target was opened for this output, which closes it.
        is_inferred: As for `StoredFields`.
    """

    def __init__(
        self, target: Any, num_envs: int, exclude: Set[str], *, owned: bool, is_inferred: bool = False
    ) -> None:
        check_room(target, num_envs)
        self.target, self._num_envs, self._owned = target, num_envs, owned
        self.fields = StoredFields(schema_of(target), mutable_extras(target), is_inferred=is_inferred, exclude=exclude)
        self._write = writer_of(target)
        self._lanes = np.asarray(target.envs) if hasattr(target, "envs") else None  # A handle's, in its buffer.
        self._takes_ids = isinstance(target, ShareWriter)

    def write(self, block: Arrived) -> None:
        self.write_fitted(self.fields.fit(block, block.is_random))

    def write_fitted(self, block: Block) -> None:
        if self._lanes is not None:
            block = Block(self._lanes[block.lanes], block.columns, block.infos, block.marks, block.origins)
        if block.origins is not None and not self._takes_ids:  # The other targets number their episodes themselves.
            origins = {name: own for name, own in block.origins.items() if name != "id"}
            block = Block(block.lanes, block.columns, block.infos, block.marks, origins)
        if self.fields.info and isinstance(block.infos, VectorInfos):
            infos = list(block.infos.only(self.fields.info))
            block = Block(block.lanes, block.columns, infos, block.marks, block.origins)
        self._write(block)

    def cut(self, lanes: Indices) -> None:
        if len(lanes):
            self.write_fitted(Block.of_cuts(lanes))

    def trim(self, trims: Trims) -> None:
        if len(trims):
            self.target.trim(*np.transpose(trims))

    def flush(self) -> None:
        if isinstance(self.target, DatasetWriter):
            self.target.flush()

    def release(self) -> None:
        if self._owned and not isinstance(self.target, DatasetWriter):
            self.target.close()

    def forget(self) -> None:
        if not isinstance(self.target, DatasetWriter):
            self._write = writer_of(self.target)

    def inherited(self) -> dict[str, Any] | None:
        return dict(self.target.inherited()) if self._takes_ids else None

    def close(self) -> None:
        if self._owned:
            self.target.close()
        elif not getattr(self.target, "closed", False):
            self.cut(np.arange(self._num_envs))
            self.flush()


class FirstStepOutput(Output):
    """Stands in for a dataset whose fields only the first step shows. Until then it keeps the episodes' first rows.

    Args:
        create: Takes the first steps, creates the dataset, and returns its output.
    """

    def __init__(self, create: Callable[[Arrived], Output], info: InfoKeys) -> None:
        self._create, self._info = create, info
        self._starts: deque[Arrived] = deque()
        self._output = Output()
        self.is_created = False

    def write(self, block: Arrived) -> None:
        if not self.is_created and not block.has_steps:
            own = block.copy(kept_infos(block, self._info))
            self._starts.append(Arrived(own.lanes, own.columns, own.infos, own.marks, own.origins))
            return
        if not self.is_created:
            self._output, self.is_created = self._create(block), True
        while self._starts:
            self._output.write(self._starts.popleft())
        self._output.write(block)

    def cut(self, lanes: Indices) -> None:
        self._output.cut(lanes)

    def trim(self, trims: Trims) -> None:
        self._output.trim(trims)

    def wait(self) -> None:
        self._output.wait()

    def flush(self) -> None:
        self._output.flush()

    def close(self) -> None:
        self._output.close()


def check_room(target: Any, num_envs: int) -> None:
    """Raise unless the target has a place for each env."""
    if (target.num_envs or 1) < num_envs:
        raise ValueError(
            f"into: expected a {type(target).__name__} made with num_envs={num_envs}, got num_envs={target.num_envs}"
        )
