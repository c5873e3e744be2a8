"""Asks the core for stored fields, as columns nested the way their spaces are."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rollstore.nested import map_leaves
from rollstore.storage.schema import STEP_KEYS, Field, Schema


class Reads(NamedTuple):
    """The rows that a column reads for each step.

    Attributes:
        anchor: The row of the step's `obs`, the row that ends its n steps, or its episode's first.
        offsets: The distances from there.
        axis: Whether they make an axis of the value. If not, there is just one.
        pad: What stands for a row outside the episode.
    """

    anchor: Literal["step", "last", "first"]
    offsets: Sequence[int] = (0,)
    axis: bool = False
    pad: Literal["edge", "zeros"] = "zeros"


class Column(NamedTuple):
    """One array that the core gathers: a "field", a "sum" or "to_go" of one, or a value such as "step_id"."""

    value: str
    dtype: str
    field: int | None = None
    reads: Reads | None = None


BEFORE, AFTER = Reads("step"), Reads("step", (1,))
_READS = {"obs": BEFORE, **dict.fromkeys(("next_obs", "terminated", "truncated"), Reads("last"))}


def stored_keys(schema: Schema) -> list[str]:
    """The keys of `data[a:b]`."""
    return [*STEP_KEYS, *schema.extras, *(["info"] if schema.info and schema.info is not True else [])]


class Columns:
    """A list of columns that grows as keys are asked for. Each request returns its tree of column numbers."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.columns: list[Column] = []

    def dtype(self, key: str, field: Field) -> str:
        """The dtype in which `field` is delivered under `key`."""
        return field.dtype

    def add(self, column: Column) -> int:
        self.columns.append(column)
        return len(self.columns) - 1

    def fields(self, key: str, tree: Any, reads: Reads | None, value: str = "field") -> Any:
        """A column for each field in `tree`."""
        return map_leaves(lambda n: self.add(Column(value, self.dtype(key, self.schema.fields[n]), n, reads)), tree)

    def reads(self, key: str) -> Reads:
        """The rows that a stored key is read from."""
        return _READS.get(key, AFTER)

    def stored(self, key: str) -> Any:
        """One of `stored_keys`. Info keys come as their JSON."""
        if key == "info" and self.schema.info is not True:
            return self.fields(key, dict(zip(self.schema.info, self.schema.info_fields, strict=True)), AFTER)
        return self.fields(key, self.schema.tree["obs" if key == "next_obs" else key], self.reads(key))
