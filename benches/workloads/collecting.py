"""Running a policy in Gymnasium's envs and storing every step."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch

import rollstore as rs
from benches import peers
from benches.bare import Alone, Bare, Guarded
from benches.halves import Halves
from benches.harness import OURS, Bench, Contender, expect, seconds
from benches.results import Role
from benches.rollout import Collected, Job, Loop, check_replay, rate
from benches.tables import count

NUM_ENVS = 64
_CAPACITY = 10**6  # as SB3's
_ALONE = "the policy and envs alone"
_CORES = {0: "1 process", 2: "2 processes"}  # for each number of workers


def run(bench: Bench) -> None:
    torch.set_num_threads(1)  # a second thread slows a network this small, for everyone
    num_envs = bench.size(NUM_ENVS, quick=4)
    # The calls come first, while no peer has started a thread.
    _whole_calls(bench, Job("HalfCheetah-v5", num_envs, bench.scratch))
    for env_id, envs in (("Pendulum-v1", 1), ("Pendulum-v1", 8), ("HalfCheetah-v5", 8)):
        _between_gradient_steps(bench, Job(env_id, envs, bench.scratch))
    _between_gradient_steps(bench, Job("Pendulum-v1", 1, bench.scratch, has_own_module=True))
    # Short episodes, so that those who write an episode at its end do so within the rounds.
    _steady(bench, Job("HalfCheetah-v5", num_envs, bench.scratch, time_limit=100), "collect, slow envs")
    _steady(bench, Job("Pendulum-v1", num_envs, bench.scratch), "collect")
    _steady(bench, Job("CartPole-v1", num_envs, bench.scratch), "step")
    _steady(bench, Job("ALE/Pong-v5", 4, bench.scratch, time_limit=200), "step")


class _Setup(NamedTuple):
    """How our collector runs in one row."""

    workers: int
    into: str


def _steady(bench: Bench, job: Job, peers_job: str) -> None:
    """Rows with workers beside everyone, and rows without beside those who use one process."""
    setups = [_Setup(2, "dataset")]
    if not job.is_random:
        setups += [_Setup(2, "buffer"), _Setup(0, "dataset"), _Setup(0, "buffer")]
    names = {
        own: f"{job.env_id}, {job.num_envs} envs, {own.workers or 'no'} workers, into a {own.into}" for own in setups
    }
    names = {setup: name for setup, name in names.items() if bench.wants(name)}
    if not names:
        return
    with bench.attempt(job.env_id), ExitStack() as loops:

        def enter(name: str, loop: Loop, role: Role, config: str) -> Contender:
            loops.enter_context(closing(loop))
            return Contender(name, rate(bench, loop, job.num_envs, length=0.4), role, config)

        # Whatever forks comes first, so that it inherits none of our files and pipes.
        contenders, parallel = [], set()
        for name, loop in peers.build(bench, peers_job, lambda: job):
            with bench.attempt(f"{name} ({loop.config})", "peer"):
                contenders.append(enter(name, loop, "peer", loop.config))
                parallel |= {loop.config} if loop.is_parallel else set()
        if not job.is_random:
            for workers in {setup.workers for setup in names}:
                alone = Halves(Alone, job) if workers else Alone(job)
                contenders.append(enter("bare envs", Bare(job, workers or 1), "limit", _CORES[workers]))
                contenders.append(enter(_ALONE, alone, "reference", _CORES[workers]))
        targets = {setup: _target(job, setup) for setup in names}
        ours = {}
        for setup, target in targets.items():
            options: dict[str, Any] = {"num_envs": job.num_envs, "workers": setup.workers, "seed": 0}
            ours[setup] = Collected(rs.Collector(job.make_env, job.policy, target, **options))
            contenders.append(enter(OURS, ours[setup], "ours", names[setup]))

        figures = bench.alternate(contenders, rounds=11)
        loops.close()
        for setup, name in names.items():
            stored = targets[setup]
            if setup.into == "dataset":
                stored = rs.Dataset(stored)
            may_have_wrapped = setup.into == "buffer" and ours[setup].taken > 0.9 * _CAPACITY
            expect(may_have_wrapped or len(stored) == ours[setup].taken, "every step to be stored")
            check_replay(job, stored)
            rivals = [each for each in figures if each.role == "peer"]
            if not setup.workers:
                rivals = [each for each in rivals if each.config not in parallel]
            own = [each for each in figures if each.config in (name, _CORES[setup.workers])]
            bench.report(name, "steps/s", rivals + own)


def _target(job: Job, setup: _Setup) -> Any:
    if setup.into == "dataset":
        return job.folder / f"{job.env_id.replace('/', '-')}-{setup.workers}"
    return _buffer(job)


def _buffer(job: Job) -> rs.ReplayBuffer:
    with job.make_env() as env:
        return rs.ReplayBuffer(_CAPACITY, env.observation_space, env.action_space, num_envs=job.num_envs)


def _between_gradient_steps(bench: Bench, job: Job) -> None:
    name = f"{job.env_id}, collect(steps={job.num_envs}) into a buffer"
    if job.has_own_module:
        name += ", with a module class of one's own"
    if not bench.wants(name):
        return
    with bench.attempt(name):
        buffer = _buffer(job)
        with rs.Collector(job.make_env, job.policy, buffer, seed=0) as collector:

            def enter(name: str, loop: Loop, role: Role) -> Contender:
                return Contender(name, bench.timed(lambda: loop.collect(job.num_envs), length=0.03), role, loop.config)

            contenders = [enter(OURS, Collected(collector), "ours"), enter(_ALONE, Alone(job), "limit")]
            contenders.append(enter("a flat loop with our guarantees", Guarded(job), "reference"))
            contenders += [enter(*peer, "peer") for peer in peers.build(bench, "collect one step", lambda: job)]
            figures = bench.alternate(contenders, rounds=41)
        check_replay(job, buffer)
        bench.report(name, "µs", figures)


def _whole_calls(bench: Bench, job: Job) -> None:
    """`rs.collect` from start to end. A process with other threads cannot fork, and starts new interpreters."""
    paths = (job.folder / f"call-{number}" for number in itertools.count())

    def row(name: str, steps: int, rounds: int) -> None:
        def call() -> float:
            path = next(paths)
            options: dict[str, Any] = {"num_envs": job.num_envs, "workers": 2, "seed": 0, "progress": False}
            taken = seconds(lambda: rs.collect(job.env_id, job.policy, path, steps=steps, **options))
            expect(len(rs.Dataset(path)) == steps, f"exactly {steps} steps")
            return taken

        if bench.wants(name):
            bench.report(name, "s", bench.alternate([Contender(OURS, call, "ours")], rounds=rounds))

    start_up = f"start-up: rs.collect of one step in each {job.env_id}, 2 workers"
    row(start_up, job.num_envs, 3)
    row(f"whole call: rs.collect of {count(1000 * job.num_envs)} steps of {job.env_id}", 1000 * job.num_envs, 1)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(int)
        row(f"{start_up}, from a process with threads", job.num_envs, 1)
