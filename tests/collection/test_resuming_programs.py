"""Random programs of public calls, with a save and a load at a random point, equal the uninterrupted run."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollstore as rs
from rollstore.nested import leaves

TASKS = [{"x_init": 0.1 * number, "y_init": 0.1} for number in range(1, 40)]


class Agent(rs.Policy):
    def __init__(self):
        self.weight = 0.1

    def initial_state(self, n):
        return np.zeros((n, 1))

    def act(self, obs, state, context):
        seen = obs.reshape(len(obs), -1).sum(axis=1, keepdims=True)
        state = 0.5 * state + self.weight * seen + torch.rand(len(obs), 1).numpy() - context.rng.random()
        return state, state, None


def pendulum():
    return gym.wrappers.NormalizeReward(gym.make("Pendulum-v1", max_episode_steps=6))


def vector_env(mode):
    return lambda: gym.vector.VectorWrapper(SyncVectorEnv([pendulum] * 3, autoreset_mode=mode))


def halve(fields):
    return {"reward": fields["reward"] / 2} if "reward" in fields else None


class Run:
    """The arguments follow from the number alone, apart from the seeds."""

    def __init__(self, number, seed, saved=None):
        rng, one = np.random.default_rng(number), pendulum()
        env = [pendulum, pendulum, *map(vector_env, AutoresetMode)][number % 5]
        self.takes_tasks = env is pendulum and number != 0  # Tasks go to whichever worker asks first.
        self.buffer = rs.ReplayBuffer(90, one.observation_space, one.action_space, num_envs=3)
        if saved is not None:
            self.buffer = rs.ReplayBuffer.load(saved)
        self.policy, self.noise = Agent(), rs.policies.OrnsteinUhlenbeckNoise()
        self.collector = rs.Collector(
            env,
            self.policy,
            self.buffer,
            seed=seed,
            noise=self.noise,
            workers=2 if number == 0 else 0,
            frame_stack=int(rng.integers(1, 3)),
            seed_episodes=bool(rng.integers(2)),
            keep_episodes=[None, 3][rng.integers(2)],
            preprocess=[None, halve][rng.integers(2)],
        )

    def do(self, call, size):
        collector = self.collector
        if call == "rollout":
            return collector.rollout(size)
        if call == "episodes":
            return collector.collect(episodes=size % 4).episodes
        if call == "tasks" and self.takes_tasks:
            return collector.collect(tasks=TASKS, steps=size).episodes
        if call == "reset":
            collector.reset()
        elif call == "set_attr":
            collector.set_attr("g", float(size))
        elif call == "noise":
            self.noise.sigma = size / 10
        elif call == "learn":
            self.policy.weight = size / 20
        return collector.collect(steps=size, random=call == "random").episodes

    def play(self, program):
        found = {str(at): self.do(*step) for at, step in enumerate(program)}
        totals, table = self.collector.totals, self.buffer.episodes
        order = np.argsort(table["env"], kind="stable")  # Workers number their episodes as they come.
        found["totals"] = totals.episodes | {"summary": np.array([totals.steps, *totals.summary()]).round(9)}
        found["buffer"] = {str(rank): self.buffer.episode(at) | {"id": 0} for rank, at in enumerate(order)}
        found["buffer"] |= {key: column[order] for key, column in table.items() if key != "id"}
        return {name: np.asarray(values).tobytes() for name, values in leaves(found).items()}


@pytest.mark.parametrize("number", range(25))
def test_a_program_with_a_save_and_a_load_equals_the_uninterrupted_one(tmp_path, number):
    rng = np.random.default_rng([number, 1])
    calls = ["steps", "steps", "random", "rollout", "episodes", "tasks", "reset", "set_attr", "noise", "learn"]
    program = [(str(rng.choice(calls)), int(rng.integers(1, 12))) for _ in range(12)]
    stop = int(rng.integers(len(program)))

    whole = Run(number, seed=number)
    with whole.collector:
        whole.play(program[:stop])
        expected = whole.play(program[stop:])

    first = Run(number, seed=number)
    with first.collector:
        first.play(program[:stop])
        text = json.dumps(first.collector.state_dict())
        first.buffer.save(tmp_path / "buffer")
        assert first.play(program[stop:]) == expected

    second = Run(number, seed=None, saved=tmp_path / "buffer")
    with second.collector:
        second.collector.load_state_dict(json.loads(text))
        second.policy.weight = next((size / 20 for call, size in program[:stop][::-1] if call == "learn"), 0.1)
        found = second.play(program[stop:])
    assert json.loads(text)["exact"]
    assert [name for name in expected if found.get(name) != expected[name]] == []
