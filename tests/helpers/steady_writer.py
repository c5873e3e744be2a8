"""Writes episodes that a reader can check by their first observation, and says what it has flushed."""

import itertools
import os
import sys

import numpy as np
from gymnasium import spaces

import rollstore as rs

ENVS = 3
OBSERVATIONS = spaces.Dict(
    {"at": spaces.Box(0, 2**40, (4,), np.int64), "image": spaces.Box(0, 255, (2000,), np.uint8), "word": spaces.Text(9)}
)
ACTIONS = spaces.Discrete(99)


def open_writer(path, **options):
    return rs.DatasetWriter(path, OBSERVATIONS, ACTIONS, num_envs=ENVS, **options)


def length_of(at):
    return 1 + at[..., :3] @ [3, 5, 7] % 11


def observe(at):
    """`at` has rows of run, env, the env's episode and timestep."""
    shade = (at @ [1, 3, 5, 7] % 251).astype(np.uint8)
    return {"at": at, "image": np.repeat(shade[:, None], 2000, axis=1), "word": [str(value) for value in shade]}


def rounds(writer, run):
    """Adds a step for each env, and yields how many it has added, for ever."""
    at = np.array([[run, env, 0, 0] for env in range(ENVS)])
    for count in itertools.count(1):
        after = at + np.array([0, 0, 0, 1])
        ended = after[:, 3] == length_of(at)
        writer.add(observe(at), at[:, 3], np.ones(ENVS), observe(after), ended, np.zeros(ENVS, bool))
        at = after
        at[ended, 2] += 1
        at[ended, 3] = 0
        yield count


def check(data):
    """Asserts that every step is right, and that each env of each run has its first steps. Counts those."""
    data.verify()
    steps, table = data[:], data.episodes
    at, firsts = steps["obs"]["at"], np.cumsum(table["length"]) - table["length"]
    assert table["length"].sum() == len(data) and (np.diff(table["id"]) > 0).all()
    assert np.array_equal(at[:, 3], np.arange(len(data)) - np.repeat(firsts, table["length"]))
    for key, where in ("obs", at), ("next_obs", at + np.array([0, 0, 0, 1])):
        assert all(np.array_equal(steps[key][name], value) for name, value in observe(where).items())
    assert np.array_equal(steps["action"], at[:, 3]) and np.array_equal(table["return"], table["length"])
    assert np.array_equal(steps["terminated"], at[:, 3] + 1 == length_of(at))
    assert np.array_equal(table["end"] == "terminated", table["length"] == length_of(at[firsts]))
    counts = {}
    for run, env in np.unique(at[firsts, :2], axis=0).tolist():
        own = (at[firsts, :2] == [run, env]).all(axis=1)
        assert np.array_equal(at[firsts[own], 2], np.arange(own.sum()))
        assert (table["end"][own][:-1] == "terminated").all() and (table["env"][own] == env).all()
        counts[run, env] = int(table["length"][own].sum())
    return counts


def write_for_ever(path, run, flush_every, pipe, **options):
    """After each flush, sends the number of rounds; 0 comes first."""
    pipe.send(0)
    with open_writer(path, compress=run % 2 == 1, **options) as writer:
        for count in rounds(writer, run):
            if count % flush_every == 0:
                writer.flush()
                pipe.send(count)


def fill_the_disk(path):
    """Runs into the end of a small file system, and checks what is left."""
    import errno

    def fails(call):
        try:
            call()
        except OSError as error:
            return error.errno == errno.ENOSPC

    ballast = f"{path}.ballast"
    with open(ballast, "wb") as file:
        file.write(bytes(1 << 20))
    writer, flushed = open_writer(path), []

    def fill():
        for count in rounds(writer, 0):
            if count % 50 == 0:
                writer.flush()
                flushed.append(count)

    assert fails(fill) and fails(writer.flush) and fails(lambda: next(rounds(writer, 1))) and fails(writer.close)
    kept = check(rs.Dataset(path))
    assert len(kept) == ENVS and min(kept.values()) >= flushed[-1] > 0
    assert fails(lambda: open_writer(path, append=True))
    assert fails(lambda: rs.save(rs.Dataset(path), path, overwrite=True))
    os.truncate(ballast, 1 << 19)
    assert fails(lambda: rs.save(rs.Dataset(path), path, overwrite=True))
    assert check(rs.Dataset(path)) == kept and len(os.listdir(os.path.dirname(path))) == 2
    with open_writer(path, append=True) as writer:
        next(rounds(writer, 1))
    assert check(rs.Dataset(path)) == kept | {(1, env): 1 for env in range(ENVS)}


if __name__ == "__main__":
    fill_the_disk(sys.argv[1])
