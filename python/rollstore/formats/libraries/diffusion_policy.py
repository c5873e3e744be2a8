"""The zarr replay buffers of Diffusion Policy and UMI: all episodes end to end, and where each ends."""

from functools import partial

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Column, mapped, scan, stretch
from rollstore.formats.steps.episodic import Episode, record_episodes
from rollstore.formats.steps.recording import Reading, Recording


def recognise(reading: Reading) -> bool:
    return True


def read(reading: Reading) -> Recording:
    if reading.container != "zarr" or (found := reading.content.arrays("meta").get("episode_ends")) is None:
        raise FormatError("expected a folder or a zip of zarr's format 2, with meta/episode_ends")
    ends, arrays = [0, *found[:].tolist()], reading.content.arrays("data")
    if "action" not in arrays:
        raise FormatError(f"the key 'data/action' is missing; there are {list(arrays)}")
    if ends != sorted(ends):
        raise FormatError("expected meta/episode_ends to ascend")
    for name, array in arrays.items():
        if array.shape[0] < ends[-1]:
            number = int(np.searchsorted(ends, array.shape[0], "right")) - 1
            raise FormatError(f"data/{name} is short: it has {array.shape[0]} rows, and ends in episode {number}")
        if array.shape[0] > ends[-1]:
            reading.note(f"the rows after the last episode's end, {ends[-1]}, are left out")
    action, reward = arrays.pop("action"), arrays.pop("reward", None)
    obs = {name: _as_pixels(reading, name, array) for name, array in arrays.items()}

    def episode(start: int, stop: int) -> Episode:
        own = partial(stretch, start=start, stop=stop)
        return Episode(obs=own(obs), action=own(action), reward=reward and own(reward))

    entries = ((f"episode {number}", partial(episode, *ends[number : number + 2])) for number in range(len(ends) - 1))
    return record_episodes(reading, entries, ends[-1])


def _as_pixels(reading: Reading, name: str, array: Column) -> Column:
    """Push-T keeps its pictures as floats."""
    if array.dtype.kind != "f" or len(array.shape) != 4 or array.shape[3] != 3 or min(array.shape[1:3]) < 16:
        return array
    highest = 0
    for _, chunk in scan(array):
        if not np.array_equal(chunk, chunk.clip(0, 255).round()):
            return array
        highest = max(highest, chunk.max())
    if highest <= 1:
        return array
    reading.note(f"{name!r} holds only whole numbers up to 255, so it is stored as uint8")
    return mapped(array, lambda chunk: chunk.astype(np.uint8), array.shape[1:], np.uint8)
