"""Breakout, with the usual preprocessing: a compressed buffer, and the `Collector` beside a plain loop."""

import os
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import psutil
import torch

import rollstore as rs
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.tables import count

_STACK = 4


def _make() -> Any:
    env = gym.make("ALE/Breakout-v5", frameskip=1, disable_env_checker=True)
    return gym.wrappers.AtariPreprocessing(env)


def run(bench: Bench) -> None:
    gym.register_envs(ale_py)
    torch.set_num_threads(1)
    for title, compare in {
        "Breakout, a step with stacks for the policy": _stepping,
        "Breakout frames": _storing,
    }.items():
        if bench.wants(title):
            with bench.attempt(title):
                compare(bench, title)


def _stepping(bench: Bench, title: str) -> None:
    steps, rng, env = bench.size(2000, quick=50), np.random.default_rng(0), _make()
    frames, actions, rewards = np.ones((10**4, 84, 84), np.uint8), np.ones(10**4, np.int64), np.ones(10**4)

    def policy(stacks: Any) -> Any:
        return rng.integers(4, size=len(stacks))

    stack = np.stack([env.reset(seed=0)[0]] * _STACK)[None]

    def plain() -> None:
        nonlocal stack
        for at in range(steps):
            actions[at] = action = policy(stack)[0]
            frames[at], rewards[at], terminated, truncated, _ = env.step(action)
            stack = np.concatenate([stack[:, 1:], frames[None, None, at]], axis=1)
            if terminated or truncated:
                stack = np.stack([env.reset()[0]] * _STACK)[None]

    def collecting(**options: Any) -> Any:
        buffer = rs.ReplayBuffer(10**4, env.observation_space, env.action_space)
        collector = rs.Collector(_make, policy, buffer, frame_stack=_STACK, **options)
        collector.collect(steps=1)
        return lambda: 1e6 * seconds(lambda: collector.collect(steps=steps)) / steps

    contenders = [
        Contender(OURS, collecting(), "ours"),
        Contender("a plain loop", lambda: 1e6 * seconds(plain) / steps),
        Contender("seed_episodes=False", collecting(seed_episodes=False), "reference"),
    ]
    bench.report(title, "µs", bench.alternate(contenders, rounds=9))


def _storing(bench: Bench, title: str) -> None:
    """Random play, added over and over. No value is compressed with the help of one that is further than 128 back."""
    size = bench.size(10**6, quick=2000)
    data = rs.collect(_make, None, bench.scratch / "data", steps=size // 50, seed=0, progress=False)
    episodes = [data.episode(position) for position in range(len(data.episodes["id"]))]
    buffers, used = {}, {}
    for compress in (True, False):
        before = psutil.Process(os.getpid()).memory_info().rss
        buffer = rs.ReplayBuffer(
            size if compress else size // 4, data.observation_space, data.action_space, compress=compress
        )
        for episode in episodes * (55 if compress else 14):
            buffer.add_episode(episode)
        buffers[compress], used[compress] = (
            buffer,
            (psutil.Process(os.getpid()).memory_info().rss - before) / buffer.capacity,
        )
    expect(np.array_equal(buffers[True].episode(-1)["obs"], episodes[-1]["obs"]), "the frames that were added")
    bench.note(
        f"A buffer of {count(size)} {title} takes {used[True] * size / 1e9:.2f} GB compressed. Uncompressed, one of "
        f"{count(size // 4)} takes {used[False]:,.0f} bytes a frame."
    )
    draws = {
        compress: bench.timed(rs.Sampler(buffers[compress], 32, frame_stack=_STACK).sample) for compress in buffers
    }
    contenders = [Contender(OURS, draws[True], "ours"), Contender("uncompressed", draws[False], "reference")]
    bench.report(f"{title}, 32 stacks of {_STACK} from a compressed buffer", "µs", bench.alternate(contenders))
