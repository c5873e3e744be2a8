"""Where a buffer puts episodes, and what it says of their ids and starts."""

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.toy_envs import Count

NUMBERS = spaces.Discrete(10_000)


def episode_of(first, length, **line):
    obs = np.arange(first, first + length)
    flags = {"terminated": obs == obs[-1], "truncated": obs < 0}
    return {"obs": obs, "action": obs, "reward": np.ones(length), "next_obs": obs + 1} | flags | line


@pytest.mark.parametrize("line", [{}, {"env": 0}])
def test_episodes_fill_every_lane_and_the_newest_stay(line):
    buffer = rs.ReplayBuffer(400, NUMBERS, NUMBERS, num_envs=4)
    for number in range(40):
        buffer.add_episode(episode_of(10 * number, 9, **line))
    assert len(buffer) == 360
    for number in range(100, 200):
        buffer.add_episode(episode_of(10 * number, 9, **line))
    assert len(buffer) == 360 and buffer.episode(0)["obs"][0] >= 1000


def test_an_episode_keeps_its_env_and_avoids_other_writers():
    buffer = rs.ReplayBuffer(60, NUMBERS, NUMBERS, num_envs=3)
    with buffer.handle([0]) as other:
        other.add([0], [0], [0], [1], [False], [False])
        for _ in range(4):
            buffer.add_episode(episode_of(0, 9, env=2))
    assert sorted(buffer.episodes["env"].tolist()) == [0, 1, 1, 2, 2]


def test_an_episode_that_no_lane_can_hold_is_refused():
    buffer = rs.ReplayBuffer(400, NUMBERS, NUMBERS, num_envs=4)
    with pytest.raises(ValueError, match=r"at most 99 steps.*got 100.*capacity="):
        buffer.add_episode(episode_of(0, 100))
    assert len(buffer) == 0


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_interrupted_episode_goes_on_with_an_unknown_start(device):
    env = Count(6)
    buffer = rs.ReplayBuffer(99, env.observation_space, env.action_space, device=device)
    with rs.Collector(env, None, buffer, seed=0) as collector:
        for steps in (8, 4, 6):
            collector.collect(steps=steps)
            buffer.add_episode(buffer.episode(0) | {"seed": None})
    table = buffer.episodes
    assert table["length"].tolist() == [6, 2, 6, 4, 6, 6, 6]
    assert table["start"].tolist() == ["reset"] * 3 + ["unknown"] + ["reset"] * 3
    assert table["has_seed"].tolist() == [True, True, False, False, False, True, False]


def test_an_episode_that_goes_on_after_a_close_has_an_unknown_start():
    buffer = rs.ReplayBuffer(99, NUMBERS, NUMBERS)
    for obs in (0, 1, 50):
        buffer.add(obs, 0, 1, obs + 1, False, False)
        buffer.close()
    assert buffer.episodes["start"].tolist() == ["reset", "unknown", "reset"]


def test_ids_do_not_depend_on_the_pace_of_other_writers():
    def ids(turns):
        buffer = rs.ReplayBuffer(400, NUMBERS, NUMBERS, num_envs=4)
        with buffer:
            buffer.add([0] * 4, [0] * 4, [1] * 4, [1] * 4, [True] * 4, [False] * 4)
        with buffer.handle([0, 1]) as first, buffer.handle([2, 3]) as second:
            for turn in turns:
                (first, second)[turn].add([0, 0], [0, 0], [1, 1], [1, 1], [True, True], [False, False])
        buffer.add([0] * 4, [0] * 4, [1] * 4, [1] * 4, [True] * 4, [False] * 4)
        return list(zip(buffer.episodes["id"].tolist(), buffer.episodes["env"].tolist(), strict=True))

    assert ids([0, 0, 0, 1, 1, 1]) == ids([1, 0, 1, 1, 0, 0]) == [(number, number % 4) for number in range(20)]


def test_ids_stay_unique_after_a_load_of_what_handles_wrote(tmp_path):
    buffer = rs.ReplayBuffer(400, NUMBERS, NUMBERS, num_envs=4)
    for _ in range(3):
        buffer.handle([1]).add_episode(episode_of(0, 2))
    buffer.save(tmp_path / "saved")
    for each in (buffer, rs.ReplayBuffer.load(tmp_path / "saved")):
        for _ in range(20):
            each.add_episode(episode_of(0, 2, env=0))
        assert len(set(each.episodes["id"])) == 23


def test_workers_with_one_seed_give_the_same_ids():
    def ids():
        buffer = rs.ReplayBuffer(9000, spaces.Box(-9, 9, (4,)), spaces.Discrete(2), num_envs=4)
        with rs.Collector("CartPole-v1", None, buffer, workers=2, seed=0) as collector:
            collector.collect(steps=2000)
        return [buffer.episodes[key].tolist() for key in ("id", "env", "length")]

    assert ids() == ids()


def test_a_rollouts_cost_is_not_dropped():
    batch = {key: value[:, None] for key, value in episode_of(0, 3, cost=np.ones(3)).items()}
    with pytest.raises(ValueError, match=r"cost: .*extras="):
        rs.ReplayBuffer(9, NUMBERS, NUMBERS).extend(batch)
