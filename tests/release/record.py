"""Pins a release in its folder of `tests/data/rollstore/`. Run it with that release's own build, and only once."""

import contextlib
import json
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from helpers import scenarios
from helpers.scenarios import CASES, ORDERS, Walk, draw, sampler_of


def main(output, scratch):
    data = scenarios.write_dataset(scratch / "data")
    recorded = {"batches": {case: scenarios.batches_of(data, case) for case in CASES}, "states": {}}
    for order in ORDERS:
        sampler = sampler_of(data.select(slice(0, 80)), order)
        draw(sampler, 3)
        recorded["states"][order] = {"state": sampler.state_dict(), "then": draw(sampler, 4)}
    recorded["runs"] = scenarios.runs(scratch)

    with contextlib.suppress(RuntimeError):
        scenarios.complete(output / "half-finished", partial(Walk, fail_after=30), workers=2)
    shutil.copytree(output / "half-finished", scratch / "resumed")
    recorded["resumed"] = scenarios.table_of(scenarios.complete(scratch / "resumed", workers=2, resume=True))

    recorded["signatures"], recorded["flags"] = scenarios.signatures(), scenarios.flags()
    recorded["rollout options"] = scenarios.rollout_options()
    (output / "recorded.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
