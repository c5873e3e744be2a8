"""Vector envs in each autoreset mode, driven by the collector and watched by the recorder."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import rollstore as rs
from helpers.toy_envs import Count, check_episodes, jobs, transitions, varied, varied_env

modes = pytest.mark.parametrize("mode", list(AutoresetMode))
kinds = pytest.mark.parametrize("kind", ["sync", "wrapped", "async"])


def vector(kind, mode, makers):
    if kind == "async":
        return AsyncVectorEnv(makers, autoreset_mode=mode)
    envs = SyncVectorEnv(makers, autoreset_mode=mode, copy=False)
    return VectorWrapper(envs) if kind == "wrapped" else envs


def two_and_three(kind, mode):
    def cost(env):
        return {"cost": 0.5} if env.t == env.left else {}

    makers = [lambda n=n: Count(n, by_seed=False, first_tag=10 * n, on_step=cost) for n in (2, 3)]
    return vector(kind, mode, makers)


TEN = [
    ([tag, t], [tag, t + 1], t + 1, t + 1 == tag // 10 and tag % 2 == 0, t + 1 == tag // 10 and tag % 2 == 1)
    for tag in (20, 21, 30, 31)
    for t in range(tag // 10)
]


def drive(envs, mode, rounds):
    """The user's own loop. Returns all that it saw."""
    seen = [repr(envs.reset(seed=5))]
    for _ in range(rounds):
        result = envs.step(np.zeros((envs.num_envs, 1), np.float32))
        seen.append(repr(result))
        if mode is AutoresetMode.DISABLED and (done := result[2] | result[3]).any():
            seen.append(repr(envs.reset(options={"reset_mask": done})))
    return seen


@kinds
@modes
def test_every_mode_gives_the_same_ten_transitions(tmp_path, kind, mode):
    envs = two_and_three(kind, mode)
    data = rs.collect(envs, None, tmp_path / "data", episodes=[2, 2], info=True, progress=False)
    envs.close()
    assert transitions(data) == TEN
    assert data.episodes["cost"].tolist() == [0.5] * 4
    assert data.episode(2)["infos"] == [{"tag": 21}, {"t": 1}, {"t": 2, "cost": 0.5}]


@pytest.mark.parametrize("kind", ["wrapped", "async"])
@modes
def test_quotas_are_exact_though_no_env_can_stand_still(tmp_path, kind, mode):
    envs = vector(kind, mode, [lambda i=i: Count(varied, first_tag=1000 * i) for i in range(3)])
    data = rs.collect(envs, None, tmp_path / "steps", steps=211, progress=False)
    assert len(data) == 211 and (data.episodes["end"] == "cut").sum() <= 1
    check_episodes(data)
    with rs.Collector(envs, None, tmp_path / "calls", info=["t"]) as collector:
        assert [collector.collect(steps=n).steps for n in (1, 1, 5, 3, 40)] == [1, 1, 5, 3, 40]
        collector.collect(episodes=0)
        assert collector.collect(episodes=[0, 3, 1]).episodes["env"].tolist() == [1, 2, 1, 1]
        assert len(collector.collect(episodes=2).episodes["id"]) == 2
    envs.close()
    data = rs.Dataset(tmp_path / "calls")
    assert len(data) == collector.totals.steps and "cut" not in data.episodes["end"]
    assert np.array_equal(data["info"]["t"], data["reward"])
    check_episodes(data)


@kinds
@modes
def test_tasks_in_a_vector_env(kind, mode):
    envs, lengths = vector(kind, mode, [Count] * 3), [3, 5, 2, 4, 6, 1, 3]
    assert rs.evaluate(envs, None, tasks=jobs(lengths)).episodes["length"].tolist() == lengths
    envs.close()


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_episodes_get_their_seeds_where_the_env_allows(kind):
    envs = vector(kind, AutoresetMode.NEXT_STEP, [varied_env] * 3)
    ours, theirs = (rs.evaluate(env, None, episodes=20, seed=1).episodes for env in (varied_env, envs))
    envs.close()
    assert ours["length"].tolist() == theirs["length"].tolist()


def test_each_worker_may_make_a_vector_env(tmp_path):
    def make():
        return gym.make_vec("CartPole-v1", 3)

    data = rs.collect(make, None, tmp_path / "data", episodes=[1] * 6, workers=2, progress=False)
    assert data.episodes["env"].tolist() == list(range(6))
    assert len({data.episode(i)["obs"][0, 0] for i in range(6)}) == 6
    with pytest.raises(ValueError, match="pass a function"):
        rs.Collector(make(), None, workers=2)
    with pytest.raises(ValueError, match="tasks: CartPoleVectorEnv"):
        rs.evaluate(make, None, tasks=[{}])
    with pytest.raises(ValueError, match="num_envs"):
        rs.Collector(make, None, num_envs=4)


@kinds
@modes
def test_the_recorder_changes_nothing_and_stores_the_true_steps(tmp_path, kind, mode):
    bare, recorder = two_and_three(kind, mode), rs.Recorder(two_and_three(kind, mode), tmp_path / "data", info=True)
    assert isinstance(recorder, gym.vector.VectorEnv) and isinstance(recorder, rs.Recorder)
    assert drive(recorder, mode, 7) == drive(bare, mode, 7)
    bare.close()
    recorder.close()
    recorder.close()
    data = rs.Dataset(tmp_path / "data")
    check_episodes(data)
    assert [step for step in transitions(data) if step[0][0] % 10 < 2] == TEN
    assert len(data) == (11 if mode is AutoresetMode.NEXT_STEP else 14)
    assert [data.episode(i)["seed"] for i in range(3)] == [5, 6, None]
    assert data.episode(2)["infos"] == [{"tag": 21}, {"t": 1}, {"t": 2, "cost": 0.5}]


@modes
def test_the_recorders_quota_takes_the_first_episodes_to_start(tmp_path, mode):
    envs = rs.Recorder(vector("sync", mode, [lambda: Count(1), lambda: Count(9)]), tmp_path / "data", episodes=3)
    drive(envs, mode, 8)
    assert not envs.finished
    drive(envs, mode, 12)  # Its reset cuts the long episode, which leaves room for one more.
    assert envs.finished
    table = rs.Dataset(tmp_path / "data").episodes
    assert table["length"].tolist() == [1, 8, 1, 1] and table["end"][1] == "cut"
    envs.close()


def test_a_mask_that_the_env_ignores(tmp_path):
    with rs.Recorder(gym.make_vec("CartPole-v1", 2), tmp_path / "data") as envs:
        envs.reset(seed=0)
        envs.step(np.zeros(2, np.int64))
        obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
        envs.step(np.zeros(2, np.int64))
    data = rs.Dataset(tmp_path / "data")
    assert data.episodes["length"].tolist() == [1] * 4
    assert np.array_equal(data["obs"][2:], obs)


def test_steps_in_two_halves_are_recorded(tmp_path):
    with rs.Recorder(two_and_three("async", AutoresetMode.NEXT_STEP), tmp_path / "data") as envs:
        envs.reset_async(seed=0)
        envs.reset_wait()
        envs.step_async(np.zeros((2, 1), np.float32))
        assert envs.step_wait()[0].tolist() == [[20, 1], [30, 1]]
    assert len(rs.Dataset(tmp_path / "data")) == 2


def test_a_new_call_has_all_envs_at_work_again():
    envs = vector("wrapped", AutoresetMode.SAME_STEP, [lambda: Count(2), lambda: Count(100)])
    seen = []
    with rs.Collector(envs, None, on_step=lambda fields, infos: seen.append(fields["env"].tolist())) as collector:
        collector.collect(episodes=1)
        collector.collect(steps=2)
    assert seen == [[0], [0], [0, 1]]
