"""`rollstore info`, `rollstore plot`, `rollstore view` and `rollstore verify`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import rollstore as rs
from rollstore.cli import options, report
from rollstore.cli.messages import echo
from rollstore.extras import require
from rollstore.storage.access import stored_bytes
from rollstore.storage.folder import local_path

_episode = click.option("--episode", type=options.count, metavar="ID", help="The episode's id.  [default: the first]")


@click.command(short_help="Show a dataset's spaces, size, provenance and returns.")
@click.argument("path", type=options.PATH)
@options.as_json
def info(path: Path, as_json: bool) -> None:
    """Show the spaces, size and provenance of the dataset at PATH, and a table per policy.

    Return, cost and length are means over whole episodes. It works on a dataset that is still being written.
    """
    report.print_dataset(rs.Dataset(path), as_json)


@click.command(short_help="Draw a dataset's returns, lengths, costs and frames.")
@click.argument("source", type=options.PATH)
@click.argument("path", type=options.PATH, required=False)
@click.option("--title", help="The heading.  [default: the env's id]")
@click.option("--frames", type=click.IntRange(0, 32), default=8, metavar="N", help="Frames in a strip.  [default: 8]")
@click.option("--dpi", type=click.IntRange(20, 600), default=150, metavar="N", help="Pixels an inch.  [default: 150]")
@_episode
def plot(source: Path, path: Path | None, title: str | None, frames: int, dpi: int, episode: int | None) -> None:
    """Draw the dataset at SOURCE into the picture PATH, a .png, .svg or .pdf. By default it is <dataset's name>.png.

    It shows each policy's returns and lengths, return against cost if a cost is stored, and frames of each policy's
    median episode if observations are images. It needs the extra rollstore[plot].

    If PATH is an .mp4, it is a video of one episode's cameras, side by side. That needs rollstore[video].
    """
    data = rs.Dataset(source)
    path = path or Path(f"{data.path.name}.png")
    if path.suffix.lower() == ".mp4":
        from rollstore.cli import playback

        playback.write_video(data, episode, local_path(path))
        echo(path.expanduser())
        return
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError(f"expected PATH to end in .png, .svg or .pdf, or in .mp4 for a video, got {path}")
    if episode is not None:
        raise click.UsageError(f"--episode is for a video: expected PATH to end in .mp4, got {path}")
    require("matplotlib", "plot")
    from rollstore.cli import figure

    figure.save(data, local_path(path), title=title, frames=frames, dpi=dpi)
    echo(path.expanduser())


@click.command(short_help="Show an episode's cameras, curves and text in Rerun.")
@click.argument("source", type=options.PATH)
@_episode
@click.option("--save", type=options.PATH, metavar="FILE", help="Write an .rrd file, and open no window.")
def view(source: Path, episode: int | None, save: Path | None) -> None:
    """Show one episode of the dataset at SOURCE on a timeline in Rerun. It needs the extra rollstore[view]."""
    from rollstore.cli import playback

    if save is not None and save.suffix.lower() != ".rrd":
        raise click.UsageError(f"expected --save to end in .rrd, got {save}")
    playback.show(rs.Dataset(source), episode, save and local_path(save))
    if save is not None:
        echo(save)


@click.command(short_help="Check every byte of some datasets.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@options.progress
@options.as_json
def verify(paths: Sequence[Path], progress: bool, as_json: bool) -> None:
    """Check every byte of each dataset against its checksums. The exit code is 1 if any is damaged."""
    results = []
    for path in paths:
        results.append(result := _verify(path, progress))
        if not result["ok"]:
            echo(f"error: {result['error']}", err=True)
        elif not as_json:
            echo(f"{path}: ok, {result['steps']:,} steps")
    intact = all(result["ok"] for result in results)
    if as_json:
        report.print_json({"ok": intact, "datasets": results})
    click.get_current_context().exit(0 if intact else 1)


def _verify(path: Path, progress: bool) -> dict[str, Any]:
    from rollstore.progress import progress_bar

    try:
        data = rs.Dataset(path)
        with progress_bar("verify", stored_bytes(data), progress, unit="B") as bar:
            data.verify(progress=lambda checked, total: bar.update(checked - bar.n))
    except (rs.FormatError, OSError) as error:
        text = " ".join(str(error).split())
        if ids := dict.fromkeys(re.findall(r"episode (\d+) \(segment", text)):
            text += f". To keep the others: rollstore filter SOURCE PATH --drop-episode {','.join(ids)}"
        return {"path": str(path), "ok": False, "error": text if path.name in text else f"{path}: {text}"}
    return {"path": str(path), "ok": True, "steps": len(data)}
