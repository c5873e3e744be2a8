"""An id reaches its own step or none, also if it was narrowed, is padding, or is of a mix."""

import subprocess
import sys

import numpy as np
import pytest

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of
from helpers.systems import linux_only

FIELDS = ["obs", "step_id"]


def mutable_buffer(envs=1, first=0, **options):
    """Episodes of four steps. Env e sees first + 100 e + time."""
    extras = {"h": ((), "int64")}
    buffer = rs.ReplayBuffer(40 * envs, NUMBERS, NUMBERS, num_envs=envs, extras=extras, mutable=["h"], **options)
    for time in range(12):
        obs = first + 100 * np.arange(envs) + time
        ends = np.full(envs, time % 4 == 3)
        buffer.add(obs, obs, np.ones(envs), obs + 1, ends, ends & False, extras={"h": np.full(envs, -1)})
    return buffer


def written(buffer):
    """The value of each step that was updated, under its observation."""
    batch = rs.Sampler(buffer, 999, order="sequential", device=None).sample()
    return {obs: h for obs, h in zip(batch["obs"].tolist(), batch["h"].tolist(), strict=True) if h != -1}


def sampler_of(source, size=64, **options):
    return rs.Sampler(source, size, **{"fields": FIELDS, "device": None, "seed": 0} | options)


NARROWINGS = {
    "int32": lambda ids: ids.astype(np.int32),
    "uint32": lambda ids: ids.astype(np.uint32),
    "widened again": lambda ids: ids.astype(np.int32).astype(np.int64),
    "float32": lambda ids: ids.astype(np.float32),
    "float64": lambda ids: ids.astype(np.float64),
    "int16": lambda ids: ids.astype(np.int16),
}


@pytest.mark.parametrize("narrow", NARROWINGS.values(), ids=NARROWINGS)
@pytest.mark.parametrize("kind", ["envs", "mix", "mutable mix"])
def test_a_narrowed_id_never_reaches_another_step(either, kind, narrow):
    buffer = mutable_buffer(envs=3)
    sources = {
        "envs": buffer,
        "mix": [(either(buffer_of(9)), 1), (either(buffer_of(9, first=1000)), 1)],
        "mutable mix": [(buffer, 1), (either(buffer_of(9, first=1000)), 1)],
    }
    sampler = sampler_of(sources[kind], order=rs.Prioritized())
    batch, before = sampler.sample(), sampler.state_dict()
    ids = narrow(batch["step_id"])
    with pytest.raises((TypeError, ValueError), match="step_id"):
        sampler.update_priorities(ids, np.full(64, 5))
    assert sampler.state_dict() == before
    for row in range(64):
        one, obs = ids[row : row + 1], batch["obs"][row : row + 1]
        try:
            assert sampler.gather(one)["obs"] == obs
        except (TypeError, ValueError):
            assert batch["step_id"][row] >= 2**31 or one.dtype.name in ("float32", "float64", "int16")
        if kind != "mix":
            try:
                buffer.update(one, {"h": obs})
            except (TypeError, ValueError) as error:
                assert "step_id" in str(error)
    assert all(obs == h for obs, h in written(buffer).items())


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("reshape", [np.ravel, np.transpose, np.asarray])
@pytest.mark.parametrize(
    "window",
    [
        {"sequence_length": 6, "boundary": "pad"},
        {"sequence_length": 6, "boundary": "cross", "include_final": True},
        {"sequence_length": "episode", "include_final": True},
    ],
)
def test_update_writes_each_step_and_no_padding(device, reshape, window):
    buffer = mutable_buffer(envs=2, device=device)
    batch = sampler_of(buffer, 5, **window).sample()
    is_step = batch.get("mask", True) & ~batch.get("is_last", np.False_)
    assert np.array_equal(batch["step_id"] != -1, is_step) and not is_step.all()
    buffer.update(reshape(batch["step_id"]), {"h": reshape(np.where(is_step, batch["obs"], -99))})
    assert written(buffer) == {obs: obs for obs in batch["obs"][is_step].tolist()}


def test_padding_has_no_priority_and_cannot_be_gathered(either):
    sampler = sampler_of(either(buffer_of(4)), order=rs.Prioritized(1, 1), sequence_length=3, boundary="pad")
    ids = sampler.gather([3])["step_id"].ravel()
    assert ids.tolist() == [3, -1, -1]
    sampler.update_priorities(ids, [0, 0, 0])
    assert set(sampler.sample()["obs"][:, 0].tolist()) == {0, 1, 2}
    with pytest.raises(ValueError, match="id of padding"):
        sampler.gather(ids)


def test_whole_episodes_of_a_mix_are_padded_with_no_steps_id():
    sampler = sampler_of([(buffer_of(2), 1), (buffer_of(5), 1)], 4, sequence_length="episode")
    batch = sampler.sample()
    assert np.array_equal(batch["step_id"] == -1, ~batch["mask"]) and not batch["mask"].all()


@pytest.mark.parametrize("boundary", ["inside", "pad", "cross"])
def test_slices_with_time_first_are_refused(either, boundary):
    source = either(buffer_of(30, 30))
    sampler = sampler_of(source, 4, order=rs.Prioritized(), sequence_length=4, boundary=boundary)
    for _ in range(50):
        sampler.update_priorities(sampler.sample()["step_id"], np.ones(4))
    with pytest.raises(ValueError, match="a slice in each row"):
        sampler.update_priorities(sampler.gather([0, 5, 10, 15])["step_id"].T, np.ones(4))


def test_each_buffer_of_a_mix_takes_its_own_ids_alone(tmp_path):
    buffers = {1: mutable_buffer(envs=2), 2: mutable_buffer(envs=2, first=1000)}
    data = rs.save(buffer_of(9, first=5000), tmp_path / "data")
    mix = [(data, 1), (buffers[1], 1), (buffers[2], 1)]
    batch = sampler_of(mix, fields=[*FIELDS, "source_index"]).sample()
    for index, buffer in buffers.items():
        for other in {0, 1, 2} - {index}:
            rows = batch["source_index"] == other
            with pytest.raises(ValueError, match="source_index"):
                buffer.update(batch["step_id"][rows][:1], {"h": [7]})
        rows = batch["source_index"] == index
        buffer.save(tmp_path / "buffer")
        for target in (buffer, rs.ReplayBuffer.load(tmp_path / "buffer")):
            target.update(batch["step_id"][rows], {"h": batch["obs"][rows]})
            assert written(target) == {obs: obs for obs in batch["obs"][rows].tolist()}


def test_each_part_of_a_mixed_batch_has_about_the_shares(either):
    mix = [(either(buffer_of(9)), 1), (buffer_of(9, first=1000), 3)]
    batch = sampler_of(mix, 4000, fields=["obs", "action", "source_index"]).sample()
    assert batch["source_index"].sum() == 3000
    assert np.abs(batch["source_index"].reshape(10, 400).mean(axis=1) - 0.75).max() < 0.1
    assert np.array_equal(batch["obs"] >= 1000, batch["source_index"]) and np.array_equal(batch["obs"], batch["action"])


@linux_only
def test_more_ids_than_there_is_memory_for_raise():
    program = """
import resource, gymnasium, numpy as np, rollstore as rs
space = gymnasium.spaces.Discrete(9)
buffer = rs.ReplayBuffer(9, space, space, extras={"h": ((), "uint8")}, mutable=["h"])
buffer.add(0, 0, 1, 1, True, False, extras={"h": 0})
sampler = rs.Sampler(buffer, 8, order=rs.Prioritized(), fields=["terminated"], device=None)
ids, values = np.zeros(4_000_000, np.int64), np.zeros(4_000_000, np.uint8)
calls = [
    lambda: sampler.gather(ids),
    lambda: sampler.update_priorities(ids, values),
    lambda: buffer.update(ids, {"h": values}),
]
for megabytes in range(10, 130, 15):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))
    for call in calls:
        try:
            call()
        except MemoryError:
            print("refused")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.count("refused") >= 3
