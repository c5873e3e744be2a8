"""The real LeRobot loads what is exported, with equal values. Run by `make test-lerobot`."""

import os
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from helpers.pictures import record

os.environ["HF_HUB_OFFLINE"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|no flag)")
ROBOT = Path(__file__).parents[1] / "data/robot"


def assert_loads(data, path, names, tolerance=0):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    rs.export(data, path / "out", "lerobot", fps=data.metadata.get("fps", 30))
    theirs, ours = LeRobotDataset("local/out", root=path / "out", return_uint8=True), {key: data[key] for key in names}
    assert len(theirs) == len(data) and theirs.num_episodes == len(data.episodes["id"])
    for step in range(len(data)):
        item = theirs[step]
        for key, name in names.items():
            expected, got = ours[key][step], np.asarray(item[name])
            if np.ndim(expected) == 3:
                got = got.transpose(1, 2, 0) * (1 if got.dtype == np.uint8 else 255)
                assert np.abs(got - expected.astype(float)).mean() <= tolerance + 1e-4, (key, step)
            else:
                np.testing.assert_equal(got, expected)


@pytest.mark.parametrize("name", ["lerobot_v3", "lerobot_v21"])
def test_a_selection_of_converted_episodes(tmp_path, name):
    data = rs.convert(ROBOT / name / "dataset", tmp_path / "data").select([2, 0, 1])
    names = {f"obs/{key}": f"observation.{key}" for key in data.observation_space}
    assert_loads(data, tmp_path, names | {"action": "action", "reward": "next.reward", "instruction": "task"})


@pytest.mark.parametrize(
    "compress",
    [False, rs.Jpeg(), *map(rs.Video, ("av1", "mpeg4")), rs.Video("h264", 30, 9), rs.Video("hevc", 30, 5)],
    ids=repr,
)
def test_a_recorded_dataset(tmp_path, compress):
    data = record(tmp_path / "data", compress, shape=(64, 80, 3), metadata={"fps": 20})
    names = {
        "obs/top": "observation.top",
        "obs/depth": "observation.depth",
        "action": "action",
        "terminated": "next.done",
    }
    assert_loads(data, tmp_path, names, tolerance=compress == rs.Jpeg())  # JPEG decoders round differently.


def test_episodes_that_start_between_keyframes(tmp_path):
    from helpers.encoders import ENCODERS, with_video
    from helpers.robots import copied

    for kind, encoder in ENCODERS.items():
        source = with_video(copied("lerobot_v3/dataset", tmp_path / kind), *encoder)
        data = rs.convert(source, tmp_path / kind / "data").select([3, 1, 2])
        assert_loads(data, tmp_path / kind, {"obs/images.top": "observation.images.top"})
