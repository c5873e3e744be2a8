"""`export`: a dataset or buffer becomes another library's file."""

import inspect
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rollstore.formats import registry
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.notices import Notice
from rollstore.progress import progress_bar
from rollstore.storage.access import episode_annotations, verify_episodes
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import is_dataset, is_vacant, locate
from rollstore.storage.replacing import replacing
from rollstore.storage.save import save
from rollstore.storage.scratch import scratch_folder


def export(
    source: Dataset | ReplayBuffer | str | os.PathLike[str],
    path: str | os.PathLike[str],
    format: registry.Writable,
    *,
    overwrite: bool = False,
    drop_last_step: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Write a dataset, a view or a buffer in another library's format, and return the path.

    The episodes are verified first. If anything goes wrong, `path` stays as it was.

    Args:
        source: What to write, or a dataset's path.
        path: The file to create, under exactly this name. For Minari and LeRobot it is the dataset's folder.
        format: "d4rl", "ding", "ding-hdf5", "lerobot", "minari", "omnisafe", "openrl", "openrl-v1" or "parquet".
        overwrite: Replace an earlier export at `path`. In a folder, only the files that its metadata lists are deleted.
        drop_last_step: Leave out the last step of each episode that did not terminate and lacks its final
            observation, in a format that needs one. That changes returns, so by default such an export is refused.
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

    target = locate(path)
    own_files = registry.FORMATS[format].own_files
    check = partial(_check_target, target, overwrite, own_files)
    with replacing(target, check, own_files=own_files) as draft, ExitStack() as stack:
        if isinstance(source, ReplayBuffer):  # Its writers may go on, and a format needs counts that stay true.
            scratch = stack.enter_context(scratch_folder(target.parent))
            source = save(source, scratch / "snapshot")
        else:  # Damage that went into another format would pass for data.
            verify_episodes(source)
        with progress_bar("export", len(source), progress) as bar:
            outgoing = Outgoing(source, format, target, drop_last_step, bar.update)
            write(outgoing, draft, **options)
        names = episode_annotations(source)
        if names and format != "parquet":
            outgoing.losses.append(f"the annotations {names} of episodes are left out; 'parquet' takes them")
        for loss in outgoing.losses:
            Notice.NO_PLACE_IN_FORMAT.warn(f"{path}: {loss}")
        del source, outgoing  # Windows cannot remove a buffer's copy while it is mapped.
    return Path(path).expanduser()


def _check_target(target: Path, overwrite: bool, own_files: registry.OwnFiles | None) -> None:
    if not target.exists():
        return
    for place in (target, *target.parents):
        if is_dataset(place):
            raise FileExistsError(f"{target} belongs to the rollstore dataset {place}, which export never replaces")
    if own_files is None:
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder, and this format is one file: give the file's name")
    elif not target.is_dir():
        raise FileExistsError(f"{target} is a file, and this format is a folder, which never replaces one")
    elif is_vacant(target):
        return
    elif not own_files(target):
        raise FileExistsError(f"{target} is a folder with other content, which export never replaces")
    if not overwrite:
        raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")
