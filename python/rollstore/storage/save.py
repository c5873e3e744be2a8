"""Copying views and buffers into a dataset, and merging several."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.errors import NothingToSample
from rollstore.progress import progress_bar
from rollstore.storage import folder
from rollstore.storage.access import verify_episodes
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.bulk import ENCODED_INFO, add_steps
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import PathLike
from rollstore.storage.schema import STEP_KEYS, Schema
from rollstore.storage.shares import ShareWriter
from rollstore.storage.source import Array, Steps
from rollstore.storage.spaces import Json
from rollstore.storage.writer import DatasetWriter

_CHUNK_BYTES = 4 << 20


def save(
    source: Dataset | ReplayBuffer | Sequence[Dataset | ReplayBuffer],
    path: PathLike,
    *,
    extras: Sequence[str] | None = None,
    overwrite: bool = False,
    compress: bool | None = None,
    progress: bool = False,
) -> Dataset:
    """Copy a dataset, a view or a buffer into a new dataset, or merge a list of them. Ids are renumbered from 0.

    The new dataset appears only when it is whole, so a failure changes nothing, even if `path` is a source's own.
    Of a buffer that is being written, the steps that are overwritten before they are copied are left out.
    A dataset's episodes are verified first, so that damage never gets new checksums.

    Args:
        source: What to copy. All must have the same spaces and fields.
        path: The new dataset's folder.
        extras: The names of the extras to keep, if not all. The sources may differ in the others.
        overwrite: Replace a dataset that is at `path`. Other files in its folder are kept.
        compress: Whether to compress large fields; None does as the first source does.
        progress: Show a progress bar.
    """
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(item, Dataset | ReplayBuffer) for item in sources):
        raise TypeError(f"source: expected a Dataset, a ReplayBuffer or a list of them, got {source!r:.80}")
    first, schemas = sources[0], [_keeping(item._schema, extras) for item in sources]
    for number, other in enumerate(schemas):
        if difference := schemas[0].difference(other):
            raise ValueError(f"cannot merge source {number} with the first: {difference}")
    if compress is None:
        compress = isinstance(first, Dataset) and first._snapshot.is_compressed()
    path = folder.locate(path)
    metadata, first_policies = _merge_metadata(sources)
    with folder.staged(path, overwrite, check=lambda: _check_unchanged(sources, path)) as draft:
        folder.create(draft, schemas[0], metadata, compress)
        bar = progress_bar("save", sum(map(len, sources)), progress)
        with bar, ShareWriter(draft, share=0, num_envs=None) as writer:
            for item, first_policy in zip(sources, first_policies, strict=True):
                if isinstance(item, Dataset):
                    verify_episodes(item)
                for count in _copy(item, writer, first_policy):
                    bar.update(count)
    return Dataset(path)


def _check_unchanged(sources: Sequence[Dataset | ReplayBuffer], path: Path) -> None:
    """Replacing a source that has grown since it was opened would drop steps that the caller has never seen."""
    own = [item._snapshot for item in sources if isinstance(item, Dataset) and item.path == path]
    now = _core.Snapshot(path) if own and folder.is_dataset(path) else None
    pins = {snapshot.pin() for snapshot in own if now and snapshot.uid() == now.uid()}
    if now and pins and now.pin() not in pins:
        raise FileExistsError(f"{path} has changed since it was opened: open it again, or save to another path")


def _keeping(schema: Schema, names: Sequence[str] | None) -> Schema:
    """The schema with only these extras. None leaves out just a cost that was reserved and never given."""
    if names is None:
        names = list(schema.extras)
    if isinstance(names, str) or not all(name in schema.extras for name in names):
        raise ValueError(f"extras: expected a list of names among {list(schema.extras)}, got {names!r}")
    extras = [[name, space] for name, space in schema.about["extras"] if name in names]
    about: Json = schema.about | {"extras": extras, "optional_cost": False}
    kept = {field.name for field in Schema(about).fields}
    return Schema(about | {"dtypes": {name: dtype for name, dtype in about["dtypes"].items() if name in kept}})


def _merge_metadata(sources: Sequence[Dataset | ReplayBuffer]) -> tuple[dict[str, Any], list[int]]:
    """The entries that all sources agree on, with their policies in one list, and where each one's start in it."""
    each = [source.metadata if isinstance(source, Dataset) else {} for source in sources]
    merged = {key: value for key, value in each[0].items() if all(other.get(key) == value for other in each)}
    # A copy is not the run that `resume=True` could complete, and is written by today's versions.
    merged = {key: value for key, value in merged.items() if key not in ("collect", "versions")}
    merged["saved_from"] = [
        {"path": source.path, "metadata": {key: value for key, value in metadata.items() if key != "saved_from"}}
        for source, metadata in zip(sources, each, strict=True)
    ]
    if not any(isinstance(metadata.get("policies"), list) for metadata in each):
        return merged, [0] * len(sources)
    # Views of one dataset share its entries.
    lists: dict[object, list[Any]] = {}
    origins = []
    for source, metadata in zip(sources, each, strict=True):
        named = metadata["policies"] if isinstance(metadata.get("policies"), list) else []
        origins.append((source.path or id(source), repr(named)))
        policies = lists.setdefault(origins[-1], list(named))
        policies += [{"name": "unknown"}] * (int(source._raw_table()["policy"].max(initial=0)) + 1 - len(policies))
    starts = dict(zip(lists, accumulate(map(len, lists.values()), initial=0), strict=False))
    return merged | {"policies": list(chain(*lists.values()))}, [starts[origin] for origin in origins]


def _copy(source: Dataset | ReplayBuffer, writer: DatasetWriter, first_policy: int) -> Iterator[int]:
    """Write all steps of a source, and yield how many as it goes."""
    raw, last_id = source._raw_table(), -2
    reader = source._reader([*STEP_KEYS, *writer._schema.extras])
    for planned, marks in source._stretches(raw, _CHUNK_BYTES):
        steps, kept = _read(source, reader, planned, raw["env"][marks["episode"]])
        ids, marks = planned[kept], {key: column[kept] for key, column in marks.items()}
        # Where a buffer's steps were overwritten meanwhile, what follows is a fragment.
        first = marks["first"] | (np.diff(ids, prepend=last_id) != 1)
        line = {key: column[marks["episode"]] for key, column in raw.items() if key not in ("reward", "cost", "id")}
        reset_infos = None
        if isinstance(source, Dataset) and source.info:
            before, steps[ENCODED_INFO] = source._info_texts.take(ids)
            reset_infos = list(before[first])
        add_steps(
            writer,
            steps,
            first=first,
            unknown_start=line["unknown_start"] | ~marks["first"],
            no_next_obs=marks["last"] & ~line["has_final_obs"],
            seed=line["seed"],
            has_seed=line["has_seed"],
            policy=line["policy"] + first_policy,
            task=line["task"],
            env=line["env"],
            reset_infos=reset_infos,
        )
        last_id = ids[-1] if len(ids) else last_id
        yield len(planned)


def _read(source: Dataset | ReplayBuffer, reader: _core.Reader, ids: Array, envs: Array) -> tuple[Steps, Array | slice]:
    """The steps that are still there, and which of `ids` they are."""
    kept: Array | slice = slice(None)
    margin = 0
    while True:
        try:
            return reader.take(np.ascontiguousarray(ids[kept])), kept
        except NothingToSample:
            kept = ids >= np.array([oldest for oldest, _, _ in source._source.lanes()])[envs] + margin
            margin = 2 * margin + 1
