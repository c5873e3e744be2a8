"""An output whose rows are stored on another machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Set
from typing import NamedTuple

from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.infos import kept_infos
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.output import Output, TargetOutput
from rollstore.collection.loop.stored_fields import StoredFields
from rollstore.storage.block import START, Block, Indices, join


class Shipment(NamedTuple):
    """Rows, and then the calls of the output that came after them, by name."""

    block: Block | None
    calls: list[str]

    def step_count(self) -> int:
        return 0 if self.block is None else self.block.step_count()

    def started(self) -> list[int]:
        """The ids of the episodes that start in it."""
        if self.block is None or self.block.origins is None:
            return []
        ids: list[int] = self.block.origins["id"][self.block.rows_marked(START)].tolist()
        return ids

    def store(self, output: TargetOutput) -> None:
        if self.block is not None:
            output.write_fitted(self.block)
        for name in self.calls:
            getattr(output, name)()


class RemoteOutput(Output, Destination):
    """Keeps rows until they are taken. One thread may take while another writes.

    Args:
        fields: Those of the target, or None if there is none. Then only the origins of episodes are kept.
    """

    def __init__(self, fields: StoredFields | None) -> None:
        self._fields = fields
        self._waiting: deque[tuple[Block | str, int]] = deque()  # Blocks and calls, each with its bytes.
        self._written = self._taken = 0

    def open(self, worker: int, lanes: range, exclude: Set[str]) -> Output:
        return self

    @property
    def backlog(self) -> int:
        """About the bytes that wait to be taken."""
        return self._written - self._taken

    def write(self, block: Arrived) -> None:
        if self._fields is not None:
            own = self._fields.fit(block, block.is_random).on_host()
            self._keep(own.copy(list(kept_infos(block, self._fields.info))))
        elif not block.has_steps:
            self._keep(Block(block.lanes, {}, (), block.marks, block.origins))

    def cut(self, lanes: Indices) -> None:
        self._keep(Block.of_cuts(lanes))

    def flush(self) -> None:
        self._keep("flush")

    def release(self) -> None:
        self._keep("release")

    def _keep(self, entry: Block | str) -> None:
        size = 1
        if isinstance(entry, Block):
            size += sum([column.nbytes for column in entry.columns.values()])
        self._waiting.append((entry, size))
        self._written += size

    def take(self, most_bytes: int) -> Shipment | None:
        """Return the oldest rows, up to about so many bytes, or None if nothing waits."""
        blocks: list[Block] = []
        calls: list[str] = []
        limit = self._taken + most_bytes
        while self._waiting and self._taken < limit:
            entry, size = self._waiting[0]
            if isinstance(entry, str):
                calls.append(entry)
            elif calls:
                break
            else:
                blocks.append(entry)
            self._waiting.popleft()
            self._taken += size
        if not blocks and not calls:
            return None
        return Shipment(join(blocks) if blocks else None, calls)
