"""Every wait has an end, and a child never acts as its parent."""

import itertools
import pickle
import time

import psutil
import pytest
import torch

import rollstore as rs
from helpers.interpreter import run_script
from helpers.systems import WINDOWS
from helpers.toy_envs import Count, children, is_gone, slow_env, wait_until


def new_buffer():
    return rs.ReplayBuffer(10_000, Count.observation_space, Count().action_space, num_envs=2)


@pytest.mark.parametrize("limit", [{"warmup": 10**6}, {"samples_per_insert": 1e-3, "warmup": 1}])
def test_a_samplers_timeout_holds_under_a_rate_limit(limit):
    buffer = new_buffer()
    with rs.Collector(lambda: slow_env(0.01), None, buffer) as collector:
        collector.start(**limit)
        sampler = rs.Sampler(buffer, 256)
        with pytest.raises(TimeoutError):
            for _ in range(3):
                sampler.sample(timeout=0.2)


def test_a_worker_that_is_stopped_between_calls_is_found_hung():
    before = children()
    with rs.Collector(Count, None, workers=1, step_timeout=1) as collector:
        collector.collect(steps=10)
        (worker,) = children() - before
        psutil.Process(worker).suspend()
        with pytest.raises(rs.WorkerError, match="timed out"):
            collector.collect(steps=10)
        assert is_gone(worker) and collector.collect(steps=10).steps == 10


@pytest.mark.parametrize(("workers", "limit"), [(1, {}), (0, {"samples_per_insert": 8, "warmup": 100})])
def test_dataloader_workers_read_a_buffer_that_background_actors_fill(workers, limit):
    buffer = new_buffer()
    with rs.Collector(Count, None, buffer, workers=workers) as collector:
        collector.start(**limit)
        wait_until(lambda: len(buffer) >= 100)
        loader = torch.utils.data.DataLoader(rs.Sampler(buffer, 32), batch_size=None, num_workers=1, timeout=30)
        assert len(list(itertools.islice(loader, 50))) == 50
        assert collector.stop().steps >= 100


def test_a_new_interpreter_runs_nothing_from_the_working_folder_and_needs_no_stdout(tmp_path):
    (tmp_path / "work").mkdir()
    for name in ("json", "pickle", "numpy"):
        (tmp_path / "work" / f"{name}.py").write_text("raise SystemExit('it was run')")
    run_script(
        tmp_path,
        """
        import os, sys, threading, time, rollstore as rs
        os.chdir("work")
        sys.stdout = None
        assert len(rs.collect("CartPole-v1", None, "forked", steps=10, workers=1)) == 10
        threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
        assert len(rs.collect("CartPole-v1", None, "spawned", steps=10, workers=1)) == 10
        """,
    )


@pytest.mark.parametrize("kind", [ValueError, KeyError, OSError, RuntimeError])
def test_a_workers_error_can_be_pickled(kind):
    def fail(env):
        raise kind("no luck")

    with pytest.raises(rs.WorkerError) as caught:
        rs.evaluate(lambda: Count(on_step=fail), None, episodes=1, workers=1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, rs.WorkerError) and str(copy) == str(caught.value)
    assert isinstance(copy, kind) == isinstance(caught.value, kind)


def test_a_closed_collector_gives_everything_back():
    def held():
        process = psutil.Process()
        return process.num_handles() if WINDOWS else process.num_fds(), process.num_threads(), children()

    def use(workers):
        with rs.Collector(Count, None, new_buffer(), workers=workers) as collector:
            collector.collect(steps=10)
            collector.start()
            time.sleep(0.02)

    use(2)
    before = held()
    for workers in (0, 1, 2):
        use(workers)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 10)
