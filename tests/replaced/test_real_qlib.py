"""pyqlib's trainer with `rollstore.compat.qlib.Collector`, and with Tianshou's. Run by `make test-replaced`."""

from pathlib import Path

import gym
import numpy as np
import pytest
import tianshou.data
import torch
from qlib.rl.interpreter import ActionInterpreter, StateInterpreter
from qlib.rl.order_execution.policy import DQN, PPO, AllOne
from qlib.rl.reward import Reward
from qlib.rl.simulator import Simulator
from qlib.rl.trainer import Trainer, TrainingVessel, backtest, vessel
from qlib.rl.utils import CsvWriter, EnvWrapper, vectorize_env

from rollstore.compat.qlib import Collector

COLLECTORS = (tianshou.data.Collector, Collector)


class Countdown(Simulator):
    def __init__(self, initial):
        self.left = int(initial)

    def step(self, action):
        self.left -= 1

    def get_state(self):
        return self.left

    def done(self):
        return self.left == 0


class Observe(StateInterpreter):
    observation_space = gym.spaces.Box(0, 9, (1,))

    def interpret(self, state):
        return np.array([state], np.float32)


class Act(ActionInterpreter):
    action_space = gym.spaces.Discrete(2)

    def interpret(self, state, action):
        return action


class Left(Reward):
    def reward(self, state):
        return float(state)


class Features(torch.nn.Linear):
    output_dim = 4

    def forward(self, obs):
        return super().forward(torch.as_tensor(obs))


def learner(kind):
    torch.manual_seed(0)
    return kind(Features(1, 4), Observe.observation_space, Act.action_space, lr=0.1)


@pytest.mark.parametrize(("pool", "concurrency"), [("dummy", 1), ("dummy", 2), ("dummy", 5), ("subproc", 2)])
def test_backtest_writes_the_same_csv(monkeypatch, pool, concurrency):
    results = []
    for collector in COLLECTORS:
        monkeypatch.setattr(vessel, "Collector", collector)
        policy, writer = AllOne(Observe.observation_space, Act.action_space, 1), CsvWriter(Path(collector.__module__))
        backtest(Countdown, Observe(), Act(), [3, 5, 2], policy, writer, Left(), pool, concurrency)
        results.append(sorted((writer.output_dir / "result.csv").read_text().splitlines()))
    assert results[0] == results[1] and len(results[0]) == 4


@pytest.mark.parametrize("kind", [PPO, DQN])
def test_training_validates_and_changes_the_weights(monkeypatch, kind):
    metrics = []
    for collector in COLLECTORS:
        monkeypatch.setattr(vessel, "Collector", collector)
        policy = learner(kind)
        before = torch.nn.utils.parameters_to_vector(policy.parameters())
        parts = {
            "simulator_fn": Countdown,
            "state_interpreter": Observe(),
            "action_interpreter": Act(),
            "reward": Left(),
        }
        tasks = {"train_initial_states": [4] * 3, "val_initial_states": [3, 5, 2], "episode_per_iter": 5}
        trainer = Trainer(max_iters=2, val_every_n_iters=1, finite_env_type="dummy", concurrency=2)
        trainer.fit(TrainingVessel(policy=policy, update_kwargs={"batch_size": 8, "repeat": 1}, **parts, **tasks))
        assert not torch.equal(before, torch.nn.utils.parameters_to_vector(policy.parameters()))
        metrics.append(trainer.metrics)
    assert metrics[1] == pytest.approx(metrics[0]) and "val/reward" in metrics[0]


@pytest.mark.parametrize(("envs", "episodes"), [(1, 3), (2, 4), (3, 2)])
def test_the_result_and_the_buffer_are_tianshous(envs, episodes):
    def make_env():
        return EnvWrapper(Countdown, Observe(), Act(), iter([3, 5, 2, 4, 4, 4]), Left())

    results, steps = [], []
    for collector in COLLECTORS:
        pool, buffer = vectorize_env(make_env, "dummy", envs, []), tianshou.data.VectorReplayBuffer(90, envs)
        with pool.collector_guard():
            results.append(
                collector(learner(DQN).eval(), pool, buffer, exploration_noise=True).collect(n_episode=episodes)
            )
        steps.append(buffer.sample(0)[0])
    for key, expected in results[0].items():
        np.testing.assert_allclose(results[1][key], expected, err_msg=key)
    for key in ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next"):
        np.testing.assert_array_equal(steps[1][key], steps[0][key], strict=True)
    np.testing.assert_array_equal(steps[1].info.env_id, steps[0].info.env_id)
