"""Envs with dm_env's interface: dm_control's, and small ones with every kind of spec and discount."""

import collections
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need, unavailable

dm_env = need("dm_env")
specs = need("dm_env.specs")

Move = collections.namedtuple("Move", ["gear", "words"])


@pytest.fixture
def suite(monkeypatch):
    need("mujoco")  # Other tests may render with it, so it is not to see the variable.
    monkeypatch.setenv("MUJOCO_GL", "disable")  # dm_control reads it once, when it is imported.
    return need("dm_control.suite")


def maker(suite, domain="cartpole", task="swingup"):
    """A function whose envs would all give the same episodes, if they were left as they are made."""
    load = suite.load
    return lambda: load(domain, task, task_kwargs={"random": 0, "time_limit": 0.1})


def run(path, env, policy=None, **options):
    return rs.collect(env, policy, path / "data", **{"episodes": 4, "seed": 0, "progress": False, **options})


class Walk(dm_env.Environment):
    """Gives these discounts, and random observations in one array that it reuses."""

    def __init__(self, discounts=(1.0, 1.0, 0.0)):
        self.discounts, self.time = discounts, len(discounts)
        self.parts = {"noise": np.random.default_rng(0)}
        self.obs = np.zeros(2)

    def observation_spec(self):
        return specs.Array((2,), float)

    def action_spec(self):
        return specs.DiscreteArray(3)

    def observe(self):
        self.obs[:] = self.time, self.parts["noise"].random()
        return self.obs

    def reset(self):
        self.time = 0
        return dm_env.restart(self.observe())

    def step(self, action):
        if self.time == len(self.discounts):
            return self.reset()
        self.action_spec().validate(action)
        self.time += 1
        make = dm_env.truncation if self.time == len(self.discounts) else dm_env.transition
        return make(float(action), self.observe(), self.discounts[self.time - 1])


class Nested(dm_env.Environment):
    def observation_spec(self):
        return {
            "z": [specs.DiscreteArray(4), specs.BoundedArray((2,), np.int16, -1, [3, 4])],
            "arm/flag": specs.Array((), bool),
            "empty": specs.Array((1, 0), float),
            "text": (specs.StringArray(()), specs.StringArray((2,), bytes)),
        }

    def action_spec(self):
        move = Move(specs.DiscreteArray(3, np.uint8), specs.StringArray((2,), bytes))
        return {"move": move, "push": [specs.BoundedArray((), np.float32, -1, 1)]}

    def observe(self, gear, words):
        text = np.array("é" * 2000, object), words
        return {"z": [gear, np.array([-1, 4], np.int16)], "arm/flag": True, "empty": np.zeros((1, 0)), "text": text}

    def reset(self):
        return dm_env.restart(self.observe(3, np.array([b"\xff\x00", b""], object)))

    def step(self, action):
        spec = self.action_spec()
        assert type(action["push"]) is list
        spec["push"][0].validate(action["push"][0])
        spec["move"].gear.validate(action["move"].gear)
        spec["move"].words.validate(action["move"].words)
        return dm_env.termination(action["push"][0], self.observe(*action["move"]))


def check_replay(env, data):
    assert data.episodes["has_seed"].all()
    for position, seed in enumerate(data.episodes["seed"]):
        episode = data.episode(position)
        env.task.random.seed(int(seed))
        step = env.reset()
        for time, action in enumerate(episode["action"]):
            for key, value in step.observation.items():
                np.testing.assert_array_equal(episode["obs"][key][time], value)
            step = env.step(action)
            assert episode["reward"][time] == pytest.approx(step.reward)
            assert episode["truncated"][time] == step.last()
        assert step.last()
        for key, value in step.observation.items():
            np.testing.assert_array_equal(episode["next_obs"][key][-1], value)
    assert not data["terminated"].any()


@pytest.mark.parametrize(("name", "workers"), [(("cartpole", "swingup"), 0), (("walker", "run"), 2)])
def test_stored_seeds_replay_the_suite(tmp_path, suite, name, workers):
    make = maker(suite, *name)
    run(tmp_path, make, num_envs=2, workers=workers)
    data = run(tmp_path, make, num_envs=2, workers=workers, episodes=6, resume=True)
    check_replay(make(), data)
    starts = [np.hstack([part[0] for part in data.episode(k)["obs"].values()]) for k in range(6)]
    assert len(np.unique(starts, axis=0)) == 6


def test_a_wrapper_that_draws_from_the_task_replays(tmp_path, suite):
    wrapper = need("dm_control.suite.wrappers.action_noise").Wrapper
    make = maker(suite)
    check_replay(wrapper(make()), run(tmp_path, lambda: wrapper(make()), num_envs=2))


def test_copies_of_an_env_replay(tmp_path, suite):
    check_replay(maker(suite)(), run(tmp_path, maker(suite)(), num_envs=2))


def test_envs_that_share_a_generator_store_no_seed(tmp_path, suite):
    arguments = {"random": np.random.RandomState(0), "time_limit": 0.1}
    data = run(tmp_path, lambda: suite.load("cartpole", "swingup", arguments), num_envs=2)
    assert not data.episodes["has_seed"].any()


def test_composer_envs_start_apart(suite):
    load = need("dm_control.manipulation").load
    with rs.Collector(lambda: load("reach_site_features", seed=0), None, num_envs=2, seed=0) as collector:
        first, second = collector.rollout(1)["obs"]["jaco_arm/joints_pos"].flatten(0, 1)
    assert not first.equal(second)


def test_a_resume_with_another_task_is_refused(tmp_path, suite):
    run(tmp_path, maker(suite))
    with pytest.raises(ValueError, match="swing_up"):
        run(tmp_path, maker(suite, task="balance"), episodes=6, resume=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_other_envs_repeat_no_episode_and_store_no_seed(tmp_path, workers):
    run(tmp_path, Walk, num_envs=4, workers=workers)
    data = run(tmp_path, Walk, num_envs=4, workers=workers, episodes=8, resume=True)
    assert not data.episodes["has_seed"].any()
    assert len(set(data["obs"][:, 1])) == 24
    assert data["obs"][:, 0].tolist() == [0, 1, 2] * 8
    np.testing.assert_array_equal(data["reward"], data["action"])
    np.testing.assert_array_equal(run(tmp_path / "again", Walk, episodes=8)["obs"], data["obs"])


@pytest.mark.parametrize("last", [0.0, 0.5, 1.0])
def test_discounts_give_the_flags_and_are_stored(tmp_path, last):
    data = run(tmp_path, Walk((0.0, 0.25, last)), episodes=1)
    assert data["env_discount"].tolist() == [0.0, 0.25, last]
    assert data["terminated"].tolist() == [False, False, last == 0]
    assert data["truncated"].tolist() == [False, False, last != 0]


def fill(env, extras=None, **options):
    buffer = rs.ReplayBuffer(100, spaces.Box(-np.inf, np.inf, (2,), float), spaces.Discrete(3), extras=extras)
    with rs.Collector(env, None, buffer, **options) as collector:
        collector.collect(steps=4)
    return buffer


@pytest.mark.parametrize("discounts", [(0.5, 0.0), (0.0, 0.0), (1.0, 0.5)])
def test_a_buffer_does_not_drop_a_discount_that_the_flags_lack(discounts):
    with pytest.raises(ValueError, match="env_discount: it cannot be stored"):
        fill(Walk(discounts))
    assert len(fill(Walk(discounts), exclude=["env_discount"])) == 4
    assert len(fill(Walk(discounts), {"env_discount": spaces.Box(0, 1, (), float)})) == 4


@pytest.mark.parametrize("discounts", [(1.0, 0.0), (1.0, 1.0)])
def test_usual_discounts_need_no_field(discounts):
    assert len(fill(Walk(discounts))) == 4


def test_specs_become_spaces(tmp_path):
    data = run(tmp_path, Nested, num_envs=2)
    assert list(data.observation_space.spaces) == ["z", "arm/flag", "empty", "text"]
    bounded = spaces.Box(np.array([-1, -1]), np.array([3, 4]), dtype=np.int16)
    assert data.observation_space["z"] == spaces.Tuple([spaces.Discrete(4), bounded])
    obs, action, next_obs = data["obs"], data["action"], data["next_obs"]
    assert obs["arm/flag"].all()
    assert obs["text"][0][0] == "é" * 2000
    assert obs["text"][1][0][0].encode("latin-1") == b"\xff\x00"
    assert list(next_obs["text"][1][1]) == list(action["move"][1][1])
    np.testing.assert_array_equal(next_obs["z"][0], action["move"][0])
    np.testing.assert_array_equal(data["reward"], action["push"][0])


def test_tasks_are_refused(tmp_path):
    with pytest.raises(ValueError, match="tasks: a dm_env's reset takes no arguments"):
        run(tmp_path, Walk, tasks=[{"goal": 1}])


def test_an_env_that_restarts_within_an_episode_is_refused(tmp_path):
    env = Walk()
    env.step = lambda action: env.reset()
    with pytest.raises(ValueError, match="got a FIRST one"):
        run(tmp_path, env)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_collector_goes_on_from_its_state(workers):
    with rs.Collector(Walk, None, num_envs=2, workers=workers, seed=0) as collector:
        collector.rollout(4)
        state = json.loads(json.dumps(collector.state_dict()))
        expected = collector.rollout(12)
    with rs.Collector(Walk, None, num_envs=2, workers=workers, seed=0) as collector:
        collector.load_state_dict(state)
        found = collector.rollout(12)
    for key in ("obs", "reward", "terminated", "env_discount"):
        assert found[key].equal(expected[key])


def test_the_suite_goes_on_from_a_state_with_new_episodes(suite):
    with rs.Collector(maker(suite), None, num_envs=2, seed=0) as collector:
        before = collector.rollout(15)["obs"]["position"].flatten(0, 1)
        state = collector.state_dict()
    with rs.Collector(maker(suite), None, num_envs=2, seed=0) as collector:
        collector.load_state_dict(state)
        after = collector.rollout(15)["obs"]["position"].flatten(0, 1)
    assert len(np.unique(np.concatenate([before, after]), axis=0)) == 60


def test_a_recorder_follows_steps_that_restart(tmp_path):
    seen = []
    with rs.Recorder(Walk((1.0, 0.5, 0.0)), tmp_path / "data") as env:
        for action in [None, *np.arange(3, dtype=np.int32)] * 2:
            step = env.step(action)
            if not step.last():
                seen.append(step.observation.copy())
    data = rs.Dataset(tmp_path / "data")
    np.testing.assert_array_equal(data["obs"], seen)
    assert data["action"].tolist() == [0, 1, 2] * 2
    assert data["env_discount"].tolist() == [1.0, 0.5, 0.0] * 2
    assert not data.episodes["has_seed"].any()


def test_a_recorder_stores_nested_actions(tmp_path):
    with rs.Recorder(Nested(), tmp_path / "data") as env:
        env.reset()
        env.step({"move": Move(np.uint8(2), np.array([b"a", b"\xe9"], object)), "push": [np.float32(0.5)]})
    gear, words = rs.Dataset(tmp_path / "data")["action"]["move"]
    assert (gear[0], words[0][0], words[1][0]) == (2, "a", "é")


def test_a_recorder_refuses_an_episode_that_it_did_not_see_start(tmp_path):
    env = Walk()
    env.reset()
    with rs.Recorder(env, tmp_path / "data") as recorder, pytest.raises(RuntimeError, match="reset"):
        recorder.step(np.int32(0))


VIDEO = """
import sys
try:
    from dm_control import suite
    env = suite.load("cartpole", "swingup", task_kwargs={"time_limit": 0.03})
    env.physics.render()
except Exception:
    sys.exit(77)
import rollstore as rs
rs.evaluate(env, None, episodes=1, video=sys.argv[1])
"""


def test_evaluate_films_the_physics(tmp_path, suite):
    imageio = need("imageio.v2")
    command = [sys.executable, "-c", VIDEO, tmp_path]
    result = subprocess.run(command, env=os.environ | {"MUJOCO_GL": "egl"}, capture_output=True, text=True, check=False)
    if result.returncode == 77:
        unavailable("MuJoCo cannot render through EGL")
    assert result.returncode == 0, result.stderr
    with imageio.get_reader(tmp_path / "episode-0.mp4") as video:
        assert video.get_meta_data()["fps"] == 100
        assert video.count_frames() == 4
        assert video.get_data(0).std() > 10


def test_a_wrapper_that_cannot_be_copied_names_the_way_through():
    suite, action_scale = need("dm_control.suite"), need("dm_control.suite.wrappers.action_scale")
    env = action_scale.Wrapper(suite.load("cartpole", "balance"), -2.0, 2.0)
    with pytest.raises(TypeError, match="Pass a function"):
        rs.Collector(env, None, None, num_envs=2).collect(steps=2)


def test_envpools_dm_form_is_refused_by_name():
    code = "import envpool, rollstore as rs; rs.Collector(envpool.make_dm('CartPole-v1', num_envs=2), None, None)"
    need("envpool")
    result = subprocess.run([sys.executable, "-c", code + ".collect(steps=2)"], capture_output=True, text=True)
    assert 'expected an EnvPool made with env_type="gymnasium"' in result.stderr
