"""A rollstore dataset in a zip archive, as it is when someone has sent it."""

import shutil
import zipfile
from pathlib import Path, PurePosixPath

from rollstore import _core
from rollstore.errors import FormatError
from rollstore.storage.folder import DESCRIPTION


def folder_in(file: Path) -> PurePosixPath | None:
    """Where in the archive the dataset is, if it is an archive of one."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [PurePosixPath(name.replace("\\", "/")) for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return None
    folders = [member.parent for member in members if member.name == DESCRIPTION]
    if len(folders) > 1:
        raise FormatError(f"{file} holds {len(folders)} datasets, such as {folders[0]}: unpack it")
    return folders[0] if folders else None


def unpack(file: Path, folder: PurePosixPath, target: Path) -> None:
    """Only the dataset's own files are taken, under names that cannot lead elsewhere."""
    with zipfile.ZipFile(file) as archive:
        places = {PurePosixPath(entry.filename.replace("\\", "/")): entry for entry in archive.infolist()}
        own = {place.name: entry for place, entry in places.items() if place.parent == folder}
        own = {name: entry for name, entry in own.items() if _core.is_own_file(name)}
        if (size := sum(entry.file_size for entry in own.values())) > shutil.disk_usage(target).free:
            raise FormatError(f"it unpacks to {size:,} bytes, more than the disk has free")
        for name, entry in own.items():
            with archive.open(entry) as member, open(target / name, "wb") as copy:
                shutil.copyfileobj(member, copy)
