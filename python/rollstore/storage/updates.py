"""The checks of `ReplayBuffer(mutable=)` and of `update`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import Array, checked_cast, to_numpy
from rollstore.nested import leaves
from rollstore.storage.schema import Schema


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


def checked_update(
    schema: Schema, mutable: Sequence[str], step_id: Any, values: Mapping[str, Any]
) -> tuple[Array, list[tuple[int, Array]]]:
    """The ids, and each field's number with the bytes of its values."""
    ids = checked_cast("step_id", to_numpy(step_id), np.int64)[0]
    if not isinstance(values, Mapping) or not values.keys() <= set(mutable):
        got = list(values) if isinstance(values, Mapping) else type(values).__name__
        raise ValueError(
            f"values: expected a dict of the extras that the buffer has as mutable={list(mutable)}, got {got}"
        )
    is_step = np.ones(ids.shape, bool)
    if ids.ndim == 2:  # Padding has the id 0, and a final observation that of the step before.
        is_step[:, 1:] = (ids[:, 1:] != 0) & (ids[:, 1:] != ids[:, :-1])
    wanted, given = (leaves({name: side[name] for name in values}) for side in (schema.extras, to_numpy(dict(values))))
    if wanted.keys() != given.keys():
        raise ValueError(f"values: expected the parts {list(wanted)}, got {list(given)}")
    fields = []
    for name, number in wanted.items():
        field = schema.fields[number]
        if given[name].shape != (shape := (*ids.shape, *field.shape)):
            raise ValueError(f"{name}: expected the shape {shape}, got {given[name].shape}")
        fields.append((number, checked_cast(name, given[name][is_step], field.dtype)[0].reshape(-1).view(np.uint8)))
    return ids[is_step].view(np.uint64), fields
