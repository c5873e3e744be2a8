"""A small Decision Transformer on CartPole-v1: it learns from mixed data to earn the return that it is asked for.

python examples/decision_transformer.py
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import rollstore as rs

ENV = "CartPole-v1"
HORIZON = 200
ENV_KWARGS = {"max_episode_steps": HORIZON}
CONTEXT = 6
WIDTH = 32
BATCH_SIZE = 64
LEARNING_RATE = 2e-3


class Balancer(rs.Policy):
    """The source of the data: a linear controller that acts at random some of the time."""

    def __init__(self, randomness):
        self.name, self.randomness = f"{randomness:.0%} random", randomness

    def act(self, obs, state, context):
        push_right = obs @ [0.1, 0.5, 10.0, 2.0] > 0
        mistake = context.rng.random(len(obs)) < self.randomness / 2
        return (push_right ^ mistake).astype(np.int64), None, None


class DecisionTransformer(nn.Module):
    def __init__(self, obs_statistics, actions):
        super().__init__()
        self.register_buffer("mean", torch.tensor(obs_statistics["mean"], dtype=torch.float32))
        self.register_buffer("std", torch.tensor(obs_statistics["std"], dtype=torch.float32))
        self.embed_return = nn.Linear(1, WIDTH)
        self.embed_obs = nn.Linear(len(self.mean), WIDTH)
        self.embed_action = nn.Embedding(actions, WIDTH)
        self.embed_time = nn.Linear(1, WIDTH)
        self.position = nn.Parameter(0.02 * torch.randn(3 * CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, actions))
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3 * CONTEXT))

    def forward(self, batch):
        """Each step's action logits. Padding is on the right, so causal attention already hides it."""
        tokens = [
            self.embed_return(batch["return_to_go"].unsqueeze(-1) / (HORIZON / 4) - 2),
            self.embed_obs((batch["obs"] - self.mean) / self.std),
            self.embed_action(batch["action"]),
        ]
        time = self.embed_time(batch["timestep"].unsqueeze(-1) / (HORIZON / 4) - 2)
        x = torch.stack([token + time for token in tokens], dim=2).flatten(1, 2) + self.position
        for layer in self.layers:
            x = layer(x, self.causal, is_causal=True)
        return self.head(x[:, 1::3])  # From the observation's token, which has not seen the action.


class Asking(rs.Policy):
    """Asks the model for a return. The state is each env's latest steps, and restarts with its episode."""

    def __init__(self, model, target):
        self.model, self.target = model, target

    def initial_state(self, n):
        obs = np.zeros((n, CONTEXT, len(self.model.mean)), np.float32)
        return {"obs": obs, "action": np.zeros((n, CONTEXT), np.int64), "time": np.zeros(n, np.int64)}

    def act(self, obs, state, context):
        time, envs = state["time"], np.arange(len(obs))
        window = {key: state[key].copy() for key in ("obs", "action")}
        for column in window.values():
            column[time >= CONTEXT, :-1] = column[time >= CONTEXT, 1:]
        now = np.minimum(time, CONTEXT - 1)
        window["obs"][envs, now] = obs
        timestep = (time - now)[:, None] + np.arange(CONTEXT)
        # CartPole pays 1 a step, so the return so far is the timestep.
        return_to_go = np.maximum(self.target - timestep, 1).astype(np.float32)
        batch = window | {"timestep": timestep, "return_to_go": return_to_go}
        logits = self.model({key: torch.from_numpy(column) for key, column in batch.items()})[envs, now]
        window["action"][envs, now] = action = (logits.numpy() + context.rng.gumbel(size=logits.shape)).argmax(axis=1)
        return action, window | {"time": time + 1}, None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="steps in the dataset from each policy")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--episodes", type=int, default=50, help="episodes for each return that is asked for")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        mix = [(Balancer(randomness), args.steps) for randomness in (1.0, 0.8, 0.6, 0.1)]
        data = rs.collect(ENV, mix, Path(folder, "cartpole"), env_kwargs=ENV_KWARGS, num_envs=16, seed=args.seed)
        # A step quota cuts an episode short, and its return says little about its policy.
        data = data.select(data.episodes["end"] != "cut")

        model = DecisionTransformer(data.statistics()["obs"], data.action_space.n)
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.updates)
        # return_to_go runs to the episode's end, not the slice's. "pad" keeps episodes shorter than a slice.
        fields = ["return_to_go", "obs", "action", "timestep"]
        sampler = rs.Sampler(data, BATCH_SIZE, sequence_length=CONTEXT, boundary="pad", fields=fields, seed=args.seed)
        losses = []
        for update in range(1, args.updates + 1):
            batch = sampler.sample()
            loss = F.cross_entropy(model(batch)[batch["mask"]], batch["action"][batch["mask"]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            if update % 500 == 0:
                print(f"{update:6,} updates  loss {np.mean(losses[-500:]):.3f}")
        print(f"dataset        return mean {data.episodes['return'].mean():.6g}")

    for target in (20, 50, 100, 200):
        policy, n = Asking(model, target), args.episodes
        stats = rs.evaluate(ENV, policy, episodes=n, num_envs=n, env_kwargs=ENV_KWARGS, seed=args.seed)
        print(f"asked for {target:3}  return {stats.summary()}")


if __name__ == "__main__":
    main()
