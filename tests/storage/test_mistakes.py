"""What is almost surely a mistake draws one warning."""

import numpy as np
import pytest

import rollstore as rs
from helpers.toy_envs import Count

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def data(tmp_path):
    return rs.collect(lambda: Count(6), None, tmp_path / "data", episodes=3, progress=False)


@pytest.fixture(params=["buffer", "writer"])
def target(request, tmp_path, data):
    if request.param == "buffer":
        yield (buffer := rs.ReplayBuffer(99, data.observation_space, data.action_space)), lambda: buffer
        return
    with rs.DatasetWriter(tmp_path / "new", data.observation_space, data.action_space) as writer:
        yield writer, lambda: writer.flush() or rs.Dataset(tmp_path / "new")


def test_steps_that_never_follow_on(target):
    with pytest.warns(UserWarning, match="obs is never the last next_obs") as caught:
        for t in range(20):
            target[0].add([0, t], [0], 1.0, [0, t + 1.001], False, False)
    assert len(caught) == 1


def test_a_loop_that_resets_without_a_flag_is_no_mistake(target):
    for t in range(20):
        target[0].add([0, t % 2], [0], 1.0, [0, t % 2 + 1], False, False)
    assert len(target[1]().episodes["id"]) == 10


def test_an_episode_that_falls_apart(target, data):
    episode = data.episode(0)
    with pytest.raises(UserWarning, match="stored as several episodes"):
        target[0].add_episode(episode | {"next_obs": episode["next_obs"] + 1e-6})
    assert not len(target[1]())


def test_an_episode_without_its_head_has_an_unknown_start(target, data):
    def part(steps):
        return {key: value[steps] if isinstance(value, np.ndarray) else value for key, value in data.episode(0).items()}

    target[0].add_episode(part(slice(2, None)))
    with pytest.warns(UserWarning, match="taken to begin at its reset"):
        target[0].add_episode(part(slice(3)))
    table = target[1]().episodes
    assert (table["start"].tolist(), table["has_seed"].tolist()) == (["unknown", "reset"], [False, True])
