"""A sampler's state continues the same run, or is refused."""

import contextlib
import itertools
import json
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch.distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import ChainDataset, DataLoader

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of, long_buffer, plain, play, seen
from helpers.systems import unix_only

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")
ORDERS = ["uniform", "epoch", "blocks", "sequential", rs.Prioritized()]
WINDOWS = [
    {},
    {"n_step": 3, "gamma": 0.5},
    {"frame_stack": 2, "stride": 2},
    {"sequence_length": 3, "boundary": "cross"},
    {"sequence_length": 3, "boundary": "pad"},
    {"sequence_length": "episode"},
    {"goals": {"goal": rs.Goals(future=1, random=1)}},
]
CALLS = ["sample"] * 5 + ["add"] * 3 + ["iterate", "part", "update", "seek", "len", "state", "gather", "clear"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return rs.save(long_buffer(101), tmp_path_factory.mktemp("continuing") / "data")


class Run:
    """A random program of public calls on a sampler and its buffer. The seed decides everything."""

    def __init__(self, seed, data):
        self.rng, self.data, self.time, self.batch = np.random.default_rng(seed), data, 0, None
        order = ORDERS[self.rng.integers(len(ORDERS))]
        self.has_passes = order in ORDERS[1:4]
        self.kind = self.rng.choice(["buffer", "buffer", "dataset", "buffer" if self.has_passes else "mix"])
        self.options = {"order": order, "device": None} | WINDOWS[self.rng.integers(len(WINDOWS))]
        self.options["drop_last"] = self.has_passes and self.rng.random() < 0.3
        self.options["prefetch"] = 2 * (self.kind == "dataset" and self.rng.random() < 0.5)
        self.buffer = rs.ReplayBuffer(60, NUMBERS, NUMBERS, num_envs=2)
        self.add(12)
        self.sampler = self.make_sampler(seed)

    def make_sampler(self, seed):
        sources = {"buffer": self.buffer, "dataset": self.data, "mix": [(self.data, 1), (self.buffer, 2)]}
        return rs.Sampler(sources[self.kind], 4, seed=seed, **self.options)

    def add(self, count):
        for time in range(self.time, self.time + count):
            obs = np.array([time, 1000 + time])
            ends = np.array([time % 5 == 4, time % 7 == 6])
            self.buffer.add(obs, obs, obs / 8, obs + 1, ends, ends & False)
        self.time += count

    def restart(self, folder):
        self.buffer.save(folder / "buffer")
        state = json.loads(json.dumps(self.sampler.state_dict()))
        self.buffer = rs.ReplayBuffer.load(folder / "buffer")
        self.sampler = self.make_sampler(None)
        self.sampler.load_state_dict(state)

    def call(self):
        name, number = self.rng.choice(CALLS), int(self.rng.integers(4))
        try:
            return name, self.outcome(name, number)
        except rs.NothingToSample:
            return name, "nothing"

    def outcome(self, name, number):
        sampler, is_prioritized = self.sampler, self.batch is not None and "weight" in self.batch
        if name == "sample":
            self.batch = sampler.sample()
            return plain(self.batch)
        if name == "iterate" and self.has_passes:
            return [plain(batch) for batch in sampler]
        if name == "part":
            return [plain(batch) for batch in itertools.islice(sampler, number)]
        if name == "len" and self.has_passes:
            return len(sampler)
        if name == "state":
            return sampler.state_dict()["position"]
        if name == "gather" and is_prioritized:
            return plain(sampler.gather(self.batch["step_id"]))
        if name == "add":
            self.add(1 + 2 * number)
        elif name == "update" and is_prioritized:
            sampler.update_priorities(self.batch["step_id"], np.arange(4) + number / 2)
            sampler.beta = number / 3
        elif name == "seek":
            sampler.seek(number, number % 2 if self.kind == "buffer" else 0)
        elif name == "clear" and number == 0:
            self.buffer.clear()
        return None


def test_a_run_that_is_saved_and_loaded_equals_one_that_is_not(data, tmp_path):
    for seed in range(100):
        straight, resumed = Run(seed, data), Run(seed, data)
        stops = np.random.default_rng([seed, 1]).integers(40, size=2)
        for number in range(40):
            if number in stops:
                resumed.restart(tmp_path)
            assert resumed.call() == straight.call(), (seed, number, straight.kind, straight.options)


def sampler_of(source, size=8, **options):
    return rs.Sampler(source, size, **{"order": "epoch", "seed": 0, "fields": ["obs"]} | options)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_pass_over_a_buffer_that_has_grown_keeps_its_steps(prefetch):
    buffer = buffer_of(40)
    sampler, resumed = sampler_of(buffer, prefetch=prefetch), sampler_of(buffer, seed=None)
    first = seen([sampler.sample(), sampler.sample()])
    play(buffer, 100, 20)
    resumed.load_state_dict(sampler.state_dict())
    for each in (pickle.loads(ForkingPickler.dumps(sampler)), resumed, sampler):
        assert len(each) == 5
        assert sorted(first + seen(each)) == list(range(40))


def test_priorities_of_steps_that_came_after_the_buffers_save_are_left_out(tmp_path):
    buffer = buffer_of(4)
    sampler = sampler_of(buffer, 100, order=rs.Prioritized(1, 1))
    buffer.save(tmp_path / "buffer")
    play(buffer, 100, 4)
    batch = sampler.sample()
    sampler.update_priorities(batch["step_id"], batch["obs"] % 2)
    resumed = sampler_of(rs.ReplayBuffer.load(tmp_path / "buffer"), 100, order=rs.Prioritized(1, 1))
    resumed.load_state_dict(sampler.state_dict())
    assert set(seen([resumed.sample()])) == {1, 3}


@pytest.mark.parametrize("order", ["epoch", rs.Prioritized()])
def test_a_state_that_names_steps_of_other_data_is_refused(either, order):
    sampler, other = (sampler_of(either(buffer_of(*lengths)), order=order) for lengths in ((9, 11), (11, 9)))
    sampler.sample()
    before = other.state_dict()
    with pytest.raises(ValueError, match="steps of other data"):
        other.load_state_dict(sampler.state_dict())
    assert other.state_dict() == before


def test_priorities_fit_a_dataset_that_has_grown_and_so_does_the_start_of_a_pass(tmp_path):
    grown = rs.save(buffer_of(2, 2), tmp_path / "data")
    sampler, resumed = (sampler_of(data, 100, order=rs.Prioritized(1, 1)) for data in (grown.select([0]), grown))
    sampler.update_priorities([0], [0])
    resumed.load_state_dict(sampler.state_dict())
    assert set(seen([resumed.sample()])) == {1, 100, 101}
    resumed = sampler_of(grown)
    resumed.load_state_dict(sampler_of(grown.select([0])).state_dict())
    assert sorted(seen(resumed)) == [0, 1, 100, 101]


@pytest.mark.parametrize("options", [{"size": 5}, {"stride": 2}, {"sequence_length": 3}, {"drop_last": True}])
def test_the_middle_of_a_pass_with_other_options_is_refused(data, options):
    sampler = sampler_of(data)
    sampler.sample()
    with pytest.raises(ValueError, match="in the middle of a pass with"):
        sampler_of(data, **options).load_state_dict(sampler.state_dict())


def test_seek_into_a_pass_of_an_unknown_seed_is_refused(data):
    sampler, earlier = sampler_of(data, seed=None), sampler_of(data, seed=None)
    with pytest.raises(ValueError, match="one seed"):
        sampler.seek(0, 3)
    sampler.load_state_dict(earlier.state_dict())
    sampler.seek(0, 3)
    assert seen(sampler) == seen(earlier)[24:]


@contextlib.contextmanager
def as_rank(rank):
    torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("seeds", "fits"), [((3, 3), True), ((3, 4), False), ((None, None), False)])
def test_the_first_ranks_state_goes_on_in_another_only_with_its_seed(data, seeds, fits):
    with as_rank(0):
        sampler = sampler_of(data, seed=seeds[0])
        sampler.sample()
        state = sampler.state_dict()
    with as_rank(1):
        resumed = sampler_of(data, seed=seeds[1])
        resumed.load_state_dict(state)
        if fits:
            assert seen(resumed) == seen(sampler_of(data, seed=seeds[1]))[8:]
            return
        with pytest.raises(ValueError, match="each rank's own state"):
            resumed.sample()
        resumed.seek(0)
        assert len(seen(resumed)) == 51


def test_a_look_on_one_rank_leaves_it_in_the_others_pass(data):
    steps = []
    for rank in range(2):
        with as_rank(rank):
            loader = DataLoader(sampler_of(data), batch_size=None)
            if rank == 0:
                next(iter(loader))
            steps += seen(loader)
    assert sorted(steps) == list(range(101))


@pytest.mark.parametrize("order", ["epoch", "uniform"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (2, True)])
def test_a_state_is_where_the_loop_is_and_not_where_the_loader_is(data, order, workers, persistent):
    sampler = sampler_of(data, 16, order=order)
    loader = DataLoader(sampler, batch_size=None, num_workers=workers, persistent_workers=persistent)
    for _ in range(2):
        batches, states = [], []
        for batch in itertools.islice(loader, 7):
            batches.append(plain(batch))
            states.append(sampler.state_dict())
        assert sampler.state_dict() == states[-1]
        for state, following in zip(states[:-1], batches[1:], strict=True):
            resumed = sampler_of(data, 16, order=order, seed=None)
            resumed.load_state_dict(state)
            assert plain(resumed.sample()) == following


def test_a_state_is_refused_while_a_loader_hides_how_far_the_loop_is(data):
    sampler = sampler_of(data)
    batches = iter(DataLoader(ChainDataset([sampler]), batch_size=None, num_workers=1))
    next(batches)
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        sampler.state_dict()
    assert len(list(batches)) == 12
    assert sampler.state_dict()["position"] == {"batches": 0, "passes": 1, "taken": 0}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_epoch_is_whole_after_a_look_and_after_one_that_was_left(data, workers):
    sampler, twin = sampler_of(data), sampler_of(data)
    passes = [seen(twin) for _ in range(3)]
    loader = DataLoader(sampler, batch_size=None, num_workers=workers)
    sampler.sample()
    assert seen(loader) == passes[0]
    next(iter(loader))
    assert seen(loader) == passes[2]


@unix_only
def test_workers_that_find_different_steps_in_a_buffer_raise():
    buffer, written = buffer_of(40), torch.multiprocessing.Event()

    def start_late(number):
        if number == 1:
            written.wait(60)

    options = {"batch_size": None, "num_workers": 2, "worker_init_fn": start_late, "multiprocessing_context": "fork"}
    batches = iter(DataLoader(sampler_of(buffer), **options))
    next(batches)
    play(buffer, 100, 20)
    written.set()
    with pytest.raises(RuntimeError, match="written while DataLoader workers began"):
        list(batches)
    batches._shutdown_workers()  # Left to the garbage collector, that takes torch five seconds for each.
