"""Ctrl-C or an error, at any moment, leaves a usable collector and true data."""

import functools
import itertools
import threading
import time

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from helpers.systems import ctrl_c, interrupt_at
from helpers.toy_envs import Count, check_episodes, children, slow_env, varied_env
from rollstore.collection.workers.fork import forking


class Interrupted(gym.vector.VectorWrapper):
    """Ctrl-C arrives just after the envs have stepped, as it does with a native env."""

    def __init__(self, env, at):
        super().__init__(env)
        self.left = at

    def step(self, actions):
        result = super().step(actions)
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt
        return result


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize("at", range(1, 8))
def test_inside_a_vector_envs_step(tmp_path, mode, at):
    env = Interrupted(gym.vector.SyncVectorEnv([Count, lambda: Count(2)], autoreset_mode=mode), at)
    with rs.Collector(env, None, tmp_path / "data", seed=0) as collector:
        with pytest.raises(KeyboardInterrupt):
            collector.collect(steps=40)
        assert collector.collect(steps=10).steps == 10
    check_episodes(rs.Dataset(tmp_path / "data"))


def interrupt(seconds, call):
    """Calls it again and again, until Ctrl-C comes after so many seconds."""
    timer = threading.Timer(seconds, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            call()


@pytest.mark.parametrize(("workers", "times"), [(0, 60), (2, 6)])
@pytest.mark.parametrize("into", ["dataset", "buffer"])
def test_at_any_moment_of_a_collector(tmp_path, capfd, workers, times, into):
    before, env = children(), varied_env()
    buffer = rs.ReplayBuffer(10**6, env.observation_space, env.action_space, num_envs=4)
    target = buffer if into == "buffer" else tmp_path / "data"
    with rs.Collector(varied_env, None, target, num_envs=4, workers=workers, seed=0) as collector:
        for delay in np.random.default_rng(0).uniform(0, 0.01, times):
            interrupt(delay, lambda: collector.collect(steps=7))
            assert collector.collect(steps=5).steps == 5
    check_episodes(buffer if into == "buffer" else rs.Dataset(target))
    assert "Traceback" not in capfd.readouterr().err and children() <= before


@pytest.mark.parametrize(("method", "steps"), [("collect", 2), ("collect", 5), ("rollout", 2)])
def test_at_every_point_of_a_call(tmp_path, method, steps):
    with rs.Collector(lambda: Count(2), None, tmp_path / "data", num_envs=2, seed=0) as collector:
        call = functools.partial(getattr(collector, method), steps=steps)
        for point in itertools.count():
            call()
            collector.reset()
            if not interrupt_at(point, call):
                break
    assert point > 30
    check_episodes(rs.Dataset(tmp_path / "data"))


class Failing(Count):
    """Raises once, after `left_to_failure` more steps."""

    left_to_failure = None

    def step(self, action):
        if self.left_to_failure is not None:
            self.left_to_failure -= 1
            if self.left_to_failure < 0:
                self.left_to_failure = None
                raise ConnectionError("the simulator failed")
        return super().step(action)


def test_at_every_point_of_the_clean_up_after_an_error(tmp_path):
    with rs.Collector(lambda: Failing(2), None, tmp_path / "data", num_envs=2, seed=0) as collector:

        def call():
            with pytest.raises(ConnectionError):
                collector.collect(steps=20)

        for point in itertools.count():
            collector.set_attr("left_to_failure", 2)
            was_interrupted = interrupt_at(point, call)
            collector.set_attr("left_to_failure", None)
            assert collector.collect(steps=5).steps == 5
            if not was_interrupted:
                break
    assert point > 30
    check_episodes(rs.Dataset(tmp_path / "data"))


@pytest.mark.parametrize(("workers", "stride"), [(0, 1), (1, 7)])
def test_at_every_point_of_start_and_stop(tmp_path, workers, stride):
    before = children()
    with rs.Collector(lambda: slow_env(length=2), None, tmp_path / "data", workers=workers, seed=0) as collector:

        def call():
            collector.start()
            collector.stop()

        for point in itertools.count(0, stride):
            was_interrupted = interrupt_at(point, call)
            collector.stop()
            assert collector.collect(steps=3).steps == 3
            if not was_interrupted:
                break
    assert point > 30 and children() <= before
    check_episodes(rs.Dataset(tmp_path / "data"))


def test_while_workers_are_replaced(tmp_path):
    before = children()
    with forking() as can_fork:
        stride = 37 if can_fork else 601  # Each point starts four workers.
    with rs.Collector(lambda: Failing(2), None, tmp_path / "data", workers=2, seed=0) as collector:
        for point in itertools.count(0, stride):
            collector.call("__setattr__", "left_to_failure", 2)
            with pytest.raises(rs.WorkerError):
                collector.collect(steps=20)
            was_interrupted = interrupt_at(point, lambda: collector.collect(steps=4))
            assert collector.collect(steps=5).steps == 5
            if not was_interrupted:
                break
    data = rs.Dataset(tmp_path / "data")
    assert point > 100 and children() <= before and len(data) == collector.totals.steps
    check_episodes(data)
