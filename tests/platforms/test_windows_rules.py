"""On Windows a mapped file can be neither deleted nor renamed. Elsewhere `windows_rules.c` makes it so."""

import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import rollstore as rs
from helpers.interpreter import run_script
from helpers.systems import linux_only

PRELUDE = """
import os, pickle, shutil, sys
from pathlib import Path
import numpy as np
from gymnasium.spaces import Box, Discrete
import rollstore as rs
from pytest import raises

def write(path, steps, **options):
    with rs.DatasetWriter(path, Box(0, 255, (40, 40), np.uint8), Discrete(9), **options) as writer:
        for _ in range(steps):
            writer.add(np.full((40, 40), steps, np.uint8), 1, 0.0, np.zeros((40, 40), np.uint8), True, False)
    return rs.Dataset(path)

def files(path):
    return sorted(entry.name.partition("-")[0] if entry.is_dir() else entry.name for entry in Path(path).iterdir())
"""
PLAIN = ["0000-0000-00.index", "0000-0000-00.plane0", "0000-0000-00.rows", "dataset.json", "roster"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if sys.platform != "linux":
        return None if sys.platform == "win32" else pytest.skip("the rules are enforced by way of /proc")
    built = tmp_path_factory.mktemp("rules") / "rules.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("windows_rules.c"), "-o", built], check=True)
    return built


@pytest.fixture
def run(library, tmp_path, monkeypatch):
    if library:
        monkeypatch.setenv("LD_PRELOAD", str(library))
    return lambda text: run_script(tmp_path, PRELUDE + text)


@linux_only  # Wine does not keep them.
def test_the_rules_are_in_force(run):
    run("""
data = write("data", 3)
with raises(PermissionError):
    os.remove("data/0000-0000-00.rows")
""")


def test_a_dataset_that_no_one_has_open_is_replaced_without_a_trace(run, tmp_path):
    run('write("data", 3); Path("data/notes.txt").write_text("mine"); write("data", 5, overwrite=True)')
    assert sorted(os.listdir(tmp_path / "data")) == sorted([*PLAIN, "notes.txt"])
    assert sorted(os.listdir(tmp_path)) == ["data", "script.py"]
    assert len(rs.Dataset(tmp_path / "data")) == 5


def test_readers_keep_their_steps_and_the_last_one_frees_the_disk(run):
    run(f"""
first = write("data", 3)
second = write("data", 4, overwrite=True)
third = rs.save(second.select([0, 1]), "data", overwrite=True)
assert [(len(it), it["obs"].max()) for it in (first, second, third)] == [(3, 3), (4, 4), (2, 4)]
with raises(rs.FormatError, match="replaced"):
    pickle.loads(pickle.dumps(first))
for stale in (first, second):
    with raises(FileNotFoundError):
        stale.annotate(steps={{"late": np.zeros(len(stale))}})
del first, second, stale
import gc; gc.collect()
assert files("data") == ["dataset.json", "replacement"], files("data")
del third; gc.collect()
write("data", 6, overwrite=True)
assert files("data") == {PLAIN}, files("data")
""")


def test_a_linked_dataset_does_all_that_a_plain_one_does(run, tmp_path):
    run("""
old = rs.collect("CartPole-v1", None, "data", steps=10)
data = rs.collect("CartPole-v1", None, "data", steps=100, workers=2, num_envs=2, overwrite=True, seed=0)
assert "replacement" in files("data")
with rs.DatasetWriter("data", data.observation_space, data.action_space, append=True) as writer:
    writer.add_episode(data.episode(0))
one = rs.Dataset("data").annotate(steps={"mark": lambda episode: episode["reward"]})
two = one.annotate(steps={"mark": lambda episode: 2 * episode["reward"]})
assert (one["mark"].max(), pickle.loads(pickle.dumps(two))["mark"].max()) == (1, 2)
rs.export(two, "out.npz", format="d4rl")
assert len(rs.convert("out.npz", "back")) == len(rs.convert("out.npz", "back", overwrite=True)) == len(two)
assert two.path == Path("data").resolve()
""")
    data = rs.Dataset(tmp_path / "data")
    data.verify()
    assert len(data) == 100 + data.episodes["length"][0] and data["mark"].max() == 2


def test_a_writer_of_the_replaced_dataset_is_told(run):
    run("""
data = write("data", 3)
writer = rs.DatasetWriter("data", data.observation_space, data.action_space, append=True)
writer.add_episode(data.episode(0))
writer.flush()
reader = rs.Dataset("data")
write("data", 5, overwrite=True)
writer.add_episode(data.episode(0))
with raises(FileNotFoundError):
    writer.close()
""")


def test_a_buffer_is_saved_and_loaded_into_a_file(run, tmp_path):
    run("""
buffer = rs.ReplayBuffer(50, Discrete(3), Discrete(3))
for steps in (1, 2):
    buffer.add(0, 1, 0.0, 2, True, False)
    buffer.save("saved")
    assert len(rs.ReplayBuffer.load("saved", file=f"file{steps}")) == steps
""")
    assert sorted(os.listdir(tmp_path)) == ["file1", "file2", "saved", "script.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the preloaded library")
def test_without_hard_links_the_link_stays(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_HARD_LINKS", "1")
    run('write("data", 3); write("data", 4, overwrite=True); write("data", 5, overwrite=True)')
    assert len(os.listdir(tmp_path / "data")) == 2 and len(rs.Dataset(tmp_path / "data")) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the preloaded library")
@pytest.mark.parametrize("keep", ["old = ", ""])
def test_a_kill_before_any_change_of_a_name_leaves_the_old_dataset_or_the_new(run, tmp_path, monkeypatch, keep):
    monkeypatch.setenv("KILL_AFTER", str(tmp_path / "armed"))
    lengths = []
    for changes in count(1):
        monkeypatch.setenv("KILL_AT", str(changes))
        (tmp_path / "armed").unlink(missing_ok=True)
        try:
            # Each round begins by replacing what the last kill left.
            run(f'{keep}write("data", 3, overwrite=True); open("armed", "w"); write("data", 5, overwrite=True)')
            break
        except AssertionError as error:
            assert f"exit code {-signal.SIGKILL}" in str(error)
        (data := rs.Dataset(tmp_path / "data")).verify()
        lengths.append(len(data))
        assert (data["obs"] == len(data)).all()
    assert lengths == sorted(lengths) and set(lengths) == {3, 5}
