"""What is almost surely a mistake is refused, or draws one warning if the steps are still right."""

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
    assert set(target[1]().episodes["start"][3:]) == {"unknown"}


def test_a_loop_that_resets_without_a_flag_is_no_mistake(target):
    for t in range(20):
        target[0].add([0, t % 2], [0], 1.0, [0, t % 2 + 1], False, False)
    assert len(target[1]().episodes["id"]) == 10


def test_an_episode_that_falls_apart(target, data):
    episode = data.episode(0)
    with pytest.raises(ValueError, match="got another at step 1"):
        target[0].add_episode(episode | {"next_obs": episode["next_obs"] + 1e-6})
    assert not len(target[1]())


def test_an_episode_without_its_head_has_an_unknown_start(target, data):
    def part(steps):
        return {key: value[steps] if isinstance(value, np.ndarray) else value for key, value in data.episode(0).items()}

    target[0].add_episode(part(slice(2, None)))
    with pytest.raises(ValueError, match="6 steps that its length says, got 3"):
        target[0].add_episode(part(slice(3)))
    target[0].add_episode(part(slice(3)) | {"length": 3})
    target[0].add_episode(part(slice(1, 3)) | {"start": "unknown"})
    table = target[1]().episodes
    assert table["start"].tolist() == ["unknown", "reset", "unknown"]
    assert table["has_seed"].tolist() == [False, True, False]


def test_values_that_have_no_place_are_refused(target, data):
    with pytest.raises(ValueError, match=r"\['cost'\] are not among the extras.*extras="):
        target[0].add_episode(data.episode(0) | {"cost": np.ones(6)})
    assert not len(target[1]())


def test_a_writer_does_not_drop_an_episodes_infos(tmp_path, data):
    with rs.DatasetWriter(tmp_path / "new", data.observation_space, data.action_space) as writer:
        for infos in ({"info": {"t": np.arange(6)}}, {"infos": [{"t": 0}] * 7}):
            with pytest.raises(ValueError, match="info="):
                writer.add_episode(data.episode(0) | infos)
