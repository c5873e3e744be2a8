"""Two real torch.distributed ranks, on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rollstore as rs
from helpers.counting import long_buffer


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    data = rs.save(long_buffer(101), folder / "data")
    (folder / "state.json").write_text(json.dumps(rs.Sampler(data, 10, order="epoch", device=None).state_dict()))
    command = [sys.executable, Path(__file__).with_name("gloo_rank.py"), folder]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    processes = [subprocess.Popen([*command, rank], env=loopback) for rank in "01"]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def steps(batches):
    return sorted(obs for batch in batches for obs in batch)


@pytest.mark.parametrize("name", ["epoch", "blocks", "unseeded", "own seeds", "resumed", "workers", "made early"])
def test_ranks_split_each_pass_into_equally_many_batches(ranks, name):
    for one, other in zip(ranks[0][name], ranks[1][name], strict=True):
        assert steps(one + other) == list(range(101))
        assert len(one) == len(other)
    assert ranks[0][name][0] != ranks[0][name][1]


@pytest.mark.parametrize("name", ["not distributed", "buffer"])
def test_a_pass_that_is_not_split_is_whole_on_each_rank(ranks, name):
    assert steps(ranks[0][name][0]) == steps(ranks[1][name][0]) == list(range(101))


def test_ranks_with_one_seed_draw_different_batches(ranks):
    assert ranks[0]["uniform"][0] == ranks[0]["uniform"][1] != ranks[1]["uniform"][0] == ranks[1]["uniform"][1]
