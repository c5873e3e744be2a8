"""Priorities and importance weights."""

import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.counting import assert_frequencies, buffer_of, play


def prioritized(source, size=20_000, alpha=1, beta=1, **options):
    return rs.Sampler(source, size, order=rs.Prioritized(alpha, beta), **{"device": None, "seed": 0} | options)


def ids_of(sampler):
    """The id of each window that can be drawn, under its first observation."""
    batch = sampler.sample()
    firsts = (batch[key].reshape(len(batch[key]), -1)[:, 0].tolist() for key in ("obs", "step_id"))
    return dict(sorted(zip(*firsts, strict=True)))


def test_the_tree_does_not_drift():
    sampler, rng = prioritized(buffer_of(100, capacity=1024)), np.random.default_rng(0)
    ids = np.array(list(ids_of(sampler).values()))
    for _ in range(1000):
        sampler.update_priorities(rng.choice(ids, 1000), 10 ** rng.uniform(-8, 8, 1000))
    sampler.update_priorities(ids, np.zeros(100))
    sampler.update_priorities(ids[[17, 71]], [1, 3])
    batch = sampler.sample()
    assert_frequencies(batch["obs"], {17: 1, 71: 3})
    assert batch["weight"] == pytest.approx(np.where(batch["obs"] == 17, 1, 1 / 3))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, -1e-9])
def test_a_bad_priority_raises_and_changes_nothing(either, poison):
    sampler = prioritized(either(buffer_of(3, capacity=1000)))
    ids, before = list(ids_of(sampler).values()), sampler.state_dict()
    with pytest.raises(ValueError, match=r"priorities: .* at index 1"):
        sampler.update_priorities(ids, [50, poison, 2])
    assert sampler.state_dict() == before
    assert (sampler.sample()["weight"] == 1).all()


def test_bad_ids_and_shapes_raise_and_change_nothing(either):
    sampler = prioritized(either(buffer_of(3)))
    ids, before = list(ids_of(sampler).values()), sampler.state_dict()
    for step_id, priorities, name in [
        ([ids[0], 10**9], [5, 5], "step_id"),
        ([ids[0], -2], [5, 5], "step_id"),
        ([0.5], [5], "step_id"),
        (ids, [5, 5], "priorities"),
        (ids, np.ones((3, 2)), "priorities"),
        (ids, ["a", "b", "c"], "priorities"),
    ]:
        with pytest.raises((ValueError, TypeError), match=name):
            sampler.update_priorities(step_id, priorities)
    assert sampler.state_dict() == before


def test_a_new_step_gets_the_largest_priority_so_far():
    buffer = play(buffer_of(), 0, 1, None)
    sampler = prioritized(buffer, alpha=0.5)
    sampler.update_priorities([ids_of(sampler)[0]], [16])
    play(buffer, 1, 1, None)
    assert_frequencies(sampler.sample()["obs"], {0: 1, 1: 1})
    sampler.update_priorities(list(ids_of(sampler).values()), [1, 1])
    play(buffer, 2, 1)
    assert_frequencies(sampler.sample()["obs"], {0: 1, 1: 1, 2: 4})


def test_stale_ids_do_not_touch_the_steps_that_took_their_place():
    buffer = buffer_of(4, capacity=5)
    sampler = prioritized(buffer)
    stale = list(ids_of(sampler).values())
    play(buffer, 100, 4)
    sampler.update_priorities(stale, [0, 1000, 0, 1000])
    assert_frequencies(sampler.sample()["obs"], dict.fromkeys(range(100, 104), 1))


def test_weights_are_divided_by_the_largest_of_any_step_and_follow_beta(either):
    sampler, priorities = prioritized(either(buffer_of(4)), 200, alpha=0.5, beta=0.4), np.array([1e-14, 1, 4, 9])
    sampler.update_priorities(list(ids_of(sampler).values()), priorities)
    assert sampler.beta == 0.4
    for beta in (0.4, 1, 0):
        sampler.beta = beta
        batch, weights = sampler.sample(), (4 * priorities**0.5 / (priorities**0.5).sum()) ** -beta
        assert 0 not in batch["obs"] and batch["weight"].dtype == np.float32
        assert batch["weight"] == pytest.approx((weights / weights.max())[batch["obs"]], rel=1e-6, abs=0)


def test_steps_that_lost_their_first_observation_do_not_scale_the_weights():
    buffer = buffer_of(12, 3, capacity=20)
    sampler = prioritized(buffer, 200, fields=["obs", "init_obs"])
    sampler.update_priorities([ids_of(sampler)[9]], [1e-6])
    play(buffer, 200, 3)
    assert (sampler.sample()["weight"] == 1).all()


def test_steps_at_which_no_slice_starts_do_not_scale_the_weights(either):
    sampler = prioritized(either(buffer_of(3, 3)), 8, sequence_length=3)
    sampler.update_priorities(sampler.sample()["step_id"].ravel(), np.tile([1, 1e-6, 1e-6], 8))
    assert (sampler.sample()["weight"] == 1).all()


def test_a_slice_has_one_priority(either):
    sampler = prioritized(either(buffer_of(5)), sequence_length=3)
    batch = sampler.sample()
    assert batch["step_id"].shape == (20_000, 3) and batch["weight"].shape == (20_000,)
    sampler.update_priorities(batch["step_id"], batch["obs"][:, 0])
    assert_frequencies(sampler.sample()["obs"][:, 0], {1: 1, 2: 2})
    with pytest.raises(ValueError, match="one for each slice"):
        sampler.update_priorities(batch["step_id"], batch["reward"])


def test_priorities_belong_to_one_sampler(either):
    source = either(buffer_of(2))
    one, other = prioritized(source), prioritized(source)
    one.update_priorities([ids_of(one)[0]], [0])
    assert (list(ids_of(one)), list(ids_of(other))) == ([1], [0, 1])


def test_mixed_sources_keep_their_ids_apart(either):
    sampler = prioritized([(either(buffer_of(2)), 0.5), (buffer_of(2, first=10), 0.5)])
    ids = ids_of(sampler)
    sampler.update_priorities([ids[0], ids[11]], [3, 0])
    assert_frequencies(sampler.sample()["obs"], {0: 3, 1: 1, 10: 4})


def test_nothing_is_drawn_when_all_priorities_are_zero(either):
    sampler = prioritized(either(buffer_of(2)))
    ids = ids_of(sampler)
    sampler.update_priorities(list(ids.values()), [0, 0])
    with pytest.raises(rs.NothingToSample):
        sampler.sample()
    sampler.update_priorities([ids[1]], [1e-30])
    assert list(ids_of(sampler)) == [1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_priorities_may_be_a_column_of_a_graph(dtype):
    sampler = prioritized(buffer_of(3), device="cpu")
    batch = sampler.sample()
    errors = batch["obs"].to(dtype)[:, None].expand(-1, 2) * torch.ones((), dtype=dtype, requires_grad=True)
    sampler.update_priorities(batch["step_id"], errors.contiguous()[:, :1])
    assert_frequencies(sampler.sample()["obs"].numpy(), {1: 1, 2: 2})
