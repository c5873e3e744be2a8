"""What a dataset or buffer holds: its spaces and extras, flattened into the fields that the core stores."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from rollstore.arguments import info_keys
from rollstore.nested import leaves
from rollstore.storage import spaces
from rollstore.storage.spaces import Json

if TYPE_CHECKING:
    from gymnasium import Space

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
# A key that a sampler only derives on request, such as init_obs, may also be stored.
RESERVED = frozenset((*STEP_KEYS, "info", "infos", "discount", "mask", "is_first", "has_next", "weight", "step_id"))
MAX_VALUE_BYTES = 1 << 28

Extras = Mapping[str, Any] | None
Dtypes = Mapping[str, Any] | None
InfoKeys = Sequence[str] | bool


class Field(NamedTuple):
    name: str
    role: Literal["obs", "step", "info"]
    dtype: str
    shape: list[int]
    variable: bool = False


class Schema:
    """Built from its own JSON, `about`, which is what is stored."""

    def __init__(self, about: Json, *, hide_cost: bool = False) -> None:
        self.about = about
        self.fields: list[Field] = []
        # The extras that `annotate` added, and for each annotation that these steps lack, the reason.
        self.annotations: tuple[str, ...] = ()
        self.lacking: dict[str, str] = {}
        # Each key of a step, with the numbers of its fields at the leaves. Observations come first.
        self.tree: dict[str, Any] = {
            "obs": self._flatten("obs", "obs", about["observation_space"]),
            "action": self._flatten("action", "step", about["action_space"]),
            "reward": self._flatten("reward", "step", spaces.array_json("reward_shape", about["reward_shape"], float)),
            "terminated": self._add(Field("terminated", "step", "bool", [])),
            "truncated": self._add(Field("truncated", "step", "bool", [])),
        }
        self.extras = {name: self._flatten(name, "step", space) for name, space in about["extras"]}
        if hide_cost:
            del self.extras["cost"]
        self.tree |= self.extras
        self.info: tuple[str, ...] | Literal[True] = True if about["info"] is True else tuple(about["info"])
        names = ["infos"] if self.info is True else [f"info/{key}" for key in self.info]
        role: Literal["info", "step"] = "info" if self.info is True else "step"
        self.info_fields = [self._add(Field(name, role, "uint8", [MAX_VALUE_BYTES], True)) for name in names]

    @classmethod
    def make(
        cls,
        observation_space: Space[Any],
        action_space: Space[Any],
        extras: Extras = None,
        reward_shape: Sequence[int] = (),
        dtypes: Dtypes = None,
        info: InfoKeys = (),
        optional_cost: bool = False,
    ) -> Schema:
        """Check a user's arguments."""
        if not isinstance(extras, Mapping | None):
            raise TypeError(f"extras: expected a dict from names to spaces or (shape, dtype), got {extras!r}")
        described = {name: _describe_extra(name, extra) for name, extra in (extras or {}).items()}
        optional_cost = optional_cost and "cost" not in described
        if optional_cost:
            described["cost"] = spaces.array_json("reward_shape", reward_shape, float)
        about = {
            "observation_space": spaces.to_json(observation_space, "obs"),
            "action_space": spaces.to_json(action_space, "action"),
            "reward_shape": spaces.shape_of("reward_shape", reward_shape),
            "extras": [[name, space] for name, space in described.items()],
            "optional_cost": optional_cost,
            "info": keys if isinstance(keys := info_keys(info), bool) else list(keys),
            "dtypes": {},
        }
        plain = cls(about)
        for name, count in Counter(field.name for field in plain.fields).items():
            if count > 1:
                raise ValueError(f"{name}: expected one field of this name, got {count}: a key contains a slash")
        return cls(about | {"dtypes": plain._narrowed(dtypes)})

    def annotated(self, added: Mapping[str, Json], lacking: dict[str, str]) -> Schema:
        """This schema with more extras, whose fields come after all stored ones."""
        schema = copy.copy(self)
        schema.fields, schema.annotations, schema.lacking = list(self.fields), tuple(added), lacking
        # A cost that was reserved and never given makes way, with its dtype.
        stored = [[name, space] for name, space in self.about["extras"] if name not in added]
        dtypes = {name: dtype for name, dtype in self.about["dtypes"].items() if name not in added}
        schema.about = self.about | {"extras": [*stored, *map(list, added.items())], "dtypes": dtypes}
        trees = {name: schema._flatten(name, "step", space) for name, space in added.items()}
        schema.extras, schema.tree = self.extras | trees, self.tree | trees
        return schema

    def _add(self, field: Field) -> int:
        self.fields.append(field)
        return len(self.fields) - 1

    def _flatten(self, name: str, role: Literal["obs", "step"], space: Json) -> Any:
        match space["type"]:
            case "Dict":
                return {key: self._flatten(f"{name}/{key}", role, item) for key, item in space["spaces"]}
            case "Tuple":
                return tuple(self._flatten(f"{name}/{i}", role, item) for i, item in enumerate(space["spaces"]))
            case "Text":
                return self._add(Field(name, role, "uint8", [min(4 * space["max_length"], MAX_VALUE_BYTES)], True))
        dtype, shape = spaces.leaf_layout(space)
        return self._add(Field(name, role, self.about["dtypes"].get(name, dtype), shape))

    def _narrowed(self, dtypes: Dtypes) -> dict[str, str]:
        """The stored dtype of each field that `dtypes` changes. For a nested key, those are its fields of that kind."""
        if not isinstance(dtypes, Mapping | None):
            raise TypeError(f"dtypes: expected a dict from field names to dtypes, got {dtypes!r}")
        arrays = [
            field for field in self.fields if not field.variable and field.name not in ("terminated", "truncated")
        ]
        narrowed: dict[str, str] = {}
        for key, wanted in sorted((dtypes or {}).items()):
            dtype = spaces.dtype_name(f"dtypes[{key!r}]", wanted)
            below = [f for f in arrays if f.name.startswith(f"{key}/") and ("float" in f.dtype) == ("float" in dtype)]
            chosen = [field for field in arrays if field.name == key] or below
            if not chosen:
                raise ValueError(f"dtypes: expected keys among {[field.name for field in arrays]}, got {key!r}")
            narrowed |= {field.name: dtype for field in chosen}
        return {
            field.name: narrowed[field.name] for field in arrays if narrowed.get(field.name, field.dtype) != field.dtype
        }

    @property
    def has_cost(self) -> bool:
        """Whether there is an extra `cost` that can be summed."""
        return isinstance(cost := self.extras.get("cost"), int) and not self.fields[cost].variable

    def arguments(self) -> SimpleNamespace:
        """How the core finds the fields in the arguments of `add`."""
        return SimpleNamespace(
            obs=self.tree["obs"],
            action=self.tree["action"],
            extras=self.extras,
            info=self.info_fields,
            narrowed=[number for number, field in enumerate(self.fields) if field.name in self.about["dtypes"]],
            optional_cost=self.about["optional_cost"],
        )

    def difference(self, other: Schema) -> str | None:
        """The first way in which steps of `other` are unlike these, or None."""
        for key in ("observation_space", "action_space"):
            if self.about[key] != other.about[key]:
                mine, theirs = (spaces.from_json(schema.about[key]) for schema in (self, other))
                return f"{key}: expected {mine}, got {theirs}"
        if self.info != other.info:
            return f"info: expected {self.info}, got {other.info}"
        ours, others = self._described(), other._described()
        for name in ours | others:
            if ours.get(name) != others.get(name):
                return f"{name}: expected {ours.get(name, 'no such field')}, got {others.get(name, 'no such field')}"
        return None

    def _described(self) -> dict[str, str]:
        fields = [self.fields[number] for number in leaves(self.tree).values()]
        return {f.name: "text" if f.variable else f"{f.dtype} of shape {tuple(f.shape)}" for f in fields}

    def step_bytes(self) -> int:
        """About how much memory one step takes when it is read."""
        sizes = [256 if f.variable else np.dtype(f.dtype).itemsize * int(np.prod(f.shape)) for f in self.fields]
        return sum(size * (2 if field.role == "obs" else 1) for size, field in zip(sizes, self.fields, strict=True))


def slot_schema() -> Schema:
    """What the ring of a buffer on a device holds: as `obs` and `action`, the places of a row's values there."""
    slot = spaces.array_json("slot", (), np.int64)
    plain: Json = {"reward_shape": [], "extras": [], "optional_cost": False, "info": [], "dtypes": {}}
    return Schema({"observation_space": slot, "action_space": slot, **plain})


def _describe_extra(name: Any, extra: Any) -> Json:
    if not isinstance(name, str) or not name or name in RESERVED:
        raise ValueError(
            f"extras: expected a name that batches do not use ({', '.join(sorted(RESERVED))}), got {name!r}"
        )
    if isinstance(extra, tuple | list) and len(extra) == 2:
        return spaces.array_json(name, *extra)
    return spaces.to_json(extra, name)


class Described:
    """The attributes that every dataset, buffer and writer has."""

    _schema: Schema

    @cached_property
    def observation_space(self) -> Space[Any]:
        """The space of one env's observations."""
        return spaces.from_json(self._schema.about["observation_space"])

    @cached_property
    def action_space(self) -> Space[Any]:
        """The space of one env's actions."""
        return spaces.from_json(self._schema.about["action_space"])

    @cached_property
    def extras(self) -> dict[str, Space[Any]]:
        """The space of each extra."""
        return {
            name: spaces.from_json(space) for name, space in self._schema.about["extras"] if name in self._schema.extras
        }

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The shape of one step's reward."""
        return tuple(self._schema.about["reward_shape"])

    @property
    def info(self) -> tuple[str, ...] | Literal[True]:
        """The info keys that are stored, or True if infos are stored whole."""
        return self._schema.info

    def _summary(self) -> str:
        """The fields in a few words, for a repr."""
        fields = [self._schema.fields[number] for number in leaves(self._schema.tree).values()]
        shown = [f for f in fields if f.name not in ("terminated", "truncated")]
        return ", ".join(f"{f.name} {'text' if f.variable else f.dtype + str(f.shape or '')}" for f in shown)
