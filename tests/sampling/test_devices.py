"""The ways to a device give the batches that NumPy gets. Without a GPU, the CPU stands in as far as it can."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, buffer_of, plain, play, take
from helpers.replay_model import ACTIONS, KINDS, History, random_window, windows
from helpers.systems import linux_only
from rollstore.sampling import resident
from rollstore.sampling.device import Staging

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
NOT_RESIDENT = ("frame_stack", "offsets", "pad_mode", "include_final")
ORDERS = ["uniform", "epoch", "blocks", rs.Prioritized()]


def random_cases(seed, path, kinds, without=(), **fixed):
    """A dataset, with several samplers' arguments under which it has something to draw."""
    rng, kind = np.random.default_rng(seed), KINDS[kinds[seed % len(kinds)]]
    with rs.DatasetWriter(path / "data", kind.space, ACTIONS, compress=True, **kind.arguments(2)) as writer:
        history = History(rng, writer, kind)
        history.advance(30)
    for episode in history.episodes:
        episode.ended = True
    cases = [random_window(rng) | {"order": order, "seed": seed} | fixed for order in ORDERS * 2]
    cases = [{key: value for key, value in options.items() if key not in without} for options in cases]
    return [(rs.Dataset(path / "data"), options) for options in cases if windows(history.episodes, options)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_resident_data_gives_the_same_batches(tmp_path, monkeypatch, device, seed):
    monkeypatch.setattr(resident, "_UPLOAD_BYTES", 2000)
    for data, options in random_cases(seed, tmp_path, ["vector", "agents", "image"], NOT_RESIDENT):
        data = data.select(np.arange(len(data.episodes["id"]))[::-1])
        ours, usual = rs.Sampler(data, 5, device=device, resident=True, **options), rs.Sampler(data, 5, **options)
        for _ in range(4):
            batch, expected = ours.sample(), usual.sample()
            assert list(batch) == list(expected) and plain(batch) == plain(expected), options
            assert batch["obs"].device.type == device
            for sampler in (ours, usual) if "weight" in batch else ():
                sampler.update_priorities(batch["step_id"], torch.arange(1, 6, device=device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fields", [None, ["step_id"], ["wide", "is_first"]])
def test_resident_data_keeps_dtypes_and_is_not_changed_through_a_batch(tmp_path, device, fields):
    buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras={"wide": ((), "uint64"), "none": ((0,), "float32")})
    data = rs.save(play(buffer, 0, 3, extras={"wide": np.uint64(2**64 - 1), "none": []}), tmp_path / "data")
    options = {"sequence_length": 2, "boundary": "pad", "dtypes": {"mask": "float32"}, "fields": fields, "seed": 0}
    sampler = rs.Sampler(data, 4, device=device, resident=True, **options)
    for values in sampler.sample().values():
        values.zero_()
    assert take(sampler, 3) == take(rs.Sampler(data, 4, **options), 4)[1:]


def test_what_cannot_be_resident_is_refused(tmp_path):
    data, words = rs.save(buffer_of(3), tmp_path / "data"), rs.ReplayBuffer(9, NUMBERS, spaces.Text(3))
    for source, options, message in [
        (buffer_of(3), {}, "one Dataset"),
        ([(data, 1), (data, 1)], {}, "one Dataset"),
        (data, {"frame_stack": 2}, "frame_stack"),
        (data, {"offsets": [0, 1]}, "offsets"),
        (data, {"goals": {"goal": rs.Goals(future=1)}}, "goals"),
        (data, {"fields": ["episode_end"]}, "episode_end"),
        (rs.save(words, tmp_path / "words"), {}, "action"),
    ]:
        with pytest.raises(ValueError, match=message):
            rs.Sampler(source, 4, resident=True, **options)


class LateLink:
    """A link on the CPU whose copies happen as late as they may: when their event is waited for."""

    def __init__(self):
        self.allocations, self.copies = 0, []

    def allocate(self, size):
        self.allocations += 1
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def send(self, staged):
        self.copies.append(LateCopy(staged))
        return self.copies[-1].block, self.copies[-1]


class LateCopy:
    def __init__(self, staged):
        self.staged, self.block, self.done = staged, torch.zeros_like(staged), False

    def synchronize(self):
        if not self.done:
            self.block.copy_(self.staged)
        self.done = True


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("seed", range(4))
def test_staging_sends_one_block_a_batch_and_waits_before_it_reuses_memory(tmp_path, seed, prefetch):
    for data, options in random_cases(seed, tmp_path, ["vector", "nested"], prefetch=prefetch):
        link = LateLink()
        staging = Staging(rs.Sampler(data, 3, **options)._core, link)
        batches = [staging.sample() for _ in range(10)]
        assert [copy.done for copy in link.copies] == [True] * 7 + [False] * 3
        assert link.allocations == 3 or options.get("sequence_length") == "episode" or options["order"] in ORDERS[1:3]
        for copy in link.copies:
            copy.synchronize()
        assert [plain(batch) for batch in batches] == take(rs.Sampler(data, 3, **options), 10), options


def test_staging_passes_on_an_empty_source_and_an_empty_field():
    buffer, link = rs.ReplayBuffer(9, NUMBERS, NUMBERS, extras={"none": ((0,), "float32")}), LateLink()
    staging = Staging(rs.Sampler(buffer, 2)._core, link)
    with pytest.raises(rs.NothingToSample):
        staging.sample()
    play(buffer, 5, 1, extras={"none": []})
    batch = staging.sample()
    link.copies[0].synchronize()
    assert batch["obs"].tolist() == [5, 5] and batch["none"].shape == (2, 0)


def test_any_other_torch_device_gets_the_tensors():
    assert {values.device.type for values in rs.Sampler(buffer_of(3), 2, device="meta").sample().values()} == {"meta"}


@needs_gpu
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_cuda_batches_are_right_while_the_gpu_is_busy(tmp_path, seed, prefetch):
    work = torch.rand(2048, 2048, device="cuda")
    for data, options in random_cases(seed, tmp_path, ["vector", "agents", "image"], prefetch=prefetch):
        sampler, copies = rs.Sampler(data, 16, device="cuda", **options), []
        for _ in range(12):
            batch = sampler.sample()
            work = (work @ work).tanh()
            assert all(values.is_cuda for values in batch.values())
            copies.append({key: values.clone() for key, values in batch.items()})
        assert [plain(batch) for batch in copies] == take(rs.Sampler(data, 16, **options), 12)


class PromptLink(LateLink):
    def send(self, staged):
        block, event = super().send(staged)
        event.synchronize()
        return block, event


def staged(source, device, **options):
    """What draws batches through staging buffers: a GPU's own sampler, or its like on the CPU."""
    sampler = rs.Sampler(source, 64, device=device, **options)
    return sampler.sample if device == "cuda" else Staging(sampler._core, PromptLink()).sample


@pytest.mark.parametrize("device", DEVICES)
def test_one_tensor_may_change_while_autograd_needs_another(device):
    batch = staged(buffer_of(9), device, dtypes={"obs": "float32"})()
    weight = torch.ones((), device=device, requires_grad=True)
    loss = (weight * batch["obs"]).sum()
    batch["reward"] *= 0.1
    loss.backward()
    assert weight.grad == batch["obs"].sum()


@pytest.mark.parametrize("device", DEVICES)
def test_threads_that_share_a_sampler_get_whole_batches(device):
    draw = staged(buffer_of(90, 90), device, fields=["obs", "next_obs"], seed=0)
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: plain(draw()), range(400)))
    expected = take(rs.Sampler(buffer_of(90, 90), 64, fields=["obs", "next_obs"], seed=0), 400)
    assert sorted(map(str, batches)) == sorted(map(str, expected))


@pytest.mark.parametrize("device", DEVICES)
def test_another_default_device_changes_nothing(tmp_path, device):
    data = rs.save(buffer_of(9), tmp_path / "data")
    with torch.device("meta" if device == "cpu" else device):
        batches = [staged(data, device, seed=0)(), rs.Sampler(data, 64, device=device, resident=True, seed=0).sample()]
    assert [plain(batch) for batch in batches] == take(rs.Sampler(data, 64, seed=0), 1) * 2


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("device", DEVICES)
@linux_only
def test_a_forked_worker_hears_what_to_do(device):
    draw = staged(buffer_of(9), device)
    with pytest.raises(RuntimeError, match="Use prefetch= in place of workers"):
        next(
            iter(
                torch.utils.data.DataLoader(
                    [0], num_workers=1, collate_fn=lambda _: draw(), multiprocessing_context="fork"
                )
            )
        )
