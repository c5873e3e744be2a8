"""Minari's datasets, against files that it wrote and against its own loader."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import DATA, assert_same, convert, counting, export, flat, notes, outline
from helpers.optional import need
from rollstore.formats.steps import columns
from rollstore.nested import leaves

h5py, minari = need("h5py"), need("minari")
need("pyarrow")
FOLDER = DATA / "minari"
fixtures = pytest.mark.parametrize("name", sorted(folder.name for folder in FOLDER.iterdir()))
data_formats = pytest.mark.parametrize("data_format", ["hdf5", "arrow"])


def read_by_minari(path):
    """Each episode's arrays and seed."""
    dataset = minari.MinariDataset(path / "data")
    seeds = [found.get("seed") for found in dataset.storage.get_episode_metadata(range(len(dataset)))]
    keys = ("observations", "actions", "rewards", "terminations", "truncations")
    return [flat(vars(episode), keys) for episode in dataset.iterate_episodes()], seeds


def assert_minari_agrees(path, original):
    (found, seeds), (expected, expected_seeds) = read_by_minari(path), read_by_minari(original)
    assert seeds == expected_seeds
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@fixtures
def test_fixtures_convert(tmp_path, monkeypatch, name):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 200)
    data, expected = convert(FOLDER / name, tmp_path / "data"), np.load(FOLDER / name / "expected.npz")
    for key, values in flat(data[:]).items():
        np.testing.assert_array_equal(values, expected.get(f"decoded_{key}", expected[key]), err_msg=key)
    assert data.episodes["length"].tolist() == json.loads((FOLDER / name / "expected.json").read_text())["lengths"]
    assert data.episode(1)["seed"] > 2**63
    assert ("JPEG" in notes(data)) == ("jpeg" in name)
    original = minari.MinariDataset(FOLDER / name / "data")
    assert (data.observation_space, data.action_space) == (original.observation_space, original.action_space)


@fixtures
@data_formats
def test_minari_reads_the_export_as_it_reads_the_original(tmp_path, name, data_format):
    data = convert(FOLDER / name, tmp_path / "data")
    assert_minari_agrees(export(data, tmp_path / "out", "minari", data_format=data_format), FOLDER / name)


@data_formats
def test_infos_keep_the_resets_and_give_the_cost(tmp_path, monkeypatch, data_format):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 200)
    folder = FOLDER / f"infos_{data_format}-v0"
    data, expected = convert(folder, tmp_path / "data"), np.load(folder / "expected.npz")
    again = convert(export(data, tmp_path / "out", "minari", data_format=data_format), tmp_path / "again")
    for source in (data, again):
        episodes = [source.episode(i)["infos"] for i in range(3)]
        for prefix, rows in (("info", slice(None, -1)), ("next_info", slice(1, None))):
            infos = [leaves(info, prefix) for episode in episodes for info in episode[rows]]
            assert len(infos[0]) == 5
            for key in infos[0]:
                np.testing.assert_array_equal([info[key] for info in infos], expected[key], err_msg=key)
        np.testing.assert_array_equal(source["cost"], expected["next_info/cost"])


@data_formats
@pytest.mark.parametrize("shape", [(3,), (64, 64, 3)])
def test_bytes_are_not_mistaken_for_pictures(tmp_path, shape, data_format):
    obs = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    with rs.DatasetWriter(tmp_path / "data", spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)) as writer:
        for t in range(3):
            writer.add(obs[t], 1, 0.0, obs[t + 1], t == 2, False)
    path = export(rs.Dataset(tmp_path / "data"), tmp_path / "out", "minari", data_format=data_format)
    np.testing.assert_array_equal(read_by_minari(path)[0][0]["observations"], obs, strict=True)
    np.testing.assert_array_equal(convert(path, tmp_path / "again")["obs"], obs[:-1], strict=True)


def test_a_collected_dataset_loads_by_id_and_recovers_its_env(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = rs.collect("CartPole-v1", None, tmp_path / "data", episodes=12, seed=0, progress=False)
    export(data, tmp_path / "mine" / "pole-v3", "minari", dataset_id="mine/pole-v3")
    loaded = minari.load_dataset("mine/pole-v3")
    assert (loaded.spec.version, loaded.total_episodes, loaded.total_steps) == (3, 12, len(data))
    seed = next(iter(loaded.storage.get_episode_metadata([11])))["seed"]
    np.testing.assert_array_equal(loaded.recover_environment().reset(seed=seed)[0], loaded[11].observations[0])
    assert_same(flat(convert(tmp_path / "mine" / "pole-v3", tmp_path / "again")[:]), flat(data[:]))


@data_formats
def test_extras_travel_as_infos_and_return_as_extras(tmp_path, data_format):
    extras = {"cost": np.arange(5, dtype=np.float32), "state": {"h": np.ones((5, 2, 2), np.float16)}}
    data = convert(counting([(2, "cut"), (3, "truncated")]) | extras, tmp_path / "data")
    path = export(data, tmp_path / "out", "minari", data_format=data_format)
    assert minari.MinariDataset(path / "data")[1].infos["cost"].tolist() == [0, 2, 3, 4]
    again = convert(path, tmp_path / "again")
    assert_same(flat(again[:], list(data[:])), flat(data[:], list(data[:])))
    assert outline(again) == outline(data)


@data_formats
def test_infos_with_changing_keys_return_only_where_they_were_given(tmp_path, data_format):
    infos = [{"a": 1}, {"a": 2, "b": "text"}, {"a": 3, "summary": {"r": 0.5}, "odd": [{"x": 1}]}]
    arrays, box = counting([(2, "terminated")]), spaces.Box(-99, 99, (2,))
    with rs.DatasetWriter(tmp_path / "data", box, spaces.Box(-99, 99, (1,)), info=True) as writer:
        writer.add_episode(arrays | {"infos": infos})
    with pytest.warns(UserWarning, match=r"info keys \['odd'\] are left out"):
        path = export(tmp_path / "data", tmp_path / "out", "minari", data_format=data_format)
    assert minari.MinariDataset(path / "data")[0].infos["a"].tolist() == [1, 2, 3]
    del infos[2]["odd"]
    assert convert(path, tmp_path / "again").episode(0)["infos"] == infos


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_an_episode_longer_than_an_arrow_batch_stays_whole(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.arange(n + 1, dtype=np.float32)[:, None],
            actions=np.zeros(n, np.int64),
            rewards=np.ones(n),
            terminations=np.arange(n) == n - 1,
            truncations=np.zeros(n, bool),
        )
        for n in (40_000, 5)
    ]
    shapes = {"observation_space": gym.spaces.Box(0, 1e5, (1,)), "action_space": gym.spaces.Discrete(2)}
    minari.create_dataset_from_buffers("long-v0", buffers, data_format=data_format, **shapes)
    data = convert(tmp_path / "long-v0", tmp_path / "data")
    assert outline(data) == [(40_000, "terminated"), (5, "terminated")]
    found, _ = read_by_minari(export(data, tmp_path / "out", "minari", data_format="arrow"))
    assert [episode["observations"][-1, 0] for episode in found] == [40_000, 5]


@pytest.mark.parametrize("inside", ["data", "data/main_data.hdf5"])
def test_the_data_folder_or_file_can_be_named(tmp_path, inside):
    data = convert(FOLDER / "cartpole_hdf5-v0" / inside, tmp_path / "data")
    assert (data.metadata["env"]["id"], data.action_space) == ("CartPole-v1", spaces.Discrete(2))


@pytest.mark.parametrize("name", ["blackjack_hdf5-v0", "blackjack_arrow-v0", "text_hdf5-v0"])
def test_missing_spaces_come_from_the_data_and_never_from_the_named_env(tmp_path, name):
    file = shutil.copytree(FOLDER / name, tmp_path / "in") / "data" / "metadata.json"
    metadata = {key: value for key, value in json.loads(file.read_text()).items() if not key.endswith("_space")}
    file.write_text(json.dumps(metadata | {"env_spec": json.dumps({"id": "X-v0", "entry_point": "absent:Env"})}))
    data = convert(tmp_path / "in", tmp_path / "data")
    assert_same(flat(data[:]), flat(convert(FOLDER / name, tmp_path / "whole")[:]))
    assert "inferred from the data" in notes(data)


def test_metadata_inside_the_file_is_read_as_minari_0_4_wrote_it(tmp_path):
    folder = shutil.copytree(FOLDER / "nested_hdf5-v0", tmp_path / "in") / "data"
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.attrs.update(json.loads((folder / "metadata.json").read_text()))
    (folder / "metadata.json").unlink()
    data = convert(tmp_path / "in", tmp_path / "data")
    assert data.observation_space["arm"]["mode"] == spaces.Discrete(4, start=-1)


def test_damage_is_named(tmp_path):
    with h5py.File(shutil.copytree(FOLDER / "pendulum_hdf5-v0", tmp_path / "a") / "data/main_data.hdf5", "a") as file:
        file["episode_2/actions"].resize(1, axis=0)
    with pytest.raises(rs.FormatError, match="episode_2: 'actions' has 1 rows"):
        convert(tmp_path / "a", tmp_path / "data")
    folder = shutil.copytree(FOLDER / "pendulum_arrow-v0", tmp_path / "b") / "data"
    (folder / "1" / "part-0.arrow").write_bytes(b"ARROW1")
    with pytest.raises(rs.FormatError, match="damaged"):
        convert(tmp_path / "b", tmp_path / "data")
    shutil.rmtree(folder / "1")
    with pytest.raises(rs.FormatError, match="'total_episodes' is 3, but only 2"):
        convert(tmp_path / "b", tmp_path / "data")
    assert not (tmp_path / "data").exists()
