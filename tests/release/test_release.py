"""What release 0fd1771 gave, a program gets today too."""

import json
import shutil
from pathlib import Path

import pytest

import rollstore as rs
from helpers import scenarios
from helpers.scenarios import ORDERS, draw, sampler_of

FOLDER = Path(__file__).parent.parent / "data/rollstore/release-0fd1771"
RECORDED = json.loads((FOLDER / "recorded.json").read_text())
KEYWORD_KINDS = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")

pytestmark = pytest.mark.filterwarnings("ignore:.*too short")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenarios.write_dataset(tmp_path_factory.mktemp("release") / "data")


@pytest.mark.parametrize("case", RECORDED["batches"])
def test_seeded_batches(data, case):
    order, window = case.split()
    sampler = sampler_of(scenarios.mix_of(data), order) if window == "mix" else sampler_of(data, order, window)
    assert draw(sampler, 8) == RECORDED["batches"][case]


@pytest.mark.parametrize("order", ORDERS)
def test_a_saved_state_goes_on(data, order):
    sampler = sampler_of(data.select(slice(0, 80)), order)
    sampler.load_state_dict(RECORDED["states"][order]["state"])
    assert draw(sampler, 4) == RECORDED["states"][order]["then"]


def test_episode_seeds_and_random_actions(tmp_path):
    assert scenarios.runs(tmp_path) == RECORDED["runs"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_half_finished_collect_resumes(tmp_path, workers):
    path = shutil.copytree(FOLDER / "half-finished", tmp_path / "data")
    assert 0 < len(rs.Dataset(path)) < 200
    data = scenarios.complete(path, workers=workers, resume=True)
    data.verify()
    assert scenarios.table_of(data) == RECORDED["resumed"]


def test_every_call_that_was_valid_still_is():
    today = scenarios.signatures()
    # The manual shows these names only at the top level.
    shown = {
        name: kept for name, kept in RECORDED["signatures"].items() if not name.startswith("rollstore.collection.")
    }
    assert shown.keys() <= today.keys()
    for name, before in shown.items():
        if before is None:
            continue
        now = today[name]
        positional = [parameter for parameter in before if parameter[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        public = [parameter for parameter in before if parameter[1] in KEYWORD_KINDS and parameter[0][0] != "_"]
        assert [parameter for parameter in public if parameter not in now] == [], name
        assert {kind for _, kind, _ in before if kind.startswith("VAR")} <= {kind for _, kind, _ in now}, name
        added = [parameter for parameter in now if parameter not in before and parameter[1] in KEYWORD_KINDS]
        assert all(default is not None for _, _, default in added), name


def test_every_command_line_that_was_valid_still_is():
    today = scenarios.flags()
    for command, before in RECORDED["flags"].items():
        assert today[command]["arguments"] == before["arguments"]
        assert before["options"].items() <= today[command]["options"].items()
