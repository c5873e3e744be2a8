"""The checks of `ReplayBuffer(mutable=)` and of `update`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import Array, checked_cast, to_numpy
from rollstore.nested import leaves, matched
from rollstore.storage.schema import Schema

_PADDING = -1


def mutable_fields(schema: Schema, names: Sequence[str]) -> list[int]:
    allowed = [
        name
        for name, tree in schema.extras.items()
        if name != "cost"
        and all(not schema.fields[n].variable and all(schema.fields[n].shape) for n in leaves(tree).values())
    ]
    if odd := [name for name in names if name not in allowed]:
        raise ValueError(f"mutable: expected extras of numbers other than cost, {allowed}, got {odd}")
    return [number for name in names for number in leaves(schema.extras[name]).values()]


def update_parts(
    schema: Schema, mutable: Sequence[str], step_id: Any, values: Mapping[str, Any], source: _core.Source
) -> tuple[Array, Array, dict[int, Any]]:
    """The ring's own ids, which of them are steps, and each field's values by its number."""
    step_id = to_numpy(step_id)
    ids = source.own_ids(step_id).reshape(np.shape(step_id))
    if not isinstance(values, Mapping) or not {*values.keys()} <= set(mutable):
        got = list(values.keys()) if isinstance(values, Mapping) else type(values).__name__
        raise ValueError(
            f"values: expected a dict of the extras that the buffer has as mutable={list(mutable)}, got {got}"
        )
    is_step = np.asarray(ids != _PADDING)
    fields = {}

    def take(name: str, number: int, given: Any) -> None:
        if tuple(np.shape(given)) != (shape := (*ids.shape, *schema.fields[number].shape)):
            raise ValueError(f"{name}: expected the shape {shape}, got {tuple(np.shape(given))}")
        fields[number] = given

    for name, given in values.items():
        matched(take, schema.extras[name], given, name)
    return ids, is_step, fields


def checked_update(
    schema: Schema, mutable: Sequence[str], step_id: Any, values: Mapping[str, Any], source: _core.Source
) -> tuple[Array, list[tuple[int, Array]]]:
    """The ids, and each field's number with the bytes of its values."""
    ids, is_step, given = update_parts(schema, mutable, step_id, values, source)
    fields = []
    for number, leaf in given.items():
        field = schema.fields[number]
        cast = checked_cast(field.name, to_numpy(leaf)[is_step], field.dtype)[0]
        fields.append((number, cast.reshape(-1).view(np.uint8)))
    return ids[is_step].view(np.uint64), fields
