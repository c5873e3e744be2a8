import sys

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.shell import error_of, run, write, write_mixed
from rollstore.cli.frames import strips

need("matplotlib")


def draw(path, **options):
    from rollstore.cli import figure

    return figure.draw(rs.Dataset(path), **options)


def test_plot_writes_a_picture_named_after_the_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("plot", write_mixed(tmp_path / "mixed"), "--dpi", 40, "--title", "$ \\not math $")
    assert (result.stdout, result.stderr) == ("mixed.png\n", "")
    assert (tmp_path / "mixed.png").read_bytes().startswith(b"\x89PNG")
    run("plot", "mixed", "pictures/mixed.svg")
    assert "<svg" in (tmp_path / "pictures" / "mixed.svg").read_text()


def test_the_charts_show_each_policys_whole_episodes(tmp_path):
    returns, lengths, costs = draw(write_mixed(tmp_path / "mixed")).axes
    assert [label.get_text() for label in returns.get_yticklabels()] == ["0  good\n2 episodes", "1  poor\n2 episodes"]
    for bars, expected in zip(returns.containers, ([-20, -10], [-50, -30]), strict=True):
        assert [bar.get_center()[0] for bar in bars if bar.get_height()] == pytest.approx(expected, abs=1)
    assert [bar.get_center()[0] for bar in lengths.containers[1] if bar.get_height()] == pytest.approx([2, 8])
    assert costs.collections[0].get_offsets().tolist() == [[0, -10], [3, -20]]


def test_a_strip_shows_the_median_episode(tmp_path):
    episodes = [(9, 3, 0, "terminated"), (1, 4, 0, "terminated"), (5, 7, 0, "terminated")]
    space = spaces.Dict(camera=spaces.Box(0, 255, (12, 16, 3), np.uint8, seed=0), speed=spaces.Box(0, 1, (30,)))
    path = write(tmp_path / "data", episodes, space=space)
    shown = [image.get_array() for axes in draw(path, frames=3).axes for image in axes.images]
    np.testing.assert_allclose(shown, rs.Dataset(path).episode(2)["obs"]["camera"][[0, 3, 6]] / 255)
    assert len(draw(path, frames=0).axes) == 2


@pytest.mark.parametrize(
    ("shape", "picture"),
    [
        ((12, 16), lambda obs: obs),
        ((12, 16, 1), lambda obs: obs[..., 0]),
        ((3, 12, 16), lambda obs: obs.transpose(1, 2, 0)),
        ((4, 12, 16), lambda obs: obs[-1]),
        ((4, 12, 16, 3), lambda obs: obs[-1]),
        ((3, 18), None),
        ((128,), None),
    ],
)
def test_image_layouts(tmp_path, shape, picture):
    data = rs.Dataset(write(tmp_path / "data", [(0, 1, 0, "cut")], space=spaces.Box(0, 255, shape, np.uint8, seed=0)))
    found = [strip.pictures[0] for strip in strips(data, 0, 8)]
    np.testing.assert_equal(found, [picture(data[0]["obs"]) / 255] if picture else [])


@pytest.mark.parametrize(
    "episodes",
    [
        [(0.25, 1, 0, "cut")],
        [(np.nan, 1, 0, "terminated"), (np.inf, 1, 0, "terminated"), (-1e18, 1, 0, "terminated")],
        [(policy, 1, policy, "terminated") for policy in range(26)],
    ],
    ids=["one fragment", "not finite", "many policies"],
)
def test_odd_datasets_are_drawn_without_a_warning(tmp_path, episodes):
    assert run("plot", write(tmp_path / "data", episodes), tmp_path / "out.png", "--dpi", 30).stderr == ""
    assert (tmp_path / "out.png").stat().st_size > 500


def test_what_cannot_be_drawn(tmp_path, monkeypatch):
    empty = write(tmp_path / "empty", [])
    assert "no episodes" in error_of("plot", empty, tmp_path / "out.png")
    assert ".png" in error_of("plot", empty, empty / "dataset.json", code=2)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "rollstore[plot]" in error_of("plot", empty, tmp_path / "out.png")
