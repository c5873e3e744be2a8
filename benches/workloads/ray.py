"""Collecting through Ray beside the local engine, and what each worker costs the driver."""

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
from rollstore.collection.ray_engine import desk, driver

import rollstore as rs
from benches import machine
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.machine import MB
from benches.results import Figure, Target
from benches.rollout import Job
from benches.tables import number
from rollstore.storage import replica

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
        bench.report(name, "steps/s", beside, Target(0.9, (_LOCAL,)), config=how)
    costs = []
    if bench.wants("driver's CPU time", "driver's wall time"):
        with _cluster():
            costs = _driver_costs(bench)
    if costs and rounds:
        report, piece, megabyte = (cost / 1e3 for cost in costs)
        written = float(np.median(local)) / 2 * steady.step_bytes / MB
        shared = report / driver.REPORT_SECONDS
        streamed = shared + piece / driver.SEND_SECONDS + megabyte * written
        bench.note(
            f"A worker reports every {driver.REPORT_SECONDS:g} s, so with a shared filesystem the driver fills one "
            f"core at about {number(1 / shared)} workers. A streaming worker also sends a piece every "
            f"{driver.SEND_SECONDS:g} s, and {number(written)} MB a second of {job.env_id}: about "
            f"{number(1 / streamed)} workers, if the driver's disk and network take {number(written / streamed)} MB/s. "
            "Both numbers are worked out from these costs; no cluster of that size was run."
        )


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
        if self.tally[0] % 20 == 0:
            with open(self.folder / str(os.getpid()), "a") as log:
                log.write(f"{time.monotonic()} {self.tally[1]}\n")
        self.tally[0] += 1
        self.tally[1] += len(obs)
        return self.policy(obs)


class _Steady:
    """The rate of `rs.collect` while both workers are stepping. Every run must give the same dataset."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.runs = itertools.count()
        self.first: Any = None
        self.step_bytes = 0.0

    def through_ray(self, how: str) -> float:
        with _streaming(how == "streamed"):
            return self.rate(engine="ray")

    def rate(self, **engine: Any) -> float:
        job = self.job
        logs = job.folder / f"run-{next(self.runs)}"
        logs.mkdir()
        path = logs.with_suffix(".data")
        # Short episodes, so that there is something to commit and to send all along.
        options: Any = engine | {"num_envs": job.num_envs, "env_kwargs": {"max_episode_steps": 250}, "progress": False}
        policy = _Clocked(job.policy, logs)
        data = rs.collect(job.env_id, policy, path, steps=1250 * job.num_envs, workers=2, seed=0, **options)
        self.step_bytes = machine.size_of(path) / len(data)
        self.first = data["next_obs"] if self.first is None else self.first
        expect(np.array_equal(data["next_obs"], self.first), "the same dataset from each engine")

        clocks = [np.loadtxt(log, ndmin=2).T for log in logs.iterdir()]
        start, end = max(times[0] for times, _ in clocks), min(times[-1] for times, _ in clocks)
        expect(len(clocks) == 2 and start < end, "two workers that step at the same time")
        start += (end - start) / 10
        return float(sum(np.ptp(np.interp([start, end], *clock)) for clock in clocks) / (end - start))


class _Still(gym.Env[Any, Any]):
    """Gives the driver work at no cost to the worker: one observation of `size` bytes, at a steady pace."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size: int) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (size,), np.uint8)
        self.obs = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.left = 20
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(0.001)
        self.left -= 1
        return self.obs, 0.0, False, not self.left, {}


def _driver_costs(bench: Bench) -> list[float]:
    """Report, and return, the CPU milliseconds for a progress report, a small piece and a megabyte."""
    paths = (bench.scratch / f"cost-{number}" for number in itertools.count())

    def cost(name: str, owner: type, method: str, size: int, *, per_megabyte: bool = False, **pace: float) -> float:
        """The CPU time of the driver and its relay actor for each call of the method, after the first quarter."""
        original, readings = getattr(owner, method), []
        relay = functools.cache(_relay)

        def counted(self: Any, first: Any, *rest: Any) -> Any:
            used = sum(relay().cpu_times()[:2]) + time.process_time()
            readings.append((used, first.size / MB if per_megabyte else 1))
            return original(self, first, *rest)

        make = functools.partial(_Still, size)
        with mock.patch.object(owner, method, counted), mock.patch.multiple(driver, **pace):  # type: ignore[call-overload]
            steps = bench.size(4000, quick=1000)
            rs.collect(make, None, next(paths), steps=steps, workers=2, engine="ray", progress=False)
        used, amounts = zip(*readings[len(readings) // 4 :], strict=True)
        each = 1e3 * (used[-1] - used[0]) / sum(amounts[:-1])
        bench.report(f"driver's CPU time for {name}", "ms", [Figure(OURS, [each], "ours")])
        return float(each)

    report = cost("a progress report", desk.Desk, "report", 8, REPORT_SECONDS=0.005)
    with _streaming():
        append = replica.Receiver, "append"
        piece = cost("a small piece of a segment", *append, 2000, SEND_SECONDS=0.1, PIECE_BYTES=32 << 10)
        megabyte = cost("a megabyte in large pieces", *append, 100_000, per_megabyte=True, SEND_SECONDS=0.5)

    shares = itertools.count(100)
    begin = Contender(
        OURS, lambda: 1e3 * seconds(lambda: replica.Receiver(bench.scratch / "cost-0", next(shares))), "ours"
    )
    bench.report("driver's wall time to begin a segment", "ms", bench.alternate([begin]))
    return [report, piece, megabyte]


def _relay() -> psutil.Process:
    children = psutil.Process().children(recursive=True)
    relays = [child for child in children if child.name().startswith("ray::Mailbox") and child.status() != "zombie"]
    return max(relays, key=psutil.Process.create_time)
