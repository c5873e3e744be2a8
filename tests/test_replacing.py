"""Replacing deletes only its own files, and what a dead process left goes, but for recorded steps."""

import itertools
import os
import signal
import stat
import sys
from functools import partial
from pathlib import Path

import pytest

import rollstore as rs
from helpers.optional import need
from helpers.systems import unix_only
from helpers.toy_envs import Count

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|no flag|multi-threaded)")
MINE = ("README.md", "meta/modality.json", "data/0/notes.txt", "data/2024/metadata.json", "videos/demo.mp4")


def collect(path, **options):
    return rs.collect(Count, None, path, **{"episodes": 3, "seed": 0, "progress": False, **options})


def write(kind, data, path, **options):
    if kind == "dataset":
        return rs.save(data, path, **options)
    need("h5py")
    own = {"lerobot": {"fps": 30}, "minari": {"data_format": "arrow"}}
    return rs.export(data, path, kind, progress=False, **own.get(kind, {}), **options)


def episodes_in(kind, path, scratch):
    if kind != "dataset":
        path = rs.convert(path, scratch, overwrite=True, progress=False).path
    return len(rs.Dataset(path).episodes["id"])


def add_mine(folder):
    for name in MINE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def has_mine(folder):
    return all((folder / name).read_text() == name for name in MINE)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_killed(call):
    """Runs `call` in a child process."""
    child = os.fork()
    if child == 0:
        try:
            call()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.fixture
def data(tmp_path):
    return collect(tmp_path / "source")


@pytest.mark.parametrize("kind", ["dataset", "lerobot", "minari"])
def test_only_the_old_files_are_deleted(tmp_path, data, kind):
    out = tmp_path / "out"
    write(kind, data, out)
    add_mine(out)
    nested = rs.save(data, out / "data/raw").path
    write(kind, data.select([0]), out, overwrite=True)
    assert has_mine(out) and len(rs.Dataset(nested)) == len(data)
    assert not (out / "data/1").exists()
    assert set(tmp_path.iterdir()) == {data.path, out}


def test_a_file_whose_name_the_new_export_needs_is_not_written_over(tmp_path, data):
    out = write("minari", data.select([0]), tmp_path / "out")
    (out / "data/1").write_text("mine")
    with pytest.raises(FileExistsError, match=r"1 is not rollstore's.*The new data is in"):
        write("minari", data, out, overwrite=True)
    assert (out / "data/1").read_text() == "mine" and not (out / "data/2").exists()


@pytest.mark.parametrize(("kind", "marker"), [("lerobot", "meta/info.json"), ("minari", "data/metadata.json")])
def test_a_folder_that_only_looks_like_an_export_is_left_alone(tmp_path, data, kind, marker):
    file = tmp_path / "out" / marker
    file.parent.mkdir(parents=True)
    file.write_text('{"about": "mine"}')
    with pytest.raises(FileExistsError, match="other content"):
        write(kind, data, tmp_path / "out", overwrite=True)
    assert file.read_text() == '{"about": "mine"}'


@unix_only
@pytest.mark.parametrize("kind", ["dataset", "lerobot", "parquet"])
def test_what_was_private_stays_so(tmp_path, data, kind):
    write(kind, data, tmp_path / "out")
    (tmp_path / "out").chmod(0o700)
    write(kind, data, tmp_path / "out", overwrite=True)
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o700


@unix_only
@pytest.mark.parametrize("kind", ["dataset", "lerobot", "parquet"])
def test_the_next_call_finishes_the_work_of_a_killed_one(tmp_path, data, kind):
    """Each round is killed before one more of Python's changes to a name."""
    out, lengths = tmp_path / "place/out", []

    def replace_until(changes):
        def count_down(event, arguments):
            nonlocal changes
            if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
                changes -= 1
                if not changes:
                    die()

        sys.addaudithook(count_down)
        write(kind, data.select([0]), out, overwrite=True)

    for changes in itertools.count(1):
        write(kind, data, out, overwrite=True)
        if out.is_dir():
            add_mine(out)
        if not is_killed(partial(replace_until, changes)):
            break
        lengths.append(episodes_in(kind, out, tmp_path / "back"))
        rs.save(data, out.with_name("other"), overwrite=True)
        assert sorted(os.listdir(out.parent)) == ["other", "out"]
        assert out.is_file() or has_mine(out)
    assert lengths == sorted(lengths, reverse=True) and set(lengths) == {3, 1}


def test_a_live_draft_is_left_alone(tmp_path, data):
    def save_another(episode):
        rs.save(data, tmp_path / "other", overwrite=True)
        return episode

    assert len(rs.save(data, tmp_path / "out", map=save_another)) == len(data)
    assert sorted(os.listdir(tmp_path)) == ["other", "out", "source"]


@unix_only
def test_the_steps_of_a_killed_recording_stay_and_are_not_passed_over(tmp_path, data):
    def record(steps):
        writer = rs.DatasetWriter(data.path, data.observation_space, data.action_space, overwrite=True)
        for _ in range(steps):
            writer.add([0, 0], [0], 1.0, [0, 1], True, False)
        writer.flush()
        die()

    assert is_killed(partial(record, 0)) and is_killed(partial(record, 2))
    rs.save(data, tmp_path / "other")
    (draft,) = set(tmp_path.iterdir()) - {data.path, tmp_path / "other"}
    with pytest.raises(FileExistsError, match=f"that run's steps are in .*{draft.name}"):
        collect(data.path, episodes=4, resume=True)

    collect(data.path, overwrite=True)
    assert len(collect(data.path, episodes=4, resume=True).episodes["id"]) == 4
    assert len(rs.Dataset(draft)) == 2


@pytest.mark.parametrize("url", ["memory://bucket/x", Path("memory://bucket/x"), "simplecache::memory://x"])
def test_a_url_is_no_local_path(tmp_path, monkeypatch, data, url):
    monkeypatch.chdir(tmp_path)
    spaces = data.observation_space, data.action_space
    calls = [
        lambda: rs.Dataset(url),
        lambda: rs.DatasetWriter(url, *spaces),
        lambda: rs.ReplayBuffer(8, *spaces, path=url),
        lambda: rs.ReplayBuffer(8, *spaces).save(url),
        lambda: rs.ReplayBuffer.load(url),
        lambda: collect(url),
        lambda: rs.save(data, url),
        lambda: rs.convert(url, "new"),
        lambda: rs.convert(data[:], url),
        lambda: rs.export(data, url, "omnisafe"),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="expected a local path, got the URL"):
            call()
    assert os.listdir() == ["source"]
