"""ALE's envs load their ROM once, and a new env with a true seeded reset replays each episode."""

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from helpers.optional import need

ale_py = need("ale_py")
gym.register_envs(ale_py)


@pytest.fixture
def loads(monkeypatch):
    """The games whose ROMs have been loaded, once for each load."""
    games, path_of = [], ale_py.roms.get_rom_path

    def counted(game):
        games.append(game)
        return path_of(game)

    monkeypatch.setattr(ale_py.roms, "get_rom_path", counted)
    return games


def collect(tmp_path, env, episodes=3, **options):
    return rs.collect(env, None, tmp_path / "data", episodes=episodes, seed=0, progress=False, **options)


def check_replay(episode, env):
    obs, _ = env.reset(seed=episode["seed"])
    np.testing.assert_equal(obs, episode["obs"][0])
    for step, action in enumerate(episode["action"]):
        replayed = env.step(action)[:4]
        stored = tuple(episode[key][step] for key in ("next_obs", "reward", "terminated", "truncated"))
        np.testing.assert_equal(replayed, stored)


def check_all(data, make):
    for position in range(len(data.episodes["id"])):
        check_replay(data.episode(position), make())


class Noops(gym.Wrapper):
    """Starts after a random number of steps, as `AtariPreprocessing` does."""

    def reset(self, **keywords):
        obs, info = self.env.reset(**keywords)
        for _ in range(self.unwrapped.np_random.integers(1, 30)):
            obs, *_, info = self.env.step(np.zeros(self.action_space.shape, self.action_space.dtype))
        return obs, info


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("Pong", {}),
        ("Seaquest", {"frameskip": (2, 5), "obs_type": "ram"}),
        ("SpaceInvaders", {"mode": 5, "difficulty": 1, "obs_type": "grayscale"}),
        ("Breakout", {"continuous": True, "obs_type": "ram"}),
    ],
)
def test_episodes_replay_after_one_load(tmp_path, loads, game, options):
    def make():
        return Noops(gym.make(f"ALE/{game}-v5", max_episode_steps=70, **options))

    env = make()
    loads.clear()
    data = collect(tmp_path, env)
    assert len(loads) == 1
    check_all(data, make)


def test_an_episode_replays_after_a_whole_game(tmp_path, loads):
    env = ale_py.AtariEnv("ms_pacman", obs_type="ram")
    loads.clear()
    data = collect(tmp_path, env, episodes=2)
    assert len(loads) == 1
    assert data.episodes["end"].tolist() == ["terminated"] * 2
    check_replay(data.episode(1), ale_py.AtariEnv("ms_pacman", obs_type="ram"))


def test_episodes_of_workers_replay_through_atari_preprocessing(tmp_path):
    need("cv2")

    def make():
        return gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Breakout-v5", 200, frameskip=1))

    check_all(collect(tmp_path, make, episodes=4, workers=2), make)


@pytest.mark.parametrize(("game", "options"), [("Berzerk", {}), ("Adventure", {"mode": 2})])
def test_starts_that_depend_on_the_seed_replay(tmp_path, game, options):
    def make():
        return gym.make(f"ALE/{game}-v5", max_episode_steps=20, obs_type="ram", **options)

    check_all(collect(tmp_path, make), make)


def test_sound_replays(tmp_path):
    def make():
        env = gym.make("ALE/Seaquest-v5", max_episode_steps=20, obs_type="ram", sound_obs=True)
        return gym.wrappers.FlattenObservation(env)

    check_all(collect(tmp_path, make, episodes=2), make)


def test_settings_take_effect_at_the_next_episode():
    def make(**options):
        return gym.make("ALE/Breakout-v5", max_episode_steps=30, obs_type="ram", **options)

    env = make()
    buffer = rs.ReplayBuffer(1000, env.observation_space, env.action_space)
    with rs.Collector(env, None, buffer, seed=0) as collector:
        collector.collect(episodes=2)
        env.unwrapped.ale.setFloat("repeat_action_probability", 0.9)
        collector.collect(episodes=1)
        check_replay(buffer.episode(-1), make(repeat_action_probability=0.9))

        # An evaluation in the same env, without sticky actions.
        env.unwrapped.ale.setFloat("repeat_action_probability", 0.0)
        env.reset(seed=1)
        env.unwrapped.ale.setFloat("repeat_action_probability", 0.9)
        collector.collect(episodes=1)
        check_replay(buffer.episode(-1), make(repeat_action_probability=0.9))


def test_the_env_is_left_as_it_was_even_if_a_reset_fails(tmp_path):
    class Failing(gym.Wrapper):
        resets = 0

        def reset(self, **keywords):
            result = self.env.reset(**keywords)
            self.resets += 1
            if self.resets == 3:
                raise OSError("the third reset")
            return result

    env = Failing(gym.make("ALE/Pong-v5", max_episode_steps=2))
    env.unwrapped.reset(seed=0)
    before = set(vars(env.unwrapped))
    with pytest.raises(OSError, match="the third reset"):
        collect(tmp_path, env)
    assert set(vars(env.unwrapped)) == before
    assert type(env.unwrapped) is ale_py.AtariEnv


def test_episodes_replay_if_states_are_written_in_another_way(tmp_path, loads, monkeypatch):
    def make():
        return gym.make("ALE/Pong-v5", max_episode_steps=30, obs_type="ram")

    monkeypatch.setattr(ale_py.ALEState, "serialize", lambda state: bytes(100))
    env = make()
    loads.clear()
    data = collect(tmp_path, env, episodes=2)
    assert len(loads) == 2
    check_all(data, make)
