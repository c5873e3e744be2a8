"""The samplers' states that release 907b257 saved go on as they did there.

Run as a script with that release's build, this file wrote them.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs

FILE = Path(__file__).parent.parent / "data/rollstore/release-907b257/sampler-states.json"
CASES = {
    "uniform dataset": ("dataset", {"n_step": 2, "gamma": 0.5}),
    "uniform buffer": ("buffer", {}),
    "epoch dataset": ("dataset", {"order": "epoch"}),
    "epoch buffer": ("buffer", {"order": "epoch"}),
    "blocks dataset": ("dataset", {"order": "blocks", "sequence_length": 3, "boundary": "pad"}),
    "prioritized dataset": ("dataset", {"order": rs.Prioritized(0.7, 0.5)}),
    "prioritized buffer": ("buffer", {"order": rs.Prioritized(0.7, 0.5)}),
    "uniform mix": ("mix", {}),
    "prioritized mix": ("mix", {"order": rs.Prioritized()}),
}


def filled_buffer(first):
    """Two envs, whose oldest steps are overwritten."""
    numbers = spaces.Discrete(10_000)
    buffer = rs.ReplayBuffer(48, numbers, numbers, num_envs=2)
    for time in range(30):
        obs = first + time + np.array([0, 100])
        buffer.add(obs, obs, np.ones(2), obs + 1, np.array([time % 7 == 6, time % 11 == 10]), np.zeros(2, bool))
    return buffer


def make_sources(folder):
    buffer = filled_buffer(0)
    data = rs.save(filled_buffer(1000), folder / "data")
    return {"buffer": buffer, "dataset": data, "mix": [(data, 0.25), (buffer, 0.75)]}


def make_sampler(sources, case, seed):
    kind, options = CASES[case]
    return rs.Sampler(sources[kind], 8, device=None, seed=seed, **options)


def draw(sampler, count):
    """Each row's observation and weight, batch by batch. Priorities are updated after each."""
    batches = []
    for _ in range(count):
        batch = sampler.sample()
        weights = batch.get("weight", np.ones(len(batch["obs"])))
        rows = zip(batch["obs"].tolist(), weights.tolist(), strict=True)
        batches.append([[obs, round(weight, 5)] for obs, weight in rows])
        if "weight" in batch:
            sampler.update_priorities(batch["step_id"], batch["obs"] % 13 / 4 + 0.125)
    return batches


@pytest.mark.parametrize("case", CASES)
def test_a_released_state_goes_on(tmp_path, case):
    recorded = json.loads(FILE.read_text())[case]
    sampler = make_sampler(make_sources(tmp_path), case, seed=None)
    sampler.load_state_dict(recorded["state"])
    for batch, expected in zip(draw(sampler, 6), recorded["then"], strict=True):
        if "mix" in case:  # The release gave a mix's rows source by source.
            assert sorted(batch) == sorted(expected)
        else:
            assert batch == expected


def record(folder):
    sources = make_sources(folder)
    recorded = {}
    for case in CASES:
        sampler = make_sampler(sources, case, seed=5)
        draw(sampler, 3)
        recorded[case] = {"state": sampler.state_dict(), "then": draw(sampler, 6)}
    FILE.write_text(json.dumps(recorded))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
