"""What the user changes reaches every env and worker, and every kind of module can be sent."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollstore as rs
from helpers.toy_envs import Count, wait_until, zeros
from rollstore.collection.workers.pickling import dumps
from rollstore.policies import EpsilonGreedy


class Scale:
    factor = 1.0

    def __call__(self, fields):
        return {"reward": fields["reward"] * self.factor} if "reward" in fields else {}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_changed_hook(workers):
    hook = Scale()
    with rs.Collector(Count, zeros, num_envs=2, workers=workers, preprocess=hook) as collector:
        assert collector.collect(episodes=2).episodes["return"].tolist() == [6, 6]
        hook.factor = 10.0
        assert collector.collect(episodes=2).episodes["return"].tolist() == [60, 60]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_changed_noise_reaches_background_actors_by_itself(workers):
    choices, noise = spaces.Discrete(100), EpsilonGreedy(0.0)
    buffer = rs.ReplayBuffer(1000, Count.observation_space, choices)
    policy = lambda obs: np.zeros(len(obs), int)  # noqa: E731
    with rs.Collector(lambda: Count(actions=choices), policy, buffer, workers=workers, noise=noise) as collector:
        collector.start()
        sampler = rs.Sampler(buffer, 64)
        assert not sampler.sample(timeout=30)["action"].any()
        noise.epsilon = 1.0
        wait_until(lambda: sampler.sample(timeout=30)["action"].any(), 20)


def test_an_env_object_is_copied_for_each_env_of_a_buffer():
    env = gym.make("Pendulum-v1")
    buffer = rs.ReplayBuffer(800, env.observation_space, env.action_space, num_envs=8)
    with rs.Collector(env, None, buffer) as collector:
        collector.collect(steps=400)
    assert collector.num_envs == 8 and len(buffer) == 400 and len(set(buffer.episodes["env"])) == 8


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Tanh())


def exported():
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(network(), (torch.zeros(2, 3),), dynamic_shapes=(batch,)).module()


MODULES = {
    "exported": exported,
    "traced by fx": lambda: torch.fx.symbolic_trace(network()),
    "spectral norm": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 1)), nn.Tanh()),
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 1)), nn.Tanh()),
    **({"script": lambda: torch.jit.script(network())} if hasattr(torch.jit, "script") else {}),
}


@pytest.mark.parametrize("kind", MODULES)
def test_a_module_acts_in_a_worker_as_it_does_here(tmp_path, kind):
    module = MODULES[kind]()
    here, there = (
        rs.collect("Pendulum-v1", module, tmp_path / str(workers), steps=6, workers=workers, seed=0, progress=False)
        for workers in (0, 1)
    )
    assert here["action"].any()
    np.testing.assert_allclose(here["action"], there["action"], atol=1e-6)


def test_weights_that_share_a_storage_are_sent_once():
    flat = torch.zeros(100_000)
    assert len(dumps(list(flat.split(1000)))) < 1.2 * flat.nbytes
