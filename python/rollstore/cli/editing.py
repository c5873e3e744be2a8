"""`rollstore filter` and `rollstore merge`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import rollstore as rs
from rollstore.cli import options, report
from rollstore.cli.conditions import choose, id_ranges
from rollstore.cli.messages import echo
from rollstore.storage.access import schema_of

_saving = options.together(
    click.option("--extras", multiple=True, metavar="NAME", help="Keep only this extra, such as cost. Repeatable."),
    click.option("--no-extras", is_flag=True, help="Keep no extras."),
    click.option("--annotations", multiple=True, metavar="NAME", help="Keep only this annotation. Repeatable."),
    click.option("--no-annotations", is_flag=True, help="Keep no annotations."),
    options.overwrite,
    click.option("--compress/--no-compress", default=None, help="Compress large fields.  [default: as the source]"),
    options.picture_codecs,
    options.progress,
    options.as_json,
)
_SAVING = ("extras", "no_extras", "annotations", "no_annotations", "overwrite", "compress", "progress", "as_json")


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
@click.option("--episode", type=id_ranges, multiple=True, metavar="IDS", help="Keep these ids, as in 3,10-20.")
@click.option("--drop-episode", type=id_ranges, multiple=True, metavar="IDS", help="Leave these ids out.")
@click.option("--where", multiple=True, metavar="TEST", help="Keep those that pass, as in success or 'task>=3'.")
@click.option("--drop-where", multiple=True, metavar="TEST", help="Leave out those that pass, as in end=cut.")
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
    rollstore filter data/demos data/good --where success --drop-episode 17
    """
    saving = {name: given.pop(name) for name in _SAVING}
    conditions = {name: value for name, value in given.items() if value not in (None, ())}
    if not conditions:
        raise click.UsageError("expected a condition, such as --min-return, --max-cost, --policy or --best")
    data = rs.Dataset(source)
    positions, note = choose(data, conditions)
    view = data.select(positions)
    view.metadata["filter"] = {
        name: list(value) if type(value) is tuple else value for name, value in conditions.items()
    }
    _save([view], path, **saving)
    if note:
        echo(f"note: {note}", err=True)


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
    names = [set(schema.extras) - set(schema.annotations) for schema in map(schema_of, datasets)]
    common, every = set.intersection(*names), set.union(*names)
    if common != every and not (saving["extras"] or saving["no_extras"]):
        cure = " ".join(f"--extras {name}" for name in sorted(common)) or "--no-extras"
        raise ValueError(f"only some sources store {', '.join(sorted(every - common))}; {cure} keeps what all have")
    _save(datasets, path, **saving)


def _save(sources: list[rs.Dataset], path: Path, *, as_json: bool, **given: Any) -> None:
    for kind in ("extras", "annotations"):
        named, wants_none = list(given.pop(kind)), given.pop(f"no_{kind}")
        if named and wants_none:
            raise click.UsageError(f"expected --{kind} or --no-{kind}, got both")
        if named or wants_none:
            given[kind] = named
    report.print_dataset(rs.save(sources, path, **given), as_json)
