"""The one way in which a dataset, an export or a file takes the place of another.

The new content is built in a draft beside the target, and the two are swapped in one step. The draft is then the old
folder: the files on its list are deleted, and all others move into the new folder. A journal names the draft and has
that list, so the next call in the same parent folder finishes the work of a process that was killed.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from rollstore import _core
from rollstore.errors import FormatError
from rollstore.interrupts import deferred
from rollstore.notices import Notice
from rollstore.storage.locks import locked
from rollstore.storage.scratch import claim_folder, remove_abandoned, remove_abandoned_scratch, remove_folder

# How the names begin of what file managers put in any folder.
FILE_MANAGERS_FILES = (".DS_Store", "._", "Thumbs.db", "desktop.ini")
_JOURNAL_FOLDER = ".tmp-journal-"
_JOURNAL = "journal.json"
_RAY_PROBE = re.compile(r"\.tmp-driver-[0-9a-f]{8}")


@dataclass
class _Journal:
    """What is needed to clear a draft away, at whatever moment its process stopped."""

    target: str
    token: str  # The end of the draft's name.
    is_dataset: bool
    is_recording: bool  # Whether the draft's steps could not be made again.
    old_inode: int | None = None  # The target's, once it is about to be swapped.
    files: list[str] = field(default_factory=list)  # Those of the old export and of the new one.

    def draft(self, parent: Path) -> Path:
        return parent / f"{self.target}.draft-{self.token}"

    def write(self, folder: Path) -> None:
        unfinished = folder / "unfinished"
        unfinished.write_text(json.dumps(asdict(self)))
        _core.sync(unfinished)
        unfinished.replace(folder / _JOURNAL)
        _core.sync(folder)


@contextmanager
def replacing(
    target: Path,
    check: Callable[[], None],
    *,
    own_files: Callable[[Path], Collection[str]] | None = None,
    is_dataset: bool = False,
    is_recording: bool = False,
) -> Iterator[Path]:
    """A path beside `target` to build a file or a folder at, which takes its place only if all goes well.

    Args:
        check: Raises `FileExistsError` if what is at `target` is not to be replaced. It runs first, and again last.
        own_files: Lists the files of an earlier export in a folder, by their relative POSIX paths.
        is_dataset: The draft is a dataset, whose files are known by their names.
        is_recording: After an exception or a kill, leave a draft that has steps, since they could not be made again.
    """
    remove_leftovers(target.parent)
    check()
    target.parent.mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(8)
    if is_recording:
        token = _tag_of(target) + secrets.token_hex(4)
    journal = _Journal(target.name, token, is_dataset, is_recording)
    draft, owner = journal.draft(target.parent), os.getpid()
    folder, lock = claim_folder(target.parent, _JOURNAL_FOLDER)

    def clear_away() -> None:
        with deferred():
            _settle(journal, target.parent)
            lock.close()
            remove_folder(folder)

    with lock:
        try:
            journal.write(folder)
            yield draft
            if not is_dataset:
                _sync_tree(draft)
        except BaseException:
            if os.getpid() == owner:
                clear_away()
                if is_recording and draft.exists():
                    Notice.DRAFT_KEPT.warn(f"{target} is unchanged; what was written until now is in {draft}")
            raise
        with deferred():
            try:
                with ExitStack() as turn:
                    if is_dataset and target.is_dir():  # Or labels that were committed after the check would be lost.
                        turn.enter_context(locked(target))
                    _swap(journal, folder, check, own_files)
            except Exception:
                if not _is_swapped(journal, draft):  # Without a journal the draft stays, as the error says.
                    lock.close()
                    remove_folder(folder)
                raise
            clear_away()


def replacing_file(target: Path) -> AbstractContextManager[Path]:
    """As `replacing`, for one file, which takes the place of any other file but never of a folder."""

    def check() -> None:
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder: give the file's name")

    return replacing(target, check)


def remove_leftovers(parent: Path) -> None:
    """Remove the drafts and scratch folders that dead processes left here, but no recorded step and no user's file."""
    remove_abandoned_scratch(parent)
    remove_abandoned(parent, _JOURNAL_FOLDER, _settle_abandoned)


def recorded_drafts(target: Path) -> list[Path]:
    """The drafts of recordings that were to replace the dataset that is now at `target`."""
    start = f"{target.name}.draft-{_tag_of(target)}"
    return sorted(entry for entry in target.parent.iterdir() if entry.name.startswith(start))


def _tag_of(dataset: Path) -> str:
    try:
        return f"{_core.Snapshot(dataset).uid():016x}"[8:]
    except (FormatError, OSError):  # A damaged dataset may be replaced too.
        return secrets.token_hex(4)


def _sync_tree(path: Path) -> None:
    for written in (path, *path.rglob("*")):
        _core.sync(written)


def _swap(
    journal: _Journal, folder: Path, check: Callable[[], None], own_files: Callable[[Path], Collection[str]] | None
) -> None:
    target, draft = folder.parent / journal.target, journal.draft(folder.parent)
    try:
        if target.is_dir():
            _prepare(journal, target, draft, own_files)
            journal.write(folder)
        check()
        with suppress(OSError):  # What was private stays so, where the file system has permissions.
            shutil.copymode(target, draft)
        if journal.is_dataset:
            _core.replace_dataset(draft, target)
        elif draft.is_dir():
            _core.exchange(draft, target)
        else:
            draft.replace(target)
            _core.sync(target.parent)
    except FileExistsError as error:
        raise FileExistsError(f"{error}. The new data is in {draft}") from None
    except OSError as error:
        # A folder that is a mount point, as a container's volume is, cannot be renamed.
        raise OSError(error.errno, f"cannot replace {target} ({error.strerror or error}); see {draft}") from None


def _prepare(journal: _Journal, target: Path, draft: Path, own_files: Callable[[Path], Collection[str]] | None) -> None:
    """Complete the journal, or raise if the draft needs a name that one of the user's files has."""
    if own_files is not None:
        journal.files = list(own_files(target))
    for name in _foreign_entries(journal, target):
        if _is_in_the_way(target / name, draft / name):
            raise FileExistsError(f"{target / name} is not rollstore's, and the new data needs its name: move it")
    if not journal.is_dataset:
        journal.files += [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
    journal.old_inode = target.stat().st_ino


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_in_the_way(old: Path, new: Path) -> bool:
    if _is_folder(old) and _is_folder(new):
        return any(_is_in_the_way(entry, new / entry.name) for entry in old.iterdir())
    return os.path.lexists(new) and not old.name.startswith(FILE_MANAGERS_FILES)


def _foreign_entries(journal: _Journal, root: Path) -> list[PurePosixPath]:
    """The files in `root` that are not on the journal's list, and the folders that hold none that is."""
    if journal.is_dataset:
        return [PurePosixPath(entry.name) for entry in root.iterdir() if not _is_datasets(entry)]
    files = set(map(PurePosixPath, journal.files))
    folders = {parent for file in files for parent in file.parents}
    foreign, unvisited = [], [PurePosixPath()]
    while unvisited:
        visited = unvisited.pop()
        for entry in (root / visited).iterdir():
            name = visited / entry.name
            if _is_folder(entry) and name in folders:
                unvisited.append(name)
            elif _is_folder(entry) or name not in files:
                foreign.append(name)
    return foreign


def _is_datasets(entry: Path) -> bool:
    if _is_folder(entry) and not entry.name.startswith("replacement-"):
        return False
    return _core.is_own_file(entry.name) or _RAY_PROBE.fullmatch(entry.name) is not None


def _is_swapped(journal: _Journal, draft: Path) -> bool:
    if _set_aside(draft).exists():
        return True
    return draft.exists() and draft.stat().st_ino == journal.old_inode


def _set_aside(draft: Path) -> Path:
    """Where the old folder lies between the three renames that stand in for a swap on Windows and NFS."""
    return draft.with_name(f"{draft.name}.old")


def _settle_abandoned(folder: Path) -> None:
    try:
        journal = _Journal(**json.loads((folder / _JOURNAL).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):  # Without a journal, no draft is known to be this folder's.
        return
    if journal.draft(folder.parent).parent == folder.parent:
        _settle(journal, folder.parent)


def _settle(journal: _Journal, parent: Path) -> None:
    """Remove the draft, be it the unfinished new content or the old one, but for what must not be lost."""
    target, draft = parent / journal.target, journal.draft(parent)
    aside = _set_aside(draft)
    if aside.exists():
        aside.rename(target if draft.exists() else draft)
    if not _is_folder(draft):
        with suppress(FileNotFoundError, NotADirectoryError):
            draft.unlink()
        return
    if journal.is_recording and not _is_swapped(journal, draft) and _may_have_steps(draft):
        return
    if journal.old_inode is not None:
        for name in _foreign_entries(journal, draft):
            _move(draft / name, target / name)
    remove_folder(draft)


def _may_have_steps(draft: Path) -> bool:
    try:
        return _core.Snapshot(draft).steps() > 0
    except (FormatError, OSError):
        return any(draft.glob("*.rows"))


def _move(old: Path, new: Path) -> None:
    """Move a file, or merge a folder into another. No file of the user's is written over."""
    if _is_folder(old) and _is_folder(new):
        for entry in list(old.iterdir()):
            _move(entry, new / entry.name)
        return
    if _is_in_the_way(old, new):
        raise FileExistsError(f"{new} was made while its folder was being replaced, so the earlier one stays as {old}")
    new.parent.mkdir(parents=True, exist_ok=True)
    old.replace(new)
