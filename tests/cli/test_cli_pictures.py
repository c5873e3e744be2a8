"""Codecs and episodes at the command line."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import rollstore as rs
from helpers.isolation import isolated, obstacle
from helpers.optional import need, unavailable
from helpers.pictures import numbers_in, record
from rollstore.cli import main

av = need("av")
LEROBOT = Path(__file__).parents[1] / "data/robot/lerobot_v3/dataset"


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result.output


def test_info_shows_each_fields_codec_and_size(tmp_path):
    assert "(av1 video, " in run("convert", LEROBOT, tmp_path / "a")
    run("filter", tmp_path / "a", tmp_path / "b", "--min-length", 7, "--jpeg", 80, "--size", 32, 48)
    fields = json.loads(run("info", tmp_path / "b", "--json"))["fields"]
    assert fields["obs/images.top"]["codec"] == "jpeg, quality 80" and fields["action"] == {
        "codec": "raw",
        "bytes": 34 * 56,
    }
    in_heap = sum(fields[name]["bytes"] for name in ("obs/images.top", "obs/images.wrist", "instruction"))
    assert abs(in_heap - next((tmp_path / "b").glob("*.heap")).stat().st_size) < 4
    assert "one of --jpeg and --video" in run(
        "merge", tmp_path / "a", tmp_path / "c", "--jpeg", 9, "--video", "av1", code=2
    )


def test_plot_writes_an_episodes_video(tmp_path):
    data = record(tmp_path / "data", rs.Jpeg(), metadata={"fps": 10})
    run("plot", data.path, tmp_path / "episode.mp4", "--episode", 1)
    with av.open(str(tmp_path / "episode.mp4")) as container:
        assert container.streams.video[0].average_rate == 10
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape[2] == 32 + 80 and numbers_in(frames[:, :, 40:]).tolist() == data.episode(1)["action"].tolist()
    assert "from 0 to 2; got 7" in run("plot", data.path, tmp_path / "episode.mp4", "--episode", 7, code=2)


def test_view_saves_cameras_curves_and_text(tmp_path):
    if reason := obstacle():
        unavailable(reason)
    if importlib.util.find_spec("rerun") is None:
        unavailable("rerun-sdk is not installed")
    data, file = rs.convert(LEROBOT, tmp_path / "data"), str(tmp_path / "episode.rrd")
    options = {
        "check": True,
        "capture_output": True,
        "text": True,
        "env": {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"},
    }
    subprocess.run(isolated(sys.executable, "-m", "rerun", "analytics", "disable"), **options)
    subprocess.run(
        isolated(sys.executable, "-m", "rollstore", "view", data.path, "--episode", "1", "--save", file), **options
    )
    shown = subprocess.run(isolated(sys.executable, "-m", "rerun", "rrd", "print", "-v", file), **options).stdout
    for path, kind in [("/obs/images.top", "Image"), ("/action", "Scalars"), ("/instruction", "TextDocument")]:
        assert any(path in line and kind in line for line in shown.splitlines()), shown
