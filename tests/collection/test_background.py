"""Actors that fill a buffer while the learner samples."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import rollstore as rs
from helpers.toy_envs import Count, check_episodes, children, is_gone, slow_env, varied, wait_until, zeros

both = pytest.mark.parametrize("workers", [0, 2])


def buffer(num_envs=4):
    return rs.ReplayBuffer(200_000, Count.observation_space, Count().action_space, num_envs=num_envs)


@both
def test_start_sample_stop_and_go_on(workers):
    into, before = buffer(), children()
    with rs.Collector(slow_env, None, into, workers=workers) as collector:
        collector.collect(steps=10)
        for _ in range(2):
            collector.start()
            with pytest.raises(RuntimeError, match="background"):
                collector.collect(steps=1)
            batch = rs.Sampler(into, 64, device=None, dtypes={"obs": "float64", "next_obs": "float64"}).sample(
                timeout=30
            )
            assert np.array_equal(batch["next_obs"], batch["obs"] + [0, 1])
            wait_until(lambda: collector.stats().steps > 100)
            stats = collector.stop()
            assert stats.steps == collector.stats().steps > 100 and len(stats.episodes["id"])
            assert len(into) == collector.totals.steps
        collector.collect(episodes=0)
        ids = collector.totals.episodes["id"]
    assert len(set(ids)) == len(ids) == len(into.episodes["id"])
    check_episodes(into, varied)
    assert children() <= before


@both
def test_weights_arrive_whole_and_only_when_sent(workers):
    weights, into = np.zeros(200_000), buffer()

    def policy(obs):
        return zeros(obs) + (weights[0] if weights[0] == weights[-1] == weights[99_999] else -1)

    with rs.Collector(slow_env, policy, into, workers=workers) as collector:
        collector.start()
        for version in range(1, 33):
            weights[:100_000] = version / 32
            time.sleep(0.005)
            weights[100_000:] = version / 32
            collector.update_policy(policy)
        weights[:] = -1
        sampler = rs.Sampler(into, 256, device=None)
        wait_until(lambda: sampler.sample(timeout=30)["action"].max() == 1)
    for i in range(len(into.episodes["id"])):
        actions = into.episode(i)["action"].ravel()
        assert actions.min() >= 0 and (np.diff(actions) >= 0).all()


@both
@pytest.mark.parametrize("env", [Count, slow_env], ids=["fast actors", "slow actors"])
def test_the_ratio_holds_either_side_back(workers, env):
    into = buffer()
    with rs.Collector(env, None, into, workers=workers) as collector:
        sampler = rs.Sampler(into, 32, device=None)
        collector.start(samples_per_insert=8, warmup=100)
        for _ in range(100):
            sampler.sample()
        time.sleep(0.2)
        assert 496 <= collector.stop().steps <= 540


@both
def test_the_ratio_gives_way_to_a_sampler_that_needs_more(workers):
    into = buffer()
    with rs.Collector(lambda: Count(100), None, into, workers=workers) as collector:
        collector.start(samples_per_insert=1000, warmup=1)
        assert rs.Sampler(into, 2, sequence_length=50, device=None).sample(timeout=60)["obs"].shape == (2, 50, 2)


@both
def test_an_actors_error_reaches_the_learner(workers):
    into, before = buffer(), children()

    def env():
        return Count(on_step=lambda env: {"x": 1 / (50 - env.steps)})

    with rs.Collector(env, None, into, workers=workers) as collector:
        sampler = rs.Sampler(into, 32, device=None)
        collector.start(samples_per_insert=1, warmup=10)
        with pytest.raises(Exception, match="division by zero"):
            for _ in range(1000):
                sampler.sample()
        with pytest.raises(Exception, match="division by zero"):
            collector.stats()
    assert children() <= before
    assert sampler.sample()["obs"].shape == (32, 2)


def test_an_error_that_nobody_asked_about_is_raised_by_stop(tmp_path):
    def fail(env):
        (tmp_path / "failed").touch()
        raise ValueError("overheated")

    with rs.Collector(lambda: Count(on_step=fail), None, workers=1) as collector:
        collector.start()
        wait_until((tmp_path / "failed").exists)
        with pytest.raises(ValueError, match="overheated"):
            collector.stop()


LEARNER = """
import time, rollstore as rs
from helpers import toy_envs
collector = rs.Collector(toy_envs.slow_env, None, workers=2)
collector.start()
print(flush=True)
time.sleep(100)
"""


def test_actors_end_when_the_learner_dies(tmp_path):
    options = {"env": {**os.environ, "TMPDIR": str(tmp_path)}, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LEARNER], **options) as learner:
        learner.stdout.readline()
        actors = [child.pid for child in psutil.Process(learner.pid).children()]
        learner.kill()
    assert len(actors) == 2
    wait_until(lambda: all(map(is_gone, actors)))
    assert not list(tmp_path.iterdir())


def test_actors_fill_a_new_dataset_unattended(tmp_path):
    with rs.Collector(slow_env, None, tmp_path / "data", workers=2) as collector:
        collector.start()
        wait_until(lambda: set(rs.Dataset(tmp_path / "data").episodes["env"]) == {0, 1})
    assert len(rs.Dataset(tmp_path / "data")) == collector.totals.steps
