"""What an on-policy run does besides its gradient steps, and saving a buffer."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

import rollstore as rs
from benches.harness import OURS, Bench, Contender, expect, seconds

_GAMMA, _LAM = 0.99, 0.95
_ENVS, _STEPS, _EPOCHS, _MINIBATCH = 8, 256, 10, 64  # Stable-Baselines3's defaults: 2,048 steps an iteration.


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    jobs: dict[str, tuple[str, Callable[[], list[Contender]]]] = {
        "gae of 128 × 64": ("µs", lambda: _gae(bench, 128, 64)),
        "gae of 24 × 4,096": ("µs", lambda: _gae(bench, 24, 4096)),
        "a PPO iteration without its gradient steps, CartPole-v1": ("ms", lambda: _iteration(bench, "CartPole-v1")),
        "a PPO iteration without its gradient steps, HalfCheetah-v5": (
            "ms",
            lambda: _iteration(bench, "HalfCheetah-v5"),
        ),
        "saving a buffer of 1 GB": ("ms", lambda: _saving(bench)),
    }
    for title, (unit, contenders) in jobs.items():
        if bench.wants(title):
            with bench.attempt(title):
                bench.report(title, unit, bench.alternate(contenders(), rounds=9 if unit == "µs" else 5))


def _gae(bench: Bench, steps: int, envs: int) -> list[Contender]:
    reward, value, next_value = torch.randn(3, steps, envs)
    terminated, truncated = torch.rand(2, steps, envs) < 0.01
    batch = {"reward": reward, "terminated": terminated, "truncated": truncated}

    def usual() -> Any:
        advantage, later = torch.empty_like(value), torch.zeros(envs)
        for time in reversed(range(steps)):
            error = reward[time] + _GAMMA * next_value[time] * ~terminated[time] - value[time]
            advantage[time] = later = error + _GAMMA * _LAM * ~(terminated[time] | truncated[time]) * later
        return advantage, advantage + value

    def fused() -> Any:
        advantage = torch.addcmul(reward - value, next_value, ~terminated, value=_GAMMA)
        rows, goes_on = advantage.unbind(), (~(terminated | truncated)).float().unbind()
        for time in reversed(range(steps - 1)):
            rows[time].addcmul_(goes_on[time], rows[time + 1], value=_GAMMA * _LAM)
        return advantage, advantage + value

    def ours() -> Any:
        return rs.gae(batch, value, next_value, gamma=_GAMMA, lam=_LAM)

    expect(all(torch.allclose(ours()[1], other()[1], atol=1e-4) for other in (usual, fused)), "the same targets")
    return [
        Contender(OURS, bench.timed(ours), "ours"),
        Contender("torch", bench.timed(fused), config="one operation a step"),
        Contender("the usual torch loop", bench.timed(usual), "reference"),
    ]


class _SameNetwork(rs.Policy):
    def __init__(self, network: Any) -> None:
        self.network = network

    def act(self, obs: Any, state: Any, context: Any) -> tuple[Any, None, dict[str, Any]]:
        action, value, log_prob = self.network(torch.as_tensor(obs))
        return action, None, {"value": value[:, 0], "log_prob": log_prob}


def _iteration(bench: Bench, env: str) -> list[Contender]:
    """Both sides call Stable-Baselines3's own policy, step their envs here, and seed them once."""
    steps = bench.size(_STEPS, quick=16)
    envs = DummyVecEnv([(lambda own=own: own.env) for own in make_vec_env(env, _ENVS).envs])  # type: ignore[attr-defined, misc]
    model = PPO("MlpPolicy", envs, n_steps=steps, batch_size=_MINIBATCH, device="cpu")
    _, callback = model._setup_learn(10**9, None)
    collector = rs.Collector(env, _SameNetwork(model.policy), num_envs=_ENVS, seed_episodes=False)

    def theirs() -> None:
        model.collect_rollouts(envs, callback, model.rollout_buffer, steps)
        count = sum(len(mini.actions) for _ in range(_EPOCHS) for mini in model.rollout_buffer.get(_MINIBATCH))
        expect(count == _EPOCHS * steps * _ENVS, "each step once in each epoch")

    def ours() -> None:
        batch = collector.rollout(steps)
        advantage, target = rs.gae(batch, batch["value"], model.policy.predict_values)
        wanted = {key: batch[key] for key in ("obs", "policy_action", "value", "log_prob")}
        wanted |= {"advantage": advantage, "target": target}
        count = sum(len(mini["obs"]) for _ in range(_EPOCHS) for mini in rs.minibatches(wanted, _MINIBATCH))
        expect(count == _EPOCHS * steps * _ENVS, "each step once in each epoch")

    ours(), theirs()  # type: ignore[func-returns-value]
    return [Contender(OURS, lambda: 1e3 * seconds(ours), "ours"), Contender("SB3", lambda: 1e3 * seconds(theirs))]


def _saving(bench: Bench) -> list[Contender]:
    frames, flags = np.random.default_rng(0).integers(256, size=(1001, 84, 84), dtype=np.uint8), np.zeros(1000, bool)
    count = bench.size(140, quick=2)
    buffer = rs.ReplayBuffer(1001 * count, spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2))
    for _ in range(count):
        steps = dict.fromkeys(("action", "reward", "terminated", "truncated"), flags)
        buffer.add_episode(steps | {"obs": frames[:-1], "next_obs": frames[1:]})

    def measure(name: str, write: Callable[[Any], object]) -> Callable[[], float]:
        def once() -> float:
            taken = seconds(lambda: write(bench.scratch / name))
            (bench.scratch / name).unlink()
            os.sync()
            return 1e3 * taken

        return once

    def plainly(path: Any, *, at_once: bool = False) -> None:
        """The same number of bytes. `at_once` sends each piece on its way to the disk when it is written."""
        with open(path, "wb", buffering=0) as file:
            for _ in range(count):
                start = file.tell()
                size = file.write(frames.data)
                if at_once:
                    os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
            os.fsync(file.fileno())

    return [
        Contender(OURS, measure("saved", buffer.save), "ours"),
        Contender("write and fsync", measure("raw", plainly), "limit"),
        Contender(
            "write and fsync", measure("raw", lambda path: plainly(path, at_once=True)), "limit", "flushing early"
        ),
    ]
