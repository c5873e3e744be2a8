"""Real simulators in JAX. Stored steps are taken again, to show that `next_obs` is right at the ends of episodes."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import rollstore as rs
from helpers.optional import need

jax = need("jax")
jnp = jax.numpy


def gymnax_pendulums(n):
    env, params = need("gymnax").make("Pendulum-v1")
    return need("gymnax.wrappers").GymnaxToVectorGymWrapper(env, n, params.replace(max_steps_in_episode=7))


def check_pendulum_steps(steps):
    env, params = need("gymnax").make("Pendulum-v1")
    like = env.reset(jax.random.key(0), params)[1]

    def step(obs, action):
        state = like.replace(theta=jnp.arctan2(obs[1], obs[0]), theta_dot=obs[2])
        result = env.step_env(jax.random.key(0), state, action, params)
        return result[0], result[2]

    next_obs, reward = jax.vmap(step)(np.asarray(steps["obs"]), np.asarray(steps["action"]))
    assert steps["truncated"].sum() >= 8
    np.testing.assert_allclose(steps["next_obs"], next_obs, atol=1e-4)
    np.testing.assert_allclose(steps["reward"], reward, atol=1e-4)


def test_gymnax_with_a_policy_in_jax(tmp_path):
    env, seen = gymnax_pendulums(8), []

    def policy(obs):
        seen.append(isinstance(obs, jax.Array))
        return 9 * obs[:, :1]

    data = rs.collect(env, policy, tmp_path / "data", episodes=16, arrays="jax", seed=0)
    assert all(seen) and np.array_equal(data["action"], np.clip(9 * data["obs"][:, :1], -2, 2))
    check_pendulum_steps(data[:])


def test_gymnax_with_a_torch_module_and_a_buffer_on_a_device(real_device):
    env = gymnax_pendulums(8)
    both = env.single_observation_space, env.single_action_space
    buffer = rs.ReplayBuffer(800, *both, num_envs=8, device=real_device)
    batch = rs.Collector(env, torch.nn.Linear(3, 1).to(real_device), buffer, arrays="jax").rollout(15)
    check_pendulum_steps({key: values.flatten(0, 1).cpu() for key, values in batch.items()})
    drawn = rs.Sampler(buffer, 120, order="epoch", device=real_device).sample()
    check_pendulum_steps({key: values.cpu() for key, values in drawn.items()})


@pytest.mark.parametrize("place", [None, "cpu"])
def test_a_recorder_takes_jax_arrays(place):
    env = gymnax_pendulums(8)
    buffer = rs.ReplayBuffer(800, env.single_observation_space, env.single_action_space, num_envs=8, device=place)
    with rs.Recorder(env, buffer) as recorder:
        obs = recorder.reset(seed=0)[0]
        for _ in range(15):
            obs = recorder.step(obs[:, 1:2])[0]
    assert isinstance(obs, jax.Array)
    check_pendulum_steps(rs.Sampler(buffer, 120, order="epoch", device=None).sample())


class Brax:
    """As the manual shows it. Brax's autoreset drops the final observation."""

    def __init__(self, env, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "SameStep"}
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (env.observation_size,))
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,))
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)

    def reset(self, seed=None):
        self.state = self._reset(jax.random.split(jax.random.PRNGKey(seed or 0), self.num_envs))
        return self.state.obs, {}

    def step(self, action):
        self.state = self._step(self.state, action)
        return self.state.obs, self.state.reward, self.state.done, {"truncation": self.state.info["truncation"]}


def test_brax_stores_nothing_false(tmp_path):
    """Its envs with physics do not load under MuJoCo 4, so this is its point mass, which ends when it is fast."""
    envs = need("brax.envs")

    class Ending(envs.fast.Fast):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(done=(state.obs[1] > 0.07).astype(float))

    env = Brax(envs.training.wrap(Ending(), episode_length=6), 8)
    with pytest.warns(UserWarning, match="no final observations"):
        data = rs.collect(env, None, tmp_path / "data", episodes=40, arrays="jax", seed=0)
    assert set(data.episodes["end"]) == {"terminated", "truncated"} and not data.episodes["has_final_obs"].any()
    like = Ending().reset(jax.random.key(0))

    def step(obs, action):
        body = like.pipeline_state
        body = body.replace(x=body.x.replace(pos=jnp.full(3, obs[0])), xd=body.xd.replace(vel=jnp.full(3, obs[1])))
        state = Ending().step(like.replace(pipeline_state=body), action)
        return state.obs, state.done

    next_obs, done = map(np.asarray, jax.vmap(step)(data["obs"], data["action"]))
    is_last = data["terminated"] | data["truncated"]
    assert np.array_equal(done, data["terminated"]) and not data["next_obs"][is_last].any()
    np.testing.assert_allclose(data["next_obs"][~is_last], next_obs[~is_last], atol=1e-6)
    assert len(rs.Sampler(data, 999, order="epoch").sample()["obs"]) == len(data) - data["truncated"].sum()


def test_a_module_that_works_in_place_leaves_the_envs_arrays_alone():
    policy = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 1))
    given = rs.Collector(gymnax_pendulums(8), policy, arrays="jax", seed=0).rollout(14)
    check_pendulum_steps({key: np.asarray(rows).reshape(-1, *rows.shape[2:]) for key, rows in given.items()})


def test_actions_may_be_bfloat16():
    collector = rs.Collector(gymnax_pendulums(8), lambda obs: jnp.full((8, 1), 0.5, jnp.bfloat16), arrays="jax")
    assert np.asarray(collector.rollout(2)["action"]).tolist() == [[[0.5]] * 8] * 2


@pytest.mark.parametrize("scale", [1, 2])
def test_a_single_env_of_gymnax_resets_within_its_step_too(tmp_path, scale):
    def make():
        env, params = need("gymnax").make("Pendulum-v1")
        env = need("gymnax.wrappers").GymnaxToGymWrapper(env, params.replace(max_steps_in_episode=3))
        return env if scale == 1 else TransformObservation(env, lambda obs: scale * obs, None)

    steps = rs.collect(make, None, tmp_path / "data", episodes=8, seed=0)[:]
    check_pendulum_steps(steps | {key: steps[key] / scale for key in ("obs", "next_obs")})
