"""`python -m benches`: runs each group in a process of its own and writes up the results."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click

from benches import machine, results, tables
from benches.harness import Bench
from benches.results import Results
from benches.workloads import GROUPS

# Ray runs where it can reach nothing but loopback, sends no statistics, and looks for no other address.
_ISOLATED = [
    *("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"),
    *("env", "RAY_USAGE_STATS_ENABLED=0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"),
]


@click.command(epilog=f"Groups: {', '.join(GROUPS)}.")
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS), metavar="[GROUP]...")
@click.option("-k", "pattern", default="", help="Run the rows whose names match this regex.")
@click.option("--peers", default="", help="Run the peers whose names match this regex.")
@click.option("--quick", is_flag=True, help="Use toy sizes, to see that everything works.")
@click.option("--no-write", is_flag=True, help="Print the figures and leave the docs alone.")
@click.option("--timeout", default=600, show_default=True, help="Seconds that a group may take.")
@click.option(
    "--scratch",
    type=click.Path(file_okay=False, path_type=Path),
    default=results.FOLDER,
    help="A folder on the disk to measure.",
)
@click.option(
    "--lerobot",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="A LeRobot 3.0 dataset for the group pictures, which otherwise renders one.",
)
@click.option("--inside", type=click.Path(path_type=Path), hidden=True)
def main(
    groups: tuple[str, ...],
    pattern: str,
    peers: str,
    quick: bool,
    no_write: bool,
    timeout: int,
    scratch: Path,
    lerobot: str | None,
    inside: Path | None,
) -> None:
    """Measure rollstore beside its peers, and rewrite those groups' part of docs/benchmarks.md.

    With -k, --peers or --quick, the figures are only printed.
    """
    if inside:
        bench = Bench(inside, inside / "results.json", quick, pattern, peers)
        with bench.attempt("the rest of the group"):
            importlib.import_module(f"benches.workloads.{groups[0]}").run(bench)
        return

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a running group is cleaned up
    os.environ |= {"BENCH_LEROBOT": lerobot} if lerobot else {}
    options = ["-k", pattern, "--peers", peers] + ["--quick"] * quick
    finished: dict[str, Results] = {}
    for group in groups or GROUPS:
        click.secho(f"\n== {group}", bold=True)
        finished[group] = _run_apart(group, options, scratch, timeout)
        click.echo(f"== {group} took {finished[group].seconds:.0f} s")
        if not (pattern or peers or quick or no_write):
            _publish(group, finished[group])
    click.echo(f"\nLosses:\n{tables.losses(finished)}\n")
    for group, outcome in finished.items():
        for reason in outcome.absent:
            click.echo(f"Would not run in {group}: {reason}")
    times = ", ".join(f"{group} {outcome.seconds:.0f}" for group, outcome in finished.items())
    click.echo(f"{sum(outcome.seconds for outcome in finished.values()):.0f} s: {times}")
    sys.exit(any(outcome.failures for outcome in finished.values()))


def _run_apart(group: str, options: list[str], scratch: Path, timeout: int) -> Results:
    """Run a group in a new process. Keep its rows, and none of its files, however it ends."""
    start = time.monotonic()
    scratch.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{group}-", dir=scratch.resolve()))
    Results().save(folder / "results.json")
    command = [sys.executable, "-m", "benches", group, *options, "--inside", str(folder)]
    if group == "ray":
        command = _ISOLATED + command
    search = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    # It works in its folder, because MuJoCo leaves a log wherever it runs.
    child = subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": search}, start_new_session=True)
    try:
        status = f"ended with status {child.returncode}" if child.wait(timeout) else ""
    except subprocess.TimeoutExpired:
        status = f"was stopped after {timeout} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        outcome = Results.load(folder / "results.json")
        shutil.rmtree(folder)
        os.sync()  # so that the next group finds the disk idle
    if status:
        outcome.failures.append(f"the group's process {status}")
    outcome.seconds = time.monotonic() - start
    return outcome


def _publish(group: str, outcome: Results) -> None:
    """Rewrite the group's table and its losses, and the chart if the results of all its groups are at hand."""
    from benches import chart

    results.FOLDER.mkdir(exist_ok=True)
    outcome.save(results.FOLDER / f"{group}.json")
    tables.rewrite(tables.PAGE, group, tables.markdown(outcome))
    tables.rewrite(tables.PAGE, "machine", machine.describe())
    tables.rewrite(tables.PAGE, "losses", tables.with_losses(tables.PAGE, group, outcome, GROUPS))
    paths = {name: results.FOLDER / f"{name}.json" for name in GROUPS}
    kept = {name: Results.load(path) for name, path in paths.items() if path.exists()}
    if group in chart.GROUPS and all(name in kept for name in chart.GROUPS):
        picture = tables.PAGE.with_suffix(".png")
        chart.draw([row for name in chart.GROUPS for row in kept[name].rows], picture)
        tables.rewrite(tables.PAGE, "chart", f"![Speed against the fastest peer]({picture.name})")


if __name__ == "__main__":
    main()
