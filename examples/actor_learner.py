"""SAC on Pendulum-v1, with actors that collect in the background while the learner trains.

python examples/actor_learner.py
"""

import argparse
import copy
import time

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import AffineTransform, Normal, TanhTransform, TransformedDistribution
from torch.nn import functional as F

import rollstore as rs

ENV = "Pendulum-v1"
BATCH_SIZE = 256
GAMMA = 0.98
TAU = 0.01
LEARNING_RATE = 1e-3


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Actor(nn.Module):
    """Returns a distribution: the collector samples from it, and `evaluate` takes its squashed mean."""

    def __init__(self, obs_size, action_size, action_limit):
        super().__init__()
        self.net = mlp(obs_size, 2 * action_size)
        self.action_limit = action_limit

    def forward(self, obs):
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        gaussian = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        # With the cache, log_prob need not invert a saturated tanh.
        squash = [TanhTransform(cache_size=1), AffineTransform(0, self.action_limit, cache_size=1)]
        return TransformedDistribution(gaussian, squash, validate_args=False)


class Critics(nn.Module):
    def __init__(self, obs_size, action_size):
        super().__init__()
        self.nets = nn.ModuleList(mlp(obs_size + action_size, 1) for _ in range(2))

    def forward(self, obs, action):
        both = torch.cat([obs, action], dim=-1)
        return torch.stack([net(both).squeeze(-1) for net in self.nets])


class SAC:
    def __init__(self, observation_space, action_space):
        obs_size, action_size = observation_space.shape[0], action_space.shape[0]
        self.actor = Actor(obs_size, action_size, float(action_space.high[0]))
        self.critics = Critics(obs_size, action_size)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.target_entropy = -action_size
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), LEARNING_RATE, fused=True)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], LEARNING_RATE, fused=True)

    def draw(self, obs):
        distribution = self.actor(obs)
        action = distribution.rsample()
        return action, distribution.log_prob(action).sum(-1)

    def update(self, batch):
        """One gradient step. `discount` is 0 after a termination, and not after a time limit."""
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.draw(batch["next_obs"])
            value = self.targets(batch["next_obs"], action).amin(0) - alpha * log_prob
            target = batch["reward"] + batch["discount"] * value
        self.critic_optimizer.zero_grad()
        F.mse_loss(self.critics(batch["obs"], batch["action"]), target.expand(2, -1)).backward()
        self.critic_optimizer.step()

        action, log_prob = self.draw(batch["obs"])
        actor_loss = (alpha * log_prob - self.critics(batch["obs"], action).amin(0)).mean()
        alpha_loss = -self.log_alpha * (log_prob.detach().mean() + self.target_entropy)
        self.actor_optimizer.zero_grad()
        (actor_loss + alpha_loss).backward(inputs=[*self.actor.parameters(), self.log_alpha])
        self.actor_optimizer.step()

        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12_000, help="env steps; each after the warm-up gets one update")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    env, num_envs = gym.make(ENV), 4 * max(1, args.workers)
    agent = SAC(env.observation_space, env.action_space)
    buffer = rs.ReplayBuffer(100_000, env.observation_space, env.action_space, num_envs=num_envs)
    sampler = rs.Sampler(buffer, BATCH_SIZE, gamma=GAMMA, seed=args.seed)
    warmup, began = min(1000, args.steps // 2), time.perf_counter()

    with rs.Collector(ENV, agent.actor, buffer, workers=args.workers, seed=args.seed) as collector:
        collector.collect(steps=warmup, random=True)
        # One batch for each new step. Without a ratio, the actors would lap the buffer with their first weights.
        collector.start(samples_per_insert=BATCH_SIZE, warmup=0)
        for step in range(warmup + 1, args.steps + 1):
            agent.update(sampler.sample())
            if step % 50 == 0:
                collector.update_policy(agent.actor)
            if step % 2000 == 0:
                episodes = collector.stats().episodes
                returns = episodes["return"][episodes["end_order"].argsort()[-num_envs:]]
                print(f"{step:6,} steps  {time.perf_counter() - began:4.0f} s  latest returns {returns.round()}")

    print(rs.evaluate(ENV, agent.actor, episodes=50, num_envs=50, seed=args.seed))


if __name__ == "__main__":
    main()
