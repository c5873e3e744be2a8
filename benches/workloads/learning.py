"""End to end: the examples' learners, fed by rollstore and by a hand-written loop with SB3's buffer."""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import buffers

import rollstore as rs
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.peers.sb3 import step_by_hand
from benches.results import Figure, Role
from benches.steps import Array
from benches.store import Batch

_CAPACITY = 100_000
_EPSILON = 0.1
_THEIRS = "a hand loop with SB3"


@dataclass(frozen=True)
class _Recipe:
    """A cycle takes `steps` env steps, and then makes `updates` gradient steps."""

    example: str
    learner: str
    num_envs: int
    n_step: int
    steps: int
    updates: int
    total: int

    @functools.cached_property
    def module(self) -> ModuleType:
        path = Path(__file__).parents[2] / "examples" / f"{self.example}.py"
        spec: Any = importlib.util.spec_from_file_location(self.example, path)
        sys.modules[self.example] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


_RECIPES = (
    _Recipe("dqn", "DQN", num_envs=8, n_step=3, steps=256, updates=128, total=20_480),
    _Recipe("actor_learner", "SAC", num_envs=1, n_step=1, steps=1, updates=1, total=3200),
)

_Feed = tuple[Callable[[int], object], Callable[[], Batch]]
"""Takes so many env steps into a buffer; draws a batch from it."""


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    for recipe in _RECIPES:
        title = f"{recipe.learner} on {recipe.module.ENV}"
        if bench.wants(f"{title}: wall time", f"{title}: of which on data"):
            with bench.attempt(title):
                _compare(bench, title, recipe)


def _compare(bench: Bench, title: str, recipe: _Recipe, rounds: int = 80) -> None:
    """The two runs learn side by side, taking turns for a fraction of a second at a time."""
    cycles = bench.size(recipe.total // rounds // recipe.steps, quick=1)
    steps = cycles * recipe.steps
    on_data: dict[str, list[float]] = {}

    def enter(name: str, feed: Callable[[_Recipe, Any], _Feed], role: Role) -> Contender:
        torch.manual_seed(0)
        with gym.make(recipe.module.ENV) as env:
            agent = getattr(recipe.module, recipe.learner)(env.observation_space, env.action_space)
        collect, sample = feed(recipe, agent)
        collect(1024)
        agent.update(sample())

        def measure() -> float:
            start, learning = time.perf_counter(), 0.0
            for _ in range(cycles):
                collect(recipe.steps)
                for _ in range(recipe.updates):
                    learning += seconds(functools.partial(agent.update, sample()))
                if hasattr(agent, "renew_target"):
                    learning += seconds(agent.renew_target)
            taken = time.perf_counter() - start
            on_data.setdefault(name, []).append((taken - learning) / steps * 1e6)
            expect(all(value.isfinite().all() for value in sample().values()), "finite batches")
            return taken / steps * 1e6

        return Contender(name, measure, role)

    walls = bench.alternate([enter(OURS, _ours, "ours"), enter(_THEIRS, _theirs, "peer")], rounds=rounds)
    bench.report(f"{title}: wall time for each env step", "µs", walls)
    parts = [Figure(wall.name, on_data[wall.name], wall.role) for wall in walls]
    bench.report(f"{title}: of which on data", "µs", parts)
    totals = [
        f"{sum(wall.values) * steps / 1e6:.1f} s with {wall.name}, "
        f"{sum(part.values) / sum(wall.values):.1%} of it on data"
        for wall, part in zip(walls, parts, strict=True)
    ]
    bench.note(f"{title}, {steps * len(walls[0].values):,} steps: {'; '.join(totals)}.")


def _ours(recipe: _Recipe, agent: Any) -> _Feed:
    example = recipe.module
    with gym.make(example.ENV) as env:
        buffer = rs.ReplayBuffer(_CAPACITY, env.observation_space, env.action_space, num_envs=recipe.num_envs)
    sampler = rs.Sampler(buffer, example.BATCH_SIZE, n_step=recipe.n_step, gamma=example.GAMMA, seed=0)
    policy, noise = (agent.act, rs.policies.EpsilonGreedy(_EPSILON)) if hasattr(agent, "act") else (agent.actor, None)
    collector = rs.Collector(example.ENV, policy, buffer, num_envs=recipe.num_envs, noise=noise, seed=0)
    weight = torch.ones(example.BATCH_SIZE)
    return lambda steps: collector.collect(steps=steps), lambda: sampler.sample() | {"weight": weight}


def _theirs(recipe: _Recipe, agent: Any) -> _Feed:
    example = recipe.module
    envs = [gym.make(example.ENV, disable_env_checker=True) for _ in range(recipe.num_envs)]
    actions: Any = envs[0].action_space
    arguments: Any = _CAPACITY, envs[0].observation_space, actions, "cpu", recipe.num_envs
    buffer: Any = (
        buffers.NStepReplayBuffer(*arguments, n_steps=recipe.n_step, gamma=example.GAMMA)
        if recipe.n_step > 1
        else buffers.ReplayBuffer(*arguments)
    )
    discrete = hasattr(agent, "act")
    rng = np.random.default_rng(0)
    weight = torch.ones(example.BATCH_SIZE)
    obs: Array = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])

    def choose() -> Any:
        if not discrete:
            return agent.actor(torch.from_numpy(obs)).sample().numpy()
        action = agent.act(obs).numpy()
        explore = rng.random(len(action)) < _EPSILON
        return np.where(explore, rng.integers(actions.n, size=len(action)), action) if explore.any() else action

    @torch.no_grad()
    def collect(steps: int) -> None:
        nonlocal obs
        for _ in range(steps // recipe.num_envs):
            obs = step_by_hand(envs, obs, choose(), buffer)

    def sample() -> Batch:
        drawn = buffer.sample(example.BATCH_SIZE)
        discount = example.GAMMA if drawn.discounts is None else drawn.discounts
        return {
            "obs": drawn.observations,
            "action": drawn.actions.squeeze(1) if discrete else drawn.actions,
            "reward": drawn.rewards.squeeze(1),
            "next_obs": drawn.next_observations,
            "discount": (discount * (1 - drawn.dones)).squeeze(1),
            "weight": weight,
        }

    return collect, sample
