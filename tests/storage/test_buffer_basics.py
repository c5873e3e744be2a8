"""One buffer in one process. The model tests of sampling cover its contents under random histories."""

import copy
import multiprocessing
import pickle

import cloudpickle
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs

NUMBERS = spaces.Discrete(1000)


def counting(capacity=100, steps=0):
    buffer = rs.ReplayBuffer(capacity, NUMBERS, NUMBERS)
    for obs in range(steps):
        buffer.add(obs, 0, 1, obs + 1, False, False)
    return buffer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"capacity": "10"}, "capacity"),
        ({"capacity": 7, "num_envs": 4}, "capacity: expected at least 8"),
        ({"capacity": 2**62}, "capacity"),
        ({"num_envs": 0}, "num_envs"),
        ({"extras": {"weight": NUMBERS}}, "weight"),
        ({"observation_space": spaces.Dict(log=spaces.Sequence(NUMBERS))}, "obs/log"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        rs.ReplayBuffer(**{"capacity": 10, "observation_space": NUMBERS, "action_space": NUMBERS} | options)


def test_capacity_counts_observations():
    buffer = counting(1e1, steps=25)
    assert (buffer.capacity, len(buffer)) == (10, 9)
    episode = buffer.episode(-1)
    assert (episode["obs"].tolist(), episode["start"], episode["return"]) == (list(range(16, 25)), "unknown", 9)
    assert "9 steps, capacity=10" in repr(buffer)


def test_an_open_episode_goes_on_after_a_clear():
    buffer = counting(steps=3)
    buffer.clear()
    assert len(buffer) == 0 and buffer.episodes["id"].tolist() == []
    with pytest.raises(IndexError):
        buffer.episode(0)
    buffer.add(3, 0, 1, 4, True, False)
    assert [buffer.episode(0)[key] for key in ("id", "obs", "start", "end")] == [0, [3], "unknown", "terminated"]


def test_a_refused_step_stores_nothing_and_the_episode_goes_on():
    buffer = counting(steps=2)
    for arguments, name in [(([2, 2], 0, 1, 3), "obs"), ((2, 0.5, 1, 3), "action"), ((2, 0, 1, None), "next_obs")]:
        with pytest.raises((ValueError, TypeError), match=name):
            buffer.add(*arguments, False, False)
    buffer.add(2, 0, 1, 3, False, False)
    assert buffer.episodes["length"].tolist() == [3]


def test_an_array_that_the_env_reuses_is_copied():
    buffer, state = rs.ReplayBuffer(9, spaces.Box(0, 9, (1,), np.int64), NUMBERS), np.zeros(1, np.int64)
    for reward in (0, 0.5, 1):
        before = state.copy()
        state += 1
        buffer.add(before, 0, reward, state, False, False)
    state[:] = 0
    episode = buffer.episode(0)
    assert episode["next_obs"].tolist() == [[1], [2], [3]] and episode["reward"].tolist() == [0, 0.5, 1]


def test_an_episode_that_was_read_is_not_overwritten():
    buffer = counting(4, steps=3)
    episode = buffer.episode(0)
    for obs in range(50, 60):
        buffer.add(obs, 0, 1, obs + 1, False, False)
    assert episode["obs"].tolist() == [0, 1, 2]


def test_text_of_any_length_survives_a_wrap():
    texts = ["x" * 300, "", "naïve 日本語", "y", "z" * 300, ""]
    buffer = rs.ReplayBuffer(4, spaces.Text(300, min_length=0), NUMBERS)
    for time in range(5):
        buffer.add(texts[time], 0, 1, texts[time + 1], False, False)
        assert buffer.episode(0)["next_obs"].tolist() == texts[1 : time + 2][-3:]


def test_episodes_go_through_a_dataset_and_back(tmp_path):
    buffer, again = counting(12, steps=9), counting()
    buffer.add(50, 1, 0.5, 51, True, False)
    buffer.add(60, 2, 0.25, 61, False, True)
    data = rs.save(buffer, tmp_path / "data")
    for position in range(3):
        again.add_episode(data.episode(position))
        np.testing.assert_equal(again.episode(position), buffer.episode(position))
    assert data.episodes["start"].tolist() == ["unknown", "reset", "reset"]


@pytest.mark.parametrize("keep", [copy.copy, copy.deepcopy, pickle.dumps, cloudpickle.dumps])
def test_a_copy_or_a_pickle_is_refused_because_it_would_hold_no_steps(keep):
    with pytest.raises(TypeError, match=r"buffer\.save"):
        keep(counting())


class Mine(rs.ReplayBuffer):
    def __init__(self, metadata):
        super().__init__(9, NUMBERS, NUMBERS)
        self.metadata = metadata


def test_multiprocessing_shares_a_buffer_of_any_subclass():
    ours, theirs = multiprocessing.Pipe()
    for buffer in (counting(), Mine("notes")):
        ours.send(buffer)
        theirs.recv().add(0, 0, 1, 1, True, False)
        assert len(buffer) == 1


@pytest.mark.parametrize(
    "name", ["num_envs", "observation_space", "extras", "capacity", "compress", "metadata", "path"]
)
def test_an_assignment_that_would_change_nothing_is_refused(tmp_path, name):
    with rs.DatasetWriter(tmp_path, NUMBERS, NUMBERS) as writer:
        for target in (counting(), writer):
            with pytest.raises(AttributeError, match=name):
                setattr(target, name, 2)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_integer_is_not_rounded_unless_dtypes_asks(device):
    def add(dtype, **options):
        buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras={"id": ((), dtype)}, device=device, **options)
        buffer.add(0, 0, 0, 1, False, False, extras={"id": 2**24 + 1})
        return buffer.episode(0)["id"].tolist()

    with pytest.raises(ValueError, match="id: expected values that float32 holds exactly"):
        add("float32")
    assert add("float64", dtypes={"id": "float32"}) == [2**24]
