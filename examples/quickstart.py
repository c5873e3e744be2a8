"""The main job: collect a dataset with two workers, then sample it into torch."""

import argparse

import gymnasium as gym
import torch

import rollstore as rs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1", help="an env with Box observations and actions")
    parser.add_argument("--steps", type=int, default=50_000)
    args = parser.parse_args()

    with gym.make(args.env) as env:
        inputs, outputs = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
    policy = torch.nn.Sequential(torch.nn.Linear(inputs, 64), torch.nn.Tanh(), torch.nn.Linear(64, outputs))

    rs.collect(args.env, policy, "data/quickstart", steps=args.steps, num_envs=16, workers=2, seed=0, overwrite=True)

    data = rs.Dataset("data/quickstart")
    print(data)
    batch = rs.Sampler(data, 256, n_step=3, gamma=0.99, seed=0).sample()
    for key, tensor in batch.items():
        print(f"{key:>10}: {tensor.dtype} {list(tensor.shape)}")


if __name__ == "__main__":
    main()
