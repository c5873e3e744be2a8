"""Infos whose keys come and go, and metadata."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from helpers.dataset_model import CHOICE, NUMBER, add_counting, assert_same, counting_dataset, episodes_of

VALUES = [
    *(None, True, 2**70, -0.0, 5e-324, float("nan"), float("-inf"), "", 'é🙂"\n\0', b"\xff\0", [], (), {}),
    *(np.float32(0.1), np.uint64(2**64 - 1), np.True_, np.array(3, np.int8), np.zeros((0, 2)), np.eye(2, dtype="f2")),
    *([1, (2.5, ["x"])], {"$": "array", 3: None, (1, 2): {"$": 1}}, np.array([None, {"a": 1}], object)),
]


def with_infos(path, infos, keys, length=None):
    with rs.DatasetWriter(path, NUMBER, CHOICE, info=keys) as writer:
        for at, info in enumerate(infos):
            writer.add(at, 0, 1, at + 1, length is not None and at % length == length - 1, False, info=info)
    return rs.Dataset(path)


@pytest.mark.parametrize("seed", range(5))
def test_random_infos_come_back_whole_and_survive_copying(tmp_path, seed):
    rng = np.random.default_rng(seed)
    infos = [{key: VALUES[rng.integers(len(VALUES))] for key in "abc" if rng.random() < 0.6} for _ in range(30)]
    whole = with_infos(tmp_path / "whole", infos, True, length=10)
    assert_same([episode["infos"] for episode in episodes_of(whole)], [[{}, *infos[at:][:10]] for at in (0, 10, 20)])
    keyed = with_infos(tmp_path / "keyed", infos, ["a", "b"], length=10)
    for key in "ab":
        assert keyed["info"][f"_{key}"].tolist() == [key in info for info in infos]
        assert_same(keyed["info"][key].tolist(), [info.get(key) for info in infos])
    for name, data in ("whole", whole), ("keyed", keyed):
        with rs.DatasetWriter(tmp_path / f"{name} copy", NUMBER, CHOICE, info=data.info) as writer:
            for episode in episodes_of(data):
                writer.add_episode(episode)
        for copy in rs.Dataset(writer.path), rs.save(data, tmp_path / f"{name} saved"):
            assert_same(episodes_of(copy), episodes_of(data))


def test_each_key_reads_back_only_where_it_was_given(tmp_path):
    infos = [{"a": 0.0}, {"a": 1.0, "b": 5}, {"a": 2.0, "b": 6, "episode": {"r": 2.0, "l": 2}}]
    episode = counting_dataset(tmp_path / "plain", [2]).episode(0) | {"infos": infos}
    for name, keys in ("whole", True), ("keyed", ["b", "episode", "never"]):
        with rs.DatasetWriter(tmp_path / name, NUMBER, CHOICE, info=keys) as writer:
            writer.add_episode(episode)
    assert_same(rs.save(rs.Dataset(tmp_path / "whole"), tmp_path / "saved").episode(0)["infos"], infos)
    keyed = rs.Dataset(tmp_path / "keyed")
    assert {key: column.tolist() for key, column in keyed["info"].items()} == {
        "b": [5, 6],
        "_b": [True, True],
        "episode": [None, {"r": 2.0, "l": 2}],
        "_episode": [False, True],
        "never": [0, 0],
        "_never": [False, False],
    }
    assert keyed.episodes["info"]["b"].tolist() == [6]
    assert keyed[1]["info"]["episode"] == {"r": 2.0, "l": 2}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, None, 0.5], np.array([0, 0, 0.5])),
        ([None, 2**53 + 1, 3], np.array([0, 2**53 + 1, 3])),
        ([True, None, False], np.array([True, False, False])),
        ([None, np.float32(0.1), None], np.float32([0, 0.1, 0])),
        ([None, np.uint8([1, 2]), None], np.uint8([[0, 0], [1, 2], [0, 0]])),
        (["a", None, 1], np.array(["a", None, 1], object)),
    ],
)
def test_a_column_has_one_dtype_and_shape_wherever_it_is_read(tmp_path, values, expected):
    data = with_infos(tmp_path, [{} if value is None else {"x": value} for value in values], ["x"])
    assert_same(data["info"]["x"], expected)
    for at in range(3):
        assert_same(data[at : at + 1]["info"]["x"], expected[at : at + 1])
    assert_same(data[0:0]["info"]["x"], expected[:0])


@pytest.mark.parametrize(
    "values",
    [[2**53 + 1, 0.5], [2**64 - 1, -1], [np.int64([2**53 + 1]), np.ones(1)], [np.ones(1), np.ones(2)], [2**70, 1]],
)
def test_values_that_no_dtype_holds_together_stay_as_they_are(tmp_path, values):
    data = with_infos(tmp_path, [{"x": value} for value in values], ["x"])
    assert_same(data["info"]["x"].tolist(), values)


def test_a_key_that_changes_its_type_late_is_not_cast(tmp_path, monkeypatch):
    monkeypatch.setattr("rollstore.storage.source._PROBE_STEPS", 1)
    values = [np.float32(1), 0.1, 2**53 + 1, "text", np.ones(2)]
    data = with_infos(tmp_path, [{"x": value} for value in values], ["x"])
    assert [np.asarray(data[at]["info"]["x"]).tolist() for at in range(5)] == [1, 0.1, 2**53 + 1, "text", [1, 1]]


@pytest.mark.parametrize("keys", [True, ["x", "episode"]])
def test_a_batched_info_is_the_same_as_a_list_of_dicts(tmp_path, keys):
    mask = np.array([False, True])
    batched = {"x": np.int64([3, 4]), "episode": {"r": np.float32([0, 7]), "_r": mask}, "_episode": mask}
    listed = [{"x": np.int64(3)}, {"x": np.int64(4), "episode": {"r": np.float32(7)}}]
    for name, info in ("batched", batched), ("listed", listed):
        with rs.DatasetWriter(tmp_path / name, NUMBER, CHOICE, num_envs=2, info=keys) as writer:
            writer.add([0, 0], [0, 0], [1, 1], [1, 1], [0, 0], [0, 0], info=info)
    assert_same(episodes_of(rs.Dataset(tmp_path / "batched")), episodes_of(rs.Dataset(tmp_path / "listed")))


@pytest.mark.parametrize("value", [range(3), np.ndarray, np.longdouble(1)])
def test_an_object_that_would_not_come_back_is_refused(tmp_path, value):
    with pytest.raises(TypeError, match=f"info/what: .* got {type(value).__name__}.*info="):
        with_infos(tmp_path, [{"what": value}], True)


def test_an_array_that_cannot_be_read_is_refused_by_name(tmp_path):
    class OnAnotherDevice:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("copy it to the host first")

    with pytest.raises(TypeError, match=r"^info/value: .*host first"):
        with_infos(tmp_path, [{"value": OnAnotherDevice()}], True)


def test_reading_unpickles_nothing(tmp_path, monkeypatch):
    with_infos(tmp_path, [{"x": value} for value in VALUES], True)
    for name in "load", "loads", "Unpickler":
        monkeypatch.delattr(pickle, name)
    data = rs.Dataset(tmp_path)
    assert_same([info["x"] for info in data.episode(0)["infos"][1:]], VALUES)
    assert data.observation_space == NUMBER


def test_metadata_is_kept_as_json_and_appending_updates_it(tmp_path):
    given = {"who": "Zoë", "sizes": (1, np.int8(2)), "mean": np.float32([0.5]), "at": Path("a"), "top": float("inf")}
    counting_dataset(tmp_path, [1], metadata=given)
    with rs.DatasetWriter(tmp_path, NUMBER, CHOICE, append=True, metadata={"who": None}) as writer:
        add_counting(writer, 5, 1)
    metadata = rs.Dataset(tmp_path).metadata
    versions = metadata.pop("versions")
    assert (versions["rollstore"], versions["numpy"]) == (rs.__version__, np.__version__)
    assert_same(metadata, {"who": None, "sizes": [1, 2], "mean": [0.5], "at": "a", "top": float("inf")})
