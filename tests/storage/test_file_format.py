"""docs/format.md is right: a reader written from it agrees with the library, and version 1 stays readable."""

import ast
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from helpers import format_sample, second_reader
from helpers.dataset_model import CHOICE, NUMBER, Run, add_counting, assert_same, box, episodes_of
from rollstore.storage.folder import create_dataset
from rollstore.storage.shares import ShareWriter

VERSION_1 = Path(__file__).parents[1] / "data" / "rollstore" / "version-1"


@pytest.fixture(params=[(age, kind) for age in ("kept", "new") for kind in format_sample.KINDS], ids="-".join)
def sample(request, tmp_path):
    age, kind = request.param
    if age == "new":
        format_sample.write(tmp_path / kind, kind)
    return (tmp_path if age == "new" else VERSION_1) / kind


def expected_in(sample):
    """With info keys, each step's dict is under "info"."""
    episodes = format_sample.expected()
    for episode in episodes if sample.name == "planes" else ():
        episode["info"] = episode.pop("infos")[1:]
    return episodes


def test_the_second_reader_imports_nothing_of_the_library():
    nodes = list(ast.walk(ast.parse(Path(second_reader.__file__).read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules == {"PIL", "av", "base64", "collections", "io", "json", "numpy", "pathlib", "re", "struct", "zlib"}


def test_the_second_reader_reads_the_sample(sample):
    metadata, episodes = second_reader.read(sample)
    assert_same(episodes, expected_in(sample))
    assert metadata.items() >= format_sample.METADATA.items()


def test_the_library_reads_the_sample(sample):
    data = rs.Dataset(sample)
    data.verify()
    assert (data.observation_space, data.action_space) == (format_sample.OBSERVATIONS, format_sample.ACTIONS)
    assert data.metadata.items() >= format_sample.METADATA.items()
    episodes = episodes_of(data)
    for episode in episodes if sample.name == "planes" else ():
        values = {key: column.tolist() for key, column in episode["info"].items()}
        steps = range(episode["length"])
        episode["info"] = [{key: values[key][at] for key in data.info if values[f"_{key}"][at]} for at in steps]
    assert_same(episodes, expected_in(sample))
    assert len(data) == 9
    assert data.episodes["cost"].tolist() == [3.75, 1.5, 0.25, 0.25, 1.5]


def test_the_sample_has_every_feature(sample):
    body = second_reader.description(sample)
    commits = second_reader.commits(sample, body["uid"])
    assert list(commits) == [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)]
    fenced = second_reader.commit_at((sample / "0000-0000-00.index").read_bytes(), 512)
    assert fenced.records == commits[0, 0, 0].records + 1
    records = [record for item in commits.items() for record, _ in second_reader.Segment(sample, body, *item).records()]
    assert {(record.kind, record.timestep > 0) for record in records} == {(0, False), (0, True), (1, False), (1, True)}
    places = {field["place"].get("codec", field["place"]["in"]) for field in body["fields"]}
    assert places == {"row", "raw", "plane" if sample.name == "planes" else "lz4"}


@pytest.mark.parametrize("age", ["kept", "new"])
def test_frames_that_are_stored_as_differences(tmp_path, age):
    path, frames = (tmp_path if age == "new" else VERSION_1) / "differences", format_sample.scenes(13)
    if age == "new":
        format_sample.write_scenes(path)
    for (episode,) in second_reader.read(path)[1], episodes_of(rs.Dataset(path)):
        assert np.array_equal(episode["obs"], frames[:-1]) and np.array_equal(episode["next_obs"], frames[1:])
    body = second_reader.description(path)
    rows = np.fromfile(path / "0000-0000-00.rows", "<u4").reshape(13, -1)
    bases = rows[:, body["fields"][0]["place"]["offset"] // 4 + 3]
    assert bases[0] == 0 and bases[4:].all()


@pytest.mark.parametrize("seed", range(25))
def test_the_second_reader_reads_random_datasets(tmp_path, seed):
    run = Run(seed)
    run.dataset(tmp_path / "data")
    assert_same(second_reader.read(tmp_path / "data")[1], run.model.episodes())


def test_long_episodes_go_out_in_extents_unasked(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(41, 250_001), dtype=np.uint8)
    with rs.DatasetWriter(tmp_path / "data", box("uint8", frames.shape[1:]), CHOICE) as writer:
        for at in range(40):
            writer.add(frames[at], at, 1.0, frames[at + 1], at == 39, False)
    body = second_reader.description(tmp_path / "data")
    assert second_reader.commits(tmp_path / "data", body["uid"])[0, 0, 0].records == 3
    for (episode,) in second_reader.read(tmp_path / "data")[1], episodes_of(rs.Dataset(tmp_path / "data")):
        assert np.array_equal(episode["obs"], frames[:-1]) and np.array_equal(episode["next_obs"], frames[1:])
        assert (episode["end"], episode["return"]) == ("terminated", 40)


def test_a_reserved_cost_shows_once_it_is_given(tmp_path):
    create_dataset(tmp_path, NUMBER, CHOICE, optional_cost=True)
    with ShareWriter(tmp_path, share=0, num_envs=None) as writer:
        add_counting(writer, 1, 2)
        writer.flush()
        assert "cost" not in {*rs.Dataset(tmp_path).episode(0), *second_reader.read(tmp_path)[1][0]}
        add_counting(writer, 9, 1, extras={"cost": 2.5})
    assert rs.Dataset(tmp_path)["cost"].tolist() == [0, 0, 2.5]
    assert_same(second_reader.read(tmp_path)[1], episodes_of(rs.Dataset(tmp_path)))
    with pytest.raises(ValueError, match="cost: expected float64"):
        rs.DatasetWriter(tmp_path, NUMBER, CHOICE, append=True)


def test_a_buffers_file_is_laid_out_as_described(tmp_path):
    with rs.ReplayBuffer(4, NUMBER, CHOICE, path=tmp_path / "ring") as buffer:
        add_counting(buffer, 10, 5)
        assert np.fromfile(tmp_path / "ring", "<u8", 6)[5] != 0
    data = (tmp_path / "ring").read_bytes()
    header = np.frombuffer(data, "<u8", 16).tolist()
    assert (data[:8], header[1], header[4], header[5]) == (b"ROLLRING", 1, 1, 0)
    rows = second_reader.loads(data[128 : 128 + header[3]])["rows"]
    control = -(-(128 + header[3]) // 4096) * 4096
    announced, head, _, episodes = np.frombuffer(data, "<u8", 4, control).tolist()
    assert (announced, head, episodes) == (6, 6, 1)
    start = control + 2 * 4096 + rows["fields"][0]["place"]["offset"]
    found = [np.frombuffer(data, "<f8", 1, start + at % 4 * rows["row_size"])[0] for at in range(announced - 4, head)]
    assert found == [12, 13, 14, 15]
