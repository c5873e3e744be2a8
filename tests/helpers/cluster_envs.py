"""An env whose episodes follow from their seeds, and ways to hold it up or break it from outside its process."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollstore as rs


class Walk(gym.Env):
    """Fills a plane with its frame and the heap with its text. `hook(env)` runs before each step."""

    observation_space = spaces.Dict(
        at=spaces.Box(0, np.inf, (2,), np.float64),
        frame=spaces.Box(0, 255, (33, 33), np.uint8),
        text=spaces.Text(8, min_length=0),
    )
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, hook=None):
        self.hook, self.steps = hook, 0

    def reset(self, *, seed=None, options=None):
        self.tag, self.t = seed % 1000, 0
        return self.observe(), {}

    def step(self, action):
        if self.hook:
            self.hook(self)
        self.t, self.steps = self.t + 1, self.steps + 1
        return self.observe(), float(self.t), self.t == 3 + self.tag % 9, False, {"t": self.t}

    def observe(self):
        frame = np.full((33, 33), (self.tag + self.t) % 256, np.uint8)
        return {"at": np.array([self.tag, self.t], np.float64), "frame": frame, "text": "x" * (self.t % 8)}

    def render(self):
        return np.full((16, 16, 3), self.t, np.uint8)


def still(obs):
    return np.zeros((len(obs["at"]), 1), np.float32)


def gate(folder, after=60):
    """A hook that holds each worker at a step until `folder/go` exists, having left a file named after its process."""

    def hook(env):
        if env.steps == after:
            (Path(folder) / f"{'far' if os.environ.get('FAR') else 'near'}-{os.getpid()}").touch()
            wait_until((Path(folder) / "go").exists)

    return hook


def held(folder, where="*"):
    return [int(file.name.split("-")[1]) for file in Path(folder).glob(f"{where}-[0-9]*")]


def committed(path):
    """The ids of a dataset that may not exist yet."""
    return rs.Dataset(path).episodes["id"] if (path / "dataset.json").exists() else np.zeros(0, int)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def assert_same(ours, theirs):
    ours.verify()
    np.testing.assert_equal(ours[:], theirs[:])
    np.testing.assert_equal(dict(ours.episodes), dict(theirs.episodes))
