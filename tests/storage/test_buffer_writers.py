"""Handles, and who may write an env."""

import gc
import multiprocessing
import os
import pickle
import signal
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest

import rollstore as rs
from helpers.stamped import EPISODE, WRITER, add, check, holding, make, running, write
from helpers.systems import METHODS, linux_only

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

# The first stamp of an episode of 13 steps.
LONG = 12 * EPISODE


@pytest.fixture(params=["memory", "file"])
def buffer(request, tmp_path):
    return make(envs=3, path=tmp_path / "ring" if request.param == "file" else None)


def table(buffer, *keys):
    return list(zip(*(buffer.episodes[key].tolist() for key in keys), strict=True))


def count_and_write(buffer, handle):
    assert len(rs.Sampler(buffer, 99, order="epoch", device=None).sample()["action"]) == 2
    write(handle, 1, episodes=4)


@pytest.mark.parametrize("method", METHODS)
def test_another_process_reads_and_writes(buffer, method):
    add(buffer, LONG, LONG, envs=[0, 1])
    with running(count_and_write, buffer, buffer.handle([2]), method=method) as process:
        process.join(120)
        assert process.exitcode == 0
    assert table(buffer, "env", "length") == [(0, 1), (1, 1), (2, 1), (2, 2), (2, 3), (2, 4)]
    check(rs.Sampler(buffer, 99, device=None).sample())


def test_a_second_live_writer_raises_and_stores_nothing(buffer):
    with holding(buffer.handle([1]), LONG):
        for second in (buffer, buffer.handle([0, 1, 2])):
            with pytest.raises(RuntimeError, match=r"env 1 .* live writer"):
                add(second, LONG, LONG, LONG)
        assert len(buffer) == 1
        # The refused calls kept no claim on the other envs.
        add(buffer.handle([0, 2]), LONG, LONG)
        assert len(buffer) == 3


def test_a_successor_starts_a_new_episode_after_a_kill(buffer):
    with holding(buffer.handle([0]), LONG, LONG + 1):
        pass
    successor = buffer.handle([0])
    add(successor, LONG + 2)
    assert table(buffer, "length", "end") == [(2, "cut"), (1, "cut")]
    batch = rs.Sampler(buffer, 9, order="epoch", fields=["return_to_go"], device=None).sample()
    assert sorted(batch["return_to_go"].tolist()) == [1, 2]


def test_closing_or_dropping_a_writer_frees_its_envs(buffer):
    first, second = buffer.handle([0]), pickle.loads(pickle.dumps(buffer.handle([0])))
    with first:
        add(first, LONG)
        with pytest.raises(RuntimeError, match="live writer"):
            add(second, LONG + 1)
    add(second, LONG + 1)
    del second
    gc.collect(0)
    add(first, LONG + 2)
    assert table(buffer, "length") == [(1,), (1,), (1,)]


@linux_only
def test_a_forked_child_can_neither_write_nor_end_its_parents_episode(buffer):
    handle = buffer.handle([0])

    def child():
        with pytest.raises(RuntimeError, match="live writer"):
            add(handle, LONG + 1)
        handle.cut()
        handle.close()

    add(handle, LONG)
    with running(child) as process:
        process.join(60)
        assert process.exitcode == 0
    with pytest.raises(RuntimeError, match="live writer"):
        add(buffer.handle([0]), LONG)
    with pytest.raises(rs.NothingToSample):
        rs.Sampler(buffer, 1, sequence_length="episode", device=None).sample()
    add(handle, LONG + 1)
    assert table(buffer, "length") == [(2,)]


@linux_only
def test_a_forked_child_does_not_keep_a_dead_parents_claim(buffer):
    ours, theirs = multiprocessing.Pipe()

    def parent():
        add(buffer, LONG, envs=[0])
        if os.fork() == 0:
            theirs.send(os.getpid())
        time.sleep(120)
        os._exit(0)

    with running(parent):
        orphan = ours.recv()
    try:
        add(buffer, WRITER, envs=[0])
        assert len(buffer) == 2
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_stopped_writer_blocks_nobody(buffer):
    sampler = rs.Sampler(buffer, 64, sequence_length=2, boundary="cross", device=None)
    with running(write, buffer.handle([0]), 1) as process:
        sampler.sample(timeout=60)
        psutil.Process(process.pid).suspend()
        write(buffer.handle([1]), 2, episodes=50)
        batch = sampler.sample()
    check(batch)
    assert 2 in batch["action"] // WRITER


def test_a_handle_keeps_to_its_envs(buffer):
    handle = buffer.handle([2, 0])
    add(handle, LONG, WRITER + LONG)
    add(handle, LONG + 1, envs=[2])
    assert handle.envs == (2, 0) and sorted(table(buffer, "env", "length")) == [(0, 1), (2, 2)]
    for call in (lambda: add(handle, LONG, envs=[1]), lambda: handle.cut([1]), lambda: add(handle, 0, 0, envs=[0, 0])):
        with pytest.raises(ValueError, match="envs"):
            call()
    for envs in ([], [3], [-1], [0, 0], np.array([0.5])):
        with pytest.raises((ValueError, TypeError), match="envs"):
            buffer.handle(envs)
    assert len(buffer) == 3


def test_a_policy_in_a_worker_sees_the_buffer_that_it_holds():
    env = gym.make("CartPole-v1")
    buffer = rs.ReplayBuffer(99, env.observation_space, env.action_space)

    def policy(obs):
        return np.full(len(obs), len(buffer) % 2)

    with rs.Collector("CartPole-v1", policy, buffer, workers=1, seed=0) as collector:
        collector.collect(steps=3)
        collector.collect(steps=3)
    assert buffer.episode(0)["action"].tolist() == [0, 1] * 3
