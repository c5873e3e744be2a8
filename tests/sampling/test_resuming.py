"""A pass has the same batches however it is split among workers, and wherever it is resumed."""

import copy
import itertools
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from helpers.counting import buffer_of, long_buffer, plain, seen
from helpers.optional import need
from helpers.systems import METHODS

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork", "ignore:This DataLoader will create", "ignore:'set_vital'"
)
PASSES = ["epoch", "blocks", "sequential"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rs.save(long_buffer(101), tmp_path_factory.mktemp("resuming") / "data")


def sampler_of(data, order="epoch", **options):
    return rs.Sampler(data, 8, order=order, **{"seed": 0, "goals": {"goal": rs.Goals(future=1)}} | options)


def loader(sampler, workers, kind=DataLoader, **options):
    return kind(sampler, batch_size=None, num_workers=workers, timeout=120 * bool(workers), **options)


def epochs(batches, count, most=None):
    return [[plain(batch) for batch in itertools.islice(batches, most)] for _ in range(count)]


@pytest.mark.parametrize("order", PASSES)
@pytest.mark.parametrize("drop_last", [False, True])
def test_len_is_the_batches_of_a_pass(either, order, drop_last):
    sampler = sampler_of(either(long_buffer(101)), order, drop_last=drop_last, prefetch=2)
    for _ in range(2):
        steps = seen(batches := list(sampler))
        assert len(sampler) == len(loader(sampler, 0)) == len(batches) == 13 - drop_last
        assert len(set(steps)) == len(steps) == (96 if drop_last else 101)
        assert (steps == sorted(steps)) == (order == "sequential")


def test_an_endless_sampler_has_no_len_and_any_is_true():
    assert rs.Sampler(buffer_of(), 8, order="epoch") and len(rs.Sampler(buffer_of(), 8, order="epoch")) == 0
    with pytest.raises(TypeError, match="endless"):
        len(rs.Sampler(buffer_of(3), 8))
    with pytest.raises(rs.NothingToSample, match="drop_last"):
        rs.Sampler(buffer_of(3), 8, order="epoch", drop_last=True).sample()


@pytest.mark.parametrize("order", PASSES)
@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (2, True), (3, False)])
def test_workers_give_the_batches_that_there_are_without_them(data, order, workers, persistent):
    expected, sampler = epochs(sampler_of(data, order), 4), sampler_of(data, order, prefetch=workers - 1)
    batches = loader(sampler, workers, persistent_workers=persistent)
    assert epochs(batches, 2) == expected[:2]
    for epoch, batch in ((3, 5), (0, 12), (1, 13)):
        sampler.seek(epoch, batch)
        assert epochs(batches, 1) == [expected[epoch][batch:]]
    assert epochs(sampler, 1) + epochs(batches, 1) == expected[2:]


def test_workers_follow_an_endless_order_and_a_transform_when_spawned(data):
    def make():
        return sampler_of(data, "uniform", transform=lambda batch: {"twice": 2 * batch["goal"]})

    sampler = make()
    sampler.seek(0, 3)
    assert epochs(loader(sampler, 2, multiprocessing_context="spawn"), 1, 5)[0] == epochs(make(), 1, 8)[0][3:]


def test_the_same_torch_seed_with_other_numbers_of_workers(data):
    expected, sampler = epochs(sampler_of(data), 4), sampler_of(data)
    for number, workers in enumerate((1, 2, 2, 0)):
        torch.manual_seed(0)
        assert epochs(loader(sampler, workers), 1) == [expected[number]]


def test_the_parents_state_follows_its_workers(data):
    expected, sampler, resumed = epochs(sampler_of(data), 3), sampler_of(data), sampler_of(data, seed=None)
    epochs(loader(sampler, 2), 2)
    resumed.load_state_dict(sampler.state_dict())
    assert epochs(loader(resumed, 3), 1) == epochs(pickle.loads(pickle.dumps(sampler)), 1) == expected[2:]
    next(iter(loader(resumed, 2)))
    assert resumed.state_dict()["position"] == {"batches": 1, "passes": 3, "taken": 8}


def test_a_state_from_the_middle_of_a_pass_goes_on_in_workers(data):
    expected, sampler, resumed = epochs(sampler_of(data), 2), sampler_of(data), sampler_of(data, seed=1)
    epochs(sampler, 1, 4)
    resumed.load_state_dict(sampler.state_dict())
    assert epochs(loader(resumed, 2), 2) == [expected[0][4:], expected[1]]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (2, False), (3, True)])
@pytest.mark.parametrize("taken", [1, 5, 12, 13, 14])
def test_torchdatas_stateful_loader(data, workers, persistent, taken):
    stateful = need("torchdata.stateful_dataloader").StatefulDataLoader
    expected = epochs(sampler_of(data), 4)
    first, second = (
        loader(sampler_of(data, seed=seed), workers, stateful, persistent_workers=persistent) for seed in (0, None)
    )
    epochs(first, 1), epochs(first, 1, taken)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    rest = [expected[1][taken:]] if taken <= 13 else []
    assert epochs(second, len(rest) + 2) == rest + expected[2:]


def test_one_workers_state_is_refused_elsewhere(data):
    state = sampler_of(data).state_dict()
    state["stream"]["workers"] = 2
    with pytest.raises(ValueError, match="one of 2 DataLoader workers"):
        sampler_of(data).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_of_two_ranks_gives_whole_passes_in_one_process(data, workers):
    sampler = sampler_of(data)
    state = sampler.state_dict()
    state["stream"] |= {"rank": 1, "ranks": 2, "salt": 7}
    sampler.load_state_dict(state)
    assert sorted(seen(loader(sampler, workers))) == sorted(seen(loader(sampler, workers))) == list(range(101))
    sampler.load_state_dict(state | {"position": {"batches": 2, "passes": 1, "taken": 16}})
    with pytest.raises(ValueError, match="begun by 2 ranks, and now there are 1"):
        sampler.sample()
    sampler.seek(1)
    assert sorted(seen(sampler)) == list(range(101))


def test_seek_refuses_a_batch_that_a_pass_does_not_have(data):
    for place in ((0, 14), (-1, 0), (0.5, 0)):
        with pytest.raises(ValueError, match="expected a whole number"):
            sampler_of(data).seek(*place)


def draw_into(sampler, queue):
    queue.put(sampler.sample()["obs"].tolist())


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (0, 1)])
def test_copies_in_other_processes_part_unless_they_have_a_seed(data, method, seed, distinct):
    context, sampler = multiprocessing.get_context(method), rs.Sampler(data, 16, seed=seed, device=None)
    queue = context.Queue()
    for _ in range(2):
        context.Process(target=draw_into, args=(sampler, queue)).start()
    assert (
        len({tuple(sampler.sample()["obs"].tolist()), tuple(queue.get(timeout=60)), tuple(queue.get(timeout=60))})
        == distinct
    )


@pytest.mark.parametrize("options", [{}, {"resident": True}, {"sequence_length": 3}, {"order": rs.Prioritized()}])
def test_gather_gives_the_batch_of_some_steps(data, options):
    options = {"fields": ["obs", "reward", "step_id"], "n_step": 2, "gamma": 0.5, "seed": 0} | options
    sampler, twin = rs.Sampler(data, 8, **options), rs.Sampler(data, 8, **options)
    batch = twin.sample()
    assert plain(sampler.gather(batch["step_id"])) == plain(batch) == plain(sampler.sample())
    assert sampler.gather([7, 7, 2])["obs"].reshape(3, -1)[:, 0].tolist() == [7, 7, 2]
    assert len(sampler.gather(np.zeros(0, int))["obs"]) == 0
    for ids in ([101], [-1], [0.5]):
        with pytest.raises((ValueError, TypeError, IndexError), match="step"):
            sampler.gather(ids)


def test_gather_in_a_mix_and_of_steps_that_are_gone(data):
    buffer = buffer_of(5, capacity=8, first=1000)
    sampler = rs.Sampler(
        [(data, 1), (buffer, 1)], 8, fields=["obs", "step_id"], transform=lambda b: (b["obs"], b["step_id"])
    )
    obs, ids = sampler.sample()
    assert torch.equal(sampler.gather(ids.flip(0))[0], obs.flip(0))
    buffer.clear()
    with pytest.raises(rs.NothingToSample, match="overwritten"):
        sampler.gather(ids)
