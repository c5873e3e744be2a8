"""A collector's step waits once for the device, whatever its options, and keeps to torch's rules there."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers import simulators as sims
from rollstore.policies import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Env(sims.Clocks):
    """It never waits itself. `more` adds to its info."""

    autoreset_mode = "same_step"

    def __init__(self, device, dtype=torch.float32, space=sims.STATE, actions=sims.PUSH, more=lambda env: {}):
        super().__init__(6, device, space)
        self.single_action_space, self.dtype, self.more = actions, dtype, more

    def reset(self, seed=None):
        self.restart(self.numbers >= 0)
        return self.state().to(self.dtype), self.more(self)

    def step(self, action):
        reward, terminated, truncated = self.tick()
        final = self.state().to(self.dtype)
        self.restart(terminated | truncated)
        return self.state().to(self.dtype), reward, terminated, truncated, {"final_obs": final} | self.more(self)


def legal(env):
    return (env.time[:, None] + env.numbers[:3]) % 3 > 0


class Masking(Env):
    action_masks = legal


class Listing(Env):
    def step(self, action):
        *results, info = super().step(action)
        return *results, {"final_obs": list(info["final_obs"])}


class Remembering(rs.Policy):
    def initial_state(self, n):
        return torch.zeros(n)

    def act(self, obs, state, context):
        state = state.to(obs.device, non_blocking=True) + 1
        return obs[:, 1:] * 0, state, {"age": state}


def costs(env):
    return {"cost": env.time * 0.5, "final_info": {"cost": env.time + 1.0, "_cost": env.time == 0}}


def facts(env):
    return {"time": env.time, "half": env.time.bfloat16(), "log": {"mean": env.time.float().mean()}}


def halve(fields):
    return fields | {"reward": fields["reward"] / 2} if "reward" in fields else fields


def zeros(obs):
    return obs.new_zeros((len(obs), 2), dtype=torch.float32)


THREE = spaces.Discrete(3)
DEPTH = spaces.Box(0, 999, (3,), np.uint16)
CASES = {
    "plain": (Env, zeros, {}),
    "random": (Env, None, {}),
    "gaussian": (Env, zeros, {"noise": GaussianNoise()}),
    "correlated": (Env, zeros, {"noise": OrnsteinUhlenbeckNoise()}),
    "greedy": (Env, zeros, {"noise": EpsilonGreedy(0.5)}),
    "stacks": (Env, zeros, {"frame_stack": 3}),
    "state": (Env, Remembering(), {}),
    "hooks": (Env, zeros, {"preprocess": halve, "on_step": lambda fields, infos: None}),
    "costs": (lambda device: Env(device, more=costs), zeros, {"exclude": ["cost"]}),
    "infos": (lambda device: Env(device, more=facts), zeros, {"info": ["time", "half"], "exclude": ["info"]}),
    "all infos": (lambda device: Env(device, more=facts), zeros, {"info": True, "exclude": ["info"]}),
    "mask method": (lambda device: Masking(device, actions=THREE), None, {"action_mask": True}),
    "mask in info": (
        lambda device: Env(device, actions=THREE, more=lambda env: {"action_mask": legal(env)}),
        None,
        {"action_mask": True},
    ),
    "cast": (lambda device: Env(device, torch.float64), zeros, {}),
    "list": (Listing, zeros, {}),
    "uint16": (
        lambda device: Env(device, torch.uint16, DEPTH, DEPTH),
        lambda obs: obs[:, -1],
        {"frame_stack": 2, "noise": EpsilonGreedy(0.5)},
    ),
    "partial resets": (lambda device: sims.Mani(6, device), zeros, {}),
}


@contextlib.contextmanager
def real_waits():
    """Yields a list, which afterwards has an entry for each call that waited for the GPU."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.fixture(params=["fake", pytest.param("cuda", marks=needs_gpu)])
def counting(request):
    if request.param == "cuda":
        return real_waits
    copies = request.getfixturevalue("copies")

    @contextlib.contextmanager
    def fake_waits():
        copies.clear()
        waits = []
        yield waits
        waits += copies

    return fake_waits


def collector_for(case, device):
    make, policy, options = CASES[case]
    env = make(device)
    buffer = rs.ReplayBuffer(600, env.single_observation_space, env.single_action_space, num_envs=6, device=device)
    return rs.Collector(env, policy, buffer, arrays="torch", seed=0, **options), buffer


@pytest.mark.parametrize("case", CASES)
def test_a_step_waits_once(counting, case):
    with collector_for(case, "cuda")[0] as collector:
        collector.collect(steps=6 * 5)
        with counting() as waits:
            collector.collect(steps=6 * 10)
            collector.rollout(10)
    assert len(waits) == 20, waits


def test_thousands_of_ended_episodes_add_no_wait(counting):
    with rs.Collector(sims.Isaac(4096, "cuda"), None, arrays="torch") as collector:
        collector.collect(steps=4096)
        with counting() as waits:
            for _ in range(10):
                collector.collect(steps=4096)
    assert len(waits) == 10, waits


@pytest.mark.parametrize("case", CASES)
def test_a_device_gives_the_hosts_steps_also_after_inference_mode(device, case):
    results = []
    for place in (device, "cpu"):
        with collector_for(case, place)[0] as collector:
            with torch.inference_mode(place == device):
                collector.collect(steps=6 * 5 + 1)
            collector.collect(steps=5)
            results.append((collector.rollout(9), collector.totals.episodes))
    (ours, our_episodes), (usual, episodes) = results
    assert ours.keys() == usual.keys()
    for key, values in usual.items():
        np.testing.assert_allclose(ours[key].cpu().numpy(), values.numpy(), atol=1e-6, err_msg=key)
    np.testing.assert_equal(our_episodes, episodes)


def test_a_final_observation_that_cannot_be_cast_raises_and_another_envs_does_not(device):
    def run(is_odd):
        def more(env):
            return {"final_obs": env.state() + 0.5 * is_odd(env.time)[:, None]}

        env = Env(device, space=spaces.Box(0, 99, (3,), np.int64), more=more)
        return rs.Collector(env, zeros, arrays="torch").collect(steps=24)

    assert run(lambda time: time > 0).steps == 24
    with pytest.raises(ValueError, match="obs: expected int64 values"):
        run(lambda time: time == 0)


def test_a_hook_may_change_a_flag_in_place(device):
    def end_all(fields):
        if "reward" in fields:
            fields["truncated"].fill_(True)
        return fields

    stats = rs.Collector(sims.Mani(6, device), zeros, arrays="torch", preprocess=end_all).collect(steps=18)
    assert stats.episodes["length"].tolist() == [1] * 18


@needs_gpu
def test_a_real_gpu_is_waited_for_once_in_a_step_and_never_for_a_batch():
    collector, buffer = collector_for("gaussian", "cuda")
    with collector:
        rollout = collector.rollout(20)
        with real_waits() as in_steps:
            collector.collect(steps=6 * 10)
    sampler = rs.Sampler(buffer, 16, n_step=3, gamma=0.9, device="cuda")
    sampler.sample()
    with real_waits() as in_samples:
        sampler.sample()
    batches = iter(rs.minibatches(rollout, 16))
    next(batches)
    with real_waits() as in_minibatches:
        next(batches)
    assert (len(in_steps), in_samples, in_minibatches) == (10, [], []), in_steps
