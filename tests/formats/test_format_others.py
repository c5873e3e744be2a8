"""The formats that are only read: Tianshou, d3rlpy, OGBench, imitation and stable-baselines, and public files."""

import json
import shutil

import numpy as np
import pytest

import rollstore as rs
from helpers.foreign import DATA, assert_same, convert, counting, flat, notes, outline, write_hdf5
from helpers.optional import need, shared_fixture
from rollstore.formats.steps import columns

ENDS = {"both": "terminated", "unfinished": "cut"}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 300)


def expectations(folder):
    return np.load(folder / "expected.npz"), json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["single_cartpole", "single_wrapped", "vector_partial_dict", "vector_wrapped"])
def test_tianshou_rings_come_out_oldest_first(tmp_path, small_chunks, name):
    need("h5py")
    expected, described = expectations(DATA / "tianshou" / name)
    data = convert(DATA / "tianshou" / name / "buffer.hdf5", tmp_path / "data")
    for key, values in flat(data[:]).items():
        np.testing.assert_array_equal(values, expected[key], err_msg=key, strict=True)
    assert outline(data) == [(n, ENDS.get(e, e)) for n, e in zip(described["lengths"], described["ends"], strict=True)]
    np.testing.assert_array_equal(np.repeat(data.episodes["env"], data.episodes["length"]), expected["env_index"])
    assert (data.episodes["start"] == "unknown").sum() == sum(described["first_episode_head_overwritten"])
    assert ("cost" in data.extras) == (name == "vector_partial_dict")


def test_tianshou_without_next_observations_and_with_a_pickled_info(tmp_path):
    h5py, folder = need("h5py"), DATA / "tianshou" / "vector_wrapped"
    with h5py.File(shutil.copy(folder / "buffer.hdf5", tmp_path), "a") as file:
        del file["_meta/obs_next"]
        file.create_dataset("_meta/info/name", data=np.zeros(120, np.int8)).attrs["__data_type__"] = "pickled_ndarray"
    data, expected = convert(tmp_path / "buffer.hdf5", tmp_path / "data"), expectations(folder)[0]["next_obs"]
    expected[np.cumsum(data.episodes["length"]) - 1] = 0
    np.testing.assert_array_equal(data["next_obs"], expected)
    assert "name" not in data.extras
    assert "'_meta/info/name' holds pickled objects" in notes(data)


@pytest.mark.parametrize("name", ["continuous", "discrete", "tuple_obs"])
def test_d3rlpy_2(tmp_path, small_chunks, name):
    need("h5py")
    expected, described = expectations(DATA / "d3rlpy" / name)
    data = convert(DATA / "d3rlpy" / name / "buffer.h5", tmp_path / "data")
    ends = ["terminated" if flag else "truncated" for flag in described["readback_terminated"]]
    assert outline(data) == list(zip(described["lengths"], ends, strict=True))
    assert not data.episodes["has_final_obs"].any()
    inner = np.diff(expected["episode"], append=-1) == 0
    for key, values in flat(data[:], ("obs", "action", "next_obs")).items():
        rows = inner if key.startswith("next_obs") else slice(None)
        np.testing.assert_array_equal(values[rows], expected[key][rows].astype(values.dtype), err_msg=key)
    np.testing.assert_array_equal(data["reward"], expected["reward"].astype(np.float32))


def test_d3rlpy_2_names_a_ragged_episode(tmp_path):
    with need("h5py").File(shutil.copy(DATA / "d3rlpy" / "continuous" / "buffer.h5", tmp_path), "a") as file:
        file["actions_3"] = file.pop("actions_3")[:-1]
    with pytest.raises(rs.FormatError, match=r"'actions_3' must be float32 \(20, 1\)"):
        convert(tmp_path / "buffer.h5", tmp_path / "data")


def test_d3rlpy_1_is_cut_on_episode_terminals(tmp_path):
    arrays = counting([(3, "terminated"), (2, "truncated")])
    saved = {"observations": arrays["obs"], "actions": np.int32([0, 1, 2, 1, 0]), "rewards": arrays["reward"]}
    saved |= {"terminals": np.float32([0, 1, 1, 0, 0]), "episode_terminals": np.float32([0, 0, 1, 0, 1])}
    file = write_hdf5(need("h5py"), tmp_path / "in.h5", saved | {"discrete_action": True, "version": "1.0"})
    data = convert(file, tmp_path / "data")
    assert (outline(data), data.action_space.n, data.extras) == ([(3, "terminated"), (2, "truncated")], 3, {})
    assert "also set on rows that do not end an episode" in notes(data)


@pytest.mark.parametrize("chunk", [1, 100, 1 << 20])
def test_ogbench_rows_give_one_step_fewer(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(columns, "CHUNK_BYTES", chunk)
    rows = counting([(4, "terminated"), (1, "terminated"), (2, "terminated"), (3, "cut")])
    saved = {"observations": rows["obs"], "actions": rows["action"], "terminals": rows["terminated"]}
    np.savez_compressed(tmp_path / "maze.npz", **saved, qpos=rows["obs"] * 2)
    data = convert(tmp_path / "maze.npz", tmp_path / "data")
    assert outline(data) == [(3, "truncated"), (1, "truncated"), (2, "cut")]
    assert data["obs"][:, 0].tolist() == [10, 11, 12, 30, 40, 41]
    assert data["next_obs"][:, 0].tolist() == [11, 12, 13, 31, 41, 42]
    assert_same({"a": data["action"], "q": data["qpos"]}, {"a": data["obs"][:, :1] / 4, "q": data["obs"] * 2})
    assert not data["reward"].any()
    assert "no rewards" in notes(data)


def imitation_file(path, **changes):
    arrays = counting([(2, "truncated"), (1, "cut"), (3, "truncated")])
    obs = np.insert(arrays["obs"], [2, 3, 6], arrays["next_obs"][[1, 2, 5]], axis=0)
    saved = {"obs": obs, "acts": arrays["action"], "rews": arrays["reward"], "infos": np.array([{}] * 6)}
    np.savez_compressed(path, **saved | {"indices": [2, 3], "terminal": [True, False, True]} | changes)
    return arrays


def test_imitation_trajectories_have_an_extra_observation_each(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 60)
    arrays = imitation_file(tmp_path / "in.npz")
    data = convert(tmp_path / "in.npz", tmp_path / "data", done="truncated")
    assert_same(flat(data[:]), arrays)
    assert "left out: 'infos' holds Python objects" in notes(data)


@pytest.mark.parametrize("change", [{"indices": [3, 2]}, {"terminal": [True]}, {"obs": np.zeros((6, 2))}])
def test_imitation_names_a_key_that_does_not_fit(tmp_path, change):
    imitation_file(tmp_path / "in.npz", **change)
    with pytest.raises(rs.FormatError, match=f"'{next(iter(change))}'"):
        convert(tmp_path / "in.npz", tmp_path / "data")


def test_imitation_transitions_have_no_flags(tmp_path):
    arrays = counting([(2, "cut"), (3, "cut")])
    names = {"obs_old": "obs", "obs_new": "next_obs", "act": "action", "rew": "reward"}
    np.savez(tmp_path / "in.npz", **{key: arrays[name] for key, name in names.items()})
    assert outline(convert(tmp_path / "in.npz", tmp_path / "data")) == [(2, "cut"), (3, "cut")]


@pytest.mark.parametrize("done", [None, "terminated"])
def test_stable_baselines_flags_starts(tmp_path, done):
    arrays = counting([(2, "cut"), (1, "cut"), (2, "cut")])
    saved = {"obs": arrays["obs"], "actions": arrays["action"], "rewards": arrays["reward"]}
    np.savez(tmp_path / "in.npz", **saved, episode_starts=[True, False, True, True, False], episode_returns=[3, 3, 9])
    data = convert(tmp_path / "in.npz", tmp_path / "data", done=done)
    assert outline(data) == [(n, done or "truncated") for n in (2, 1, 2)]
    assert (data.episodes["return"].tolist(), data["next_obs"][:, 0].tolist()) == ([3, 3, 9], [11, 0, 0, 31, 0])


@pytest.mark.parametrize(
    ("name", "format", "episodes", "steps", "total"),
    [
        ("imitation_cartpole_final.npz", "imitation", 57, 26_964, 26_964),
        ("imitation_pendulum_final.npz", "imitation", 56, 11_200, -10606.4294),
        ("imitation_PPO2_CartPole-v1_300.npz", "imitation", 5, 2000, 2000),
        ("sb_expert_pendulum.npz", "stable-baselines", 100, 20_000, -14987.2801),
        ("minari_door_human-v2", "minari", 25, 6729, 20070.3308),
        ("d3rlpy_v1_cartpole.h5", "d3rlpy", 1582, 99_866, 99_866),
    ],
)
def test_public_files(tmp_path, name, format, episodes, steps, total):
    need("h5py")
    # These have only done flags.
    limits = {"imitation_cartpole_final.npz": 500, "imitation_pendulum_final.npz": 200}
    data = convert(shared_fixture(f"public/{name}"), tmp_path / "data", episode_length=limits.get(name))
    assert (data.metadata["source"]["format"], len(data.episodes["id"]), len(data)) == (format, episodes, steps)
    assert data.episodes["return"].sum() == pytest.approx(total, abs=1e-3)
