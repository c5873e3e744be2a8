"""The annotated datasets that release 907b257 wrote open whole. Run as a script, with that release, this wrote them."""

import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs

FOLDER = Path(__file__).parents[1] / "data" / "rollstore" / "release-907b257"
CODECS = {"annotated-v1": False, "annotated-v2": rs.Jpeg()}
TASKS = [{"length": 2}, {"length": 3, "goal": (1, b"x")}, {"length": 2, "name": "é"}, {"length": 1}]


class Fade(gym.Env):
    """A flat picture that gets brighter. Episodes 0 and 2 have the same length and return."""

    observation_space = gym.spaces.Box(0, 255, (16, 24, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.step_count, self.length = 0, (options or TASKS[0])["length"]
        return np.zeros((16, 24, 3), np.uint8), {}

    def step(self, action):
        self.step_count += 1
        return np.full((16, 24, 3), 40 * self.step_count, np.uint8), 0.5, self.step_count == self.length, False, {}


def write(path, compress):
    options = {"seed": 0, "compress": compress, "progress": False}
    data = rs.collect(Fade, None, path, tasks=TASKS[:3], **options)
    data.annotate(steps={"early": np.arange(7, dtype=np.int16)}, episodes={"score": [0.5, 1.5, 2.5]})
    data = rs.collect(Fade, None, path, tasks=TASKS, resume=True, **options)
    steps = {"word": list("abcdefgé"), "parts": {"wide": np.arange(16.0).reshape(8, 2), "odd": np.arange(8) % 2 == 1}}
    data.annotate(steps=steps, episodes={"success": [True, False, False, True], "note": ["a", "bb", "", "é"]})
    data.select([3, 1]).annotate(steps={"viewed": np.arange(4.0)}, episodes={"place": [0, 1]})


def check(data):
    data.verify()
    assert data.tasks == TASKS and data.episodes["task"].tolist() == [0, 1, 2, 3]
    assert data.episodes["length"].tolist() == [2, 3, 2, 1]
    assert data["next_obs"][:, 0, 0, 0].tolist() == [40, 80, 40, 80, 120, 40, 80, 40]
    assert data["word"].tolist() == list("abcdefgé") and data["parts/odd"].tolist() == [False, True] * 4
    assert data["parts/wide"].ravel().tolist() == list(range(16))
    assert data.episodes["success"].tolist() == [True, False, False, True]
    assert data.episodes["note"].tolist() == ["a", "bb", "", "é"]
    early, viewed = data.select([2, 0, 1]), data.select([1, 3])
    assert early["early"].tolist() == [5, 6, 0, 1, 2, 3, 4] and early["early"].dtype == np.int16
    assert early.episodes["score"].tolist() == [2.5, 0.5, 1.5]
    assert viewed["viewed"].tolist() == [1, 2, 3, 0] and viewed.episodes["place"].tolist() == [1, 0]
    assert "early" not in viewed and "place" not in early.episodes


@pytest.mark.parametrize("name", CODECS)
def test_all_that_was_stored_is_there(name):
    check(rs.Dataset(FOLDER / name))


@pytest.mark.parametrize("name", CODECS)
def test_it_takes_more_annotations(name, tmp_path):
    data = rs.Dataset(shutil.copytree(FOLDER / name, tmp_path / "data")).annotate(episodes={"new": [1, 2, 3, 4]})
    check(data)
    assert data.episodes["new"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("name", CODECS)
def test_a_copy_has_all_of_it(name, tmp_path):
    check(rs.save(rs.Dataset(FOLDER / name), tmp_path / "copy"))


if __name__ == "__main__":
    for name, compress in CODECS.items():
        write(Path(sys.argv[1]) / name, compress)
        check(rs.Dataset(Path(sys.argv[1]) / name))
