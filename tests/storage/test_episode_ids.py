"""A writer refuses whatever use of episode ids would leave its dataset unreadable."""

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import CHOICE, NUMBER
from rollstore.storage.bulk import begin_episodes
from rollstore.storage.folder import create_dataset
from rollstore.storage.shares import ShareWriter


@pytest.fixture
def path(tmp_path):
    create_dataset(tmp_path / "data", NUMBER, CHOICE)
    return tmp_path / "data"


def add(writer, obs, *, ends=False, envs=(0,)):
    values = np.full(len(envs), obs)
    writer.add(values, values, values, values + 1, [ends] * len(envs), [False] * len(envs), envs=list(envs))


def play(writer, id, length):
    begin_episodes(writer, [0], ids=[id])
    for step in range(length):
        add(writer, step, ends=step == length - 1)


def lengths(path):
    data = rs.Dataset(path)
    data.verify()
    return dict(zip(data.episodes["id"].tolist(), data.episodes["length"].tolist(), strict=True))


def test_an_id_is_used_once_in_all_attempts_unless_it_is_dropped(path):
    with ShareWriter(path, share=0, num_envs=1) as writer:
        play(writer, 4, 2)
        with pytest.raises(ValueError, match="unused episode id, got 4"):
            play(writer, 4, 3)
        begin_episodes(writer, [0], ids=[2])  # An id is not used until its episode has a step.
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
            add(first, 0)
    assert lengths(path) == {0: 1, 1: 2}


def test_no_episode_goes_on_over_the_step_that_a_refusal_left_out(path):
    with ShareWriter(path, share=0, num_envs=2) as writer:
        begin_episodes(writer, [1], ids=[0])
        add(writer, 0, envs=[1])
        begin_episodes(writer, [0], ids=[0])
        with pytest.raises(ValueError, match="unused episode id"):
            add(writer, 1, envs=[0, 1])
        with pytest.raises(ValueError, match="expected a new episode"):
            add(writer, 2, envs=[1])
        play(writer, 1, 2)
    assert lengths(path) == {0: 1, 1: 2}


def test_only_what_is_there_is_trimmed(path):
    with ShareWriter(path, share=0, num_envs=1) as writer:
        play(writer, 2, 5)
        writer.trim(2, 5, 3)
        begin_episodes(writer, [0], ids=[4])
        add(writer, 0)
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
        for _ in range(2):
            begin_episodes(writer, [0], ids=[3])
            writer.add(picture, 0, 1.0, picture, True, False)
    assert lengths(tmp_path) == {3: 1}
