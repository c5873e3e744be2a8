"""No call changes or deletes what is not its own, and whoever reads gets whole data or a true error."""

import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

import rollstore as rs
from helpers.optional import need
from helpers.systems import linux_only, unix_only
from helpers.toy_envs import Count, same_steps
from rollstore.compat.omnisafe import OfflineDataCollector
from rollstore.formats.registry import WRITABLE

OMNISAFE = Path(__file__).parent / "data/omnisafe/ppolag_pendulum"


def collect(path, env=Count, **options):
    return rs.collect(env, None, path, **{"steps": 30, "seed": 0, "progress": False, **options})


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_one(path, **options):
    with rs.DatasetWriter(path, Count.observation_space, Count().action_space, **options) as writer:
        writer.add([0, 0], [0], 1.0, [0, 1], True, False)


ARRAYS = {"obs": np.zeros((2, 1)), "action": [0, 1], "reward": [1, 2], "terminated": [False, True]}
REPLACING = {
    "collect": lambda path: collect(path, steps=5, overwrite=True),
    "collect with workers": lambda path: collect(path, steps=5, workers=2, overwrite=True),
    "writer": lambda path: write_one(path, overwrite=True),
    "save": lambda path: rs.save(rs.Dataset(path).select([0]), path, overwrite=True),
    "convert": lambda path: rs.convert(ARRAYS, path, overwrite=True, progress=False),
}


@pytest.mark.parametrize("how", REPLACING)
def test_overwriting_keeps_other_files(tmp_path, how):
    path = collect(tmp_path / "data").path
    (path / ".git").mkdir()
    others = {Path(name): b"mine" for name in ("README.md", ".git/HEAD", "notes.index", "0000.rows")}
    for name, content in others.items():
        (path / name).write_bytes(content)
    nested = contents(collect(path / "nested").path)
    REPLACING[how](path)
    assert len(rs.Dataset(path)) < 30
    assert others.items() <= contents(path).items() and contents(path / "nested") == nested
    assert list(tmp_path.iterdir()) == [path]


def test_exporting_over_a_minari_dataset_keeps_other_files(tmp_path):
    need("h5py")
    data, path = collect(tmp_path / "data"), tmp_path / "out-v0"
    rs.export(data, path, "minari", data_format="arrow")
    for name in ("README.md", "data/notes.txt"):
        (path / name).write_text("mine")
    rs.export(data.select([0]), path, "minari", overwrite=True)
    kept = {"README.md", "data/notes.txt", "data/metadata.json", "data/main_data.hdf5"}
    assert {name.as_posix() for name in contents(path)} == kept
    assert len(rs.convert(path, tmp_path / "again")) == 3


@pytest.mark.parametrize("quota", [{"steps": 10}, {"steps": 100}, {"steps": None, "episodes": 50}])
def test_a_dataset_that_appears_while_envs_are_made_is_left_alone(tmp_path, quota):
    path, before = tmp_path / "data", {}

    def slow_env():
        if not before:
            before.update(contents(collect(path).path))
        return Count()

    with pytest.raises(FileExistsError):
        collect(path, slow_env, seed=1, **quota)
    assert contents(path) == before


@pytest.mark.parametrize("link", [os.link, pytest.param(os.symlink, marks=unix_only)])
def test_adding_to_a_copy_made_of_links_leaves_the_original(tmp_path, link):
    before = contents(collect(tmp_path / "original").path)
    for name, add in (
        ("a", lambda to: collect(to, steps=60, resume=True)),
        ("b", lambda to: write_one(to, append=True)),
    ):
        add(shutil.copytree(tmp_path / "original", tmp_path / name, copy_function=link))
        rs.Dataset(tmp_path / name).verify()
        assert len(rs.Dataset(tmp_path / name)) > 30
    assert contents(tmp_path / "original") == before


def test_saving_over_a_source_that_has_grown_is_refused(tmp_path):
    view = collect(tmp_path / "data").select([0])
    write_one(view.path, append=True)
    with pytest.raises(FileExistsError, match="has changed since it was opened"):
        rs.save(view, view.path, overwrite=True)
    assert len(rs.Dataset(view.path)) == 31


@pytest.mark.parametrize("format", WRITABLE)
def test_a_damaged_dataset_is_not_exported(tmp_path, format):
    path = collect(tmp_path / "data").path
    rows = next(path.glob("*.rows"))
    content = bytearray(rows.read_bytes())
    content[100] ^= 1
    rows.write_bytes(content)
    with pytest.raises(rs.FormatError, match=r"checksum|damaged"):
        rs.export(path, tmp_path / "out", format)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(bytes(file.stat().st_size))])
def test_verify_finds_a_lost_roster(tmp_path, damage):
    path = collect(tmp_path / "data").path
    damage(path / "roster")
    with pytest.raises(rs.FormatError, match="roster"):
        rs.Dataset(path).verify()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_closed_buffers_file_says_that_it_is_whole(tmp_path, workers):
    """On another machine, a file is trusted only if no writer has it open."""
    spaces = Count.observation_space, Count().action_space
    buffer = rs.ReplayBuffer(100, *spaces, num_envs=2, path=tmp_path / "ring")
    with rs.Collector(Count, None, buffer, workers=workers) as collector:
        collector.collect(steps=20)
        buffer.close()
        content = (tmp_path / "ring").read_bytes()
    assert content[40:48] == bytes(8), "the header names a boot in which it is being written"
    (tmp_path / "copy").write_bytes(content)
    assert len(rs.ReplayBuffer(100, *spaces, num_envs=2, path=tmp_path / "copy")) == 20


@pytest.fixture
def nfs(monkeypatch):
    """As on NFS, a file that is unlinked while it is mapped only gets another name."""
    unlink = os.unlink

    def rename_if_mapped(path, *, dir_fd=None):
        whole = Path(os.path.realpath(f"/proc/self/fd/{dir_fd}") if dir_fd is not None else "", path).absolute()
        if str(whole) not in {mapping.path for mapping in psutil.Process().memory_maps()}:
            unlink(path, dir_fd=dir_fd)
        elif not whole.name.startswith(".nfs"):
            whole.rename(whole.with_name(f".nfs{whole.stat().st_ino}"))

    monkeypatch.setattr(os, "unlink", rename_if_mapped)


@linux_only
def test_files_that_are_still_mapped_fail_no_call(tmp_path, nfs):
    old = collect(tmp_path / "data")
    first = old[:]
    assert len(collect(old.path, steps=9, overwrite=True)) == 9
    assert same_steps(old, rs.save(old, tmp_path / "copy")) and np.array_equal(old["obs"], first["obs"])

    env = gym.make("Pendulum-v1")
    buffer = rs.ReplayBuffer(100, env.observation_space, env.action_space)
    with rs.Collector(env, None, buffer) as collector:
        collector.collect(steps=20)
    assert len(np.load(rs.export(buffer, tmp_path / "out.npz", "omnisafe"))["obs"]) == 20

    collector = OfflineDataCollector(10, "Pendulum-v1")
    collector.register_agent(OMNISAFE, "epoch-3.pt", 10)
    collector.collect(tmp_path)
    assert len(np.load(tmp_path / "Pendulum-v1_data.npz")["obs"]) == 10
