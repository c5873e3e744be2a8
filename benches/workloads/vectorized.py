"""What storing costs over envs that are vectorised in native code."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import envpool
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv

import rollstore as rs
from benches.harness import OURS, Bench, Contender, expect
from benches.peers.gymnasium import Stepped
from benches.results import Role
from benches.rollout import Collected, Loop, policy_for, rate

_UNSTORED = "our collector, not storing"


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    for env_id in ("HalfCheetah-v5", "Pendulum-v1"):
        count = bench.size(256, quick=8)
        make = functools.partial(envpool.make, env_id, env_type="gymnasium", num_envs=count, seed=0)
        _compare(bench, f"EnvPool {env_id}, {count} envs", make, random=False)
    count = bench.size(16, quick=2)
    _compare(bench, f"ALE's vector Pong, {count} envs", lambda: AtariVectorEnv("pong", count), random=True)


def _compare(bench: Bench, name: str, make: Callable[[], Any], *, random: bool) -> None:
    if not bench.wants(f"{name}, into a buffer", f"{name}, into a dataset"):
        return
    with bench.attempt(name), ExitStack() as loops:
        envs = make()
        spaces = envs.single_observation_space, envs.single_action_space
        policy = policy_for(*spaces)
        capacity = 10**4 if random else 10**5
        buffer = rs.ReplayBuffer(capacity, *spaces, num_envs=envs.num_envs)
        path = bench.scratch / name

        def enter(name: str, loop: Loop, role: Role, config: str = "") -> Contender:
            loops.enter_context(closing(loop))
            # Each call of a collector ends with a sync, which shorter rounds would count again and again.
            return Contender(name, rate(bench, loop, envs.num_envs, length=1.0), role, config)

        def collected(into: Any) -> Collected:
            return Collected(rs.Collector(make(), policy, into, seed=0))

        written, buffered = collected(path), collected(buffer)
        buffered.collect(bench.size(capacity, quick=envs.num_envs))  # its first lap pays for the memory
        contenders = [
            enter("a plain loop", Stepped(envs, policy), "limit"),
            enter(_UNSTORED, collected(None), "reference"),
            enter(OURS, buffered, "ours", "buffer"),
            enter(OURS, written, "ours", "dataset"),
        ]
        figures = bench.alternate(contenders, rounds=9)
        loops.close()
        data = rs.Dataset(path)
        expect(len(data) == written.taken, "every step to be stored")
        for into, source in (("buffer", buffer), ("dataset", data)):
            episode = source.episode(0)
            expect(np.array_equal(episode["obs"][1:], episode["next_obs"][:-1]), "steps that follow each other")
            if not random:
                chosen = policy(torch.tensor(episode["obs"], dtype=torch.float32)).detach()
                expect(np.allclose(episode["action"], chosen.numpy(), atol=1e-5), "the policy's actions")
            bench.report(f"{name}, into a {into}", "steps/s", figures, config=into)
