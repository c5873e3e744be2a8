"""What the user changes reaches every env and worker, and every kind of module can be sent."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollstore as rs
from helpers.interpreter import run_script
from helpers.optional import need
from helpers.toy_envs import Count, wait_until, zeros
from rollstore.collection.workers.mirror import Mirror, Original
from rollstore.collection.workers.pickling import Loader, dumps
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


class Bonus:
    """As RND: a network that the learner trains, a scale that it sets, and a count that only the hook moves."""

    def __init__(self):
        self.network, self.offsets, self.scale, self.count = nn.Linear(1, 1), np.zeros(2), 1.0, 0

    def __call__(self, fields):
        if "reward" in fields:
            self.count += 1
            value = self.network.bias.item() + self.offsets[1] + 100 * self.scale
            return {"count": np.array([self.count]), "bonus": np.array([value])}


def test_a_hook_keeps_its_own_state_while_the_learner_changes_the_rest():
    def run(workers):
        hook, seen = Bonus(), []
        changes = [
            lambda: hook.network.bias.data.fill_(1),
            lambda: hook.offsets.fill(10),
            lambda: setattr(hook, "scale", 2.0),
            lambda: setattr(hook, "offsets", np.full(3, 20.0)),
            lambda: hook.network.double(),
            lambda: hook.network.bias.data.fill_(3),
            lambda: None,
        ]
        with rs.Collector(Count, zeros, workers=workers, preprocess=hook) as collector:
            for change in changes:
                change()
                batch = collector.rollout(2)
                seen += zip(batch["count"].flatten().tolist(), batch["bonus"].flatten().tolist(), strict=True)
        return seen

    assert run(1) == run(0)
    assert run(0)[-1] == (14, 223)


@pytest.mark.parametrize("typed", [True, False])
def test_a_jax_key_gives_new_draws_in_each_worker_and_after_each_update(typed):
    jax = need("jax")

    class Agent(rs.Policy):
        def __init__(self):
            self.key, self.weight = jax.random.key(0) if typed else jax.random.PRNGKey(0), 0.0

        def act(self, obs, state, context):
            self.key, key = jax.random.split(self.key)
            return zeros(obs), None, {"draw": np.asarray(jax.random.uniform(key, (len(obs),)))}

    agent, draws = Agent(), []
    with rs.Collector(Count, agent, workers=2) as collector:
        for round in range(4):
            draws += collector.rollout(3)["draw"].flatten().tolist()
            agent.weight += 1
            if round > 0:
                collector.update_policy(Agent())
    assert len(set(draws)) == 24


def test_a_policy_and_a_hook_that_share_an_object_still_do_after_an_update():
    class Agent(rs.Policy):
        def __init__(self):
            self.seen, self.gain = [0], 1

        def act(self, obs, state, context):
            return zeros(obs), None, {"seen": np.array([self.seen[0] * self.gain])}

        def watch(self, fields, infos):
            self.seen[0] += 1

    agent = Agent()
    with rs.Collector(Count, agent, workers=1, on_step=agent.watch) as collector:
        assert collector.rollout(2)["seen"].flatten().tolist() == [0, 1]
        agent.gain = 10
        assert collector.rollout(2)["seen"].flatten().tolist() == [20, 30]


SCRIPT = """
import sys, time, numpy as np, rollstore as rs
from helpers.toy_envs import Count, wait_until
level = np.zeros(1)

class Agent(rs.Policy):
    def act(self, obs, state, context):
        return np.full((len(obs), 1), level[0]), None, None

buffer = rs.ReplayBuffer(20, Count.observation_space, Count().action_space)
sampler, agent = rs.Sampler(buffer, 8, device=None), Agent()
with rs.Collector(Count, agent, buffer, workers=int(sys.argv[1])) as collector:
    collector.start()
    for value in (0.25, 0.5):
        level = np.full(1, value)
        collector.update_policy(agent)
        wait_until(lambda: (sampler.sample(timeout=30)["action"] == value).all())
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_global_that_a_scripts_class_reads_reaches_background_actors(tmp_path, workers):
    assert run_script(tmp_path, SCRIPT + "print('done')", workers) == "done\n"


@pytest.mark.parametrize("seed", range(20))
def test_a_mirror_that_skips_updates_ends_up_as_the_original(seed):
    rng = np.random.default_rng(seed)
    holder = Scale()
    holder.items, holder.named, holder.pair, holder.opaque = [np.zeros(2)], {"a": 0.0}, (np.zeros(1), [1]), bytearray(1)

    def places():
        return [vars(holder), holder.named, *(item for item in holder.items if isinstance(item, dict))]

    def value():
        options = [rng.random(), rng.random(rng.integers(1, 3)), {"x": rng.random(2)}, holder.pair, holder.items[0]]
        return options[rng.integers(len(options))]

    changes = [
        lambda: places()[rng.integers(len(places()))].update({f"k{rng.integers(3)}": holder.pair[0].copy()}),
        lambda: holder.named.update({f"k{rng.integers(3)}": value()}),
        lambda: holder.named.pop(f"k{rng.integers(3)}", None),
        lambda: holder.items.append(value()),
        lambda: holder.items[0].fill(rng.random()),
        lambda: holder.pair[0].fill(rng.random()),
        lambda: holder.pair[1].append(2),
        lambda: holder.opaque.append(3),
        lambda: setattr(holder, "pair", (rng.random(1), [1])),
    ]
    original, mirror, loader = Original(), Mirror(), Loader(None)
    for _ in range(60):
        changes[rng.integers(len(changes))]()
        sent = original.update({"hook": holder})
        if sent is not None:
            mirror.post(sent[0], [buffer.copy() for buffer in sent[1]])
        if rng.random() < 0.2:
            mirror.catch_up(loader)
            assert repr(vars(mirror.settings["hook"])) == repr(vars(holder))


def test_updates_that_wait_take_the_room_of_a_few():
    original, mirror, hook = Original(), Mirror(), Bonus()
    for step in range(1, 50):
        hook.network.bias.data.fill_(step)
        hook.offsets = np.full(2, step)
        mirror.post(*original.update({"hook": hook}))
    assert len(mirror.backlog) == 2
