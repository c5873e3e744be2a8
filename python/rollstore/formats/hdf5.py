"""Growing HDF5 datasets, for the formats that are flat over steps."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rollstore.extras import require
from rollstore.formats.columns import Array

_CHUNK_BYTES = 64 << 10


def write(
    path: Path, blocks: Iterable[Mapping[str, Array]], *, compress: bool, constants: Mapping[str, Any] | None = None
) -> None:
    """Append blocks of rows to one dataset for each key, and write `constants` once."""
    h5py = require("h5py", "formats")
    with h5py.File(path, "w") as file:
        for key, value in (constants or {}).items():
            file[key] = value
        for block in blocks:
            for key, array in block.items():
                if key not in file:
                    row = array.shape[1:]
                    file.create_dataset(
                        key,
                        (0, *row),
                        array.dtype,
                        maxshape=(None, *row),
                        chunks=(max(1, _CHUNK_BYTES // (array.itemsize * math.prod(row))), *row),
                        compression="gzip" if compress else None,
                    )
                dataset = file[key]
                start = len(dataset)
                dataset.resize(start + len(array), axis=0)
                dataset[start:] = array
