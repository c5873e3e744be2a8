"""From the keys that a batch should have to the columns that the core gathers, each in its dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.nested import leaves, map_leaves, map_named, pruned, subtrees
from rollstore.sampling.episode_keys import Vocabulary, episode_column, episode_values, in_dtype
from rollstore.sampling.keys import AGENT_FLAGS, COMPUTED, Made, made_of_fields, unknown_key
from rollstore.sampling.narrowing import changed_values
from rollstore.sampling.options import Options, Source
from rollstore.storage.access import schema_of
from rollstore.storage.columns import Around, Column, stored_keys
from rollstore.storage.spaces import dtype_name

_ONLY_IF_ADDED = ("discount", "weight", "is_last")
_EPISODE_SUMS = ("episode_return", "episode_cost")
_CAN_HAVE_OFFSETS = ("field", "sum", "any", "discount", "agent_discount")


class BatchColumns:
    """One source's `columns` for a batch, and the `template` that nests them.

    Attributes:
        vocabularies: For each leaf that is text and is gathered as numbers, its texts.
    """

    def __init__(
        self,
        source: Source,
        keys: Sequence[str],
        options: Options,
        position: int = 0,
        vocabularies: dict[str, Vocabulary] | None = None,
    ) -> None:
        self._source, self._schema, self._options, self._position = source, schema_of(source), options, position
        self._made = made_of_fields(self._schema, options)
        self._dtypes = {key: dtype_name(f"dtypes[{key!r}]", dtype) for key, dtype in (options.dtypes or {}).items()}
        # The fields that networks take, for which float32 is fine at any size.
        self._signals = {
            n for key in ("action", "reward", "cost") for n in leaves(self._schema.tree.get(key, {})).values()
        }
        self._with_dtype: set[str] = set()
        self._with_offsets: set[str] = set()
        self.vocabularies = {} if vocabularies is None else vocabularies
        self.columns: list[Column] = []
        self.template = {root: self._root(root, tree) for root, tree in self._trees(keys).items()}
        self.has_final_obs = any(column.goal == len(options.goals or ()) for column in self.columns)
        if self.has_final_obs and options.include_final:
            raise ValueError("include_final: a final observation is not a step, so it has no final_obs")
        for argument, known in (
            ("dtypes", self._with_dtype),
            ("offsets", self._with_offsets),
            ("pad_mode", self._with_offsets),
        ):
            given = getattr(options, argument)
            if unknown := [key for key in given if key not in known] if isinstance(given, Mapping) else None:
                what = {"dtypes": "numbers", "offsets": "fields", "pad_mode": "fields with offsets"}[argument]
                names = sorted(known if argument != "offsets" else leaves(self.template))
                raise ValueError(f"{argument}: expected keys among the batch's {what}, {names}, got {unknown}")

    def _trees(self, keys: Sequence[str]) -> dict[str, Any]:
        """Each key of the batch, with what it is made of, as far as that was asked for."""
        trees = {}
        for key in keys:
            starts = [key, *(key[:end] for end in reversed(range(len(key))) if key[end] == "/")]
            root, tree = next(
                ((start, found) for start in starts if (found := self._tree(start)) is not None), (key, None)
            )
            if tree is None or key not in subtrees(tree, root):
                raise unknown_key(self._schema, key)
            trees[root] = pruned(tree, root, keys)
        return trees

    def _tree(self, key: str) -> Any:
        options, goals = self._options, list(self._options.goals or ())
        if key in self._made:
            return self._made[key].tree
        if key in options.pad_keys():
            return [Column("is_pad", "bool", around=Around(options.pad_keys()[key], "zeros"))]
        if key.endswith("_steps") and key[:-6] in goals:
            return [Column("goal_steps", "int64", goal=goals.index(key[:-6]))]
        if key == "source_index":
            return [Column("constant", "int64", numbers=[self._position])]
        if key in COMPUTED and (key not in _ONLY_IF_ADDED or key in options.added_keys()):
            return [Column(key, COMPUTED[key])]
        return episode_values(self._source, key[8:]) if key.startswith("episode_") else None

    def _root(self, root: str, tree: Any) -> Any:
        def add(name: str, leaf: Any) -> int:
            if root in self._made:
                column = self._of_field(name, root, self._made[root], leaf)
            else:
                column = episode_column(name, leaf, self.vocabularies)
                column = self._in_dtype(column, name, _upwards(name, root), is_label=root not in _EPISODE_SUMS)
            self.columns.append(self._with_axis(column, name, root))
            return len(self.columns) - 1

        return map_named(add, tree, root)

    def _of_field(self, name: str, root: str, made: Made, number: int) -> Column:
        field = self._schema.fields[number]
        column = Column(made.value, field.dtype, number, made.reads, goal=made.goal)
        if field.variable:
            return column
        if made.value != "field" and field.name in self._schema.annotations:
            raise ValueError(
                f"{root}: sums need a stored {field.name}, and this one is an annotation; rs.save stores it"
            )
        if made.value == "agent_discount":
            column = column._replace(dtype="float32", numbers=[self._schema.tree[key] for key in AGENT_FLAGS[1:]])
        elif made.value not in ("field", "any"):
            column = column._replace(dtype="float64")
        # The most specific name counts: "next_obs/image", "next_obs", and then what was said of "obs".
        stored = made.stored.partition("/")[0] if made.goal is not None else made.stored
        names = _upwards(name, root) + _upwards(made.stored + name[len(root) :], stored)
        is_extra = made.value == "field" and field.role != "obs" and number not in self._signals
        return self._in_dtype(column, name, names, is_label=is_extra)

    def _in_dtype(self, column: Column, name: str, names: list[str], *, is_label: bool) -> Column:
        """A label, unlike what networks take, may be a time or a count, which float32 must not blur unasked."""
        if name in self.vocabularies:
            return column
        self._with_dtype.update(names)
        usual = "float32" if column.dtype == "float64" else column.dtype
        asked = next((self._dtypes[name] for name in names if name in self._dtypes), None)
        dtype = asked or usual
        may_blur = is_label and asked is None and column.dtype == "float64"
        if column.value == "step_id" and dtype != usual:
            raise ValueError(f"dtypes['step_id']: ids need int64, got {dtype}")
        if column.value == "table":
            cast, is_changed, is_blurred = in_dtype(column, dtype)
            if (is_changed and dtype != usual) or (is_blurred and may_blur):
                raise changed_values(name, dtype)
            return cast
        # No integer is beyond a float32, and no byte beyond a float16.
        may_change = not np.can_cast(usual, dtype) and not (dtype == "float32" and "int" in usual)
        return column._replace(dtype=dtype, checked=may_change or may_blur)

    def _with_axis(self, column: Column, name: str, root: str) -> Column:
        offsets, modes, names = self._options.offsets, self._options.pad_mode, _upwards(name, root)
        is_stored = root in stored_keys(self._schema)
        can_move = column.value in _CAN_HAVE_OFFSETS and column.goal is None
        can_move &= is_stored or not root.startswith(("init_", "next_"))
        if isinstance(offsets, Mapping):
            offsets = next((offsets[name] for name in names if name in offsets), None)
            if offsets is not None and not can_move:
                raise ValueError(f"offsets: expected stored fields, prev_<key> or a discount, got {root!r}")
        if offsets is None or not can_move:
            return column
        self._with_offsets.update(names)
        mode: Any = (
            next((modes[name] for name in names if name in modes), "edge") if isinstance(modes, Mapping) else modes
        )
        return column._replace(around=Around(offsets, mode))

    def check_values(self, core: _core.Sampler) -> None:
        """Raise if `core`, which gathers these columns, has changed a value by more than rounding."""
        checked = {number: name for name, number in leaves(self.template).items() if self.columns[number].checked}
        changed = core.changed(list(checked))
        if changed:
            raise changed_values(checked[changed[0]], self.columns[changed[0]].dtype)

    def described(self) -> dict[str, str]:
        """Each leaf of the batch in words."""

        def describe(number: int) -> str:
            column = self.columns[number]
            field = None if column.field is None or column.value == "total" else self._schema.fields[column.field]
            shape = field.shape if field else column.numbers if column.value == "table" else ()
            return "text" if field and field.variable else f"{column.dtype} of shape {tuple(shape)}"

        return leaves(map_leaves(describe, self.template)) | dict.fromkeys(self.vocabularies, "text")


def _upwards(name: str, root: str) -> list[str]:
    """A leaf's name, and those of the branches above it, up to `root`."""
    return [name, *(name[:end] for end in reversed(range(len(root), len(name))) if name[end] == "/")]


def batch_columns(sources: Mapping[int, Source], keys: Sequence[str], options: Options) -> list[BatchColumns]:
    """The columns of each source, which is under its position in the mix, if they make the same batch."""
    vocabularies: dict[str, Vocabulary] = {}
    each = [BatchColumns(source, keys, options, position, vocabularies) for position, source in sources.items()]
    for number, other in list(zip(sources, each, strict=True))[1:]:
        ours, theirs = each[0].described(), other.described()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                expected, got = (side.get(name, "no such field") for side in (ours, theirs))
                raise ValueError(
                    f"source {number}: expected {name} to be {expected}, as in the first source, got {got}"
                )
        # Dict spaces may list the same keys in another order.
        positions = leaves(other.template)
        other.columns = [other.columns[positions[name]] for name in leaves(each[0].template)]
    return each
