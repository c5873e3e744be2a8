"""The headline rows: each way of sampling, at one size."""

import functools

from benches import checks, ours
from benches.harness import Bench, Contender
from benches.races import Race, adding_then_drawing, drawing
from benches.results import Target
from benches.steps import Steps
from benches.tables import count


def run(bench: Bench) -> None:
    rows = bench.size(10**6, quick=10**4)
    steps = functools.cache(lambda: Steps.make(rows))
    of = f"of {count(rows)}"

    uniform = Race(bench, "uniform", steps, ours.Sampled)
    targets = Target(2), Target(3, ("NumPy",)), Target(2.5, ("rlox",)), Target(12, ("TorchRL",))
    uniform.row(f"uniform, 256 {of}, buffer", 256, *targets)
    uniform.row(
        f"uniform, 256 {of}, dataset",
        256,
        *targets,
        ours=lambda: ours.Sampled(steps(), ours.dataset(bench.scratch / "data", steps())),
    )

    prioritized = Race(bench, "prioritized", steps, ours.Prioritized)
    prioritized.row(f"prioritized, 256 {of}, draw and update", 256, Target(6), Target(10))

    sampled = functools.partial(ours.Sampled, n_step=checks.N_STEP, gamma=checks.GAMMA)
    n_step = Race(bench, "n-step", steps, sampled, checks.n_step)
    n_step.row(
        f"3-step, 256 {of}",
        256,
        Target(12, ("SB3",)),
        Target(1 / 1.5, ("our uniform",)),
        beside=lambda: [
            n_step.gather(256),
            Contender("our uniform", drawing(bench, uniform.ours, 256), "reference"),
        ],
    )

    sampled = functools.partial(ours.Sampled, sequence_length=checks.SLICE)
    slice_targets = Target(20, ("d3rlpy", "TorchRL")), Target(12), Target(20)
    slices = Race(bench, "slices", steps, sampled, checks.slices)
    slices.row(f"slices, 16 × 64 {of}", 16, *slice_targets)
    slices = Race(bench, "slices, adding", steps, sampled, checks.slices)
    name = f"slices, 16 × 64 {of}, after each add"
    slices.row(name, 16, *slice_targets, timing=adding_then_drawing)

    frames = bench.size(10**5, quick=2000)
    sampled = functools.partial(ours.Sampled, frame_stack=checks.STACK)
    stacks = Race(bench, "stacks", lambda: Steps.make(frames, "images"), sampled, checks.stacks)
    stacks.row(f"frame stacks, 32 × 4 of {count(frames)}", 32, Target(1), Target(1.5))
