"""Beside the real Accelerate and Lightning, on two ranks, an epoch has each step once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rollstore as rs
from helpers.counting import long_buffer
from helpers.optional import need
from helpers.systems import linux_only

pytestmark = linux_only
STEPS = 116
LOADERS = [
    "accelerate",
    "accelerate, own seeds",
    "accelerate, after a look",
    "accelerate, workers",
    "accelerate, wrapped",
    "accelerate, not prepared",
    "accelerate, resumed",
    "accelerate, resumed in workers",
    "accelerate, sharded",
    "lightning",
    "lightning, validation",
    "lightning, no loader",
    "lightning, no loader, validation",
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    need("accelerate"), need("lightning")
    folder = tmp_path_factory.mktemp("frameworks")
    rs.save(long_buffer(STEPS), folder / "data")
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here.parent), *sys.path])}
    subprocess.run([sys.executable, here / "framework_ranks.py", folder], env=environment, cwd=folder, check=True)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_an_epoch_has_each_step_once(ranks):
    for name in LOADERS:
        assert ranks[0][name], name
        for one, other in zip(ranks[0][name], ranks[1][name], strict=True):
            assert sorted(obs for batch in one + other for obs in batch) == list(range(STEPS)), name
            assert len(one) == len(other) == 6, name
    assert ranks[0]["length"] == ranks[1]["length"] == 6
    assert ranks[0]["accelerate"][0] != ranks[0]["accelerate"][1]


def test_what_accelerate_would_get_wrong_is_refused(ranks):
    for found in ranks:
        assert "distributed=False" in found["buffer"]
        assert "distributed=False" in found["sharded"]
        assert "update_priorities" in found["priorities"]
