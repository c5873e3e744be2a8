"""Recorded Atari play, compressed and raw: its size, and sampling it warm."""

from pathlib import Path

import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import ReshapeObservation

import rollstore as rs
from benches import checks, machine
from benches.harness import OURS, Bench, Contender, expect
from benches.machine import MB
from benches.results import Figure

_GAMES = ("pong", "breakout", "seaquest", "ms_pacman")
_COPIES = 8
"""Each recording is stored this often, so that neither dataset fits in the processor's caches."""


def run(bench: Bench) -> None:
    for game in _GAMES:
        size, speed = f"{game}: size", f"{game}: frame stacks, 32 × 4"
        if not bench.wants(size, speed):
            continue
        with bench.attempt(game):
            envs = ReshapeObservation(AtariVectorEnv(game, 4, stack_num=1), (84, 84))
            steps = bench.size(4000, quick=200)
            played = rs.collect(envs, None, bench.scratch / game, steps=steps, seed=0, progress=False)
            packed, raw = (_copies(played, bench.scratch / f"{game}-{how}", how) for how in (True, False))

            figures = [
                Figure(OURS, [machine.size_of(packed) / MB], "ours"),
                Figure("raw", [machine.size_of(raw) / MB], "reference"),
            ]
            bench.report(size, "MB", figures)

            first, second = (
                rs.Sampler(rs.Dataset(path), 32, frame_stack=checks.STACK, seed=0) for path in (packed, raw)
            )
            for _ in range(bench.size(500, quick=5)):
                batch, right = first.sample(), second.sample()
                expect(all(torch.equal(batch[key], right[key]) for key in right), "the same batches as from raw frames")
            contenders = [
                Contender(OURS, bench.timed(first.sample), "ours"),
                Contender("raw", bench.timed(second.sample), "reference"),
            ]
            bench.report(speed, "µs", bench.alternate(contenders))


def _copies(played: rs.Dataset, path: Path, compress: bool) -> Path:
    with rs.DatasetWriter(path, played.observation_space, played.action_space, compress=compress) as writer:
        for position in [*range(len(played.episodes["id"]))] * _COPIES:
            writer.add_episode(played.episode(position))
    return path
