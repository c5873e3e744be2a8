"""A dataset's folder as a whole: making it, describing it, and replacing it safely."""

from __future__ import annotations

import json
import os
import platform
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollstore import _core
from rollstore.errors import FormatError
from rollstore.storage import codecs, values
from rollstore.storage.codecs import Codec, Compress
from rollstore.storage.locks import locked
from rollstore.storage.metadata import publishable
from rollstore.storage.replacing import FILE_MANAGERS_FILES, recorded_drafts, remove_leftovers, replacing
from rollstore.storage.schema import Dtypes, Extras, InfoKeys, Schema

if TYPE_CHECKING:
    from gymnasium import Space

PathLike = str | os.PathLike[str]
Metadata = Mapping[str, Any] | None

DESCRIPTION = "dataset.json"
# What a creation that was killed leaves in a folder, and what file managers put there.
_LITTER = (".tmp", *FILE_MANAGERS_FILES)
# `Path` leaves a URL one slash, and fsspec chains schemes with "::". One letter is a drive on Windows.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*:[/\\]")


def local_path(path: PathLike) -> Path:
    """An absolute path, which no library takes for a URI. A URL is refused, since it would name a local folder."""
    if _URL.match(str(path)):
        raise ValueError(
            f"expected a local path, got the URL {str(path)!r}: work on a local copy. "
            "For a local folder of such a name, give the absolute path"
        )
    return Path(path).expanduser().absolute()


def locate(path: PathLike) -> Path:
    """A local path with its links followed, which stays right when they or the working folder change."""
    return local_path(path).resolve()


def is_dataset(path: PathLike) -> bool:
    return (locate(path) / DESCRIPTION).is_file()


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and all(_is_litter(file.name) for file in path.iterdir()))


def _is_litter(name: str) -> bool:
    return name.startswith(_LITTER) or (name.startswith("replacement-") and _core.is_own_file(name))


def check_vacant(path: Path, overwrite: bool = False) -> None:
    if is_vacant(path):
        return
    if not is_dataset(path):
        raise FileExistsError(f"{path} exists and is not a rollstore dataset, so it is left alone")
    if not overwrite:
        raise FileExistsError(f"{path} already holds a dataset: give another path, or overwrite=True to replace it")


@cache
def _versions() -> dict[str, str]:
    from importlib.metadata import distributions

    installed = {name: next(iter(distributions(name=name)), None) for name in ("numpy", "gymnasium", "torch")}
    versions = {name: found.version for name, found in installed.items() if found is not None}
    return {"rollstore": _core.__version__, "python": platform.python_version(), **versions}


def create(
    path: PathLike, schema: Schema, metadata: Metadata, compress: Compress, given: Mapping[str, Codec] | None = None
) -> None:
    """The `given` codecs come before what `compress` says of their fields."""
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata: expected a dict, got {type(metadata).__name__}")
    schema, spelled = codecs.arrange(schema, compress, given or {})
    about = _about(schema.about, {"versions": _versions(), **(metadata or {})})
    remove_leftovers(locate(path).parent)
    check_vacant(locate(path))
    _core.create_dataset(locate(path), secrets.randbits(64), schema.fields, spelled, about)


def create_dataset(
    path: PathLike,
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    extras: Extras = None,
    reward_shape: Sequence[int] = (),
    dtypes: Dtypes = None,
    info: InfoKeys = (),
    metadata: Metadata = None,
    compress: Compress = False,
    optional_cost: bool = False,
) -> None:
    """Make an empty dataset for writers to join.

    `optional_cost` reserves the extra `cost`. Steps may come without it, and readers see it once one has come with it,
    so a cost that an env first reports late is not lost.
    """
    schema = Schema.make(observation_space, action_space, extras, reward_shape, dtypes, info, optional_cost)
    create(path, schema, metadata, compress)


def _about(schema: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    plain = values.loads(values.dumps(metadata, "metadata", exact=False))
    cleaned = values.dumps(publishable(plain), "metadata", exact=False)
    return f'{{"schema":{json.dumps(schema)},"metadata":{cleaned}}}'


def interpret(
    path: Path, about: str, fields: Sequence[tuple[Any, ...]], cost_given: bool = True
) -> tuple[Schema, dict[str, Any]]:
    """The schema and metadata in a description, if they agree with the fields that the core has checked."""
    try:
        described = values.loads(about)
        schema = Schema(described["schema"], hide_cost=described["schema"]["optional_cost"] and not cost_given)
        if fields != schema.fields:
            raise ValueError("its spaces are not those of its fields")
        return schema, dict(described["metadata"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FormatError(f"{path / DESCRIPTION} is malformed: {error!r}") from error


def given_schema(path: Path, cost_given: bool = True) -> Schema:
    """What a writer of this dataset takes."""
    stored, _ = interpret(path, *_core.describe(path), cost_given)
    given = codecs.given_sizes(codecs.by_name(stored, _core.codecs(path)))
    return codecs.resized(stored, given)


def update_metadata(path: PathLike, changes: Mapping[str, Any]) -> None:
    """Replace some top-level entries of the metadata, all at once."""
    folder = locate(path)
    with locked(folder):
        schema, metadata = interpret(folder, *_core.describe(folder))
        _core.set_about(folder, schema.fields, _about(schema.about, {**metadata, **changes}))


def replace_schema(path: Path, schema: Schema) -> None:
    """Give a draft other spaces, whose values are stored in the same way."""
    stored = interpret(path, *_core.describe(path))[0]
    given = codecs.given_sizes(codecs.by_name(stored, _core.codecs(path)))
    schema = codecs.resized(schema, {field.name: field.shape[:2] for field in stored.fields if field.name in given})
    _core.set_about(path, schema.fields, _about(schema.about, interpret(path, *_core.describe(path))[1]))


def staged(
    path: PathLike, overwrite: bool = False, *, keep: bool = False, check: Callable[[], None] = lambda: None
) -> AbstractContextManager[Path]:
    """A path beside `path` to build a dataset at, which takes its place only if all goes well.

    Whatever else is in the old folder moves into the new one. After an exception the old data is as it was.

    Args:
        keep: After an exception or a kill, leave a draft that has steps, since they could not be made again.
        check: Raises `FileExistsError` if the old dataset is not to be replaced after all.
    """
    target = locate(path)

    def check_target() -> None:
        check_vacant(target, overwrite)
        check()

    return replacing(target, check_target, is_dataset=True, is_recording=keep)


def check_no_unfinished_overwrite(path: Path) -> None:
    """Raise if `resume` could mean either the dataset at `path`, or a recording that was to replace it."""
    if not is_dataset(path):
        return
    drafts = [draft for draft in recorded_drafts(path) if is_dataset(draft)]
    if drafts:
        raise FileExistsError(
            f"resume: {path} still has the data that a run with overwrite=True was to replace, and that run's steps "
            f"are in {drafts[0]}. Give that path to complete the run, or move or delete it to go on with the old data"
        )
