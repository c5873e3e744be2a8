"""OmniSafe's offline datasets."""

from __future__ import annotations

import os
import weakref
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from rollstore.arguments import whole_number
from rollstore.formats import convert, hosted
from rollstore.formats.containers import npz
from rollstore.sampling.sampler import Sampler
from rollstore.storage.folder import local_path
from rollstore.storage.scratch import scratch_folder

_CPU = torch.device("cpu")


class OfflineDataset(torch.utils.data.Dataset[tuple[torch.Tensor, ...]]):
    """Rows of ``(obs, action, reward, cost, next_obs, done)``, as float32 with scalars of shape (1,).

    Each of the six is also an attribute that holds all rows. Items and samples show changes made to it.

    Args:
        dataset_name: The path of an npz file, or the name of one of OmniSafe's hosted datasets.
        batch_size: How many rows `sample` gives.
        gpu_threshold: Data of at most this many MiB moves to `device` at once. More stays on disk, and a field is
            read into the CPU's memory only if its attribute is used.
        device: Where items and samples are.
        seed: Seeds `sample`. By default it is drawn from torch, so that ``torch.manual_seed`` repeats a run.
    """

    _FIELDS: ClassVar[tuple[str, ...]] = ("obs", "action", "reward", "cost", "next_obs", "done")

    def __init__(
        self,
        dataset_name: str | os.PathLike[str],
        batch_size: int = 256,
        gpu_threshold: float = 1024,
        device: torch.device | str = _CPU,
        *,
        seed: int | None = None,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._device = torch.device(device)
        self._seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._sampler: Sampler | None = None
        self._episode_length = None
        file = local_path(dataset_name)
        if not file.exists():
            entry = hosted.lookup(os.fspath(dataset_name))
            file, self._episode_length = hosted.fetch(entry.name), entry.episode_length

        held = ExitStack()
        folder = held.enter_context(scratch_folder())
        weakref.finalize(self, _release, held, os.getpid())
        # Whichever way `done` is read, it comes back as the one flag that it was.
        self._data = convert(file, Path(folder, "steps"), format="omnisafe", done="terminated", progress=False)
        if not len(self._data):
            raise ValueError(f"{file} has no rows")
        # A dataset does not keep a reset observation as a final one, but OmniSafe's items have it.
        table = self._data.episodes
        self._reset_rows = (np.cumsum(table["length"], dtype=np.int64) - 1)[~table["has_final_obs"]]
        self._reset_obs = _next_obs_at(file, self._reset_rows, folder)
        row_bytes = sum(value.nbytes for value in self._read(np.zeros(1, np.int64), self._FIELDS).values())
        if row_bytes * len(self) <= gpu_threshold * 2**20:
            for name, value in self._read(np.arange(len(self)), self._FIELDS).items():
                setattr(self, name, value.to(self._device))

    def __len__(self) -> int:
        return len(self._data)

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self._FIELDS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = self._read(np.arange(len(self)), (name,))[name]
        setattr(self, name, value)
        return value

    def __getitem__(self, index: Any) -> tuple[torch.Tensor, ...]:
        return self._gather(index, lambda values: values[index])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sampler": None}

    def sample(self) -> tuple[torch.Tensor, ...]:
        """Return `batch_size` rows, drawn uniformly with replacement."""
        if self._sampler is None:
            self._sampler = Sampler(self._data, self._batch_size, fields=["step_id"], seed=self._seed)
        rows = self._sampler.sample()["step_id"].long()
        # Much faster than indexing, which also has to serve masks and negative positions.
        return self._gather(rows, lambda values: values.index_select(0, rows.to(values.device)))

    def _gather(self, index: Any, pick: Callable[[torch.Tensor], torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The rows at `index`: by `pick` from the fields that are in memory, and the rest from disk."""
        held = vars(self)
        item = {name: pick(held[name]) for name in self._FIELDS if name in held}
        if on_disk := tuple(name for name in self._FIELDS if name not in held):
            rows = self._rows(index)
            for name, value in self._read(rows.ravel(), on_disk).items():
                item[name] = value.reshape(*rows.shape, *value.shape[1:])
        return tuple(item[name].to(self._device) for name in self._FIELDS)

    def _rows(self, index: Any) -> NDArray[np.int64]:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        rows = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
        if rows.dtype == np.bool_ and rows.shape == (len(self),):
            return np.flatnonzero(rows)
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < -len(self) or rows.max() >= len(self)):
            raise IndexError(f"expected integers that index {len(self)} rows, got {index!r}")
        return np.asarray(rows % len(self), np.int64)

    def _read(self, rows: NDArray[np.int64], names: tuple[str, ...]) -> dict[str, torch.Tensor]:
        """Read fields in pieces, so that one field of a large dataset costs no more memory than it takes."""
        result = {}
        for start in range(0, max(len(rows), 1), 65_536):
            piece = rows[start : start + 65_536]
            steps = self._data[piece]
            for name in names:
                values = self._field(name, piece, steps)
                values = values[:, None] if values.ndim == 1 else values
                if name not in result:
                    result[name] = np.empty((len(rows), *values.shape[1:]), np.float32)
                result[name][start : start + len(piece)] = values
        return {name: torch.from_numpy(values) for name, values in result.items()}

    def _field(self, name: str, rows: NDArray[np.int64], steps: dict[str, Any]) -> Any:
        if name == "done":
            return steps["terminated"] | steps["truncated"]
        values = steps[name]
        if name == "next_obs" and len(self._reset_rows):
            at_reset = np.isin(rows, self._reset_rows)
            values[at_reset] = self._reset_obs[np.searchsorted(self._reset_rows, rows[at_reset])]
        return values


class OfflineDatasetWithInit(OfflineDataset):
    """An `OfflineDataset` with a seventh field, `init_obs`: the first observation of the row's episode.

    It takes the same arguments. If the file has no `init_obs`, it is worked out from the episode boundaries.
    """

    _FIELDS = (*OfflineDataset._FIELDS, "init_obs")
    _starts: NDArray[np.int64] | None = None

    def _field(self, name: str, rows: NDArray[np.int64], steps: dict[str, Any]) -> Any:
        if name != "init_obs" or (name in steps and not self._episode_length):
            return super()._field(name, rows, steps)
        if self._episode_length:
            return self._data[rows - rows % self._episode_length]["obs"]
        if self._starts is None:
            lengths = self._data.episodes["length"].astype(np.int64)
            self._starts = np.cumsum(lengths) - lengths
        return self._data[self._starts[np.searchsorted(self._starts, rows, side="right") - 1]]["obs"]


def _next_obs_at(file: Path, rows: NDArray[np.int64], scratch: Path) -> NDArray[Any]:
    """These ascending rows of the file's `next_obs`, which is never held whole."""
    if not len(rows):
        return np.empty(0)
    with zipfile.ZipFile(file) as archive, ExitStack() as stack:
        next_obs = npz.read(archive, scratch, stack)["next_obs"]
        return np.concatenate([next_obs[row : row + 1] for row in rows.tolist()])


def _release(held: ExitStack, creator: int) -> None:
    if os.getpid() == creator:  # A forked DataLoader worker only borrows the folder.
        held.close()
