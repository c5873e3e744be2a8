"""Worked examples at episode boundaries."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of, play, seen


def everything(source, **options):
    """One batch with every window, in the order of their first actions."""
    batch = rs.Sampler(source, 10_000, order="epoch", device=None, **options).sample()
    order = np.argsort(batch["action"].reshape(len(batch["action"]), -1)[:, 0])
    return {key: values[order] for key, values in batch.items()}


def test_the_last_observation_is_kept_in_one_row_an_episode(either):
    buffer = play(play(rs.ReplayBuffer(4 + 3, NUMBERS, NUMBERS), 0, 3, "truncated"), 100, 2)
    batch = everything(either(buffer))
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([0, 1, 2, 100, 101], [1, 2, 3, 101, 102])
    assert (batch["truncated"].tolist(), batch["terminated"].tolist()) == ([0, 0, 1, 0, 0], [0, 0, 0, 0, 1])


def test_one_step_episodes(either):
    batch = everything(either(play(play(buffer_of(), 7, 1), 7, 1, "truncated")))
    assert (batch["obs"].tolist(), batch["next_obs"].tolist()) == ([7, 7], [8, 8])
    assert sorted(zip(batch["terminated"], batch["truncated"], strict=True)) == [(False, True), (True, False)]


def test_slices_keep_to_one_env(either):
    buffer, no = rs.ReplayBuffer(300, NUMBERS, NUMBERS, num_envs=3), np.zeros(3, bool)
    for time in range(20):
        obs = np.array([0, 100, 200]) + time
        buffer.add(obs, obs, np.ones(3), obs + 1, no, no)
    batch = everything(either(buffer), sequence_length=4, fields=["obs", "action", "timestep", "episode_id"])
    assert batch["obs"].shape == (3 * 17, 4)
    assert (np.diff(batch["obs"]) == 1).all() and (batch["timestep"] == batch["obs"] % 100).all()
    assert (batch["episode_id"] == batch["obs"] // 100).all()


def test_whole_episodes_are_padded(either):
    batch = everything(either(buffer_of(2, 5, 3)), sequence_length="episode")
    assert batch["mask"].sum(axis=1).tolist() == [2, 5, 3]
    assert batch["next_obs"].tolist() == [[1, 2, 0, 0, 0], [101, 102, 103, 104, 105], [201, 202, 203, 0, 0]]


def test_two_slices_of_one_episode_are_two_rows(either):
    assert everything(either(buffer_of(4)), sequence_length=3)["obs"].tolist() == [[0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize(("end", "discount"), [("truncated", 0.25), ("terminated", 0.0)])
def test_n_steps_stop_at_the_end(either, end, discount):
    buffer = play(play(buffer_of(), 0, 2, end, rewards=[1, 4]), 100, 1, rewards=[100])
    batch = everything(either(buffer), n_step=3, gamma=0.5)
    assert (batch["reward"][0], batch["discount"][0], batch["next_obs"][0], batch[end][0]) == (3, discount, 2, True)


def test_a_stored_field_wins_over_a_derived_key(either):
    names = ["init_obs", "return_to_go", "timestep", "next_action"]
    buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras=dict.fromkeys(names, ((), "int8")))
    batch = everything(either(play(buffer, 0, 2, None, extras=dict.fromkeys(names, -7))), fields=["action", *names])
    assert {key: values.tolist() for key, values in batch.items()} == {"action": [0, 1]} | {k: [-7, -7] for k in names}


def test_short_episodes_are_left_out_only_if_boundary_says_so(either):
    source = either(buffer_of(2, 5, 3))
    with pytest.raises(ValueError, match=r"1 of 3 episodes are too short for sequence_length=3\. Pass boundary="):
        rs.Sampler(source, 50, sequence_length=3, device=None)
    assert rs.Sampler(source, 500, sequence_length=3, boundary="inside", device=None).sample()["obs"].min() == 100


def test_short_episodes_that_come_later_are_refused_too():
    buffer = buffer_of(5)
    sampler = rs.Sampler(buffer, 2, sequence_length=3, device=None)
    sampler.sample()
    play(buffer, 100, 1)
    with pytest.raises(ValueError, match="too short"):
        for _ in range(50):
            sampler.sample()
    with pytest.raises(ValueError, match="too short"):
        sampler.sample()


class Noise(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (84, 84), np.uint8), NUMBERS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(0, 256, (84, 84), np.uint8), 1.0, self.np_random.random() < 0.2, False, {}


def test_frame_stacks_are_those_of_gymnasiums_wrapper(either):
    wrapper = getattr(gym.wrappers, "FrameStackObservation", None) or gym.wrappers.FrameStack
    env, buffer, pairs = wrapper(Noise(), 4), rs.ReplayBuffer(200, Noise.observation_space, NUMBERS), []
    stack = np.array(env.reset(seed=0)[0])
    for number in range(80):
        after, reward, terminated, truncated, _ = env.step(number)
        pairs.append((stack, np.array(after)))
        buffer.add(stack[-1], number, reward, after[-1], terminated, truncated)
        stack = np.array(env.reset()[0] if terminated else after)
    batch = everything(either(buffer), frame_stack=4)
    assert np.array_equal(np.stack([batch["obs"], batch["next_obs"]], axis=1), pairs)
    assert buffer.episodes["length"].min() < 4 < buffer.episodes["length"].max()


@pytest.mark.parametrize("order", ["uniform", "epoch", "blocks", rs.Prioritized()])
@pytest.mark.parametrize("window", [{}, {"n_step": 2, "gamma": 0.9}, {"sequence_length": 2}])
def test_nested_spaces_keep_their_structure(either, order, window):
    inner = spaces.Dict(position=spaces.Box(-1, 1, (2,)), lit=spaces.MultiBinary(3))
    space = spaces.Dict(inner=inner, hand=spaces.Tuple([spaces.Discrete(n) for n in (32, 11, 2)]), seed=0)
    actions = spaces.Dict(move=spaces.Discrete(4, start=-1), say=spaces.Text(5), seed=0)
    buffer, observations = rs.ReplayBuffer(20, space, actions), [space.sample() for _ in range(6)]
    for time in range(5):
        buffer.add(observations[time], actions.sample(), 1, observations[time + 1], time == 4, False)
    batch = rs.Sampler(either(buffer), 3, order=order, device=None, seed=0, **window).sample()

    def one(tree, index):
        if isinstance(tree, dict):
            return {key: one(item, index) for key, item in tree.items()}
        return tuple(one(item, index) for item in tree) if isinstance(tree, tuple) else tree[index]

    assert isinstance(batch["obs"]["hand"], tuple)
    for index in np.ndindex(batch["reward"].shape):
        assert one(batch["obs"], index) in space and one(batch["next_obs"], index) in space
        assert one(batch["action"], index) in actions


@pytest.mark.parametrize("device", [None, "cpu"])
def test_info_keys_come_with_their_masks(tmp_path, device):
    with rs.DatasetWriter(tmp_path / "data", NUMBERS, NUMBERS, info=["x", "note"]) as writer:
        for time, info in enumerate([{"x": 0.5}, {"note": "hit"}, {"x": 2.5}]):
            writer.add(time, time, 1, time + 1, time == 2, False, info=info)
    sampler = rs.Sampler(
        rs.Dataset(tmp_path / "data"), 9, order="epoch", sequence_length=2, boundary="pad", device=device
    )
    batch = sampler.sample()
    order = np.argsort([row[0] for row in seen([batch])]).tolist()
    assert {key: values[order].tolist() for key, values in batch["info"].items()} == {
        "x": [[0.5, 0], [0, 2.5], [2.5, 0]],
        "_x": [[True, False], [False, True], [True, False]],
        "note": [[None, "hit"], ["hit", None], [None, None]],
        "_note": [[False, True], [True, False], [False, False]],
    }
    assert batch["info"]["x"].dtype == batch["reward"].dtype
