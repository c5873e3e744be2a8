"""Writing a dataset, and sampling it when none of it is in the page cache."""

import functools
import mmap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rollstore as rs
from benches import checks, limits, machine, ours
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.machine import GB, MB
from benches.steps import Steps
from benches.store import NUM_ENVS

_ROUNDS = 4


def run(bench: Bench) -> None:
    steps = Steps.make(NUM_ENVS * 1000)
    data, raw = bench.scratch / "data", bench.scratch / "raw"
    _write(bench, steps, data, raw)

    of = f"of {machine.size_of(data) / GB:.1f} GB"
    n_step = {"n_step": checks.N_STEP, "gamma": checks.GAMMA}
    windows: list[tuple[str, int, int, checks.Window, dict[str, Any]]] = [
        ("uniform, 256", 256, 1, checks.single, {}),
        ("3-step, 256", 256, 1, checks.n_step, n_step),
        ("slices, 16 × 64", 16, 3, checks.slices, {"sequence_length": checks.SLICE, "boundary": "inside"}),
    ]
    for title, size, pages, window, options in windows:
        if bench.wants(name := f"cold, {title} {of}"):
            check = functools.partial(checks.check, steps=steps, window=window)
            contenders = [
                Contender(OURS, functools.partial(_cold, data, size, check, options), "ours"),
                limits.random_reads(raw, size, pages=pages),
            ]
            rows = options.get("n_step", options.get("sequence_length", 1)) + 1
            packed = functools.partial(_cold_rows, raw, steps.stored_bytes, size, rows)
            contenders.append(Contender("packed rows in np.memmap, with MADV_WILLNEED", packed))
            if window is checks.single:
                contenders.append(Contender("np.memmap columns", functools.partial(_cold_columns, raw, steps, size)))
            bench.report(name, "ms", bench.alternate(contenders, rounds=9))

    if bench.wants(name := f'cold, a pass with order="blocks" {of}'):
        _blocks(bench, name, steps, data, raw)


def _disk(rate: Callable[..., float]) -> list[Contender]:
    """The disk's sequential rate, by both ways of reaching it. The better one is the limit."""
    return [
        Contender("the disk", functools.partial(rate, direct=direct), "limit", config)
        for direct, config in ((False, "buffered"), (True, "direct"))
    ]


def _write(bench: Bench, steps: Steps, data: Path, raw: Path) -> None:
    """Each round adds to the dataset and to a plain file, which the cold rows then read."""
    share = bench.size(4 * GB, quick=100 * MB) // _ROUNDS
    stream = steps.stream(NUM_ENVS)
    repeats = -(-share // (len(steps) * steps.stored_bytes))

    def write() -> float:
        before = machine.size_of(data)
        taken = seconds(lambda: ours.write(data, steps, stream, repeats=repeats))
        return (machine.size_of(data) - before) / MB / taken

    contenders = [Contender(OURS, write, "ours"), *_disk(functools.partial(limits.append, raw, share // 2))]
    figures = bench.alternate(contenders, rounds=_ROUNDS)
    stored = len(rs.Dataset(data))
    expect(stored == len(figures[0].values) * repeats * len(steps), "every step to be stored")
    bench.report(f"write steps of {NUM_ENVS} envs, and sync", "MB/s", figures)
    bench.note(
        f"A step takes {machine.size_of(data) / stored:.0f} bytes on the disk; "
        f"its values are {steps.stored_bytes + 4} with a float64 reward."
    )


def _cold(path: Path, size: int, check: Callable[[Any], None], options: dict[str, Any]) -> float:
    """Milliseconds a batch, once the sampler has had a few to notice that its data is cold."""
    machine.evict(path)
    before = machine.bytes_read()
    sampler = rs.Sampler(rs.Dataset(path), size, **options)
    for _ in range(5):
        sampler.sample()
    start = time.perf_counter()
    batches = [sampler.sample() for _ in range(40)]
    taken = time.perf_counter() - start
    expect(machine.bytes_read() - before > len(batches) * size * limits.PAGE / 2, "the batches to come from the disk")
    for batch in batches:
        check(batch)
    return taken / len(batches) * 1e3


def _cold_rows(path: Path, width: int, size: int, count: int) -> float:
    """Milliseconds a batch of windows of `count` packed rows, with all pages asked for before any is touched."""
    machine.evict(path)
    whole: Any = np.memmap(path, np.uint8, "r")
    advise, integers, span = whole.base.madvise, np.random.default_rng().integers, count * width
    advise(mmap.MADV_RANDOM)
    windows = np.lib.stride_tricks.sliding_window_view(whole, span)[::width]

    def sample() -> torch.Tensor:
        at = integers(len(windows), size=size)
        for start in (at * width).tolist():
            advise(mmap.MADV_WILLNEED, start - start % limits.PAGE, span + start % limits.PAGE)
        return torch.from_numpy(windows[at])

    for _ in range(5):
        sample()
    return 1e3 * seconds(lambda: [sample() for _ in range(40)]) / 40


def _cold_columns(path: Path, steps: Steps, size: int) -> float:
    """Milliseconds for one batch out of a file that is read as a mapped column for each field."""
    machine.evict(path)
    whole: Any = np.memmap(path, np.uint8, "r")
    whole.base.madvise(mmap.MADV_RANDOM)
    rows = len(whole) // steps.step_bytes
    widths = [column[:1].nbytes for column in steps.columns.values()]
    columns = [part.reshape(rows, -1) for part in np.split(whole, rows * np.cumsum(widths))[:-1]]
    at = np.sort(np.random.default_rng().integers(rows, size=size))
    return 1e3 * seconds(lambda: [torch.from_numpy(column.take(at, 0)) for column in columns])


def _blocks(bench: Bench, name: str, steps: Steps, data: Path, raw: Path) -> None:
    size = machine.size_of(data)

    def one_pass() -> float:
        machine.evict(data)
        before = machine.bytes_read()
        start = time.perf_counter()
        source = rs.Dataset(data)
        seen = total = 0
        for batch in rs.Sampler(source, 4096, order="blocks"):
            numbers = batch["action"].numpy()[:, 0]
            seen += len(numbers)
            total += int(numbers.sum(dtype=np.float64))
        taken = time.perf_counter() - start
        expect(machine.bytes_read() - before > 0.9 * size, "the pass to come from the disk")
        checks.check(batch, steps)
        expect(seen == len(source) and 2 * total == seen * (len(steps) - 1), "each step once in a pass")
        return size / MB / taken

    def read(*, direct: bool) -> float:
        machine.evict(raw)
        return limits.read_through(raw, size // 4, direct=direct)

    figures = bench.alternate([Contender(OURS, one_pass, "ours"), *_disk(read)], rounds=5)
    bench.report(name, "MB/s", figures)

    def episodes(order: Any) -> str:
        sampler = rs.Sampler(rs.Dataset(data), 256, order=order, fields=["episode_id"], seed=0, device=None)
        ids = [sampler.sample()["episode_id"] for _ in range(100)]
        in_one = np.mean([len(np.unique(batch)) for batch in ids])
        return f"{in_one:.0f} different episodes, and 100 batches in a row from {len(np.unique(ids)):,}"

    bench.note(
        f'Mixing: with `order="blocks"` a batch of 256 comes from {episodes("blocks")}. '
        f"With uniform draws it is {episodes('uniform')}. The dataset has {len(rs.Dataset(data).episodes['id']):,}."
    )
