"""Small sources whose observations count up, so that a batch shows where it came from."""

import numpy as np
from gymnasium import spaces

import rollstore as rs
from rollstore.nested import leaves

NUMBERS = spaces.Discrete(1 << 40)


def play(target, first, length, end="terminated", rewards=None, **more):
    """An episode that sees first, first + 1, ... Each action is its observation. `end=None` leaves it open."""
    for time in range(length):
        obs, last, reward = first + time, time == length - 1, 1.0 if rewards is None else rewards[time]
        target.add(obs, obs, reward, obs + 1, last and end == "terminated", last and end == "truncated", **more)
    return target


def buffer_of(*lengths, capacity=None, first=0):
    """Episode k starts at first + 100 k."""
    buffer = rs.ReplayBuffer(capacity or sum(lengths) + len(lengths) + 100, NUMBERS, NUMBERS)
    for number, length in enumerate(lengths):
        play(buffer, first + 100 * number, length)
    return buffer


def long_buffer(steps):
    """One episode whose step k has the observation k."""
    buffer, obs = rs.ReplayBuffer(steps + 1, NUMBERS, NUMBERS), np.arange(steps)
    flags = {"terminated": obs == steps - 1, "truncated": obs < 0}
    buffer.add_episode({"obs": obs, "action": obs, "reward": np.ones(steps), "next_obs": obs + 1} | flags)
    return buffer


def seen(batches, key="obs"):
    return [value for batch in batches for value in batch[key].tolist()]


def plain(batch):
    """A batch in a form that `==` compares, dtypes included."""

    def describe(leaf):
        array = leaf if isinstance(leaf, np.ndarray) else leaf.numpy(force=True)
        return array.dtype.name, array.shape, array.tolist() if array.dtype == object else array.tobytes()

    return {name: describe(leaf) for name, leaf in leaves(batch).items()}


def take(sampler, count):
    return [plain(sampler.sample()) for _ in range(count)]


def assert_frequencies(drawn, odds):
    """Only the keys of `odds` were drawn, each within five standard deviations of its share."""
    values, counts = np.unique(np.asarray(drawn), return_counts=True)
    assert values.tolist() == sorted(odds)
    shares = np.array([odds[value] for value in values.tolist()], float) / sum(odds.values())
    deviations = (counts - counts.sum() * shares) / np.sqrt(counts.sum() * shares * (1 - shares) + 1e-9)
    assert np.abs(deviations).max() < 5, dict(zip(values.tolist(), deviations.round(1).tolist(), strict=True))
