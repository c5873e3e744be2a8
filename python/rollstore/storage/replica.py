"""Writing a share of a dataset from a machine that cannot see its folder.

A `Receiver`, beside the dataset, begins an attempt at the share. A `Replica`, on the other machine, is a folder in
which an ordinary writer finds the same history, and from which what it commits is read in pieces for the receiver to
append. The bytes and the order of commits are those of `docs/format.md`.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from rollstore.errors import FormatError
from rollstore.storage.folder import DESCRIPTION
from rollstore.storage.shares import ShareWriter

Bytes = NDArray[np.uint8]  # Unlike `bytes`, an array passes through an object store without being copied.

_COMMIT = struct.Struct("<QQQqQQII")
_COMMIT_OFFSETS = 512, 1024
_INHERITED_OFFSET = 1536
_RECORD = np.dtype(
    {"names": ["rows_end", "heap_end", "crc"], "formats": ["<u8", "<u8", "<u4"], "offsets": [16, 24, 76]}
)
_INDEX_PIECE = 4 << 20


class _Commit(NamedTuple):
    records: int
    rows: int
    heap: int
    steps: int
    next_id: int
    flags: int
    records_crc: int
    crc: int

    @staticmethod
    def parse(data: bytes) -> _Commit | None:
        if len(data) < _COMMIT.size:
            return None
        commit = _Commit(*_COMMIT.unpack_from(data))
        return commit if commit.crc == crc32(data[: _COMMIT.size - 4]) else None


class _Segment(NamedTuple):
    """An attempt at a share of series 0, the one that `collect` writes."""

    folder: Path
    share: int
    attempt: int

    @staticmethod
    def newest(folder: Path, share: int) -> _Segment:
        """Its attempt is -1 if the share has had none."""
        prefix = f"0000-{share:04}-"
        stems = (name.removesuffix(".index") for name in os.listdir(folder) if name.startswith(prefix))
        numbers = (stem.removeprefix(prefix) for stem in stems)
        return _Segment(folder, share, max((int(number) for number in numbers if number.isdecimal()), default=-1))

    def file(self, ending: str) -> Path:
        return self.folder / f"0000-{self.share:04}-{self.attempt:02}.{ending}"

    def record_offset(self, record: int) -> int:
        return _INHERITED_OFFSET + self.attempt * _COMMIT.size + record * _RECORD.itemsize

    def chain(self) -> list[_Commit]:
        """What counts of each attempt up to this one."""
        with open(self.file("index"), "rb") as file:
            header = file.read(self.record_offset(0))
        # A live writer changes one copy at a time.
        copies = [commit for offset in _COMMIT_OFFSETS if (commit := _Commit.parse(header[offset:]))]
        offsets = range(_INHERITED_OFFSET, self.record_offset(0), _COMMIT.size)
        inherited = [commit for offset in offsets if (commit := _Commit.parse(header[offset:]))]
        if not copies or len(inherited) < self.attempt:
            raise FormatError(f"{self.file('index')} is damaged: a commit in its header fails its checksum")
        return [*inherited, max(copies, key=lambda commit: commit.records)]


class _Parts:
    """A segment's data files: the rows, each plane, and the heap if there is one."""

    def __init__(self, description: bytes) -> None:
        dataset = json.loads(description)["dataset"]
        planes = {field["place"]["plane"]: field for field in dataset["fields"] if field["place"]["in"] == "plane"}
        sizes = [np.dtype(field["dtype"]).itemsize * math.prod(field["shape"]) for _, field in sorted(planes.items())]
        self._strides: list[int] = [dataset["row_size"], *(-(-size // 8) * 8 for size in sizes)]
        self._has_heap = any(field["place"]["in"] == "heap" for field in dataset["fields"])
        self.endings = ["rows", *(f"plane{plane}" for plane in range(len(planes)))] + ["heap"] * self._has_heap

    def sizes(self, commit: _Commit) -> list[int]:
        """How much of each file a commit covers."""
        return [commit.rows * stride for stride in self._strides] + [commit.heap] * self._has_heap

    def ends(self, records: Bytes) -> NDArray[np.int64]:
        """Where each record's bytes end in each file, with a row for each file."""
        rows, heap = (records.view(_RECORD)[key].astype(np.int64) for key in ("rows_end", "heap_end"))
        return np.array([rows * stride for stride in self._strides] + [heap] * self._has_heap)


class Handover(NamedTuple):
    """What a replica starts from: the dataset's description, and what counts of each earlier attempt."""

    description: bytes
    share: int
    inherited: tuple[_Commit, ...]


class Piece(NamedTuple):
    """Consecutive records, their bytes of each data file, and the commit that ends with them if there is one."""

    records: Bytes
    parts: tuple[Bytes, ...]
    commit: bytes | None

    @property
    def size(self) -> int:
        return len(self.records) + sum(map(len, self.parts))


class Receiver:
    """A new attempt at a share, which inherits from the earlier ones and fences them off, and is written in pieces."""

    def __init__(self, folder: Path, share: int) -> None:
        while True:
            before = _Segment.newest(folder, share)
            fence(folder, share)
            self._segment = _Segment.newest(folder, share)
            if self._segment.attempt == before.attempt + 1:  # Otherwise it may be another writer's.
                break
        self.handover = Handover((folder / DESCRIPTION).read_bytes(), share, tuple(self._segment.chain()[:-1]))
        self._parts = _Parts(self.handover.description)
        self._sizes = [0] * len(self._parts.endings)
        self._records = self._records_crc = 0

    def read_index(self, attempt: int, offset: int, size: int) -> Bytes:
        """Read from an earlier attempt's index, for the replica."""
        return _read(self._segment._replace(attempt=attempt).file("index"), offset, size)

    def append(self, piece: Piece) -> None:
        """Check the next piece and make it durable. A piece that is refused changes nothing."""
        sizes = self._check(piece)
        records, records_crc = len(piece.records) // _RECORD.itemsize, crc32(piece.records.data, self._records_crc)
        if piece.commit is not None:
            commit = _Commit.parse(piece.commit)
            covered = commit and (commit.records, commit.records_crc, self._parts.sizes(commit))
            if covered != (self._records + records, records_crc, sizes):
                raise self._damaged("its commit does not cover the records that have arrived")
        index = self._segment.file("index")
        for ending, offset, data in zip(self._parts.endings, self._sizes, piece.parts, strict=True):
            if len(data):
                _write(self._segment.file(ending), offset, data.data)
        _write(index, self._segment.record_offset(self._records), piece.records.data)
        if piece.commit is not None:
            for offset in _COMMIT_OFFSETS:  # The first copy is durable before the second is touched.
                _write(index, offset, piece.commit)
        self._sizes, self._records, self._records_crc = sizes, self._records + records, records_crc

    def _check(self, piece: Piece) -> list[int]:
        """Test each record's checksum, and return the sizes that the data files will have."""
        step = _RECORD.itemsize
        if not len(piece.records) or len(piece.records) % step or len(piece.parts) != len(self._sizes):
            raise self._damaged(f"expected whole records and {len(self._sizes)} data files")
        ends = self._parts.ends(piece.records)
        sums = [0] * ends.shape[1]
        for data, offset, file_ends in zip(piece.parts, self._sizes, ends, strict=True):
            view, stops = data.data, (file_ends - offset).tolist()
            if stops[-1] != len(data):
                raise self._damaged(f"expected {stops[-1]} bytes after the {offset} of a file, got {len(data)}")
            sums = [crc32(view[a:b], crc) for a, b, crc in zip([0, *stops], stops, sums, strict=False)]
        view = piece.records.data
        sums = [crc32(view[at : at + step - 4], crc) for at, crc in zip(range(0, len(view), step), sums, strict=True)]
        if len(wrong := np.flatnonzero(piece.records.view(_RECORD)["crc"] != sums)):
            raise self._damaged(f"record {self._records + wrong[0]} fails its checksum")
        sizes: list[int] = ends[:, -1].tolist()
        return sizes

    def _damaged(self, reason: str) -> FormatError:
        return FormatError(f"a piece for {self._segment.file('index')} arrived damaged and was not stored: {reason}")


class Replica:
    """A new folder in which a writer can join the share and learn which episodes it has.

    Only the indexes of earlier attempts are copied: their data files are holes. So are the bytes that have been sent.

    Args:
        read_index: Calls `Receiver.read_index`.
    """

    def __init__(self, folder: Path, handover: Handover, read_index: Callable[[int, int, int], Bytes]) -> None:
        self._parts = _Parts(handover.description)
        self._segment = _Segment(folder, handover.share, len(handover.inherited))
        self._sizes = [0] * len(self._parts.endings)
        self._records = 0
        folder.mkdir(exist_ok=True)
        for attempt, commit in enumerate(handover.inherited):
            earlier = self._segment._replace(attempt=attempt)
            size = earlier.record_offset(commit.records)
            with open(earlier.file("index"), "xb") as file:
                for offset in range(0, size, _INDEX_PIECE):
                    file.write(read_index(attempt, offset, min(_INDEX_PIECE, size - offset)).data)
                for offset in _COMMIT_OFFSETS:  # That attempt may be alive, and have committed more since.
                    file.seek(offset)
                    file.write(_COMMIT.pack(*commit))
            for ending, size in zip(self._parts.endings, self._parts.sizes(commit), strict=True):
                with open(earlier.file(ending), "xb") as file:
                    file.truncate(size)
        (folder / DESCRIPTION).write_bytes(handover.description)

    def backlog(self) -> int:
        """The bytes of data that are committed here and not yet sent."""
        commit = self._commit()
        return 0 if commit is None else sum(self._parts.sizes(commit)) - sum(self._sizes)

    def pieces(self, max_bytes: int) -> Iterator[Piece]:
        """Yield what is committed by now and not yet sent. Asking for the next piece discards the last.

        A piece is larger than `max_bytes` only if it is a single record, which holds about 4 MiB at most, or one step.
        """
        commit, step = self._commit(), _RECORD.itemsize
        while commit is not None and self._records < commit.records:
            count = min(commit.records - self._records, max(1, max_bytes // step))
            records = _read(self._segment.file("index"), self._segment.record_offset(self._records), count * step)
            ends = self._parts.ends(records)
            totals = ends.sum(axis=0) - sum(self._sizes) + step * np.arange(1, count + 1)
            count = max(1, int(np.searchsorted(totals, max_bytes, side="right")))
            files = [self._segment.file(ending) for ending in self._parts.endings]
            sizes: list[int] = ends[:, count - 1].tolist()
            spans = list(zip(files, self._sizes, sizes, strict=True))
            last = self._records + count == commit.records
            parts = tuple(_read(file, start, stop - start) for file, start, stop in spans)
            yield Piece(records[: count * step], parts, _COMMIT.pack(*commit) if last else None)
            self._sizes, self._records = sizes, self._records + count
            for span in spans:
                _discard(*span)

    def _commit(self) -> _Commit | None:
        # A writer may join only to look at the history, and leave an empty attempt. Records do not name their attempt.
        newest = _Segment.newest(self._segment.folder, self._segment.share)
        if newest.attempt < self._segment.attempt:
            return None
        *earlier, commit = newest.chain()
        if any(between.records for between in earlier[self._segment.attempt :]):
            raise RuntimeError(f"expected one writer to add to the replica {newest.folder}, got several")
        self._segment = newest
        return commit


def fence(folder: Path, share: int) -> None:
    """Make readers ignore whatever the attempts at a share until now write from now on."""
    try:
        ShareWriter(folder, share=share, num_envs=None).close()
    except RuntimeError as error:
        if not is_fenced(error):
            raise


def is_fenced(error: BaseException) -> bool:
    """Whether this is what a writer raises on finding that a later attempt has joined its share."""
    return type(error) is RuntimeError and str(error).startswith("another run has taken over")


def committed_steps(folder: Path, share: int) -> int:
    """The steps of a share that a reader would find now."""
    newest = _Segment.newest(folder, share)
    return sum(commit.steps for commit in newest.chain()) if newest.attempt >= 0 else 0


def _read(path: Path, offset: int, size: int) -> Bytes:
    data = np.empty(size, np.uint8)
    with open(path, "rb") as file:
        file.seek(offset)
        if (found := file.readinto(data.data)) < size:
            raise FormatError(f"{path} is truncated: expected {offset + size} bytes, got {offset + found}")
    return data


def _write(path: Path, offset: int, data: bytes | memoryview) -> None:
    """Write and sync. No file stays open, since a driver may have more segments than descriptors."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        getattr(os, "fdatasync", os.fsync)(file.fileno())


def _discard(path: Path, start: int, stop: int) -> None:
    """Give back the disk space of the pages that `start:stop` completes, where the file system can."""
    start, stop = (offset - offset % mmap.ALLOCATIONGRANULARITY for offset in (start, stop))
    if start < stop and hasattr(mmap, "MADV_REMOVE"):
        with (
            suppress(OSError),
            open(path, "r+b") as file,
            mmap.mmap(file.fileno(), stop - start, offset=start) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)
