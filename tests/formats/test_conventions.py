"""A file's rows are read by its writer's convention, and the result goes with steps from the env that made it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import STEP_KEYS, assert_same, convert, export, flat, outline, write_hdf5
from helpers.optional import need
from helpers.toy_envs import Count
from rollstore.formats.registry import WRITABLE

# Two episodes of two steps: 1 -(5, 50)-> 2 -(6, 60)-> 3, terminated; then 11 -(7, 70)-> 12 -(8, 80)-> 13, truncated.
OBS = np.float32([[1], [2], [3], [11], [12], [13]])
FLAGS = {"is_first": [1, 0, 0, 1, 0, 0], "is_last": [0, 0, 1, 0, 0, 1], "is_terminal": [0, 0, 1, 0, 0, 0]}
THERE, LED = np.array([5, 6, 0, 7, 8, 0]), np.array([0, 5, 6, 0, 7, 8])


def check(data, last_end="truncated"):
    obs, next_obs = (data[key]["image"] if isinstance(data[key], dict) else data[key] for key in ("obs", "next_obs"))
    assert (obs.ravel().tolist(), next_obs.ravel().tolist()) == ([1, 2, 11, 12], [2, 3, 12, 13])
    assert (data["action"].tolist(), data["reward"].tolist()) == ([5, 6, 7, 8], [50, 60, 70, 80])
    assert outline(data) == [(2, "terminated"), (2, last_end)]


@pytest.mark.parametrize(
    ("writer", "columns"),
    [
        ("rlds", {"observation": OBS, "action": THERE, "reward": THERE * 10}),
        ("dreamer", {"image": OBS, "action": THERE, "reward": LED * 10}),
        ("dreamer", {"image": OBS, "action": LED, "reward": LED * 10}),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_rows_with_is_last(tmp_path, writer, columns, is_named):
    check(convert(FLAGS | columns, tmp_path / "data", format=writer if is_named else None))


def test_dreamer_torch_has_no_is_last(tmp_path):
    columns = {"image": OBS, "action": LED, "reward": LED * 10} | {
        key: FLAGS[key] for key in ("is_first", "is_terminal")
    }
    check(convert(columns, tmp_path / "data"), "cut")


def test_a_convention_that_does_not_show_is_asked_for(tmp_path):
    columns = FLAGS | {"observation": OBS, "action": np.ones(6), "reward": [0, 0, 1, 0, 0, 1]}
    with pytest.raises(rs.FormatError, match="format='rlds' or format='dreamer'; or last_row='step'"):
        convert(columns, tmp_path / "data")
    data = convert(columns, tmp_path / "data", last_row="step")
    assert outline(data) == [(3, "terminated"), (3, "truncated")] and data.episodes["return"].tolist() == [1, 1]
    with pytest.raises(rs.FormatError, match=r"have rewards: pass last_row='step'.*last_row='final'"):
        convert(columns, tmp_path / "other", format="rlds")
    assert not convert(columns, tmp_path / "other", format="rlds", last_row="final")["reward"].any()


def test_d3rlpy_before_version_1(tmp_path):
    columns = {"observations": OBS, "actions": THERE, "rewards": LED * 10.0, "discrete_action": True}
    columns |= {"terminals": FLAGS["is_terminal"], "episode_terminals": FLAGS["is_last"], "mask_size": 1}
    check(convert(write_hdf5(need("h5py"), tmp_path / "old.h5", columns), tmp_path / "data"))


def test_a_tianshou_buffer_that_from_data_made(tmp_path):
    rows = [0, 1, 3, 4]
    columns = {"obs": OBS[rows], "act": THERE[rows], "rew": THERE[rows] * 10, "obs_next": OBS[1:][rows]}
    columns |= {"terminated": [0, 1, 0, 0], "truncated": [0, 0, 0, 1]}
    h5py = need("h5py")
    path = write_hdf5(
        h5py, tmp_path / "b.hdf5", {f"_meta/{key}": value for key, value in columns.items()} | {"last_index": [0]}
    )
    with h5py.File(path, "a") as file:
        file.attrs.update(_size=4, _insertion_idx=0)
    check(data := convert(path, tmp_path / "data"))
    assert set(data.episodes["start"]) == {"reset"}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("format", sorted(set(WRITABLE) - {"lerobot"}))  # Its observations are always a Dict.
def test_every_format_merges_and_mixes_with_the_env_that_made_it(tmp_path, format, env):
    need("h5py")
    ours = rs.collect(env, None, tmp_path / "ours", episodes=2, seed=0, progress=False)
    # OmniSafe's format has only floats.
    given = {"action_space": ours.action_space} if (format, env) == ("omnisafe", "CartPole-v1") else {}
    file = export(ours, tmp_path / "file-v0", format)
    theirs = convert(file, tmp_path / "theirs", episode_length=200, **given)
    assert outline(theirs) == outline(ours)
    for name, sources in (("a", [ours, theirs]), ("b", [theirs, ours])):
        both = rs.save(sources, tmp_path / name, extras=[]) if theirs.info == ours.info else ours
        assert (both.observation_space, both.action_space) == (ours.observation_space, ours.action_space)
    assert len(rs.Sampler([(ours, 1), (theirs, 1)], 8).sample()["obs"]) == 8


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1"])
def test_discrete_and_nested_spaces_merge(tmp_path, env):
    ours = rs.collect(env, None, tmp_path / "ours", episodes=5, seed=0, progress=False)
    theirs = convert({key: ours[key] for key in STEP_KEYS}, tmp_path / "theirs")
    both = rs.save([theirs, ours], tmp_path / "both")
    assert both.observation_space == gym.make(env).observation_space
    assert_same(flat(both[: len(ours)]), flat(ours[:]))


def test_a_merge_claims_no_bounds_that_the_converted_steps_break(tmp_path):
    ours = rs.collect(Count, None, tmp_path / "ours", episodes=1, progress=False)
    theirs = convert({key: ours[key] for key in STEP_KEYS} | {"action": ours["action"] + 5}, tmp_path / "theirs")
    assert rs.save([ours, theirs], tmp_path / "both").action_space == spaces.Box(-np.inf, np.inf, (1,))
    other = rs.collect(Count(actions=spaces.Box(-2, 2, (1,))), None, tmp_path / "other", episodes=1, progress=False)
    with pytest.raises(ValueError, match="action_space: expected"):
        rs.save([ours, other], tmp_path / "refused")


def test_an_export_says_that_it_drops_text_and_minari_finds_it_in_a_namespace(tmp_path, monkeypatch):
    minari = need("minari")
    data = convert(
        {"obs": OBS, "action": THERE, "terminated": FLAGS["is_last"], "word": list("abcdef")}, tmp_path / "d"
    )
    with pytest.warns(UserWarning, match=r"the extras \['word'\] are left out"):
        export(data, tmp_path / "out.hdf5", "d4rl")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    with pytest.warns(UserWarning, match="final observation"):
        export(data, tmp_path / "root/lab/maze/expert-v1", "minari", drop_last_step=True)
    assert minari.load_dataset("lab/maze/expert-v1").id == "lab/maze/expert-v1"
