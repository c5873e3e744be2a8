"""Seeds, saved states and prefetching all give the same batches, and nothing changes a batch later."""

import gc
import io
import json
import multiprocessing
import pickle
import random
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.counting import buffer_of, long_buffer, plain, play, seen, take
from helpers.systems import linux_only

PLANS = [
    {},
    {"order": "epoch"},
    {"order": "blocks", "sequence_length": 3, "boundary": "cross"},
    {"order": rs.Prioritized(), "n_step": 2, "gamma": 0.9, "frame_stack": 2},
    {"sequence_length": "episode"},
]
each_plan = pytest.mark.parametrize("options", PLANS, ids=range(len(PLANS)))


def make(source, options, **more):
    return rs.Sampler(source, 8, **{"device": None, "seed": 7} | options | more)


@each_plan
def test_the_seed_alone_decides(either, options):
    source = either(buffer_of(9, 4, 20))
    expected, sampler = take(make(source, options), 10), make(either(buffer_of(9, 4, 20)), options, device="cpu")
    for batch in expected:
        np.random.random(), torch.rand(1), random.random()
        states = np.random.get_state()[1:3], torch.get_rng_state()
        assert plain(sampler.sample()) == batch
        np.testing.assert_equal(np.random.get_state()[1:3], states[0])
        assert torch.equal(torch.get_rng_state(), states[1])
    assert take(make(source, options, seed=8), 10) != expected
    assert take(make(source, options, seed=None), 10) != take(make(source, options, seed=None), 10)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_plan
@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_saved_state_goes_on_with_the_same_batches(either, options, prefetch):
    source = either(buffer_of(9, 4, 20, capacity=30))
    sampler = make(source, options, seed=None, prefetch=prefetch)
    for _ in range(6):
        batch = sampler.sample()
        if "weight" in batch:
            sampler.update_priorities(batch["step_id"], batch["action"] + 0.5)
            sampler.beta += 0.1
    state, copy = sampler.state_dict(), pickle.loads(ForkingPickler.dumps(sampler))
    expected = take(sampler, 10)
    assert take(copy, 10) == expected
    for restored, stored in [(sampler, through_torch(state)), (make(source, options), json.loads(json.dumps(state)))]:
        restored.load_state_dict(stored)
        assert take(restored, 10) == expected


def test_a_bad_state_is_refused_and_changes_nothing():
    source, options = buffer_of(5), {"order": rs.Prioritized()}
    sampler, other = make(source, options), make(source, options, seed=1)
    other.update_priorities(other.sample()["step_id"], np.full(8, 9))
    before, state = sampler.state_dict(), other.state_dict()
    for bad in [
        {},
        None,
        make(source, {}).state_dict(),
        make(long_buffer(50), options).state_dict(),
        state | {"version": 2},
        state | {"position": {"batches": -1}},
        state | {"stream": state["stream"] | {"workers": 0}},
        state | {"priorities": []},
    ]:
        with pytest.raises(ValueError, match=r"state|step_id"):
            sampler.load_state_dict(bad)
        assert sampler.state_dict() == before


@each_plan
def test_prefetching_gives_the_same_batches(either, options):
    source = either(buffer_of(9, 4, 20))
    expected = take(make(source, options), 30)
    assert take(make(source, options, prefetch=1), 30) == take(make(source, options, prefetch=5), 30) == expected


def test_prefetching_forgets_what_was_cleared():
    buffer = buffer_of(5)
    sampler = make(buffer, {}, prefetch=4)
    take(sampler, 3)
    buffer.clear()
    play(buffer, 100, 1)
    assert set(seen([sampler.sample()])) == {100}


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("options", PLANS[:3], ids=range(3))
@linux_only
def test_prefetching_survives_a_fork(either, options):
    source, context = either(buffer_of(9, 4, 20)), multiprocessing.get_context("fork")
    expected, sampler = take(make(source, options), 12), make(source, options, prefetch=2)
    assert take(sampler, 2) == expected[:2]
    child = context.Process(target=lambda: sys.exit(take(sampler, 10) != expected[2:]), daemon=True)
    child.start()
    assert take(sampler, 10) == expected[2:]
    child.join(60)
    assert child.exitcode == 0


def test_threads_share_a_pass_without_overlap(either):
    sampler, batches = make(either(long_buffer(4000)), {"order": "epoch"}, prefetch=2), []
    threads = [threading.Thread(target=lambda: batches.extend([sampler.sample() for _ in range(125)])) for _ in "1234"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen(batches)) == list(range(4000))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_batch_owns_its_memory(either, device, prefetch):
    buffer = buffer_of(20, capacity=21)
    source = either(buffer)
    sampler = make(source, {}, device=device, prefetch=prefetch)
    whole, part, spoiled = sampler.sample(), sampler.sample()["next_obs"][2:], sampler.sample()
    before, actions = (plain(whole), part.tolist()), spoiled["action"].tolist()
    spoiled["obs"][:] = -1
    assert spoiled["action"].tolist() == actions and source.episode(0)["obs"].tolist() == list(range(20))
    play(buffer, 100, 20)
    take(sampler, 50)
    del sampler, source, buffer
    gc.collect(0)
    take(make(buffer_of(20, first=500), {}), 50)
    assert (plain(whole), part.tolist()) == before


def test_numpy_batches_never_import_torch(tmp_path):
    program = """
import pickle, sys, gymnasium, rollstore as rs
from multiprocessing.reduction import ForkingPickler
buffer = rs.ReplayBuffer(9, gymnasium.spaces.Discrete(9), gymnasium.spaces.Discrete(9))
buffer.add(0, 0, 1, 1, True, False)
for source in (buffer, rs.save(buffer, sys.argv[1])):
    assert len(list(rs.Sampler(source, 2, order="epoch", device=None, prefetch=1))) == 1
    sampler = pickle.loads(ForkingPickler.dumps(rs.Sampler(source, 2, order=rs.Prioritized(), device=None)))
    sampler.update_priorities(sampler.sample()["step_id"], [1, 2])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "data"], check=True)
