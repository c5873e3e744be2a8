"""From the keys that a batch should have to the columns that the core gathers."""

from collections.abc import Sequence
from typing import Any

from rollstore.nested import leaves, map_leaves
from rollstore.sampling.options import Options, Source
from rollstore.storage.access import schema_of
from rollstore.storage.columns import Column, Columns, Reads, stored_keys
from rollstore.storage.schema import Field, Schema
from rollstore.storage.spaces import dtype_name

# The keys that are made of no field, with their dtypes.
_COMPUTED = {
    **dict.fromkeys(("step_id", "episode_id", "timestep"), "int64"),
    **dict.fromkeys(("mask", "is_first", "has_next"), "bool"),
    **dict.fromkeys(("discount", "weight"), "float32"),
}
_TO_GO = {"return_to_go": "reward", "cost_to_go": "cost"}
_NEEDS = {"discount": "a gamma", "weight": "order=rs.Prioritized()", "cost_to_go": "a stored cost"}


def batch_keys(sources: Sequence[Source], options: Options) -> list[str]:
    """Those asked for, or else those that all sources store, and those that the options add."""
    stored = [stored_keys(schema_of(source)) for source in sources]
    keys = list(options.fields or [key for key in stored[0] if all(key in others for others in stored)])
    if any(key.startswith("next_") and key not in stored[0] for key in keys):
        keys.append("has_next")
    return list(dict.fromkeys([*keys, *options.added_keys()]))


class BatchColumns(Columns):
    """One source's columns for a batch, and the `template` that nests them."""

    def __init__(self, schema: Schema, keys: Sequence[str], options: Options) -> None:
        super().__init__(schema)
        self._options = options
        self._dtypes = {key: dtype_name(f"dtypes[{key!r}]", dtype) for key, dtype in (options.dtypes or {}).items()}
        self._named: set[str] = set()
        self.template = {key: self._key(key) for key in keys}
        if unknown := self._dtypes.keys() - self._named:
            raise ValueError(
                f"dtypes: expected keys among the batch's numbers, {sorted(self._named)}, got {sorted(unknown)}"
            )

    def dtype(self, key: str, field: Field) -> str:
        if field.variable:
            return field.dtype
        # The most specific name counts: "next_obs/image", "next_obs", and then what was said of "obs".
        root, *path = field.name.split("/")
        owners = [key, root] if root == "obs" or key == f"next_{root}" else [key]
        names = ["/".join([owner, *path[:depth]]) for owner in owners for depth in range(len(path), -1, -1)]
        is_sum = key in _TO_GO or (key in ("reward", "cost") and self._options.n_step > 1)
        return self._choose(names, "float32" if field.dtype == "float64" or is_sum else field.dtype)

    def reads(self, key: str) -> Reads:
        reads, frames = super().reads(key), self._options.frame_stack
        is_stacked = key in ("obs", "next_obs") and frames > 1
        return Reads(reads.anchor, range(1 - frames, 1), axis=True, pad="edge") if is_stacked else reads

    def _choose(self, names: list[str], default: str) -> str:
        self._named.update(names)
        return next((self._dtypes[name] for name in names if name in self._dtypes), default)

    def _key(self, key: str) -> Any:
        tree, options = self.schema.tree, self._options
        if key in ("reward", "cost") and options.n_step > 1 and self._is_number(key):
            return self.fields(key, tree[key], None, "sum")
        if key in stored_keys(self.schema):
            return self.stored(key)
        if key in _COMPUTED and (key not in _NEEDS or key in options.added_keys()):
            if key == "step_id" and self._choose([key], "int64") != "int64":
                raise ValueError(f"dtypes['step_id']: ids need int64, got {self._dtypes[key]}")
            return self.add(Column(key, self._choose([key], _COMPUTED[key])))
        if key == "init_obs":
            return self.fields(key, tree["obs"], Reads("first"))
        if key in _TO_GO and self._is_number(_TO_GO[key]):
            return self.fields(key, tree[_TO_GO[key]], None, "to_go")
        if key.startswith("next_") and key[5:] in tree:
            return self.fields(key, tree[key[5:]], Reads("last", (1,)))
        if key in _NEEDS:
            raise ValueError(f"fields: {key!r} needs {_NEEDS[key]}")
        derived = ["step_id", "episode_id", "timestep", "init_obs", *_TO_GO, "next_<key>"]
        raise ValueError(f"fields: expected keys among {[*stored_keys(self.schema), *derived]}, got {key!r}")

    def _is_number(self, key: str) -> bool:
        field = self.schema.tree.get(key)
        return isinstance(field, int) and not self.schema.fields[field].variable

    def described(self) -> dict[str, str]:
        """Each leaf of the batch in words."""

        def describe(number: int) -> str:
            column = self.columns[number]
            field = None if column.field is None else self.schema.fields[column.field]
            return (
                "text" if field and field.variable else f"{column.dtype} of shape {tuple(field.shape if field else ())}"
            )

        return leaves(map_leaves(describe, self.template))


def batch_columns(sources: Sequence[Source], keys: Sequence[str], options: Options) -> list[BatchColumns]:
    """Each source's columns, if they make the same batch."""
    first, *others = each = [BatchColumns(schema_of(source), keys, options) for source in sources]
    for number, other in enumerate(others, 1):
        ours, theirs = first.described(), other.described()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                expected, got = (side.get(name, "no such field") for side in (ours, theirs))
                raise ValueError(
                    f"source {number}: expected {name} to be {expected}, as in the first source, got {got}"
                )
        # Dict spaces may list the same keys in another order.
        positions = leaves(other.template)
        other.columns = [other.columns[positions[name]] for name in leaves(first.template)]
    return each
