"""Runs the command line, and makes small datasets whose figures are known."""

import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from gymnasium import spaces

import rollstore as rs
from helpers.rows import Rows
from rollstore.cli import main

OMNISAFE = Path(__file__).parents[1] / "data" / "omnisafe"


def invoke(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], prog_name="rollstore", catch_exceptions=False)


def run(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result


def run_json(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*arguments, "--json").stdout, parse_constant=refuse)


def error_of(*arguments, code=1):
    """The one line of a command that fails."""
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def write(path, episodes, *, space=None, metadata=None, **options):
    """Each episode is (return, length, policy, end), with its cost as a fifth entry if there is one."""
    space = space or spaces.Box(0, 1, (2,), seed=0)
    has_cost = any(len(episode) == 5 for episode in episodes)
    extras = {"cost": ((), np.float64)} if has_cost else None
    with rs.DatasetWriter(path, space, spaces.Discrete(2), extras=extras, metadata=metadata, **options) as writer:
        rows = Rows(writer)
        for total, length, policy, end, *cost in episodes:
            rows.start(0, space.sample(), policy=policy)
            for step in range(length):
                last = step == length - 1
                flags = (last and end == "terminated", last and end == "truncated")
                extras = {"cost": float(cost[0]) if last else 0.0} if has_cost else {}
                rows.step(0, 0, float(total) if last else 0.0, space.sample(), *flags, **extras)
    return path


def write_mixed(path):
    episodes = [
        (-10, 4, 0, "terminated", 0),
        (-20, 6, 0, "truncated", 3),
        (-1, 1, 0, "cut", 0),
        (-30, 2, 1, "terminated", 1),
        (-50, 8, 1, "truncated", 9),
    ]
    return write(path, episodes, metadata={"env": {"id": "Toy-v0"}, "policies": [{"name": "good"}, {"name": "poor"}]})
