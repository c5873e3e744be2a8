"""Calls that a learner makes between gradient steps, whose cost could grow with its policy or with its run."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rollstore as rs
from benches.harness import OURS, Bench, Contender, Measure, expect, seconds
from benches.rollout import act

_WORKERS = 2
_CARTPOLES = 20


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    for name, compare in {
        "50 MB of new weights to two workers, and a step": _new_weights,
        "totals.summary() after 400,000 episodes": _summaries,
    }.items():
        if bench.wants(name):
            with bench.attempt(name):
                compare(bench, name)


def _new_weights(bench: Bench, name: str) -> None:
    width = bench.size(3530, quick=64)
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 1)
    policy = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2], torch.nn.Tanh())
    env = gym.make("Pendulum-v1")
    buffer = rs.ReplayBuffer(1000, env.observation_space, env.action_space, num_envs=_WORKERS)
    twins = [copy.deepcopy(policy) for _ in range(_WORKERS)]
    obs = env.reset(seed=0)[0][None]

    def by_hand() -> None:
        weights = policy.state_dict()
        for twin in twins:
            twin.load_state_dict(weights)
            act(twin, obs)

    def after_an_update(call: Callable[[], object]) -> float:
        """Change every weight, as a gradient step does, and then time the call."""
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter.mul_(0.99)
        return 1e3 * seconds(call)

    with rs.Collector("Pendulum-v1", policy, buffer, workers=_WORKERS, seed=0) as collector:

        def collecting() -> float:
            taken = after_an_update(lambda: collector.collect(steps=_WORKERS))
            for position in range(_WORKERS):
                episode = buffer.episode(position)
                chosen = act(policy, np.array(episode["obs"][-1:]))
                expect(np.allclose(episode["action"][-1:], chosen, atol=1e-5), "actions of the new weights")
            return taken

        for _ in range(3):
            collecting()
            after_an_update(by_hand)
        contenders = [
            Contender(OURS, collecting, "ours"),
            Contender("two load_state_dict and forward calls", lambda: after_an_update(by_hand)),
        ]
        bench.report(name, "ms", bench.alternate(contenders, rounds=21))


def _summaries(bench: Bench, name: str) -> None:
    episodes = bench.size(400_000, quick=2000)
    with ExitStack() as collectors:

        def after(count: int) -> Measure:
            envs = gym.make_vec("CartPole-v1", _CARTPOLES, "vector_entry_point", max_episode_steps=1)
            collector = collectors.enter_context(rs.Collector(envs, None, seed=0))
            collector.collect(steps=count)
            expect(collector.totals.summary().count == count, f"a summary of {count} episodes")
            return lambda: _summary_of_new_episodes(collector)

        contenders = [Contender(OURS, after(episodes), "ours"), Contender("after 1,000", after(1000), "reference")]
        bench.report(name, "µs", bench.alternate(contenders, rounds=21))


def _summary_of_new_episodes(collector: Any) -> float:
    """Episodes end before each call, so that no earlier answer can be given again."""
    collector.collect(steps=_CARTPOLES)
    return 1e6 * seconds(lambda: collector.totals.summary())
