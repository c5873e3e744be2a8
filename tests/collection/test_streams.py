"""No two envs, workers or calls share a random stream, and a copy of an env is the env that was passed."""

import random
import secrets
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count

GENERATORS = {
    "NumPy's global": lambda: np.random.random,
    "Python's global": lambda: random.random,
    "torch's global": lambda: lambda: torch.rand(()).item(),
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).random,
    "Random": lambda: (lambda own: lambda: own.random())(random.Random(0)),
    "torch.Generator": lambda: (lambda own: lambda: torch.rand((), generator=own).item())(torch.Generator()),
}


class Drawing(Count):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.draw(), *rest


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("owner", ["env", "policy", "hook"])
def test_workers_and_calls_draw_different_numbers(kind, owner):
    draw, weight = GENERATORS[kind](), np.zeros(1)

    def policy(obs):
        return [[(draw() if owner == "policy" else 0) + 0 * weight[0]] for _ in obs]

    def hook(fields):
        if "reward" in fields and owner != "env":
            return {"reward": fields["action"][:, 0] if owner == "policy" else [draw() for _ in fields["reward"]]}

    returns = []
    with rs.Collector(
        Drawing(draw) if owner == "env" else Count, policy, num_envs=4, workers=2, preprocess=hook
    ) as run:
        for _ in range(2):
            returns += run.collect(episodes=4).episodes["return"].tolist()
            weight += 1
    assert len(set(returns)) == 8


def test_copies_of_an_env_in_one_process_draw_different_numbers():
    env = Count()
    env.own, env.on_step = np.random.default_rng(0), lambda env: {"x": env.own.random()}
    assert len(set(rs.evaluate(env, None, episodes=4, num_envs=4, info="x").episodes["info"]["x"])) == 4


def test_envpool_takes_each_workers_seed_or_is_refused(tmp_path):
    envpool = need("envpool")

    def make(seed):
        return envpool.make("Pendulum-v1", env_type="gymnasium", num_envs=2, seed=seed)

    rs.collect(make, None, tmp_path / "data", episodes=4, workers=2, seed=0, progress=False)
    data = rs.collect(make, None, tmp_path / "data", episodes=8, workers=2, seed=0, progress=False, resume=True)
    assert len({data.episode(i)["obs"][0].tobytes() for i in range(8)}) == 8
    with pytest.raises(ValueError, match="EnvPool is seeded when it is made"):
        rs.collect(lambda: make(0), None, tmp_path / "same", episodes=4, workers=2)
    assert not (tmp_path / "same").exists()
    assert rs.evaluate(lambda: make(secrets.randbits(30)), None, episodes=4, workers=2).steps == 800


class Remade(Count, gym.utils.EzPickle):
    def __init__(self):
        Count.__init__(self)
        gym.utils.EzPickle.__init__(self)


@pytest.mark.parametrize("workers", [0, 2])
def test_copies_keep_what_was_changed_after_construction(workers):
    env = Remade()
    env.length = 5
    assert (
        rs.evaluate(gym.Wrapper(env), None, episodes=4, num_envs=4, workers=workers).episodes["length"].tolist()
        == [5] * 4
    )


def test_an_env_that_may_have_changed_what_cannot_be_copied_is_refused():
    env = Remade()
    env.lock = threading.Lock()
    assert len(rs.evaluate(env, None, episodes=2, num_envs=2).episodes["id"]) == 2
    env.lengths = (length for length in (5, 6))
    with pytest.raises(ValueError, match=r"\['lengths'\] cannot be copied.*Pass a function"):
        rs.evaluate(env, None, episodes=2, num_envs=2)


def test_an_atari_env_is_copied_unless_its_emulator_was_changed():
    need("ale_py")
    env = gym.make("ALE/Pong-v5", max_episode_steps=2)
    assert rs.evaluate(env, None, episodes=2, num_envs=2).steps == 4
    env.unwrapped.ale.setFloat("repeat_action_probability", 0.9)
    with pytest.raises(ValueError, match="were changed since it was made"):
        rs.evaluate(env, None, episodes=2, num_envs=2)
