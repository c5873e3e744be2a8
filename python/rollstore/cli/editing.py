"""`rollstore filter` and `rollstore merge`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import rollstore as rs
from rollstore.cli import episodes, options, report
from rollstore.storage.access import schema_of

_saving = options.together(
    click.option("--extras", multiple=True, metavar="NAME", help="Keep only this extra, such as cost. Repeatable."),
    click.option("--no-extras", is_flag=True, help="Keep no extras."),
    options.overwrite,
    click.option("--compress/--no-compress", default=None, help="Compress large fields.  [default: as the source]"),
    options.progress,
    options.as_json,
)
_SAVING = ("extras", "no_extras", "overwrite", "compress", "progress", "as_json")
_BY_TOTALS = ("min_return", "max_return", "min_cost", "max_cost", "best")


@click.command(short_help="Copy the episodes that meet some conditions.")
@click.argument("source", type=options.PATH)
@click.argument("path", type=options.PATH)
@click.option("--min-return", type=float, metavar="X", help="Keep returns of at least X.")
@click.option("--max-return", type=float, metavar="X", help="Keep returns of at most X.")
@click.option("--min-cost", type=float, metavar="X", help="Keep episodes that cost at least X.")
@click.option("--max-cost", type=float, metavar="X", help="Keep episodes that cost at most X.")
@click.option("--min-length", type=options.count, metavar="N", help="Keep episodes of at least N steps.")
@click.option("--max-length", type=options.count, metavar="N", help="Keep episodes of at most N steps.")
@click.option("--policy", multiple=True, metavar="POLICY", help="Keep this policy, by number or name. Repeatable.")
@click.option(
    "--best",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="FRACTION",
    help="Of the episodes that meet the other conditions, keep this fraction with the highest returns, rounded up.",
)
@click.option(
    "--fragments/--no-fragments",
    default=None,
    help="Consider episodes that are cut or of unknown start.  [default: unless return or cost decides]",
)
@_saving
def filter(source: Path, path: Path, **given: Any) -> None:
    """Copy the episodes of SOURCE that meet all the conditions into a new dataset at PATH.

    \b
    rollstore filter data/mixed data/top --best 0.1
    rollstore filter data/mixed data/safe --max-cost 25 --min-return 10
    """
    saving = {name: given.pop(name) for name in _SAVING}
    conditions = {name: value for name, value in given.items() if value not in (None, ())}
    if not conditions:
        raise click.UsageError("expected a condition, such as --min-return, --max-cost, --policy or --best")
    data = rs.Dataset(source)
    positions, note = _choose(data, conditions)
    view = data.select(positions)
    view.metadata["filter"] = conditions | ({"policy": list(given["policy"])} if given["policy"] else {})
    _save([view], path, **saving)
    if note:
        click.echo(f"note: {note}", err=True)


def _choose(data: rs.Dataset, conditions: Mapping[str, Any]) -> tuple[NDArray[np.intp], str]:
    """The positions of the episodes that meet the conditions, and a note on fragments that the user may miss."""
    table = data.episodes
    keep = np.ones(len(table["id"]), bool)
    for name, bound in conditions.items():
        side, _, key = name.partition("_")
        if side in ("min", "max"):
            if key not in table:
                raise ValueError(f"--{side}-{key}: {data.path} stores no {key}")
            keep &= table[key] >= bound if side == "min" else table[key] <= bound
    if "policy" in conditions:
        keep &= np.isin(table["policy"], _policy_numbers(data, conditions["policy"]))

    # A fragment's sums are partial: where rewards are negative, the shortest would count as the best.
    note = ""
    if not conditions.get("fragments", conditions.keys().isdisjoint(_BY_TOTALS)):
        whole = episodes.whole(table)
        if (left_out := int((keep & ~whole).sum())) and "fragments" not in conditions:
            note = f"fragments (cut, or of unknown start) left out: {left_out:,}; --fragments would consider them"
        keep &= whole
    if not keep.any():
        raise ValueError(f"none of the {len(keep):,} episodes meets the conditions{note and '; '}{note}")

    positions = np.flatnonzero(keep)
    # Rounded first, because 0.07 * 100 is a little more than 7.
    count = max(1, math.ceil(round(conditions.get("best", 1) * len(positions), 6)))
    return np.sort(positions[np.argsort(-table["return"][positions], kind="stable")[:count]]), note


def _policy_numbers(data: rs.Dataset, wanted: Sequence[str]) -> list[int]:
    names, numbers = episodes.policy_names(data), []
    for text in wanted:
        found = [n for n in names if str(n) == text] or [n for n, name in names.items() if name == text]
        if not found:
            known = ", ".join(f"{number} ({name})" for number, name in names.items())
            raise ValueError(f"--policy: expected one of {known}, got {text!r}")
        numbers += found
    return numbers


@click.command(short_help="Join several datasets into a new one.")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=options.PATH)
@click.argument("path", type=options.PATH)
@_saving
def merge(sources: Sequence[Path], path: Path, **saving: Any) -> None:
    """Copy the episodes of each SOURCE, in order, into a new dataset at PATH.

    The sources must have the same spaces, and the same extras among those kept. Their policies stay apart.

    \b
    rollstore merge data/seed-0 data/seed-1 data/both
    rollstore merge data/expert data/random data/mixed --extras cost
    """
    datasets = [rs.Dataset(source) for source in sources]
    names = [set(schema_of(data).extras) for data in datasets]
    common, every = set.intersection(*names), set.union(*names)
    if common != every and not (saving["extras"] or saving["no_extras"]):
        cure = " ".join(f"--extras {name}" for name in sorted(common)) or "--no-extras"
        raise ValueError(f"only some sources store {', '.join(sorted(every - common))}; {cure} keeps what all have")
    _save(datasets, path, **saving)


def _save(
    sources: list[rs.Dataset], path: Path, *, extras: Sequence[str], no_extras: bool, as_json: bool, **given: Any
) -> None:
    if extras and no_extras:
        raise click.UsageError("expected --extras or --no-extras, got both")
    report.print_dataset(rs.save(sources, path, extras=[] if no_extras else list(extras) or None, **given), as_json)
