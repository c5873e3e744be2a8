"""Copying views and buffers into a dataset, and merging several."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.errors import FormatError, NothingToSample
from rollstore.progress import progress_bar
from rollstore.storage import codecs, folder, manifest
from rollstore.storage.access import schema_of, verify_episodes
from rollstore.storage.annotating import stacked
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.bulk import ENCODED_INFO, add_steps
from rollstore.storage.codecs import Compress
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import Metadata, PathLike
from rollstore.storage.mapping import Map, MappedWriter, results_of
from rollstore.storage.merging import merged_columns, merged_metadata, merged_schema, merged_tasks
from rollstore.storage.schema import STEP_KEYS
from rollstore.storage.scratch import scratch_folder
from rollstore.storage.shares import ShareWriter
from rollstore.storage.source import Array, Steps
from rollstore.storage.tasks import store_tasks
from rollstore.storage.writer import DatasetWriter

_CHUNK_BYTES = 4 << 20


def save(
    source: Dataset | ReplayBuffer | Sequence[Dataset | ReplayBuffer],
    path: PathLike,
    *,
    extras: Sequence[str] | None = None,
    overwrite: bool = False,
    compress: Compress | None = None,
    progress: bool = False,
    map: Map | None = None,
    metadata: Metadata = None,
) -> Dataset:
    """Copy a dataset, a view or a buffer into a new dataset, or merge several, and return the new dataset.

    It streams a few megabytes at a time. The new dataset appears only when it is complete, so a failure changes
    nothing. A dataset's episodes are verified first, so that damage never gets new checksums. A buffer's writers may
    continue meanwhile; steps that they overwrite before they are copied are left out.

    Episode ids are renumbered from 0. The sources' policies and tasks stay distinct, and each source's metadata goes
    under `saved_from`. Annotations of steps become extras.

    Args:
        source: What to copy, or a list to merge. Sources whose spaces or fields differ are refused before anything is
            written. Bounds that `convert` has guessed may differ.
        path: The new dataset's folder.
        extras: The names of the extras to keep. The sources may then differ in the others. By default all are kept.
        overwrite: Replace the dataset at `path`. Other files in its folder stay. To drop episodes, save a view over its
            own dataset; that is refused if the dataset has grown or been annotated since it was opened.
        compress: True compresses, False decompresses, and an `rs.Jpeg` or an `rs.Video`
            [encodes images](datasets.md#jpeg-and-video). Fields that it leaves out are stored as in the first source.
        progress: Show a progress bar.
        map: A function that takes each episode, and returns an episode, a list of episodes, or None to drop it. Spaces
            and extras follow what it returns, and a new key with a single value becomes a column of `episodes`. The
            metadata is kept, and so are an episode's infos, seed, policy, task and annotations unless it returns
            others.
        metadata: Entries to add to the sources' metadata, or to replace.
    """
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(item, Dataset | ReplayBuffer) for item in sources):
        raise TypeError(f"source: expected a Dataset, a ReplayBuffer or a list of them, got {source!r:.80}")
    if map is not None and not callable(map):
        raise TypeError(f"map: expected a function of an episode, got {map!r:.80}")
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata: expected a dict, got {type(metadata).__name__}")
    first, schema = sources[0], merged_schema(sources if map is None else sources[:1], extras)
    # What a source has compressed in any way stays so, without further loss.
    usual = {name: "lz4" for name, codec in first._codecs.items() if codec != "raw"}
    chosen = {} if compress is None or map is not None else codecs.choices(schema, compress)
    kept = {} if map is not None else codecs.kept(schema, [item._codecs for item in sources], compress)
    given = {name: codec for name, codec in usual.items() if name not in chosen} | kept
    if map is not None and compress is None and (lossy := codecs.lossy(first._codecs)):
        warnings.warn(
            f"map: {lossy} are decoded and stored without loss, at many times the size. Pass compress=rs.Jpeg() or "
            "rs.Video() to encode them again, or use annotate, which copies nothing",
            stacklevel=2,
        )
    if compress is None:
        compress = "lz4" in first._codecs.values() or (map is not None and bool(usual))
    path = folder.locate(path)
    (merged, first_policies), (tasks, first_tasks) = merged_metadata(sources), merged_tasks(sources)
    merged, numbers = merged | dict(metadata or {}), list(zip(first_policies, first_tasks, strict=True))
    for reason in (reason for item in sources for reason in schema_of(item).lacking.values()):
        warnings.warn(f"the copy is without an annotation: {reason}", stacklevel=2)
    with folder.staged(path, overwrite, check=lambda: _check_unchanged(sources, path)) as draft:
        for item in sources:
            if isinstance(item, Dataset):
                verify_episodes(item)
        with progress_bar("save", sum(len(item) for item in sources), progress) as bar:
            if map is None:
                columns = merged_columns(sources)
                folder.create(draft, schema, merged, compress, given)
                with ShareWriter(draft, share=0, num_envs=None, encoded=kept) as writer:
                    for item, offsets in zip(sources, numbers, strict=True):
                        _copy(item, writer, offsets, kept, bar.update)
            else:
                with MappedWriter(draft, schema, merged, compress) as mapped:
                    for item, offsets in zip(sources, numbers, strict=True):
                        _map(item, map, mapped, offsets, extras, bar.update)
                    mapped.finish()
                if any(len(item) for item in sources) and folder.is_dataset(path) and not len(Dataset(draft)):
                    raise ValueError(f"map: expected it to return some episode to replace {path} with, got none")
                columns = {name: stacked(name, each) for name, each in mapped.columns.items()}
        if tasks:
            store_tasks(draft, tasks)
        if columns and len(written := Dataset(draft)):
            written.annotate(episodes=columns)
    return Dataset(path)


def _check_unchanged(sources: Sequence[Dataset | ReplayBuffer], path: Path) -> None:
    """Replacing a source that has changed since it was opened would drop what the caller has never seen."""
    own = [item for item in sources if isinstance(item, Dataset) and item.path == path]
    now = _core.Snapshot(path) if own and folder.is_dataset(path) else None
    if now is None or not (own := [item for item in own if item._snapshot.uid() == now.uid()]):
        return
    seen, listed = [entry for item in own for entry in item._annotations.entries()], []
    with suppress(FormatError):  # Opening it has warned of that.
        listed = manifest.read(now.folder(), now.uid())
    if now.pin() not in {item._snapshot.pin() for item in own} or any(entry not in seen for entry in listed):
        raise FileExistsError(f"{path} has changed since it was opened: open it again, or save to another path")


def _map(
    source: Dataset | ReplayBuffer,
    function: Map,
    writer: MappedWriter,
    offsets: tuple[int, int],
    extras: Sequence[str] | None,
    advance: Callable[[int], object],
) -> None:
    if isinstance(source, ReplayBuffer):  # Its writers may go on.
        with scratch_folder(writer.path.parent) as scratch:
            return _map(save(source, scratch / "snapshot"), function, writer, offsets, extras, advance)
    if source.info != writer.like.info:
        raise ValueError(f"info: expected {writer.like.info}, as in the first source, got {source.info}")
    is_alike = all(
        schema_of(source).about[key] == writer.like.about[key] for key in ("observation_space", "action_space")
    )
    dropped = [name for name in source.extras if extras is not None and name not in extras]
    for position in range(len(source.episodes["id"])):
        episode = source.episode(position)
        for result in results_of(function, episode, source):
            for key, offset in zip(("policy", "task"), offsets, strict=True):
                result |= {key: result[key] + offset} if key not in source.extras and result[key] >= 0 else {}
            kept = {key: value for key, value in result.items() if key not in dropped}
            writer.add(kept, episode if is_alike else {}, list(source._covering.of_episodes))
        advance(len(episode["terminated"]))


def _copy(
    source: Dataset | ReplayBuffer,
    writer: DatasetWriter,
    offsets: tuple[int, int],
    encoded: Collection[str],
    advance: Callable[[int], object],
) -> None:
    """Write all steps of a source. Its policies and its tasks are numbered from `offsets`."""
    raw, last_id = source._raw_table(), -2
    keys = [*STEP_KEYS, *writer._schema.extras]
    reader = source._encoded_reader(keys, encoded) if isinstance(source, Dataset) else source._reader(keys)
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
            policy=line["policy"] + offsets[0],
            task=np.where(line["task"] < 0, -1, line["task"] + offsets[1]),
            env=line["env"],
            reset_infos=reset_infos,
        )
        last_id = ids[-1] if len(ids) else last_id
        advance(len(planned))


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
