"""The list of what was added to a dataset after its steps: annotations and tasks. Replacing it is what commits them."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from rollstore import _core
from rollstore.errors import FormatError
from rollstore.interrupts import deferred
from rollstore.storage.locks import awaited, locked
from rollstore.storage.spaces import Json

NAME, _LOCK, _PREFIX = "annotations", "annotations.lock", "annotation-"
_VERSION = 1
_CURE = "Restore it from a copy, or move it away to open the dataset without its annotations and tasks"
Kind = Literal["steps", "episodes", "tasks"]


class Entry(NamedTuple):
    """One annotation, or the tasks.

    Attributes:
        pin: The snapshot all of whose episodes it covers, if there is one.
        space: That of one step's or episode's value.
        files: First the file that has its episodes and their values, then one for each leaf of a step's value.
    """

    kind: Kind
    name: str
    pin: str | None
    space: Json | None
    files: list[str]


def read(path: Path, uid: int) -> list[Entry]:
    """What the dataset with this uid has now."""
    try:
        content = _core.Annotation.read(path / NAME)
    except FileNotFoundError:
        return []
    except FormatError as error:
        raise FormatError(f"{error}. {_CURE}") from None
    try:
        listed = json.loads(content)
        if listed["version"] != _VERSION:
            raise ValueError(f"it has version {listed['version']}, which needs a later rollstore")
        entries = [Entry(**entry) for entry in listed["entries"]]
        if not all(
            name.startswith(_PREFIX) and _core.is_own_file(name) and "/" not in name for name in _files(entries)
        ):
            raise ValueError("it names a file that is not an annotation's")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path / NAME} is malformed: {error}. {_CURE}") from error
    return entries if listed.get("uid") == uid else []


def _files(entries: list[Entry]) -> set[str]:
    return {name for entry in entries for name in entry.files}


def check_same(path: Path, uid: int) -> _core.Snapshot:
    """What is committed now, if the folder still has the dataset with this uid."""
    snapshot = _core.Snapshot(path)
    if snapshot.uid() != uid:
        raise FileNotFoundError(f"{path} was replaced since it was opened: open it again")
    return snapshot


def _discard(file: Path) -> None:
    """Windows keeps a file that is mapped. A later change removes it."""
    with suppress(FileNotFoundError, PermissionError):
        file.unlink()


class Change:
    """New files, which count only once they are committed."""

    def __init__(self, path: Path, uid: int) -> None:
        self._path, self._uid = path, uid
        self.pending: list[Path] = []

    def new_file(self) -> Path:
        self.pending.append(self._path / f"{_PREFIX}{secrets.token_hex(8)}")
        return self.pending[-1]

    def publish(self, content: str) -> str:
        """The name of a new file that holds this text."""
        _core.Annotation.publish(file := self.new_file(), content.encode())
        return file.name

    def commit(self, changes: Mapping[tuple[Kind, str], Entry | None], check: Callable[[], None] | None = None) -> None:
        """Add, replace and remove entries, all at once. Those that others have committed meanwhile stay.

        `check` may refuse the change, and runs while nobody else can commit.
        """
        with locked(self._path):
            check_same(self._path, self._uid)
            if check is not None:
                check()
            before = read(self._path, self._uid)
            merged = {(entry.kind, entry.name): entry for entry in before} | dict(changes)
            after = [entry for entry in merged.values() if entry is not None]
            content = {"version": _VERSION, "uid": self._uid, "entries": [entry._asdict() for entry in after]}
            with deferred():
                # Even a failure may have replaced the list, so from here on only the list says which files are needed.
                self.pending = []
                _core.Annotation.publish(self._path / NAME, json.dumps(content).encode())
            for name in _files(before) - _files(after):
                _discard(self._path / name)


@contextmanager
def changing(path: Path, uid: int) -> Iterator[Change]:
    """Several changes may be under way at once. One that finds itself alone removes what killed ones have left."""
    path, pid = _core.follow(path), os.getpid()
    if alone := _core.FileLock.of_file(path / _LOCK, shared=False):
        with closing(alone):
            files, needed = list(path.glob(f"{_PREFIX}*")), _files(read(path, uid))
            # Last, so that the files are known not to be those of a dataset that has taken this one's place.
            check_same(path, uid)
            for file in files:
                if _core.is_own_file(file.name) and file.name not in needed:
                    _discard(file)
    with awaited(lambda: _core.FileLock.of_file(path / _LOCK, shared=True)):
        change = Change(path, uid)
        try:
            yield change
        finally:
            for file in change.pending if os.getpid() == pid else ():
                _discard(file)
