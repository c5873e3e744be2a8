"""A run that goes on from `state_dict` and `buffer.save` is the run that was never stopped."""

import json
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count, jobs, varied_env, wait_until, zeros
from rollstore.nested import leaves


class Recurrent(rs.Policy):
    """Draws from torch and from the context."""

    def bind(self, observation_space, action_space):
        self.shape = action_space.shape

    def initial_state(self, n):
        return torch.zeros(n, *self.shape)

    def act(self, obs, state, context):
        state = 0.5 * state + 0.1 * torch.randn(state.shape) + 0.1 * context.rng.random()
        return state, state, {}


def pendulums(mode):
    return lambda: gym.vector.VectorWrapper(
        SyncVectorEnv([lambda: gym.make("Pendulum-v1", max_episode_steps=9)] * 2, autoreset_mode=mode)
    )


RUNS = {
    "single": ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 9}, "frame_stack": 2, "seed_episodes": False}),
    "mujoco": ("Hopper-v5", {}),
    "workers": ("Hopper-v5", {"workers": 2}),
    "next step": (pendulums(AutoresetMode.NEXT_STEP), {}),
    "same step": (pendulums(AutoresetMode.SAME_STEP), {}),
}


def go_on(collector, buffer, sampler):
    collector.collect(steps=41)
    batch = sampler.sample()
    sampler.update_priorities(batch["step_id"], batch["reward"].abs() + 1)
    found = {"rollout": collector.rollout(11), "batch": sampler.sample(), "lengths": np.sort(buffer.episodes["length"])}
    collector.collect(steps=7)
    return {
        name: np.asarray(values).tobytes()
        for name, values in leaves(found | {"totals": collector.totals.episodes}).items()
    }


@pytest.mark.parametrize("run", RUNS)
def test_a_run_goes_on_bit_for_bit(tmp_path, run):
    env, options = RUNS[run]
    if env == "Hopper-v5":
        need("mujoco")

    def make(buffer, seed):
        noise = rs.policies.OrnsteinUhlenbeckNoise(0.1 if seed else 0.9)
        sampler = rs.Sampler(buffer, 16, order=rs.Prioritized(), n_step=3, gamma=0.9, seed=seed)
        return rs.Collector(env, Recurrent(), buffer, noise=noise, seed=seed, **options), buffer, sampler

    one = gym.make(env if isinstance(env, str) else "Pendulum-v1")
    first = collector, buffer, sampler = make(
        rs.ReplayBuffer(100, one.observation_space, one.action_space, num_envs=2), 3
    )
    with collector:
        go_on(*first), go_on(*first)
        torch.save({"collector": collector.state_dict(), "sampler": sampler.state_dict()}, tmp_path / "state.pt")
        buffer.save(tmp_path / "buffer")
        expected, steps = [go_on(*first) for _ in range(2)], collector.totals.steps
    state = json.loads(json.dumps(torch.load(tmp_path / "state.pt")))
    second = collector, buffer, sampler = make(rs.ReplayBuffer.load(tmp_path / "buffer"), None)
    with collector:
        collector.load_state_dict(state["collector"]), sampler.load_state_dict(state["sampler"])
        assert state["collector"]["exact"] and collector.seed == 3
        for wanted in expected:
            assert [name for name, found in go_on(*second).items() if found != wanted[name]] == []
        assert collector.totals.steps == steps


class Locked(Count):
    def __init__(self):
        super().__init__(5)
        self.lock = threading.Lock()


def counting_buffer(envs=2):
    return rs.ReplayBuffer(99_999, Count.observation_space, Count().action_space, num_envs=envs)


@pytest.mark.parametrize(("env", "before", "after"), [(Locked, 0, 0), (Locked, 2, 2), (lambda: Count(5), 2, 0)])
def test_without_its_envs_a_run_cuts_its_episodes_and_repeats_no_seed(tmp_path, env, before, after):
    with rs.Collector(env, None, buffer := counting_buffer(), workers=before, keep_episodes=1) as collector:
        collector.collect(steps=24)
        state = collector.state_dict()
        buffer.save(tmp_path / "buffer")
    with rs.Collector(
        env, None, buffer := rs.ReplayBuffer.load(tmp_path / "buffer"), workers=after, keep_episodes=1
    ) as collector:
        collector.load_state_dict(state)
        collector.collect(steps=20)
        assert (collector.totals.steps, collector.totals.summary().count, state["exact"]) == (44, 8, env is not Locked)
    assert sorted(buffer.episodes["length"]) == [2] * 2 + [5] * 8 and len(set(buffer.episodes["seed"])) == 10
    actions = rs.save(buffer, tmp_path / "data")["action"]
    assert len(np.unique(actions)) == len(actions)


def test_an_ale_env_is_not_taken_for_copied():
    with rs.Collector("ALE/Pong-v5", None) as collector:
        collector.collect(steps=2)
        assert not collector.state_dict()["exact"]


def test_a_buffer_from_another_moment_or_run_is_refused(tmp_path):
    with rs.Collector(Count, zeros, counting_buffer()) as collector:
        collector.collect(steps=4)
        state = collector.state_dict()
        collector.collect(steps=2)
        with pytest.raises(ValueError, match="got one that has 2 rows more"):
            collector.load_state_dict(state)
    with rs.Collector(Count, zeros, counting_buffer()) as collector:
        collector.collect(steps=4)
        with pytest.raises(ValueError, match="got another buffer"):
            collector.load_state_dict(state)
    with rs.Collector("CartPole-v1", None) as collector:
        for wrong, message in (
            (state, "with the spaces"),
            ({}, "a collector's"),
            (state | {"totals": "a"}, "a collector's"),
            ({"version": 1, "pickle": "a"}, "a collector's"),
        ):
            with pytest.raises(ValueError, match=message):
                collector.load_state_dict(wrong)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_while_actors_run(tmp_path, workers):
    with rs.Collector(varied_env, None, buffer := counting_buffer(), workers=workers) as collector:
        collector.start()
        wait_until(lambda: len(buffer) > 100)
        state, held = collector.state_dict(), len(buffer)
        wait_until(lambda: len(buffer) > held + 100)
        buffer.save(tmp_path / "buffer")
    with rs.Collector(
        varied_env, None, buffer := rs.ReplayBuffer.load(tmp_path / "buffer"), workers=workers
    ) as collector:
        collector.load_state_dict(state)
        collector.collect(steps=500)
    assert len(set(buffer.episodes["seed"])) == len(buffer.episodes["seed"])


def test_in_another_dataset_the_rest_of_an_open_episode_has_an_unknown_start(tmp_path):
    tasks, env = jobs([3, 4, 2]), Count()
    with rs.Collector(Count, zeros, tmp_path / "first") as collector:
        collector.collect(tasks=tasks, steps=5)
        state = collector.state_dict()
    with rs.Collector(env, zeros, tmp_path / "second") as collector:
        collector.load_state_dict(state)
        assert collector.collect(tasks=tasks).episodes["length"].tolist() == [4, 2] and env.steps == 9
    table = rs.Dataset(tmp_path / "second").episodes
    assert table["start"].tolist() == ["unknown", "reset"] and table["length"].tolist() == [2, 2]


class Shared:
    """A simulator that writes an array, and gives out a tensor over it. It has no `close`."""

    num_envs, metadata = 2, {"autoreset_mode": "SameStep"}
    single_observation_space = single_action_space = gym.spaces.Box(-99, 99, (1,))

    def __init__(self, owner):
        self.tensor, self.array = torch.zeros(2, 1), np.zeros((2, 3), np.float32)
        if owner == "numpy":
            self.tensor = torch.from_numpy(self.array)[:, 1:2]
        else:
            self.array = self.tensor.numpy()

    def reset(self, seed=None):
        return self.tensor, {}

    def step(self, action):
        self.array += 1
        return self.tensor, torch.zeros(2), torch.zeros(2, dtype=bool), torch.zeros(2, dtype=bool), {}


@pytest.mark.parametrize("owner", ["numpy", "torch"])
def test_an_array_and_a_tensor_go_on_sharing_their_memory(owner):
    first, second = (rs.Collector(lambda: Shared(owner), None, arrays="torch") for _ in range(2))
    with first, second:
        first.rollout(2)
        second.load_state_dict(state := first.state_dict())
        assert state["exact"] and second.rollout(3)["next_obs"][:, 0, 0].tolist() == [3, 4, 5]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("steps", [1, 19])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_state_keeps_an_episode_whose_first_step_is_not_stored_yet(tmp_path, mode, steps, is_new):
    def run(buffer=None):
        env = pendulums(mode)()
        if buffer is None:
            buffer = rs.ReplayBuffer(200, env.single_observation_space, env.single_action_space, num_envs=2)
        return rs.Collector(env, Recurrent(), buffer, seed=0), buffer

    def stored(buffer):
        episodes = [buffer.episode(position) for position in range(len(buffer.episodes["length"]))]
        return sorted((episode["obs"].tobytes(), episode["next_obs"].tobytes()) for episode in episodes)

    unbroken, expected = run()
    unbroken.collect(steps=steps)
    unbroken.collect(steps=30)

    collector, buffer = run()
    collector.collect(steps=steps)
    state = collector.state_dict()
    if is_new:
        buffer.save(tmp_path / "buffer")
        collector, buffer = run(rs.ReplayBuffer.load(tmp_path / "buffer"))
    collector.load_state_dict(state)
    collector.collect(steps=30)
    assert stored(buffer) == stored(expected)
    assert sorted(buffer.episodes["start"]) == sorted(expected.episodes["start"])
