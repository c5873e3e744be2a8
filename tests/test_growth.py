"""Time and memory grow only with what was asked for. Each test counts something, or has a very wide margin."""

import gc
import json
import tempfile
import time
import tracemalloc

import numpy as np
import psutil
from gymnasium import spaces

import rollstore as rs
from helpers.toy_envs import Count

TWO = spaces.Discrete(2)


def one_long_episode(path, n):
    obs = np.arange(n + 1, dtype="f4")
    steps = {"obs": obs[:-1], "action": obs[1:], "reward": np.ones(n), "next_obs": obs[1:]}
    return rs.convert(steps | {"terminated": obs[1:] == n}, path, progress=False)


def cpu_seconds(call):
    began = time.process_time()
    call()
    return time.process_time() - began


def test_metadata_does_not_grow_with_the_number_of_merges(tmp_path):
    data, sizes = rs.collect(Count, None, tmp_path / "0", steps=3, progress=False), []
    for number in range(1, 12):
        data = rs.save([data.select([0]), data.select([0])], tmp_path / f"{number:02}")
        sizes.append(len(json.dumps(data.metadata, default=str)))
    assert sizes[-1] == sizes[2]


def test_appending_maps_no_earlier_segment(tmp_path):
    for _ in range(30):
        with rs.DatasetWriter(tmp_path / "data", TWO, TWO, append=True) as writer:
            writer.add(0, 0, 1.0, 1, True, False)
            assert sum(str(tmp_path) in mapping.path for mapping in psutil.Process().memory_maps()) <= 2
    assert len(rs.Dataset(tmp_path / "data")) == 30


def test_returns_to_go_cost_an_episodes_length_only_once(tmp_path):
    n = 1_000_000
    sampler = rs.Sampler(one_long_episode(tmp_path / "data", n), 256, fields=["obs", "return_to_go"], device=None)
    batch = sampler.sample()
    assert np.array_equal(batch["return_to_go"], n - batch["obs"])
    assert cpu_seconds(lambda: [sampler.sample() for _ in range(50)]) < 3  # Summing for each window takes 30 s.


def test_slices_across_many_episodes_are_set_up_in_one_sweep(tmp_path):
    obs = np.arange(200_001, dtype="f4")
    steps = {"obs": obs[:-1], "action": obs[1:], "reward": obs[1:], "next_obs": obs[1:], "terminated": obs[1:] > 0}
    data = rs.convert(steps, tmp_path / "data", progress=False)
    assert cpu_seconds(lambda: rs.Sampler(data, 1, sequence_length=50_000, boundary="cross").sample()) < 10


def test_frames_shrink_as_well_with_thousands_of_envs(tmp_path):
    sizes, space = [], spaces.Box(0, 255, (64, 64), np.uint8)
    for envs in (64, 2560):
        obs = np.random.default_rng(0).integers(256, size=(envs, 64, 64), dtype=np.uint8)
        with rs.DatasetWriter(tmp_path / str(envs), space, TWO, num_envs=envs, compress=True) as writer:
            for t in range(24):
                next_obs = obs.copy()
                next_obs[:, t] = t
                zeros = np.zeros(envs, int)
                writer.add(obs, zeros, zeros, next_obs, zeros + t == 23, zeros > 0)
                obs = next_obs
        assert np.array_equal(rs.Dataset(tmp_path / str(envs)).episode(envs - 1)["next_obs"][-1], obs[-1])
        sizes.append(sum(file.stat().st_size for file in (tmp_path / str(envs)).iterdir()) / envs)
    assert sizes[1] < 1.5 * sizes[0] < 24 * 64 * 64 * 0.6


def test_a_sampler_needs_no_temporary_folder(monkeypatch):
    buffer = rs.ReplayBuffer(10, TWO, TWO)
    buffer.add(0, 0, 1.0, 1, True, False)
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    assert rs.Sampler(buffer, 1).sample()["reward"].tolist() == [1]


def test_a_collector_stays_the_same_size_and_still_has_every_episode(tmp_path):
    def env():
        return Count(1, on_step=lambda env: {"frame": np.ones(10_000, np.uint8)})

    with rs.Collector(env, None, tmp_path / "data", info=True, num_envs=4) as collector:
        collector.collect(steps=100)
        tracemalloc.start()
        for _ in range(20):
            collector.collect(steps=100)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 5e6
        assert len(collector.totals.episodes["return"]) == 2100


def test_keep_episodes_keeps_the_newest_and_counts_all():
    with rs.Collector(lambda: Count(lambda tag: 1 + tag, by_seed=False), None, keep_episodes=3) as collector:
        for _ in range(10):
            collector.collect(episodes=1)
        totals = collector.totals
    assert totals.episodes["length"].tolist() == [8, 9, 10] and totals.steps == 55
    assert "10 episodes" in str(totals) and "mean 5.5" in str(totals)
