"""Asks the core for stored fields, as columns nested the way their spaces are."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rollstore.nested import map_leaves
from rollstore.storage.schema import STEP_KEYS, Schema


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


class Around(NamedTuple):
    """An axis along which a column has its values for other steps of the episode, so many from the drawn one."""

    offsets: Sequence[int]
    pad: Literal["edge", "zeros"]


class Column(NamedTuple):
    """One array that the core gathers: a "field", a "sum" or "to_go" of one, or a value such as "step_id".

    Attributes:
        goal: The number of the sampler's goal whose observation it reads, in place of the drawn one.
        checked: Whether to look if `dtype` changes a value by more than rounding.
        numbers: What a "constant" is, the shape of an episode's value in a "table", or further fields.
        table: The value of each of a dataset's episodes.
    """

    value: str
    dtype: str
    field: int | None = None
    reads: Reads | None = None
    around: Around | None = None
    goal: int | None = None
    checked: bool = False
    numbers: Sequence[int] = ()
    table: bytes = b""


BEFORE, AFTER = Reads("step"), Reads("step", (1,))
_READS = {"obs": BEFORE, **dict.fromkeys(("next_obs", "terminated", "truncated"), Reads("last"))}


def stored_keys(schema: Schema) -> list[str]:
    """The keys of `data[a:b]`."""
    return [*STEP_KEYS, *schema.extras, *(["info"] if schema.info and schema.info is not True else [])]


def stored_tree(schema: Schema, key: str) -> Any:
    """The numbers of the fields of one of `stored_keys`."""
    if key == "info" and schema.info is not True:
        return dict(zip(schema.info, schema.info_fields, strict=True))
    return schema.tree["obs" if key == "next_obs" else key]


def stored_reads(key: str) -> Reads:
    """The rows that one of `stored_keys` is read from."""
    return _READS.get(key, AFTER)


def is_under(name: str, key: str) -> bool:
    """Whether `name` is `key`, or names a part of it."""
    return name == key or name.startswith(f"{key}/")


class Columns:
    """A list of columns that grows as keys are asked for. Each request returns its tree of column numbers."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.columns: list[Column] = []

    def add(self, column: Column) -> int:
        self.columns.append(column)
        return len(self.columns) - 1

    def fields(self, tree: Any, reads: Reads) -> Any:
        """A column for each field in `tree`."""
        return map_leaves(lambda n: self.add(Column("field", self.schema.fields[n].dtype, n, reads)), tree)

    def stored(self, key: str) -> Any:
        """One of `stored_keys`. Info keys come as their JSON."""
        return self.fields(stored_tree(self.schema, key), stored_reads(key))
