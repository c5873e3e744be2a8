"""Steps that check themselves. Every word of an observation is its stamp: writer, episode and time."""

import itertools
import multiprocessing
import time
from contextlib import contextmanager

import numpy as np
from gymnasium import spaces

import rollstore as rs
from helpers.systems import METHOD

STAMPS = spaces.Discrete(1 << 62)
SPACE = spaces.Dict(image=spaces.Box(0, 255, (64, 64), np.uint8), state=spaces.Box(0, 1 << 62, (16,), np.int64))
EPISODE = 1 << 8
WRITER = 1 << 40


def make(lane=64, envs=1, **options):
    return rs.ReplayBuffer(lane * envs, SPACE, STAMPS, num_envs=envs, **options)


def observe(stamps):
    words = np.repeat(stamps[:, None], 512, axis=1)
    return {"image": words.view(np.uint8).reshape(-1, 64, 64), "state": words[:, :16]}


def length_of(stamps):
    return stamps % WRITER // EPISODE % 13 + 1


def steps_of(stamps):
    ended = stamps % EPISODE + 1 == length_of(stamps)
    values = observe(stamps), stamps, np.ones(len(stamps)), observe(stamps + 1), ended, np.zeros_like(ended)
    return dict(zip(("obs", "action", "reward", "next_obs", "terminated", "truncated"), values, strict=True))


def add(target, *stamps, **options):
    target.add(*steps_of(np.array(stamps, np.int64)).values(), **options)


def write(handle, writer, episodes=None):
    """Write episodes to a handle for one env: some a step at a time, the others in one native call."""
    for episode in itertools.islice(itertools.count(), episodes):
        first = writer * WRITER + episode * EPISODE
        stamps = np.arange(first, first + length_of(first))
        if episode % 4:
            handle.add_episode(steps_of(stamps))
        else:
            for stamp in stamps:
                add(handle, stamp)


def hold(target, *stamps, ready):
    """Add steps one after the other, say so, and stay alive."""
    for stamp in stamps:
        add(target, stamp)
    ready.send(None)
    time.sleep(240)


def stamps_in(obs):
    """The stamp of each observation, which is whole."""
    stamps = obs["state"][..., 0]
    words = np.ascontiguousarray(obs["image"]).reshape(*stamps.shape, -1).view(np.int64)
    assert (obs["state"] == stamps[..., None]).all() and (words == stamps[..., None]).all(), "a row is torn"
    return stamps


def check(batch, n_step=1, frame_stack=1):
    """No row of a batch, or of `data[a:b]`, is torn, and no step or window is spliced."""
    real = batch.get("mask", np.ones(batch["action"].shape, bool))
    stamps, times = batch["action"], batch["action"] % EPISODE
    taken = batch["reward"].astype(int)  # Each step pays 1, and gamma is 1.
    assert (real == (taken > 0)).all() and (taken <= n_step).all()
    assert (batch["terminated"] == real & (times + taken == length_of(stamps))).all()
    for key, ahead in (("obs", 0 * taken), ("next_obs", taken)):
        frames = np.maximum((times + ahead)[..., None] + np.arange(1 - frame_stack, 1), 0) + (stamps - times)[..., None]
        assert (stamps_in(batch[key]).reshape(frames.shape) == frames).all()
    if "init_obs" in batch:
        assert (stamps_in(batch["init_obs"]) == stamps - times).all()
    if "timestep" in batch:
        assert (batch["timestep"] == times).all()
    if "return_to_go" in batch:
        assert (real <= batch["return_to_go"]).all() and (times + batch["return_to_go"] <= length_of(stamps)).all()
    if "next_action" in batch:
        assert (batch["next_action"] == batch["has_next"] * (stamps + taken)).all()
    if stamps.ndim == 2:
        follows, first = np.diff(stamps) == 1, batch.get("is_first", np.zeros_like(real))[:, 1:]
        assert np.where(first, (times[:, 1:] == 0) & (np.diff(stamps) > 0), follows | ~real[:, 1:]).all()


@contextmanager
def running(function, *arguments, method=METHOD, **options):
    """A process that is killed when the block ends."""
    process = multiprocessing.get_context(method).Process(target=function, args=arguments, kwargs=options)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def holding(target, *stamps, method=METHOD):
    """A live writer that has added these steps, and is killed when the block ends."""
    ours, theirs = multiprocessing.Pipe()
    with running(hold, target, *stamps, method=method, ready=theirs):
        theirs.close()
        ours.recv()
        yield
