"""Windows that are gathered without cells, and batches that threads share, are what the plain way gives."""

import itertools
import multiprocessing
import os
import threading

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, assert_frequencies, buffer_of, long_buffer, plain, play, seen, take
from helpers.systems import linux_only

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

VECTORS = spaces.Box(-np.inf, np.inf, (9,), np.float64)
STORED = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
WINDOWS = [
    {},
    {"n_step": 3, "gamma": 0.9},
    {"gamma": 0.5, "dtypes": {"obs": "float16", "reward": "float64"}},
    {"sequence_length": 5, "boundary": "inside"},
    {"sequence_length": 4, "boundary": "pad", "n_step": 2, "gamma": 0.9},
]


def fill(target, rng, after_each=lambda: None):
    """Three envs with episodes of all lengths, and some whose final observation is unknown."""
    obs = rng.random((3, 9))
    for _ in range(300):
        following, ends = rng.random((3, 9)), rng.random((2, 3)) < 0.03
        target.add(obs, rng.integers(99, size=3), rng.random(3), following, *ends)
        obs = np.where(ends.any(axis=0)[:, None], rng.random((3, 9)), following)
        after_each()
    for end in ("terminated", "truncated"):
        chain, flags = rng.random((9, 9)), dict.fromkeys(STORED[4:], np.zeros(8, bool)) | {end: np.arange(8) == 7}
        steps = {"obs": chain[:-1], "action": np.arange(8), "reward": rng.random(8), "next_obs": chain[1:]}
        target.add_episode(steps | flags | {"has_final_obs": False})


@pytest.fixture(scope="module", params=["wrapped buffer", "dataset in many extents"])
def source(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    if "buffer" in request.param:
        fill(buffer := rs.ReplayBuffer(600, VECTORS, NUMBERS, num_envs=3), rng)
        return buffer
    with rs.DatasetWriter(path := tmp_path_factory.mktemp("fast") / "data", VECTORS, NUMBERS, num_envs=3) as writer:
        fill(writer, rng, lambda: rng.random() < 0.05 and writer.flush())
    return rs.Dataset(path)


@pytest.mark.parametrize("order", ["uniform", "epoch", rs.Prioritized()], ids=str)
@pytest.mark.parametrize("window", WINDOWS, ids=range(len(WINDOWS)))
def test_a_key_that_needs_cells_changes_no_other(source, order, window):
    for size, more in itertools.product((1, 300, 2100), ([], ["next_action", "step_id"])):
        direct, through_cells = (
            take(rs.Sampler(source, size, order=order, fields=fields, device=None, seed=size, **window), 4)
            for fields in (STORED + more, [*STORED, *more, "timestep"])
        )
        assert direct == [{key: batch[key] for key in batch if key != "timestep"} for batch in through_cells]


def in_a_child(job):
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()

    def report():
        try:
            far.send(job())
        except RuntimeError as error:
            far.send(error)

    child = context.Process(target=report)
    child.start()
    try:
        assert near.poll(60)
        return near.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs a way to give up cores")
@pytest.mark.parametrize("order", ["uniform", "epoch", "blocks"])
def test_a_large_batch_is_the_same_on_one_core(either, order):
    source = either(long_buffer(20_000))

    def batches():
        return take(rs.Sampler(source, 4099, order=order, n_step=2, gamma=0.9, device=None, seed=3), 7)

    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        return batches()

    assert batches() == in_a_child(on_one_core)


@pytest.mark.parametrize("order", ["epoch", "blocks"])
def test_a_pass_in_large_batches_gives_each_step_once(either, order):
    batches = list(rs.Sampler(either(long_buffer(30_011)), 2500, order=order, device=None))
    assert sorted(seen(batches)) == list(range(30_011))
    assert all(np.array_equal(batch["next_obs"], batch["obs"] + 1) for batch in batches)


def test_the_parts_of_a_large_batch_are_uniform_and_differ(either):
    sources = [(either(buffer_of(9, 4)), 0.5), (either(buffer_of(13, first=1000)), 0.5)]
    sampler = rs.Sampler(sources, 8192, device=None, seed=0)
    drawn = seen(sampler.sample() for _ in range(5))
    assert_frequencies(drawn, dict.fromkeys([*range(9), *range(100, 104), *range(1000, 1013)], 1))
    assert len(np.unique(np.reshape(drawn, (-1, 256)), axis=0)) == 5 * 32


@linux_only
def test_large_batches_are_whole_while_another_process_overwrites_the_buffer():
    buffer = rs.ReplayBuffer(300, NUMBERS, NUMBERS)
    play(buffer, 0, 200).close()
    context = multiprocessing.get_context("fork")
    writer = context.Process(target=lambda: [play(buffer, 100 * k, 20) for k in itertools.count(2)])
    writer.start()
    try:
        sampler, newest = rs.Sampler(buffer, 4096, device=None), 0
        while newest < 1_000_000:
            batch = sampler.sample()
            assert np.array_equal(batch["action"], batch["obs"]) and np.array_equal(batch["next_obs"], batch["obs"] + 1)
            assert len(batch["obs"]) == 4096 and writer.is_alive()
            newest = batch["obs"].max()
    finally:
        writer.kill()
        writer.join()


@linux_only
def test_a_child_that_is_forked_while_another_thread_prepares_its_first_draw_does_not_hang():
    sampler = rs.Sampler(long_buffer(1000), 8, device=None)
    with sampler._arriving:
        assert in_a_child(lambda: len(sampler.sample()["obs"])) == 8


@linux_only
def test_a_child_that_is_forked_during_another_threads_draw_does_not_hang():
    sampler, done = rs.Sampler(long_buffer(1000), 200_000, device=None), threading.Event()
    thread = threading.Thread(target=lambda: [sampler.sample() and None for _ in iter(done.is_set, True)])
    thread.start()
    try:
        outcomes = [in_a_child(lambda: len(plain(sampler.sample()))) for _ in range(10)]
    finally:
        done.set()
        thread.join()
    assert all(outcome == 6 or "when the process forked" in str(outcome) for outcome in outcomes)
    assert any(outcome != 6 for outcome in outcomes)
