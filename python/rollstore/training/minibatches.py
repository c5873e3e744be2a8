"""One shuffled pass over a rollout."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollstore.arguments import whole_number
from rollstore.arrays import indexable, to_numpy, upload
from rollstore.nested import leaves, map_leaves

_GATHERED_BYTES = 4 << 20


def minibatches(
    batch: Mapping[str, Any], size: int, *, sequence_length: int | None = None, seed: int | None = None
) -> Iterator[dict[str, Any]]:
    """Iterate over a rollout once, in random order, without the masked steps. The last minibatch may be smaller.

    Args:
        batch: Tensors or arrays of shape (steps, envs, ...), which may be nested in dicts and tuples. They stay on
            their devices.
        size: The number of steps, or of sequences, in a minibatch.
        sequence_length: Makes each item a sequence of this many steps from one env, so that minibatches have the shape
            (size, sequence_length, ...). Sequences do not overlap. They keep their masked steps, and an env's last
            sequence is padded with masked ones. For a recurrent policy, return its state as an extra, and start each
            sequence from the state at its first step.
        seed: Fixes the order. By default it is drawn from torch's RNG, if torch has been imported.
    """
    size, batch = whole_number("size", size, least=1), dict(batch)
    shapes = {name: tuple(np.shape(leaf)[:2]) for name, leaf in leaves(batch).items()}
    steps, envs = _common_shape(shapes)
    if seed is None and "torch" in sys.modules:
        seed = int(sys.modules["torch"].randint(1 << 62, (), device="cpu"))
    rng = np.random.default_rng(None if seed is None else whole_number("seed", seed))
    present = to_numpy(batch["mask"]).astype(bool) if "mask" in batch else np.ones((steps, envs), bool)
    if present.size != steps * envs:
        raise ValueError(f"mask: expected one flag for each step, shape {(steps, envs)}, got {present.shape}")
    if sequence_length is None:
        items: Any = np.flatnonzero(present)
    else:
        length = whole_number("sequence_length", sequence_length, least=1, most=steps)
        if padding := -steps % length:
            batch.setdefault("mask", _like(next(iter(leaves(batch).values())), present))
            batch, present = map_leaves(lambda leaf: _padded(leaf, padding), (batch, present))
        items = np.arange(present.size).reshape(-1, length, envs).swapaxes(1, 2).reshape(-1, length)
        items = items[present.reshape(-1)[items].any(axis=1)]
    flat = map_leaves(lambda leaf: leaf.reshape(present.size, *leaf.shape[2:]), batch)
    return _taken(flat, rng.permutation(items), size)


def _common_shape(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    first = shapes.get("terminated", next(iter(shapes.values()), ()))
    odd = next((name for name, shape in shapes.items() if shape != first or len(shape) < 2), None)
    if odd is not None or not shapes:
        expected = first if len(first) == 2 else "(steps, envs)"
        raise ValueError(
            f"batch: expected every array to begin with the shape {expected}, got {odd}: {shapes.get(odd or '')}"
        )
    return first


def _like(leaf: Any, array: Any) -> Any:
    return upload(array, leaf.device) if hasattr(leaf, "detach") else array


def _padded(leaf: Any, rows: int) -> Any:
    if hasattr(leaf, "detach"):
        return sys.modules["torch"].cat([leaf, leaf.new_zeros(rows, *leaf.shape[1:])])
    return np.concatenate([leaf, np.full((rows, *leaf.shape[1:]), "" if leaf.dtype.hasobject else 0, leaf.dtype)])


def _taken(flat: dict[str, Any], items: Any, size: int) -> Iterator[dict[str, Any]]:
    """Small minibatches are gathered several at a time, since a call costs more than their bytes do."""
    arrays: list[Any] = []
    numbers = map_leaves(lambda leaf: arrays.append(leaf) or len(arrays) - 1, flat)  # type: ignore[func-returns-value]
    is_flat = all(type(number) is int for number in numbers.values())
    row_bytes = sum(array[:1].nbytes for array in arrays) * items[:1].size
    together = size * max(1, _GATHERED_BYTES // max(1, size * row_bytes))
    # The order goes to each device once.
    devices = {array.device for array in arrays if hasattr(array, "detach")}
    orders = {device: upload(items, device) for device in devices}
    own_orders = [orders[array.device] if hasattr(array, "detach") else items for array in arrays]
    for start in range(0, len(items), together):
        indices = [order[start : start + together] for order in own_orders]
        for parts in zip(
            *(_split(array, index, size) for array, index in zip(arrays, indices, strict=True)), strict=True
        ):
            yield dict(zip(numbers, parts, strict=True)) if is_flat else map_leaves(parts.__getitem__, numbers)


def _split(array: Any, index: Any, size: int) -> Any:
    if not hasattr(array, "detach"):
        return np.split(array[index], range(size, len(index), size))
    plain = indexable(array)
    taken = plain.index_select(0, index.reshape(-1))
    if plain is not array:
        taken = taken.view(array.dtype)
    return taken.unflatten(0, index.shape).split(size)
