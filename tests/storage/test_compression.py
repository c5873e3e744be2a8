"""Frames that are stored as differences come back exactly, whatever cuts them into extents."""

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers import second_reader
from helpers.format_sample import scenes

FRAME = spaces.Box(0, 255, (32, 40), np.uint8)


def heap_size(path):
    return sum(file.stat().st_size for file in path.glob("*.heap"))


def write(path, frames, ends=(), flushes=()):
    """`frames` has axes for time and env."""
    envs = frames.shape[1]
    with rs.DatasetWriter(path, FRAME, spaces.Discrete(999), num_envs=envs, compress=True) as writer:
        for at in range(len(frames) - 1):
            ended = np.array([(at, env) in ends for env in range(envs)])
            writer.add(frames[at], np.full(envs, at), np.arange(1.0, envs + 1), frames[at + 1], ended, ended & False)
            if at in flushes:
                writer.flush()
    return rs.Dataset(path)


@pytest.mark.parametrize("seed", range(6))
def test_every_frame_comes_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frames = np.stack([scenes(401, env) for env in range(3)], axis=1)
    frames[rng.integers(401, size=12), rng.integers(3, size=12)] = rng.integers(256, size=(12, 32, 40))
    frames[rng.integers(401, size=12), rng.integers(3, size=12)] = 0
    ends = set(zip(rng.integers(400, size=8).tolist(), rng.integers(3, size=8).tolist(), strict=True))
    data = write(tmp_path / "data", frames, ends, rng.integers(400, size=5).tolist())
    data.verify()
    assert heap_size(tmp_path / "data") < frames.nbytes / 2
    sampler = rs.Sampler(data, 100, order="epoch", frame_stack=2, dtypes={"next_obs": "float32"}, device=None)
    for batch in sampler:
        at, env = batch["action"], batch["reward"].astype(int) - 1
        assert np.array_equal(batch["obs"][:, 1], frames[at, env])
        assert np.array_equal(batch["next_obs"], np.stack([frames[at, env], frames[at + 1, env]], axis=1))
    for episode in second_reader.read(tmp_path / "data")[1]:
        assert np.array_equal(episode["obs"], frames[episode["action"], episode["env"]])


def test_a_still_background_is_stored_rarely(tmp_path):
    frames = scenes(301)[:, None]
    write(tmp_path / "whole", frames)
    write(tmp_path / "apart", frames[:31], ends={(at, 0) for at in range(30)})
    assert heap_size(tmp_path / "whole") / 301 < heap_size(tmp_path / "apart") / 60 / 3


def test_compression_does_not_depend_on_how_an_episode_is_cut_into_extents(tmp_path):
    """With thousands of envs, each extent has only a frame or two."""
    frames = scenes(301)[:, None]
    write(tmp_path / "whole", frames)
    data = write(tmp_path / "flushed", frames, flushes=range(300))
    assert heap_size(tmp_path / "flushed") == heap_size(tmp_path / "whole")
    assert np.array_equal(data["next_obs"], frames[1:, 0])


def test_frames_with_nothing_in_common_get_no_base(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(201, 1, 32, 40), dtype=np.uint8)
    write(tmp_path / "data", frames)
    assert heap_size(tmp_path / "data") == frames.nbytes


@pytest.mark.parametrize("back", [1, 2**32 - 1])
def test_a_base_outside_the_heap_is_damage(tmp_path, back):
    write(tmp_path / "data", scenes(13)[:, None])
    offset = second_reader.description(tmp_path / "data")["fields"][0]["place"]["offset"]
    rows = np.memmap(tmp_path / "data" / "0000-0000-00.rows", "<u4", "r+").reshape(13, -1)
    rows[12, offset // 4 + 3] = back
    with pytest.raises(rs.FormatError, match="obs: a stored value is damaged"):
        rs.Dataset(tmp_path / "data")["next_obs"]
