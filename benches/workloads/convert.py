"""Converting an OmniSafe npz file, beside reading it with NumPy."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import rollstore as rs
from benches import limits, machine
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.machine import MB
from benches.steps import Steps
from benches.tables import count


def run(bench: Bench) -> None:
    logging.getLogger("rollstore").setLevel(logging.ERROR)
    steps = Steps.make(bench.size(10**6, quick=10**4))
    arrays: dict[str, Any] = {key: steps[key] for key in ("obs", "action", "next_obs")}
    arrays["reward"] = arrays["cost"] = steps["reward"][:, None]
    arrays["done"] = (steps["terminated"] | steps["truncated"])[:, None].astype(np.float32)
    for kind, save in (("plain", np.savez), ("compressed", np.savez_compressed)):
        if bench.wants(name := f"{count(len(steps))} rows of {kind} npz"):
            with bench.attempt(name):
                save(source := bench.scratch / f"{kind}.npz", **arrays)
                _compare(bench, name, source, steps)


def _compare(bench: Bench, name: str, source: Path, steps: Steps) -> None:
    target, raw = bench.scratch / "converted", bench.scratch / "raw"

    def convert() -> float:
        shutil.rmtree(target, ignore_errors=True)
        return 1e3 * seconds(lambda: rs.convert(source, target, done="truncated", progress=False))

    def load() -> float:
        with np.load(source) as file:
            return 1e3 * seconds(lambda: dict(file))

    def write() -> float:
        size = machine.size_of(target)
        return 1e3 * size / MB / limits.append(raw, size, direct=True)

    contenders = [
        Contender(OURS, convert, "ours"),
        Contender("np.load", load, "reference"),
        Contender("writing the result", write, "limit"),
    ]
    figures = bench.alternate(contenders, rounds=3)
    data = rs.Dataset(target)
    for key in ("obs", "action", "reward", "next_obs"):
        expect(np.array_equal(data[key], steps[key]), f"the file's {key}")
    bench.report(name, "ms", figures)
