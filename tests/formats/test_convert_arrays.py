"""Dicts and npz files: spellings, boundaries, bad input and memory."""

import logging
import pickle
import sys
import tracemalloc
from collections import deque

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import assert_same, convert, counting, flat, notes, outline
from rollstore.formats.steps import columns

EPISODES = [(3, "terminated"), (1, "truncated"), (4, "cut"), (2, "terminated"), (2, "cut")]


def with_bare_done(arrays):
    arrays["done"] = arrays.pop("terminated") | arrays.pop("truncated")
    return arrays


def test_a_dict_comes_back_exactly_with_its_unmarked_boundaries(tmp_path, caplog):
    arrays = counting(EPISODES)
    with caplog.at_level(logging.WARNING, "rollstore"):
        data = convert(arrays, tmp_path / "data")
    assert_same(flat(data[:]), arrays)
    assert outline(data) == EPISODES
    assert data.metadata["source"]["format"] == "arrays"
    assert "2 of 5 episodes break off" in notes(data)
    assert "2 of 5 episodes break off" in caplog.text


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("flag", ["?", "u1", ">i4", "<f4", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_files_as_users_save_them(tmp_path, monkeypatch, save, flag, order):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 150)
    clean = counting(EPISODES)
    saved = {key: np.asarray(clean[key], ">f4", order=order) for key in ("obs", "action", "next_obs")}
    saved |= {key: clean[key].astype(flag)[:, None] for key in ("terminated", "truncated")}
    saved |= {"reward": clean["reward"].astype(">f4")[:, None], "speed": np.arange(12, dtype=">i2")}
    saved |= {"gamma": 0.99, "seeds": np.arange(5), "config": np.array({"lr": 1})}
    with open(tmp_path / "no-suffix", "wb") as file:
        save(file, **saved)
    data = convert(tmp_path / "no-suffix", tmp_path / "data")
    assert_same(flat(data[:]), clean)
    assert outline(data) == EPISODES
    np.testing.assert_array_equal(data["speed"], np.arange(12, dtype=np.int16), strict=True)
    assert all(f"left out: '{key}'" in notes(data) for key in ("gamma", "seeds", "config"))


def test_a_bare_done_is_refused_unless_explained(tmp_path):
    arrays = with_bare_done(counting([(2, "truncated"), (3, "truncated")]))
    with pytest.raises(rs.FormatError, match=r"episode_length= .* done='terminated' or done='truncated'"):
        convert(arrays, tmp_path / "guessed")
    assert not list(tmp_path.iterdir())
    assert outline(convert(arrays, tmp_path / "limit", episode_length=3)) == [(2, "terminated"), (3, "truncated")]
    for done in ("terminated", "truncated"):
        assert outline(convert(arrays, tmp_path / done, done=done)) == [(2, done), (3, done)]
    timeouts = arrays | {"timeouts": np.arange(5) == 4}
    assert outline(convert(timeouts, tmp_path / "timeouts")) == [(2, "terminated"), (3, "truncated")]


def test_the_time_limit_shows_no_termination_where_the_start_is_unknown(tmp_path):
    arrays = with_bare_done(counting([(3, "truncated"), (2, "terminated"), (3, "truncated")]))
    rows = list(zip(*(arrays[key] for key in ("obs", "action", "reward", "next_obs", "done")), strict=True))
    data = convert(deque(rows, maxlen=7), tmp_path / "ring", episode_length=3)
    assert outline(data) == [(2, "truncated"), (2, "terminated"), (3, "truncated")]
    with pytest.raises(rs.FormatError, match=r"fragments.*done='terminated'"):
        convert([rows[row] for row in (0, 5, 1, 6, 2, 7)], tmp_path / "in turns", episode_length=3)


def test_flags_that_are_never_set_do_not_join_episodes(tmp_path):
    arrays = counting([(2, "truncated"), (2, "truncated")])
    del arrays["next_obs"], arrays["truncated"]
    with pytest.raises(rs.FormatError, match="episode_length"):
        convert(arrays, tmp_path / "data")
    assert outline(convert(arrays, tmp_path / "data", episode_length=2)) == [(2, "truncated")] * 2


def test_rewards_under_a_near_name_never_become_zeros(tmp_path):
    arrays = counting(EPISODES)
    rewards = arrays.pop("reward")
    assert np.array_equal(convert(arrays | {"Rewards": rewards}, tmp_path / "data")["reward"], rewards)
    for name in ("r", "step_reward"):
        with pytest.raises(rs.FormatError, match=f"'{name}' may hold the rewards"):
            convert(arrays | {name: rewards}, tmp_path / name)


@pytest.mark.parametrize("seed", range(40))
def test_boundaries_match_a_plain_model_at_any_chunk_size(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(columns, "CHUNK_BYTES", int(rng.integers(1, 400)))
    ends = ["terminated", "truncated", "cut"]
    arrays = counting([(int(rng.integers(1, 9)), ends[rng.integers(3)]) for _ in range(8)])
    limit, total = [None, 1, 3, 4][seed % 4], len(arrays["reward"])
    with_next = seed % 3 > 0

    expected, length = [], 0
    for row in range(total):
        length += 1
        end = "terminated" if arrays["terminated"][row] else "truncated" if arrays["truncated"][row] else None
        end = end or ("truncated" if length == limit else None)
        broken = row + 1 == total or (with_next and (arrays["next_obs"][row] != arrays["obs"][row + 1]).any())
        if end or broken:
            expected.append((length, end or "cut"))
            length = 0

    np.savez(tmp_path / "rows.npz", **{key: value for key, value in arrays.items() if with_next or key != "next_obs"})
    data = convert(tmp_path / "rows.npz", tmp_path / "data", episode_length=limit)
    assert outline(data) == expected
    assert (data.episodes["has_final_obs"] == with_next).all()
    if not with_next:
        arrays["next_obs"] = np.roll(arrays["obs"], -1, axis=0)
        arrays["next_obs"][np.cumsum([n for n, _ in expected]) - 1] = 0
    keys = ("obs", "action", "reward", "next_obs")
    assert_same(flat(data[:], keys), flat(arrays, keys))


def test_nested_text_and_discrete_values_and_lists(tmp_path):
    obs = {
        "arm": (np.ones((3, 2), np.float16), np.array([[1], [2], [2**53 + 1]])),
        "order": np.array(["", "héllo", "x"], object),
    }
    arrays = {"observations": obs, "actions": [0, 4, 1], "rewards": [0, 0.5, 1], "terminals": [0, 0, 1]}
    data = convert(
        arrays | {"costs": [[1], [0], [1]], "infos": {"x": [1.0, 2.0, 3.0]}, "discount": [1, 1, 0]}, tmp_path / "d"
    )
    assert_same(flat(data[:], ["obs"]), flat({"obs": obs}, ["obs"]))
    assert data.action_space == spaces.Discrete(5)
    assert (data["cost"].tolist(), data["x"].tolist(), data["discount_"].tolist()) == ([1, 0, 1], [1, 2, 3], [1, 1, 0])
    assert "'discount' is stored as the extra 'discount_'" in notes(data)


@pytest.mark.parametrize("marker", [{"episode": [7, 7, 3, 3, 3]}, {"is_first": [1, 0, 1, 0, 0]}])
def test_episode_numbers_and_start_flags_part_episodes(tmp_path, monkeypatch, marker):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1)
    arrays = {key: counting([(2, "cut"), (3, "cut")])[key] for key in ("obs", "action", "reward")}
    assert outline(convert(arrays | marker, tmp_path / "data")) == [(2, "cut"), (3, "cut")]


def test_a_pickled_dict_and_a_datasets_own_steps_convert(tmp_path):
    arrays = counting(EPISODES)
    (tmp_path / "rows.pkl").write_bytes(pickle.dumps(arrays))
    again = convert(convert(tmp_path / "rows.pkl", tmp_path / "first")[:], tmp_path / "second")
    assert_same(flat(again[:]), arrays)


def test_next_obs_of_a_wider_dtype_loses_nothing(tmp_path):
    arrays = counting([(2, "terminated")])
    arrays["next_obs"] = arrays["next_obs"].astype(np.float64) + np.array([[0], [1e-9]])
    data = convert(arrays, tmp_path / "data")
    np.testing.assert_array_equal(data["next_obs"], arrays["next_obs"], strict=True)
    assert outline(data) == [(2, "terminated")]


def test_dtypes_narrow_and_no_rows_make_an_empty_dataset(tmp_path):
    arrays = counting(EPISODES)
    assert convert(arrays, tmp_path / "narrow", dtypes={"obs": "float16"}, compress=True)["obs"].dtype == np.float16
    assert len(convert({key: value[:0] for key, value in arrays.items()}, tmp_path / "empty")) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": None}, "'action' .* is missing"),
        ({"reward": np.zeros(11)}, "'reward' has 11 rows, where 12"),
        ({"obs": np.zeros((13, 2))}, "'obs' has 13 rows, where 12"),
        ({"cost": np.zeros(3)}, "'cost' has 3 rows"),
        ({"obs": [[1.0]] * 11 + [[1.0, 2.0]]}, "'obs'.* rows of one shape"),
        ({"next_obs": np.zeros((12, 3))}, "next_obs must be like"),
        ({"terminated": np.r_[np.zeros(11), np.nan]}, "'terminated' must hold only 0 and 1, got nan"),
        ({"truncated": np.zeros((12, 2))}, r"'truncated' must have the shape \(N,\)"),
        ({"reward": 1.0}, "'reward' is a single value"),
        ({"action": np.zeros(12, complex)}, "'action' holds complex128"),
        ({"value_gamma": np.ones(12)}, "already n-step"),
        ({"reward": np.ones((12, 3)), "terminated": None, "done": np.zeros(12)}, "already n-step"),
        ({"terminated": None, "truncated": None, "next_obs": None}, "nothing tells where episodes end"),
    ],
)
def test_bad_arrays_name_the_key_and_leave_nothing(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 100)
    arrays = {key: value for key, value in (counting(EPISODES) | change).items() if value is not None}
    with pytest.raises(rs.FormatError, match=message):
        convert(arrays, tmp_path / "data")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"name,age\n1,2\n", "not an npz, HDF5, pickle.*nor a CSV file whose header"),
        (pickle.dumps(3), "no known format has just one int"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04 and no more", "damaged"),
        (pickle.dumps({"weights": 1}), r"no known format has the keys \['weights'\]"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(rs.FormatError, match=message):
        convert(tmp_path / "data.npz", tmp_path / "data")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_raises_or_gives_the_same_steps(tmp_path, save):
    arrays = counting(EPISODES)
    save(tmp_path / "clean.npz", **arrays)
    clean, refused = (tmp_path / "clean.npz").read_bytes(), 0
    for position in range(0, clean.index(b"PK\x01\x02"), 13):
        (tmp_path / "bad.npz").write_bytes(clean[:position] + bytes([clean[position] ^ 4]) + clean[position + 1 :])
        try:
            assert_same(flat(convert(tmp_path / "bad.npz", tmp_path / "data", overwrite=True)[:]), arrays)
        except rs.FormatError:
            refused += 1
    assert refused > 30


def test_a_failed_overwrite_keeps_the_old_dataset(tmp_path):
    arrays = counting(EPISODES)
    convert(arrays, tmp_path / "data")
    with pytest.raises(FileExistsError):
        convert(arrays, tmp_path / "data")
    with pytest.raises(rs.FormatError):
        convert(arrays | {"terminated": np.full(12, 2)}, tmp_path / "data", overwrite=True)
    assert_same(flat(rs.Dataset(tmp_path / "data")[:]), arrays)
    assert len(convert(counting([(1, "cut")]), tmp_path / "data", overwrite=True)) == 1


def test_a_source_is_never_replaced_by_its_dataset(tmp_path):
    np.savez(tmp_path / "rows.npz", **counting(EPISODES))
    for path in (tmp_path, tmp_path / "rows.npz"):
        with pytest.raises(ValueError, match="its own source"):
            convert(tmp_path / "rows.npz", path, overwrite=True)


@pytest.mark.parametrize("option", [{"format": "csv"}, {"done": True}, {"episode_length": 0}, {"episode_length": 2.5}])
def test_bad_options_are_named(tmp_path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        convert(counting(EPISODES), tmp_path / "data", **option)


@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez_compressed, "C"), (np.savez, "F")])
def test_a_large_npz_streams_with_a_progress_bar(tmp_path, capsys, monkeypatch, save, order):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(columns, "CHUNK_BYTES", 1 << 20)
    rows = 100_000
    obs = np.zeros((rows, 250), np.float32, order=order)
    obs[:, 0] = np.arange(rows)
    save(tmp_path / "big.npz", obs=obs, action=obs[:, :2], reward=obs[:, 0], truncated=np.arange(rows) % 1000 == 999)
    tracemalloc.start()
    try:
        data = rs.convert(tmp_path / "big.npz", tmp_path / "data")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < obs.nbytes / 4
    np.testing.assert_array_equal(data[rows - 1500 : rows]["obs"], obs[-1500:])
    assert "100%" in capsys.readouterr().err
