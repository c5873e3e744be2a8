"""The headline rows: each way of sampling, from one million steps."""

import functools
from collections.abc import Callable

from benches import checks, ours
from benches.harness import Bench
from benches.races import Race, adding_then_drawing
from benches.steps import Steps
from benches.store import Store
from benches.tables import count


def run(bench: Bench) -> None:
    rows = bench.size(10**6, quick=10**4)
    steps = functools.cache(lambda: Steps.make(rows))
    of = f"of {count(rows)}"
    ring = functools.cache(lambda envs: ours.ring(steps(), envs))

    def buffers(kind: Callable[..., Store]) -> dict[str, Callable[[], Store]]:
        made = functools.cache(lambda envs: kind(steps(), ring(envs)))
        counts = bench.size((1, 4, 64, 4096), quick=(1, 100))
        return {f", buffer of {envs:,} env{'s' * (envs > 1)}": functools.partial(made, envs) for envs in counts}

    dataset = functools.cache(lambda: ours.Sampled(steps(), ours.dataset(bench.scratch / "data", steps())))
    for job, kind, others in (("uniform", ours.Sampled, {", dataset": dataset}), ("prioritized", ours.Prioritized, {})):
        race, stores = Race(bench, job, steps, kind), buffers(kind) | others
        for size in (256, 4096):
            race.row(f"{job}, {size:,} {of}", size, ours=stores)

    sampled = functools.partial(ours.Sampled, n_step=checks.N_STEP, gamma=checks.GAMMA)
    Race(bench, "n-step", steps, sampled, checks.n_step).row(f"3-step, 256 {of}", 256)

    sampled = functools.partial(ours.Sampled, sequence_length=checks.SLICE, boundary="inside")
    Race(bench, "slices", steps, sampled, checks.slices).row(f"slices, 16 × 64 {of}", 16)
    slices = Race(bench, "slices, adding", steps, sampled, checks.slices)
    slices.row(f"slices, 16 × 64 {of}, after each add", 16, timing=adding_then_drawing)

    frames = bench.size(10**5, quick=2000)
    sampled = functools.partial(ours.Sampled, frame_stack=checks.STACK)
    stacks = Race(bench, "stacks", lambda: Steps.make(frames, "images"), sampled, checks.stacks)
    stacks.row(f"frame stacks, 32 × 4 of {count(frames)}", 32)
