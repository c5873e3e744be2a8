"""`rollstore convert` and `rollstore export`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import click

import rollstore as rs
from rollstore.cli import options, references, report
from rollstore.cli.messages import echo
from rollstore.formats.registry import READABLE, WRITABLE


@click.command(short_help="Make a dataset from another library's file.")
@click.argument("source")
@click.argument("path", type=options.PATH)
@click.option(
    "--format",
    type=click.Choice(READABLE),
    metavar="FORMAT",
    help=f"One of {', '.join(READABLE)}.  [default: recognised from the content]",
)
@click.option("--done", type=click.Choice(["terminated", "truncated"]), help="What a bare done flag means.")
@click.option("--episode-length", type=options.count, metavar="N", help="The time limit, where episodes are truncated.")
@click.option(
    "--last-row", type=click.Choice(["final", "step"]), help="What a row with is_last is, if the file does not show it."
)
@click.option("--split", metavar="NAME", help="The split to take.  [default: all]")
@click.option("--env", metavar="ENV", help="Take the spaces from this env: a Gymnasium id, or module:function.")
@options.overwrite
@options.encoding
@options.progress
@options.as_json
def convert(source: str, path: Path, env: str | None, as_json: bool, **given: Any) -> None:
    """Make a dataset at PATH from SOURCE: another library's file or folder, or a hosted dataset's name.

    No code in SOURCE is run. What SOURCE does not show is asked for. What was left out is shown, and kept with the
    dataset.

    \b
    rollstore convert hopper-medium-v2.hdf5 data/hopper
    rollstore convert Pendulum-v1_data.npz data/pendulum --done truncated
    """
    if env is not None:
        with rs.Collector(references.env(env), None) as probe:
            given |= {"observation_space": probe.observation_space, "action_space": probe.action_space}
    log, quiet = logging.getLogger("rollstore"), logging.NullHandler()
    log.addHandler(quiet)  # The description has the notes that convert would log.
    try:
        report.print_dataset(rs.convert(source, path, **given), as_json)
    finally:
        log.removeHandler(quiet)


@click.command(short_help="Write a dataset in another library's format.")
@click.argument("source", type=options.PATH)
@click.argument("path", type=options.PATH)
@click.option("--format", type=click.Choice(WRITABLE), metavar="FORMAT", required=True, help=", ".join(WRITABLE) + ".")
@click.option("--action", metavar="FIELD", help="omnisafe, ding, ding-hdf5: an extra to write as the action.")
@click.option("--cost", metavar="FIELD", help="omnisafe: an extra, or terminated, to write as the cost.")
@click.option("--compress", is_flag=True, help="omnisafe, d4rl: compress the arrays.")
@click.option("--dataset-id", metavar="ID", help="minari: the dataset's id.  [default: from PATH]")
@click.option("--data-format", type=click.Choice(["hdf5", "arrow"]), help="minari: its storage.  [default: hdf5]")
@click.option("--episodic", is_flag=True, help="ding: a list for each episode.")
@click.option("--n-step", type=int, metavar="N", help="ding, ding-hdf5: the rewards in a transition.  [default: 1]")
@click.option("--gamma", type=float, help="ding: the discount in value_gamma.  [default: 0.99]")
@click.option("--fps", type=float, help="lerobot: the frame rate.  [default: from the metadata]")
@click.option("--drop-last-step", is_flag=True, help="Leave out the last step of episodes without a final observation.")
@options.overwrite
@options.progress
@options.as_json
def export(source: Path, path: Path, format: Any, overwrite: bool, progress: bool, as_json: bool, **given: Any) -> None:
    """Write the dataset at SOURCE to PATH in another library's format.

    \b
    rollstore export data/hopper hopper.hdf5 --format d4rl
    rollstore export data/hopper ~/.minari/datasets/hopper-v0 --format minari
    """
    data = rs.Dataset(source)
    own = {name: value for name, value in given.items() if value is not None and value is not False}
    written = rs.export(data, path, format, overwrite=overwrite, progress=progress, **own)
    if as_json:
        report.print_json({"path": str(written.absolute()), "format": format})
    else:
        echo(written)
