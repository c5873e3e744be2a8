"""`convert`: a foreign source becomes a dataset."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import numpy as np
from gymnasium import Space
from numpy.typing import DTypeLike

from rollstore.formats import hosted, registry, zipped
from rollstore.formats.containers import is_in_memory, opened
from rollstore.formats.steps.blame import blaming
from rollstore.formats.steps.given_spaces import with_spaces
from rollstore.formats.steps.recording import Ending, LastRow, Piece, Reading, Recording
from rollstore.notices import log_import_note
from rollstore.progress import progress_bar
from rollstore.storage import codecs
from rollstore.storage import folder as folders
from rollstore.storage.bulk import add_steps
from rollstore.storage.codecs import Compress
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import staged, update_metadata
from rollstore.storage.save import save
from rollstore.storage.schema import Schema
from rollstore.storage.scratch import scratch_folder
from rollstore.storage.shares import ShareWriter
from rollstore.storage.spaces import check_space


def convert(
    source: str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any] | Any,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    done: Ending | None = None,
    episode_length: int | None = None,
    last_row: LastRow | None = None,
    split: str | None = None,
    observation_space: Space[Any] | None = None,
    action_space: Space[Any] | None = None,
    overwrite: bool = False,
    compress: Compress = False,
    dtypes: Mapping[str, DTypeLike] | None = None,
    progress: bool = True,
) -> Dataset:
    """Make a dataset from another library's files, or from steps that you saved in your own way, and return it.

    A fact that the source does not show is asked for by an error. What was left out, and how the source was read, is
    logged and kept in `metadata["source"]["notes"]`. If anything goes wrong, `path` stays as it was.

    Args:
        source: A file, a folder or a hosted dataset's name; or a dict of arrays, a list or deque of transitions or
            episodes, or a DataFrame. No code in a file is run.
        path: The new dataset's folder.
        format: The name of [the source's format](../formats.md#converting). By default it is recognised from the
            content.
        done: "terminated" or "truncated": what a bare `done` flag means. Such a flag needs this or `episode_length`.
        episode_length: The time limit: an episode that reaches this many steps ends there, truncated. Unless `done`
            is given, a bare `done` flag is a truncation on that step, and a termination before it.
        last_row: In a source with `is_last`, whether that row is the "final" observation alone, or a real "step".
            It is needed if such a row has a reward.
        split: The split to take, of a source that has splits. By default all are taken.
        observation_space: The observation space, if you know it. Values get its shapes and dtypes.
        action_space: The action space, likewise.
        overwrite: Replace the dataset at `path`.
        compress: See [Compression](datasets.md#compression). A robot format's video and JPEG keep their bytes, unless
            this names another codec.
        dtypes: Narrower dtypes to store fields in, such as `{"obs": "float32"}`.
        progress: Show progress bars.

    Raises:
        FormatError: The source cannot be read. The message names the file, and the key or the episode.
    """
    if format is not None and format not in registry.READABLE:
        raise ValueError(f"format must be one of {', '.join(registry.READABLE)}, got {format!r}")
    if done is not None and done not in get_args(Ending):
        raise ValueError(f"done must be 'terminated' or 'truncated', got {done!r}")
    if episode_length is not None and (not isinstance(episode_length, Integral) or episode_length < 1):
        raise ValueError(f"episode_length must be a positive integer, got {episode_length!r}")
    if last_row is not None and last_row not in get_args(LastRow):
        raise ValueError(f"last_row must be 'final' or 'step', got {last_row!r}")
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if space is not None:
            check_space(name, space)
    if not (isinstance(source, str | os.PathLike) or is_in_memory(source)):
        raise TypeError(
            f"source must be a path, a hosted name, a dict, a list or a DataFrame, got {type(source).__name__}"
        )

    file, entry = None, None
    if isinstance(source, str | os.PathLike):
        file = folders.local_path(source)
        if not file.exists():
            entry = hosted.lookup(os.fspath(source))
    path = folders.locate(path)
    if file is not None and entry is None and file.resolve().is_relative_to(path):
        raise ValueError(f"the dataset at {path} would replace its own source, {file}")

    if file is not None and (folder := zipped.folder_in(file)) is not None:
        options = format, done, episode_length, last_row, split, observation_space, action_space, dtypes
        if any(option is not None for option in options):
            raise ValueError(f"{file} holds a rollstore dataset, which is copied as it is: leave out the other options")
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(path.parent) as scratch:
            with blaming(file):
                zipped.unpack(file, folder, scratch)
                sent = Dataset(scratch)
            saved = save(sent, path, overwrite=overwrite, compress=compress or None, progress=progress)
            del sent  # Windows cannot remove it while it is mapped.
        return saved

    with staged(path, overwrite=overwrite) as draft:
        if entry is not None:
            file, episode_length = hosted.fetch(entry.name, progress=progress), episode_length or entry.episode_length
        label = file or f"the {type(source).__name__}"
        with ExitStack() as stack:
            found = stack.enter_context(opened(file or source, label, draft.parent))
            reading = Reading(*found, file, done, episode_length, stack, last_row, split)
            with blaming(label):
                format, read = registry.reader(reading, format)
                recording = with_spaces(read(reading), observation_space, action_space, reading)
            if reading.split is not None:
                raise ValueError(f"split: {label} has no splits, got {split!r}")
            if action_space is not None:
                reading.notes = [note for note in reading.notes if not note.startswith("the action space")]
            _store(recording, label, draft, progress, reading.metadata, compress, dtypes)

        _note_boundaries(Dataset(draft).episodes, reading)
        _add_columns(Dataset(draft), reading)
        for note in reading.notes:
            log_import_note(label, note)
        origin = {"format": format, "path": file and file.name, "notes": reading.notes, **reading.origin}
        update_metadata(
            draft, {"source": {**origin, "done": done, "episode_length": episode_length and int(episode_length)}}
        )
    return Dataset(path)


def _store(
    recording: Recording, label: object, path: Path, progress: bool, metadata: Any, compress: Compress, dtypes: Any
) -> None:
    spaces = recording.observation_space, recording.action_space
    schema = Schema.make(*spaces, recording.extras, recording.reward_shape, dtypes, recording.infos or ())
    chosen = {} if compress is False else codecs.choices(schema, compress)
    if any(chosen.get(name, True) is not True for name in recording.encoded):
        with scratch_folder(path.parent) as scratch:  # From a dataset, all cores decode.
            _store(recording, label, scratch / "kept", progress, metadata, False, dtypes)
            save(Dataset(scratch / "kept"), path, compress=compress, progress=progress, metadata=metadata)
        return
    folders.create(path, schema, metadata, compress, recording.encoded)
    with (
        ShareWriter(path, share=0, num_envs=None, encoded=recording.encoded) as writer,
        progress_bar("convert", recording.steps, progress) as bar,
        ThreadPoolExecutor(1, "rollstore-convert") as reader,
    ):
        # Reading, inflating and checksums overlap with writing: none of them holds the GIL.
        ahead = reader.submit(_next, recording.pieces, label)
        while (piece := ahead.result()) is not None:
            ahead = reader.submit(_next, recording.pieces, label)
            steps, marks = piece
            add_steps(writer, steps, **marks)
            bar.update(len(steps["reward"]))


def _next(pieces: Iterator[Piece], label: object) -> Piece | None:
    with blaming(label):
        return next(pieces, None)


def _add_columns(data: Dataset, reading: Reading) -> None:
    for name, values in reading.episodes.items():
        try:
            data = data.annotate(episodes={name: np.array(values)})
        except (TypeError, ValueError) as error:
            reading.note(f"the episodes' {name!r} is left out: {error}")


def _note_boundaries(episodes: Mapping[str, Any], reading: Reading) -> None:
    total = len(episodes["length"])
    if cut := int((episodes["end"] == "cut").sum()):
        reading.note(f"{cut} of {total} episodes break off without an end flag, and are stored as cut")
    if unknown := int((episodes["start"] == "unknown").sum()):
        reading.note(f"{unknown} of {total} episodes may not begin at a reset, and their start is stored as unknown")
    if lacking := total - int(episodes["has_final_obs"].sum()):
        reading.note(
            f"{lacking} of {total} episodes lack their final observation; "
            "the last step of each counts in its return, but is sampled only if it terminated"
        )
