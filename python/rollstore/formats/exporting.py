"""`export`: a dataset or buffer becomes another library's file."""

import inspect
import os
import warnings
from pathlib import Path
from typing import Any

from rollstore import _core
from rollstore.formats import registry
from rollstore.formats.libraries import minari
from rollstore.formats.libraries.lerobot.writer import OWN_FOLDERS
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.interrupts import deferred
from rollstore.progress import progress_bar
from rollstore.storage.access import episode_annotations, verify_episodes
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import is_dataset, is_vacant
from rollstore.storage.save import save
from rollstore.storage.scratch import scratch_folder

# For each format that is a folder, the file by which an earlier export is known.
_MARKERS = {"minari": "data/metadata.json", "lerobot": "meta/info.json"}


def export(
    source: Dataset | ReplayBuffer | str | os.PathLike[str],
    path: str | os.PathLike[str],
    format: registry.Writable,
    *,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Write a dataset, a view or a buffer in another library's format, and return the path.

    The episodes are verified first. If anything goes wrong, `path` stays as it was.

    Args:
        source: What to write, or a dataset's path.
        path: The file to create, under exactly this name. For Minari and LeRobot it is the dataset's folder.
        format: "d4rl", "ding", "ding-hdf5", "lerobot", "minari", "omnisafe", "openrl", "openrl-v1" or "parquet".
        overwrite: Replace an earlier export at `path`. Other files in a folder stay.
        progress: Show a progress bar.
        **options: The format's own [export options](formats.md#export-options).
    """
    write = registry.FORMATS[format].write if format in registry.FORMATS else None
    if write is None:
        raise ValueError(f"format must be one of {', '.join(registry.WRITABLE)}, got {format!r}")
    known = list(inspect.signature(write).parameters)[2:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"format {format!r} has no option {unknown[0]!r}; its options are {', '.join(known) or 'none'}")
    if isinstance(source, (str, os.PathLike)):
        source = Dataset(source)
    if not isinstance(source, (Dataset, ReplayBuffer)):
        raise TypeError(f"source must be a Dataset, a ReplayBuffer or a dataset's path, got {type(source).__name__}")

    path = Path(path).expanduser()
    target = path.resolve()
    _check_target(target, overwrite, _MARKERS.get(format))
    target.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(target.parent, ".export-") as scratch:
        if isinstance(source, ReplayBuffer):  # Its writers may go on, and a format needs counts that stay true.
            source = save(source, scratch / "snapshot")
        else:  # Damage that went into another format would pass for data.
            verify_episodes(source)
        draft = scratch / "new" / path.name
        draft.parent.mkdir()
        with progress_bar("export", len(source), progress) as bar:
            outgoing = Outgoing(source, format, target, bar.update)
            write(outgoing, draft, **options)
        if format != "parquet" and (names := episode_annotations(source)):
            outgoing.losses.append(f"the annotations {names} of episodes are left out; 'parquet' takes them")
        for loss in outgoing.losses:
            warnings.warn(f"{path}: {loss}", stacklevel=2)
        _replace(target, draft)
        del source, outgoing  # Windows cannot remove a buffer's copy while it is mapped.
    return path


def _check_target(target: Path, overwrite: bool, marker: str | None) -> None:
    if not target.exists():
        return
    if dataset := next((place for place in (target, *target.parents) if is_dataset(place)), None):
        raise FileExistsError(f"{target} belongs to the rollstore dataset {dataset}, which export never replaces")
    if target.is_dir():
        if marker is None:
            raise IsADirectoryError(f"{target} is a folder, and this format is one file: give the file's name")
        if is_vacant(target):
            return
        if not (target / marker).is_file():
            raise FileExistsError(f"{target} is a folder with other content, which export never replaces")
    if not overwrite:
        raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")


def _replace(target: Path, draft: Path) -> None:
    """Make the draft durable, and only then give it the target's name."""
    for written in (draft, *draft.rglob("*")):
        _core.sync(written)
    with deferred():
        if not (draft.is_dir() and target.exists()):
            draft.replace(target)
            _core.sync(target.parent)
            return
        is_lerobot = (draft / _MARKERS["lerobot"]).exists()
        old, new = (draft, target) if is_lerobot else (draft / "data", target / "data")
        _core.exchange(old, new)
        for entry in list(old.iterdir()) if old.exists() else ():
            if not (entry.name in OWN_FOLDERS if is_lerobot else minari.is_own_file(entry.name)):
                entry.rename(new / entry.name)
