"""Real env libraries. Each dataset is compared with a replay in a fresh env."""

import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from rollstore.nested import map_leaves


def run(tmp_path, env, policy=None, **options):
    return rs.collect(env, policy, tmp_path / "data", **{"progress": False, "seed": 0, **options})


def check_replay(data, env):
    for i in range(len(data.episodes["id"])):
        episode = data.episode(i)

        def at(key, t, episode=episode):
            return map_leaves(lambda leaf: leaf[t], episode[key])

        assert np.array_equal(env.reset(seed=episode["seed"])[0], at("obs", 0))
        for t in range(episode["length"]):
            obs, *rest, _ = env.step(at("action", t))
            assert np.array_equal(obs, at("next_obs", t))
            assert rest == [at(key, t) for key in ("reward", "terminated", "truncated")]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0", "FrozenLake-v1", "Blackjack-v1"]
)
def test_classic_control_and_toy_text(tmp_path, name):
    data = run(tmp_path, name, steps=450, num_envs=3)
    assert len(data) == 450
    check_replay(data, gym.make(name))


def test_mujoco_in_workers_with_whole_infos(tmp_path):
    need("mujoco")
    data = run(tmp_path, "Hopper-v5", episodes=6, num_envs=4, workers=2, info=True)
    check_replay(data, gym.make("Hopper-v5"))
    infos = data.episode(0)["infos"]
    assert "x_velocity" not in infos[0] and "x_velocity" in infos[1]


def test_copies_of_an_env_object(tmp_path):
    check_replay(run(tmp_path, gym.make("CartPole-v1"), episodes=5, num_envs=4, workers=2), gym.make("CartPole-v1"))


def check_cartpole(data):
    steps, table = data[:], data.episodes
    assert (steps["reward"] == 1).all()
    np.testing.assert_allclose(steps["next_obs"][:, 0], steps["obs"][:, 0] + 0.02 * steps["obs"][:, 1], atol=1e-6)
    assert np.array_equal(steps["next_obs"][:, 1] > steps["obs"][:, 1], steps["action"] == 1)
    assert np.array_equal(steps["terminated"], np.abs(steps["next_obs"][:, 2]) > np.radians(12))
    assert np.abs(steps["obs"][np.cumsum(table["length"]) - table["length"]]).max() <= 0.05


def native_cartpole():
    return gym.make_vec("CartPole-v1", 16)


def envpool_cartpole():
    return need("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=16, seed=0)


@pytest.mark.filterwarnings("error:EnvPool seeds")
@pytest.mark.parametrize("make", [native_cartpole, envpool_cartpole])
def test_native_vector_envs(tmp_path, make):
    data = run(tmp_path, make(), steps=3000, info=["elapsed_step"])
    assert len(data) == 3000 and (data.episodes["end"] == "cut").sum() <= 1
    assert not data.episodes["has_seed"].any()
    check_cartpole(data)
    if make is envpool_cartpole:
        assert np.array_equal(data.episode(20)["info"]["elapsed_step"], 1 + np.arange(data.episodes["length"][20]))


@pytest.mark.parametrize("make", [native_cartpole, envpool_cartpole])
def test_recording_native_vector_envs(tmp_path, make):
    rng, paid = np.random.default_rng(0), 0
    with rs.Recorder(make(), tmp_path / "data") as envs:
        envs.reset()
        for t in range(100):
            paid += envs.step(rng.integers(0, 2, 16))[1].sum()
            if t == 50:
                envs.reset(options={"reset_mask": np.arange(16) % 3 == 1})
    data = rs.Dataset(tmp_path / "data")
    assert len(data) == paid
    check_cartpole(data)


def test_atari(tmp_path):
    need("ale_py")
    kwargs = {"max_num_frames_per_episode": 80}
    data = run(tmp_path, "ALE/Pong-v5", episodes=2, env_kwargs=kwargs, compress=True)
    assert data["obs"].shape == (40, 210, 160, 3)
    check_replay(data, gym.make("ALE/Pong-v5", **kwargs))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_atari_vector_env(tmp_path, mode):
    envs = need("ale_py.vector_env").AtariVectorEnv("pong", 2, autoreset_mode=mode, max_num_frames_per_episode=120)
    data = run(tmp_path, envs, episodes=5)
    assert set(data.episodes["end"]) == {"truncated"} and len(data.episodes["id"]) == 5
    assert np.array_equal(data["next_obs"][:, :3], data["obs"][:, 1:])  # The frame stack moves on by one.


def test_simple_spread(tmp_path):
    spread = need("mpe2.simple_spread_v4")
    data = run(tmp_path, lambda: spread.parallel_env(max_cycles=6), episodes=3, num_envs=2)
    env, episode = spread.parallel_env(max_cycles=6), data.episode(2)
    env.reset(seed=episode["seed"])
    for t in range(6):
        obs, rewards, *_ = env.step(dict(zip(env.agents, episode["action"][t], strict=True)))
        assert np.array_equal(episode["next_obs"][t], list(obs.values()))
        assert episode["reward"][t].tolist() == list(rewards.values())
    assert episode["truncated"].tolist() == [False] * 5 + [True] and episode["agent_present"].all()


def test_agents_with_different_spaces_are_kept_by_name(tmp_path):
    data = run(tmp_path, need("mpe2.simple_speaker_listener_v4").parallel_env, episodes=1)
    assert {name: obs.shape for name, obs in data["obs"].items()} == {"speaker_0": (25, 3), "listener_0": (25, 11)}


def leaving():
    class Leaving(need("pettingzoo").ParallelEnv):
        """Agent a terminates after one step and b after three. Agent c joins after the first, for one."""

        possible_agents = ("a", "b", "c")

        def observation_space(self, agent):
            return spaces.Box(0, 9, (1,), np.int64)

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.agents, self.t = ["a", "b"], 0
            return {name: np.array([1]) for name in self.agents}, {name: {} for name in self.agents}

        def step(self, actions):
            assert list(actions) == self.agents
            self.t += 1
            seen = self.agents + ["c"] * (self.t == 1)
            ended = {name: self.t == {"a": 1, "b": 3, "c": 2}[name] for name in seen}
            self.agents = [name for name in seen if not ended[name]]
            obs, infos = {name: np.array([self.t + 1]) for name in seen}, {"b": {"cost": 0.5}}
            return obs, dict.fromkeys(actions, 1.0), ended, dict.fromkeys(seen, False), infos

    return Leaving()


@pytest.mark.parametrize("recorded", [False, True])
def test_agents_that_leave_early_or_join_late(tmp_path, recorded):
    if recorded:
        with rs.Recorder(leaving(), tmp_path / "data") as env:
            env.reset()
            while env.agents:
                env.step(dict.fromkeys(env.agents, 1))
    episode = (rs.Dataset(tmp_path / "data") if recorded else run(tmp_path, leaving(), episodes=1)).episode(0)
    assert episode["next_obs"][..., 0].tolist() == [[2, 2, 2], [0, 3, 3], [0, 4, 0]]
    assert episode["agent_present"].tolist() == episode["reward"].tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert episode["agent_terminated"].tolist() == [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
    assert episode["terminated"].tolist() == [False, False, True]
    assert episode["cost"].tolist() == [[0, 0.5, 0]] * 3


def test_reward_metric(tmp_path, capsys):
    assert rs.evaluate(leaving(), None, episodes=1).episodes["return"].tolist() == [5]
    assert rs.evaluate(leaving(), None, episodes=1, reward_metric=np.max).episodes["return"].tolist() == [3]
    run(tmp_path, leaving(), episodes=1, reward_metric=np.max, progress=True)
    assert "return  mean 3" in capsys.readouterr().out


class Discrete(types.SimpleNamespace):
    """Like old Gym's space, this is no Gymnasium space."""


class OldEnv:
    observation_space, action_space = Discrete(n=1000), Discrete(n=2)

    def seed(self, seed):
        self.start = seed % 100

    def reset(self):
        self.t = 0
        return self.start

    def step(self, action):
        self.t += 1
        return self.start + self.t, 1, self.t == 2, {"TimeLimit.truncated": self.start % 2 == 1}


def test_the_old_gym_interface(tmp_path):
    data = run(tmp_path, OldEnv, episodes=8, num_envs=3)
    starts = data.episodes["seed"] % 100
    assert data["obs"][::2].tolist() == starts.tolist()
    assert data.episodes["end"].tolist() == ["truncated" if start % 2 else "terminated" for start in starts]
