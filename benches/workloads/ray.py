"""Collecting through Ray beside the local engine, and what one learner takes in."""

import functools
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import ray
import torch
from ale_py.vector_env import AtariVectorEnv

import rollstore as rs
from benches.harness import OURS, Bench, expect
from benches.machine import MB
from benches.results import Figure
from benches.rollout import Job, policy_for

_LOCAL = "the local engine"
_ROWS = {"shared": "a shared filesystem", "streamed": "streamed to the driver"}


def run(bench: Bench) -> None:
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        raise RuntimeError("Ray is run only in a network namespace with nothing but loopback")
    os.environ["HOME"] = str(bench.scratch)  # Ray keeps a token there, which every cluster of this process needs
    torch.set_num_threads(1)
    job = Job("HalfCheetah-v5", bench.size(64, quick=4), bench.scratch)
    names = {how: f"{job.env_id}, {job.num_envs} envs, 2 workers, {text}" for how, text in _ROWS.items()}
    steady = _Steady(job)
    rounds = bench.size(5, quick=1) * bench.wants(*names.values())
    local: list[float] = []
    figures = [Figure(OURS, [], "ours", how) for how in _ROWS]
    for _ in range(rounds):
        # An idle cluster would slow the local engine, so each round starts one of its own.
        local.append(steady.rate(engine="local"))
        with _cluster():
            for figure in figures:
                figure.values.append(steady.through_ray(figure.config))
        figures.reverse()
    for how, name in names.items() if rounds else ():
        beside = [*figures, Figure(_LOCAL, local, "reference")]
        bench.report(name, "steps/s", beside, config=how)
    if rounds:
        shared, streamed = (float(np.median(steady.driver_shares[how])) / 2 for how in _ROWS)
        bench.note(
            f"Each worker takes {shared:.1%} of a core on the driver with a shared filesystem, and {streamed:.1%} when "
            "it streams. That includes its part of what Ray itself takes there."
        )
    if bench.wants("one learner"):
        with _cluster():
            _learner(bench)


@contextmanager
def _cluster() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # the paths of its sockets must be short
        ray.init(
            address="local",
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=1 << 30,
            logging_level=logging.WARNING,
            _temp_dir=folder,
        )
        try:
            yield
        finally:
            ray.shutdown()


def _streaming(on: bool = True) -> Any:
    return mock.patch.dict(os.environ, ROLLSTORE_RAY_STREAM=str(int(on)))


class _Clocked(torch.nn.Module):
    """A policy that now and then writes down the time and how many actions it has chosen."""

    def __init__(self, policy: torch.nn.Module, folder: Path) -> None:
        super().__init__()
        self.policy, self.folder = policy, folder
        self.tally = [0, 0]  # calls and actions; a module's own attributes are slow to set

    def forward(self, obs: torch.Tensor) -> Any:
        if self.tally[0] == 0:
            self._wait_for_the_other_worker()
        if self.tally[0] % 20 == 0:
            with open(self.folder / str(os.getpid()), "a") as log:
                log.write(f"{time.monotonic()} {self.tally[1]}\n")
        self.tally[0] += 1
        self.tally[1] += len(obs)
        return self.policy(obs)

    def _wait_for_the_other_worker(self) -> None:
        """Workers start seconds apart, and a short run could end in one before it begins in the other."""
        (self.folder / str(os.getpid())).touch()
        deadline = time.monotonic() + 30
        while len(list(self.folder.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)


class _Steady:
    """The rate of `rs.collect` while both workers are stepping. Every run must give the same dataset."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.runs = itertools.count()
        self.first: Any = None
        self.driver_shares: dict[str, list[float]] = {how: [] for how in _ROWS}

    def through_ray(self, how: str) -> float:
        with _streaming(how == "streamed"):
            wall, cpu = time.perf_counter(), time.process_time()
            rate = self.rate(engine="ray")
        self.driver_shares[how].append((time.process_time() - cpu) / (time.perf_counter() - wall))
        return rate

    def rate(self, **engine: Any) -> float:
        job = self.job
        logs = job.folder / f"run-{next(self.runs)}"
        logs.mkdir()
        path = logs.with_suffix(".data")
        # Short episodes, so that there is something to commit and to send all along.
        options: Any = engine | {"num_envs": job.num_envs, "env_kwargs": {"max_episode_steps": 250}, "progress": False}
        policy = _Clocked(job.policy, logs)
        data = rs.collect(job.env_id, policy, path, steps=1250 * job.num_envs, workers=2, seed=0, **options)
        self.first = data["next_obs"] if self.first is None else self.first
        expect(np.array_equal(data["next_obs"], self.first), "the same dataset from each engine")

        clocks = [np.loadtxt(log, ndmin=2).T for log in logs.iterdir()]
        start, end = max(times[0] for times, _ in clocks), min(times[-1] for times, _ in clocks)
        expect(len(clocks) == 2 and start < end, "two workers that step at the same time")
        start += (end - start) / 10
        return float(sum(np.ptp(np.interp([start, end], *clock)) for clock in clocks) / (end - start))


class _Instant(gym.vector.VectorEnv[Any, Any, Any]):
    """Another vector env's spaces without its work, so that the learner's side is what limits the rate."""

    metadata: dict[str, Any] = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, observation_space: Any, action_space: Any, num_envs: int) -> None:
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = gym.vector.utils.batch_space(observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(action_space, num_envs)
        self.num_envs, self.obs, self.time = num_envs, self.observation_space.sample(), 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.time = 0
        return self.obs, {}

    def step(self, actions: Any) -> Any:
        self.time = (self.time + 1) % 1001
        flags = np.zeros(self.num_envs, bool)
        return self.obs, np.zeros(self.num_envs), flags, flags | (self.time == 1000), {}


def _learner(bench: Bench, envs: int = 16) -> None:
    """What one background actor costs the learner's process, with real envs and with envs that take no time."""
    real: dict[str, Any] = {
        "HalfCheetah-v5": lambda: gym.make_vec("HalfCheetah-v5", envs, "sync"),
        "Pong": lambda: AtariVectorEnv("pong", envs, stack_num=1, num_threads=1),
    }
    for name, make in real.items():
        spaces = (made := make()).single_observation_space, made.single_action_space
        size = sum(np.asarray(space.sample()).nbytes for space in spaces) + 10
        rate, share = _intake(bench, make, policy_for(*spaces), spaces, envs)
        instant, busy = _intake(bench, functools.partial(_Instant, *spaces, envs), None, spaces, envs)
        most = [steps / cores for steps, cores in zip(instant, busy, strict=True)]
        for what, unit, values in (
            (f"from an actor with {envs} envs", "steps/s", rate),
            ("its CPU time for that actor", "% of a core", [100 * cores for cores in share]),
            ("from an actor whose envs take no time", "steps/s", instant),
            ("the same in bytes", "MB/s", [steps * size / MB for steps in instant]),
            ("the same for each second of its own CPU time", "steps/s", most),
        ):
            bench.report(f"one learner, {name}: {what}", unit, [Figure(OURS, values, "ours")])


def _intake(bench: Bench, make: Any, policy: Any, spaces: Any, envs: int) -> tuple[list[float], list[float]]:
    """For each round, the steps a second that reach the buffer, and the share of a core that this process took."""
    buffer = rs.ReplayBuffer(20_000, *spaces, num_envs=envs)
    with rs.Collector(make, policy, buffer, workers=1, engine="ray", seed=0) as collector:
        collector.start()
        while not len(buffer):
            time.sleep(0.1)
            collector.stats()
        readings = []
        for _ in range(bench.size(6, quick=2)):
            time.sleep(bench.size(2, quick=1))
            readings.append((time.perf_counter(), time.process_time(), collector.stats().steps))
        expect(len(buffer) >= min(readings[-1][2], 19_000), "the steps to be in the buffer")
    wall, cpu, steps = np.diff(readings, axis=0).T
    return (steps / wall).tolist(), (cpu / wall).tolist()
