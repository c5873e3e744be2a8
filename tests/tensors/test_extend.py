"""`buffer.extend` stores a rollout as the collector would have."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.batched_envs import Lab, policy
from rollstore.nested import map_leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*no final observations")


def contents(buffer):
    episodes = [buffer.episode(i) for i in range(len(buffer.episodes["id"]))]
    return [episode | {"seed": None, "has_seed": False} for episode in sorted(episodes, key=lambda e: e["env"])]


def buffers(collector, device):
    spaces = collector.observation_space, collector.action_space
    return rs.ReplayBuffer(900, *spaces, num_envs=collector.num_envs, device=device)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("final", ["batched", "mask"])
def test_rollouts_one_after_another(device, on_device, final):
    spaces = rs.Collector(Lab(), None)
    direct, extended = buffers(spaces, None), buffers(spaces, device if on_device else None)
    collector = rs.Collector(Lab(device=device, final=final), policy, direct, arrays="torch")
    for steps in (3, 1, 7):
        extended.extend(collector.rollout(steps) | {"advantage": None})
    np.testing.assert_equal(contents(extended), contents(direct))


def test_the_steps_that_autoreset_invents_are_skipped():
    env = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 3))
    spaces = rs.Collector(env, None)
    direct, extended = buffers(spaces, None), buffers(spaces, None)
    batch = rs.Collector(env, None, direct, seed=0).rollout(80)
    extended.extend(batch)
    assert len(extended) == batch["mask"].sum() < 240
    np.testing.assert_equal(contents(extended), contents(direct))


@pytest.mark.parametrize("place", [None, "cpu"])
def test_an_episode_whose_head_was_never_added_has_an_unknown_start(place):
    collector = rs.Collector(Lab(3), policy, arrays="torch")
    buffer = buffers(collector, place)
    collector.rollout(2)
    buffer.extend(collector.rollout(1))
    assert buffer.episodes["start"].tolist() == ["reset", "unknown", "unknown"]


def test_a_buffer_of_one_env_and_plain_arrays():
    buffer, obs = rs.ReplayBuffer(9, gym.spaces.Discrete(9), gym.spaces.Discrete(2)), np.arange(4)[:, None]
    flags = {"terminated": obs == 1, "truncated": obs < 0}
    buffer.extend({"obs": obs, "action": obs % 2, "reward": obs + 1.0, "next_obs": obs + 1} | flags)
    assert buffer.episodes["return"].tolist() == [3, 7]


def test_a_bad_rollout_stores_nothing():
    collector = rs.Collector(Lab(), policy, arrays="torch")
    buffer, batch = buffers(collector, None), collector.rollout(4)
    late = torch.cat([batch["action"][:3].double(), torch.full((1, 6, 2), 1e99, dtype=torch.float64)])
    for bad, message in [
        ({key: batch[key] for key in ("obs", "action")}, "got none for reward"),
        (map_leaves(lambda leaf: leaf[:, :5], batch), r"expected the shape \(steps, 6\)"),
        (batch | {"reward": batch["reward"][:3]}, r"reward: expected shape \(4, 6\), got \(3, 6\)"),
        (batch | {"next_obs": batch["obs"]["policy"]}, "next_obs: expected a dict"),
        (batch | {"action": late}, "action: expected values that float32 holds"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.extend(bad)
    assert len(buffer) == 0
