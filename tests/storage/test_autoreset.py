"""`add` with the steps of envs that reset themselves, and with envs that really start where they ended."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs

pytestmark = pytest.mark.filterwarnings("error")

KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def vector(name, mode, limit=10):
    return gym.vector.SyncVectorEnv([lambda: gym.make(name, max_episode_steps=limit)] * 2, autoreset_mode=mode)


def buffer_for(envs, **options):
    return rs.ReplayBuffer(1000, envs.single_observation_space, envs.single_action_space, num_envs=2, **options)


def steps_of(envs, count):
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    for _ in range(count):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        yield obs, action, reward, next_obs, terminated, truncated
        obs = next_obs


def play(target, envs, count, **options):
    for step in steps_of(envs, count):
        target.add(*step, **options)
    return target


def recorded(envs, count):
    buffer = buffer_for(envs)
    for _ in steps_of(rs.Recorder(envs, buffer), count):
        pass
    return buffer


def contents(buffer):
    episodes = [buffer.episode(position) for position in range(len(buffer.episodes["id"]))]
    episodes.sort(key=lambda episode: episode["env"])
    return [{key: episode[key] for key in (*KEYS, "start", "end")} for episode in episodes]


@pytest.mark.parametrize("place", ["memory", "device", "dataset"])
@pytest.mark.parametrize(("mode", "message"), [("NextStep", "autoreset invents"), ("SameStep", "after a reset")])
def test_the_step_after_the_first_end_is_refused(tmp_path, place, mode, message):
    envs = vector("Pendulum-v1", mode)
    target = buffer_for(envs, device="cpu" if place == "device" else None)
    if place == "dataset":
        target = rs.DatasetWriter(tmp_path, target.observation_space, target.action_space, num_envs=2)
    with target, pytest.raises(ValueError, match=f"{message}.*autoreset="):
        play(target, envs, 11)
    assert len(rs.Dataset(tmp_path) if place == "dataset" else target) == 20


@pytest.mark.parametrize(("name", "mode"), [("FrozenLake-v1", "NextStep"), ("Taxi-v3", "SameStep")])
def test_discrete_observations_are_refused_after_a_few_ends(name, mode):
    name = next(known for known in gym.registry if known.startswith(name[:-1]))
    envs = vector(name, mode)
    with pytest.raises(ValueError, match="autoreset="):
        play(buffer_for(envs), envs, 300)


def test_a_rollout_of_ones_own_making_is_checked_too():
    envs = vector("CartPole-v1", "NextStep")
    batch = dict(zip(KEYS, map(np.stack, zip(*steps_of(envs, 40), strict=True)), strict=True))
    with pytest.raises(ValueError, match="autoreset="):
        buffer_for(envs).extend(batch)
    buffer = buffer_for(envs)
    buffer.extend(batch, autoreset="next_step")
    np.testing.assert_equal(contents(buffer), contents(recorded(envs, 40)))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_next_step_leaves_out_the_invented_steps(tmp_path, device):
    envs = vector("CartPole-v1", "NextStep", limit=15)
    buffer = buffer_for(envs, device=device)
    for step in steps_of(envs, 80):
        buffer.add(*step, autoreset="next_step")
        if step[4].any():
            buffer.save(tmp_path / "saved")
            buffer = rs.ReplayBuffer.load(tmp_path / "saved")
    np.testing.assert_equal(contents(buffer), contents(recorded(envs, 80)))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_next_step_beside_whole_episodes(device):
    buffer = rs.ReplayBuffer(99, spaces.Discrete(99), spaces.Discrete(2), device=device)
    buffer.add(0, 0, 1, 1, True, False, autoreset="next_step")
    buffer.add_episode(buffer.episode(0) | {"obs": [50], "next_obs": [51]})
    buffer.add(1, 0, 0, 10, False, False, autoreset="next_step")
    buffer.add(10, 0, 1, 11, False, False, autoreset="next_step")
    assert [episode["obs"].tolist() for episode in contents(buffer)] == [[0], [50], [10]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_same_step_never_bootstraps_from_a_reset(device):
    buffer = play(buffer_for(envs := vector("Pendulum-v1", "SameStep"), device=device), envs, 30, autoreset="same_step")
    assert buffer.episodes["length"].tolist() == [10] * 6
    assert not buffer.episodes["has_final_obs"].any()
    assert not rs.Sampler(buffer, 500, gamma=0.9, seed=0, device=None).sample()["truncated"].any()


def test_disabled_stores_the_steps_as_they_are_and_other_words_are_refused():
    envs = vector("Pendulum-v1", "SameStep")
    buffer = play(buffer_for(envs), envs, 30, autoreset="disabled")
    with pytest.raises(ValueError, match=r"autoreset: expected .* got 'NextStep'"):
        play(buffer, envs, 1, autoreset="NextStep")
    assert len(buffer) == 60 and buffer.episodes["has_final_obs"].all()


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("states", [1, 2, 3])
def test_envs_that_start_where_they_ended_by_chance(device, num_envs, states):
    rng, shape = np.random.default_rng(states), () if num_envs is None else (num_envs,)
    buffer = rs.ReplayBuffer(900, spaces.Box(0, 1, ()), spaces.Discrete(2), num_envs=num_envs, device=device)
    zeros = np.zeros(shape, int)
    for _ in range(40):
        first, middle, final = np.float32(rng.integers(states, size=(3, *shape)) / 7)
        buffer.add(first, zeros, zeros, middle, zeros, zeros)
        buffer.add(middle, zeros, zeros, final, zeros, zeros + 1)
    assert len(buffer) == 80 * (num_envs or 1)


def test_an_env_that_always_comes_back_to_its_start():
    buffer = rs.ReplayBuffer(900, spaces.Box(-1, 1, (), np.float64), spaces.Discrete(2))
    for time in range(200):
        buffer.add(np.sin(1 + time % 5), 0, 0, np.sin(1 + (time + 1) % 5), False, time % 5 == 4)
    assert buffer.episodes["length"].tolist() == [5] * 40


def test_a_reset_observation_after_a_termination_is_never_bootstrapped_from():
    envs = vector("CartPole-v1", "SameStep", limit=500)
    assert len(play(buffer_for(envs), envs, 200)) == 400
