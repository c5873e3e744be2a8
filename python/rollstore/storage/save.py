"""Copying views and buffers into a dataset, and merging several."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arguments import names
from rollstore.errors import NothingToSample
from rollstore.notices import Notice
from rollstore.progress import progress_bar
from rollstore.storage import codecs, folder
from rollstore.storage.access import schema_of, verify_episodes
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.bulk import ENCODED_INFO, add_steps
from rollstore.storage.codecs import Compress
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import Metadata, PathLike
from rollstore.storage.labels import CopiedLabels, MappedLabels, add_column, keeping
from rollstore.storage.mapping import MappedWriter
from rollstore.storage.merging import merged_metadata, merged_schema, merged_tasks
from rollstore.storage.observed import stacked
from rollstore.storage.results import Map, Original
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
    annotations: Sequence[str] | None = None,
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

    Episode ids are renumbered from 0. The sources' policies and tasks stay distinct, and each source's name and
    metadata go under `saved_from`. Each episode keeps its annotations. One of steps becomes an extra if all have it.

    Args:
        source: What to copy, or a list to merge. Sources whose spaces or fields differ are refused before anything is
            written. Bounds that `convert` has guessed may differ.
        path: The new dataset's folder.
        extras: The names of the extras to keep. The sources may then differ in the others. By default all are kept.
        annotations: The names of the annotations to keep. By default all are kept, and one that cannot be is refused.
        overwrite: Replace the dataset at `path`. Other files in its folder stay. To drop episodes, save a view over its
            own dataset; that is refused if the dataset has grown, or been annotated or replaced, since it was opened.
        compress: True compresses, False decompresses, and an `rs.Jpeg` or an `rs.Video`
            [encodes images](datasets.md#jpeg-and-video). Fields that it leaves out are stored as in the first source.
        progress: Show a progress bar.
        map: A function that takes each episode, and returns an episode, a list of episodes, or None to drop it. Spaces
            and extras follow what it returns, and a new key with a single value becomes a column of `episodes`. See
            [Mapping episodes](datasets.md#mapping-episodes).
        metadata: Entries to add to the sources' metadata, or to replace.
    """
    sources: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(item, Dataset | ReplayBuffer) for item in sources):
        raise TypeError(f"source: expected a Dataset, a ReplayBuffer or a list of them, got {source!r:.80}")
    if map is not None and not callable(map):
        raise TypeError(f"map: expected a function of an episode, got {map!r:.80}")
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata: expected a dict, got {type(metadata).__name__}")
    if isinstance(extras, str) or not isinstance(extras, Collection | None):
        raise ValueError(f"extras: expected a list of names, got {extras!r}")
    path = folder.locate(path)
    own = [item for item in sources if isinstance(item, Dataset) and item.path == path]
    if annotations is not None:
        sources = keeping(sources, names("annotations", annotations))
    merged, first_policies = merged_metadata(sources)
    tasks, first_tasks = merged_tasks(sources)
    offsets = list(zip(first_policies, first_tasks, strict=True))
    job: _Copy | _Mapped
    if map is None:
        job = _Copy(sources, offsets, extras, compress)
    else:
        job = _Mapped(sources, offsets, extras, compress, map, path)
    with folder.staged(path, overwrite, check=lambda: _check_unchanged(own, path)) as draft:
        for item in sources:
            if isinstance(item, Dataset):
                verify_episodes(item)
        with progress_bar("save", sum(len(item) for item in sources), progress) as bar:
            job.write(draft, merged | dict(metadata or {}), bar.update)
        if tasks:
            store_tasks(draft, tasks)
    return Dataset(path)


def _check_unchanged(own: Sequence[Dataset], path: Path) -> None:
    """Replacing a source that has changed since it was opened would drop what the caller has never seen."""
    if not own or not folder.is_dataset(path):
        return
    now = Dataset(path)
    seen = [entry for item in own for entry in item._annotations.entries()]
    has_same_steps = now._snapshot.pin() in {item._snapshot.pin() for item in own}
    if not has_same_steps or any(entry not in seen for entry in now._annotations.entries()):
        raise FileExistsError(f"{path} has changed since it was opened: open it again, or save to another path")


class _Copy:
    """Writes the steps of the sources as they are. `offsets` has where each one's policies and tasks start."""

    def __init__(
        self,
        sources: Sequence[Dataset | ReplayBuffer],
        offsets: Sequence[tuple[int, int]],
        extras: Sequence[str] | None,
        compress: Compress | None,
    ) -> None:
        self._labels, self._offsets = CopiedLabels(sources, extras), offsets
        self._schema = merged_schema(self._labels.sources, self._labels.extras)
        stored = sources[0]._codecs
        chosen = {} if compress is None else codecs.choices(self._schema, compress)
        self._kept = codecs.kept(self._schema, [item._codecs for item in sources], compress)
        # What the first source has compressed in any way stays so, without further loss.
        usual = {name: "lz4" for name, codec in stored.items() if codec != "raw" and name not in chosen}
        self._codecs = usual | self._kept
        self._compress = "lz4" in stored.values() if compress is None else compress

    def write(self, draft: Path, metadata: Mapping[str, Any], advance: Callable[[int], object]) -> None:
        folder.create(draft, self._schema, metadata, self._compress, self._codecs)
        firsts = [0]
        with ShareWriter(draft, share=0, num_envs=None, encoded=self._kept) as writer:
            for item, offsets in zip(self._labels.sources, self._offsets, strict=True):
                firsts.append(firsts[-1] + _copy(item, writer, offsets, self._kept, advance))
        self._labels.write(draft, firsts)


class _Mapped:
    """Writes what `function` makes of each episode of the sources, for the dataset at `target`."""

    def __init__(
        self,
        sources: Sequence[Dataset | ReplayBuffer],
        offsets: Sequence[tuple[int, int]],
        extras: Sequence[str] | None,
        compress: Compress | None,
        function: Map,
        target: Path,
    ) -> None:
        self._sources, self._offsets, self._extras, self._compress = sources, offsets, extras, compress
        self._function, self._target = function, target
        self._labels, self._schema = MappedLabels(sources), merged_schema(sources[:1], extras)

    def write(self, draft: Path, metadata: Mapping[str, Any], advance: Callable[[int], object]) -> None:
        stored, compress = self._sources[0]._codecs, self._compress
        if compress is None:
            compress = any(codec != "raw" for codec in stored.values())
        with MappedWriter(draft, self._schema, metadata, compress) as writer:
            for number, item in enumerate(self._sources):
                if isinstance(item, Dataset):
                    self._map(number, item, writer, advance)
                else:  # A buffer's writers may go on.
                    with scratch_folder(draft.parent) as scratch:
                        self._map(number, save(item, scratch / "snapshot"), writer, advance)
            writer.finish()
        written = Dataset(draft)
        if not len(written) and any(len(item) for item in self._sources) and folder.is_dataset(self._target):
            raise ValueError(f"map: expected it to return some episode to replace {self._target} with, got none")
        for name, values in writer.columns.items():
            add_column(draft, name, np.array(list(values)), stacked(name, list(values.values())))
        decoded = [name for name in codecs.lossy(stored) if name in written._codecs]
        if decoded and self._compress is None:
            Notice.PICTURES_DECODED.warn(
                f"map: {decoded} are decoded and stored without loss, at many times the size. Pass compress=rs.Jpeg() "
                "or rs.Video() to encode them again, or use annotate, which copies nothing"
            )

    def _renumber(self, line: dict[str, Any], number: int) -> None:
        """Turn the positions of a policy and a task in source `number` into those in the merged lists."""
        for key, firsts in zip(("policy", "task"), zip(*self._offsets, strict=True), strict=True):
            if line[key] < 0:
                continue
            if any(firsts[number] < first <= firsts[number] + line[key] for first in firsts):
                raise ValueError(f"map: expected a {key} that source {number} has, got {line[key]}; merge them first")
            line[key] += firsts[number]

    def _map(self, number: int, source: Dataset, writer: MappedWriter, advance: Callable[[int], object]) -> None:
        schema, like = schema_of(source), self._schema
        if source.info != like.info:
            raise ValueError(f"info: expected {like.info}, as in the first source, got {source.info}")
        is_alike = all(schema.about[key] == like.about[key] for key in ("observation_space", "action_space"))
        is_alike &= all(extra in schema.about["extras"] for extra in like.about["extras"])
        dropped = [name for name in source.extras if self._extras is not None and name not in self._extras]
        only_copies = schema.annotations if source.path == self._target else ()
        for position in range(source._stored_source.episode_count()):
            original = Original(source, position, self._labels.at(number, position), self._labels.names)
            for result in original.results(self._function):
                lost = [name for name in only_copies if name not in (*result.fields, *dropped, *original.deleted)]
                if lost:
                    raise ValueError(
                        f"map: expected it to return the annotations {lost}, since {self._target} has their only copy. "
                        "To drop them, pass annotations= with the names of those to keep"
                    )
                for name in dropped:
                    result.fields.pop(name, None)
                self._renumber(result.line, number)
                writer.add(result, original.episode if is_alike else {})
            advance(len(original.episode["terminated"]))


def _copy(
    source: Dataset | ReplayBuffer,
    writer: DatasetWriter,
    offsets: tuple[int, int],
    encoded: Collection[str],
    advance: Callable[[int], object],
) -> int:
    """Write all steps of a source, and count its episodes. Its policies and its tasks are numbered from `offsets`."""
    raw, last_id, episodes = source._raw_table(), -2, 0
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
        episodes += int(first.sum())
        advance(len(planned))
    return episodes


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
