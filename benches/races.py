"""Races of our store against the peers', each checked before and after it is timed."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch

from benches import checks, limits, peers
from benches.harness import OURS, Bench, Contender, Measure, expect
from benches.results import Role
from benches.steps import Steps
from benches.store import Store

Timing = Callable[[Bench, Store, int], Measure]
"""How a store is timed, at a batch size."""


def drawing(bench: Bench, store: Store, size: int) -> Measure:
    """Draw batch after batch."""
    return bench.timed(functools.partial(store.sample, size))


def adding_then_drawing(bench: Bench, store: Store, size: int) -> Measure:
    """Add one step before each draw, as an online learner does."""
    stream = itertools.cycle([[store.prepare(step)] for step in store.steps.stream()])

    def call() -> None:
        store.add(next(stream))
        store.sample(size)

    return bench.timed(call)


def _on_threads(measure: Measure, count: int) -> Measure:
    def threaded() -> float:
        torch.set_num_threads(count)
        try:
            return measure()
        finally:
            torch.set_num_threads(1)
            time.sleep(0.01 * (count > 1))  # until its idle threads have stopped spinning

    return threaded


class Race:
    """Our store and the peers' for one job. They are filled when a row first needs them."""

    def __init__(
        self,
        bench: Bench,
        job: str,
        steps: Callable[[], Steps],
        ours: Callable[[Steps], Store],
        window: checks.Window = checks.single,
    ) -> None:
        self.bench, self.job, self.window = bench, job, window
        self._steps, self._ours = steps, ours
        torch.set_num_threads(1)

    @functools.cached_property
    def steps(self) -> Steps:
        return self._steps()

    @functools.cached_property
    def ours(self) -> Store:
        return self._ours(self.steps)

    @functools.cached_property
    def peers(self) -> list[tuple[str, Store]]:
        # Peers share the steps' memory. Those that are written to get a copy, to keep the original.
        written = "add" in self.job or self.job == "shared"
        steps = self.steps.copy if written else lambda: self.steps
        return list(peers.build(self.bench, self.job, steps))

    @functools.cached_property
    def _memory(self) -> np.typing.NDArray[np.uint8]:
        return np.ones(len(self.steps) * self.steps.stored_bytes, np.uint8)

    def gather(self, size: int) -> Contender:
        """The limit: copying a batch's bytes out of as much memory as the steps need."""
        if self.window is checks.stacks:
            frame = self.steps["obs"][0].nbytes
            return limits.gather(self.bench, self._memory, 2 * size, checks.STACK * frame, shift=frame)
        width = self.steps.step_bytes * (checks.SLICE if self.window is checks.slices else 1)
        return limits.gather(self.bench, self._memory, size, width)

    def row(
        self,
        name: str,
        size: int,
        *,
        timing: Timing = drawing,
        ours: Mapping[str, Callable[[], Store]] | None = None,
        beside: Callable[[], list[Contender]] | None = None,
        rounds: int = 21,
    ) -> None:
        """Measure and report one row, or one for each of `ours`, whose keys end the name. `beside` replaces the limit.

        The peers are measured once, so that no work has two figures to choose from.
        """
        bench = self.bench
        makers = {end: make for end, make in (ours or {"": lambda: self.ours}).items() if bench.wants(name + end)}
        if not makers:
            return
        with bench.attempt(name):
            stores = {end: make() for end, make in makers.items()}
            contenders = [replace(self._enter(OURS, s, size, timing, "ours"), config=end) for end, s in stores.items()]
            for peer, theirs in self.peers:
                with bench.attempt(f"{peer} ({self.job})", "peer"):
                    contenders.append(self._enter(peer, theirs, size, timing, "peer"))
            contenders += beside() if beside else [self.gather(size)]
            figures = bench.alternate(contenders, rounds=rounds)
            for end, store in stores.items():
                self._check(store, size, strict=True)
                bench.report(name + end, "µs", figures, config=end)

    def _enter(self, name: str, store: Store, size: int, timing: Timing, role: Role) -> Contender:
        measure = timing(self.bench, store, size)
        if store.threaded:
            measure = min((_on_threads(measure, count) for count in {1, os.cpu_count() or 1}), key=lambda run: run())
        self._check(store, size, strict=role == "ours")
        return Contender(name, measure, role, store.config)

    def _check(self, store: Store, size: int, *, strict: bool) -> None:
        """Check one batch of a peer's, and enough of ours to meet the ends of episodes."""
        for _ in range(max(1, 2048 // size) if strict else 1):
            batch = store.sample(size)
            expect(len(batch["action"]) == size, f"a batch of {size}")
            checks.check(batch, self.steps, self.window, strict=strict)
