"""The arrays of a rollout, which come from a worker through shared memory, and not through the connection."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from rollstore import system

_ALIGNMENT = 64


class Shared(NamedTuple):
    """A pickle without its arrays, and where they are."""

    pickled: bytes
    places: list[slice]


class SharedArrays:
    """Either end. The arrays stay valid until the worker is next called."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory = memoryview(b"")

    def dumps(self, value: Any) -> Shared:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        places, end = [], 0
        for buffer in buffers:
            places.append(slice(end, end + buffer.raw().nbytes))
            end = -(-places[-1].stop // _ALIGNMENT) * _ALIGNMENT
        self._map(places)
        for buffer, place in zip(buffers, places, strict=True):
            self._view(place)[:] = buffer.raw()
        return Shared(pickled, places)

    def loads(self, shared: Shared) -> Any:
        self._map(shared.places)
        return pickle.loads(shared.pickled, buffers=[self._view(place) for place in shared.places])

    def _map(self, places: list[slice]) -> None:
        if places and places[-1].stop > len(self._memory):
            self._memory = memoryview(system.map_file(self._descriptor, places[-1].stop))

    def _view(self, place: slice) -> memoryview:
        return self._memory[place] if place.start < place.stop else memoryview(bytearray())
