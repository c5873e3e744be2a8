"""What goes into a writer comes out of the dataset, bit for bit."""

import warnings
from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import (
    CHOICE,
    DTYPES,
    NUMBER,
    STEP_KEYS,
    Run,
    add_counting,
    assert_same,
    box,
    counting_dataset,
    episodes_of,
    pick,
    random_value,
    stack,
)
from helpers.optional import need


def round_trip(path, space, values, **options):
    """Stores the values as one episode's observations, and also as its actions and an extra."""
    with rs.DatasetWriter(path, space, space, extras={"copy": space}, **options) as writer:
        for obs, next_obs in pairwise(values):
            writer.add(obs, obs, 1.0, next_obs, False, False, extras={"copy": obs})
    data = rs.Dataset(path)
    assert data.observation_space == data.action_space == data.extras["copy"] == space
    for steps in data[:], data.episode(0):
        for key in "obs", "action", "copy":
            assert_same(steps[key], stack(values[:-1]))
        assert_same(steps["next_obs"], stack(values[1:]))
    return data


@pytest.mark.parametrize("seed", range(100, 160))
def test_a_dataset_agrees_with_the_model(tmp_path, seed):
    run = Run(seed)
    data, steps, episodes = run.dataset(tmp_path / "data"), run.model.steps(), run.model.episodes()
    data.verify()
    assert (data.observation_space, data.action_space) == run.spaces
    assert (data.extras, data.reward_shape) == (run.options["extras"], run.options["reward_shape"])
    assert len(data) == len(steps["reward"])
    assert_same(data[:], steps)
    assert_same(episodes_of(data), episodes)
    for key in "id", "length", "return", "start", "end", "env", "policy", "task", "has_seed", "has_final_obs":
        assert data.episodes[key].tolist() == [episode[key] for episode in episodes]
    for key in steps:
        assert_same(data[key], steps[key])
    count, rng = len(data), run.rng
    start, stop = map(int, rng.integers(-count - 3, count + 3, size=2))
    arrays = rng.integers(-count, count, size=20), rng.integers(count, size=(2, 3)), rng.random(count) < 0.5
    for index in 0, -1, count // 2, slice(start, stop), slice(start, stop, 3), slice(None, None, -2), [], *arrays:
        assert_same(data[index], pick(steps, index))


@pytest.mark.parametrize("seed", range(200, 220))
def test_add_episode_is_the_inverse_of_episode(tmp_path, seed):
    run = Run(seed)
    episodes = episodes_of(run.dataset(tmp_path / "data"))
    for number, episode in enumerate(episodes):
        episode |= {"seed": 2**64 - 1 - number, "has_seed": True, "policy": number % 3, "task": number}
        episode["start"] = "unknown" if number % 4 == 1 else "reset"
    buffer = rs.ReplayBuffer(400, *run.spaces, num_envs=run.num_envs, **run.options)
    with run.writer(tmp_path / "copy") as writer:
        for episode in episodes:
            writer.add_episode(episode)
            buffer.add_episode(episode)
    assert_same(episodes_of(rs.Dataset(tmp_path / "copy")), episodes)
    assert_same(episodes_of(buffer), episodes)
    assert_same(episodes_of(rs.save(buffer, tmp_path / "saved")), episodes)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back_bit_for_bit(tmp_path, dtype, compress):
    rng, space = np.random.default_rng(0), spaces.Tuple([box(dtype, shape) for shape in [(), (5,), (3, 401), (0, 2)]])
    round_trip(tmp_path, space, [random_value(space, rng) for _ in range(6)], compress=compress)


NESTED = spaces.Dict({"arm": spaces.Dict({"at": spaces.Box(-1, 1, (2,))}), "cards": spaces.Tuple([CHOICE] * 3)})
SPACES = [
    NESTED,
    spaces.Box(np.float32([-np.inf, 0.1]), np.float32([3, np.inf])),
    spaces.Box(0, 2**53 + 1, (2,), np.int64),
    spaces.Discrete(4, start=-7),
    spaces.MultiDiscrete([3, 4], dtype=np.int16),
    spaces.MultiBinary(5),
    spaces.Dict([("z", CHOICE), ("$", CHOICE), ("terminated", CHOICE), ("", CHOICE)]),
    spaces.Dict({"nothing": spaces.Dict({}), "none": spaces.Tuple([]), "one": CHOICE}),
    spaces.Text(5),
]


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_each_value_that_comes_back_belongs_to_its_space(tmp_path, space):
    space.seed(0)
    data = round_trip(tmp_path, space, [space.sample() for _ in range(4)])
    assert all(data.observation_space.contains(data[at]["next_obs"]) for at in range(3))
    assert repr(data.observation_space) == repr(space) or isinstance(space, spaces.Text)


def test_a_dict_keeps_the_order_of_its_keys(tmp_path):
    space = spaces.Dict([("z", CHOICE), ("a", CHOICE)])
    data = round_trip(tmp_path, space, [{"a": np.int64(at), "z": np.int64(-at)} for at in range(2)])
    assert list(data[0]["obs"]) == list(data.observation_space.spaces) == list(space.spaces)


def test_empty_foreign_and_long_texts_come_back(tmp_path):
    texts = ["", "größer 漢字 🙂", "🙂" * 300, "a\0", "", ""]
    round_trip(tmp_path, spaces.Text(300, min_length=0, charset="".join(texts)), texts)


def test_python_numbers_are_stored_exactly(tmp_path):
    space = spaces.Tuple([box("int64", ()), box("uint64", ()), box("bool", ())])
    with rs.DatasetWriter(tmp_path, space, CHOICE) as writer:
        for reward in 0, 0.5, np.float32(0.1), True:
            writer.add((2**53 + 1, 2**64 - 1, True), 3.0, reward, [-(2**63), 0, 0], 0, np.False_)
    data = rs.Dataset(tmp_path)
    assert_same(data["reward"], np.array([0, 0.5, np.float32(0.1), 1], np.float64))
    assert_same(data[0]["obs"], (np.int64(2**53 + 1), np.uint64(2**64 - 1), np.True_))
    assert_same(data[0]["next_obs"], (np.int64(-(2**63)), np.uint64(0), np.False_))


@pytest.mark.parametrize(("dtype", "values"), [("uint64", [2**63 + 1, 1]), ("int64", [2**53 + 1, 1.0])])
def test_a_list_of_large_integers_is_never_rounded(tmp_path, dtype, values):
    with rs.DatasetWriter(tmp_path, CHOICE, box(dtype, (2,))) as writer:
        try:
            writer.add(0, values, 1, 0, True, False)
        except (TypeError, ValueError) as error:
            assert str(error).startswith("action: ")
    assert rs.Dataset(tmp_path)["action"].tolist() in ([], [values])


def test_the_layout_of_an_input_does_not_matter(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    forms = [np.asfortranarray(values), values.astype(">f4"), values.tolist(), np.repeat(values, 2, 2)[..., ::2]]
    forms += [values[::-1].copy()[::-1], values.astype(np.int8), np.frombuffer(b"." + values.tobytes(), "f4", -1, 1)]
    forms[-1] = forms[-1].reshape(values.shape)
    with rs.DatasetWriter(tmp_path, box("float32", (3, 4)), CHOICE, num_envs=2) as writer:
        for form in forms:
            writer.add(form, (0, 1), [1, 1], form, [False] * 2, np.zeros(2))
    assert_same(rs.Dataset(tmp_path)["obs"], np.repeat(values, len(forms), axis=0))


def test_dtypes_narrows_as_numpy_does_and_without_a_warning(tmp_path):
    space = spaces.Dict({"x": box("float64", (2000,)), "n": CHOICE, "y": box("float64", (3,))})
    x = np.random.default_rng(0).normal(size=2000)
    # Just past halfway between two float16 values, where rounding twice goes the wrong way.
    x[0] = 1 + 2**-11 + 2**-30
    obs = {"x": x, "n": 7, "y": x[:3]}
    dtypes = {"obs": "float32", "obs/x": np.float16, "action": "uint8", "reward": "float32"}
    with warnings.catch_warnings(), rs.DatasetWriter(tmp_path, space, CHOICE, dtypes=dtypes) as writer:
        warnings.simplefilter("error")
        writer.add(obs, 200, 0.1, obs, False, False)
        with pytest.raises(ValueError, match=r"action: .*uint8.*300"):
            writer.add(obs, 300, 0.1, obs, False, False)
    data = rs.Dataset(tmp_path)
    assert_same(data[0]["obs"], {"x": x.astype(np.float16), "n": np.int64(7), "y": x[:3].astype(np.float32)})
    assert_same((data[0]["action"], data[0]["reward"]), (np.uint8(200), np.float32(0.1)))
    assert data.observation_space == space


def test_rounding_that_was_not_asked_for_warns_once(tmp_path):
    with rs.DatasetWriter(tmp_path, CHOICE, box("float32", ())) as writer, pytest.warns(match="action") as caught:
        for action in 0.5, 0.1, 0.2:
            writer.add(0, action, 1, 0, False, False)
    assert len(caught) == 1
    assert_same(rs.Dataset(tmp_path)["action"], np.float32([0.5, 0.1, 0.2]))


def test_agents_have_an_axis_and_their_sums_are_scalars(tmp_path):
    extras = {"cost": ((2,), float), "agent_terminated": ((2,), bool)}
    options = {"num_envs": 3, "reward_shape": (2,), "extras": extras}
    obs, reward = np.zeros((3, 2, 4), np.float32), np.arange(6.0).reshape(3, 2)
    with rs.DatasetWriter(tmp_path, box("float32", (2, 4)), spaces.MultiDiscrete([5, 5]), **options) as writer:
        for last in False, True:
            given = {"cost": 10 * reward, "agent_terminated": [[True, last]] * 3}
            writer.add(obs, [[1, 2]] * 3, reward, obs, [last] * 3, [False] * 3, extras=given)
    data = rs.Dataset(tmp_path)
    assert (data.episodes["return"].tolist(), data.episodes["cost"].tolist()) == ([2, 10, 18], [20, 100, 180])
    assert data.episode(1)["reward"].tolist() == [[2, 3]] * 2
    assert data.episode(1)["agent_terminated"].tolist() == [[True, False], [True, True]]
    assert data.episode(1)["terminated"].tolist() == [False, True]


def test_a_timeout_keeps_its_last_observation_and_stores_each_once(tmp_path):
    with rs.DatasetWriter(tmp_path, box("float64", (1000,)), CHOICE) as writer:
        for at in 0, 1, 2, 100:
            writer.add(np.full(1000, at), 0, 1, np.full(1000, at + 1), False, at == 2)
    steps = rs.Dataset(tmp_path)[:]
    assert list(zip(steps["obs"][:, 0], steps["next_obs"][:, 0], strict=True)) == [(0, 1), (1, 2), (2, 3), (100, 101)]
    assert (steps["truncated"].tolist(), steps["terminated"].any()) == ([False, False, True, False], False)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) // 8000 == 4 + 2


def test_one_step_episodes_keep_their_final_observation(tmp_path):
    with rs.DatasetWriter(tmp_path, NUMBER, CHOICE) as writer:
        add_counting(writer, 7, 1, "terminated")
        add_counting(writer, 7, 1, "truncated")
    data = rs.Dataset(tmp_path)
    assert data.episodes["end"].tolist() == ["terminated", "truncated"]
    batch = rs.Sampler(data, 2, order="epoch", device=None).sample()
    assert (batch["obs"].tolist(), batch["next_obs"].tolist(), batch["terminated"].sum()) == ([7, 7], [8, 8], 1)


def test_an_array_that_the_env_reuses_is_copied(tmp_path):
    state = np.zeros(1)
    with rs.DatasetWriter(tmp_path, box("float64", (1,)), CHOICE, info=["state"]) as writer:
        for at in range(3):
            obs = state.copy()
            state += 1
            writer.add(obs, 0, 1, state, at == 2, False, info={"state": state})
        state[:] = 0
    episode = rs.Dataset(tmp_path).episode(0)
    assert episode["obs"].tolist() == [[0], [1], [2]]
    assert episode["next_obs"].tolist() == episode["info"]["state"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("compress", [False, True])
def test_bytes_are_not_mistaken_for_pictures(tmp_path, compress):
    minari, rng = need("minari"), np.random.default_rng(0)
    space = spaces.Dict({"bytes": box("uint8", (3,)), "image": box("uint8", (64, 64, 3))})
    values = [{key: rng.integers(256, size=item.shape, dtype=np.uint8) for key, item in space.items()} for _ in "abc"]
    with rs.DatasetWriter(tmp_path / "data", space, CHOICE, compress=compress) as writer:
        for at in range(2):
            writer.add(values[at], 0, 1, values[at + 1], at == 1, False)
    saved = rs.save(rs.Dataset(tmp_path / "data"), tmp_path / "saved")
    assert_same(saved["next_obs"], stack(values[1:]))
    rs.export(saved, tmp_path / "minari", "minari", progress=False)
    assert_same(minari.MinariDataset(tmp_path / "minari" / "data")[0].observations, stack(values))


def test_compression_shrinks_plain_frames_and_never_swells_noise(tmp_path):
    def size(name, frames, compress):
        data = round_trip(tmp_path / name, box("uint8", (84, 84)), list(frames), compress=compress)
        return sum(file.stat().st_size for file in data.path.iterdir())

    noise = np.random.default_rng(0).integers(256, size=(30, 84, 84), dtype=np.uint8)
    plain = np.repeat(noise[:, :, :1], 84, axis=2)
    assert size("plain", plain, True) < size("raw", plain, False) / 3
    assert size("noise", noise, True) < size("raw noise", noise, False) * 1.01


def test_add_episode_needs_only_the_steps_and_leaves_open_episodes_alone(tmp_path):
    steps = counting_dataset(tmp_path / "data", [3, 2])
    with rs.DatasetWriter(tmp_path / "copy", NUMBER, CHOICE) as writer:
        add_counting(writer, 50, 1, end=None)
        writer.add_episode({key: column.tolist() for key, column in steps[0:2].items()})
        writer.add_episode(steps[2:5] | {"seed": 4})
        add_counting(writer, 51, 1)
    table = rs.Dataset(tmp_path / "copy").episodes
    assert (table["length"].tolist(), table["env"].tolist()) == ([2, 2, 1, 2], [0] * 4)
    assert table["end"].tolist() == ["terminated", "cut", "terminated", "terminated"]
    assert (table["has_seed"].tolist(), table["seed"][2]) == ([False, False, True, False], 4)


def test_extras_may_have_the_names_of_the_tables_columns(tmp_path):
    names = "id", "length", "start", "seed", "has_seed", "task", "env", "has_final_obs"
    options = {"extras": dict.fromkeys(names, ((), np.int8)) | {"cost": spaces.Text(3)}}
    with rs.DatasetWriter(tmp_path / "data", NUMBER, CHOICE, **options) as writer:
        add_counting(writer, 0, 3, extras=dict.fromkeys(names, -5) | {"cost": "low"})
    data = rs.Dataset(tmp_path / "data")
    with rs.DatasetWriter(tmp_path / "copy", NUMBER, CHOICE, **options) as writer:
        writer.add_episode(data.episode(0))
    for copy in rs.Dataset(tmp_path / "copy"), rs.save(data, tmp_path / "saved"):
        assert_same((copy[:], copy.episodes), (data[:], data.episodes))
    assert data["seed"].tolist() == [-5] * 3 and data.episodes["length"].tolist() == [3]
    assert "cost" not in data.episodes


def test_what_is_read_cannot_change_the_dataset(tmp_path):
    data = counting_dataset(tmp_path, [3])
    episode = data.episode(0)
    for array in *(episode[key] for key in STEP_KEYS), data.episodes["length"]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    data[:]["obs"][:] = data["obs"][:] = -1
    data.episodes.clear()
    assert (data["obs"].tolist(), data.episodes["length"].tolist()) == ([0, 1, 2], [3])
    del data
    assert episode["next_obs"].tolist() == [1, 2, 3]
