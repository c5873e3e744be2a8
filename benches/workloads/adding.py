"""Adding to a full buffer: one step, and one step of many envs."""

import functools

from benches import limits, ours
from benches.harness import Bench, Contender, Measure
from benches.races import Race
from benches.steps import Steps
from benches.store import NUM_ENVS, Store


def run(bench: Bench) -> None:
    # Episodes are short, so that the slowest peer too adds a whole one in each round.
    rows = bench.size(10**6, quick=10**4)
    steps = functools.cache(lambda: Steps.make(rows, length=bench.size(200, quick=100)))

    def memcpy(num_envs: int) -> list[Contender]:
        width = steps().stored_bytes
        return [limits.memcpy(bench, rows * width, num_envs * width)]

    Race(bench, "add", steps, ours.Sampled).row(
        "add one step",
        256,
        timing=functools.partial(_adding, num_envs=None),
        beside=lambda: memcpy(1),
    )
    Race(bench, "add vector", steps, ours.Vector).row(
        f"add a step of {NUM_ENVS} envs",
        256,
        timing=functools.partial(_adding, num_envs=NUM_ENVS),
        beside=lambda: memcpy(NUM_ENVS),
    )


def _adding(bench: Bench, store: Store, size: int, *, num_envs: int | None) -> Measure:
    stream = [store.prepare(step) for step in store.steps.stream(num_envs)]
    return bench.timed(functools.partial(store.add, stream), per=len(stream))
