"""The buffers that are kept from a release. To write a new set, run this file once with that release's own build."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
from gymnasium import spaces

import rollstore as rs
from rollstore.nested import leaves

KINDS = {
    "plain": {},
    "compressed": {"compress": True},
    "mutable": {"mutable": ["state"]},
    "text": {"extras": {"state": ((2,), "int32"), "note": spaces.Text(4, min_length=0, charset="abé")}},
    "device": {"device": "cpu", "mutable": ["state"]},
}
FILES = {"file": {}, "compressed-file": {"compress": True, "mutable": ["state"]}}
OBSERVATIONS = spaces.Dict(image=spaces.Box(0, 255, (32, 32), np.uint8), speed=spaces.Box(-999, 999, (2,)))
SAVED_AT = 14


def make(**options):
    options = {"extras": {"state": ((2,), "int32")}} | options
    return rs.ReplayBuffer(24, OBSERVATIONS, spaces.Discrete(99), num_envs=2, **options)


def observe(numbers):
    image = np.broadcast_to(numbers.astype(np.uint8)[:, None, None], (2, 32, 32))
    return {"image": image, "speed": np.float32([numbers, -numbers]).T}


def play(buffer, times):
    """Env 0 terminates every 4 steps, and env 1 is truncated every 5."""
    lengths = np.array([4, 5])
    for time in times:
        numbers = time + time // lengths + [0, 100]
        ends = (time + 1) % lengths == 0
        extras = {"state": np.int32([numbers, numbers]).T}
        if "note" in buffer.extras:
            extras["note"] = ["é" * (time % 3), "ab"]
        flags = ends & [True, False], ends & [False, True]
        buffer.add(observe(numbers), [time, time], numbers / 2, observe(numbers + 1), *flags, extras=extras)


def contents(buffer):
    """Every episode, with each array as a list and each image as the sum of its pixels."""
    found = []
    for position in range(len(buffer.episodes["id"])):
        episode = {}
        for name, value in leaves(buffer.episode(position)).items():
            if name.endswith("image"):
                value = value.sum(axis=(1, 2))
            episode[name] = np.asarray(value).tolist()
        found.append(episode)
    return found


def follow(buffer):
    """What a buffer holds, what a seeded sampler draws from it, and what it holds three steps later."""
    found = {"held": contents(buffer)}
    batch = rs.Sampler(buffer, 16, n_step=2, gamma=0.5, seed=0, device=None).sample()
    found["drawn"] = [batch["action"].tolist(), batch["reward"].tolist(), batch["next_obs"]["speed"].tolist()]
    play(buffer, range(SAVED_AT, SAVED_AT + 3))
    found["later"] = contents(buffer)
    return found


def fill(options):
    buffer = make(**options)
    play(buffer, range(SAVED_AT))
    if "mutable" in options:
        batch = rs.Sampler(buffer, 6, order="sequential", fields=["step_id", "state"], device=None).sample()
        buffer.update(batch["step_id"], {"state": -batch["state"]})
    return buffer


def record(folder):
    from rollstore.compat import sb3

    recorded = {}
    for kind, options in KINDS.items():
        buffer = fill(options)
        buffer.save(folder / kind)
        recorded[kind] = follow(buffer)
    for kind, options in FILES.items():
        path = folder / kind
        fill(options | {"path": path}).close()
        kept = path.read_bytes()
        with make(path=path, **options) as buffer:
            recorded[kind] = follow(buffer)
        path.write_bytes(kept)
    theirs = sb3.ReplayBuffer(9, spaces.Box(0, 9, (1,)), spaces.Discrete(2), "cpu", n_steps=2, gamma=0.5)
    for time in range(2):
        theirs.add([[time]], [[time + 1]], [1], [4.0], [False], [{}])
    (folder / "sb3.pkl").write_bytes(pickle.dumps(theirs, 4))
    (folder / "recorded.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    record(Path(sys.argv[1]))
