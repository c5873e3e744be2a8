"""`Collector.rollout`, and the options and calls that training needs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count, varied_env, wait_until, zeros

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Remembering(rs.Policy):
    """Counts its episode's steps, and asks for actions beyond the bounds."""

    def initial_state(self, n):
        return np.zeros(n)

    def act(self, obs, state, context):
        return 2 + state[:, None], state + 1, {"hidden": state, "value": torch.from_numpy(obs[:, 1])}


def vector_env(mode):
    return lambda: gym.vector.VectorWrapper(SyncVectorEnv([varied_env] * 2, autoreset_mode=mode))


ENVS = {"single": varied_env, **{mode.name: vector_env(mode) for mode in AutoresetMode}}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ENVS)
def test_rollouts_are_the_steps_that_were_stored(kind, workers):
    envs, extras = 4 if workers else 2, {"hidden": ((), float), "value": ((), float)}
    buffer = rs.ReplayBuffer(999, Count.observation_space, Count().action_space, num_envs=envs, extras=extras)
    with rs.Collector(ENVS[kind], Remembering(), buffer, workers=workers, seed=0) as collector:
        parts = [collector.rollout(steps) for steps in (7, 1, 30)]
        batch = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        mask = batch["mask"]
        assert collector.totals.steps == len(buffer) == mask.sum() and mask.shape == (38, envs)
    assert list(batch) == [*STEP_KEYS, "policy_action", "hidden", "value", "is_first", "mask", "has_final_obs"]
    ended = batch["terminated"] | batch["truncated"]
    assert mask.all() == (kind != "NEXT_STEP") and ended[:-1][~mask[1:]].all() and not batch["obs"][~mask].any()
    for env in range(envs):
        episodes = [buffer.episode(at) for at in np.flatnonzero(buffer.episodes["env"] == env)]
        for key in (*STEP_KEYS, "hidden"):
            stored = np.concatenate([episode[key] for episode in episodes])
            assert np.array_equal(batch[key][mask[:, env], env], stored.astype(np.float32)), key
    assert torch.equal(batch["is_first"], (batch["obs"][..., 1] == 0) & mask) and batch["reward"].dtype == torch.float32
    assert (
        torch.equal(batch["policy_action"][mask][:, 0], 2 + batch["value"][mask]) and (batch["action"][mask] == 1).all()
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_dict_observations_costs_noise_and_a_new_dataset(tmp_path, workers):
    def make():
        env = Count(on_step=lambda env: {"cost": 0.5} if env.t == 2 else {})
        space = gym.spaces.Dict(state=env.observation_space, word=gym.spaces.Text(3))
        return gym.wrappers.TransformObservation(env, lambda obs: {"state": obs, "word": f"t{obs[1]:.0f}"}, space)

    options = {"num_envs": 3, "workers": workers, "noise": rs.policies.GaussianNoise(0.1)}
    with rs.Collector(make, lambda obs: zeros(obs["state"]), tmp_path / "data", **options) as collector:
        first, second = collector.rollout(4), collector.rollout(4)
        assert (
            first["obs"]["word"][:, 2].tolist() == ["t0", "t1", "t2", "t0"] and len(rs.Dataset(tmp_path / "data")) == 24
        )
    assert first["cost"][:, 0].tolist() == [0, 0.5, 0, 0] and second["cost"][:, 0].tolist() == [0.5, 0, 0, 0.5]
    assert first["action"].all() and not first["policy_action"].any()
    assert (
        rs.gae(first, first["reward"] * 0, lambda obs: obs["state"][:, 0] * 0, reward="cost", gamma=1, lam=1)[0][0, 0]
        == 0.5
    )


def test_a_step_that_an_earlier_call_left_over_is_stored_and_not_returned():
    with rs.Collector(vector_env(AutoresetMode.SAME_STEP), zeros) as collector:
        collector.collect(steps=3)
        assert collector.rollout(5)["mask"].all() and collector.totals.steps == 14


def test_a_missing_final_observation_is_marked():
    class Forgetful(gym.vector.VectorWrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {}

    env = Forgetful(SyncVectorEnv([lambda: Count(2)], autoreset_mode=AutoresetMode.SAME_STEP))
    with rs.Collector(env, zeros) as collector, pytest.warns(UserWarning, match="gives no final observations"):
        batch = collector.rollout(3)
    assert batch["has_final_obs"][:, 0].tolist() == [True, False, True] and not batch["next_obs"][1].any()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_policy_sees_the_stacks_that_a_sampler_makes(tmp_path, workers):
    class Seeing(rs.Policy):
        def bind(self, observation_space, action_space):
            assert observation_space.shape == (3, 2)

        def act(self, obs, state, context):
            return zeros(obs), None, {"seen": obs.astype(np.float32)}

    with rs.Collector(varied_env, Seeing(), tmp_path / "data", num_envs=3, workers=workers, frame_stack=3) as collector:
        collector.collect(steps=50)
        batch = collector.rollout(20)
    assert torch.equal(batch["obs"], batch["seen"].float()) and torch.equal(
        batch["next_obs"][:, :, :2], batch["obs"][:, :, 1:]
    )
    data = rs.Dataset(tmp_path / "data")
    drawn = rs.Sampler(data, 999, order="epoch", frame_stack=3).sample()
    assert data["obs"].shape == (110, 2) and torch.equal(drawn["obs"], drawn["seen"])


@pytest.mark.parametrize("env", [varied_env, lambda: SyncVectorEnv([varied_env] * 3)])
def test_only_each_envs_first_episode_may_be_seeded(tmp_path, env):
    options = {"num_envs": 3, "seed": 0, "seed_episodes": False}
    with rs.Collector(env, zeros, tmp_path / "data", **options) as collector:
        collector.collect(episodes=[1, 0, 0]), collector.collect(episodes=8)
    table = rs.Dataset(tmp_path / "data").episodes
    assert sorted(table["env"][table["has_seed"]]) == [0, 1, 2] and table["has_seed"][:2].tolist() == [True, False]
    first, second = (rs.evaluate("CartPole-v1", None, episodes=9, **options).episodes["length"] for _ in range(2))
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"keep_episodes": 2}])
def test_stats_have_the_envs_own_return(options):
    def clip(step):
        return {"reward": np.sign(step["reward"])} if "reward" in step else {}

    with rs.Collector(Count, zeros, preprocess=clip, **options) as collector:
        stats = collector.collect(episodes=4)
        assert stats.episodes["return"].tolist() == [3] * 4 and stats.episodes["env_return"].tolist() == [6] * 4
        assert collector.totals.summary("env_return")[:2] == (4, 6) and "env_return  mean 6" in str(stats)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_agent_has_its_policy_and_its_return(tmp_path, workers):
    class Paper(rs.Policy):
        def initial_state(self, n):
            return np.zeros(n, int)

        def act(self, obs, state, context):
            return np.ones_like(obs), state + 1, {"round": state.astype(np.float32)}

    game, policies = need("pettingzoo.classic.rps_v2").parallel_env, {"player_1": Paper(), "player_0": np.zeros_like}
    with rs.Collector(game, policies, tmp_path / "data", workers=workers, env_kwargs={"max_cycles": 3}) as collector:
        batch, totals = collector.rollout(6), collector.totals
    np.testing.assert_equal(batch["round"][:, 0].numpy(), [[np.nan, 0], [np.nan, 1], [np.nan, 2]] * 2)
    assert batch["action"][0, 0].tolist() == [0, 1]
    assert totals.episodes["agent_return"][0].tolist() == [-3, 3] and "agents  mean returns -3, 3" in str(totals)
    assert rs.gae(batch, batch["reward"] * 0, batch["reward"] * 0, gamma=1, lam=1)[0][0, 0].tolist() == [-3, 3]
    with pytest.raises(ValueError, match=r"expected the agents \['player_0', 'player_1'\]"):
        rs.evaluate(game, {"player_0": None}, episodes=1)


def test_agents_with_different_spaces_and_modules():
    game = need("mpe2.simple_speaker_listener_v4").parallel_env
    listener = torch.nn.Sequential(torch.nn.Linear(11, 5), torch.nn.Dropout(1.0), torch.nn.Sigmoid())
    with rs.Collector(
        game, {"speaker_0": None, "listener_0": listener}, env_kwargs={"continuous_actions": True}
    ) as collector:
        batch = collector.rollout(3)
    assert torch.allclose(batch["action"]["listener_0"], listener.eval()(batch["obs"]["listener_0"]))


def wrapped():
    return gym.wrappers.OrderEnforcing(Count(3))


@pytest.mark.parametrize(
    ("env", "options"),
    [(wrapped, {"num_envs": 2}), (wrapped, {"workers": 2}), (lambda: gym.vector.AsyncVectorEnv([wrapped] * 2), {})],
)
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_calls_reach_every_env_and_a_mistake_harms_no_episode(env, options):
    with rs.Collector(env, zeros, **options) as collector:
        collector.collect(steps=2)
        collector.set_attr("length", 5)
        assert collector.call("length") == [5, 5] and collector.call("get_wrapper_attr", "t") == [1, 1]
        with pytest.raises((AttributeError, rs.WorkerError), match="lenght"):
            collector.call("lenght")
        assert collector.collect(episodes=2).episodes["length"].tolist() == [3, 3, 5, 5]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_curriculum_reaches_background_actors_and_their_successors(workers):
    buffer = rs.ReplayBuffer(9999, Count.observation_space, Count().action_space, num_envs=2)
    sampler = rs.Sampler(buffer, 4)
    with rs.Collector(Count, zeros, buffer, workers=workers) as collector:
        collector.start(samples_per_insert=1, warmup=10)
        sampler.sample()
        collector.set_attr("length", 7)
        wait_until(lambda: sampler.sample() and 7 in collector.stats().episodes["length"])
        assert collector.call("length") == [7, 7] and collector.stop().steps < 5000
        collector.update_policy(lambda obs: 1 / 0)
        with pytest.raises((ZeroDivisionError, rs.WorkerError)):
            collector.collect(steps=2)
        collector.update_policy(zeros)
        assert collector.collect(episodes=2).episodes["length"].tolist() == [7, 7]


def test_a_float64_extra_stays_float64_only_if_float32_would_blur_it():
    class Timed(rs.Policy):
        def act(self, obs, state, context):
            return zeros(obs), None, {"time": 1.8e9 + obs[:, 1] / 30, "value": obs[:, 1] / 30}

    batch = rs.Collector(Count, Timed()).rollout(3)
    assert len(batch["time"].unique()) == 3 and batch["value"].dtype == torch.float32
