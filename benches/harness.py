"""Times contenders in alternating rounds, and keeps one failure from stopping the rest."""

import re
import time
import timeit
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from benches import tables
from benches.results import Figure, Results, Role, Row

T = TypeVar("T")

Measure = Callable[[], float]
"""Runs one round and returns its figure."""

OURS = "rollstore"


class WrongOutput(Exception):
    """A contender returned something other than what was stored."""


def expect(condition: object, what: str) -> None:
    """Raise `WrongOutput` unless `condition` holds."""
    if not condition:
        raise WrongOutput(f"expected {what}")


def seconds(call: Callable[[], object]) -> float:
    """The wall time of one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@dataclass
class Contender:
    """A library in one configuration, ready to be measured."""

    name: str
    measure: Measure
    role: Role = "peer"
    config: str = ""


@dataclass
class Bench:
    """The settings and the results of one group's run."""

    scratch: Path
    output: Path
    quick: bool = False
    pattern: str = ""
    peers: str = ""
    results: Results = field(default_factory=Results)

    def size(self, full: T, *, quick: T) -> T:
        """The real size of something, or its toy size under `--quick`."""
        return quick if self.quick else full

    def wants(self, *rows: str) -> bool:
        """Whether any of these rows was asked for."""
        return any(re.search(self.pattern, row, re.IGNORECASE) for row in rows)

    def wants_peer(self, name: str) -> bool:
        return re.search(self.peers, name, re.IGNORECASE) is not None

    @contextmanager
    def attempt(self, what: str, role: Role = "ours") -> Iterator[None]:
        """Record an exception as the reason why `what` has no figure, and go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            reason = f"{what}: `{type(error).__name__}: {' '.join(str(error).split())[:200]}`"
            reasons = self.results.absent if role == "peer" else self.results.failures
            if reason not in reasons:
                reasons.append(reason)
            self.results.save(self.output)

    def timed(self, call: Callable[[], object], *, per: int = 1, length: float = 0.03) -> Measure:
        """Measure microseconds for each of the `per` things that a call does.

        A round lasts about `length` seconds, after a fifth as long to warm the caches again.
        """
        length = self.size(length, quick=length / 10)
        timer = timeit.Timer(call)
        timer.timeit(1)
        calls = 1
        while (taken := timer.timeit(calls)) < length / 4:
            calls *= 2
        calls = max(1, round(calls * length / taken))

        def measure() -> float:
            timer.timeit(calls // 5)
            return timer.timeit(calls) / calls / per * 1e6

        return measure

    def alternate(self, contenders: Sequence[Contender], *, rounds: int = 9) -> list[Figure]:
        """Give each contender one turn a round, in an order that reverses every round."""
        figures = [Figure(each.name, [], each.role, each.config) for each in contenders]
        turns = list(zip(contenders, figures, strict=True))
        rounds = self.size(rounds, quick=min(rounds, 2))
        for done in range(rounds):
            for contender, figure in turns:
                if len(figure.values) == done:
                    with self.attempt(tables.label(figure), contender.role):
                        figure.values.append(contender.measure())
            turns.reverse()
        return [figure for figure in figures if len(figure.values) == rounds]

    def report(
        self,
        name: str,
        unit: str,
        figures: Sequence[Figure],
        *,
        config: str | None = None,
    ) -> None:
        """Add a row. If we ran in several configurations, `config` says whose row it is."""
        others = [figure for figure in figures if figure.role != "ours"]
        for figure in figures:
            if figure.role == "ours" and config in (None, figure.config) and self.wants(name):
                row = Row(name, unit, figure, others)
                print(tables.plain(row), flush=True)
                self.results.rows.append(row)
                self.results.save(self.output)

    def note(self, text: str) -> None:
        """Add a measured remark below the table."""
        print(text, flush=True)
        self.results.notes.append(text)
        self.results.save(self.output)
