"""Double DQN on CartPole-v1, with prioritized 3-step replay.

python examples/dqn.py
"""

import argparse
import copy

import gymnasium as gym
import torch
from torch import nn
from torch.nn import functional as F

import rollstore as rs

ENV = "CartPole-v1"
NUM_ENVS = 8
BATCH_SIZE = 64
GAMMA = 0.99
LEARNING_RATE = 2e-3
ROUND_STEPS = 256  # A round takes this many env steps, makes half as many updates, and renews the target network.
EXPLORATION_STEPS = 8000


class DQN:
    def __init__(self, observation_space, action_space):
        self.q = nn.Sequential(
            nn.Linear(observation_space.shape[0], 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, action_space.n),
        )
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.q.parameters(), LEARNING_RATE, fused=True)

    def act(self, obs):
        return self.q(torch.from_numpy(obs)).argmax(dim=1)

    def update(self, batch):
        """One gradient step. Returns the steps' new priorities."""
        with torch.no_grad():
            best = self.q(batch["next_obs"]).argmax(dim=1, keepdim=True)
            value = self.target(batch["next_obs"]).gather(1, best).squeeze(1)
            # Not GAMMA**3 * (1 - done): a window is shorter at an episode's end, and a time limit still bootstraps.
            target = batch["reward"] + batch["discount"] * value
        q = self.q(batch["obs"]).gather(1, batch["action"].unsqueeze(1)).squeeze(1)
        loss = (batch["weight"] * F.smooth_l1_loss(q, target, reduction="none")).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return (q.detach() - target).abs() + 0.01  # The sampler adds no ε, and never draws a priority of 0.

    def renew_target(self):
        self.target.load_state_dict(self.q.state_dict())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000, help="env steps after which it gives up")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    env = gym.make(ENV)
    agent = DQN(env.observation_space, env.action_space)
    buffer = rs.ReplayBuffer(100_000, env.observation_space, env.action_space, num_envs=NUM_ENVS)
    sampler = rs.Sampler(buffer, BATCH_SIZE, order=rs.Prioritized(), n_step=3, gamma=GAMMA, seed=args.seed)
    noise = rs.policies.EpsilonGreedy(1.0)

    with rs.Collector(ENV, agent.act, buffer, num_envs=NUM_ENVS, noise=noise, seed=args.seed) as collector:
        steps = collector.collect(steps=4 * ROUND_STEPS, random=True).steps
        while steps < args.steps:
            noise.epsilon = max(0.04, 1 - steps / EXPLORATION_STEPS)
            sampler.beta = 0.4 + 0.6 * steps / args.steps
            steps += collector.collect(steps=ROUND_STEPS).steps
            for _ in range(ROUND_STEPS // 2):
                batch = sampler.sample()
                sampler.update_priorities(batch["step_id"], agent.update(batch))
            agent.renew_target()

            if steps % (4 * ROUND_STEPS) == 0:
                score = rs.evaluate(ENV, agent.act, episodes=20, num_envs=20, seed=args.seed).summary().mean
                print(f"{steps:7,} steps  greedy return {score:5.1f}")
                if score == env.spec.max_episode_steps:
                    break

    # Another seed: the episodes that decided when to stop would flatter the result.
    print(rs.evaluate(ENV, agent.act, episodes=100, num_envs=100, seed=args.seed + 1))


if __name__ == "__main__":
    main()
