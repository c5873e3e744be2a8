"""A writer refuses whatever use of episode ids would leave its dataset unreadable."""

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import CHOICE, NUMBER
from helpers.rows import Rows
from rollstore.storage.block import Block
from rollstore.storage.folder import create_dataset
from rollstore.storage.shares import ShareWriter


@pytest.fixture
def path(tmp_path):
    create_dataset(tmp_path / "data", NUMBER, CHOICE)
    return tmp_path / "data"


def play(writer, id, length):
    rows = Rows(writer)
    rows.start(0, 0, id=id)
    for step in range(length):
        rows.step(0, 0, 1.0, step + 1, step == length - 1)


def lengths(path):
    data = rs.Dataset(path)
    data.verify()
    return dict(zip(data.episodes["id"].tolist(), data.episodes["length"].tolist(), strict=True))


def test_an_id_is_used_once_in_all_attempts_unless_it_is_dropped(path):
    with ShareWriter(path, share=0, num_envs=1) as writer:
        play(writer, 4, 2)
        with pytest.raises(ValueError, match="unused episode id, got 4"):
            play(writer, 4, 3)
        Rows(writer).start(0, 0, id=2)  # An id is not used until its episode has a step.
        play(writer, 2, 1)
    with ShareWriter(path, share=0, num_envs=1) as writer:
        with pytest.raises(ValueError, match="unused episode id, got 2"):
            play(writer, 2, 3)
        writer.trim(2, 1, 0)
        play(writer, 2, 5)
        play(writer, 0, 1)
    assert lengths(path) == {0: 1, 2: 5, 4: 2}


def test_a_writer_that_is_given_ids_makes_up_none(path):
    with ShareWriter(path, share=0, num_envs=1) as first, ShareWriter(path, share=1, num_envs=1) as second:
        play(first, 0, 1)
        play(second, 1, 2)
        with pytest.raises(ValueError, match="starts one without"):
            first.add([0], [0], [0.0], [1], [False], [False])
    assert lengths(path) == {0: 1, 1: 2}


def test_no_episode_goes_on_over_the_step_that_a_refusal_left_out(path):
    with ShareWriter(path, share=0, num_envs=2) as writer:
        rows, zeros = Rows(writer), np.zeros(2, int)
        rows.start(1, 0, id=0)
        rows.step(1, 0, 1.0, 1)
        rows.start(0, 0, id=0)
        both = dict.fromkeys(["obs", "action", "reward", "terminated", "truncated"], zeros)
        with pytest.raises(ValueError, match="unused episode id"):
            rows.write(Block(np.arange(2), both))
        with pytest.raises(ValueError, match="env 1: expected an episode's first observation"):
            rows.step(1, 0, 1.0, 3)
        play(writer, 1, 2)
    assert lengths(path) == {0: 1, 1: 2}


def test_only_what_is_there_is_trimmed(path):
    with ShareWriter(path, share=0, num_envs=1) as writer:
        play(writer, 2, 5)
        writer.trim(2, 5, 3)
        rows = Rows(writer)
        rows.start(0, 0, id=4)
        rows.step(0, 0, 1.0, 1)
        writer.flush()
        for trim in [(2, 5, 3), (2, 2, 1), (2, 3, 4), (0, 1, 0), (4, 1, 0)]:
            with pytest.raises(ValueError, match="cannot trim episode"):
                writer.trim(*trim)
    assert lengths(path) == {2: 3, 4: 1}


def test_a_writer_of_pictures_refuses_too(tmp_path):
    camera = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    create_dataset(tmp_path, camera, CHOICE, compress=rs.Jpeg())
    picture = np.zeros(camera.shape, np.uint8)
    with pytest.raises(ValueError, match="unused episode id"), ShareWriter(tmp_path, share=0, num_envs=None) as writer:
        rows = Rows(writer)
        for _ in range(2):
            rows.start(0, picture, id=3)
            rows.step(0, 0, 1.0, picture, True)
    assert lengths(tmp_path) == {3: 1}
