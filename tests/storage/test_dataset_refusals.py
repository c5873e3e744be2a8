"""Bad input is refused by name, and nothing of it is stored."""

import pickle
from functools import reduce

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import (
    CHOICE,
    NUMBER,
    add_counting,
    assert_same,
    box,
    checksums,
    counting_dataset,
    episodes_of,
)

REFUSED = (TypeError, ValueError)
OBSERVATIONS = spaces.Dict({"at": box("float32", (3,)), "pair": spaces.Tuple([box("uint8", ()), spaces.Text(2)])})
OBS = {"at": np.zeros((2, 3), np.float32), "pair": (np.uint8([1, 2]), ["a", "b"])}
STEP = {
    "obs": OBS,
    "action": [1, 2],
    "reward": [1.0, 2.0],
    "next_obs": OBS,
    "terminated": [False, False],
    "truncated": [False, False],
    "extras": {"cost": [0.0, 1.0]},
    "info": [{"x": 1}, {}],
}
LOOP = {}
LOOP["x"] = LOOP

BAD_STEPS = [
    ({"obs": OBS | {"at": np.zeros((2, 4))}}, r"^obs/at: expected shape \(2, 3\), got \(2, 4\)"),
    ({"obs": OBS | {"at": np.zeros(3)}}, r"^obs/at: expected shape \(2, 3\), got \(3,\)"),
    ({"obs": OBS | {"at": [[0, 0, 0], [0]]}}, "^obs/at"),
    ({"obs": OBS | {"at": np.full((2, 3), 1e300)}}, "^obs/at: .*float32.*1e300"),
    ({"obs": OBS | {"at": np.zeros((2, 3), complex)}}, "^obs/at: .*float32"),
    ({"obs": OBS | {"more": 1}}, "^obs: .*more"),
    ({"obs": {"at": OBS["at"]}}, "^obs: .*pair"),
    ({"obs": [OBS, OBS]}, "^obs: .*list"),
    ({"obs": OBS | {"pair": [(1, "a"), (2, "b")]}}, "^obs/pair: expected a tuple"),
    ({"next_obs": None}, "^next_obs: .*None"),
    ({"next_obs": OBS | {"pair": ([1, 2],)}}, "^next_obs/pair: expected a tuple of 2"),
    ({"next_obs": OBS | {"pair": ([1, 256], ["a", "b"])}}, "^next_obs/pair/0: .*uint8.*256"),
    ({"next_obs": OBS | {"pair": ([1, -1], ["a", "b"])}}, "^next_obs/pair/0: .*uint8.*-1"),
    ({"next_obs": OBS | {"pair": ([1, 2], "ab")}}, "^next_obs/pair/1: .*2 strings"),
    ({"next_obs": OBS | {"pair": ([1, 2], ["a", b"b"])}}, "^next_obs/pair/1: .*bytes"),
    ({"next_obs": OBS | {"pair": ([1, 2], ["a", "b" * 9])}}, "^next_obs/pair/1: .*at most"),
    ({"next_obs": OBS | {"pair": ([1, 2], ["a", "\ud800"])}}, "^next_obs/pair/1"),
    ({"action": [1, 2.5]}, "^action: .*int64.*2.5"),
    ({"action": [1, np.nan]}, "^action: .*NaN"),
    ({"action": [1, 2**70]}, "^action"),
    ({"action": ["1", "2"]}, "^action"),
    ({"action": [[1], [2]]}, r"^action: .*\(2, 1\)"),
    ({"reward": 1.0}, r"^reward: expected shape \(2,\), got \(\)"),
    ({"reward": [1.0, None]}, "^reward"),
    ({"terminated": [0, 2]}, "^terminated: .*bool.*2"),
    ({"truncated": [0.5, 0]}, "^truncated"),
    ({"truncated": [{}, {}]}, "^truncated"),
    ({"extras": None}, "^extras: .*cost"),
    ({"extras": {"costs": [0, 0]}}, "^extras: .*costs"),
    ({"extras": {"cost": [0, 0], "value": [0, 0]}}, "^extras: .*value"),
    ({"extras": {"cost": [0]}}, "^cost: expected shape"),
    ({"envs": [0, 2]}, "^envs: .*below 2"),
    ({"envs": [0, -1]}, "^envs"),
    ({"envs": [1, 1]}, "^envs: .*twice"),
    ({"envs": [False, True]}, "^envs"),
    ({"envs": [0.0, 1.0]}, "^envs"),
    ({"envs": [0], "info": None}, r"^obs/at: expected shape \(1, 3\)"),
    ({"info": [{}]}, "^info: expected 2 dicts"),
    ({"info": ({} for _ in "ab")}, "^info: expected 2 dicts"),
    ({"info": {"x": 1}}, "^info/x"),
    ({"info": {"x": np.array(1)}}, "^info/x"),
    ({"info": {"x": [1, 2], "_x": [True]}}, "^info/_x"),
    ({"info": [{}, LOOP]}, "^info/x: .*itself"),
]


@pytest.mark.parametrize(("change", "message"), BAD_STEPS, ids=[message for _, message in BAD_STEPS])
def test_a_bad_step_is_refused_and_the_episodes_go_on(tmp_path, change, message):
    options = {"num_envs": 2, "extras": {"cost": ((), float)}, "info": ["x"]}
    with rs.DatasetWriter(tmp_path, OBSERVATIONS, CHOICE, **options) as writer:
        writer.add(**STEP)
        with pytest.raises(REFUSED, match=message):
            writer.add(**STEP | change)
        writer.add(**STEP)
    table = rs.Dataset(tmp_path).episodes
    assert (table["length"].tolist(), table["return"].tolist()) == ([2, 2], [2, 4])


BAD_EPISODES = [
    (lambda episode: [episode], "^episode: expected a dict"),
    (lambda episode: {key: value for key, value in episode.items() if key != "next_obs"}, "none for next_obs"),
    (lambda episode: episode | {"obs": np.arange(4.0)}, r"^obs: expected shape \(3,\), got \(4,\)"),
    (lambda episode: episode | {"action": [0, 1, 2.5]}, "^action"),
    (lambda episode: episode | {"terminated": True}, "^terminated"),
    (lambda episode: episode | {"terminated": []}, "^terminated"),
    (lambda episode: episode | {"start": "middle"}, "^start"),
    (lambda episode: episode | {"seed": 2**64}, "^seed"),
    (lambda episode: episode | {"seed": "one"}, "^seed"),
    (lambda episode: episode | {"policy": -1}, "^policy"),
    (lambda episode: episode | {"task": 0.5}, "^task"),
    (lambda episode: episode | {"env": "left"}, "^env"),
]


@pytest.mark.parametrize(("spoil", "message"), BAD_EPISODES, ids=[message for _, message in BAD_EPISODES])
def test_a_bad_episode_is_refused(tmp_path, spoil, message):
    data, buffer = counting_dataset(tmp_path / "data", [3]), rs.ReplayBuffer(20, NUMBER, CHOICE)
    with rs.DatasetWriter(tmp_path / "copy", NUMBER, CHOICE) as writer:
        for target in writer, buffer:
            with pytest.raises(REFUSED, match=message):
                target.add_episode(spoil(data.episode(0)))
            target.add_episode(data.episode(0))
    for source in rs.Dataset(writer.path), buffer:
        assert_same(episodes_of(source), episodes_of(data))


def test_infos_are_refused_where_they_would_be_lost(tmp_path):
    episode = counting_dataset(tmp_path / "data", [3]).episode(0)
    with rs.DatasetWriter(tmp_path / "none", NUMBER, CHOICE) as writer, pytest.raises(ValueError, match=r"^info: "):
        add_counting(writer, 0, 1, info={"x": 1})
    with rs.DatasetWriter(tmp_path / "whole", NUMBER, CHOICE, info=True) as writer:
        with pytest.raises(ValueError, match=r"^infos: expected 4"):
            writer.add_episode(episode | {"infos": [{}] * 3})
        assert writer.info is True
    assert len(rs.Dataset(tmp_path / "none")) == len(rs.Dataset(tmp_path / "whole")) == 0


BAD_ARGUMENTS = [
    ({"observation_space": spaces.Dict({"path": spaces.Sequence(CHOICE)})}, "^obs/path: .*Sequence"),
    ({"action_space": spaces.Tuple([CHOICE, spaces.Graph(CHOICE, None)])}, "^action/1: .*Graph"),
    ({"action_space": (3,)}, "^action: "),
    ({"observation_space": spaces.Dict({1: CHOICE})}, "^obs: .*strings"),
    ({"observation_space": spaces.Dict({"a/b": CHOICE, "a": spaces.Dict({"b": CHOICE})})}, "^obs/a/b: "),
    ({"observation_space": reduce(lambda space, _: spaces.Tuple([space]), range(17), CHOICE)}, "^obs/0.*16 deep"),
    ({"observation_space": spaces.Tuple([CHOICE] * 1021)}, "at most 1024 fields"),
    ({"extras": {"state": ((1,) * 17, float)}}, "^state: .*16 axes"),
    ({"extras": {"state": ((2**40, 2**40), float)}}, "^state: .*at most"),
    ({"extras": {"state": ((-1,), float)}}, "^state: expected a shape"),
    ({"extras": {"state": ((2,), complex)}}, "^state: .*dtypes"),
    ({"extras": {"state": float}}, "^state: "),
    ({"extras": ["cost"]}, "^extras: "),
    *(({"extras": {name: NUMBER}}, f"^extras: .*{name!r}") for name in ("reward", "mask", "weight", "info", "", 3)),
    ({"reward_shape": (2.5,)}, "^reward_shape: "),
    ({"reward_shape": (2**20,)}, "2097152"),
    ({"dtypes": {"observation": "float32"}}, "^dtypes: .*observation"),
    ({"dtypes": {"obs": "float8"}}, r"^dtypes\['obs'\]"),
    ({"dtypes": {"terminated": "float32"}}, "^dtypes: .*terminated"),
    ({"dtypes": "float32"}, "^dtypes: "),
    *(({"num_envs": count}, "^num_envs: ") for count in (0, -1, 2.5, True, 2**16 + 1)),
    ({"info": 3}, "^info: "),
    ({"info": ["x", "_x"]}, "^info: "),
    ({"metadata": {"net": {"layers": object()}}}, "^metadata/net/layers: "),
    ({"metadata": "note"}, "^metadata: "),
    ({"append": True, "overwrite": True}, "append.*overwrite"),
]


@pytest.mark.parametrize(("change", "message"), BAD_ARGUMENTS, ids=[message for _, message in BAD_ARGUMENTS])
def test_bad_arguments_are_refused_before_anything_is_made(tmp_path, change, message):
    with pytest.raises(REFUSED, match=message):
        rs.DatasetWriter(tmp_path / "data", **{"observation_space": NUMBER, "action_space": CHOICE} | change)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation_space": box("float32", ())}, "observation_space"),
        ({"action_space": spaces.Discrete(999)}, "action_space"),
        ({"extras": {"cost": NUMBER}}, "cost"),
        ({"reward_shape": (2,)}, "reward"),
        ({"dtypes": {"obs": "float32"}}, "obs"),
        ({"info": True}, "info"),
    ],
)
def test_unlike_steps_are_neither_appended_nor_merged(tmp_path, change, message):
    data, arguments = counting_dataset(tmp_path / "data", [2]), {"observation_space": NUMBER, "action_space": CHOICE}
    before = checksums(data.path)
    with pytest.raises(ValueError, match=f": {message}: expected"):
        rs.DatasetWriter(data.path, **arguments | change, append=True, metadata={"new": 1})
    rs.DatasetWriter(tmp_path / "other", **arguments | change).close()
    with pytest.raises(ValueError, match=f": {message}: expected"):
        rs.save([data, rs.Dataset(tmp_path / "other")], tmp_path / "new" / "merged")
    assert checksums(data.path) == before and not (tmp_path / "new").exists()


def test_what_is_at_a_path_is_left_alone(tmp_path):
    data = counting_dataset(tmp_path / "data", [2])
    before = checksums(data.path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rs.DatasetWriter(data.path, NUMBER, CHOICE)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        rs.save(data, data.path)
    (tmp_path / "thesis.txt").write_text("mine")
    for path in tmp_path, tmp_path / "thesis.txt":
        for options in {}, {"overwrite": True}, {"append": True}:
            with pytest.raises(FileExistsError, match="not a rollstore dataset"):
                rs.DatasetWriter(path, NUMBER, CHOICE, **options)
        with pytest.raises(FileExistsError, match="not a rollstore dataset"):
            rs.save(data, path, overwrite=True)
        with pytest.raises(rs.FormatError, match="not a rollstore dataset"):
            rs.Dataset(path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        rs.Dataset(tmp_path / "nowhere")
    assert checksums(data.path) == before and (tmp_path / "thesis.txt").read_text() == "mine"


def test_a_closed_writer_takes_nothing_and_none_is_pickled(tmp_path):
    writer = rs.DatasetWriter(tmp_path, NUMBER, CHOICE)
    add_counting(writer, 0, 2)
    with pytest.raises(TypeError, match="append=True"):
        pickle.dumps(writer)
    writer.close()
    writer.close()
    episode = rs.Dataset(tmp_path).episode(0)
    for call in writer.flush, writer.cut, lambda: add_counting(writer, 5, 1), lambda: writer.add_episode(episode):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert len(rs.Dataset(tmp_path)) == 2


@pytest.mark.parametrize("index", [5, -6, [0, 5], 2**64, 1.0, [0.5], True, [True, False], None, np.uint64(2**63)])
def test_a_bad_index_is_an_index_error(tmp_path, index):
    data = counting_dataset(tmp_path, [1] * 5)
    with pytest.raises(IndexError, match=r"^index: "):
        data[index]
    with pytest.raises(IndexError, match=r"^episodes: "):
        data.select(index)


def test_other_bad_requests_are_named(tmp_path):
    data = counting_dataset(tmp_path / "data", [2, 2])
    with pytest.raises(KeyError, match=r"next_obs.*'observations'"):
        data["observations"]
    with pytest.raises(IndexError, match=r"^episode: .*below 2, got 2"):
        data.episode(2)
    with pytest.raises(TypeError, match=r"^episode: .*0\.5"):
        data.episode(0.5)
    for fractions in [0.5, 0.4], [1.5, -0.5], [], 0.9, [float("nan"), 1], ["most", "rest"]:
        with pytest.raises(ValueError, match=r"^fractions: "):
            data.split(fractions)
    for source in [], [data, None], str(data.path):
        with pytest.raises(TypeError, match=r"^source: "):
            rs.save(source, tmp_path / "saved")
