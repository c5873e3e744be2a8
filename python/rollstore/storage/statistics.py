"""Per-field statistics of a dataset."""

from typing import Any

import numpy as np

from rollstore import _core
from rollstore.nested import map_leaves
from rollstore.storage.columns import Columns
from rollstore.storage.schema import Schema


def field_statistics(source: _core.Source, schema: Schema) -> dict[str, Any]:
    steps = source.steps()
    if steps == 0:
        raise ValueError("statistics: expected a dataset with steps, got an empty one")
    columns = Columns(schema)
    trees = {key: columns.stored(key) for key in ("obs", "action", "reward", "next_obs", *schema.extras)}
    fields = [schema.fields[column.field or 0] for column in columns.columns]
    numeric = [number for number, field in enumerate(fields) if not field.variable]
    columns.columns = [columns.columns[number] for number in numeric]
    found: dict[int, dict[str, Any]] = {}
    for number, (mean, squares, low, high) in zip(numeric, source.statistics(columns.columns), strict=True):
        values = {"mean": mean, "std": np.sqrt(squares / steps), "min": low, "max": high}
        found[number] = {name: value.reshape(fields[number].shape)[()] for name, value in values.items()}

    def pick(name: str, tree: Any) -> Any:
        return map_leaves(lambda number: found[number][name] if number in found else None, tree)

    of_numbers = {key: tree for key, tree in trees.items() if not isinstance(tree, int) or tree in found}
    return {key: {name: pick(name, tree) for name in ("mean", "std", "min", "max")} for key, tree in of_numbers.items()}
