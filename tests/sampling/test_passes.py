"""Passes of the epoch and blocks orders."""

import time

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of, long_buffer, play, seen

pytestmark = pytest.mark.parametrize("order", ["epoch", "blocks"])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_iteration_stops_after_each_pass(either, order, prefetch):
    sampler = rs.Sampler(either(long_buffer(50)), 16, order=order, prefetch=prefetch, device=None, seed=0)
    first, second = list(sampler), list(sampler)
    assert [len(batch["obs"]) for batch in first] == [16, 16, 16, 2]
    assert sorted(seen(first)) == sorted(seen(second)) == list(range(50))
    assert len({tuple(seen(first)), tuple(seen(second)), tuple(range(50))}) == 3


def test_sample_runs_on_into_the_next_pass_and_iteration_finishes_it(either, order):
    sampler = rs.Sampler(either(long_buffer(10)), 5, order=order, device=None)
    batches = [sampler.sample() for _ in range(3)] + list(sampler)
    assert sorted(seen(batches[:2])) == sorted(seen(batches[2:])) == list(range(10))


def test_a_pass_over_many_blocks_is_whole_and_mixed(either, order):
    count, space = 3000, spaces.Box(0, 255, (4096,), np.uint8)
    buffer, frames = rs.ReplayBuffer(2 * count, space, NUMBERS), np.arange(count + 1, dtype="<u2").view(np.uint8)
    frames = np.tile(frames.reshape(-1, 2), 2048)
    for number in range(count):
        buffer.add(frames[number], number, 1, frames[number + 1], number % 97 == 0, False)
    batches = list(rs.Sampler(either(buffer), 256, order=order, device=None, seed=0))
    assert sorted(seen(batches, "action")) == list(range(count))
    assert all(np.array_equal(batch["next_obs"], frames[batch["action"] + 1]) for batch in batches)
    assert all(len(set(batch["action"] * 6 // count)) == 6 for batch in batches)


def test_a_pass_skips_what_is_overwritten_and_leaves_new_steps_to_the_next(order):
    buffer = buffer_of(10, capacity=11)
    sampler = rs.Sampler(buffer, 2, order=order, device=None, seed=0)
    first = seen([sampler.sample()])
    play(buffer, 100, 4)
    assert sorted(seen(sampler)) == sorted(set(range(5, 10)) - set(first))
    assert sorted(seen(sampler)) == [*range(5, 10), *range(100, 104)]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_pass_has_the_steps_that_were_added_before_it_began(order, prefetch):
    buffer = buffer_of(4)
    sampler = rs.Sampler(buffer, 2, order=order, prefetch=prefetch, device=None)
    assert sorted(seen(sampler)) == [0, 1, 2, 3]
    time.sleep(0.05)  # A thread that ran ahead into the next pass would have done so by now.
    play(buffer, 10, 2)
    assert sorted(seen(sampler)) == [0, 1, 2, 3, 10, 11]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_clear_ends_a_pass_that_was_left_early(order, prefetch):
    buffer = buffer_of(6)
    sampler = rs.Sampler(buffer, 2, order=order, prefetch=prefetch, device=None)
    next(iter(sampler))
    buffer.clear()
    play(buffer, 10, 6)
    assert sorted(seen(sampler)) == list(range(10, 16))
