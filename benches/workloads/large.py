"""One dataset that is larger than the machine's memory, written and sampled."""

import shutil
import time

import numpy as np
import psutil

import rollstore as rs
from benches import checks, limits, machine, ours
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.machine import GB, MB
from benches.results import Figure
from benches.steps import KEYS, Steps
from benches.store import NUM_ENVS


def run(bench: Bench) -> None:
    wanted = bench.size(30 * GB, quick=50 * MB)
    if not bench.wants("write", "uniform", "memory"):
        return
    if shutil.disk_usage(bench.scratch).free < 1.2 * wanted:
        bench.note(f"Not run: the disk has no room for {wanted / GB:.0f} GB.")
        return
    steps = Steps.make(NUM_ENVS * 1000)
    stream = steps.stream(NUM_ENVS)
    path = bench.scratch / "data"
    ours.write(path, steps, stream)
    repeats = wanted // machine.size_of(path)

    with machine.memory_readings() as readings:
        taken = seconds(lambda: ours.write(path, steps, stream, repeats=repeats))
        data = rs.Dataset(path)
        expect(len(data) == (repeats + 1) * len(steps), "every step to be stored")
        size = machine.size_of(path)
        title = f"{size / GB:.0f} GB"
        bench.report(f"write {title}, and sync", "MB/s", [Figure(OURS, [size / MB / taken], "ours")])

        sampler = rs.Sampler(data, 256, fields=[*KEYS, "episode_id"], seed=0)
        drawn = []

        def sample() -> float:
            start = time.perf_counter()
            batches = [sampler.sample() for _ in range(40)]
            taken = time.perf_counter() - start
            for batch in batches:
                checks.check(batch, steps)
                drawn.append(batch["episode_id"].numpy())
            return taken / len(batches) * 1e3

        largest = max(machine.files(path), key=lambda file: file.stat().st_size)
        figures = bench.alternate([Contender(OURS, sample, "ours"), limits.random_reads(largest, 256)], rounds=5)
        regions, _ = np.histogram(drawn, 20, (0, data.episodes["id"].max()))
        expect(regions.min() > 0.8 * regions.mean(), "draws from all over the dataset")
        bench.report(f"uniform, 256 of {title}, as cached as writing left it", "ms", figures)

        blocks = rs.Sampler(data, 4096, order="blocks", seed=0)
        for _ in range(bench.size(2000, quick=20)):
            batch = blocks.sample()
        checks.check(batch, steps)

    peak = Figure(OURS, [(max(readings) - readings[0]) / MB], "ours")
    bench.report("peak anonymous memory: writing, uniform and blocks", "MB", [peak])
    bench.note(f"The dataset has {len(data):,} steps. The machine has {psutil.virtual_memory().total / GB:.0f} GB.")
