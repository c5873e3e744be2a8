"""Rows as text: for the terminal, and as the tables of `docs/benchmarks.md`."""

import re
from collections.abc import Mapping
from pathlib import Path

from benches.results import Figure, Results, Row, Target

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"

_COLUMNS = ("work", "rollstore", "beside it", "× fastest peer", "of the limit", "target")
_VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def count(value: int) -> str:
    """A round count the way people say it: 256, 10k, 1M."""
    for unit, suffix in ((10**6, "M"), (10**3, "k")):
        if value >= unit and value % unit == 0:
            return f"{value // unit}{suffix}"
    return f"{value:,}"


def label(figure: Figure) -> str:
    return f"{figure.name} ({figure.config})" if figure.config else figure.name


def _measured(figure: Figure, unit: str = "") -> str:
    spread = "" if figure.spread is None else f" ±{figure.spread:.0%}"
    return f"{number(figure.median)} {unit}".strip() + spread


def _goal(row: Row, target: Target) -> str:
    if target.bound is not None:
        side = "at least" if row.more_is_better else "at most"
        return f"{side} {number(target.bound)} {row.unit}"
    roles = {"peer": "the fastest peer", "limit": "the limit"}
    whom = ", ".join(roles.get(name, name) for name in target.against)
    if len(target.against) > 1:
        whom = f"the best of {whom}"
    if target.times < 1 and row.more_is_better:
        return f"{target.times:.0%} of {whom}"
    if target.times < 1:
        return f"within {number(1 / target.times)}× {whom}"
    return f"level with {whom}" if target.times == 1 else f"{number(target.times)}× {whom}"


def _verdict(row: Row, target: Target) -> str:
    text = f"{_goal(row, target)}: {_VERDICTS[row.meets(target)]}"
    lead = None if target.bound is not None else row.lead_over(*target.against)
    if lead is None or list(target.against) in (["peer"], ["limit"]):
        return text
    if target.times >= 1:
        return f"{text} ({number(lead)}×)"
    return f"{text} ({lead:.0%})" if row.more_is_better else f"{text} ({number(1 / lead)}×)"


def _cells(row: Row) -> list[list[str]]:
    """The lines of each of the row's cells."""
    beside = row.ranked("peer") + row.ranked("reference")
    lead = row.lead_over("peer")
    return [
        [row.name],
        [_measured(row.ours, row.unit)],
        [f"{label(figure)} {_measured(figure)}" for figure in beside],
        [] if lead is None else [f"{number(lead)}×" + (" **lost**" if lead < 1 else "")],
        [f"{row.lead(limit):.0%} of {label(limit)} {_measured(limit)}" for limit in row.ranked("limit")[:1]],
        [_verdict(row, target) for target in row.targets],
    ]


def plain(row: Row) -> str:
    """The row for a terminal."""
    (name,), (ours,), *rest = _cells(row)
    lines = [f"    {column}: {'; '.join(cell)}" for column, cell in zip(_COLUMNS[2:], rest, strict=True) if cell]
    return "\n".join([f"{name}: {ours}", *lines]).replace("**", "")


def markdown(results: Results) -> str:
    """A group's table, without its empty columns, and what has to be said below it."""
    rows = [["<br>".join(cell) for cell in _cells(row)] for row in results.rows]
    used = [index for index in range(len(_COLUMNS)) if any(row[index] for row in rows)]
    lines = [_COLUMNS, ["---"] * len(_COLUMNS), *rows] if rows else []
    table = "\n".join(f"| {' | '.join(line[index] for index in used)} |" for line in lines)
    remarks = [
        *results.notes,
        *(f"Would not run: {reason}." for reason in results.absent),
        *(f"**Failed:** {reason}." for reason in results.failures),
    ]
    return "\n\n".join(filter(None, [table, "\n".join(f"- {remark}" for remark in remarks)]))


def score(groups: Mapping[str, Results]) -> str:
    """How many targets are met, and every row that misses one or loses to a peer."""
    rows = [row for results in groups.values() for row in results.rows]
    verdicts = [row.meets(target) for row in rows for target in row.targets]
    lines = [f"{verdicts.count(True)} of {len(verdicts)} targets are met, in {len(rows)} rows.", ""]
    for group, results in groups.items():
        for row in results.rows:
            said = []
            for verdict, word in ((False, "missed"), (None, "did not measure")):
                if goals := [f'"{_goal(row, target)}"' for target in row.targets if row.meets(target) is verdict]:
                    said.append(f"{word} {', '.join(goals)}")
            if (lead := row.lead_over("peer")) is not None and lead < 1:
                said.append(f"lost to {row.ranked('peer')[0].name} ({number(lead)}×)")
            if said:
                lines.append(f"- {group}, {row.name}: {'; '.join(said)}.")
        lines += [f"- {group} failed: {reason}." for reason in results.failures]
    return "\n".join(lines).strip()


def rewrite(page: Path, section: str, text: str) -> None:
    """Replace what stands between the page's `<!-- section -->` and `<!-- /section -->`."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    between = re.compile(f"{start}.*?{end}", re.DOTALL)
    old = page.read_text(encoding="utf-8")
    page.write_text(between.sub(lambda _: f"{start}\n\n{text}\n\n{end}", old), encoding="utf-8")
