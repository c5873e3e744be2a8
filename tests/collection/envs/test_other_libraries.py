"""Envs of other libraries, which say little about themselves."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count, check_episodes
from rollstore.policies import EpsilonGreedy

MODES = dict(zip(("next_step", "same_step", "disabled"), gym.vector.AutoresetMode, strict=True))


def run(tmp_path, env, policy=None, **options):
    return rs.collect(env, policy, tmp_path / "data", **{"episodes": 6, "seed": 0, "progress": False, **options})


class Silent(gym.vector.VectorEnv):
    """Declares no autoreset mode."""

    def __init__(self, mode, without=()):
        self._envs = gym.vector.SyncVectorEnv([Count, lambda: Count(2)], autoreset_mode=MODES[mode])
        self.metadata, self.num_envs, self.reset, self._without = {}, 2, self._envs.reset, without
        self.single_observation_space, self.single_action_space = Count.observation_space, Count().action_space

    def step(self, actions):
        *values, info = self._envs.step(actions)
        return *values, {key: value for key, value in info.items() if not key.lstrip("_").startswith(self._without)}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.filterwarnings("error")
def test_autoreset_can_be_given(tmp_path, mode):
    check_episodes(run(tmp_path, Silent(mode), autoreset=mode))


def test_autoreset_is_found_out_or_asked_for(tmp_path):
    check_episodes(run(tmp_path, Silent("same_step")))
    for number, env in enumerate([Silent("next_step"), Silent("same_step", "final")]):
        with pytest.raises(ValueError, match=r"does not say how it resets.*autoreset="):
            run(tmp_path / str(number), env)
        check_episodes(rs.Dataset(tmp_path / str(number) / "data"))
    with pytest.warns(UserWarning, match="gives no final observations"):
        data = run(tmp_path, Silent("same_step", "final"), overwrite=True, autoreset="same_step")
    assert not data.episodes["has_final_obs"].any()


def test_gymnax_ends_with_its_final_observation(tmp_path):
    env, params = need("gymnax").make("CartPole-v1")
    data = run(tmp_path, need("gymnax.wrappers").GymnaxToVectorGymWrapper(env, 4, params), episodes=20)
    final = data["next_obs"][data["terminated"]]
    assert len(final) == 20 and ((abs(final[:, 2]) > 0.2) | (abs(final[:, 0]) > 2.4)).all()


@pytest.mark.parametrize("through", ["collect", "Recorder"])
def test_an_sb3_vec_env(tmp_path, through):
    env = need("stable_baselines3.common.vec_env").DummyVecEnv([Count, lambda: Count(2)])
    if through == "collect":
        run(tmp_path, env)
    else:
        with rs.Recorder(env, tmp_path / "data", episodes=6) as recorder:
            recorder.reset()
            while not recorder.finished:
                recorder.step(np.zeros((2, 1)))
    check_episodes(data := rs.Dataset(tmp_path / "data"))
    assert len(data.episodes["id"]) == 6


def test_minigrids_mission_is_text(tmp_path):
    need("minigrid")
    data = run(tmp_path, "MiniGrid-Empty-5x5-v0", episodes=1)
    assert set(data["obs"]["mission"]) == {"get to the green goal square"}
    assert rs.evaluate("MiniGrid-Empty-5x5-v0", None, episodes=1).steps > 0


def test_what_is_not_stored_may_be_in_any_space():
    lists = spaces.Sequence(spaces.Discrete(3))
    env = gym.wrappers.TransformObservation(Count(), lambda obs: (1,) * int(obs[1]), lists)
    assert rs.evaluate(env, lambda obs: [[len(row) / 9] for row in obs], episodes=2).steps == 6


class Masked(Count):
    """Only the action `t` and the last are legal."""

    def __init__(self, where):
        super().__init__(actions=spaces.Discrete(5))
        self.where = where
        if where == "method":
            self.action_masks = self.mask
        if where == "obs":
            self.observation_space = spaces.Dict(x=Count.observation_space, action_mask=spaces.MultiBinary(5))

    def mask(self):
        return np.isin(np.arange(5), [self.t, 4]).astype(np.int8)

    def shown(self, obs, *rest):
        obs = {"x": obs, "action_mask": self.mask()} if self.where == "obs" else obs
        return obs, *rest[:-1], {"action_mask": self.mask()} if self.where == "info" else {}

    def reset(self, **options):
        return self.shown(*super().reset(**options))

    def step(self, action):
        assert self.mask()[action]
        return self.shown(*super().step(action))


@pytest.mark.parametrize("where", ["method", "info", "obs"])
@pytest.mark.parametrize("kind", ["single", "vector"])
@pytest.mark.parametrize("noise", [None, EpsilonGreedy(0.8)])
def test_masks_bind_random_actions_and_are_stored(tmp_path, where, kind, noise):
    env = [lambda: Masked(where)] * 2
    env = env if kind == "single" else gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(env))
    policy = noise and (lambda obs: np.full(len(obs["x"] if where == "obs" else obs), 4))
    data = run(tmp_path, env, policy, episodes=30, action_mask=True, noise=noise)
    assert data["action_mask"].argmax(1).tolist() == [0, 1, 2] * 30 and set(data["action"]) == {0, 1, 2, 4}


def test_masks_and_info_keys_that_never_come_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"expected env\.action_masks"):
        run(tmp_path, Masked(None), action_mask=True)
    with pytest.warns(UserWarning, match=r"no step had the keys \['lifes'\]"):
        run(tmp_path, Count, info=["t", "lifes"], overwrite=True)


@pytest.mark.parametrize(
    "option", [{"step_timeout": "1"}, {"env_kwargs": 3}, {"info": 3}, {"dtypes": "float32"}, {"autoreset": 1}]
)
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))}: expected"):
        run(tmp_path, Count, **option)


@pytest.mark.parametrize("face", ["stable_baselines3", "gymnasium"])
def test_supersuits_vector_envs_keep_truncations_and_final_observations(tmp_path, face):
    suit, game = need("supersuit"), need("pettingzoo.classic.rps_v2").parallel_env(max_cycles=5)
    env = suit.concat_vec_envs_v1(suit.pettingzoo_env_to_vec_env_v1(game), 2, base_class=face)
    data = rs.collect(env, None, tmp_path / "data", episodes=8, seed=0, progress=False)
    assert data.episodes["length"].tolist() == [5] * 8 and set(data.episodes["end"]) == {"truncated"}
    assert data.episodes["has_final_obs"].all() and (data["next_obs"] < 3).all()  # Only a reset shows a 3.
