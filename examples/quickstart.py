"""The main job: collect a dataset from several policies with two workers, then sample it into torch."""

import argparse

import gymnasium as gym
import numpy as np
import torch

import rollstore as rs


def swing_up(obs):
    """Controls Pendulum-v1: adds energy until the pendulum is nearly upright, then balances it."""
    cos, sin, speed = obs.T
    energy = speed**2 / 30 + cos - 1
    pump, balance = -10 * energy * np.where(speed < 0, -1, 1), -10 * np.arctan2(sin, cos) - 2 * speed
    return np.where(cos > 0.9, balance, pump)[:, None].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1", help="an env with Box observations and actions")
    parser.add_argument("--steps", type=int, default=40_000, help="steps from each policy")
    args = parser.parse_args()
    torch.manual_seed(0)

    with gym.make(args.env) as env:
        inputs, outputs = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
    untrained = torch.nn.Sequential(torch.nn.Linear(inputs, 64), torch.nn.Tanh(), torch.nn.Linear(64, outputs))
    policies = [None, untrained]  # None takes random actions.
    if args.env == "Pendulum-v1":
        policies.append(swing_up)

    mix = [(policy, args.steps) for policy in policies]
    data = rs.collect(args.env, mix, "data/quickstart", num_envs=16, workers=2, seed=0, overwrite=True)
    print(data)

    batch = rs.Sampler(data, 256, n_step=3, gamma=0.99, seed=0).sample()
    for key, tensor in batch.items():
        print(f"{key:>10}: {tensor.dtype} {list(tensor.shape)}")


if __name__ == "__main__":
    main()
