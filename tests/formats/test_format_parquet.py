import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from rollstore.nested import leaves

parquet = need("pyarrow.parquet")


@pytest.fixture
def data(tmp_path):
    space = spaces.Dict(image=spaces.Box(0, 255, (2, 3), np.uint8), name=spaces.Text(4), speed=spaces.Box(-9, 9, ()))
    observe = lambda t: {"image": np.full((2, 3), t, np.uint8), "name": f"={t}", "speed": np.float32(t / 3)}  # noqa: E731
    with rs.DatasetWriter(tmp_path / "data", space, spaces.Box(-9, 9, (2,)), info=["lives"]) as writer:
        for t in range(7):
            writer.add(observe(t), np.float32([t, -t]), t / 7, observe(t + 1), t == 2, t == 4, info={"lives": 9 - t})
        writer.cut()
        writer.add_episode(FRAGMENT)
    return rs.Dataset(tmp_path / "data").annotate(episodes={"won": [True, False, False, True]})


ONE = {"image": np.ones((1, 2, 3), np.uint8), "name": ["a"], "speed": np.float32([1])}
FRAGMENT = {"obs": ONE, "next_obs": ONE, "action": np.float32([[0, 0]]), "reward": [1], "has_final_obs": False}
FRAGMENT |= {"terminated": [False], "truncated": [True]}


def test_pandas_reads_a_row_for_each_step(data, tmp_path):
    frame = need("pandas").read_parquet(rs.export(data, tmp_path / "steps.parquet", "parquet"))
    assert frame["episode_id"].tolist() == [0, 0, 0, 1, 1, 2, 2, 3] and frame["timestep"].tolist()[:4] == [0, 1, 2, 0]
    assert frame["episode_won"].tolist() == [True] * 3 + [False] * 4 + [True] and frame["info/lives"][1] == 8
    assert np.array_equal(np.stack(frame["action"]), data["action"]) and frame["obs/name"][1] == "=1"
    assert frame["has_next_obs"].tolist() == [True] * 7 + [False]


def test_convert_reads_it_back(data, tmp_path):
    back = rs.convert(rs.export(data, tmp_path / "steps.parquet", "parquet"), tmp_path / "back", progress=False)
    for name, values in leaves({key: tree for key, tree in data[:].items() if key != "info"}).items():
        assert np.array_equal(back[name], values) and back[name].dtype == values.dtype, name
    for column in ("length", "end", "has_final_obs"):
        assert back.episodes[column].tolist() == data.episodes[column].tolist()


def test_an_empty_dataset_has_its_columns(data, tmp_path):
    table = parquet.read_table(rs.export(data.select([]), tmp_path / "steps.parquet", "parquet"))
    assert len(table) == 0 and table.schema.field("action").type.list_size == 2
