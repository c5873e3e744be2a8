"""Datasets and samplers in a DataLoader."""

import itertools
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

import rollstore as rs
from helpers.counting import buffer_of, long_buffer, play, seen
from helpers.systems import METHOD, METHODS, unix_only

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rs.save(long_buffer(101), tmp_path_factory.mktemp("loader") / "data")


def loader(dataset, method=METHOD, **options):
    options = {"batch_size": None, "num_workers": 2, "timeout": 120} | options
    return DataLoader(dataset, multiprocessing_context=method, **options)


def test_handles_are_tiny(tmp_path):
    buffer = long_buffer(100_000)
    data = rs.save(buffer, tmp_path / "data")
    for item in (data, buffer, buffer.handle([0]), rs.Sampler(data, 8, order="epoch"), rs.Sampler(buffer, 8)):
        assert len(ForkingPickler.dumps(item)) < 2000


@pytest.mark.parametrize("method", METHODS)
def test_a_dataset_is_map_style(data, method):
    batches = loader(data, method, batch_size=16, shuffle=True, persistent_workers=True)
    first, second = list(batches), list(batches)
    assert sorted(seen(first)) == sorted(seen(second)) == list(range(101)) and seen(first) != seen(second)
    assert all(torch.equal(batch["next_obs"], batch["obs"] + 1) for batch in first)


@pytest.mark.parametrize("order", ["epoch", "blocks"])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_split_each_pass(either, order, persistent):
    sampler = rs.Sampler(either(long_buffer(101)), 8, order=order, prefetch=2)
    sampler.sample()
    batches = loader(sampler, num_workers=3, persistent_workers=persistent)
    next(iter(batches))  # An epoch that is left early takes nothing from the next.
    epochs = []
    for _ in range(2):
        torch.manual_seed(0)
        epochs.append(seen(batches))
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(101)) and epochs[0] != epochs[1]


def two_epochs(data, method, persistent, seed=0):
    """Each has a pass over a dataset, a pass over a buffer, and some uniform batches."""
    samplers = [
        rs.Sampler(data, 10, order="epoch", seed=seed),
        rs.Sampler(buffer_of(40, first=1000), 10, order="blocks", seed=seed, device=None),
        rs.Sampler(buffer_of(500, first=2000), 10, seed=seed, prefetch=1),
    ]
    batches = loader(ChainDataset(samplers), method, persistent_workers=persistent)
    return [[tuple(batch["obs"].tolist()) for batch in itertools.islice(batches, 30)] for _ in range(2)]


@pytest.mark.parametrize(
    ("method", "persistent"),
    [(METHOD, False), (METHOD, True), ("spawn", True), pytest.param("forkserver", False, marks=unix_only)],
)
def test_no_batch_repeats_and_the_seed_repeats_the_run(data, method, persistent):
    epochs = two_epochs(data, method, persistent)
    for batches in epochs:
        passes = sorted(obs for batch in batches for obs in batch if obs < 2000)
        assert passes == [*range(101), *range(1000, 1040)]
    full = [batch for batches in epochs for batch in batches if len(batch) == 10]
    assert len(set(full)) == len(full) > 50
    assert epochs == two_epochs(data, METHOD, False) != two_epochs(data, METHOD, False, seed=1)


def test_more_workers_than_steps():
    assert sorted(seen(loader(rs.Sampler(buffer_of(2), 8, order="epoch"), num_workers=3))) == [0, 1]


def test_without_workers_each_iteration_is_a_pass(data):
    batches = DataLoader(rs.Sampler(data, 8, order="epoch"), batch_size=None)
    assert sorted(seen(batches)) == sorted(seen(batches)) == list(range(101))


def test_persistent_workers_see_new_steps():
    buffer = buffer_of(4)
    batches = loader(rs.Sampler(buffer, 8, order="epoch"), persistent_workers=True)
    assert sorted(seen(batches)) == [0, 1, 2, 3]
    play(buffer, 10, 2)
    assert sorted(seen(batches)) == [0, 1, 2, 3, 10, 11]


class Wrapping(torch.utils.data.IterableDataset):
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return (self.sampler.sample() for _ in range(3))


def test_workers_that_call_sample_draw_different_batches(data):
    batches = loader(Wrapping(rs.Sampler(data, 16, seed=0)))
    assert len(np.unique(np.reshape(seen(batches) + seen(batches), (-1, 16)), axis=0)) == 12


def test_priorities_in_a_worker_are_refused(data):
    with pytest.raises(ValueError, match="own copy of the priorities"):
        next(iter(loader(rs.Sampler(data, 8, order=rs.Prioritized()), num_workers=1)))
