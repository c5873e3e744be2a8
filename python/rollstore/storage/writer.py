"""Writing a dataset."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from rollstore import _core
from rollstore.interrupts import deferred
from rollstore.storage import codecs, folder
from rollstore.storage.annotations import check_not_hidden
from rollstore.storage.codecs import Compress
from rollstore.storage.folder import Metadata, PathLike
from rollstore.storage.postponed import make_postponed_calls, postpone
from rollstore.storage.schema import Dtypes, Extras, InfoKeys, Schema
from rollstore.storage.target import Target, check_num_envs

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.typing import ArrayLike


class _NeverClosed(Exception):
    """A writer was dropped without `close()`, perhaps because its program failed."""


class DatasetWriter(Target):
    """Writes steps into a dataset, a folder that may grow far beyond memory.

    Ended episodes are committed in the background about twice a second; `flush` and `close` commit everything. Use it
    as a context manager, or call `close`. [Durability](datasets.md#durability) says what survives a failure.

    Args:
        path: The dataset's folder.
        observation_space: One env's observation space. See [Spaces and values](datasets.md#spaces-and-values).
        action_space: One env's action space.
        num_envs: With None, `add` takes one step a call. With a number, it takes a leading axis with a step for each
            env.
        extras: Further fields of each step, by name: a Gymnasium space or `(shape, dtype)`, as in
            `{"log_prob": ((), "float32")}`. An extra named `cost` is summed for each episode.
        reward_shape: The shape of one step's reward: `(agents,)` for several agents.
        dtypes: Narrower dtypes to store fields in: `{"obs": "float32"}`, or `{"obs/camera": "float16"}` for one leaf.
        info: The [info keys](datasets.md#infos) to store, of the infos given to `add`, or True for whole infos.
        metadata: A dict of anything that JSON can hold. It becomes part of `Dataset.metadata`.
        compress: True for lossless LZ4, an `rs.Jpeg` or an `rs.Video` for images, or a dict of these by key. See
            [Compression](datasets.md#compression).
        append: Add to the dataset at `path`, or create it. Its spaces and fields must be the same. It keeps its
            codecs, so `compress` must name the same JPEG or video, or be left out. Several processes may append at
            once, each with a writer of its own.
        overwrite: Replace the dataset at `path`, at `close` and only if no exception came first. Other files in its
            folder stay.

    Attributes:
        path: The dataset's folder.
        num_envs: As it was given.
    """

    path: Path
    _pid: int | None = None

    def __init__(
        self,
        path: PathLike,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        num_envs: int | None = None,
        extras: Extras = None,
        reward_shape: Sequence[int] = (),
        dtypes: Dtypes = None,
        info: InfoKeys = (),
        metadata: Metadata = None,
        compress: Compress = False,
        append: bool = False,
        overwrite: bool = False,
    ) -> None:
        if append and overwrite:
            raise ValueError("expected append=True or overwrite=True, got both")
        num_envs, target = check_num_envs(num_envs), folder.locate(path)
        schema = Schema.make(observation_space, action_space, extras, reward_shape, dtypes, info)
        with ExitStack() as replacing:
            where = target
            if overwrite and folder.is_dataset(target):
                where = replacing.enter_context(folder.staged(target, overwrite=True, keep=True))
            try:
                folder.create(where, schema, metadata, compress)
            except FileExistsError:
                if not (append and folder.is_dataset(where)):
                    raise
                _check_append(where, schema, compress)
                if metadata:
                    folder.update_metadata(where, metadata)
            with deferred():
                self._start(where, num_envs)
                vars(self).update(path=target)
                self._replacing.push(replacing.pop_all())

    def _start(
        self,
        path: Path,
        num_envs: int | None,
        first_env: int = 0,
        share: tuple[int, int] | None = None,
        encoded: Collection[str] = (),
    ) -> None:
        self._schema = folder.given_schema(path)
        stored = codecs.by_name(self._schema, _core.codecs(path))
        if any(codecs.kind_of(codec) == "video" and name not in encoded for name, codec in stored.items()):
            import_module("rollstore.storage.video")  # Without PyAV, steps would be taken that cannot be stored.
        numbers = [number for number, field in enumerate(self._schema.fields) if field.name in encoded]
        self._series = self._open_files(path, self._schema.arguments(), num_envs, first_env, share, numbers)
        self.path, self.num_envs, self._replacing, self._pid = path, num_envs, ExitStack(), os.getpid()
        # Where the files are. While a dataset is being replaced, that is not yet `path`.
        self._folder = path
        _OPEN.add(self)
        _REPLACING.add(self._replacing)

    @property
    def closed(self) -> bool:
        """Whether it can no longer write."""
        return self._pid != os.getpid()

    def cut(self, envs: ArrayLike | None = None) -> None:
        """End open episodes as cut. The next step of each env starts a new episode.

        Args:
            envs: The envs whose episodes end. By default all.
        """
        if _core.is_encoding():
            postpone(lambda: self.cut(envs))
        else:
            super().cut(envs)

    def flush(self) -> None:
        """Make every added step durable. An open episode reads as cut until more of it is committed."""
        if _core.is_encoding():
            postpone(self.flush)
        else:
            self._flush()

    def close(self) -> None:
        """Cut the open episodes, commit everything, and stop writing. Closing again does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> DatasetWriter:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.closed:
            return
        if _core.is_encoding():
            postpone(lambda: self.__exit__(kind, error, trace))
            return
        with deferred(), self._replacing:
            self._pid = None
            _REPLACING.discard(self._replacing)
            self._close()
            self._replacing.__exit__(kind, error, trace)

    def __del__(self) -> None:
        if self._pid is not None:  # Late in an exit, this module's names are gone.
            self.__exit__(_NeverClosed, _NeverClosed(), None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DatasetWriter belongs to one process: open another there with append=True")

    def __repr__(self) -> str:
        return f"DatasetWriter({str(self.path)!r}, num_envs={self.num_envs}{', closed' if self.closed else ''})"


def _check_append(path: Path, schema: Schema, compress: Compress) -> None:
    stored = folder.given_schema(path)
    if stored.about["optional_cost"] and "cost" not in schema.extras:
        stored = folder.given_schema(path, _core.cost_given(path))
    difference = stored.difference(schema)
    if difference:
        raise ValueError(f"cannot append to {path}: {difference}")
    check_not_hidden(path, schema.extras)
    codecs.check_same(schema, compress, codecs.by_name(stored, _core.codecs(path)))


_OPEN: weakref.WeakSet[DatasetWriter] = weakref.WeakSet()
# A draft that was collected along with its writer would be removed as empty, before the steps are committed.
_REPLACING: set[ExitStack] = set()


@atexit.register
def _keep_what_was_written() -> None:
    with deferred(), ExitStack() as last_first:
        last_first.callback(_abandon_drafts)
        last_first.callback(make_postponed_calls)
        for writer in _OPEN:
            last_first.callback(writer.__del__)
        last_first.callback(make_postponed_calls)


def _abandon_drafts() -> None:
    """Those of writers whose finalizer Ctrl-C has ended."""
    while _REPLACING:
        _REPLACING.pop().__exit__(_NeverClosed, _NeverClosed(), None)
