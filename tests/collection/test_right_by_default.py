"""A collector stores what is true or raises, and each refusal has a way through."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count, check_episodes, varied_env, zeros


def buffer_for(env, **options):
    return rs.ReplayBuffer(1000, env.observation_space, env.action_space, **options)


class Giving(rs.Policy):
    """Gives these extras, from its call number `since` on."""

    def __init__(self, since=0, **extras):
        self.since, self.extras = since, extras

    def act(self, obs, state, context):
        self.since -= 1
        given = {name: np.full(len(obs), value) for name, value in self.extras.items()}
        return zeros(obs), None, given if self.since < 0 else {}


@pytest.mark.parametrize("clip", [True, False])
def test_a_nan_action_reaches_neither_the_env_nor_the_dataset(tmp_path, clip):
    env = Count(9)
    with pytest.raises(ValueError, match=r"action: .* got NaN"):
        rs.collect(env, lambda obs: np.where(obs[:, 1:] < 2, 0, np.nan), tmp_path / "d", steps=9, clip_actions=clip)
    assert env.steps == len(rs.Dataset(tmp_path / "d")) == 2


def test_a_choice_that_does_not_exist_is_refused_unless_actions_pass_as_they_are():
    env = Count(actions=spaces.Discrete(3))
    with pytest.raises(ValueError, match=r"expected values in Discrete\(3\), got -1.*clip_actions=False"):
        rs.evaluate(env, lambda obs: [-1], episodes=1)
    assert not env.received
    rs.evaluate(env, lambda obs: [-1], episodes=1, clip_actions=False)
    assert env.received == [-1] * 3


def test_an_extra_that_a_policy_did_not_give_is_nan_or_refused(tmp_path):
    data = rs.collect(Count, [(None, 3), (Giving(log_prob=-0.5), 3)], tmp_path / "floats")
    np.testing.assert_equal(data["log_prob"], [np.nan] * 3 + [-0.5] * 3)
    with pytest.raises(ValueError, match="skill: some steps come without this extra"):
        rs.collect(Count, [(None, 3), (Giving(skill=1), 3)], tmp_path / "integers")


def test_random_steps_have_nan_extras_and_zeros_for_those_that_are_to_be_rewritten():
    buffer = buffer_for(Count(), extras={"log_prob": ((), "float32"), "h": ((), "float32")}, mutable=["h"])
    rs.Collector(Count, Giving(log_prob=-1.0, h=1.0), buffer).collect(episodes=1, random=True)
    assert np.isnan(buffer.episode(0)["log_prob"]).all() and not buffer.episode(0)["h"].any()


def test_an_extra_that_comes_late_is_refused_unless_it_is_excluded(tmp_path):
    with pytest.raises(ValueError, match=r"value: it cannot be stored.*exclude=\['value'\]"):
        rs.collect(Count, Giving(2, value=1.0), tmp_path / "late", steps=6)
    with pytest.raises(ValueError, match=r"\['value'\] at only some"):
        rs.Collector(Count, Giving(2, value=1.0)).rollout(4)
    with rs.Collector(Count, Giving(value=1.0, other=2.0), tmp_path / "data", exclude=["value"]) as collector:
        assert collector.rollout(2)["value"].tolist() == [[1], [1]]
    assert list(rs.Dataset(tmp_path / "data").extras) == ["other"]


def test_infos_that_have_no_place_are_refused(tmp_path):
    env = Count()
    with rs.DatasetWriter(tmp_path / "data", env.observation_space, env.action_space) as writer:
        for into in (buffer_for(env), writer):
            with pytest.raises(ValueError, match="info: it cannot be stored"):
                rs.Collector(env, None, into, info=["t"])
            with pytest.raises(ValueError, match="info: it cannot be stored"):
                rs.Recorder(env, into, info=["t"])
            stats = rs.Collector(env, None, into, info=["t"], exclude=["info"]).collect(episodes=1)
            assert stats.episodes["info"]["t"].tolist() == [3]


def test_an_agent_that_leaves_early_needs_its_flags_stored():
    class Pair(need("pettingzoo").ParallelEnv):
        possible_agents = ("a", "b")

        def __init__(self, lengths):
            self.lengths = dict(zip(self.possible_agents, lengths, strict=True))

        def observation_space(self, agent):
            return spaces.Discrete(9)

        action_space = observation_space

        def reset(self, seed=None, options=None):
            self.agents, self.t = list(self.possible_agents), 0
            return dict.fromkeys(self.agents, 0), {}

        def step(self, actions):
            self.t += 1
            ends = {agent: self.t == self.lengths[agent] for agent in actions}
            self.agents = [agent for agent in actions if not ends[agent]]
            return dict.fromkeys(actions, self.t), dict.fromkeys(actions, 1.0), ends, dict.fromkeys(actions, False), {}

    def run(lengths):
        both = spaces.MultiDiscrete([9, 9])
        rs.Collector(Pair(lengths), None, rs.ReplayBuffer(9, both, both, reward_shape=(2,))).collect(episodes=1)

    run([2, 2])
    with pytest.raises(ValueError, match=r"agent_\w+: it cannot be stored"):
        run([1, 2])


@pytest.mark.parametrize("make", [Count, lambda: gym.vector.SyncVectorEnv([Count] * 2)], ids=["single", "vector"])
def test_a_recorder_takes_no_step_that_it_cannot_record(tmp_path, make):
    env = make()
    env.reset()
    with rs.Recorder(env, tmp_path / "data") as recorder:
        with pytest.raises(RuntimeError, match=r"reset\(\) first"):
            recorder.step(env.action_space.sample())
        recorder.reset()
        recorder.step(env.action_space.sample())
    assert len(rs.Dataset(tmp_path / "data")) == getattr(env, "num_envs", 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_set_attr_refuses_a_name_that_no_env_has(workers):
    with rs.Collector(Count, None, workers=workers) as collector:
        with pytest.raises((AttributeError, rs.WorkerError), match="no attribute 'lenght'"):
            collector.set_attr("lenght", 5)
        assert collector.collect(episodes=1).steps == 3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", [None, 5])
def test_end_order_is_the_order_in_which_episodes_ended(workers, keep):
    with rs.Collector(varied_env, None, num_envs=4, workers=workers, seed=0, keep_episodes=keep) as collector:
        batches = [collector.rollout(60) for _ in range(2)]
        table = collector.totals.episodes
    ended = [batch["next_obs"][batch["terminated"] | batch["truncated"]][:, 1].tolist() for batch in batches]
    lengths = ended[0] + ended[1]
    assert table["length"][table["end_order"].argsort()].tolist() == lengths[-(keep or 0) :]
    assert table["end_order"].max() == len(lengths) - 1


class Mortal(Count):
    """Its simulator dies in the fifth step, for good."""

    def step(self, action):
        if self.steps >= 4:
            raise ConnectionError("the simulator is gone")
        return super().step(action)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_that_has_died_is_made_again(workers):
    buffer = buffer_for(Count())
    with rs.Collector(Mortal, None, buffer, workers=workers) as collector:
        collector.set_attr("length", 2)
        for _ in range(6):
            with pytest.raises(ConnectionError if not workers else rs.WorkerError):
                collector.collect(steps=9)
    assert len(buffer) >= 12 and buffer.episodes["length"].max() == 2
    check_episodes(buffer)


def test_a_quota_is_met_after_workers_failed_to_start(tmp_path):
    def check(env=None):
        if (tmp_path / "down").exists():
            raise ConnectionError("the simulator is down")

    def make():
        check()
        return Count(on_step=check)

    with rs.Collector(make, None, workers=2) as collector:
        (tmp_path / "down").touch()
        for _ in range(2):
            with pytest.raises(rs.WorkerError, match="is down"):
                collector.collect(steps=10)
        (tmp_path / "down").unlink()
        assert collector.collect(steps=10).steps == 10
