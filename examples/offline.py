"""TD3+BC on a mixed Pendulum-v1 dataset: the learner never touches the env, and beats the data's average return.

python examples/offline.py
"""

import argparse
import copy
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import rollstore as rs

ENV = "Pendulum-v1"
RUNS = Path(__file__).resolve().parents[1] / "tests/data/omnisafe"
CHECKPOINTS = ["sac_pendulum", "ppolag_pendulum", "td3_pendulum"]  # One good policy and two poor ones.
BATCH_SIZE = 256
GAMMA = 0.98
TAU = 0.02
LEARNING_RATE = 1e-3
ALPHA = 100  # The critic's weight against cloning. The usual 2.5 leans too much on the two poor policies.


class Network(nn.Module):
    """Normalizes observations itself, so that training and evaluation cannot disagree about it."""

    def __init__(self, obs_statistics, action_size, outputs):
        super().__init__()
        self.register_buffer("mean", torch.tensor(obs_statistics["mean"], dtype=torch.float32))
        self.register_buffer("std", torch.tensor(obs_statistics["std"], dtype=torch.float32) + 1e-3)
        inputs = len(self.mean) + action_size
        self.net = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))

    def forward(self, obs, *action):
        return self.net(torch.cat([(obs - self.mean) / self.std, *action], dim=-1))


class TD3BC:
    """Inside, actions lie in [-1, 1]."""

    def __init__(self, obs_statistics, action_space):
        action_size, self.limit = action_space.shape[0], float(action_space.high[0])
        self.actor = nn.Sequential(Network(obs_statistics, 0, action_size), nn.Tanh())
        self.critics = nn.ModuleList(Network(obs_statistics, action_size, 1) for _ in range(2))
        self.online = nn.ModuleList([self.actor, *self.critics])
        self.targets = copy.deepcopy(self.online).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), LEARNING_RATE, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), LEARNING_RATE, fused=True)
        self.updates = 0

    def act(self, obs):
        return self.limit * self.actor(torch.from_numpy(obs))

    def update(self, batch):
        obs, action, next_obs = batch["obs"], batch["action"] / self.limit, batch["next_obs"]
        target_actor, *target_critics = self.targets
        noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
        next_action = (target_actor(next_obs) + noise).clamp(-1, 1)
        value = torch.minimum(*(critic(next_obs, next_action).squeeze(1) for critic in target_critics))
        # Pendulum ends only at its time limit, where `discount` is still GAMMA and `next_obs` is the real last one.
        target = batch["reward"] + batch["discount"] * value
        self.critic_optimizer.zero_grad()
        sum(F.mse_loss(critic(obs, action).squeeze(1), target) for critic in self.critics).backward()
        self.critic_optimizer.step()

        self.updates += 1
        if self.updates % 2 == 0:
            chosen = self.actor(obs)
            q = self.critics[0](obs, chosen)
            loss = F.mse_loss(chosen, action) - ALPHA * q.mean() / q.detach().abs().mean()
            self.actor_optimizer.zero_grad()
            loss.backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
            for old, new in zip(self.targets.parameters(), self.online.parameters(), strict=True):
                old.lerp_(new.detach(), TAU)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="steps in the dataset from each checkpoint")
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        mix = [(RUNS / name, args.steps) for name in CHECKPOINTS]
        data = rs.collect(ENV, mix, Path(folder, "pendulum"), num_envs=20, seed=args.seed)

        agent = TD3BC(data.statistics()["obs"], data.action_space)
        sampler = rs.Sampler(data, BATCH_SIZE, gamma=GAMMA, seed=args.seed)
        for update in range(1, args.updates + 1):
            agent.update(sampler.sample())
            if update % 2000 == 0:
                score = rs.evaluate(ENV, agent.act, episodes=20, num_envs=20, seed=args.seed).summary().mean
                print(f"{update:6,} updates  return {score:7.1f}")

        stats = rs.evaluate(ENV, agent.act, episodes=100, num_envs=100, seed=args.seed + 1)
        print(f"dataset  return mean {data.episodes['return'].mean():.6g}")
        print(f"TD3+BC   return {stats.summary()}")


if __name__ == "__main__":
    main()
