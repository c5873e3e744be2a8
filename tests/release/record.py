"""Writes a folder like `tests/data/rollstore/release-0fd1771`. Run it with a release's own build, and only once."""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import rollstore as rs
from helpers import scenarios
from helpers.scenarios import ORDERS, WINDOWS, Walk, draw, sampler_of
from rollstore import policies


def main(output, scratch):
    data = scenarios.write_dataset(scratch / "data")
    recorded = {"batches": {}, "states": {}}
    for order in ORDERS:
        for window in WINDOWS:
            recorded["batches"][f"{order} {window}"] = draw(sampler_of(data, order, window), 8)
        sampler = sampler_of(data.select(slice(0, 80)), order)
        draw(sampler, 3)
        recorded["states"][order] = {"state": sampler.state_dict(), "then": draw(sampler, 4)}
    for order in ("uniform", "prioritized"):
        recorded["batches"][f"{order} mix"] = draw(sampler_of(scenarios.mix_of(data), order), 8)
    recorded["runs"] = scenarios.runs(scratch)

    with contextlib.suppress(RuntimeError):
        scenarios.complete(output / "half-finished", partial(Walk, fail_after=30), workers=2)
    shutil.copytree(output / "half-finished", scratch / "resumed")
    recorded["resumed"] = scenarios.table_of(scenarios.complete(scratch / "resumed", workers=2, resume=True))

    stats = rs.evaluate(Walk, scenarios.by_observation, episodes=6, num_envs=2, seed=1, info=["t"])
    noises = (
        policies.GaussianNoise([0.1, 0.2]),
        policies.OrnsteinUhlenbeckNoise(0.3, theta=0.1),
        policies.EpsilonGreedy(0.25),
    )
    things = {"stats": stats, "summary": stats.summary(), "order": ORDERS["prioritized"], "noises": noises}
    (output / "objects.pkl").write_bytes(pickle.dumps(things, 4))
    recorded["stats"] = scenarios.table_of(stats) | {"text": str(stats), "steps": stats.steps}

    # A pickled dataset holds its path. A relative one lets the test put the folder anywhere.
    view = rs.Dataset(output / "half-finished").select([1, 2, 4, 5])
    sampler = rs.Sampler(view, 8, order=ORDERS["prioritized"], n_step=2, gamma=0.5, seed=2, device=None)
    draw(sampler, 2)
    view.path = Path("half-finished")
    (output / "sampler.pkl").write_bytes(pickle.dumps(sampler, 4))
    recorded["unpickled"] = draw(sampler, 3)

    recorded["signatures"], recorded["flags"] = scenarios.signatures(), scenarios.flags()
    (output / "recorded.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Path(sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
