import pickle
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.acting import DATA, act, assert_close
from helpers.optional import need
from rollstore.errors import FormatError
from rollstore.policies import load

sb3 = need("stable_baselines3")
vec_env = need("stable_baselines3.common.vec_env")

PPO = DATA / "sb3/ppo_cartpole"


@pytest.mark.parametrize(("run", "env_id"), [("ppo_cartpole", "CartPole-v1"), ("sac_pendulum", "Pendulum-v1")])
def test_actions_match_stable_baselines(run, env_id):
    expected, env = np.load(DATA / "sb3" / run / "expected.npz"), gym.make(env_id)
    generators = torch.get_rng_state(), np.random.get_state()[1].copy()
    policy = load(DATA / "sb3" / run / "model.zip")
    assert torch.equal(generators[0], torch.get_rng_state()) and (generators[1] == np.random.get_state()[1]).all()
    policy.bind(env.observation_space, env.action_space)
    policy = pickle.loads(pickle.dumps(policy))
    assert_close(act(policy, expected["fixed_obs"])[0], expected["fixed_action"])
    action, own = act(policy, expected["obs"])
    assert_close(action, expected["action"])
    assert_close(own, action / 2 if run == "sac_pendulum" else action)


@pytest.mark.parametrize(
    ("model", "statistics"),
    [
        ("model.zip", "vec_normalize.pkl"),
        ("CartPole-v1.zip", "CartPole-v1/vecnormalize.pkl"),
        ("rl_model_500_steps.zip", "rl_model_vecnormalize_500_steps.pkl"),
    ],
)
def test_statistics_are_found_where_people_keep_them(tmp_path, model, statistics):
    (tmp_path / statistics).parent.mkdir(exist_ok=True)
    shutil.copy(PPO / "model.zip", tmp_path / model)
    shutil.copy(PPO / "vecnormalize.pkl", tmp_path / statistics)
    (tmp_path / "rl_model_vecnormalize_100_steps.pkl").write_bytes(b"of another checkpoint")
    expected = np.load(PPO / "expected.npz")
    assert_close(act(load(tmp_path / model), expected["fixed_obs"])[0], expected["fixed_action"])


def test_missing_statistics_are_not_skipped_silently(tmp_path):
    model, expected = shutil.copy(PPO / "model.zip", tmp_path), np.load(PPO / "expected.npz")
    with pytest.raises(FileNotFoundError, match=r"trained under VecNormalize.*vecnormalize="):
        load(model)
    named, without = load(model, vecnormalize=PPO / "vecnormalize.pkl"), load(model, vecnormalize=False)
    assert_close(act(named, expected["fixed_obs"])[0], expected["fixed_action"])
    assert_close(act(without, expected["fixed_obs"])[0], expected["fixed_action_without_normalization"])
    with pytest.raises(FormatError, match="has statistics for"):
        load(DATA / "sb3/sac_pendulum", vecnormalize=PPO / "vecnormalize.pkl")


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        ("A2C", "Pendulum-v1", {"use_sde": True}),
        ("DQN", "CartPole-v1", {"buffer_size": 10}),
        ("TD3", "Pendulum-v1", {"buffer_size": 10}),
        ("SAC", "Pendulum-v1", {"buffer_size": 10, "use_sde": True}),
    ],
)
def test_other_algorithms(tmp_path, algorithm, env_id, options):
    model = getattr(sb3, algorithm)("MlpPolicy", env_id, policy_kwargs={"net_arch": [8]}, device="cpu", **options)
    model.save(tmp_path / "model")
    obs = np.random.default_rng(0).normal(size=(16, *model.observation_space.shape)).astype(np.float32)
    assert_close(act(load(tmp_path / "model"), obs)[0], model.predict(obs, deterministic=True)[0])


class Split(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space = gym.spaces.Dict(angle=gym.spaces.Box(-1, 1, (2,)), speed=gym.spaces.Box(-8, 8, (1,)))

    def observation(self, obs):
        return {"angle": obs[:2], "speed": obs[2:]}


def test_dict_observations_with_some_keys_normalised(tmp_path):
    envs = vec_env.VecNormalize(vec_env.DummyVecEnv([Split]), norm_obs_keys=["speed"], clip_obs=2)
    model = sb3.A2C("MultiInputPolicy", envs, policy_kwargs={"log_std_init": 1}, device="cpu").learn(20)
    model.save(tmp_path / "model")
    envs.save(tmp_path / "vecnormalize.pkl")
    rng = np.random.default_rng(0)
    obs = {"angle": rng.uniform(-1, 1, (64, 2)).astype("f"), "speed": rng.uniform(-8, 8, (64, 1)).astype("f")}
    policy = load(tmp_path)
    policy.bind(envs.observation_space, envs.action_space)
    assert_close(act(policy, obs)[0], model.predict(envs.normalize_obs(obs), deterministic=True)[0])
    action, own = act(policy, obs, rng=rng)
    assert np.abs(own).max() > 2
    assert_close(action, own.clip(-2, 2))
    with pytest.raises(ValueError, match="Wrap the env as it was in training"):
        policy.bind(gym.spaces.Box(-1, 1, (3,)), envs.action_space)


class Doubles(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def observation(self, obs):
        return obs.astype(np.float64)


def trained(algorithm, dtype, *, normalize, seed=0, callback=None):
    envs = vec_env.DummyVecEnv([Doubles if dtype == "float64" else lambda: gym.make("Pendulum-v1")])
    options = {"SAC": {"buffer_size": 50}, "A2C": {}}[algorithm]
    envs = vec_env.VecNormalize(envs) if normalize else envs
    model = getattr(sb3, algorithm)("MlpPolicy", envs, seed=seed, policy_kwargs={"net_arch": [8]}, **options)
    return model.learn(20, callback)


def assert_acts_as(path, model, **options):
    obs = np.random.default_rng(0).normal(size=(8, 3))
    envs = model.get_vec_normalize_env()
    expected = model.predict(obs if envs is None else envs.normalize_obs(obs), deterministic=True)[0]
    assert_close(act(load(path, **options), obs)[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("algorithm", ["A2C", "SAC"])
def test_only_a_models_own_statistics_are_applied(tmp_path, algorithm, dtype):
    plain, own = trained(algorithm, dtype, normalize=False), trained(algorithm, dtype, normalize=True)
    plain.save(tmp_path / "plain.zip")
    own.save(tmp_path / "own.zip")
    assert_acts_as(tmp_path / "plain.zip", plain)
    with pytest.raises(FileNotFoundError, match=r"trained under VecNormalize.*vecnormalize="):
        load(tmp_path / "own.zip")
    with pytest.raises(ValueError, match=r"trained under VecNormalize.*model\.policy"):
        rs.evaluate("Pendulum-v1", type(own).load(tmp_path / "own.zip"), episodes=1)

    trained(algorithm, dtype, normalize=True, seed=1).env.save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(FileNotFoundError, match=r"vecnormalize\.pkl.*is its own"):
        load(tmp_path / "own.zip")
    if (algorithm, dtype) == ("SAC", "float32"):  # This zip does not show that it needs none.
        with pytest.raises(FileNotFoundError, match="may need VecNormalize"):
            load(tmp_path / "plain.zip")
        assert_acts_as(tmp_path / "plain.zip", plain, vecnormalize=False)
    else:
        assert_acts_as(tmp_path / "plain.zip", plain)

    own.env.save(tmp_path / "vec_norm_2.pkl")
    assert_acts_as(tmp_path / "own.zip", own)


def test_statistics_that_a_callback_saved_with_the_model_are_its_own(tmp_path):
    def save(variables, _):
        model = variables["self"]
        if model.num_timesteps < 7:
            return True
        model.save(tmp_path / "best_model.zip")
        model.env.save(tmp_path / "vecnormalize.pkl")
        return False

    assert_acts_as(tmp_path / "best_model.zip", trained("A2C", "float64", normalize=True, callback=save))


def test_a_models_name_has_no_folder():
    assert load(PPO / "model.zip").name == "model.zip"
