"""LeRobot's datasets, in and out. `make test-lerobot` has the real package load what is exported."""

import json

import numpy as np
import pytest

import rollstore as rs
from helpers.optional import need, shared_fixture
from helpers.pictures import numbers_in, picture, record
from helpers.robots import ROBOT, convert, copied, expected, notes
from rollstore.storage.access import field_codecs

av, parquet = need("av"), need("pyarrow.parquet")
from helpers.encoders import ENCODERS, TOP, with_video  # noqa: E402
from rollstore.storage import video  # noqa: E402


@pytest.mark.parametrize("name", ["lerobot_v3", "lerobot_v21"])
def test_values_and_windows_are_the_real_loaders(tmp_path, name):
    (arrays, about), data = expected(ROBOT / name), convert(ROBOT / name / "dataset", tmp_path, "lerobot")
    assert data.episodes["length"].tolist() == about["episode_lengths"] and data.metadata["fps"] == 30
    assert data["instruction"].tolist() == about["task"] and data.episodes["end"][:2].tolist() == ["terminated", "cut"]
    for ours, theirs in [("obs/state", "observation.state"), ("action", "action"), ("reward", "next.reward")]:
        assert np.array_equal(data[ours], arrays[theirs])
    for camera in ("top", "wrist"):
        frames = data[f"obs/images.{camera}"]
        assert np.abs(frames[arrays["frame_at"]].astype(int) - arrays[f"frames/observation.images.{camera}"]).max() <= 4
        corners = frames[:, : frames.shape[1] // 8, : frames.shape[2] // 8].mean(axis=(1, 2, 3))
        np.testing.assert_allclose(corners, arrays[f"corner/observation.images.{camera}"], atol=2)
    offsets = {"action": range(8), "obs/state": [-1, 0], "obs/images.top": [-1, 0]}
    batch = rs.Sampler(data, 99, order="sequential", offsets=offsets, device=None).sample()
    assert np.array_equal(batch["action"], arrays["window/action"])
    assert np.array_equal(batch["action_is_pad"], arrays["window/action_is_pad"])
    corners = batch["obs"]["images.top"][:, :, :8, :12].mean(axis=(2, 3, 4))
    np.testing.assert_allclose(corners, arrays["window/corner/observation.images.top"], atol=2)


def test_a_published_dataset_takes_the_room_of_its_video(tmp_path):
    source = shared_fixture("public/lerobot_g1")
    data, file = convert(source, tmp_path, "lerobot"), next(source.rglob("*.mp4"))
    assert len(data) == 4489 and not data["reward"].any() and "no rewards" in notes(data)
    assert sum(own.stat().st_size for own in data.path.iterdir()) < 1.1 * file.stat().st_size
    with av.open(file) as container:
        frames = {
            n: frame.to_ndarray(format="rgb24")
            for n, frame in zip(range(500), container.decode(video=0), strict=False)
            if n % 71 == 0
        }
    assert np.array_equal(data[list(frames)]["obs"]["images.cam_high"], np.stack(list(frames.values())))


@pytest.mark.parametrize("kind", ENCODERS)
def test_each_codec_in_and_out(tmp_path, kind):
    source = with_video(copied("lerobot_v3/dataset", tmp_path), *ENCODERS[kind])
    data = convert(source, tmp_path, "lerobot")
    with av.open(str(source / TOP)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert numbers_in(frames).tolist() == [number % 25 for number in range(36)]
    assert np.array_equal(data["obs/images.top"], frames) and ("is said to be av1" in notes(data)) != kind.startswith(
        "av1"
    )
    assert all(np.array_equal(data[step]["obs"]["images.top"], frames[step]) for step in range(36))
    view = data.select([3, 1, 2])
    assert np.array_equal(rs.save(view, tmp_path / "copy")["obs/images.top"], view["obs/images.top"])
    back = rs.convert(rs.export(view, tmp_path / "out", "lerobot"), tmp_path / "back")
    np.testing.assert_equal(back[:], view[:])


def test_an_export_encodes_nothing_and_keeps_the_names(tmp_path, monkeypatch):
    data = convert(ROBOT / "lerobot_v3/dataset", tmp_path, "lerobot")
    monkeypatch.setattr(video, "encode", None)
    rs.export(data.select([0]), out := tmp_path / "out", "lerobot")
    (out / "README.md").write_text("mine")
    rs.export(data, out, "lerobot", overwrite=True)
    ours, theirs = (json.loads((own / "meta/info.json").read_text()) for own in (out, ROBOT / "lerobot_v3/dataset"))
    assert ours["features"].keys() == theirs["features"].keys() and (out / "README.md").read_text() == "mine"
    assert ours["features"]["observation.state"] == theirs["features"]["observation.state"]
    assert (out / TOP).stat().st_size < 1.1 * (ROBOT / "lerobot_v3/dataset" / TOP).stat().st_size
    statistics = json.loads((out / "meta/stats.json").read_text())
    np.testing.assert_allclose(statistics["action"]["q01"], np.quantile(data["action"].astype(float), 0.01, axis=0))
    assert np.shape(statistics["observation.images.top"]["mean"]) == (3, 1, 1)


@pytest.mark.parametrize("compress", [False, rs.Jpeg(), rs.Video("h264")], ids=repr)
@pytest.mark.parametrize("shape", [(64, 80, 3), (33, 71, 3)])
def test_a_recorded_dataset_is_exported_with_equal_values(tmp_path, compress, shape):
    data = record(tmp_path / "recorded", compress, shape=shape, metadata={"fps": 10})
    with pytest.warns(UserWarning, match="3 final observations are left out"):
        back = convert(rs.export(data, tmp_path / "out", "lerobot"), tmp_path, "lerobot")
    for key in ("obs", "action", "reward", "terminated"):
        np.testing.assert_equal(back[key], data[key])


def test_another_codec_at_conversion(tmp_path):
    compress = {"obs/images.top": rs.Jpeg(size=(32, 40))}
    data = convert(ROBOT / "lerobot_v3/dataset", tmp_path, "lerobot", compress=compress, split="train")
    assert data["obs/images.top"].shape == (36, 32, 40, 3) and "video" in field_codecs(data)["obs/images.wrist"]
    assert data.metadata["fps"] == 30 and [own.name for own in tmp_path.iterdir()] == ["data"]


def drop_a_row(folder):
    table = parquet.read_table(file := folder / "data/chunk-000/file-000.parquet")
    parquet.write_table(table.take([row for row in range(36) if row != 20]), file)


def spoil(folder):
    whole = (folder / TOP).read_bytes()
    with av.open(str(folder / TOP)) as container:
        place = next(packet for number, packet in enumerate(container.demux()) if number == 11).pos
    (folder / TOP).write_bytes(whole[:place] + b"\xff" * 40 + whole[place + 40 :])


DAMAGE = {
    "episode 3: .*file-000.mp4 is short": lambda folder: with_video(folder, "libx264", {}, count=33),
    r"episode \d: .*file-000.mp4 is short": lambda folder: (folder / TOP).write_bytes(
        (folder / TOP).read_bytes()[:-900]
    ),
    "episode 0: .*file-000.mp4 is a Git LFS pointer": lambda folder: (folder / TOP).write_text(
        "version https://git-lfs.github.com"
    ),
    "episode 0: .*file-000.mp4 is missing": lambda folder: (folder / TOP).unlink(),
    "episode 0: .*file-000.mp4: it is not a whole MP4": lambda folder: (folder / TOP).write_bytes(b"\0" * 999),
    "episode 0: .*expected pictures of shape .*file-000.mp4, got 64×80": lambda folder: with_video(
        folder, "libx264", {}, shape=(64, 80, 3)
    ),
    "episode 1: .*file-000.mp4: frame 11 does not decode": spoil,
    "episode 2: expected its frames 0 to 12 in data/chunk-000/file-000.parquet, got 12 rows": drop_a_row,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_names_the_episode_and_the_file(tmp_path, message):
    DAMAGE[message](source := copied("lerobot_v3/dataset", tmp_path))
    with pytest.raises(rs.FormatError, match=message):
        convert(source, tmp_path, "lerobot")
    assert [own.name for own in tmp_path.iterdir()] == ["source"]


def test_videos_in_another_folder_than_the_metadata_says(tmp_path):
    source = copied("lerobot_v21/dataset", tmp_path)
    (source / "videos").rename(source / "video")
    assert len(data := convert(source, tmp_path, "lerobot")) == 27 and "in another folder" in notes(data)
    info = json.loads((source / "meta/info.json").read_text())
    (source / "meta/info.json").write_text(json.dumps(info | {"data_path": "../{episode_index}"}))
    with pytest.raises(rs.FormatError, match="within its folder"):
        convert(source, tmp_path, "lerobot")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spare", [0, 4])
def test_a_pause_in_the_video_shifts_no_episode(tmp_path, spare):
    shape = 64, 96, 3
    folder = rs.export(
        record(tmp_path / "ours", rs.Video("h264"), (5, 5, 5), shape), tmp_path / "theirs", "lerobot", fps=30
    )
    with av.open(str(next(folder.rglob("*.mp4"))), "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "2"}, width=96, height=64, pix_fmt="yuv420p")
        for number in range(15 + spare):
            frame = av.VideoFrame.from_ndarray(picture(number, shape), "rgb24")
            frame.pts = number + 2 * (number >= 5)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    lines = parquet.read_table(file := next(folder.glob("meta/episodes/*/*"))).to_pydict()
    lines["videos/observation.top/from_timestamp"] = [0, 7 / 30, 12 / 30]
    parquet.write_table(need("pyarrow").table(lines), file)
    data = rs.convert(folder, tmp_path / "data")
    assert numbers_in(data["obs/top"]).tolist() == list(range(15)) and "unevenly timed" in notes(data)
    if spare:  # With the pause inside an episode, neither the frames' number nor their times fit the steps.
        lines["videos/observation.top/from_timestamp"] = [2 / 30, 9 / 30, 14 / 30]
        parquet.write_table(need("pyarrow").table(lines), file)
        with pytest.raises(rs.FormatError, match="a step's frame is not known"):
            rs.convert(folder, tmp_path / "refused")
