"""Memory: of a buffer of Atari frames, and of collecting ten times as much."""

import itertools
import shutil
from typing import Any

import gymnasium as gym
import numpy as np

import rollstore as rs
from benches import checks, machine
from benches.harness import OURS, Bench, expect
from benches.machine import GB, MB
from benches.results import Figure
from benches.steps import KEYS, Array, Steps
from benches.tables import count


def run(bench: Bench) -> None:
    frames = bench.size(10**6, quick=10**4)
    if bench.wants(name := f"a buffer of {count(frames)} Atari frames, sampled as 4-stacks"):
        with bench.attempt(name):
            used = Figure(OURS, [_buffer_bytes(frames) / GB], "ours")
            pixels = Figure("the pixels", [frames * 84 * 84 / GB], "limit")
            bench.report(name, "GB", [used, pixels])

    few, many = bench.size((10**6, 10**7), quick=(10**4, 10**5))
    if bench.wants(name := f"peak of all processes, collecting {count(many)} steps"):
        with bench.attempt(name):
            shorter = Figure(f"{count(few)} steps", [_collecting_bytes(bench, few) / MB], "reference")
            longer = Figure(OURS, [_collecting_bytes(bench, many) / MB], "ours")
            bench.report(name, "MB", [longer, shorter])


def _buffer_bytes(frames: int) -> int:
    steps = Steps.make(2000, "images")
    episodes = [{key: episode[key] for key in KEYS} for episode in steps.episodes()]
    with machine.memory_readings() as readings:
        buffer = rs.ReplayBuffer(frames, steps.space("obs"), steps.space("action"))
        for episode in itertools.islice(itertools.cycle(episodes), frames // steps.length):
            buffer.add_episode(episode)
        batch = rs.Sampler(buffer, 32, frame_stack=checks.STACK, seed=0).sample()
    expect(len(buffer) > 0.99 * frames, "a full buffer")
    checks.check(batch, steps, checks.stacks)
    return max(readings) - readings[0]


class _Idle(gym.Env[Array, Array]):
    """HalfCheetah's shapes and episode length without its physics, so that 10M steps take seconds."""

    observation_space = gym.spaces.Box(-1, 1, (17,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (6,), np.float32)
    obs = np.zeros(17, np.float32)

    def reset(self, **options: Any) -> tuple[Array, dict[str, Any]]:
        self.left = 1000
        return self.obs, {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self.left -= 1
        return self.obs, 1.0, False, not self.left, {}


def _collecting_bytes(bench: Bench, steps: int) -> int:
    path = bench.scratch / "idle"
    with machine.memory_readings() as readings:
        data = rs.collect(_Idle, None, path, steps=steps, num_envs=64, workers=2, seed=0, progress=False)
    expect(data.episodes["return"].sum() == steps, f"exactly {steps} steps")
    shutil.rmtree(path)
    return max(readings)
