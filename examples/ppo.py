"""PPO that can be killed at any moment: run it again, and it goes on from its last checkpoint.

python examples/ppo.py
python examples/ppo.py --env HalfCheetah-v5 --steps 500000 --rollout 256 --run runs/cheetah
python examples/ppo.py --env SafetyPointGoal1-v0 --cost-limit 25 --run runs/safe
"""

import argparse
import shutil
from pathlib import Path

import gymnasium as gym
import torch
from torch import distributions, nn
from torch.utils.tensorboard import SummaryWriter

import rollstore as rs

NUM_ENVS = 8
MINIBATCHES, EPOCHS = 16, 10
GAMMA, CLIP, LEARNING_RATE = 0.99, 0.2, 3e-4
MULTIPLIER_RATE = 0.01


def mlp(inputs, outputs, gain):
    layers = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    for layer in layers[::2]:
        nn.init.orthogonal_(layer.weight, gain if layer is layers[-1] else 2**0.5)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class Normaliser(nn.Module):
    """A running mean and variance, which change only in `update`."""

    def __init__(self, size):
        super().__init__()
        for name, value in {"count": torch.zeros(()), "mean": torch.zeros(size), "var": torch.ones(size)}.items():
            self.register_buffer(name, value)

    def update(self, values):
        self.count += len(values)
        share, shift = len(values) / self.count, values.mean(0) - self.mean
        self.var += share * (values.var(0, correction=0) - self.var + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, values):
        return ((values - self.mean) * (self.var + 1e-8).rsqrt()).clamp(-10, 10)


class Agent(nn.Module, rs.Policy):
    """The critic has one output for the reward, and one for the cost."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        inputs, self.is_discrete = observation_space.shape[0], isinstance(action_space, gym.spaces.Discrete)
        outputs = int(action_space.n) if self.is_discrete else action_space.shape[0]
        self.normaliser, self.actor, self.critic = Normaliser(inputs), mlp(inputs, outputs, 0.01), mlp(inputs, 2, 1)
        self.log_std = nn.Parameter(torch.full((outputs,), -0.5))
        self.register_buffer("multiplier", torch.zeros(()))

    def distribution(self, obs):
        output = self.actor(self.normaliser(obs))
        if self.is_discrete:
            return distributions.Categorical(logits=output, validate_args=False)
        return distributions.Independent(distributions.Normal(output, self.log_std.exp(), validate_args=False), 1)

    def values(self, obs):
        return self.critic(self.normaliser(obs)) / (1 - GAMMA) ** 0.5  # So that its outputs stay near 1.

    def act(self, obs, state, context):
        distribution = self.distribution(torch.from_numpy(obs).float())
        action = distribution.mode if context.deterministic else distribution.sample()
        return action, None, {"log_prob": distribution.log_prob(action)}


def train(agent, optimizer, batch, is_safe):
    """Returns how far the first minibatch's probability ratio is from 1."""
    with torch.no_grad():
        values = agent.values(batch["obs"])
    advantage, target = rs.gae(batch, values[..., 0], lambda obs: agent.values(obs)[:, 0], gamma=GAMMA)
    targets = [target]
    if is_safe:
        batch.setdefault("cost", torch.zeros_like(batch["reward"]))
        risk, target = rs.gae(batch, values[..., 1], lambda obs: agent.values(obs)[:, 1], gamma=GAMMA, reward="cost")
        advantage, targets = advantage - agent.multiplier * risk, [*targets, target]
    batch |= {"advantage": advantage, "target": torch.stack(targets, dim=-1)}
    errors = []
    for _ in range(EPOCHS):
        for mini in rs.minibatches(batch, advantage.numel() // MINIBATCHES):
            # `policy_action` is what was drawn. `action` is what the env got, after clipping.
            ratio = (agent.distribution(mini["obs"]).log_prob(mini["policy_action"]) - mini["log_prob"]).exp()
            errors.append((ratio.detach() - 1).abs().max())
            gain = (mini["advantage"] - advantage.mean()) / (advantage.std() + 1e-8)
            loss = -torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain).mean()
            loss += 0.5 * (1 - GAMMA) * (agent.values(mini["obs"])[:, : len(targets)] - mini["target"]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    # Only now, so that the whole iteration has seen the observations as the policy did when it acted.
    agent.normaliser.update(batch["obs"][batch["mask"]])
    return errors[0].item()


def save(run, steps, parts):
    """A checkpoint is a folder that gets its name only when it is whole."""
    draft, older = run / "draft", list(run.glob("checkpoint-*"))
    draft.mkdir(exist_ok=True)
    torch.save({name: part.state_dict() for name, part in parts.items()}, draft / "state.pt")
    torch.save(torch.get_rng_state(), draft / "rng.pt")
    draft.rename(run / f"checkpoint-{steps:012}")
    for folder in older:
        shutil.rmtree(folder)


def resume(run, parts):
    if newest := max(run.glob("checkpoint-*"), default=None):
        for name, state in torch.load(newest / "state.pt").items():
            parts[name].load_state_dict(state)
        torch.set_rng_state(torch.load(newest / "rng.pt"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rollout", type=int, default=128, help="steps of each env in an iteration")
    parser.add_argument("--cost-limit", type=float, help="keep an episode's mean cost below this")
    parser.add_argument("--run", type=Path, default=Path("runs/ppo"), help="the folder for logs and checkpoints")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    options = {"num_envs": NUM_ENVS, "workers": args.workers, "seed": args.seed, "keep_episodes": 20}
    with rs.Collector(args.env, None, **options) as collector:
        agent = Agent(collector.observation_space, collector.action_space)
        collector.update_policy(agent)
        optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
        resume(args.run, parts := {"agent": agent, "optimizer": optimizer, "collector": collector})
        with SummaryWriter(args.run, purge_step=collector.totals.steps + 1) as log:
            while collector.totals.steps < args.steps:
                batch = collector.rollout(args.rollout)
                steps, recent = collector.totals.steps, collector.totals.episodes
                means = {key: recent[key].mean() for key in ("return", "cost") if len(recent.get(key, ()))}
                if args.cost_limit is not None and "cost" in means:
                    agent.multiplier.add_(MULTIPLIER_RATE * (means["cost"] - args.cost_limit)).clamp_(min=0)
                means["first_ratio_error"] = train(agent, optimizer, batch, args.cost_limit is not None)
                for name, value in means.items():
                    log.add_scalar(name, value, steps)
                print(
                    f"{steps:9,} steps", *(f"{name} {value:.4g}" for name, value in means.items()), sep="  ", flush=True
                )
                log.flush()
                save(args.run, steps, parts)

    print(rs.evaluate(args.env, agent, episodes=20, num_envs=10, deterministic=True, seed=args.seed))


if __name__ == "__main__":
    main()
