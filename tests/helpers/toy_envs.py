"""Small envs whose observations say where they came from, and checks that rely on that."""

import os
import time

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces


class Count(gym.Env):
    """Observes (tag, t) and pays t. The tag is the task if there is one, or else the seed or the number of resets.

    `length` is a number or a function of the tag. Odd tags are truncated and even ones terminate.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, length=3, *, by_seed=True, first_tag=0, on_step=None, actions=None):
        self.action_space = actions or spaces.Box(-1.0, 1.0, (1,), np.float32)
        self.length, self.by_seed, self.first_tag, self.on_step = length, by_seed, first_tag, on_step
        self.resets = self.steps = 0
        self.tasks, self.received = [], []
        self.closed = False

    def reset(self, *, seed=None, options=None):
        self.tag = seed if self.by_seed and seed is not None else self.first_tag + self.resets
        self.left = self.length(self.tag) if callable(self.length) else self.length
        if options:
            self.tasks.append(options)
            self.tag, self.left = options["tag"], options.get("length", self.left)
        self.resets += 1
        self.t = 0
        return np.array([self.tag, 0.0]), {"tag": self.tag}

    def step(self, action):
        assert self.t < self.left, "stepped past the end"
        self.t += 1
        self.steps += 1
        self.received.append(np.copy(action))
        info = {"t": self.t, **((self.on_step and self.on_step(self)) or {})}
        done = self.t == self.left
        odd = self.tag % 2 == 1
        return np.array([self.tag, self.t], np.float64), float(self.t), done and not odd, done and odd, info

    def close(self):
        self.closed = True


def varied(tag):
    """Mostly short, sometimes long: the mix on which keeping the first to finish is most biased."""
    return 40 + tag % 7 if tag % 5 == 0 else 1 + tag % 4


def varied_env():
    return Count(varied)


def slow_env(seconds=0.001, length=varied):
    return Count(length, on_step=lambda env: time.sleep(seconds))


def zeros(obs):
    return np.zeros((len(obs), 1), np.float32)


def jobs(lengths):
    return [{"tag": tag, "length": length} for tag, length in enumerate(lengths)]


def check_episodes(source, length=None):
    """Every episode of a `Count` env is one unbroken run from its reset, with the right flags."""
    table = source.episodes
    for i in range(len(table["id"])):
        episode = source.episode(i)
        n, tag = episode["length"], int(episode["obs"][0, 0])
        assert episode["obs"].tolist() == [[tag, t] for t in range(n)]
        assert episode["next_obs"].tolist() == [[tag, t + 1] for t in range(n)]
        assert episode["reward"].tolist() == list(range(1, n + 1))
        assert episode["end"] in ("cut", "truncated" if tag % 2 else "terminated")
        assert (episode["terminated"] | episode["truncated"]).sum() == (episode["end"] != "cut")
        if length is not None:
            assert episode["seed"] == tag
            assert n < length(tag) if episode["end"] == "cut" else n == length(tag)
    assert table["length"].sum() == len(source)


def transitions(source):
    """All steps as sorted tuples."""
    episodes = [source.episode(i) for i in range(len(source.episodes["id"]))]
    keys = ("obs", "next_obs", "reward", "terminated", "truncated")
    return sorted(row for episode in episodes for row in zip(*(episode[key].tolist() for key in keys), strict=True))


def same_steps(a, b):
    a, b = a[:], b[:]
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def children():
    return {child.pid for child in psutil.Process(os.getpid()).children(recursive=True)}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
