import copy
import pickle
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from rollstore import unpickling
from rollstore.compat.openrl import GenDataWrapper, GenDataWrapper_v1

DATA = Path(__file__).parent.parent / "data/openrl"
BOTH = pytest.mark.parametrize("wrapper", [GenDataWrapper, GenDataWrapper_v1])


class Playback:
    """An OpenRL vector env that gives again what one gave while OpenRL's version 1 wrapper recorded it."""

    def __init__(self, name):
        self.tape = unpickling.load(DATA / f"{name}_v1.pkl")
        self.observation_space, self.action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)
        if name == "pendulum":
            self.observation_space, self.action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-2, 2, (1,))
        self.parallel_env_num, self.agent_num = 2, 1

    def reset(self):
        self.s = 0
        return self.tape["obs"][0], self.tape["info"][0]

    def step(self, action):
        self.s += 1
        return copy.deepcopy([self.tape[key][self.s] for key in ("obs", "reward", "done", "info")])

    def close(self):
        pass


class Counters:
    """Env e's episodes have the lengths `lengths[e]` in turn, and it sees (e, episode, t).

    There is no Monitor. Agent 1 is done from each episode's second step, and all arrays are reused.
    """

    agent_num = 2
    observation_space, action_space = gym.spaces.Box(0, 99, (3,)), gym.spaces.Discrete(99)

    def __init__(self, *lengths, nested=False, bare=False):
        self.lengths, self.parallel_env_num, self.nested, self.bare = lengths, len(lengths), nested, bare
        self.obs = np.zeros((len(lengths), 2, 3), np.float32)
        self.obs[..., 0], self.obs[..., 1] = np.arange(len(lengths))[:, None], -1
        self.closes = 0

    def dress(self, obs):
        return {"policy": obs} if self.nested else obs

    def reset(self, seed=None):
        self.obs[..., 1] += 1
        self.obs[..., 2] = 0
        return self.dress(self.obs) if self.bare else (self.dress(self.obs), [{"new": True} for _ in self.lengths])

    def step(self, action):
        self.obs[..., 2] += 1
        done, infos = np.zeros((len(self.lengths), 2), bool), []
        for e, obs in enumerate(self.obs):
            _, episode, t = map(int, obs[0])
            done[e], info = (False, t >= 2), {"t": t}
            if t == self.lengths[e][episode % len(self.lengths[e])]:
                final = self.dress(list(obs.astype(np.float64)))
                done[e], info = True, {"new": True, "final_observation": final, "final_info": info}
                obs[:, 1:] = episode + 1, 0
            infos.append(info)
        return self.dress(self.obs), np.ones((len(self.lengths), 2, 1)), done, infos

    def close(self):
        self.closes += 1


def run(env, steps=None):
    """Step until finished, or this often, with one array that holds the step's number."""
    action, s, finished = np.zeros((env.parallel_env_num, 2, 1), np.int64), 0, False
    while s != steps and (steps or not finished):
        s += 1
        action[:] = s
        _, _, finished, infos = env.step(action)
    return s, finished, infos


def saved(env):
    env.close()
    return pickle.loads(Path(env.data_save_path).read_bytes())


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list):
        assert type(actual) is list
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("name", "total"), [("cartpole", 5), ("pendulum", 3)])
@pytest.mark.parametrize(("wrapper", "suffix"), [(GenDataWrapper, ""), (GenDataWrapper_v1, "_v1")])
def test_the_file_equals_openrls(tmp_path, name, total, wrapper, suffix):
    env = wrapper(Playback(name), str(tmp_path / "new/data.pkl"), total)
    env.reset()
    flags = [env.step(action)[2] for action in env.tape["action"][1:]]
    assert flags[-1] is True and not any(flags[:-1])
    actual, expected = saved(env), unpickling.load(DATA / f"{name}{suffix}.pkl")
    if not suffix:
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        assert actual.pop("env_info") == {**expected.pop("env_info"), **spaces}
        for ours, theirs in zip(actual["info"], expected["info"], strict=True):
            theirs[-1]["episode"]["t"] = ours[-1]["episode"]["t"]  # The wall clock of another run.
    assert_same(actual, expected)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["data.pkl"]


def test_the_first_episodes_to_start_are_kept_in_finishing_order(tmp_path):
    env = GenDataWrapper(Counters([9], [1, 3]), tmp_path / "d.pkl", 3)
    env.reset()
    assert run(env)[0] == 9
    data = saved(env)
    assert data["episode_lengths"] == [1, 3, 9] and data["episode_rewards"] == [2, 6, 18]
    assert [obs[0].tolist() for obs in data["obs"][1]] == [[1, 1, t] for t in range(4)]
    assert {(obs.dtype.name, obs.shape) for episode in data["obs"] for obs in episode} == {("float32", (2, 3))}
    assert [action[0, 0] for action in data["action"][1]] == [2, 3, 4]
    assert [done.tolist() for done in data["done"][1]] == [[False, False], [False, True], [True, True]]
    assert data["info"][1][:-1] == [{"new": True}, {"t": 1}, {"t": 2}]


def test_version_1_waits_for_the_same_episodes_and_copies_actions(tmp_path):
    env = GenDataWrapper_v1(Counters([5], [2]), tmp_path / "d.pkl", 2)
    env.reset()
    assert run(env)[0] == 5
    data = saved(env)
    assert [action[0, 0, 0] for action in data["action"][1:]] == [1, 2, 3, 4, 5]
    assert data["total_episode"] == sum(done.all(1).sum() for done in data["done"][1:]) == 3
    assert data["obs"][5][:, 0].tolist() == [[0, 1, 0], [1, 2, 1]]
    assert data["info"][5][0]["final_observation"].tolist() == [[0, 0, 5]] * 2


@BOTH
def test_stepping_on_and_closing_twice_change_nothing(tmp_path, wrapper):
    inner = Counters([2], [2])
    env = wrapper(inner, tmp_path / "d.pkl", 2)
    env.reset()
    run(env)
    written = (tmp_path / "d.pkl").read_bytes()
    _, finished, infos = run(env, 4)
    assert finished is True and {"final_observation", "final_info"} <= set(infos[0])
    env.reset()
    env.close()
    env.close()
    assert (tmp_path / "d.pkl").read_bytes() == written and inner.closes == 1


@BOTH
def test_a_second_reset_keeps_what_was_collected(tmp_path, wrapper):
    env = wrapper(Counters([2], [4]), tmp_path / "d.pkl", 3)
    env.reset()
    run(env, 3)
    env.reset(seed=1)
    assert run(env)[0] == 4
    data = saved(env)
    if wrapper is GenDataWrapper:
        assert [episode[0][0].tolist() for episode in data["obs"]] == [[0, 0, 0], [0, 2, 0], [1, 1, 0]]
    else:
        assert len(data["obs"]) == 8 and data["info"][3][1]["final_info"]["TimeLimit.truncated"]


@BOTH
@pytest.mark.parametrize("options", [{"nested": True}, {"bare": True}, {"nested": True, "bare": True}])
def test_dict_observations_and_a_reset_without_infos(tmp_path, wrapper, options):
    env = wrapper(Counters([2], [2], **options), tmp_path / "d.pkl", 2)
    env.reset()
    run(env)
    obs = saved(env)["obs"]
    obs = obs[0][0] if wrapper is GenDataWrapper else obs[0]
    assert (obs["policy"] if "nested" in options else obs).shape[-2:] == (2, 3)


def test_ended_episodes_are_on_disk_before_close_and_an_early_close_saves_them(tmp_path):
    env = GenDataWrapper(Counters([2], [9]), tmp_path / "d.pkl", 50)
    env.reset()
    run(env, 5)
    while len(rs.Dataset(*tmp_path.glob("d.pkl.*/steps"))) < 4:  # A writer commits in the background.
        time.sleep(0.05)
    assert saved(env)["episode_lengths"] == [2, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["d.pkl"]


@BOTH
def test_mistakes_leave_an_earlier_file_alone(tmp_path, wrapper):
    (tmp_path / "d.pkl").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="total_episode"):
        wrapper(Counters([2]), tmp_path / "d.pkl", 0)
    with pytest.raises(TypeError, match="parallel_env_num"):
        wrapper(gym.make("CartPole-v1"), tmp_path / "d.pkl", 1)
    env = wrapper(Counters([2]), tmp_path / "d.pkl", 1)
    with pytest.raises(RuntimeError, match="reset"):
        run(env)
    with pytest.warns(UserWarning, match="no step"):
        env.close()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_the_recorder_takes_an_openrl_env_as_it_is(tmp_path):
    env = rs.Recorder(Counters([2], [3]), tmp_path / "data")
    env.reset()
    for _ in range(4):
        assert len(env.step(np.zeros((2, 2, 1), np.int64))) == 4
    env.close()
    data = rs.Dataset(tmp_path / "data")
    assert sorted(data.episodes["length"].tolist()) == [1, 2, 2, 3] and data.reward_shape == (2, 1)
    assert np.array_equal(data["next_obs"], data["obs"] + [0, 0, 1])


def test_the_recorder_passes_extra_arguments_on_and_keeps_the_envs_spaces(tmp_path):
    class Trained(Counters):
        def step(self, action, extra_data):
            self.extra_data = extra_data
            return super().step(action)

    with rs.Recorder(Trained([2], [3]), tmp_path / "steps", episodes=2) as env:
        env.reset()
        while not env.finished:
            env.step(np.ones((2, 2, 1), np.int64), {"step": 1})
    env.close()
    assert (env.extra_data, env.closes) == ({"step": 1}, 1)
    rs.export(tmp_path / "steps", tmp_path / "data.pkl", "openrl")
    described = pickle.loads((tmp_path / "data.pkl").read_bytes())["env_info"]
    assert (described["observation_space"], described["action_space"]) == (env.observation_space, env.action_space)


@BOTH
def test_objects_in_infos_are_refused_unless_the_other_keys_are_listed(tmp_path, wrapper):
    class WithObjects(Counters):
        def reset(self):
            obs, infos = super().reset()
            return obs, [{**info, "engine": object()} for info in infos]

    def record(**options):
        env = wrapper(WithObjects([2]), tmp_path / "data.pkl", 1, **options)
        env.reset()
        while not env.step(np.ones((1, 2, 1), np.int64))[2]:
            pass
        return pickle.loads((tmp_path / "data.pkl").read_bytes())

    with pytest.raises(TypeError, match=r"info/engine.*info="):
        record()
    infos = record(info=["t"])["info"]
    first_step = infos[0][1] if wrapper is GenDataWrapper else infos[1][0]
    assert first_step == {"t": 1}
