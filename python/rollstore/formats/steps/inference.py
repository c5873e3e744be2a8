"""Spaces for data that was saved without them."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.formats.steps.columns import Column, Encoded, Tree, scan
from rollstore.formats.steps.recording import Reading
from rollstore.storage.spaces import widest_space


def space_of(tree: Tree) -> Space[Any]:
    """The widest space with the structure, shapes and dtypes of these columns' rows."""
    if isinstance(tree, dict):
        return spaces.Dict({key: space_of(value) for key, value in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple([space_of(value) for value in tree])
    if isinstance(tree, Encoded):
        return spaces.Box(0, 255, tree.picture, np.uint8)
    shape, dtype = tree.shape[1:], tree.dtype.newbyteorder("=")
    if dtype.kind in "OU":
        longest, characters = 1, set[str]()
        for _, chunk in scan(tree):
            longest = max(longest, *map(len, chunk))
            characters.update(*chunk)
        return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)) or " ")
    return widest_space("a column", shape, dtype)


def action_space_of(tree: Tree, reading: Reading) -> Space[Any]:
    """As `space_of`, but one integer a step is a discrete action."""
    if isinstance(tree, (dict, tuple)) or tree.dtype.kind not in "iu" or len(tree.shape) > 1:
        return space_of(tree)
    low, high = extremes(tree)
    if high - low >= np.iinfo(np.int32).max:
        return space_of(tree)
    space: Space[Any] = spaces.Discrete(high - low + 1, start=low)
    reading.note(f"the action space is not recorded; {space} covers the actions that occur")
    return space


def extremes(column: Column) -> tuple[int, int]:
    """The least and the greatest of zero and a column's integers."""
    low = high = 0
    for _, chunk in scan(column):
        low, high = min(low, int(chunk.min())), max(high, int(chunk.max()))
    return low, high
