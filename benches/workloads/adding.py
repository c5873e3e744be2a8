"""Adding to a full buffer: one step, one step of many envs, and a rollout."""

import functools

import numpy as np

from benches import limits, ours
from benches.harness import OURS, Bench, Contender, Measure, expect
from benches.races import Race
from benches.steps import KEYS, Steps
from benches.store import NUM_ENVS, Store

_ROLLOUT_STEPS, _ROLLOUT_ENVS = 600, 4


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
    name = f"extend with {_ROLLOUT_STEPS} steps of {_ROLLOUT_ENVS} envs"
    if bench.wants(name):
        with bench.attempt(name):
            _extending(bench, name, steps())


def _extending(bench: Bench, name: str, steps: Steps) -> None:
    """Each env's part of the rollout is whole episodes, so the same rollout can follow itself."""
    rows = np.arange(_ROLLOUT_STEPS * _ROLLOUT_ENVS).reshape(_ROLLOUT_ENVS, -1).T
    rollout = {key: np.ascontiguousarray(steps[key][rows]) for key in KEYS}
    extended, looped = ours.ring(steps, _ROLLOUT_ENVS), ours.ring(steps, _ROLLOUT_ENVS)

    def loop() -> None:
        add = looped.add
        for obs, action, reward, next_obs, terminated, truncated in zip(*rollout.values(), strict=True):
            add(obs, action, reward, next_obs, terminated, truncated)

    for buffer in (extended, looped):
        buffer.cut()
    contenders = [
        Contender(OURS, bench.timed(lambda: extended.extend(rollout)), "ours"),
        Contender("a Python loop of add", bench.timed(loop), "reference"),
    ]
    figures = bench.alternate(contenders, rounds=21)
    ours_last, looped_last = extended.episode(-1), looped.episode(-1)
    expect(all(np.array_equal(ours_last[key], looped_last[key]) for key in KEYS), "the steps that `add` stores")
    bench.report(name, "µs", figures)


def _adding(bench: Bench, store: Store, size: int, *, num_envs: int | None) -> Measure:
    stream = [store.prepare(step) for step in store.steps.stream(num_envs)]
    return bench.timed(functools.partial(store.add, stream), per=len(stream))
