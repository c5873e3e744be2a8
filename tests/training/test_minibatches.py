import numpy as np
import pytest
import torch

import rollstore as rs

NUMBERS = torch.arange(1, 31).reshape(10, 3)
BATCH = {"n": NUMBERS, "obs": {"pair": (NUMBERS[..., None] * 2.0, NUMBERS.numpy().astype(str).astype(object))}}
MASKED = BATCH | {"mask": (NUMBERS % 7 > 0) & (NUMBERS % 3 + NUMBERS // 13 > 0)}


def numbers(*arguments, **options):
    return [mini["n"].tolist() for mini in rs.minibatches(*arguments, **options)]


def test_each_step_that_is_not_masked_comes_once():
    found = list(rs.minibatches(MASKED, 8))
    assert [len(mini["n"]) for mini in found] == [8, 8, 6]
    assert sorted(torch.cat([mini["n"] for mini in found]).tolist()) == NUMBERS[MASKED["mask"]].tolist()
    for mini in found:
        assert torch.equal(mini["obs"]["pair"][0][:, 0], mini["n"] * 2.0)
        assert mini["obs"]["pair"][1].tolist() == list(map(str, mini["n"].tolist()))


def test_the_order_follows_the_seed_or_else_torchs():
    assert numbers(BATCH, 7, seed=1) == numbers(BATCH, 7, seed=1) != numbers(BATCH, 7, seed=2)
    first, second = (torch.manual_seed(0) and numbers(BATCH, 7) for _ in range(2))
    assert first == second != numbers(BATCH, 7)


@pytest.mark.parametrize("length", [5, 4])
@pytest.mark.parametrize("batch", [BATCH, MASKED])
def test_runs_are_one_envs_and_do_not_overlap(batch, length):
    found = list(rs.minibatches(batch, 4, sequence_length=length))
    runs = torch.cat([mini["n"] for mini in found])
    mask = torch.cat([mini.get("mask", mini["n"] > 0) for mini in found])
    assert runs.shape[1] == length and mask.any(dim=1).all() and found[0]["obs"]["pair"][1].shape == (4, length)
    assert sorted(runs[mask].tolist()) == NUMBERS[batch.get("mask", NUMBERS > 0)].tolist()
    assert set(np.diff(runs)[runs[:, 1:] > 0].tolist()) == {3}


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (BATCH | {"advantage": NUMBERS.flatten()}, {}, r"got advantage: \(30,\)"),
        ({}, {}, "steps, envs"),
        (BATCH | {"mask": torch.ones(10, 3, 2)}, {}, "mask: expected one flag for each step"),
        (BATCH, {"sequence_length": 11}, "sequence_length"),
        (BATCH, {"size": 0}, "size"),
    ],
)
def test_a_mistake_is_named_at_once(batch, options, message):
    with pytest.raises(ValueError, match=message):
        rs.minibatches(batch, **{"size": 4} | options)
