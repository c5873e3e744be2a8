"""What is left to do to a batch once the core has gathered it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollstore.nested import leaves, map_named
from rollstore.sampling.columns import BatchColumns
from rollstore.sampling.options import Source
from rollstore.storage.access import decode_infos

Batch = dict[str, Any]


class Finisher:
    """Decodes infos and texts, and warns once for each leaf whose dtype changes its values."""

    def __init__(
        self,
        changed: Callable[[Sequence[int]], list[int]],
        source: Source,
        columns: Sequence[BatchColumns],
        wrap: Callable[[Any], Any] | None,
    ) -> None:
        self._changed, self._source, self._wrap = changed, source, wrap
        self._has_info, self._vocabularies = "info" in columns[0].template, columns[0].vocabularies
        names = {number: name for name, number in leaves(columns[0].template).items()}
        self._dtypes = {name: columns[0].columns[number].dtype for number, name in names.items()}
        self._checked = {n: name for n, name in names.items() if any(own.columns[n].checked for own in columns)}
        for name in dict.fromkeys(name for own in columns for name in own.spoiled):
            self._warn(name)
        self.is_idle = not (self._has_info or self._vocabularies or self._checked)

    def finish(self, batch: Batch) -> Batch:
        for number in self._changed(list(self._checked)) if self._checked else ():
            self._warn(self._checked.pop(number))
        for key in [key for key in batch if key.startswith("episode_")] if self._vocabularies else ():
            batch[key] = map_named(self._decode_text, batch[key], key)
        if self._has_info:
            info = decode_infos(self._source, batch)["info"]
            for key, column in info.items():
                column = column.astype(np.float32) if column.dtype == np.float64 else column
                info[key] = self._wrap(column) if self._wrap and column.dtype != object else column
        return batch

    def _decode_text(self, name: str, values: Any) -> Any:
        return self._vocabularies[name].decode(values) if name in self._vocabularies else values

    def _warn(self, name: str) -> None:
        warnings.warn(
            f"dtypes: {name} has values that {self._dtypes[name]} cannot hold, and batches have them changed. "
            "Ask for a wider dtype",
            stacklevel=5,
        )
