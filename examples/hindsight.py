"""Hindsight experience replay with DDPG, in a Gymnasium-Robotics maze that pays only at the goal.

python examples/hindsight.py
"""

import argparse
import copy

import gymnasium as gym
import gymnasium_robotics
import torch
from torch import nn
from torch.nn import functional as F

import rollstore as rs

gym.register_envs(gymnasium_robotics)

ENV = "PointMaze_UMaze-v3"
NUM_ENVS = 4
BATCH_SIZE = 256
RELABELLED = 205  # Four of five steps in a batch get a goal that their episode went on to reach.
GAMMA = 0.98
ROUND_STEPS = 200  # A round takes this many env steps, and makes half as many updates.


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))


def features(obs):
    return torch.cat([obs["observation"], obs["desired_goal"]], dim=1).float()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(6, 2), mlp(8, 1)

    def forward(self, obs):
        return self.actor(features(obs)).tanh()

    def q(self, obs, action):
        return self.critic(torch.cat([features(obs), action], dim=1)).squeeze(1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    env, agent = gym.make(ENV), Agent()
    target = copy.deepcopy(agent).requires_grad_(False)
    actor, critic = (torch.optim.Adam(net.parameters(), 1e-3, fused=True) for net in (agent.actor, agent.critic))

    def relabel(batch):
        for obs in (batch["obs"], batch["next_obs"]):
            obs["desired_goal"][:RELABELLED] = batch["goal"][:RELABELLED]
        reached, wanted = (batch["next_obs"][key].numpy() for key in ("achieved_goal", "desired_goal"))
        return batch | {"reward": torch.from_numpy(env.unwrapped.compute_reward(reached, wanted, {})).float() - 1}

    buffer = rs.ReplayBuffer(200_000, env.observation_space, env.action_space, num_envs=NUM_ENVS)
    goals = {"goal": rs.Goals("obs/achieved_goal", future=1)}
    sampler = rs.Sampler(buffer, BATCH_SIZE, goals=goals, gamma=GAMMA, transform=relabel, seed=args.seed)
    noise = rs.policies.GaussianNoise(0.5)

    def report(steps, episodes, seed):
        returns = rs.evaluate(ENV, agent, episodes=episodes, num_envs=10, seed=seed).episodes["return"]
        print(f"{steps:7,} steps  reaches the goal in {(returns > 0).mean():.0%} of {episodes} episodes")

    with rs.Collector(ENV, agent, buffer, num_envs=NUM_ENVS, noise=noise, seed=args.seed) as collector:
        steps = collector.collect(steps=10 * ROUND_STEPS, random=True).steps
        while steps < args.steps:
            steps += collector.collect(steps=ROUND_STEPS).steps
            for _ in range(ROUND_STEPS // 2):
                batch = sampler.sample()
                with torch.no_grad():
                    value = target.q(batch["next_obs"], target(batch["next_obs"])).clamp(-1 / (1 - GAMMA), 0)
                q = agent.q(batch["obs"], batch["action"])
                descend(critic, F.mse_loss(q, batch["reward"] + batch["discount"] * value))
                action = agent(batch["obs"])
                descend(actor, 0.1 * action.square().mean() - agent.q(batch["obs"], action).mean())
                with torch.no_grad():
                    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
                        old.lerp_(new, 0.01)
            if steps % 10_000 == 0:
                report(steps, 20, args.seed)
    report(steps, 100 if args.steps >= 10_000 else 10, args.seed + 1)


if __name__ == "__main__":
    main()
