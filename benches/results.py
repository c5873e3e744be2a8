"""What a run leaves behind: rows of figures, and the file that keeps them."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

FOLDER = Path(__file__).parent / "results"

Role = Literal["ours", "peer", "limit", "reference"]


@dataclass
class Figure:
    """What one contender measured in each round."""

    name: str
    values: list[float]
    role: Role = "peer"
    config: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float | None:
        """Half the interquartile range as a share of the median; None after a single round."""
        if len(self.values) < 2 or not self.median:
            return None
        low, _, high = statistics.quantiles(self.values, n=4, method="inclusive")
        return (high - low) / 2 / self.median


@dataclass
class Row:
    """One workload: our figure, and those that were measured beside it."""

    name: str
    unit: str
    ours: Figure
    others: list[Figure] = field(default_factory=list)

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def lead(self, other: Figure) -> float:
        """How many times as good as `other` we are.

        The machine's speed drifts, so figures from the same rounds are compared round by round.
        """
        if len(other.values) != len(self.ours.values):
            return self._ratio(self.ours.median, other.median)
        return statistics.median(map(self._ratio, self.ours.values, other.values))

    def _ratio(self, ours: float, other: float) -> float:
        better, worse = (ours, other) if self.more_is_better else (other, ours)
        return better / worse if worse else float("inf")

    def ranked(self, *among: str) -> list[Figure]:
        """The best configuration of each contender with one of these names or roles, best first."""
        best: dict[str, Figure] = {}
        for figure in sorted(self.others, key=self.lead):
            if figure.name in among or figure.role in among:
                best.setdefault(figure.name, figure)
        return list(best.values())

    def lead_over(self, *among: str) -> float | None:
        """Our lead over the best of these, or None if none of them ran."""
        ranked = self.ranked(*among)
        return self.lead(ranked[0]) if ranked else None


@dataclass
class Results:
    """Everything that one group reported."""

    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # peers that would not run, and why
    failures: list[str] = field(default_factory=list)  # our own errors and wrong outputs
    seconds: float = 0.0

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        rows = [
            Row(
                row["name"],
                row["unit"],
                Figure(**row["ours"]),
                [Figure(**figure) for figure in row["others"]],
            )
            for row in saved.pop("rows")
        ]
        return cls(rows, **saved)
