"""What is left to do to a batch once the core has gathered it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollstore.nested import leaves, map_named
from rollstore.sampling.columns import BatchColumns
from rollstore.sampling.narrowing import changed_values, is_blurred
from rollstore.sampling.options import Source
from rollstore.storage.access import decode_infos

Batch = dict[str, Any]


class Finisher:
    """Decodes infos and texts, and refuses a batch in which a dtype has changed values."""

    def __init__(
        self,
        changed: Callable[[Sequence[int]], list[int]],
        source: Source,
        columns: Sequence[BatchColumns],
        wrap: Callable[[Any], Any] | None,
    ) -> None:
        self._changed, self._source, self._wrap = changed, source, wrap
        self._has_info, self._vocabularies = "info" in columns[0].template, columns[0].vocabularies
        self._columns = columns[0].columns
        self._names = {number: name for name, number in leaves(columns[0].template).items()}
        self._checked = [number for number in self._names if any(own.columns[number].checked for own in columns)]
        self.is_idle = not (self._has_info or self._vocabularies or self._checked)

    def finish(self, batch: Batch) -> Batch:
        if self._checked:
            changed = self._changed(self._checked)
            if changed:
                raise changed_values(self._names[changed[0]], self._columns[changed[0]].dtype)
        for key in [key for key in batch if key.startswith("episode_")] if self._vocabularies else ():
            batch[key] = map_named(self._decode_text, batch[key], key)
        if self._has_info:
            info = decode_infos(self._source, batch)["info"]
            for key, column in info.items():
                info[key] = self._info_column(column)
        return batch

    def _info_column(self, column: Any) -> Any:
        """`dtypes` does not reach infos, so one that float32 would blur stays float64."""
        if column.dtype == np.float64:
            with np.errstate(over="ignore"):
                narrow = column.astype(np.float32)
            if not is_blurred(column, narrow):
                column = narrow
        return self._wrap(column) if self._wrap and column.dtype != object else column

    def _decode_text(self, name: str, values: Any) -> Any:
        return self._vocabularies[name].decode(values) if name in self._vocabularies else values
