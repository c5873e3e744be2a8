"""Pictures that show their own number through any lossy codec."""

import numpy as np
from gymnasium import spaces

import rollstore as rs

ACTIONS = spaces.Discrete(1000)


def picture(number, shape=(48, 80, 3)):
    """Its upper half is a grey that names the number up to 25, and its lower half red."""
    pixels = np.full(shape, 8 + 10 * (number % 25), np.uint8)
    if shape[2:] == (3,):
        pixels[shape[0] // 2 :] = 200, 40, 40
    return pixels


def numbers_in(pixels, axes=3):
    corner = np.asarray(pixels, float)[(..., slice(4), slice(4), slice(None))[: axes + 1]]
    return np.round((corner.mean(axis=tuple(range(-axes, 0))) - 8) / 10).astype(int)


def record(path, compress, lengths=(7, 12, 3), shape=(48, 80, 3), **more):
    """Each action is the number of its step's picture."""
    space = spaces.Dict(top=spaces.Box(0, 255, shape, np.uint8), depth=spaces.Box(0, 9, (32, 32), np.uint16))
    with rs.DatasetWriter(path, space, ACTIONS, compress=compress, **more) as writer:
        first = 0
        for length in lengths:
            for number in range(first, first + length):
                obs, next_obs = (
                    {"top": picture(n, shape), "depth": np.full((32, 32), n, np.uint16)} for n in (number, number + 1)
                )
                writer.add(obs, number, 1.0, next_obs, number == first + length - 1, False)
            first += length + 1
    return rs.Dataset(path)


def check(steps, axes=3):
    assert np.array_equal(numbers_in(steps["obs"]["top"], axes), np.asarray(steps["action"]) % 25)
    assert np.array_equal(numbers_in(steps["next_obs"]["top"], axes), (np.asarray(steps["action"]) + 1) % 25)
    assert np.array_equal(steps["obs"]["depth"][..., 0, 0], steps["action"])


def heap_of(data):
    return b"".join(file.read_bytes() for file in sorted(data.path.glob("*.heap")))
