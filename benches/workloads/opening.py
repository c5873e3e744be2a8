"""Datasets of very many steps, and of very many episodes: opening them, and sampling them warm."""

import functools
import shutil
import time
from pathlib import Path

import numpy as np

import rollstore as rs
from benches import checks, limits, machine, ours
from benches.harness import OURS, Bench, Contender, expect
from benches.results import Figure
from benches.steps import Steps
from benches.tables import count

_NUM_ENVS = 500


def run(bench: Bench) -> None:
    total = bench.size(10**8, quick=10**6)
    _measure(bench, f"{count(total)} steps", total, length=total // 10**5)
    _measure(bench, f"{count(total // 10)} one-step episodes", total // 10, length=1)


def _measure(bench: Bench, title: str, total: int, *, length: int) -> None:
    rows = [f"{title}: {what}" for what in ("open", "open, cold", "first batch", "first batch, cold", "uniform, 256")]
    if not bench.wants(*rows):
        return
    with bench.attempt(title):
        steps = Steps.make(_NUM_ENVS * length, "scalars", length=length)
        large, small = bench.scratch / "large", bench.scratch / "small"
        for path, size in ((large, total), (small, total // 100)):
            ours.write(path, steps, steps.stream(_NUM_ENVS), repeats=size // len(steps))
        expect(len(rs.Dataset(large)) == total, "every step to be stored")

        def opening(name: str, *, cold: bool, draw: bool) -> None:
            measure = functools.partial(_open, large, cold=cold, draw=draw)
            bench.report(name, "ms", bench.alternate([Contender(OURS, measure, "ours")], rounds=5))

        opening(rows[0], cold=False, draw=False)
        opening(rows[2], cold=False, draw=True)
        _sample(bench, rows[4], steps, large, small)
        opening(rows[1], cold=True, draw=False)
        opening(rows[3], cold=True, draw=True)
    for path in bench.scratch.iterdir():
        if path.is_dir():
            shutil.rmtree(path)


def _open(path: Path, *, cold: bool, draw: bool) -> float:
    """Milliseconds to open a dataset and learn its length; with `draw`, until the first batch is there."""
    if cold:
        machine.evict(path)
    start = time.perf_counter()
    data = rs.Dataset(path)
    len(data)
    if draw:
        sampler = rs.Sampler(data, 256)
        sampler.sample()
    return (time.perf_counter() - start) * 1e3


def _sample(bench: Bench, name: str, steps: Steps, large: Path, small: Path) -> None:
    """The large dataset beside a bare gather from its file, and beside the small one."""

    def enter(path: Path) -> tuple[Contender, Contender]:
        for file in machine.files(path):
            limits.read_through(file, file.stat().st_size, direct=False)
        sampler = rs.Sampler(rs.Dataset(path), 256, seed=0)
        for _ in range(bench.size(4000, quick=10)):  # until every page is mapped
            sampler.sample()
        checks.check(sampler.sample(), steps)
        rows = np.memmap(max(machine.files(path), key=lambda file: file.stat().st_size), np.uint8, "r")
        rows[:: limits.PAGE].sum()
        return Contender(OURS, bench.timed(sampler.sample), "ours"), limits.gather(bench, rows, 256, steps.step_bytes)

    ours_large, bare_large, ours_small = bench.alternate([*enter(large), enter(small)[0]])
    bench.report(name, "µs", [ours_large, bare_large, Figure("1% of the data", ours_small.values, "reference")])
