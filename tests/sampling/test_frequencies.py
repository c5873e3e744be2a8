"""How often each step is drawn."""

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, assert_frequencies, buffer_of, long_buffer, play, seen


def draws(source, count=40_000, **options):
    batch = rs.Sampler(source, count, device=None, seed=0, **options).sample()
    return batch["obs"].reshape(count, -1)[:, 0]


def unequal_lanes():
    """Env 0 has wrapped, env 1 has one-step episodes, env 2 has two steps and env 3 none."""
    buffer = rs.ReplayBuffer(4 * 12, NUMBERS, NUMBERS, num_envs=4)
    for env, starts in enumerate([range(30), range(100, 108, 2), range(200, 202)]):
        for obs in starts:
            buffer.add([obs], [obs], [1.0], [obs + 1], [env == 1], [False], envs=[env])
    return buffer


@pytest.mark.parametrize("order", ["uniform", rs.Prioritized()])
def test_steps_are_equally_likely_whatever_their_lane(either, order):
    steps = [*range(19, 30), 100, 102, 104, 106, 200, 201]
    assert_frequencies(draws(either(unequal_lanes()), order=order), dict.fromkeys(steps, 1))


@pytest.mark.parametrize("order", ["uniform", rs.Prioritized()])
@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"sequence_length": 3, "boundary": "inside"}, [100, *range(200, 207)]),
        ({"sequence_length": 3, "boundary": "pad"}, [0, 100, 101, 102, *range(200, 209)]),
        ({"sequence_length": 3, "boundary": "cross"}, [0, 100, 101, 102, *range(200, 207)]),
        ({"sequence_length": "episode"}, [0, 100, 200]),
    ],
)
def test_slices_and_episodes_are_equally_likely(either, order, options, starts):
    assert_frequencies(draws(either(buffer_of(1, 3, 9)), order=order, **options), dict.fromkeys(starts, 1))


def test_rare_windows_are_found_and_equally_likely(either):
    source = either(buffer_of(*[3] * 1000, 6, *[3] * 1000, 5))
    assert_frequencies(draws(source, 3000, sequence_length=5, boundary="inside"), {100_000: 1, 100_001: 1, 200_100: 1})


def test_uniform_draws_are_independent_within_and_between_batches():
    sampler = rs.Sampler(long_buffer(4), 2, device=None, seed=0)
    pairs = np.array([sampler.sample()["obs"] for _ in range(8000)])
    assert_frequencies(pairs @ [4, 1], dict.fromkeys(range(16), 1))
    assert_frequencies(pairs[:, 0].reshape(-1, 2) @ [4, 1], dict.fromkeys(range(16), 1))


@pytest.mark.parametrize("order", ["epoch", "blocks"])
def test_each_step_is_as_likely_at_each_place_of_a_pass(either, order):
    sampler = rs.Sampler(either(long_buffer(7)), 7, order=order, device=None, seed=0)
    passes = np.array([sampler.sample()["obs"] for _ in range(4000)])
    assert_frequencies(passes + 7 * np.arange(7), dict.fromkeys(range(49), 1))


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_prioritized_draws_are_proportional(either, alpha):
    order, priorities = rs.Prioritized(alpha=alpha), np.arange(1, 21) ** 1.5
    sampler = rs.Sampler(either(long_buffer(20)), 100_000, order=order, device=None, seed=0)
    batch = sampler.sample()
    sampler.update_priorities(batch["step_id"], priorities[batch["obs"]])
    assert_frequencies(sampler.sample()["obs"], dict(enumerate(priorities**alpha)))


@pytest.mark.parametrize("order", ["uniform", rs.Prioritized()])
def test_each_batch_has_the_shares_of_its_sources(either, order):
    sources = [(either(buffer_of(2)), 0.75), (buffer_of(30, first=1000), 0.25), (buffer_of(), 0)]
    sampler = rs.Sampler(sources, 64, order=order, device=None, seed=0)
    batches = np.array([sampler.sample()["obs"] for _ in range(500)])
    assert ((batches < 1000).sum(axis=1) == 48).all()
    assert_frequencies(batches, {0: 45, 1: 45} | dict.fromkeys(range(1000, 1030), 1))


def test_shares_that_do_not_divide_the_batch_hold_on_average():
    sources = [(buffer_of(1, first=number), share) for number, share in enumerate([1, 7, 12])]
    sampler = rs.Sampler(sources, 3, device=None, seed=0)
    assert_frequencies(seen(sampler.sample() for _ in range(5000)), {0: 1, 1: 7, 2: 12})


def test_whole_episodes_of_several_sources_are_padded_together(either):
    sources = [(either(buffer_of(1, first=5)), 1), (buffer_of(3, first=10), 1), (buffer_of(2, first=20), 1)]
    batch = rs.Sampler(sources, 3, sequence_length="episode", device=None).sample()
    assert sorted(batch["obs"].tolist()) == [[5, 0, 0], [10, 11, 12], [20, 21, 0]]
    assert (batch["mask"] == (batch["obs"] > 0)).all()


def test_mixed_sources_give_the_fields_that_all_have():
    with_cost = play(rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras={"cost": ((), float)}), 0, 2, extras={"cost": 1})
    sources = [(with_cost, 0.5), (buffer_of(2), 0.5)]
    assert "cost" not in rs.Sampler(sources, 4, device=None).sample()
    with pytest.raises(ValueError, match="cost"):
        rs.Sampler(sources, 4, fields=["cost"], device=None)


def test_mixed_sources_may_order_and_store_their_fields_differently():
    sources = []
    for keys, dtype in (("ab", np.float32), ("ba", np.float64)):
        space = spaces.Dict([(key, spaces.Box(0, 9, (), dtype)) for key in keys])
        sources.append((rs.ReplayBuffer(9, space, NUMBERS), 1))
        sources[-1][0].add({"a": 1, "b": 2}, 0, 1, {"a": 3, "b": 4}, True, False)
    batch = rs.Sampler(sources, 2, device=None).sample()
    assert {key: values.tolist() for key, values in batch["next_obs"].items()} == {"a": [3, 3], "b": [4, 4]}
