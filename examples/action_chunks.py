"""Behaviour cloning with action chunks: from two observations, predict the next eight actions, and take four.

python examples/action_chunks.py
"""

import argparse
import tempfile

import numpy as np
import torch
from torch import nn

import rollstore as rs

ENV = "Pendulum-v1"
CHUNK = 8
TAKEN = 4  # The actions of each chunk that are taken before the next is predicted.
BATCH_SIZE = 256


def teacher(obs):
    """Swings the pendulum up by its energy, and holds it there."""
    cos, sin, speed = obs.T
    energy = speed**2 / 30 + cos - 1
    swing = -10 * energy * np.where(speed < 0, -1, 1)
    return np.where(cos > 0.9, -10 * np.arctan2(sin, cos) - 2 * speed, swing).clip(-2, 2)[:, None].astype(np.float32)


class ChunkPolicy(rs.Policy):
    """Each env's state is its last observation, its current chunk, and how many steps it has taken."""

    def __init__(self, mean, std):
        layers = nn.Flatten(), nn.Linear(6, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CHUNK)
        self.net, self.mean, self.std = nn.Sequential(*layers), torch.tensor(mean).float(), torch.tensor(std).float()

    def predict(self, history):
        return self.net((history - self.mean) / self.std).unsqueeze(2)

    def initial_state(self, n):
        return {"obs": torch.zeros(n, 3), "chunk": torch.zeros(n, CHUNK, 1), "time": torch.zeros(n, dtype=torch.int64)}

    @torch.no_grad()
    def act(self, obs, state, context):
        obs, time = torch.from_numpy(obs), state["time"]
        before = torch.where(time[:, None] == 0, obs, state["obs"])  # As the sampler pads an episode's start.
        is_due = (time % TAKEN == 0)[:, None, None]
        chunk = torch.where(is_due, self.predict(torch.stack([before, obs], dim=1)), state["chunk"])
        return chunk[torch.arange(len(obs)), time % TAKEN], {"obs": obs, "chunk": chunk, "time": time + 1}, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=300, help="demonstrations to learn from")
    parser.add_argument("--updates", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        data = rs.collect(ENV, teacher, f"{folder}/data", episodes=args.episodes, num_envs=4, seed=args.seed)
        statistics = data.statistics(["obs"])["obs"]
        policy = ChunkPolicy(statistics["mean"], statistics["std"])
        optimizer = torch.optim.Adam(policy.net.parameters(), 2e-3, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.updates)
        offsets = {"obs": [-1, 0], "action": range(CHUNK)}
        sampler = rs.Sampler(data, BATCH_SIZE, fields=["obs", "action"], offsets=offsets, seed=args.seed)
        for _ in range(args.updates):
            batch = sampler.sample()
            errors = (policy.predict(batch["obs"]) - batch["action"]).abs()
            optimizer.zero_grad()
            errors[~batch["action_is_pad"]].mean().backward()
            optimizer.step()
            schedule.step()

    print(rs.evaluate(ENV, policy, episodes=100, num_envs=100, seed=args.seed + 1))


if __name__ == "__main__":
    main()
