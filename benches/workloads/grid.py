"""Sampling at other batch sizes, numbers of rows and spaces, and with a writer at work."""

import functools
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from benches import checks, ours
from benches.harness import Bench, Measure, expect
from benches.races import Race, Timing, adding_then_drawing, drawing
from benches.steps import Kind, Steps
from benches.store import Store
from benches.tables import count

BATCHES = (32, 256, 4096)
WRITER_RATE = 5000
"""Steps a second from the writing process: a rate that every peer can keep up."""


def run(bench: Bench) -> None:
    def sweep(race: Race, name: str, timing: Timing = drawing, *, without: tuple[int, ...] = ()) -> None:
        """`without` are the batch sizes that the sampling group measures."""
        for size in bench.size(BATCHES, quick=BATCHES[:1]):
            if size not in without:
                race.row(name.format(count(size)), size, timing=timing, rounds=7)

    def made(rows: int, kind: Kind) -> Callable[[], Steps]:
        return functools.cache(lambda: Steps.make(rows, kind))

    sizes = bench.size((10**4, 10**6, 10**7), quick=(10**4,))
    for rows in sizes:
        steps, of = made(rows, "vectors"), f"{{}} of {count(rows)}"
        without = BATCHES[1:] if rows == 10**6 else ()
        sweep(Race(bench, "uniform", steps, ours.Sampled), f"vectors, {of}", without=without)
        sweep(Race(bench, "prioritized", steps, ours.Prioritized), f"prioritized, {of}", without=without)
        # No peer: this row shows whether a write makes the next slices dearer as the buffer grows.
        slices = functools.partial(ours.Sampled, sequence_length=checks.SLICE, boundary="inside")
        name = f"slices after each add, 16 × 64 of {count(rows)}"
        if not without:
            Race(bench, "alone", steps, slices, checks.slices).row(name, 16, timing=adding_then_drawing, rounds=7)
    for rows in sizes:
        steps, of = made(rows, "dicts"), f"{{}} of {count(rows)}"
        sweep(Race(bench, "uniform, any space", steps, ours.Sampled), f"dicts, {of}")
    for rows in bench.size((10**4, 10**5), quick=(2000,)):
        steps, of = made(rows, "images"), f"{{}} of {count(rows)}"
        sweep(Race(bench, "uniform, any space", steps, ours.Sampled), f"images, {of}")

    rows = bench.size(10**6, quick=10**4)
    steps, of = made(rows, "vectors"), f"{{}} of {count(rows)}"
    n_step = functools.partial(ours.Sampled, n_step=checks.N_STEP, gamma=checks.GAMMA)
    sweep(Race(bench, "n-step", steps, n_step, checks.n_step), f"3-step, {of}", without=(256,))
    sweep(Race(bench, "add", steps, ours.Sampled), f"after each add, {of}", adding_then_drawing)

    with ExitStack() as writers:
        writer = functools.cache(lambda store: writers.enter_context(_writer(store)))

        def while_written(bench: Bench, store: Store, size: int) -> Measure:
            return functools.partial(writer(store), drawing(bench, store, size))

        sweep(Race(bench, "shared", steps, _Shared), f"a process writes, {of}", while_written)


class _Shared(ours.Sampled):
    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self.source.close()  # gives the env up to the writing process


@contextmanager
def _writer(store: Store) -> Iterator[Callable[[Measure], float]]:
    """Fork a process that adds to the store only while the yielded function runs a measure."""
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()
    process = context.Process(target=_write, args=(store, far), daemon=True)
    process.start()
    far.close()

    def during(measure: Measure) -> float:
        near.send("start")
        near.recv()
        try:
            return measure()
        finally:
            near.send("stop")
            expect(near.recv() > 0, "the writer to add steps")

    try:
        yield during
    finally:
        process.terminate()
        process.join()


def _write(store: Store, pipe: Any) -> None:
    stream = itertools.cycle([[store.prepare(step)] for step in store.steps.stream()])
    while pipe.recv():
        store.add(next(stream))
        pipe.send("started")
        start, added = time.perf_counter(), 1
        while not pipe.poll():
            if added < (time.perf_counter() - start) * WRITER_RATE:
                store.add(next(stream))
                added += 1
        pipe.recv()
        pipe.send(added)
