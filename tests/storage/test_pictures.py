"""JPEG and video in datasets."""

import io
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers import second_reader
from helpers.optional import need
from helpers.pictures import ACTIONS, check, heap_of, numbers_in, picture, record
from helpers.systems import ctrl_c, overwrite
from rollstore.storage.access import field_codecs

need("av")
from rollstore.storage import video  # noqa: E402

VIDEOS = [rs.Video(), rs.Video("h264", keyframe_interval=9), rs.Video("hevc", 20, 5), rs.Video("mpeg4", 12, 4)]
CODECS = [rs.Jpeg(), *VIDEOS]
SAMPLE = Path(__file__).parents[1] / "data/rollstore/version-2"


def version(data):
    return json.loads((data.path / "dataset.json").read_text())["version"]


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_each_frame_is_the_right_one(tmp_path, codec):
    data = record(tmp_path / "data", codec, lengths=(7, 140, 1))
    data.verify()
    check(data[:])
    check(data[np.random.default_rng(0).permutation(len(data))[:40]])
    check(data.episode(2))
    assert np.abs(data[0]["obs"]["top"][-8:].astype(int) - (200, 40, 40)).max() < 12
    assert version(data) == 2 and len(heap_of(data)) < data["obs/top"].nbytes / 6
    np.testing.assert_equal(second_reader.read(data.path)[1][1]["obs"]["depth"], data.episode(1)["obs"]["depth"])
    assert (
        np.abs(second_reader.read(data.path)[1][1]["obs"]["top"].astype(int) - data.episode(1)["obs"]["top"]).mean() < 1
    )


@pytest.mark.parametrize("codec", [rs.Jpeg(), rs.Video(), VIDEOS[1]], ids=repr)
@pytest.mark.parametrize("shape", [(33, 71, 3), (65, 17, 1), (131, 97)])
def test_any_size(tmp_path, codec, shape):
    data = record(tmp_path / "data", {"obs/top": codec}, shape=shape)
    assert data["obs/top"].shape == (22, *shape)
    check(data[:], len(shape))


@pytest.mark.parametrize("codec", CODECS[:3], ids=repr)
def test_windows_are_those_of_the_decoded_copy(tmp_path, codec):
    data = record(tmp_path / "data", codec)
    plain = rs.save(data, tmp_path / "plain", compress=False)
    assert version(plain) == 1
    for options in [
        {"frame_stack": 3, "n_step": 2, "gamma": 0.9, "prefetch": 2},
        {"sequence_length": 5, "boundary": "pad", "dtypes": {"obs/top": "float32"}},
        {"offsets": {"obs": [-2, 0, 9]}, "pad_mode": "zeros", "goals": {"goal": rs.Goals(future=1, random=1)}},
        {"order": "epoch", "resident": True},
    ]:
        ours, usual = (rs.Sampler(source, 16, seed=0, **options).sample() for source in (data, plain))
        torch.testing.assert_close(ours, usual, rtol=0, atol=0)
    np.testing.assert_equal(data.statistics(["obs/top"]), plain.statistics(["obs/top"]))


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux for each thread's priority")
def test_encoding_leaves_no_thread_with_real_time_priority():
    def pictures():
        for number in range(3):
            yield picture(number)
            assert {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")} == {os.SCHED_OTHER}

    video.write(io.BytesIO(), pictures(), {"codec": "av1", "crf": None, "keyframe_interval": None})


def test_a_window_decodes_each_packet_once(tmp_path, monkeypatch):
    data, fed, frames = record(tmp_path / "data", VIDEOS[1], lengths=[20]), [], video._Decoder.frames
    monkeypatch.setattr(video._Decoder, "frames", lambda self, packets: fed.extend(packets) or frames(self, packets))
    rs.Sampler(data, 1, sequence_length=20, frame_stack=3).sample()
    assert len(fed) == 21


@pytest.mark.parametrize("codec", CODECS[:3], ids=repr)
def test_selecting_and_merging_encode_nothing(tmp_path, monkeypatch, codec):
    data = record(tmp_path / "data", codec)
    other = record(tmp_path / "other", rs.Jpeg(50) if codec == rs.Jpeg() else VIDEOS[2])
    for name in ("encode", "decode"):
        monkeypatch.setattr(video, name, None)
    merged = rs.save([data.select([2, 0]), other], tmp_path / "merged")
    copies = [
        rs.save(data, tmp_path / str(number), compress=own)
        for number, own in enumerate((None, True, {"action": False}))
    ]
    assert all(len(heap_of(copy)) == len(heap_of(data)) for copy in copies)
    monkeypatch.undo()
    parts = data.episode(2), data.episode(0), other[:]
    assert np.array_equal(merged["next_obs/top"], np.concatenate([part["next_obs"]["top"] for part in parts]))


def test_a_copy_loses_detail_only_if_asked(tmp_path):
    jpegs, videos = record(tmp_path / "jpeg", rs.Jpeg()), record(tmp_path / "video", rs.Video())
    mixed, mapped = rs.save([jpegs, videos], tmp_path / "mixed"), rs.save(videos, tmp_path / "mapped", map=dict)
    assert np.array_equal(mixed["obs/top"], np.concatenate([jpegs["obs/top"], videos["obs/top"]]))
    assert np.array_equal(mapped["obs/top"], videos["obs/top"]) and version(mixed) == version(mapped) == 1
    for number, options in enumerate([{}, {"map": dict}]):
        small = rs.save(videos, tmp_path / str(number), compress=rs.Jpeg(size=(16, 20)), **options)
        assert small.observation_space["top"].shape == (16, 20, 3) and field_codecs(small)["obs/depth"] == "lz4"
        check(small[:])


def test_a_writer_that_resizes_takes_the_size_that_it_was_made_with(tmp_path):
    record(tmp_path / "data", rs.Jpeg(size=(24, 31)))
    data = record(tmp_path / "data", False, append=True)
    assert data["obs/top"].shape == (44, 24, 31, 3)
    check(data[:])
    check(record(rs.save(data, tmp_path / "copy").path, False, shape=(24, 31, 3), append=True)[:])


def test_appending_refuses_a_codec_that_the_dataset_does_not_have(tmp_path):
    record(tmp_path / "data", rs.Jpeg(50))
    for compress in (True, rs.Jpeg(), rs.Video()):
        with pytest.raises(ValueError, match=r"compress: expected .* obs/top \(jpeg, quality 50\)"):
            record(tmp_path / "data", compress, append=True)
    assert len(record(tmp_path / "data", rs.Jpeg(50), append=True)) == 44


class Camera(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (48, 80, 3), np.uint8), ACTIONS

    def reset(self, seed=None, options=None):
        self.time = 0
        return picture(0), {}

    def step(self, action):
        self.time += 1
        return picture(self.time), self.time, self.time == 9, False, {"cost": 1.0}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("codec", [rs.Jpeg(size=(20, 30)), VIDEOS[1]], ids=repr)
def test_collecting_and_resuming(tmp_path, workers, codec):
    options = {"num_envs": 4, "workers": workers, "progress": False}
    rs.collect(Camera, None, tmp_path / "data", steps=50, compress=codec, **options)
    data = rs.collect(Camera, None, tmp_path / "data", steps=100, resume=True, **options)
    assert len(data) == data["cost"].sum() == 100 and np.array_equal(numbers_in(data["next_obs"]), data["reward"])
    with pytest.raises(ValueError, match="compress"):
        rs.collect(Camera, None, tmp_path / "data", steps=200, resume=True, compress=rs.Jpeg(10), **options)


def test_add_does_not_wait_for_the_encoder_and_flush_does(tmp_path, monkeypatch):
    may_go_on, encode = threading.Event(), video.encode
    monkeypatch.setattr(video, "encode", lambda *arguments: may_go_on.wait(60) and encode(*arguments))
    with rs.DatasetWriter(tmp_path / "data", Camera.observation_space, ACTIONS, compress=VIDEOS[1]) as writer:
        for number in range(10):
            writer.add(picture(number), number, 1.0, picture(number + 1), number == 2, False)
        assert len(rs.Dataset(writer.path)) == 0
        may_go_on.set()
        writer.flush()
        assert numbers_in(rs.Dataset(writer.path)["obs"]).tolist() == list(range(10))


@pytest.mark.parametrize("codec", ["rs.Jpeg()", "rs.Video('h264')"])
def test_a_killed_writer_leaves_whole_episodes(tmp_path, codec):
    script = f"from helpers.pictures import *; record({str(tmp_path / 'data')!r}, {codec}, [9] * 6000)"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        while not (tmp_path / "data/dataset.json").exists() or len(rs.Dataset(tmp_path / "data")) < 30:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    (data := rs.Dataset(tmp_path / "data")).verify()
    assert set(data.episodes["length"]) == {9}
    check(data[:90])
    assert np.array_equal(numbers_in(data[-9:]["obs"]["top"]), data[-9:]["action"] % 25)


@pytest.mark.parametrize("codec", CODECS[:3], ids=repr)
def test_damage_names_the_episode_and_the_file(tmp_path, codec):
    data = record(tmp_path / "data", {"obs/top": codec})
    heap = next(data.path.glob("*.heap"))
    whole = heap.read_bytes()
    overwrite(heap, whole[:-60] + b"\xff" * 60)
    with pytest.raises(
        rs.FormatError, match=r"obs/top: the picture at step \d of episode 2, in .*\.heap does not decode"
    ):
        rs.Dataset(data.path)[:]
    with pytest.raises(rs.FormatError, match="episode 2"):
        rs.Dataset(data.path).verify()
    rng = np.random.default_rng(0)
    for _ in range(40):  # Whatever the bytes are, it ends in values or in this error.
        changed = np.frombuffer(whole, np.uint8).copy()
        changed[rng.integers(len(whole), size=3)] = rng.integers(256, size=3)
        overwrite(heap, changed)
        try:
            assert rs.Dataset(data.path)["obs/top"].shape == (22, 48, 80, 3)
        except rs.FormatError as error:
            assert "of episode" in str(error)


def test_in_dataloader_workers_and_at_exit(tmp_path):
    data = record(tmp_path / "data", rs.Video())
    check(data[:])
    loader = torch.utils.data.DataLoader(rs.Sampler(data, 4, order="epoch"), batch_size=None, num_workers=2)
    assert sum(check(batch) or len(batch["action"]) for batch in loader) == 22
    script = f"import rollstore as rs; data = rs.Dataset({str(data.path)!r})"
    script += "; sampler = rs.Sampler(data, 512, prefetch=4, device=None); sampler.sample()"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_ctrl_c_is_not_taken_for_damage(tmp_path, monkeypatch):
    data = record(tmp_path / "data", rs.Video())
    monkeypatch.setattr(video, "decode", lambda *arguments: ctrl_c() or time.sleep(9))
    with pytest.raises(KeyboardInterrupt):
        rs.Sampler(data, 1, fields=["obs"]).sample()


def test_bad_settings_are_refused_before_anything_is_written(tmp_path):
    for make, message in [
        (lambda: rs.Jpeg(0), "quality: expected"),
        (lambda: rs.Jpeg(size=224), r"size: expected \(height, width\)"),
        (lambda: rs.Video("vp9"), "codec: expected one of"),
        (lambda: record(tmp_path / "data", "jpeg"), r"expected True, False, an rs.Jpeg\(\)"),
        (lambda: record(tmp_path / "data", rs.Jpeg), r"expected True, False, an rs.Jpeg\(\)"),
        (lambda: record(tmp_path / "data", [rs.Jpeg()]), r"expected True, False, an rs.Jpeg\(\)"),
        (lambda: record(tmp_path / "data", {"top": True}), "expected keys among .*obs/top"),
        (lambda: record(tmp_path / "data", {"obs/depth": rs.Jpeg()}), r"expected pictures, .* got obs/depth uint16"),
        (lambda: record(tmp_path / "data", rs.Jpeg(), shape=(3, 48, 80)), "expected pictures"),
        (lambda: record(tmp_path / "data", rs.Video(), shape=(2, 40_000, 3)), "cannot encode obs/top"),
        (lambda: rs.ReplayBuffer(9, Camera.observation_space, ACTIONS, compress=rs.Jpeg()), "without loss"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["jpeg", "av1", "h264"])
def test_the_samples_of_version_2_open(name):
    (data := rs.Dataset(SAMPLE / name)).verify()
    assert version(data) == 2 and data.episodes["length"].tolist() == [7, 12, 3]
    check(data[:])


def test_an_annotation_decodes_only_the_pictures_that_it_reads(tmp_path, monkeypatch):
    data, decoded = record(tmp_path / "data", rs.Video()), []
    from rollstore.storage.video import _Decoder

    monkeypatch.setattr(_Decoder, "pixels", lambda *given, usual=_Decoder.pixels: decoded.append(1) or usual(*given))
    data = data.annotate(steps={"sum": lambda episode: episode["action"] + episode["obs"]["depth"][:, 0, 0]})
    assert not decoded and np.array_equal(data["sum"], 2 * data["action"])
    data = data.annotate(steps={"seen": lambda episode: numbers_in(episode["next_obs"]["top"])})
    assert decoded and np.array_equal(data["seen"], (data["action"] + 1) % 25)


def test_a_map_warns_that_pictures_grow(tmp_path):
    with pytest.warns(UserWarning, match="obs/top.*many times the size"):
        check(rs.save(record(tmp_path / "data", rs.Jpeg()), tmp_path / "mapped", map=lambda episode: episode)[:])
