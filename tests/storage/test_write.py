"""The native write of blocks, against a plain model of what each lane holds."""

import itertools
import os
from dataclasses import dataclass, field

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.rows import Rows
from helpers.systems import linux_only
from rollstore.storage.block import CUT, NO_OBS, SKIP, START, UNKNOWN_START, Block
from rollstore.storage.bulk import writer_of

NUMBER = spaces.Discrete(10**9)


@dataclass
class Episode:
    lane: int
    obs: list
    start: str = "reset"
    policy: int = 0
    seed: int | None = None
    end: str = "cut"
    has_final_obs: bool = True
    actions: list = field(default_factory=list)


class Model:
    """Observations and actions are numbers, each used once."""

    def __init__(self):
        self.episodes = []
        self.open = {}  # For a lane, its author and its episode.
        self.waiting = {}  # For an author and a lane, the episode that a step begins if it has none open there.

    def cut(self, lane):
        self.open.pop(lane, None)

    def start(self, author, lane, obs, **origins):
        self.cut(lane)
        self.waiting[author, lane] = Episode(lane, [obs], **origins)

    def step(self, author, lane, obs, end, has_obs):
        owner, episode = self.open.get(lane, (None, None))
        if owner != author:
            episode = self.waiting[author, lane]
            self.episodes.append(episode)
            self.open[lane] = author, episode
        episode.obs.append(obs if has_obs else 0)
        episode.actions.append(obs)
        episode.end, episode.has_final_obs = end, has_obs
        self.waiting[author, lane] = Episode(lane, [obs], "unknown", episode.policy)
        if end != "cut" or not has_obs:
            self.cut(lane)
        if not has_obs:
            del self.waiting[author, lane]

    def add_whole(self, lane, obs):
        self.episodes.append(Episode(lane, [obs, obs + 1], actions=[obs + 1]))


def pictured(numbers, size):
    """Observations in which every element depends on the number. That of 0 is zeros."""
    return (np.asarray(numbers)[..., None] * (1 + np.arange(size) % 7)).astype(np.int32)


def random_block(rng, model, author, lanes, numbers, size):
    marks, obs, ends, policies = [], [], [], rng.integers(3, size=len(lanes))
    odds = rng.choice([0.01, 0.2])
    for lane, policy in zip(lanes.tolist(), policies.tolist(), strict=True):
        mark = sum(bit for bit in (START, UNKNOWN_START, NO_OBS, CUT, SKIP) if rng.random() < odds)
        if (author, lane) not in model.waiting:
            mark |= START
        number, end = next(numbers), rng.choice(["cut", "terminated", "truncated"], p=[1 - odds, odds / 2, odds / 2])
        if mark & (START | SKIP) == START:
            start = "unknown" if mark & UNKNOWN_START else "reset"
            model.start(author, lane, number, start=start, policy=policy, seed=number)
        elif not mark & SKIP:
            model.step(author, lane, number, end, not mark & NO_OBS)
        if mark & CUT:
            model.cut(lane)
        marks.append(mark), obs.append(number), ends.append(end)
    obs, ends = np.array(obs), np.array(ends)
    columns = {"obs": pictured(obs, size), "action": obs, "reward": obs / 2}
    columns |= {"terminated": ends == "terminated", "truncated": ends == "truncated"}
    return Block(
        lanes, columns, (), np.array(marks, np.uint8) if any(marks) else None, {"seed": obs, "policy": policies}
    )


def play(rng, target, size, calls):
    model, numbers, count = Model(), itertools.count(1, 2), target.num_envs or 1
    writers, author = [writer_of(target), writer_of(target)], 0
    is_buffer = isinstance(target, rs.ReplayBuffer)
    for _ in range(calls):
        kind, lane = rng.random(), int(rng.integers(count))
        if kind < 0.1:
            author = 1 - author
        elif kind < 0.15:
            target.cut([lane])
            model.cut(lane)
        elif kind < 0.2 and is_buffer:
            target.close()
            model.open.clear()
        elif kind < 0.25:
            obs = next(numbers)
            pair, no = pictured([obs, obs + 1], size), [False]
            steps = {"obs": pair[:1], "action": [obs + 1], "reward": [(obs + 1) / 2], "next_obs": pair[1:]}
            target.add_episode(steps | {"terminated": no, "truncated": no, "env": lane})
            model.add_whole(lane, obs)
            if is_buffer:
                model.cut(lane)
        else:
            lanes = np.tile(np.arange(count), rng.integers(1, 3))
            if kind < 0.6:
                lanes = rng.integers(count, size=rng.integers(1, 12))
            writers[author](random_block(rng, model, author, lanes, numbers, size))
    return model


def assert_holds(source, model, size):
    table = source.episodes
    assert len(table["id"]) == len(model.episodes)
    for position, expected in enumerate(model.episodes):
        found = source.episode(position)
        assert np.array_equal(found["obs"], pictured(expected.obs[:-1], size))
        assert np.array_equal(found["next_obs"], pictured(expected.obs[1:], size))
        assert found["action"].tolist() == expected.actions == (2 * found["reward"]).tolist()
        assert (found["env"], found["start"], found["end"]) == (expected.lane, expected.start, expected.end)
        assert (found["policy"], found["seed"]) == (expected.policy, expected.seed)
        assert found["has_final_obs"] == expected.has_final_obs


@pytest.mark.parametrize("place", ["memory", "compressed", "device", "dataset"])
@pytest.mark.parametrize(("num_envs", "size"), [(None, 1), (2, 5), (3, 17), (7, 300)])
@pytest.mark.parametrize("seed", range(3))
def test_random_blocks_of_two_authors(tmp_path, place, num_envs, size, seed):
    rng, observations = np.random.default_rng([seed, size]), spaces.Box(0, 10**9, (size,), np.int32)
    if place == "dataset":
        with rs.DatasetWriter(tmp_path, observations, NUMBER, num_envs=num_envs) as writer:
            model = play(rng, writer, size, 80)
        assert_holds(rs.Dataset(tmp_path), model, size)
        return
    options = {"compress": place == "compressed", "device": "cpu" if place == "device" else None}
    buffer = rs.ReplayBuffer(9000, observations, NUMBER, num_envs=num_envs, **options)
    assert_holds(buffer, play(rng, buffer, size, 80), size)


@pytest.mark.parametrize("size", [3, 27, 58, 100])
def test_rows_of_very_many_lanes(size):
    """From some size on, they take the streaming stores."""
    buffer = rs.ReplayBuffer(600 * 101, spaces.Box(0, 10**9, (size,), np.int32), NUMBER, num_envs=600)
    assert_holds(buffer, play(np.random.default_rng(size), buffer, size, 12), size)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("capacity", [2, 3, 40])
def test_a_block_that_laps_its_lane_leaves_the_newest_steps(device, capacity):
    buffer, numbers = rs.ReplayBuffer(capacity, NUMBER, NUMBER, device=device), np.arange(100)
    columns = dict.fromkeys(["obs", "action", "reward"], numbers) | dict.fromkeys(
        ["terminated", "truncated"], numbers < 0
    )
    writer_of(buffer)(Block(0 * numbers, columns, marks=(numbers == 0) * np.uint8(START)))
    assert buffer.episode(0)["obs"].tolist() == numbers[-capacity:-1].tolist()
    assert buffer.episode(0)["action"].tolist() == numbers[1 - capacity :].tolist()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_bad_block_stores_nothing(device):
    buffer = rs.ReplayBuffer(30, NUMBER, NUMBER, num_envs=3, device=device)
    rows, ones = Rows(buffer), np.ones(2, int)
    rows.start(0, 5)
    rows.start(1, 6)
    good = {"obs": ones, "action": ones, "reward": ones, "terminated": 0 * ones, "truncated": 0 * ones}
    for lanes, columns, marks, message in [
        ([0, 2], good, None, "env 2: expected an episode's first observation"),
        ([0, 0], good, np.array([NO_OBS, 0], np.uint8), "env 0: expected an episode's first observation"),
        ([0, 3], good, None, "envs: expected"),
        ([0, -1], good, None, "envs: expected"),
        ([0, 1], good | {"action": [1, 1.5]}, None, "action: expected"),
        ([0, 1], good | {"obs": [1]}, None, r"obs: expected shape \(2,\)"),
        ([0, 1], {key: good[key] for key in good if key != "action"}, None, "action: expected a value"),
    ]:
        with pytest.raises(ValueError, match=message):
            rows.write(Block(np.array(lanes), columns, marks=marks))
    assert len(buffer) == 0
    rows.write(Block(np.arange(2), good))
    assert [buffer.episode(position)["obs"].tolist() for position in range(2)] == [[5], [6]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_add_and_rows_take_turns_in_a_lane(device):
    buffer = rs.ReplayBuffer(30, NUMBER, NUMBER, device=device)
    rows = Rows(buffer)
    rows.start(0, 1)
    rows.step(0, 0, 1.0, 2)
    buffer.add(2, 0, 1.0, 3, False, False)
    buffer.add(7, 0, 1.0, 8, False, False)
    rows.step(0, 0, 1.0, 9)
    found = [buffer.episode(position) for position in range(3)]
    assert [(own["obs"].tolist(), own["start"]) for own in found] == [
        ([1, 2], "reset"),
        ([7], "reset"),
        ([2], "unknown"),
    ]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_step_goes_on_with_a_loaded_episode(tmp_path, device):
    saved = rs.ReplayBuffer(30, NUMBER, NUMBER, num_envs=3, device=device)
    saved.add([1, 4, 7], [0] * 3, [1.0] * 3, [2, 5, 8], [False, False, True], [False] * 3)
    saved.cut([1])
    saved.save(tmp_path / "buffer")
    buffer = rs.ReplayBuffer.load(tmp_path / "buffer")
    rows = Rows(buffer)
    rows.step(0, 0, 1.0, 3)
    rows.step(1, 0, 1.0, 6)
    with pytest.raises(ValueError, match="first observation"):
        rows.step(2, 0, 1.0, 9)
    assert [buffer.episode(position)["obs"].tolist() for position in range(4)] == [[1, 2], [4], [7], [5]]
    assert buffer.episodes["start"].tolist() == ["reset", "reset", "reset", "unknown"]


@linux_only
def test_a_forked_child_goes_on_from_the_observation_that_it_knows():
    buffer, (reading, writing) = rs.ReplayBuffer(30, NUMBER, NUMBER), os.pipe()
    rows = Rows(buffer)
    rows.start(0, 1)
    rows.step(0, 0, 1.0, 2)
    child = os.fork()
    if not child:
        try:
            os.read(reading, 1)
            rows.step(0, 0, 1.0, 9)
        finally:
            os._exit(0)
    rows.step(0, 0, 1.0, 3)
    buffer.close()
    os.write(writing, b"!")
    os.waitpid(child, 0)
    os.close(reading), os.close(writing)
    assert [buffer.episode(position)["obs"].tolist() for position in range(2)] == [[1, 2], [2]]
    assert buffer.episodes["start"].tolist() == ["reset", "unknown"]


def test_cuts_claim_no_lane():
    buffer = rs.ReplayBuffer(30, NUMBER, NUMBER, num_envs=2)
    with buffer.handle([0]) as handle:
        handle.add([1], [0], [1.0], [2], [False], [False])
        writer_of(buffer)(Block.of_cuts(np.arange(2)))
        handle.add([2], [0], [1.0], [3], [False], [False])
    buffer.handle([1]).add([1], [0], [1.0], [2], [False], [False])
    assert buffer.episodes["length"].tolist() == [2, 1]


@pytest.mark.parametrize("info", [True, ["x"]])
def test_only_the_infos_that_are_stored_are_encoded(tmp_path, info):
    with rs.DatasetWriter(tmp_path, NUMBER, NUMBER, info=info) as writer:
        rows = Rows(writer)
        rows.start(0, 1, {"x": 1 if info is True else object()})
        rows.step(0, 0, 1.0, 2, True, info={"x": 2})
    episode = rs.Dataset(tmp_path).episode(0)
    if info is True:
        assert episode["infos"] == [{"x": 1}, {"x": 2}]
    else:
        assert episode["info"]["x"].tolist() == [2]
