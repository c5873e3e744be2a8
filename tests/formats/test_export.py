"""What holds for every export."""

import hashlib
import pickle
from typing import get_args

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import assert_same, convert, counting, export, flat, outline
from helpers.optional import need
from rollstore.formats import registry
from rollstore.formats.steps import outgoing

need("h5py")
formats = pytest.mark.parametrize("format", registry.WRITABLE)
# LeRobot has no final observations and no truncations. test_format_lerobot.py has what comes back from it.
WITH_ENDS = sorted(set(registry.WRITABLE) - {"lerobot"})
EPISODES = [(2, "truncated"), (1, "truncated"), (3, "truncated")]
pytestmark = pytest.mark.filterwarnings("ignore:.*(has no place for them|have no flag)")


def checksums(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


def test_the_annotation_lists_the_tables_formats():
    assert set(get_args(registry.Writable)) == set(registry.WRITABLE)


@pytest.mark.parametrize("format", WITH_ENDS)
@pytest.mark.parametrize("kind", ["dataset", "view", "buffer"])
def test_every_export_is_recognised_and_gives_the_same_steps(tmp_path, format, kind):
    source = convert(counting(EPISODES), tmp_path / "data")
    if kind == "view":
        source = source.select([0, 2])
    expected = flat(source[:])
    if kind == "buffer":
        data, source = source, rs.ReplayBuffer(64, source.observation_space, source.action_space)
        for position in range(3):
            source.add_episode(data.episode(position))
    path = export(source, tmp_path / "new" / "folder" / "out", format)
    assert list(path.parent.iterdir()) == [path]
    again = convert(path, tmp_path / "again", done="truncated")
    assert again.metadata["source"]["format"] == ("arrays" if format == "parquet" else format)
    assert_same(flat(again[:]), expected)


@pytest.mark.parametrize("format", sorted(set(WITH_ENDS) - {"d4rl", "parquet"}))
def test_a_made_up_final_observation_is_never_bootstrapped_from(tmp_path, format):
    arrays = counting([(3, "truncated"), (1, "truncated"), (2, "terminated"), (2, "truncated")])
    del arrays["next_obs"]
    data = convert(arrays, tmp_path / "data")
    with pytest.raises(ValueError, match=r"3 episodes that did not terminate lack.*drop_last_step=True"):
        export(data, tmp_path / "out", format)
    assert list(tmp_path.iterdir()) == [data.path]
    with pytest.warns(UserWarning, match="1 terminated episodes lack their final observation"):
        path = export(data, tmp_path / "out", format, drop_last_step=True)
    again = convert(path, tmp_path / "again", done="truncated")
    assert [length for length, _ in outline(again)] == [2, 2, 1]
    assert again["next_obs"][:, 0].tolist() == [11, 12, 31, 0, 41]
    assert (again["terminated"] | again["truncated"]).tolist() == [False, True, False, True, True]


@formats
def test_an_export_that_fails_halfway_changes_nothing(tmp_path, monkeypatch, format):
    data = convert(counting(EPISODES), tmp_path / "data")
    export(data, tmp_path / "old", format)
    before, entries = checksums(tmp_path), set(tmp_path.iterdir())

    def full_disk(steps):
        raise OSError(28, "No space left on device")

    # The disk is full once the first steps are written.
    start = outgoing.Outgoing.__init__
    monkeypatch.setattr(outgoing.Outgoing, "__init__", lambda *arguments: start(*arguments[:-1], full_disk))
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space left"):
            export(data, tmp_path / name, format, overwrite=True)
    assert (checksums(tmp_path), set(tmp_path.iterdir())) == (before, entries)


@formats
def test_only_an_earlier_export_is_replaced_and_only_when_asked(tmp_path, format):
    data = convert(counting(EPISODES), tmp_path / "data")
    export(data, tmp_path / "out", format)
    before = checksums(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export(data, tmp_path / "out", format)
    for taken in (tmp_path, tmp_path / "data", *checksums(tmp_path / "data")):
        with pytest.raises((FileExistsError, IsADirectoryError)):
            export(data, taken, format, overwrite=True)
    assert checksums(tmp_path) == before
    export(data.select([1]), tmp_path / "out", format, overwrite=True)
    assert len(convert(tmp_path / "out", tmp_path / "again", done="truncated")) == 1


def test_a_frame_rate_is_not_invented(tmp_path):
    data = convert(counting(EPISODES), tmp_path / "data")
    with pytest.raises(ValueError, match="pass fps="):
        rs.export(data, tmp_path / "out", "lerobot")
    assert convert(export(data, tmp_path / "out", "lerobot", fps=20), tmp_path / "again").metadata["fps"] == 20


@formats
def test_paths_and_secrets_that_a_release_stored_are_not_exported(tmp_path, monkeypatch, format):
    metadata = {
        "env": {"id": "Arm-v0", "spec": {"kwargs": {"api_key": "someone's key", "map": "/home/someone/map.xml"}}},
        "policies": [{"name": "/home/someone/best.pt"}],
        "robot_type": "/home/someone/arm.urdf",
        "source": {"format": "d4rl", "metadata": {"metadata/policy": "/home/someone/best.pt"}},
    }
    with monkeypatch.context() as release:
        release.setattr("rollstore.storage.folder.publishable", lambda value: value)
        data = rs.save(convert(counting(EPISODES), tmp_path / "steps"), tmp_path / "data", metadata=metadata)
    assert b"someone" in (data.path / "dataset.json").read_bytes()
    export(data, tmp_path / "out" / "all-v0", format)
    assert not [file for file in checksums(tmp_path / "out") if b"someone" in file.read_bytes()]


@formats
def test_a_relative_path_may_have_a_colon(tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    data = convert(counting(EPISODES), "run-10:30/data")
    again = convert(export(data, "run-10:30/out", format), "run-10:30/again", done="truncated")
    assert len(again) == len(data) and again.metadata["source"]["path"] == "out"


@formats
def test_an_empty_source_gives_an_empty_file(tmp_path, format):
    empty = rs.ReplayBuffer(8, spaces.Box(0, 1, (2,)), spaces.Discrete(2))
    if format == "lerobot":
        with pytest.raises(ValueError, match="needs at least one episode"):
            export(empty, tmp_path / "out", format)
        return
    path = export(empty, tmp_path / "out", format)
    if format in ("ding", "openrl", "openrl-v1"):
        content = pickle.loads(path.read_bytes())
        assert (content if format == "ding" else content["obs"]) == []
    elif format == "parquet":
        assert len(need("pandas").read_parquet(path)) == 0
    else:
        assert len(convert(path, tmp_path / "again")) == 0


@pytest.mark.parametrize("format", ["omnisafe", "d4rl", "ding-hdf5"])
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, format):
    arrays = counting(EPISODES)
    nested = arrays | {key: {"x": arrays[key]} for key in ("obs", "next_obs")}
    with pytest.raises(ValueError, match="needs obs to be one array, got a Dict"):
        export(convert(nested, tmp_path / "nested"), tmp_path / "out", format)
    with pytest.raises(ValueError, match=r"one reward a step, got the shape \(3,\)"):
        export(convert(arrays | {"reward": np.ones((6, 3))}, tmp_path / "agents"), tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_named(tmp_path):
    data = convert(counting(EPISODES), tmp_path / "data")
    with pytest.raises(ValueError, match=r"format must be one of .*omnisafe.*got 'tianshou'"):
        export(data, tmp_path / "out", "tianshou")
    with pytest.raises(TypeError, match="no option 'nstep'; its options are action, episodic, n_step, gamma"):
        export(data, tmp_path / "out", "ding", nstep=3)
    with pytest.raises(ValueError, match="n_step must be"):
        export(data, tmp_path / "out", "ding", n_step=0)
    with pytest.raises(ValueError, match="dataset_id must"):
        export(data, tmp_path / "out", "minari", dataset_id="no version")
    with pytest.raises(TypeError, match="source must be"):
        export(counting(EPISODES), tmp_path / "out", "d4rl")


@formats
def test_extras_may_be_named_like_the_episode_tables_columns(tmp_path, format):
    extras = dict.fromkeys(["length", "end", "env", "seed"], np.arange(6)) | {"label": list("abcdef")}
    path = export(convert(counting(EPISODES) | extras, tmp_path / "data"), tmp_path / "out", format)
    expected = EPISODES if format in WITH_ENDS else [(length, "cut") for length, _ in EPISODES]
    assert outline(convert(path, tmp_path / "again", done="truncated")) == expected


@pytest.mark.parametrize("format", ["minari", "ding"])
def test_nested_spaces_with_text_come_back(tmp_path, format):
    arrays = counting(EPISODES)
    for key in ("obs", "next_obs"):
        arrays[key] = {"name": [f"é{row[0]}" for row in arrays[key]], "pair": (arrays[key], arrays[key] > 20)}
    data = convert(arrays | {"action": {"force": arrays["action"]}}, tmp_path / "data")
    again = convert(export(data, tmp_path / "out", format), tmp_path / "again", done="truncated")
    assert_same(flat(again[:]), flat(data[:]))
    with pytest.raises(ValueError, match="got a Text space"):
        export(data, tmp_path / "other", "openrl")
