"""Asks the core for stored fields, as columns nested the way their spaces are."""

import json
from typing import Any

from rollstore.nested import map_leaves
from rollstore.storage.schema import STEP_KEYS, Field, Schema

# The row that each key of a step is read from; the others are in the row after `obs`.
_TAPS = {"obs": "before", "next_obs": "last", "terminated": "last", "truncated": "last"}


def stored_keys(schema: Schema) -> list[str]:
    """The keys of `data[a:b]`."""
    return [*STEP_KEYS, *schema.extras, *(["info"] if schema.info and schema.info is not True else [])]


class Columns:
    """A list of columns that grows as keys are asked for. Each request returns its tree of column numbers."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.columns: list[dict[str, Any]] = []

    def dtype(self, key: str, field: Field) -> str:
        """The dtype in which `field` is delivered under `key`."""
        return field.dtype

    def add(self, value: str, dtype: str, **details: Any) -> int:
        self.columns.append({"value": value, "dtype": dtype, **details})
        return len(self.columns) - 1

    def fields(self, key: str, tree: Any, value: str = "field", **details: Any) -> Any:
        """A column for each field in `tree`."""
        return map_leaves(lambda n: self.add(value, self.dtype(key, self.schema.fields[n]), field=n, **details), tree)

    def stored(self, key: str) -> Any:
        """One of `stored_keys`. Info keys come as their JSON."""
        if key == "info" and self.schema.info is not True:
            return self.fields(key, dict(zip(self.schema.info, self.schema.info_fields, strict=True)), tap="after")
        return self.fields(key, self.schema.tree["obs" if key == "next_obs" else key], tap=_TAPS.get(key, "after"))

    def to_json(self) -> str:
        return json.dumps(self.columns)
