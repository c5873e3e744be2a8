"""The one form of steps that are not stored yet: rows, each an observation with what led to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import copy_of, take_rows, to_numpy

Indices = NDArray[np.int64]
Columns = dict[str, Any]

# The bits of a row's mark.
START = 1  # It is an episode's first row, of which only the observation and the info are read.
UNKNOWN_START = 2  # If an episode starts here, it does not start at a reset.
NO_OBS = 4  # It ends its episode, whose final observation is not known.
CUT = 8  # Its lane's episode ends after it, as cut unless the row has a flag.
SKIP = 16  # It is no row. Only its CUT counts.
FIRST = 32  # An episode starts with the observation before this transition.
BREAK = 64  # The observation before this transition is not its lane's last one. The continuity check sets it.

# The columns of `Block.origins`, with the value that each has where it is absent.
NO_ORIGIN = {"id": np.int64(-1), "seed": np.uint64(0), "has_seed": False, "task": np.int64(-1), "policy": np.int64(0)}


@dataclass(slots=True)
class Block:
    """Rows in the order in which they arrived. Every array has a leading axis with an entry for each row.

    A lane may have any number of rows in a block, and its episode may go on in the next one.

    Attributes:
        lanes: Each row's lane.
        columns: Arrays or tensors by the name of their field, such as "obs/camera", "action" and "reward". A block
            without steps needs only the observations, and one of only `SKIP` rows needs none.
        infos: Each row's info, or none at all.
        marks: The bits above, or None if no row has any.
        origins: Where the episodes come from, read at their `START` rows. The keys are some of `NO_ORIGIN`'s,
            or "env" for the env that a dataset is to note.
    """

    lanes: Indices
    columns: Columns
    infos: Sequence[Mapping[str, Any]] = ()
    marks: NDArray[np.uint8] | None = None
    origins: Columns | None = None

    @staticmethod
    def of_cuts(lanes: Indices) -> Block:
        return Block(lanes, {}, marks=np.full(len(lanes), SKIP | CUT, np.uint8))

    @property
    def has_steps(self) -> bool:
        return "reward" in self.columns

    def rows_marked(self, bits: int) -> NDArray[np.bool_]:
        if self.marks is None:
            return np.zeros(len(self.lanes), np.bool_)
        return (self.marks & bits).astype(np.bool_)

    def mark(self, rows: NDArray[np.bool_], bits: int) -> None:
        """Set these bits in the rows where `rows` is true."""
        if self.marks is None:
            self.marks = np.zeros(len(self.lanes), np.uint8)
        self.marks[rows] |= bits

    def step_count(self) -> int:
        return int(np.count_nonzero(~self.rows_marked(START | SKIP)))

    def copy(self, infos: Sequence[Mapping[str, Any]]) -> Block:
        """Return a block that shares no column with this one, and has these infos."""
        columns = {name: copy_of(column) for name, column in self.columns.items()}
        return Block(self.lanes, columns, infos, self.marks, self.origins)

    def on_host(self) -> Block:
        return replace(self, columns={name: to_numpy(column) for name, column in self.columns.items()})


@dataclass(slots=True, kw_only=True)
class Transitions(Block):
    """Steps that each come with the observation before them, in place of `START` rows.

    An episode starts after a flag, at `FIRST`, and where that observation is not its lane's last one.

    Attributes:
        before: The columns of those observations, and of their infos if infos are stored whole.
        width: Each `width` rows are taken as one call of `add` takes them. With None, all rows are consecutive steps
            of one lane, and a dataset keeps them apart from its envs.
        autoreset: As for `add`, with a `width`.
        is_whole: Without a `width`: a step that does not follow on is refused, and the last one ends its episode.
    """

    before: Columns
    width: int | None = None
    autoreset: str | None = None
    is_whole: bool = False


def take_columns(columns: Mapping[str, Any], rows: Indices) -> Columns:
    return {name: take_rows(column, rows) for name, column in columns.items()}


def join(blocks: Sequence[Block]) -> Block:
    """One block of blocks on the host. A column that only some of them have is zeros in the others."""
    if len(blocks) == 1:
        return blocks[0]
    counts = [len(block.lanes) for block in blocks]
    joined = Block(np.concatenate([block.lanes for block in blocks]), {})
    for name in dict.fromkeys(name for block in blocks for name in block.columns):
        joined.columns[name] = _join_column([block.columns.get(name) for block in blocks], counts)
    if any(block.marks is not None for block in blocks):
        joined.marks = _join_column([block.marks for block in blocks], counts)

    origins = [block.origins or {} for block in blocks]
    if any(origins):
        joined.origins = {}
        for name in dict.fromkeys(name for own in origins for name in own):
            joined.origins[name] = _join_column([own.get(name) for own in origins], counts, NO_ORIGIN[name])
    if any(len(block.infos) for block in blocks):
        joined.infos = [info for block in blocks for info in (block.infos or [{}] * len(block.lanes))]
    return joined


def _join_column(parts: Sequence[Any], counts: Sequence[int], absent: Any = 0) -> Any:
    like = next(part for part in parts if part is not None)
    if like.dtype.kind in "OU":
        absent = ""
    filled = []
    for part, count in zip(parts, counts, strict=True):
        filled.append(np.full((count, *like.shape[1:]), absent, like.dtype) if part is None else part)
    return np.concatenate(filled)
