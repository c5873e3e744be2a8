"""RLDS, robomimic, ManiSkill, ALOHA, zarr, both Dreamers and ExORL, against what their own loaders gave."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest

import rollstore as rs
from helpers.optional import need, shared_fixture
from helpers.pictures import heap_of, picture
from helpers.robots import ROBOT, convert, copied, expected, notes

h5py, Image = need("h5py"), need("PIL.Image")
for module in ("google.protobuf", "google_crc32c", "imagecodecs", "numcodecs"):
    need(module)


def test_rlds(tmp_path):
    (arrays, about), source = expected(ROBOT / "rlds_tfds"), ROBOT / "rlds_tfds/robot_fx"
    everything = convert(source, tmp_path, "rlds")
    assert everything.episodes["length"].tolist() == [6, 10, 4, 2]
    assert everything.episodes["split"].tolist() == ["train"] * 3 + ["val"]
    data, last = convert(source / "1.0.0", tmp_path, "rlds", split="train"), arrays["train/is_last"]
    assert np.array_equal(data["action"], arrays["train/action"][~last])
    assert np.array_equal(data["reward"], arrays["train/reward"][~last])
    assert np.array_equal(data["next_obs/state"], arrays["train/observation/state"][~arrays["train/is_first"]])
    assert (data.episodes["end"] == "terminated").tolist() == arrays["train/is_terminal"][last].tolist()
    assert data["instruction"].tolist() == np.array(about["text"]["train/language_instruction"])[~last].tolist()
    assert data.episodes["file_path"].tolist() == ["ep0.npy", "ep1.npy", "ep2.npy"]
    every_row = convert(source, tmp_path, "rlds", split="train", last_row="step")
    assert np.array_equal(every_row["action"], arrays["train/action"]) and not every_row.episodes["has_final_obs"].any()
    frames = every_row["obs/image"][arrays["train/frame_at"]]
    assert np.abs(frames.astype(int) - arrays["train/frames/observation/image"]).mean() < 2.5
    first = heap_of(every_row).partition(b"\xff\xd9")[0]
    assert first[:2] == b"\xff\xd8" and first in next(source.rglob("*train*")).read_bytes()
    with pytest.raises(rs.FormatError, match=r"split: expected one of \['train', 'val'\]"):
        convert(source, tmp_path, "rlds", split="test")


def test_published_rlds_that_never_sets_is_last(tmp_path):
    folder = shared_fixture("public/rlds_bridge")
    (arrays, _), data = expected(folder), convert(folder / "bridge_dataset", tmp_path, "rlds")
    assert np.array_equal(data["action"], arrays["train/action"]) and "is_last is not set" in notes(data)
    np.testing.assert_allclose(
        data["obs/image_0"].mean(axis=(1, 2, 3)), arrays["train/mean/observation/image_0"], atol=2.5
    )


@pytest.mark.parametrize("change", [lambda data: data[:-9], lambda data: data[:9000] + b"?" + data[9001:]])
def test_a_damaged_shard(tmp_path, change):
    shard = next((source := copied("rlds_tfds/robot_fx", tmp_path)).rglob("*train*"))
    shard.write_bytes(change(shard.read_bytes()))
    with pytest.raises(rs.FormatError, match=r"record \d of .*train.tfrecord-00000-of-00001"):
        convert(source, tmp_path, "rlds")


def test_robomimic(tmp_path):
    (arrays, _), source = expected(ROBOT / "robomimic"), copied("robomimic", tmp_path) / "image.hdf5"
    data = convert(source, tmp_path, "robomimic")
    assert data.episodes["length"].tolist() == [7, 11, 5] and data.episodes["in_train"].tolist() == [True, True, False]
    for ours, theirs in {"action": "actions", "reward": "rewards", "dones": "dones"}.items():
        assert np.array_equal(data[ours], arrays[theirs])
    assert all(
        np.array_equal(data[key], values) for key, values in arrays.items() if key.startswith(("obs", "next_obs"))
    )
    assert len(convert(source, tmp_path, "robomimic", split="train")) == 18
    with h5py.File(source, "r+") as file:
        file.move("data/demo_1", "data/demo_10")
        for demo in file["data"].values():
            del demo["obs"], demo["next_obs"]
    raw = convert(source, tmp_path, "robomimic")
    assert raw.episodes["demo"].tolist() == ["demo_0", "demo_2", "demo_10"] and "states stand in" in notes(raw)


def test_maniskill(tmp_path):
    (arrays, _), source = expected(ROBOT / "maniskill"), copied("maniskill", tmp_path)
    data = convert(source / "trajectory.h5", tmp_path, "maniskill")
    for ours, theirs in {"obs": "obs", "action": "actions", "reward": "rewards", "truncated": "truncated"}.items():
        assert np.array_equal(data[ours], arrays[theirs])
    assert np.array_equal(data["next_obs"][[6, 17, 22]], arrays["final_obs"])
    assert data.episodes["seed"].tolist() == [0, 1, 2] and data.metadata["env"]["id"] == "PickCube-v1"
    with h5py.File(source / "trajectory.h5", "r+") as file:
        file["traj_0/terminated"][3:] = True
    (source / "expected.json").unlink()
    runs_on = convert(source, tmp_path, "maniskill")
    assert runs_on.episodes["length"].tolist() == [7, 11, 5] and runs_on["terminated_"].sum() == 4
    with pytest.raises(ValueError, match="has no splits"):
        convert(source, tmp_path, "maniskill", split="train")


def test_aloha(tmp_path):
    (arrays, _), source = expected(ROBOT / "aloha"), copied("aloha/dataset", tmp_path)
    (source / "episode_2.hdf5").rename(source / "episode_10.hdf5")
    (source / "episode_1.hdf5").rename(source / "episode_9.hdf5")
    data = convert(source, tmp_path, "aloha")
    assert np.array_equal(data["action"], arrays["action"]) and np.array_equal(
        data["obs/qvel"], arrays["observations/qvel"]
    )
    assert np.array_equal(data["obs"]["images"]["top"][[0, 6, 7, 17, 18, 22]], arrays["first_and_last_frames/top"])
    assert len(convert(source / "episode_9.hdf5", tmp_path, "aloha")) == 11
    with h5py.File(source / "episode_9.hdf5", "r+") as file:
        del file["observations/qvel"]
    with pytest.raises(rs.FormatError, match=r"episode_9.hdf5: expected obs/qvel to be float32 .* got no such field"):
        convert(source, tmp_path, "aloha")


def test_alohas_compressed_frames_are_kept_and_have_red_and_blue_swapped(tmp_path):
    def write(shapes, cut=0):
        files = []
        for number, shape in enumerate(shapes):
            Image.fromarray(picture(number, shape)[..., ::-1]).save(file := io.BytesIO(), "JPEG", quality=95)
            files.append(file.getvalue()[: -cut or None].ljust(3000, b"\0"))
        with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.zeros((3, 14), np.float32)
            file["observations/images/top"] = np.frombuffer(b"".join(files), np.uint8).reshape(3, -1)
        return convert(tmp_path / "episode_0.hdf5", tmp_path, "aloha")

    data = write([(48, 80, 3)] * 3)
    for own in (data, rs.save(data, tmp_path / "copy"), rs.save(data, tmp_path / "again", compress=rs.Jpeg())):
        assert np.abs(own["obs/images/top"][2].astype(int) - picture(2)).mean() < 3
    with pytest.raises(rs.FormatError, match=r"episode_0.hdf5: top: expected frame 2 to be RGB JPEG of 48×80"):
        write([(48, 80, 3), (48, 80, 3), (40, 80, 3)])
    with pytest.raises(rs.FormatError, match="frame 0 is cut short"):
        write([(48, 80, 3)] * 3, cut=20)


def test_zarr(tmp_path):
    (arrays, about), source = expected(ROBOT / "zarr_zip"), ROBOT / "zarr_zip/dataset.zarr.zip"
    zipfile.ZipFile(source).extractall(folder := tmp_path / "folder")
    for own in (source, folder):
        data = convert(own, tmp_path, "zarr")
        assert data.episodes["length"].tolist() == about["episode_lengths"] and np.array_equal(
            data["action"], arrays["action"]
        )
        assert np.array_equal(data["obs/camera0_rgb"][arrays["frame_at"]], arrays["frames/camera0_rgb"])
    described, frames = json.loads((folder / "data/camera0_rgb/.zarray").read_text()), data["obs/camera0_rgb"]
    for number, frame in enumerate(frames):
        (folder / f"data/camera0_rgb/{number}.0.0.0").write_bytes(
            need("imagecodecs").jpegxl_encode(frame, lossless=True)
        )
    (folder / "data/camera0_rgb/.zarray").write_text(
        json.dumps(described | {"compressor": {"id": "imagecodecs_jpegxl"}})
    )
    assert np.array_equal(convert(folder, tmp_path, "zarr")["obs/camera0_rgb"], frames)
    (folder / "data/camera0_rgb/7.0.0.0").write_bytes(b"no picture")
    with pytest.raises(rs.FormatError, match=r"episode 1: the chunk data/camera0_rgb/7.0.0.0 does not decode"):
        convert(folder, tmp_path, "zarr")
    (folder / "data/camera0_rgb/.zarray").write_text(json.dumps(described | {"compressor": {"id": "pickle"}}))
    with pytest.raises(rs.FormatError, match="has the codec 'pickle'"):
        convert(folder, tmp_path, "zarr")


def test_published_push_t(tmp_path):
    folder = shared_fixture("public/zarr_pusht")
    (arrays, _), data = expected(folder), convert(folder / "pusht.zarr", tmp_path, "zarr")
    assert np.array_equal(data["action"], arrays["action"]) and data["obs/img"].dtype == np.uint8
    assert np.array_equal(data["obs/img"][arrays["frame_at"]], arrays["frames/img"])


def test_dreamerv3(tmp_path):
    (arrays, _), source = expected(ROBOT / "dreamerv3"), copied("dreamerv3/replay", tmp_path)
    data, first, last = convert(source, tmp_path, "dreamer"), arrays["env0/is_first"], arrays["env0/is_last"]
    assert data.episodes["length"].tolist() == [7, 11, 5] and list(data.observation_space) == ["image", "vector"]
    assert np.array_equal(data["action"], arrays["env0/action"][~last])
    assert np.array_equal(data["reward"], arrays["env0/reward"][~first])
    assert np.array_equal(data["next_obs/image"], arrays["env0/image"][~first])
    for file in sorted(source.iterdir())[1:2]:  # Another env's, of which the chunks before and after are gone.
        shutil.copy(file, source / f"{file.name.split('-')[0]}-a-b-10.npz")
    both = convert(source, tmp_path, "dreamer").episodes
    assert (both["length"].tolist(), both["start"][3], both["end"][3]) == ([7, 11, 5, 9], "unknown", "truncated")


def test_dreamerv3_torch(tmp_path):
    (arrays, _), data = (
        expected(ROBOT / "dreamer_torch"),
        convert(ROBOT / "dreamer_torch/train_eps", tmp_path, "dreamer"),
    )
    later = ~arrays["is_first"]
    assert data.episodes["end"].tolist() == ["terminated", "truncated", "terminated"]
    for ours, theirs in {
        "action": "action",
        "reward": "reward",
        "logprob": "logprob",
        "next_obs/image": "image",
    }.items():
        assert np.array_equal(data[ours], arrays[theirs][later])


def test_exorl(tmp_path):
    (arrays, _), source = expected(ROBOT / "exorl"), ROBOT / "exorl/buffer"
    data = convert(source, tmp_path, "exorl")
    for key in ("obs", "action", "reward", "next_obs"):
        assert np.array_equal(data[key], arrays[key].reshape(data[key].shape))
    assert np.array_equal(data["terminated"], arrays["discount"][:, 0] == 0)
    assert len(convert(source / "episode_000001_11.npz", tmp_path, "exorl")) == 11


def test_done_flags_that_all_come_on_one_step_are_not_taken_for_terminations(tmp_path):
    with need("h5py").File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(3):
            arrays = {"actions": np.ones((50, 1)), "obs/x": np.arange(50.0), "dones": np.arange(50) == 49}
            file.update({f"data/demo_{number}/{key}": values for key, values in arrays.items()})
    with pytest.raises(rs.FormatError, match="pass episode_length=50 if it is one"):
        rs.convert(tmp_path / "demos.hdf5", tmp_path / "data")
    for end, options in {"truncated": {"episode_length": 50}, "terminated": {"done": "terminated"}}.items():
        assert convert(tmp_path / "demos.hdf5", tmp_path, "robomimic", **options).episodes["end"].tolist() == [end] * 3
