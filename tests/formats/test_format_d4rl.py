"""D4RL and DSRL."""

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import assert_same, convert, counting, export, flat, notes, outline, read_hdf5, write_hdf5
from helpers.optional import need

h5py = need("h5py")
NAMES = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_obs",
    "terminals": "terminated",
    "timeouts": "truncated",
}


def d4rl(episodes, without=()):
    arrays = counting(episodes)
    return {key: arrays[name] for key, name in NAMES.items() if key not in without}


def test_with_next_observations_every_row_is_exact(tmp_path):
    episodes = [(3, "terminated"), (3, "truncated")]
    data = convert(write_hdf5(h5py, tmp_path / "in.hdf5", d4rl(episodes)), tmp_path / "data")
    assert_same(flat(data[:]), counting(episodes))
    assert (data.metadata["source"]["format"], notes(data)) == ("d4rl", "")


def test_without_them_no_row_is_borrowed_or_dropped(tmp_path):
    arrays = d4rl([(3, "terminated"), (3, "truncated")], ["next_observations"])
    data = convert(write_hdf5(h5py, tmp_path / "in.hdf5", arrays), tmp_path / "data")
    assert data.episodes["has_final_obs"].tolist() == [False, False]
    assert data.episodes["return"].tolist() == [1 + 2 + 3, 4 + 5 + 6]
    assert data["next_obs"][:, 0].tolist() == [11, 12, 0, 21, 22, 0]
    assert set(rs.Sampler(data, 500, device=None, seed=0).sample()["reward"].tolist()) == {1, 2, 3, 4, 5}
    assert "2 of 2 episodes lack their final observation" in notes(data)
    assert_same(read_hdf5(h5py, export(data, tmp_path / "out.hdf5", "d4rl")), arrays)


def test_a_timeout_need_not_be_at_the_declared_limit(tmp_path):
    episodes = [(5, "truncated"), (1, "truncated"), (6, "truncated")]
    arrays = d4rl(episodes) | {"metadata/max_episode_steps": np.int64(300)}
    data = convert(write_hdf5(h5py, tmp_path / "in.hdf5", arrays), tmp_path / "data", episode_length=300)
    assert outline(data) == episodes
    assert_same(read_hdf5(h5py, export(data, tmp_path / "out.hdf5", "d4rl")), arrays)


@pytest.mark.parametrize("compress", [False, True])
def test_dsrl_with_infos_and_odd_columns_comes_back_as_it_was(tmp_path, compress):
    arrays = d4rl([(2, "cut"), (3, "terminated"), (2, "cut")])
    arrays |= {key: arrays[key].astype(np.float32)[:, None] for key in ("rewards", "terminals")}
    arrays |= {"costs": np.ones((7, 1), np.float32), "infos/qpos": np.ones((7, 3)), "goal": np.arange(7)}
    saved = arrays | {"metadata/algorithm": "SAC", "metadata/policy/fc0/weight": np.ones((7, 2))}
    file = write_hdf5(h5py, tmp_path / "in.hdf5", saved, compression="gzip" if compress else None)
    data = convert(file, tmp_path / "data")
    assert set(data.extras) == {"cost", "qpos", "goal"}
    assert data.episodes["cost"].tolist() == [2, 3, 2]
    assert "left out: the arrays in 'metadata/policy/fc0'" in notes(data)
    written = read_hdf5(h5py, export(data, tmp_path / "out.hdf5", "d4rl", compress=compress))
    assert written.pop("metadata/algorithm") == b"SAC"
    assert_same(written, arrays)


def test_without_timeouts_the_limit_parts_episodes(tmp_path):
    episodes = [(4, "truncated"), (2, "terminated"), (4, "truncated"), (1, "cut")]
    file = write_hdf5(h5py, tmp_path / "in.hdf5", d4rl(episodes, ["timeouts", "next_observations"]))
    assert outline(convert(file, tmp_path / "data", episode_length=4)) == episodes
    with pytest.raises(rs.FormatError, match="pass episode_length="):
        convert(file, tmp_path / "unlimited")


def test_a_cut_inside_the_file_is_exported_as_a_timeout(tmp_path):
    data = convert(counting([(2, "cut"), (1, "terminated"), (2, "cut")]), tmp_path / "data")
    assert read_hdf5(h5py, export(data, tmp_path / "out.hdf5", "d4rl"))["timeouts"].tolist() == [0, 1, 0, 0, 0]


def test_rewards_added_since_the_import_are_not_narrowed(tmp_path):
    arrays = d4rl([(1, "terminated")])
    data = convert(arrays | {"rewards": np.ones(1, np.float32)}, tmp_path / "data")
    with rs.DatasetWriter(tmp_path / "data", data.observation_space, data.action_space, append=True) as writer:
        writer.add_episode(counting([(1, "terminated")]) | {"reward": np.array([0.1])})
    assert read_hdf5(h5py, export(tmp_path / "data", tmp_path / "out.hdf5", "d4rl"))["rewards"].tolist() == [1, 0.1]


@pytest.mark.parametrize("key", ["observations", "actions", "rewards", "terminals"])
def test_a_missing_key_is_named(tmp_path, key):
    with pytest.raises(rs.FormatError, match=f"in.hdf5: the key '{key}' is missing"):
        convert(write_hdf5(h5py, tmp_path / "in.hdf5", d4rl([(2, "cut")], [key])), tmp_path / "data")


def test_a_file_that_was_cut_short_is_refused(tmp_path):
    file = write_hdf5(h5py, tmp_path / "in.hdf5", d4rl([(9, "cut")]))
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(rs.FormatError, match="damaged"):
        convert(file, tmp_path / "data")


def test_an_info_key_that_turns_from_int_to_float_late_is_not_rounded(tmp_path):
    obs, box = np.zeros(100_000, np.float32), spaces.Box(0, 1, (100_000,))  # a few steps fill a chunk
    with rs.DatasetWriter(tmp_path / "data", box, spaces.Discrete(2), info=["x", "late", "name"]) as writer:
        for t in range(25):
            info = {"x": 0.5, "late": np.ones(2), "name": "end"} if t == 24 else {"x": 1}
            writer.add(obs, 0, 1.0, obs, t == 24, False, info=info)
    with pytest.warns(UserWarning, match="'name' is left out"):
        written = read_hdf5(h5py, export(tmp_path / "data", tmp_path / "out.hdf5", "d4rl"))
    assert written["infos/x"].tolist() == [1] * 24 + [0.5]
    assert written["infos/late"][-2:].tolist() == [[0, 0], [1, 1]]
    assert written["infos/_late"].tolist() == [False] * 24 + [True]
