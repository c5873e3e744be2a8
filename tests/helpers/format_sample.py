"""Three small datasets with every feature of the format between them, and the values that they must read as.

In tests/, `python -m helpers.format_sample FOLDER` writes them. Those in tests/data/rollstore were written as version 1
and stay as they are: every later version must read them.
"""

import functools
import sys
from pathlib import Path

import numpy as np
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import stack
from helpers.rows import Rows
from rollstore.storage.folder import create_dataset
from rollstore.storage.shares import ShareWriter

OBSERVATIONS = spaces.Dict(
    {
        "image": spaces.Box(0, 255, (13, 79), np.uint8),
        "pair": spaces.Tuple([spaces.Discrete(999), spaces.Box(-np.inf, np.inf, (2,), np.float16)]),
        "words": spaces.Text(9, min_length=0, charset="é0123456789"),
    }
)
ACTIONS = spaces.MultiDiscrete([99, 99])
METADATA = {"note": "naïve", "limit": float("inf"), "policies": [{"name": "a"}, {"name": "b"}]}
KINDS = {"planes": {"info": ["x", "rare"], "compress": False}, "lz4": {"info": True, "compress": True}}


def observation(episode, timestep):
    # Every third image is noise, which LZ4 cannot shorten.
    noise = np.array([pow(at + 2, 77 + episode, 65537) % 256 for at in range(13 * 79)], np.uint8).reshape(13, 79)
    return {
        "image": noise if timestep % 3 == 2 else np.full((13, 79), episode + timestep + 1, np.uint8),
        "pair": (np.array(10 * episode + timestep, np.int64), np.array([episode, timestep / 4], np.float16)),
        "words": f"é{episode}" * timestep,
    }


def info(episode, timestep):
    rare = {"rare": {"shape": (1, np.float32(2)), "mask": np.eye(2, dtype=bool), 3: b"\xff", "far": float("-inf")}}
    return {"x": episode + timestep / 2} | (rare if timestep == 2 else {})


def step(episode, timestep, end=None):
    return {
        "obs": observation(episode, timestep),
        "action": np.array([episode, timestep], np.int64),
        "reward": np.array([episode, 0.5]),
        "next_obs": observation(episode, timestep + 1),
        "terminated": np.array(end == "terminated"),
        "truncated": np.array(end == "truncated"),
        "cost": np.array([timestep, 0.25]),
    }


def expected_episode(episode, length, end, **line):
    steps = [step(episode, timestep, end if timestep == length - 1 else None) for timestep in range(length)]
    found = stack(steps) | {"infos": [info(episode, timestep) for timestep in range(length + 1)]}
    found |= {"length": length, "return": (episode + 0.5) * length, "start": "reset", "end": end, "has_final_obs": True}
    return found | {"seed": 2**64 - 1 - episode, "has_seed": True, "policy": episode % 2, "task": episode} | line


def fragment():
    """An imported episode, with neither its start nor its final observation."""
    found = expected_episode(9, 2, "truncated", start="unknown", has_final_obs=False, seed=None, has_seed=False, env=4)
    image, pair, words = found["next_obs"].values()
    image[-1], pair[0][-1], pair[1][-1], words[-1] = 0, 0, 0, ""
    return found


def expected():
    return [
        expected_episode(0, 3, "terminated", id=0, env=0),
        expected_episode(1, 2, "cut", id=1, env=1),
        expected_episode(7, 1, "truncated", id=2, env=0),
        expected_episode(5, 1, "terminated", id=5, env=2),
        fragment() | {"id": 6},
    ]


def write(path, kind):
    create_dataset(path, OBSERVATIONS, ACTIONS, reward_shape=(2,), metadata=METADATA, optional_cost=True, **KINDS[kind])

    rows_of = functools.cache(Rows)

    def begin(writer, env, episode, number):
        origins = {"id": number, "seed": np.uint64(2**64 - 1 - episode), "task": episode, "policy": episode % 2}
        rows_of(writer).start(env, observation(episode, 0), info(episode, 0), **origins)

    def add(writer, env, episode, timestep, end=None):
        given = step(episode, timestep, end)
        del given["obs"]
        rows_of(writer).step(env, **given, info=info(episode, timestep + 1))

    # Two episodes in interleaved extents, and a third that is dropped below.
    first = ShareWriter(path, share=0, num_envs=2)
    for env in range(2):
        begin(first, env, env, env)
    for timestep in range(3):
        for env in range(2):
            add(first, env, env, timestep, "terminated" if timestep == 2 else None)
        first.flush()
    begin(first, 0, 2, 2)
    add(first, 0, 2, 0, "terminated")
    first.flush()
    # The next attempt trims what it inherits, and uses an id again. What the first writes from now on is fenced off.
    with ShareWriter(path, share=0, num_envs=2) as second:
        second.trim(1, 3, 2)
        second.trim(2, 1, 0)
        begin(second, 0, 7, 2)
        add(second, 0, 7, 0, "truncated")
    begin(first, 0, 8, 40)
    add(first, 0, 8, 0, "terminated")
    try:
        first.close()
    except RuntimeError as error:
        assert "taken over" in str(error)
    # Another share, after a gap in the ids, and another series.
    with ShareWriter(path, share=1, num_envs=1, first_env=2) as other:
        begin(other, 0, 5, 5)
        add(other, 0, 5, 0, "terminated")
    options = {"reward_shape": (2,), "extras": {"cost": ((2,), float)}, "info": KINDS[kind]["info"]}
    with rs.DatasetWriter(path, OBSERVATIONS, ACTIONS, append=True, **options) as later:
        later.add_episode(fragment())


def scenes(count, seed=0):
    """Frames of a game: a patterned background that changes every 150 frames, and a sprite that moves over it."""
    at = np.arange(32 * 40)
    frames = np.array([(at // 3 * (at % 7 + 1) + seed + number // 150 * at) % 251 for number in range(count)], np.uint8)
    frames[np.arange(count), np.arange(count) * 37 % len(at)] = 255
    return frames.reshape(count, 32, 40)


def write_scenes(path, count=12):
    """One episode, most of whose frames are stored as differences from a base."""
    frames = scenes(count + 1)
    with rs.DatasetWriter(path, spaces.Box(0, 255, (32, 40), np.uint8), spaces.Discrete(2), compress=True) as writer:
        for at in range(count):
            writer.add(frames[at], at % 2, 1.0, frames[at + 1], at == count - 1, False)


if __name__ == "__main__":
    write_scenes(Path(sys.argv[1]) / "differences")
    for kind in KINDS:
        write(Path(sys.argv[1]) / kind, kind)
