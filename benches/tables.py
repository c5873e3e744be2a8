"""Rows as text: for the terminal, and as the tables of `docs/benchmarks.md`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benches.results import Figure, Results, Row

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"

_COLUMNS = ("work", "rollstore", "of the limit", "beside it", "ratio")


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


def _cells(row: Row) -> list[list[str]]:
    """The lines of each of the row's cells."""
    peers, references = row.ranked("peer"), row.ranked("reference")
    return [
        [row.name],
        [_measured(row.ours, row.unit)],
        [f"{row.lead(limit):.0%} of {label(limit)} {_measured(limit)}" for limit in row.ranked("limit")[:1]],
        [f"{label(figure)} {_measured(figure)}" for figure in peers + references],
        [
            f"{number(row.lead(other))}× {other.name}" + " **lost**" * (row.lead(other) < 1 and other.role == "peer")
            for other in peers[:1] + references
        ],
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


def losses(groups: Mapping[str, Results]) -> str:
    """Every row in which a peer is faster, and every failure."""
    lines = []
    for group, results in groups.items():
        for row in results.rows:
            if (lead := row.lead_over("peer")) is not None and lead < 1:
                lines.append(f"- {group}, {row.name}: {number(lead)}× {label(row.ranked('peer')[0])}.")
        lines += [f"- {group} failed: {reason}." for reason in results.failures]
    return "\n".join(lines) or "None."


def with_losses(page: Path, group: str, results: Results, order: Sequence[str]) -> str:
    """The page's list of losses, with one group's lines replaced."""
    text = page.read_text(encoding="utf-8")
    listed = text.partition("<!-- losses -->")[2].partition("<!-- /losses -->")[0]
    lines = []
    for name in order:
        source = losses({group: results}) if name == group else listed
        lines += [line for line in source.splitlines() if line.startswith((f"- {name}, ", f"- {name} failed: "))]
    return "\n".join(lines) or "None."


def rewrite(page: Path, section: str, text: str) -> None:
    """Replace what stands between the page's `<!-- section -->` and `<!-- /section -->`."""
    start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
    between = re.compile(f"{start}.*?{end}", re.DOTALL)
    old = page.read_text(encoding="utf-8")
    page.write_text(between.sub(lambda _: f"{start}\n\n{text}\n\n{end}", old), encoding="utf-8")
