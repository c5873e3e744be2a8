"""Arrays of zarr's format 2, in a folder or a zip. Only codecs of numbers are run: zarr has one that unpickles."""

import itertools
import json
import math
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError, wrong_file
from rollstore.extras import require
from rollstore.formats.steps.columns import Array

_OF_BYTES = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "delta", "shuffle", "fixedscaleoffset", "quantize")
_OF_PICTURES = ("jpeg", "jpeg2k", "jpegxl", "png", "webp")


class Store:
    def __init__(self, source: Path | zipfile.ZipFile) -> None:
        self._source, self._root = source, ""
        if isinstance(source, zipfile.ZipFile):
            self._root = min((name for name in source.namelist() if name.endswith(".zgroup")), key=len)[:-7]

    def get(self, name: str) -> bytes | None:
        try:
            source = self._source
            return (source / name).read_bytes() if isinstance(source, Path) else source.read(self._root + name)
        except (KeyError, FileNotFoundError):
            return None

    def arrays(self, group: str) -> dict[str, "ZarrArray"]:
        if isinstance(self._source, Path):
            names = [file.parent.name for file in self._source.glob(f"{group}/*/.zarray")]
        else:
            parts = [name.removeprefix(self._root).split("/") for name in self._source.namelist()]
            names = [own[1] for own in parts if own[::2] == [group, ".zarray"]]
        return {name: ZarrArray(self, f"{group}/{name}") for name in sorted(names)}


class ZarrArray:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._about = store, name, json.loads(store.get(f"{name}/.zarray") or b"")
        self.shape, self._chunk = tuple(self._about["shape"]), tuple(self._about["chunks"])
        self.dtype = np.dtype(self._about["dtype"])
        if self.dtype.kind not in "biuf":
            raise FormatError(f"{name!r} holds {self.dtype}, not numbers")
        codecs = [self._about["compressor"], *reversed(self._about["filters"] or ())]
        self._decoders = [self._decoder(dict(codec)) for codec in codecs if codec]
        self._rows = lru_cache(2)(self._read_rows)  # Chunks ignore episodes.

    def _decoder(self, codec: dict[str, Any]) -> Any:
        if codec["id"] in _OF_BYTES:
            return require("numcodecs", "robots").get_codec(codec).decode
        if (name := codec["id"].removeprefix("imagecodecs_")) in _OF_PICTURES:
            return getattr(require("imagecodecs", "robots"), f"{name}_decode")
        raise FormatError(f"{self._name!r} has the codec {codec['id']!r}; expected one of {_OF_BYTES + _OF_PICTURES}")

    def _read_rows(self, number: int) -> Array:
        """The chunks with this first index."""
        rows = np.full((self._chunk[0], *self.shape[1:]), self._about["fill_value"] or 0, self.dtype)
        counts = [range(math.ceil(size / own)) for size, own in zip(self.shape[1:], self._chunk[1:], strict=True)]
        for place in itertools.product(*counts):
            name = f"{self._name}/{self._about.get('dimension_separator', '.').join(map(str, (number, *place)))}"
            data: Any = self._store.get(name)
            if data is None:
                continue
            if data.startswith(b"version https"):
                raise FormatError(f"{name} is {wrong_file(data)}")
            try:
                for decode in self._decoders:
                    data = decode(data)
                values = np.frombuffer(np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data, self.dtype)
                values = values.reshape(self._chunk, order=self._about["order"])
            except (RuntimeError, ValueError) as error:
                raise FormatError(f"the chunk {name} does not decode to the shape {self._chunk}: {error}") from None
            target = rows[
                (slice(None), *(slice(at * n, (at + 1) * n) for at, n in zip(place, self._chunk[1:], strict=True)))
            ]
            target[...] = values[tuple(map(slice, target.shape))]
        return rows

    def __getitem__(self, rows: slice) -> Array:
        (start, stop, _), size = rows.indices(self.shape[0]), self._chunk[0]
        numbers = range(start // size, math.ceil(max(stop, start + 1) / size))
        if len(numbers) > 2:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                parts = list(pool.map(self._rows, numbers))
        else:
            parts = [self._rows(number) for number in numbers]
        cut = [part[max(0, start - n * size) : max(0, stop - n * size)] for n, part in zip(numbers, parts, strict=True)]
        return np.concatenate(cut)
