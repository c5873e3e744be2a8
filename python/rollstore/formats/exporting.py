"""`export`: a dataset or buffer becomes another library's file."""

import inspect
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from rollstore.formats import table
from rollstore.formats.outgoing import Outgoing
from rollstore.progress import progress_bar
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import is_dataset
from rollstore.storage.save import save


def export(
    source: Dataset | ReplayBuffer | str | os.PathLike[str],
    path: str | os.PathLike[str],
    format: table.Writable,
    *,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Write a dataset, a view or a buffer in another library's format, and return the path.

    If anything goes wrong, `path` stays as it was.

    Args:
        source: What to write, or a dataset's path.
        path: The file to create, under exactly this name. For Minari it is the dataset's folder.
        format: The format to write.
        overwrite: Whether to replace an earlier export at `path`.
        progress: Whether to show a progress bar.
        **options: The format's own options, which docs/formats.md lists.
    """
    write = table.FORMATS[format].write if format in table.FORMATS else None
    if write is None:
        raise ValueError(f"format must be one of {', '.join(table.WRITABLE)}, got {format!r}")
    known = list(inspect.signature(write).parameters)[2:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"format {format!r} has no option {unknown[0]!r}; its options are {', '.join(known)}")
    if isinstance(source, (str, os.PathLike)):
        source = Dataset(source)
    if not isinstance(source, (Dataset, ReplayBuffer)):
        raise TypeError(f"source must be a Dataset, a ReplayBuffer or a dataset's path, got {type(source).__name__}")

    path = Path(path).expanduser()
    target = path.resolve()
    _check_target(target, overwrite, folder="folder" in table.FORMATS[format].containers)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as temporary:
        scratch = Path(temporary)
        if isinstance(source, ReplayBuffer):  # Its writers may go on, and a format needs counts that stay true.
            source = save(source, scratch / "snapshot")
        draft = scratch / "new" / path.name
        draft.parent.mkdir()
        with progress_bar("export", len(source), progress) as bar:
            outgoing = Outgoing(source, format, bar.update)
            write(outgoing, draft, **options)
        for loss in outgoing.losses:
            warnings.warn(f"{path}: {loss}", stacklevel=2)
        _replace(target, draft, scratch / "old")
    return path


def _check_target(target: Path, overwrite: bool, *, folder: bool) -> None:
    if not target.exists():
        return
    if dataset := next((place for place in (target, *target.parents) if is_dataset(place)), None):
        raise FileExistsError(f"{target} belongs to the rollstore dataset {dataset}, which export never replaces")
    if target.is_dir():
        if not folder:
            raise IsADirectoryError(f"{target} is a folder, and this format is one file: give the file's name")
        if not any(target.iterdir()):
            return
        if not (target / "data" / "metadata.json").is_file():
            raise FileExistsError(f"{target} is a folder with other content, which export never replaces")
    if not overwrite:
        raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")


def _replace(target: Path, draft: Path, aside: Path) -> None:
    """Make the draft durable, and only then give it the target's name."""
    for written in (draft, *draft.rglob("*")):
        _sync(written)
    if draft.is_dir() and target.exists():
        target.rename(aside)
    try:
        draft.replace(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
