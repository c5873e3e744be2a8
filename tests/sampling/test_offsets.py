"""Offsets, strides, leaves and the keys that are made on request. `test_windows_model.py` has their combinations."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of, play, seen

# Synthetic steps, with the windows that LeRobot 0.6.1, Diffusion Policy, robomimic 0.3.0 and ACT make of them.
LOADERS = np.load(Path(__file__).parents[1] / "data" / "robot_windows.npz")


def whole(source, **options):
    return rs.Sampler(source, 10_000, order="sequential", device=None, **options).sample()


def demonstrations(name, obs, action):
    obs, action, lengths = (LOADERS[f"{name}:{key}"] for key in (obs, action, "lengths"))
    box = lambda values: spaces.Box(-np.inf, np.inf, values.shape[1:], values.dtype)  # noqa: E731
    buffer = rs.ReplayBuffer(99, spaces.Dict(state=box(obs)), box(action))
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        rows, flags = np.arange(end - length, end), np.zeros(length, bool)
        steps = {"obs": {"state": obs[rows]}, "next_obs": {"state": obs[(rows + 1) % len(obs)]}, "action": action[rows]}
        buffer.add_episode(
            steps | {"reward": flags * 0.0, "terminated": flags, "truncated": flags, "has_final_obs": False}
        )
    return buffer


def test_chunks_are_lerobots(either):
    data = either(demonstrations("lerobot_v3", "observation.state", "action"))
    batch = whole(data, offsets={"obs/state": [-1, 0], "action": range(8)})
    ours = {"observation.state": batch["obs"]["state"], "observation.state_is_pad": batch["obs/state_is_pad"]}
    for key, values in (ours | {key: batch[key] for key in ("action", "action_is_pad")}).items():
        assert np.array_equal(values, LOADERS[f"lerobot_v3:window/{key}"]), key
    assert "next_obs" not in batch


def test_chunks_are_diffusion_policys_robomimics_and_acts(either):
    batch = whole(either(demonstrations("zarr_zip", "action", "action")), offsets=range(-1, 3))
    assert np.array_equal(batch["action"], LOADERS["zarr_zip:window/action"])
    batch = whole(either(demonstrations("robomimic", "obs/robot0_eef_pos", "actions")), offsets=range(-1, 4))
    assert np.array_equal(batch["action"], LOADERS["robomimic:window/actions"])
    assert np.array_equal(batch["obs"]["state"], LOADERS["robomimic:window/obs/robot0_eef_pos"].astype(np.float32))
    assert np.array_equal(~batch["is_pad"], LOADERS["robomimic:window/pad_mask"][..., 0])
    batch = whole(either(demonstrations("aloha", "action", "action")), offsets={"action": range(11)}, pad_mode="zeros")
    assert np.allclose(batch["action"][7 + 4], LOADERS["aloha:act/action"])
    assert np.array_equal(batch["action_is_pad"][7 + 4], LOADERS["aloha:act/is_pad"])


def test_r2d2s_burn_in(either):
    batch = whole(either(buffer_of(7)), offsets=range(-2, 4), stride=2, fields=["obs", "prev_action", "timestep"])
    assert batch["timestep"].tolist() == [0, 2, 4, 6] and batch["obs"][2].tolist() == [2, 3, 4, 5, 6, 6]
    assert batch["is_pad"][0].tolist() == [True, True, False, False, False, False]
    assert batch["prev_action"][2].tolist() == [1, 2, 3, 4, 5, 5]


def test_dreamers_layout(either):
    fields = ["obs", "prev_action", "prev_reward", "prev_terminated"]
    batch = whole(
        either(buffer_of(2, 2, first=5)), sequence_length=6, boundary="cross", include_final=True, fields=fields
    )
    assert {key: values.astype(int).tolist() for key, values in batch.items()} == {
        "obs": [[5, 6, 7, 105, 106, 107]],
        "prev_action": [[0, 5, 6, 0, 105, 106]],
        "prev_reward": [[0, 1, 1, 0, 1, 1]],
        "prev_terminated": [[0, 0, 1, 0, 0, 1]],
        "is_first": [[1, 0, 0, 1, 0, 0]],
        "is_last": [[0, 0, 1, 0, 0, 1]],
    }


def nested_buffer():
    space = spaces.Dict(arm=spaces.Dict(angle=NUMBERS, speed=NUMBERS), pair=spaces.Tuple((NUMBERS, NUMBERS)))
    buffer = rs.ReplayBuffer(9, space, NUMBERS)
    observe = lambda t: {"arm": {"angle": t, "speed": 10 + t}, "pair": (20 + t, 30 + t)}  # noqa: E731
    for time in range(2):
        buffer.add(observe(time), time, 0.0, observe(time + 1), time == 1, False)
    return buffer


def test_only_the_named_leaves_come(either):
    fields = ["obs/arm/speed", "obs/pair/1", "next_obs/arm", "final_obs/pair"]
    batch = whole(either(nested_buffer()), fields=fields, dtypes={"obs/arm/speed": "int8"}, offsets={"obs/pair": [1]})
    assert list(batch) == ["obs", "next_obs", "final_obs", "obs/pair_is_pad"]
    assert list(batch["obs"]["arm"]) == ["speed"] and batch["obs"]["arm"]["speed"].tolist() == [10, 11]
    assert batch["obs"]["pair"][0] == () and batch["obs"]["pair"][1].tolist() == [[31], [31]]
    assert [values.dtype for values in batch["next_obs"]["arm"].values()] == [np.int64, np.int8]
    assert [values.tolist() for values in batch["final_obs"]["pair"]] == [[22, 22], [32, 32]]


def test_a_dataset_gives_a_leaf(tmp_path):
    data = rs.save(nested_buffer(), tmp_path / "data")
    assert data["obs/arm/speed"].tolist() == [10, 11] and data["next_obs/pair/0"].tolist() == [21, 22]
    assert list(data["obs/arm"]) == ["angle", "speed"] and "obs/arm" in data and "obs/leg" not in data
    with pytest.raises(KeyError, match="obs/arm/angle"):
        data["obs/leg"]


def test_a_leaf_that_is_not_asked_for_is_not_read(tmp_path):
    space = spaces.Dict(state=NUMBERS, camera=spaces.Box(0, 255, (64, 64), np.uint8))
    with rs.DatasetWriter(tmp_path / "data", space, NUMBERS, compress=True) as writer:
        obs = {"state": 3, "camera": np.zeros((64, 64), np.uint8)}
        writer.add(obs, 0, 0.0, obs, True, False)
    (heap,) = (tmp_path / "data").glob("*.heap")
    heap.write_bytes(b"\xff" * heap.stat().st_size)
    data = rs.Dataset(tmp_path / "data")
    assert whole(data, fields=["obs/state"])["obs"]["state"].tolist() == data["obs/state"].tolist() == [3]
    with pytest.raises(rs.FormatError):
        whole(data)


def test_columns_of_episodes_and_the_place_in_a_mix(tmp_path):
    buffer = play(buffer_of(2), 100, 3, "truncated")
    mix = [(rs.save(buffer, tmp_path / "data"), 1), (buffer_of(1), 0), (buffer, 1)]
    columns = ["length", "return", "start", "end", "has_seed", "seed", "policy", "task", "env", "has_final_obs"]
    fields = ["source_index", "episode_id", *(f"episode_{column}" for column in columns)]
    batch = rs.Sampler(mix, 64, fields=fields).sample()
    assert set(batch["source_index"].tolist()) == {0, 2}
    for column in columns:
        assert batch[f"episode_{column}"].tolist() == buffer.episodes[column][batch["episode_id"]].tolist(), column
    padded = whole(buffer, fields=["episode_end"], sequence_length="episode")["episode_end"]
    assert padded.tolist() == [["terminated", "terminated", ""], ["truncated"] * 3]


def test_an_episodes_infos_and_a_steps(tmp_path):
    with rs.DatasetWriter(tmp_path / "data", NUMBERS, NUMBERS, info=["won", "map"]) as writer:
        play(play(writer, 0, 2, info={"won": True, "map": "a"}), 10, 1, info={"won": False, "map": "b"})
    data = rs.Dataset(tmp_path / "data")
    batch = whole(data, fields=["episode_info/map", "info/won"], offsets={"info": [0, 1]})
    assert batch["episode_info"]["map"].tolist() == data["info/map"].tolist() == ["a", "a", "b"]
    assert list(batch["info"]) == ["won", "_won"] and batch["info"]["won"].shape == (3, 2)


def test_a_stored_field_wins_over_a_new_key():
    names = ["steps_left", "prev_action", "episode_length", "final_obs", "source_index", "is_last", "is_pad"]
    buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras=dict.fromkeys(names, NUMBERS))
    play(buffer, 0, 2, extras=dict.fromkeys(names, 77))
    assert all(values.tolist() == [77, 77] for values in whole(buffer, fields=names).values())
    for options in (
        {"offsets": [0]},
        {"include_final": True, "sequence_length": 2},
        {"goals": {"action": rs.Goals(final=1)}},
    ):
        with pytest.raises(ValueError, match="another field has that name"):
            rs.Sampler(buffer, 1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": []}, "offsets: expected a list"),
        ({"offsets": 3}, "offsets: expected a list"),
        ({"offsets": range(10**12)}, "offsets: expected a list"),
        ({"offsets": {"obs": [0.5]}}, r"offsets\['obs'\]: expected a whole number"),
        ({"offsets": {"obs": [2**31]}}, r"offsets\['obs'\]: expected a whole number"),
        ({"offsets": {"actions": [0]}}, "offsets: expected keys among"),
        ({"offsets": {"obs": [0]}, "fields": ["action"]}, "offsets: expected keys among"),
        ({"offsets": {"timestep": [0]}, "fields": ["timestep"]}, "offsets: expected stored fields"),
        ({"offsets": [0], "pad_mode": "wrap"}, "pad_mode: expected"),
        ({"offsets": {"obs": [0]}, "pad_mode": {"action": "zeros"}}, "pad_mode: expected keys"),
        ({"pad_mode": "zeros"}, "there are none"),
        ({"stride": 0}, "stride"),
        ({"stride": 2, "sequence_length": "episode"}, "stride"),
        ({"include_final": True}, "needs a sequence_length"),
        ({"include_final": True, "sequence_length": 2, "offsets": [0]}, "not a step"),
        ({"include_final": True, "sequence_length": 2, "fields": ["final_obs"]}, "not a step"),
        ({"fields": ["discounted_return_to_go"]}, "needs a gamma"),
        ({"fields": ["obs/x"]}, "expected keys among"),
        ({"fields": ["episode_cost"]}, "expected keys among"),
        ({"drop_last": True}, "has no passes"),
        ({"transform": 3}, "transform"),
        ({"goals": rs.Goals(final=1)}, "expected a dict"),
        ({"goals": {"goal": rs.Goals("obs/x", final=1)}}, "expected a field among"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rs.Sampler(buffer_of(3), 2, **options)


def test_an_open_episodes_steps_wait_for_their_offsets():
    buffer = play(buffer_of(capacity=6), 0, 8, end=None)
    sampler = rs.Sampler(buffer, 9, order="sequential", offsets=[-1, 2], fields=["obs"])
    assert seen(sampler) == [[3, 6], [4, 7]]


def agents_buffer(ends):
    """Agent 0 leaves in the second step, as `ends` says. Agent 1 stays for all four."""
    flags = dict.fromkeys(("agent_present", "agent_terminated", "agent_truncated"), ((2,), "bool"))
    buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras=flags, reward_shape=(2,))
    for time in range(4):
        extras = dict.fromkeys(flags, (False, False)) | {"agent_present": (time < 2, True), ends: (time == 1, False)}
        buffer.add(time, 0, [time < 2, 1], time + 1, False, time == 3, extras=extras)
    return buffer


@pytest.mark.parametrize(("ends", "own"), [("agent_terminated", 0), ("agent_truncated", 0.25)])
def test_each_agent_has_its_own_end_and_discount(either, ends, own):
    data = either(agents_buffer(ends))
    batch = whole(data, n_step=3, gamma=0.5)
    assert batch[ends][:, 0].tolist() == [True, True, False, False] and not batch[ends][:, 1].any()
    assert batch["agent_discount"].tolist() == [[0, 0.125], [0, 0.125], [0, 0.25], [0, 0.5]]
    # An agent that is truncated in the last of the steps still has its own `next_obs`.
    assert whole(data, n_step=2, gamma=0.5)["agent_discount"][0].tolist() == [own, 0.25]


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    ("key", "dtype"),
    [("obs", "float16"), ("obs", "int8"), ("reward", "int64"), ("return_to_go", "uint8"), ("episode_return", "int8")],
)
def test_a_dtype_that_changes_values_is_refused(tmp_path, key, dtype, resident):
    data = rs.save(play(buffer_of(), 70_000, 2, rewards=[-0.5, 0.25]), tmp_path / "data")
    with pytest.raises(ValueError, match=f"dtypes: {key} has values that {dtype} cannot hold"):
        rs.Sampler(data, 8, fields=[key], dtypes={key: dtype}, resident=resident, seed=0).sample()


def timed_buffer(start, **options):
    buffer = rs.ReplayBuffer(99, NUMBERS, NUMBERS, extras={"time": ((), "float64")}, **options)
    for step in range(30):
        buffer.add(step, 0, start + 0.1, step + 1, step == 29, False, extras={"time": start + step / 30})
    return buffer


@pytest.mark.parametrize("kind", ["buffer", "device buffer", "dataset", "resident"])
def test_an_extra_that_float32_would_blur_needs_a_dtype(tmp_path, kind):
    def times(start, **options):
        source = timed_buffer(start, device="cpu" if kind == "device buffer" else None)
        if "buffer" not in kind:
            source = rs.save(source, tmp_path / "data", overwrite=True)
        return rs.Sampler(source, 30, order="sequential", resident=kind == "resident", **options).sample()["time"]

    with pytest.raises(ValueError, match=r'dtypes=\{"time": "float64"\}'):
        times(1.8e9)
    assert times(1.8e9, dtypes={"time": "float64"}).tolist() == [1.8e9 + step / 30 for step in range(30)]
    assert len(times(1.8e9, dtypes={"time": "float32"}).unique()) == 1
    assert times(1000.0).element_size() == 4


def test_an_episodes_label_that_float32_would_blur_needs_a_dtype(tmp_path):
    data = rs.save(timed_buffer(1.8e9), tmp_path / "data")
    data.annotate(episodes={"began": [1.8e9 + 1]})
    data = rs.Dataset(tmp_path / "data")
    with pytest.raises(ValueError, match="episode_began has values that float32 cannot hold"):
        rs.Sampler(data, 8, fields=["episode_began"])
    assert rs.Sampler(data, 8, fields=["episode_return", "reward"]).sample()["episode_return"].element_size() == 4


class Timed(gym.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"time": 1.8e9 + 0.1, "speed": 0.1}


def test_an_info_that_float32_would_blur_stays_float64(tmp_path):
    env = Timed(gym.make("CartPole-v1"))
    data = rs.collect(env, None, tmp_path / "data", steps=3, info=["time", "speed"], seed=0, progress=False)
    info = rs.Sampler(data, 1, device=None).sample()["info"]
    assert info["time"].tolist() == [1.8e9 + 0.1] and info["speed"].dtype == np.float32


def test_a_size_given_to_sample_is_refused():
    sampler = rs.Sampler(buffer_of(3), 8, dtypes={"obs": "float16", "reward": "uint8"})
    for batch in (sampler.sample(timeout=32), sampler.sample(256.0), sampler.sample(None), sampler.sample(0)):
        assert len(batch["obs"]) == 8
    for size in (3, 256, np.int64(100)):
        with pytest.raises(TypeError, match="the sampler's batch_size, 8"):
            sampler.sample(size)


def test_an_assignment_takes_effect_or_is_refused():
    order, goals = rs.Prioritized(), rs.Goals(future=1)
    sampler = rs.Sampler(buffer_of(3), 8, order=order, goals={"goal": goals}, gamma=0.9)
    for target, name in [
        (sampler, "gamma"),
        (sampler, "batch_size"),
        (sampler, "alpha"),
        (order, "beta"),
        (goals, "final"),
    ]:
        with pytest.raises(AttributeError, match=name):
            setattr(target, name, 1)
    with pytest.raises(AttributeError, match="beta"):
        rs.Sampler(buffer_of(3), 8).beta = 1
