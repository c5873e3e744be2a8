"""Imitation from cameras: a small network learns chunks of actions from a LeRobot dataset.

python examples/visuomotor.py path/to/a/lerobot/dataset
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import rollstore as rs

SIZE = (96, 96)


class Visuomotor(nn.Module):
    """Predicts how far each action of the chunk is from the mean action, in standard deviations."""

    def __init__(self, cameras, state, action, chunk):
        super().__init__()
        self.cameras, self.chunk = cameras, chunk
        for name, statistics in (("state", state), ("action", action)):
            self.register_buffer(f"{name}_mean", torch.tensor(statistics["mean"]).float())
            self.register_buffer(f"{name}_std", torch.tensor(statistics["std"]).float() + 1e-3)
        layers = [nn.Conv2d(3 * len(cameras), 16, 5, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
        self.eyes = nn.Sequential(*layers, nn.Conv2d(32, 16, 3, 2), nn.ReLU(), nn.Flatten())
        hidden = [nn.Linear(16 * 5 * 5 + len(self.state_mean), 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        self.head = nn.Sequential(*hidden, nn.Linear(256, chunk * len(self.action_mean)))

    def forward(self, obs):
        pixels = torch.cat([obs[name] for name in self.cameras], dim=-1).permute(0, 3, 1, 2) / 255 - 0.5
        state = (obs["state"] - self.state_mean) / self.state_std
        return self.head(torch.cat([self.eyes(pixels), state], dim=1)).unflatten(1, (self.chunk, -1))

    def error(self, batch, predicted):
        """The mean absolute one, over the actions that lie within their episode."""
        return (
            (predicted - (batch["action"] - self.action_mean) / self.action_std).abs()[~batch["action_is_pad"]].mean()
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a LeRobot dataset with observation.state and at least one camera")
    parser.add_argument("--data", type=Path, default=Path("data/visuomotor"), help="where the converted dataset goes")
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--chunk", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    data = rs.convert(args.folder, args.data, compress=rs.Jpeg(size=SIZE), overwrite=True)
    cameras = [name for name, space in data.observation_space.items() if space.shape == (*SIZE, 3)]
    train, held_out = data.split([0.75, 0.25], seed=args.seed)
    statistics = train.statistics(["obs/state", "action"])
    policy = Visuomotor(cameras, statistics["obs/state"], statistics["action"], args.chunk)
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3)

    window = {"fields": ["obs", "action"], "offsets": {"action": range(args.chunk)}}
    sampler = rs.Sampler(train, 64, prefetch=2, seed=args.seed, **window)
    for update in range(1, args.updates + 1):
        batch = sampler.sample()
        loss = policy.error(batch, policy(batch["obs"]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 250 == 0:
            print(f"{update:5,} updates  error {loss.item():.3f}")

    with torch.no_grad():
        batch = rs.Sampler(held_out, 1024, seed=args.seed, **window).sample()
        ours, constant = policy.error(batch, policy(batch["obs"])), policy.error(batch, 0)
    print(
        f"on held-out episodes the error is {ours:.3f} standard deviations, and that of the mean action {constant:.3f}"
    )


if __name__ == "__main__":
    main()
