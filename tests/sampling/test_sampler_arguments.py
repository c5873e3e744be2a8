"""Refusals, dtypes and waiting."""

import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of, play


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"batch_size": 1 << 30, "sequence_length": 1 << 30}, "batch_size"),
        ({"order": "random"}, "order"),
        ({"order": rs.Prioritized}, "order"),
        ({"n_step": 0}, "n_step"),
        ({"n_step": 3}, "needs a gamma"),
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": np.nan}, "gamma"),
        ({"frame_stack": -1}, "frame_stack"),
        ({"sequence_length": 0}, "sequence_length"),
        ({"sequence_length": "all"}, "sequence_length"),
        ({"sequence_length": 2, "boundary": "wrap"}, "boundary"),
        ({"boundary": "pad"}, "needs a sequence_length"),
        ({"sequence_length": "episode", "boundary": "cross"}, "cross"),
        ({"fields": "obs"}, "fields"),
        ({"fields": []}, "fields"),
        ({"fields": ["observation"]}, "fields: .*'obs'.* got 'observation'"),
        ({"fields": ["next_nothing"]}, "next_nothing"),
        ({"fields": ["cost_to_go"]}, "needs a stored cost"),
        ({"fields": ["discount"]}, "needs a gamma"),
        ({"fields": ["weight"]}, "needs order=rs.Prioritized"),
        ({"dtypes": "float32"}, "dtypes"),
        ({"dtypes": {"observation": "float32"}}, "dtypes: .*observation"),
        ({"dtypes": {"obs": "complex64"}}, "complex64"),
        ({"order": rs.Prioritized(), "dtypes": {"step_id": "int32"}}, "int64"),
        ({"device": "gpu"}, "device"),
        ({"device": "cuda:99"}, "device"),
        ({"seed": -1}, "seed"),
        ({"prefetch": -1}, "prefetch"),
        ({"resident": True, "device": None}, "resident"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rs.Sampler(buffer_of(3), **{"batch_size": 4} | options)


def test_bad_sources_are_refused():
    good, other = buffer_of(3), rs.ReplayBuffer(9, spaces.Box(0, 1, (2,)), NUMBERS)
    for source, options, message in [
        ("data/folder", {}, "source: expected a Dataset"),
        ([good, good], {}, "source: expected a Dataset"),
        ([], {}, "share"),
        ([(good, -1), (good, 2)], {}, "share"),
        ([(good, np.nan)], {}, "share"),
        ([(good, 1), (good, 1)], {"order": "epoch"}, "once in a pass"),
        ([(good, 1), (other, 1)], {}, r"obs to be int64 of shape \(\).* float32 of shape \(2,\)"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            rs.Sampler(source, 4, **options)


def test_priorities_are_refused_where_they_have_no_meaning():
    for name in ("alpha", "beta"):
        with pytest.raises(ValueError, match=name):
            rs.Prioritized(**{name: -0.1})
    with pytest.raises(ValueError, match="beta"):
        rs.Sampler(buffer_of(3), 4, order=rs.Prioritized()).beta = np.nan
    uniform = rs.Sampler(buffer_of(3), 4)
    with pytest.raises(ValueError, match="Prioritized"):
        uniform.update_priorities([0], [1])
    with pytest.raises(AttributeError, match="Prioritized"):
        uniform.beta = 1


def dtypes_of(batch):
    return {key: str(values.dtype).removeprefix("torch.") for key, values in batch.items()}


@pytest.mark.parametrize("device", [None, "cpu"])
def test_values_are_exact_and_only_float64_is_narrowed(either, device):
    values = {"uint8": 255, "bool": True, "float16": 0.1, "int64": 2**53 + 1, "uint64": 2**64 - 1, "float64": 0.1}
    values = {name: np.array(value, name) for name, value in values.items()}
    buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras={name: ((), name) for name in values})
    source = either(play(buffer, 0, 1, rewards=[0.1], extras=values))
    batch = rs.Sampler(source, 2, gamma=0.9, device=device).sample()
    assert type(batch) is dict and all(tuple(column.shape) == (2,) for column in batch.values())
    assert all(isinstance(column, torch.Tensor if device else np.ndarray) for column in batch.values())
    assert dtypes_of(batch) == {name: name for name in values} | {
        **dict.fromkeys(("obs", "action", "next_obs"), "int64"),
        **dict.fromkeys(("terminated", "truncated"), "bool"),
        **dict.fromkeys(("reward", "discount", "float64"), "float32"),
    }
    batch = rs.Sampler(source, 1, dtypes={"reward": "float64", "float64": np.float64}, device=device).sample()
    assert all(batch[name].tolist() == [value.item()] for name, value in values.items())
    assert batch["reward"].tolist() == [0.1]


def test_dtypes_of_obs_hold_for_every_observation_unless_named(either):
    dtypes = {"obs": torch.float16, "init_obs": "uint8", "terminated": "float32", "mask": "float32"}
    fields = ["obs", "next_obs", "init_obs", "terminated"]
    source = either(buffer_of(2, first=5))
    batch = rs.Sampler(source, 1, sequence_length="episode", frame_stack=2, fields=fields, dtypes=dtypes).sample()
    assert dtypes_of(batch) == dtypes | {"obs": "float16", "next_obs": "float16"}
    assert [batch[key][0].tolist() for key in fields] == [[[5, 5], [5, 6]], [[5, 6], [6, 7]], [5, 5], [0, 1]]


def test_dtypes_name_one_leaf_of_a_space(either):
    space = spaces.Dict(image=spaces.Box(0, 255, (40, 40), np.uint8), speed=spaces.Box(0, 1, (), np.float64), seed=0)
    buffer, obs = rs.ReplayBuffer(9, space, NUMBERS), space.sample()
    buffer.add(obs, 0, 1, obs, False, False)
    batch = rs.Sampler(either(buffer), 1, dtypes={"obs/image": "float32"}, device=None).sample()
    assert dtypes_of(batch["next_obs"]) == {"image": "float32", "speed": "float32"}
    assert np.array_equal(batch["obs"]["image"][0], obs["image"])


def test_n_step_sums_of_whole_numbers_are_not_rounded(either):
    buffer = play(rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras={"cost": ((), "uint8")}), 0, 2, extras={"cost": 1})
    batch = rs.Sampler(either(buffer), 2, order="epoch", n_step=2, gamma=0.5, device=None).sample()
    assert sorted(batch["cost"].tolist()) == [1, 1.5]


@pytest.mark.parametrize("order", ["uniform", "epoch", rs.Prioritized()])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_sample_waits_for_a_step_that_qualifies(order, prefetch):
    buffer = play(buffer_of(), 0, 2, None)
    sampler = rs.Sampler(buffer, 1, order=order, n_step=3, gamma=1, prefetch=prefetch, device=None)
    for timeout in (0, 0.01):
        with pytest.raises(rs.NothingToSample, match=r"has 2 steps.*n_step=3"):
            sampler.sample(timeout=timeout)
    later = threading.Timer(0.02, play, (buffer, 2, 1, None))
    later.start()
    assert sampler.sample(timeout=60)["next_obs"].tolist() == [3]
    later.join()


def test_a_bad_timeout_is_refused():
    with pytest.raises(ValueError, match="timeout"):
        rs.Sampler(buffer_of(), 1).sample(timeout=np.nan)


def test_an_empty_dataset_raises_without_waiting(tmp_path):
    sampler = rs.Sampler(rs.save(buffer_of(), tmp_path / "data"), 4)
    with pytest.raises(rs.NothingToSample, match="has 0 steps"):
        sampler.sample(timeout=None)


def test_repr_shows_what_was_given():
    assert repr(rs.Sampler(buffer_of(), 4, n_step=3, gamma=0.5)) == "Sampler(batch_size=4, n_step=3, gamma=0.5)"
