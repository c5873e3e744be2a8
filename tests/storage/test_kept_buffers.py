"""The buffers that release 907b257 stored open whole, and go on as they did there."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import rollstore as rs
from helpers.kept_buffers import FILES, KINDS, SAVED_AT, follow, make
from helpers.optional import need

FOLDER = Path(__file__).parents[1] / "data/rollstore/release-907b257/buffers"
RECORDED = json.loads((FOLDER / "recorded.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_buffer(kind):
    assert follow(rs.ReplayBuffer.load(FOLDER / kind)) == RECORDED[kind]


@pytest.mark.parametrize("kind", FILES)
def test_a_buffers_file(tmp_path, kind):
    with make(path=shutil.copy(FOLDER / kind, tmp_path), **FILES[kind]) as buffer:
        found = follow(buffer)
    # The episodes that were open at the close go on. That release took their rest to start at a reset.
    rests = [episode for episode in found["later"] if episode["action"][0] == SAVED_AT]
    assert [episode["start"] for episode in rests] == ["unknown"] * 2
    for episode in rests:
        episode["start"] = "reset"
    assert found == RECORDED[kind]


def test_what_stable_baselines3_saved():
    need("stable_baselines3")
    batch = pickle.loads((FOLDER / "sb3.pkl").read_bytes()).sample(4)
    assert batch.rewards.tolist() == [[6]] * 4
    assert batch.discounts.tolist() == [[0.25]] * 4
