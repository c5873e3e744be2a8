"""`rs.gae` against a plain loop, and against Stable-Baselines3's `RolloutBuffer`."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.optional import need

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def random_rollout(rng, agents):
    """Each observation is its own value."""
    shape = 9, 5
    terminated, truncated, cut = (rng.random(shape) < 0.12 for _ in range(3))
    ended = np.roll(terminated | truncated | cut, 1, axis=0)
    ended[0] = False
    mask = ~(ended & (rng.random(shape) < 0.5))
    obs, final = rng.normal(size=(2, *shape, *agents))
    batch = {"terminated": terminated & mask, "truncated": truncated & mask, "mask": mask, "is_first": ended & mask}
    batch["is_first"] |= np.roll(~mask, 1, axis=0) & mask
    is_last = np.roll(batch["is_first"] | ~mask, -1, axis=0) | terminated | truncated
    is_last[-1] = True
    batch |= {"obs": obs, "next_obs": np.where(is_last[(..., *[None] * len(agents))], final, np.roll(obs, -1, axis=0))}
    batch |= {"reward": rng.normal(size=obs.shape), "has_final_obs": ~(batch["truncated"] & (rng.random(shape) < 0.3))}
    if agents:
        batch |= {
            key: rng.random(obs.shape) < odds for key, odds in [("agent_terminated", 0.1), ("agent_truncated", 0.1)]
        }
        batch["agent_present"] = rng.random(obs.shape) < 0.9
    return batch, is_last


def by_hand(batch, is_last, gamma, lam):
    advantage = np.zeros_like(batch["reward"])
    for at in reversed(list(np.ndindex(advantage.shape))):
        step, own = at[:2], {key: key in batch and batch[key][at] for key in ("agent_terminated", "agent_truncated")}
        if batch["mask"][step] and ("agent_present" not in batch or batch["agent_present"][at]):
            following = batch["next_obs" if batch["has_final_obs"][step] else "obs"][at]
            following = 0 if batch["terminated"][step] or own["agent_terminated"] else following
            later = 0 if is_last[step] or any(own.values()) else advantage[(at[0] + 1, *at[1:])]
            advantage[at] = batch["reward"][at] + gamma * following - batch["obs"][at] + gamma * lam * later
    return advantage


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("agents", [(), (3,)])
@pytest.mark.parametrize("seed", range(10))
def test_it_is_the_plain_loop(seed, agents, device):
    batch, is_last = random_rollout(np.random.default_rng(seed), agents)
    expected, calls = by_hand(batch, is_last, 0.9, 0.8), []
    assert np.allclose(rs.gae(batch, batch["obs"], batch["next_obs"], gamma=0.9, lam=0.8)[0], expected)
    tensors = {key: torch.as_tensor(values, device=device) for key, values in batch.items()}
    for next_value in (tensors["next_obs"], lambda obs: calls.append(len(obs)) or obs):
        advantage, target = rs.gae(tensors, tensors["obs"], next_value, gamma=0.9, lam=0.8)
        assert advantage.device.type == device and advantage.dtype == torch.float64
        assert np.allclose(advantage.cpu(), expected) and np.allclose(target.cpu(), expected + batch["obs"])
    assert calls == [np.count_nonzero(is_last & batch["mask"] & batch["has_final_obs"] & ~batch["terminated"])]


def test_on_another_device_nothing_comes_to_the_host():
    batch = {
        key: torch.as_tensor(v, device="meta") for key, v in random_rollout(np.random.default_rng(0), ())[0].items()
    }
    assert rs.gae(batch, batch["obs"].half(), batch["next_obs"])[0].dtype == torch.float16


def test_it_is_stable_baselines3s_with_time_limits():
    env, critic = gym.make("CartPole-v1"), torch.nn.Linear(4, 1)
    with rs.Collector("CartPole-v1", None, num_envs=4, seed=0, env_kwargs={"max_episode_steps": 15}) as collector:
        batch = collector.rollout(60)
    timeouts = batch["truncated"] & ~batch["terminated"]
    assert batch["terminated"].any() and timeouts.any()
    value, ended = critic(batch["obs"]), (batch["terminated"] | batch["truncated"]).numpy()
    theirs = need("stable_baselines3.common.buffers").RolloutBuffer(
        60, env.observation_space, env.action_space, "cpu", 0.95, 0.99, 4
    )
    with torch.no_grad():
        rewards = batch["reward"] + 0.99 * critic(batch["next_obs"])[..., 0] * timeouts
        for time in range(60):
            step = (batch[key][time].numpy() for key in ("obs", "action"))
            theirs.add(*step, rewards[time].numpy(), batch["is_first"][time].numpy(), value[time], torch.zeros(4))
        theirs.compute_returns_and_advantage(critic(batch["next_obs"][-1]), ended[-1])
    advantage, target = rs.gae(batch, value, critic)
    assert advantage.shape == value.shape and not target.requires_grad
    assert np.allclose(advantage[..., 0], theirs.advantages, atol=1e-5) and np.allclose(
        target[..., 0], theirs.returns, atol=1e-5
    )


def test_costs_dtypes_and_values_that_do_not_count():
    flags = torch.tensor([[False], [True]])
    batch = {"cost": torch.tensor([[1], [2]]), "terminated": flags, "truncated": flags & False}
    advantage, _ = rs.gae(
        batch, torch.zeros(2, 1).bfloat16(), torch.tensor([[0], [torch.nan]]), reward="cost", gamma=0.5, lam=1
    )
    assert advantage.tolist() == [[2], [2]] and advantage.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value": torch.zeros(5, 9)}, r"value: expected the shape \(9, 5\)"),
        ({"value": torch.zeros(9, 5, dtype=int)}, "value: expected floats"),
        ({"next_value": torch.zeros(5)}, "next_value: expected the shape"),
        ({"next_value": lambda obs: torch.zeros(1)}, "next_value's result"),
        ({"reward": "cost"}, "the key 'cost'"),
        ({"gamma": 1.5}, "gamma"),
        ({"lam": -1}, "lam"),
    ],
)
def test_a_mistake_is_named(changes, message):
    batch = random_rollout(np.random.default_rng(0), ())[0]
    with pytest.raises((ValueError, TypeError), match=message):
        rs.gae(batch, **{"value": torch.zeros(9, 5), "next_value": torch.zeros(9, 5)} | changes)
