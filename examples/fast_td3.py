"""TD3 in the manner of FastTD3: a thousand envs that are tensors, large batches, and a critic of distributions.

python examples/fast_td3.py --device cuda
"""

import argparse
import copy
import math
import time

import torch
from gymnasium import spaces
from torch import nn

import rollstore as rs

GAMMA = 0.97
TAU = 0.1
LEARNING_RATE = 2e-3
ATOMS, LOWEST_VALUE = 51, -400.0


class Pendulums:
    """Pendulum-v1, many at once. Like a batched simulator, it resets within the step."""

    single_observation_space = spaces.Box(-8, 8, (3,))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, device):
        self.num_envs, self.device, self.metadata = num_envs, device, {"autoreset_mode": "SameStep"}

    def reset(self, seed=None):
        self.generator = torch.Generator(self.device).manual_seed(seed or 0)
        self.angle, self.speed = self.starts()
        self.time = torch.zeros(self.num_envs, device=self.device)
        return self.observe(), {}

    def starts(self):
        angle, speed = 2 * torch.rand(2, self.num_envs, generator=self.generator, device=self.device) - 1
        return math.pi * angle, speed

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], dim=1)

    def step(self, action):
        torque, upright = 2 * action[:, 0], (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(upright**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle, self.time = self.angle + 0.05 * self.speed, (self.time + 1) % 200
        truncated, final_obs = self.time == 0, self.observe()
        angle, speed = self.starts()
        self.angle, self.speed = angle.where(truncated, self.angle), speed.where(truncated, self.speed)
        return self.observe(), reward, torch.zeros_like(truncated), truncated, {"final_obs": final_obs}


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Explorer(rs.Policy):
    """Each episode has its own amount of noise, which is the policy's state."""

    def __init__(self, actor, device):
        self.actor, self.device = actor, device

    def initial_state(self, n):
        return 0.05 + 0.55 * torch.rand(n, 1, device=self.device)

    def act(self, obs, sigma, context):
        action = self.actor(obs)
        return action + sigma * torch.randn_like(action), sigma, None


class TD3:
    def __init__(self, obs_size, action_size, device):
        self.actor = nn.Sequential(mlp(obs_size, action_size), nn.Tanh()).to(device)
        self.critics = nn.ModuleList(mlp(obs_size + action_size, ATOMS) for _ in range(2)).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.support = torch.linspace(LOWEST_VALUE, 0, ATOMS, device=device)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), LEARNING_RATE, fused=True)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), LEARNING_RATE, fused=True)

    def logits(self, critics, obs, action):
        both = torch.cat([obs, action], dim=1)
        return torch.stack([critic(both) for critic in critics])

    @torch.no_grad()
    def target(self, batch):
        """The lower critic's distribution after n steps, moved by their reward and spread over the nearest atoms."""
        action = self.actor(batch["next_obs"])
        action = (action + (0.05 * torch.randn_like(action)).clamp(-0.2, 0.2)).clamp(-1, 1)
        first, second = self.logits(self.targets, batch["next_obs"], action).softmax(-1)
        odds = first.where((first @ self.support < second @ self.support)[:, None], second)
        values = batch["reward"][:, None] + batch["discount"][:, None] * self.support
        place = ((1 - values / LOWEST_VALUE) * (ATOMS - 1)).clamp(0, ATOMS - 1)
        below = place.floor().clamp(max=ATOMS - 2)
        spread = torch.zeros_like(odds).scatter_add_(1, below.long(), odds * (below + 1 - place))
        return spread.scatter_add_(1, below.long() + 1, odds * (place - below))

    def update(self, batch, with_actor):
        self.critic_optimizer.zero_grad()
        log_odds = self.logits(self.critics, batch["obs"], batch["action"]).log_softmax(-1)
        (-(self.target(batch) * log_odds).sum(-1).mean()).backward()
        self.critic_optimizer.step()
        if with_actor:
            self.actor_optimizer.zero_grad()
            values = self.logits(self.critics, batch["obs"], self.actor(batch["obs"])).softmax(-1) @ self.support
            (-values.amin(0).mean()).backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="steps of each env; each gets two updates")
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    env, agent, began = Pendulums(args.envs, args.device), TD3(3, 1, args.device), time.perf_counter()
    both = env.single_observation_space, env.single_action_space
    buffer = rs.ReplayBuffer(500 * args.envs, *both, num_envs=args.envs, device=args.device)
    sampler = rs.Sampler(buffer, args.batch_size, n_step=3, gamma=GAMMA, device=args.device, seed=args.seed)

    with rs.Collector(env, Explorer(agent.actor, args.device), buffer, arrays="torch", seed=args.seed) as collector:
        collector.collect(steps=10 * args.envs, random=True)
        for step in range(11, args.steps + 1):
            stats = collector.collect(steps=args.envs)
            for with_actor in (False, True):
                agent.update(sampler.sample(), with_actor)
            if step % 200 == 0:
                print(f"{step * args.envs:9,} steps  {time.perf_counter() - began:4.0f} s  return {stats.summary()}")

    print(rs.evaluate(Pendulums(100, args.device), agent.actor, episodes=100, arrays="torch", seed=args.seed))


if __name__ == "__main__":
    main()
