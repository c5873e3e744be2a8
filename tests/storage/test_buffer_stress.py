"""Samplers against writers that lap them and are killed at random moments."""

import multiprocessing
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import rollstore as rs
from helpers.stamped import EPISODE, WRITER, check, length_of, make, running, stamps_in, write

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

FIELDS = ["obs", "action", "reward", "next_obs", "terminated", "timestep", "episode_id"]
PLANS = [
    {},
    {"order": "epoch", "frame_stack": 4},
    {"order": rs.Prioritized(), "n_step": 3, "frame_stack": 3},
    {"order": rs.Prioritized(), "sequence_length": 5, "boundary": "cross"},
    {"sequence_length": 4, "boundary": "inside", "prefetch": 2},
    {"sequence_length": 6, "boundary": "cross", "frame_stack": 2},
    {"order": "blocks", "sequence_length": 4, "boundary": "pad", "n_step": 2},
    {"sequence_length": "episode"},
    {"fields": [*FIELDS, "init_obs", "return_to_go", "next_action"]},
]


class Readers:
    def __init__(self, buffer):
        self.buffer, self.episode_ids, self.writers = buffer, {}, set()
        common = {"gamma": 1, "fields": FIELDS, "device": None, "seed": 0}
        self.samplers = [rs.Sampler(buffer, 24, **common | plan) for plan in PLANS]

    def read(self):
        for sampler, plan in zip(self.samplers, PLANS, strict=True):
            batch = sampler.sample(timeout=60)
            check(batch, plan.get("n_step", 1), plan.get("frame_stack", 1))
            real = batch["action"] > 0
            for episode, id in zip((batch["action"][real] // EPISODE).tolist(), batch["episode_id"][real], strict=True):
                assert self.episode_ids.setdefault(episode, id) == id
            self.writers |= set((batch["action"][real] // WRITER).tolist())
            if "weight" in batch:
                assert ((batch["weight"] > 0) & (batch["weight"] <= 1)).all()
                sampler.update_priorities(batch["step_id"], np.arange(1, 25))
        table = self.buffer.episodes
        assert (table["return"] == table["length"]).all() and (np.diff(table["id"]) > 0).all()


@pytest.mark.parametrize("in_file", [False, True])
def test_no_row_is_torn_or_spliced_while_writers_are_killed(tmp_path, in_file):
    buffer, rng = make(lane=48, envs=2, path=tmp_path / "ring" if in_file else None), np.random.default_rng(in_file)
    readers, seats = Readers(buffer), [ExitStack(), ExitStack()]
    with seats[0], seats[1]:
        for writer in range(1, 31):
            env = writer - 1 if writer < 3 else int(rng.integers(2))
            seats[env].close()
            process = seats[env].enter_context(running(write, buffer.handle([env]), writer))
            while writer not in readers.writers:
                assert process.is_alive()
                readers.read()
            for _ in range(rng.integers(3)):
                readers.read()
    readers.read()
    assert len(set(readers.episode_ids.values())) == len(readers.episode_ids)
    assert len(buffer) == buffer.episodes["length"].sum()
    check(rs.save(buffer, tmp_path / "data")[:])


def read_in_child(buffer):
    readers = Readers(buffer)
    for _ in range(20):
        readers.read()


def test_threads_write_and_read_at_once_beside_a_reading_process():
    buffer, errors = make(lane=48, envs=3), []

    def guarded(function, *arguments):
        try:
            function(*arguments)
        except BaseException as error:
            errors.append(error)

    jobs = [(write, buffer.handle([env]), env + 1, 600) for env in range(3)] + [(read_in_child, buffer)] * 2
    threads, interval = [threading.Thread(target=guarded, args=job) for job in jobs], sys.getswitchinterval()
    with running(read_in_child, buffer) as process:
        sys.setswitchinterval(2e-4)
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            sys.setswitchinterval(interval)
        process.join(120)
        assert errors == [] and process.exitcode == 0
    assert (buffer.episodes["id"] % 3 == buffer.episodes["env"]).all()


def clear_often(buffer):
    never = multiprocessing.Event()
    while not never.wait(0.002):
        buffer.clear()


def test_another_process_may_clear_at_any_moment():
    buffer = make(lane=48)
    readers = Readers(buffer)
    with running(write, buffer.handle([0]), 1), running(clear_often, buffer):
        for _ in range(30):
            readers.read()


def test_episodes_and_saved_copies_are_whole_while_the_buffer_is_lapped(tmp_path):
    buffer = make(lane=1500, envs=2)
    with running(write, buffer.handle([0]), 1), running(write, buffer.handle([1]), 2):
        readers = Readers(buffer)
        while len(buffer) < 2000:
            readers.read()
        for number in range(4):
            for position in (0, 1, -1):
                episode = buffer.episode(position)
                check(episode)
                assert (np.diff(episode["action"]) == 1).all() and episode["return"] == episode["length"]
            data = rs.save(buffer, tmp_path / str(number))
            if len(data):
                check(data[:])
            table = data.episodes
            firsts = stamps_in(data[np.cumsum(table["length"]) - table["length"]]["obs"]) if len(data) else table["id"]
            assert ((table["start"] == "reset") == (firsts % EPISODE == 0)).all()
            assert ((table["end"] == "terminated") == (firsts % EPISODE + table["length"] == length_of(firsts))).all()
            assert (table["env"] == firsts // WRITER - 1).all()
