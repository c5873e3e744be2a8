"""OpenRL's two pickles."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import DATA, assert_same, convert, counting, export, flat, notes, outline
from helpers.optional import need
from rollstore import unpickling

FOLDER = DATA / "openrl"
FILES = json.loads((FOLDER / "expected.json").read_text())["files"]
ENDS = {"cartpole": "terminated", "pendulum": "truncated", "simple_spread": "truncated"}
names = pytest.mark.parametrize("name", ENDS)


def load(path):
    return pickle.loads(path.read_bytes())


def converted(file, path):
    """Only simple_spread's infos do not say why its episodes end."""
    return convert(FOLDER / file, path, done="truncated" if "spread" in file else None)


def assert_alike(found, original):
    """All that the original holds is there. Its final observations may be float64 lists, which were rounded."""
    if isinstance(original, dict):
        for key, value in original.items():
            assert_alike(found[key], value)
    elif isinstance(original, list) and isinstance(found, list):
        for pair in zip(found, original, strict=True):
            assert_alike(*pair)
    elif isinstance(found, np.ndarray):
        same = isinstance(original, np.ndarray) and original.shape != (3, 54)
        np.testing.assert_array_equal(found, original if same else np.float32(original), strict=True)
    else:
        assert found == original


@names
@pytest.mark.filterwarnings("error")
def test_episodes_convert(tmp_path, name):
    data, expected = converted(f"{name}.pkl", tmp_path / "data"), np.load(FOLDER / "expected.npz")
    assert outline(data) == [(length, ENDS[name]) for length in FILES[f"{name}.pkl"]["episode_lengths"]]
    np.testing.assert_allclose(data.episodes["return"], expected[f"{name}/episode_rewards"], atol=1e-5)
    for position in range(len(data.episodes["id"])):
        episode, obs = data.episode(position), expected[f"{name}/{position}/obs"].astype(np.float32)
        np.testing.assert_array_equal(episode["obs"].ravel(), obs[:-1].ravel())
        np.testing.assert_array_equal(episode["next_obs"].ravel(), obs[1:].ravel())
        np.testing.assert_array_equal(episode["action"].ravel(), expected[f"{name}/{position}/action"].ravel())
        assert episode["infos"][-1]["episode"]["l"] == episode["length"]


def test_only_several_agents_get_an_agent_axis(tmp_path):
    one, three = converted("cartpole.pkl", tmp_path / "one"), converted("simple_spread.pkl", tmp_path / "three")
    assert (one.observation_space.shape, one.action_space, one.reward_shape) == ((4,), spaces.Discrete(2), ())
    assert (three.observation_space.shape, three.reward_shape) == ((3, 18), (3,))
    assert three.action_space == spaces.MultiDiscrete([5, 5, 5])
    assert "rounded from float64 to float32" in notes(three)


@names
def test_vector_steps_give_the_same_episodes_and_the_unfinished_ones(tmp_path, name):
    by_episode, by_step = converted(f"{name}.pkl", tmp_path / "a"), converted(f"{name}_v1.pkl", tmp_path / "b")
    described = FILES[f"{name}_v1.pkl"]
    ended = [(length, ENDS[name]) for length in described["episode_lengths"]]
    assert outline(by_step) == ended + ([(4, "cut")] if name == "cartpole" else [])
    assert by_step.episodes["env"].tolist()[: len(ended)] == [
        e for _, e in described["episode_ends_list_index_and_env"]
    ]
    steps = by_step[: len(by_episode)]
    if name == "simple_spread":
        steps |= {key: steps[key]["policy"] for key in ("obs", "next_obs")}
    assert_same(flat(steps), flat(by_episode[:]))


@names
@pytest.mark.parametrize(("suffix", "format"), [("", "openrl"), ("_v1", "openrl-v1")])
def test_import_then_export_gives_the_original(tmp_path, name, suffix, format):
    data = converted(f"{name}{suffix}.pkl", tmp_path / "data")
    assert data.metadata["source"]["format"] == format
    written, original = (
        load(export(data, tmp_path / "out.pkl", format)),
        unpickling.load(FOLDER / f"{name}{suffix}.pkl"),
    )
    assert set(written) == set(original)
    assert_alike(written, original)


def test_plain_episodes_get_an_agent_axis_and_a_monitors_summary(tmp_path):
    arrays = counting([(2, "terminated"), (1, "cut"), (3, "truncated")])
    data = convert(arrays, tmp_path / "data")
    with pytest.warns(UserWarning, match="1 cut episodes are left out"):
        written = load(export(data, tmp_path / "out.pkl", "openrl"))
    assert (written["episode_lengths"], written["episode_rewards"]) == ([2, 3], [3, 15])
    assert np.array(written["obs"][0]).tolist() == [[[10, -10]], [[11, -11]], [[12, -12]]]
    assert [infos[-1]["TimeLimit.truncated"] for infos in written["info"]] == [False, True]
    assert outline(convert(tmp_path / "out.pkl", tmp_path / "again")) == [(2, "terminated"), (3, "truncated")]

    again = convert(export(data, tmp_path / "v1.pkl", "openrl-v1"), tmp_path / "v1")
    assert_same(flat(again[:]), arrays | {"truncated": np.isin(np.arange(6), [2, 5])})


def test_the_vector_envs_newest_observations_close_the_file(tmp_path):
    data = convert(counting([(2, "terminated")]), tmp_path / "data")
    options = {"last_obs": np.full((1, 1, 2), 7, np.float32), "last_infos": [{"fresh": True}]}
    written = load(export(data, tmp_path / "out.pkl", "openrl-v1", **options))
    assert written["obs"][-1].tolist() == [[[7, 7]]]
    assert written["info"][-1][0]["final_observation"].tolist() == [[12, -12]]
    assert written["info"][-1][0]["fresh"]


def test_an_end_without_its_final_observation_does_not_borrow_the_reset(tmp_path):
    content = unpickling.load(FOLDER / "cartpole_v1.pkl")
    del content["info"][14][0]["final_observation"]
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(content))
    assert convert(tmp_path / "in.pkl", tmp_path / "data").episodes["has_final_obs"].tolist() == [False] + [True] * 5


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("cartpole.pkl", lambda content: content.pop("reward"), "'reward' is missing"),
        ("cartpole.pkl", lambda content: content["action"].pop(), "'action' has 4 episodes, where 5"),
        ("cartpole.pkl", lambda content: content["obs"][1].pop(), "'obs' of episode 1 has 16 items, where 17"),
        ("cartpole_v1.pkl", lambda content: content["done"].pop(), "'done' has 41 entries, where 42"),
        ("cartpole_v1.pkl", lambda content: content["info"][3].pop(), "'info' of entry 3"),
    ],
)
def test_ragged_lists_are_named(tmp_path, file, spoil, message):
    content = unpickling.load(FOLDER / file)
    spoil(content)
    (tmp_path / file).write_bytes(pickle.dumps(content))
    with pytest.raises(rs.FormatError, match=message):
        convert(tmp_path / file, tmp_path / "data")


@pytest.mark.parametrize("format", ["openrl", "openrl-v1", "minari"])
def test_a_pettingzoo_recording_keeps_its_agent_axis(tmp_path, format):
    need("h5py")
    env = need("mpe2.simple_spread_v4").parallel_env(max_cycles=4)
    data = rs.collect(env, None, tmp_path / "data", episodes=2, seed=0, progress=False)
    again = convert(export(data, tmp_path / "out", format), tmp_path / "again")
    assert_same(flat(again[:]), flat(data[:]))
