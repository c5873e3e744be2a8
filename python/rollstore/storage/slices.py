"""Finding out which of an episode's steps a map has returned."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollstore.arrays import Array
from rollstore.nested import leaves
from rollstore.storage.schema import STEP_KEYS
from rollstore.storage.source import Steps


class SliceFinder:
    """Finds the results of a map in the episode that they were made from."""

    def __init__(self, episode: Steps) -> None:
        self._episode = episode
        self._hashes: dict[str, bytes] = {}

    def first_step(self, part: Steps) -> int | None:
        """Where `part` begins, if its arrays show that it is a run of the episode's steps."""
        if len(part["terminated"]) == len(self._episode["terminated"]):
            return 0
        for _, rows, whole in self._pairs(part, STEP_KEYS):
            if rows.strides == whole.strides and np.may_share_memory(rows, whole):
                first, rest = divmod(rows.ctypes.data - whole.ctypes.data, whole.strides[0])
                if not rest and 0 <= first <= len(whole) - len(rows):
                    return int(first)
        # Rewards and flags are left out: one that the map has changed would often match somewhere.
        found = {self._only_match(*pair) for pair in self._pairs(part, ("obs", "action"))} - {None}
        if len(found) == 1:
            return found.pop()
        return None

    def has_first_obs(self, part: Steps) -> bool:
        """Whether `part` begins with the episode's first observation, as it does when frames are skipped."""
        found = {self._only_match(name, rows[:1], whole) for name, rows, whole in self._pairs(part, ("obs",))}
        return found - {None} == {0}

    def _pairs(self, part: Steps, keys: Sequence[str]) -> Iterator[tuple[str, Array, Array]]:
        """The name of each leaf that both have, with its rows in `part` and in the episode."""
        for key in keys:
            originals = leaves(self._episode[key], key)
            for name, rows in leaves(part[key], key).items():
                if name in originals:
                    yield name, rows, originals[name]

    def _only_match(self, name: str, rows: Array, whole: Array) -> int | None:
        """Where `whole` has these rows, if it has them just once."""
        if rows.shape[1:] != whole.shape[1:] or rows.dtype.hasobject != whole.dtype.hasobject:
            return None
        if name not in self._hashes:
            self._hashes[name] = _hashes(whole)
        with np.errstate(invalid="ignore", over="ignore"):
            wanted = _hashes(rows.astype(whole.dtype, copy=False))
        start = self._hashes[name].find(wanted)
        if start < 0 or start != self._hashes[name].rfind(wanted):
            return None
        return start // 8


def _hashes(rows: Array) -> bytes:
    """Eight bytes for each row."""
    contents: Any = rows
    if not rows.dtype.hasobject:
        contents = (row.tobytes() for row in rows)
    # Tagged, since the hash of an empty value is 0, whose bytes would match at any offset.
    return np.fromiter((hash((content, "row")) for content in contents), np.int64).tobytes()
