"""Collecting from envs that take and return tensors."""

import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.batched_envs import Lab, check_episodes, policy
from helpers.optional import need
from rollstore.collection.loop.output import TargetOutput
from rollstore.nested import leaves
from rollstore.policies import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise


def buffer_for(env, capacity=600, **more):
    spaces = env.single_observation_space, env.single_action_space
    return rs.ReplayBuffer(capacity, *spaces, num_envs=env.num_envs, **more)


def target(kind, env, path):
    return path / "data" if kind == "dataset" else buffer_for(env, device=env.device if kind == "device" else None)


def opened(into):
    return into if isinstance(into, rs.ReplayBuffer) else rs.Dataset(into)


@pytest.mark.parametrize("kind", ["dataset", "buffer", "device"])
@pytest.mark.parametrize("final", ["batched", "mask", "list", None])
@pytest.mark.parametrize("through", ["Collector", "Recorder"])
def test_true_steps_are_stored_though_the_env_reuses_its_tensors(tmp_path, recwarn, device, kind, final, through):
    env = Lab(device=device, final=final)
    into, lacking = target(kind, env, tmp_path), {"batched": [], None: range(6)}.get(final, [0])
    if through == "Collector":
        with rs.Collector(env, policy, into, arrays="torch") as collector:
            for steps in (20, 3, 1, 48):
                collector.collect(steps=steps)
        ended = collector.totals.episodes
        assert ended["return"].tolist() == [[3, 6, 10][env % 3] for env in ended["env"]]
        assert ended["has_final_obs"].tolist() == [env not in lacking for env in ended["env"]]
    else:
        with rs.Recorder(env, into) as recorder:
            obs = recorder.reset()[0]
            for _ in range(12):
                obs = recorder.step(policy(obs).clamp(-1, 1))[0]
                assert obs is env.obs
    assert len(opened(into)) == 72
    check_episodes(opened(into), lacking)
    assert ["no final observations" in str(warning.message) for warning in recwarn] == [True] * bool(lacking)


def test_collect_and_evaluate(tmp_path, device):
    data = rs.collect(Lab(device=device), policy, tmp_path / "data", steps=101, arrays="torch", info=["time"])
    check_episodes(data)
    assert len(data) == 101 and np.array_equal(data[:]["info"]["time"], data["reward"])
    ended = rs.evaluate(Lab(device=device), policy, episodes=12, arrays="torch", info=["time"]).episodes
    assert len(ended["id"]) == 12 and ended["info"]["time"].tolist() == ended["length"].tolist()


def test_in_workers(tmp_path):
    data = rs.collect(
        Lab, policy, tmp_path / "data", episodes=24, workers=2, arrays="torch", env_kwargs={"num_envs": 3}
    )
    assert data.episodes["length"].tolist() == (2 + data.episodes["env"] % 3).tolist()
    with rs.Collector(Lab, policy, workers=2, arrays="torch") as collector:
        assert collector.rollout(5)["obs"]["policy"].shape == (5, 12, 3)


def test_the_policy_gets_the_envs_own_arrays_and_hooks_get_copies(device):
    env, seen = Lab(device=device), []

    def spy(obs):
        seen.append(obs is env.obs)
        return policy(obs)

    def on_step(fields, infos):
        kinds = {(isinstance(leaf, torch.Tensor), leaf.device.type) for leaf in leaves(fields["obs"]).values()}
        seen.append(kinds == {(True, device)} and fields["terminated"].device.type == device)
        fields["next_obs"]["policy"].zero_()

    buffer = buffer_for(env)
    rs.Collector(env, spy, buffer, arrays="torch", on_step=on_step).collect(steps=30)
    assert seen == [True] * 10 and env.action.device.type == device
    check_episodes(buffer)


class Actor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, obs):
        self.got = type(obs), obs["policy"].data_ptr()
        return policy(obs) * self.scale


@pytest.mark.parametrize("on_device", [False, True])
def test_tensordicts(real_device, on_device):
    TensorDict = need("tensordict").TensorDict
    env, actor = Lab(device=real_device, groups=lambda parts: TensorDict(parts, [6])), Actor().to(real_device)
    buffer, by_hand = (buffer_for(env, device=real_device if on_device else None) for _ in range(2))
    rs.Collector(env, actor, buffer, arrays="torch").collect(steps=60)
    check_episodes(buffer)
    assert actor.got == (TensorDict, env.state.data_ptr())
    obs = env.reset()[0].clone()
    action = actor(obs).clamp(-1, 1)
    next_obs, reward, *flags, _ = env.step(action)
    by_hand.add(obs, action, reward.bfloat16(), next_obs, *flags)
    check_episodes(by_hand)


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("noise", [None, GaussianNoise(), OrnsteinUhlenbeckNoise(), EpsilonGreedy(0.5)], ids=repr)
@pytest.mark.filterwarnings("ignore:.*no final observations")
def test_a_rollout_is_that_of_numpy_arrays(device, frames, noise):
    class Remembering(rs.Policy):
        def initial_state(self, n):
            return torch.zeros(n)

        def act(self, obs, state, context):
            newest = torch.as_tensor(obs["policy"])[:, -1] if frames > 1 else torch.as_tensor(obs["policy"])
            state = state.to(newest.device) + 1
            return newest[:, 1:], state, {"age": state, "view": newest[:, 2]}

    class OnNumpy(Lab):
        def step(self, action):
            return super().step(torch.as_tensor(action))

    def halve(fields):
        return {"reward": fields["reward"] / 2, "cost": fields["action"][:, 0]} if "reward" in fields else {}

    options = {"noise": noise, "frame_stack": frames, "seed": 0, "preprocess": halve if frames > 1 else None}
    with (
        rs.Collector(Lab(device=device, final="mask"), Remembering(), arrays="torch", **options) as ours,
        rs.Collector(OnNumpy(final="mask"), Remembering(), **options) as usual,
    ):
        assert [collector.collect(steps=12, random=True).steps for collector in (ours, usual)] == [12, 12]
        got, expected = leaves(ours.rollout(9)), leaves(usual.rollout(9))
    assert got.keys() == expected.keys() and not got["has_final_obs"].cpu()[:, 0].all()
    for key, values in expected.items():
        assert got[key].device.type == device
        torch.testing.assert_close(got[key].cpu(), values, msg=key)
    for key, column in usual.totals.episodes.items():
        assert ours.totals.episodes[key].tolist() == pytest.approx(column.tolist(), abs=1e-5)


def test_the_error_on_numpy_actions_says_what_to_pass(tmp_path):
    with pytest.raises(TypeError, match='arrays="torch"') as caught:
        rs.collect(Lab(), None, tmp_path / "data", steps=6)
    assert isinstance(caught.value.__cause__, AttributeError)
    with pytest.raises(TypeError, match='arrays="numpy"'):
        rs.evaluate("CartPole-v1", None, episodes=1, arrays="torch")
    with pytest.raises(ValueError, match=r"arrays: expected one of .*, got 'cupy'"):
        rs.evaluate(Lab(), None, episodes=1, arrays="cupy")


def test_an_env_of_tensors_that_does_not_say_how_it_resets(tmp_path, recwarn):
    check_episodes(rs.collect(Lab(declares=False), policy, tmp_path / "a", steps=60, arrays="torch"))
    assert not recwarn
    with pytest.raises(ValueError, match="autoreset="):
        rs.collect(Lab(declares=False, final=None), policy, tmp_path / "b", steps=60, arrays="torch")
    options = {"steps": 60, "arrays": "torch", "autoreset": "same_step"}
    check_episodes(rs.collect(Lab(declares=False, final=None), policy, tmp_path / "c", **options), range(6))


def test_wrappers_of_single_envs_around_a_batched_one(tmp_path):
    env = gym.wrappers.OrderEnforcing(Lab())
    check_episodes(rs.collect(env, policy, tmp_path / "a", steps=30, arrays="torch"))
    narrow = gym.wrappers.TransformObservation(env, lambda obs: obs["policy"], env.observation_space["policy"])
    assert rs.Collector(narrow, None, arrays="torch").observation_space.shape == (3,)


@pytest.mark.filterwarnings("ignore:.*no final observations")
def test_one_flag_and_time_outs_as_rsl_rl_has_them(tmp_path, device):
    class OneFlag(Lab):
        def step(self, action):
            obs, reward, terminated, truncated, extras = super().step(action)
            return obs, reward, (terminated | truncated).long(), extras | {"time_outs": truncated}

    data = rs.collect(OneFlag(device=device, final=None), policy, tmp_path / "data", steps=60, arrays="torch")
    check_episodes(data, range(6))


def test_single_envs_of_tensors(tmp_path, device):
    class One(gym.Env):
        observation_space = action_space = spaces.Box(-9, 9, (1,), np.float32)

        def reset(self, seed=None, options=None):
            self.x = torch.zeros(1, device=device)
            return self.x, {}

        def step(self, action):
            self.x += action.abs()
            return self.x, self.x.sum(), self.x[0] > 3, False, {}

    data = rs.collect(One, lambda obs: obs.abs() + 1, tmp_path / "data", episodes=2, num_envs=2, arrays="torch")
    assert data["next_obs"].ravel().tolist() == data["reward"].tolist() == [1, 3, 7] * 2


def test_bad_values_on_a_device_are_told_as_on_the_host(device):
    env = Lab(device=device)
    with pytest.raises(ValueError, match="action: expected numbers from the policy, got NaN"):
        rs.Collector(env, lambda obs: policy(obs) * torch.nan, arrays="torch").collect(steps=12)
    with pytest.raises(ValueError, match=r"action: expected shape \(6, 2\), .* got \(6, 3\)"):
        rs.Collector(env, lambda obs: obs["policy"], arrays="torch").collect(steps=6)
    env.single_action_space = spaces.MultiDiscrete([5, 5])
    buffer = buffer_for(env, device=device)
    with pytest.raises(ValueError, match=r"action: expected int64 values, got 0\.625"):
        rs.Collector(env, policy, buffer, arrays="torch").collect(steps=12)
    assert len(buffer) == 6


def test_only_flags_go_to_the_host_and_once_a_step(copies):
    env = Lab(device="cuda", final="mask")
    buffer = buffer_for(env, device="cuda")
    sampler = rs.Sampler(buffer, 8, n_step=3, gamma=0.9, device="cuda", fields=["obs", "next_obs", "return_to_go"])
    with (
        pytest.warns(UserWarning),
        rs.Collector(env, policy, buffer, arrays="torch", noise=GaussianNoise()) as collector,
    ):
        collector.collect(steps=6 * 30)
        collector.rollout(10)
        for _ in range(10):
            collector.collect(steps=6)
            sampler.sample()
    assert len(copies) == 50 and {dtype for dtype, _ in copies} == {torch.bool}


def calls(function):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        return note

    sys.settrace(note)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("kind", ["dataset", "buffer", "device"])
def test_the_python_lines_that_run_do_not_grow_with_the_envs(tmp_path, kind):
    class WithMore(Lab):
        def step(self, action):
            *result, extras = super().step(action)
            return *result, extras | {"cost": self.reward, "final_info": {"cost": self.reward, "time": self.reward}}

    def run(n):
        env = WithMore(n)
        if kind == "dataset":
            return rs.collect(env, policy, tmp_path / str(n), steps=10 * n + 1, arrays="torch", progress=False)
        into = buffer_for(env, 20 * n, device="cpu" if kind == "device" else None, extras={"cost": ((), "float32")})
        collector = rs.Collector(env, policy, into, arrays="torch", info=["time"], exclude=["info"])
        return str(collector.collect(steps=10 * n + 1))

    run(6)
    assert calls(lambda: run(18000)) < 1.1 * calls(lambda: run(6000))


def test_a_step_is_written_while_the_next_is_taken(tmp_path, monkeypatch):
    add, stepped = TargetOutput.write_fitted, threading.Semaphore(0)

    class Telling(Lab):
        def step(self, action):
            stepped.release()
            return super().step(action)

    def add_after_the_next_step(self, step):
        if step.has_steps and not step.columns["reward"].sum() > 6:  # The first.
            assert stepped.acquire(timeout=20) and stepped.acquire(timeout=20)
        add(self, step)

    monkeypatch.setattr(TargetOutput, "write_fitted", add_after_the_next_step)
    check_episodes(rs.collect(Telling(), policy, tmp_path / "data", episodes=6, arrays="torch"))


def test_an_error_in_writing_is_raised_and_joins_nothing_wrongly(tmp_path, monkeypatch):
    add, counter = TargetOutput.write_fitted, iter(range(99))

    def fail_once(self, step):
        if step.has_steps and next(counter) == 3:
            raise OSError("the disk is full")
        add(self, step)

    monkeypatch.setattr(TargetOutput, "write_fitted", fail_once)
    with rs.Collector(Lab(), policy, tmp_path / "data", arrays="torch") as collector:
        with pytest.raises(OSError, match="full"):
            collector.collect(steps=60)
        collector.collect(steps=60)
    check_episodes(data := rs.Dataset(tmp_path / "data"))
    assert len(data) == 78


def test_a_run_goes_on_from_its_state(tmp_path, real_device):
    def start(buffer):
        return rs.Collector(Lab(device=real_device), policy, buffer, arrays="torch", noise=GaussianNoise(), seed=1)

    first = start(buffer := buffer_for(Lab(), device=real_device))
    first.collect(steps=32)
    state = first.state_dict()
    buffer.save(tmp_path / "buffer")
    second = start(loaded := rs.ReplayBuffer.load(tmp_path / "buffer"))
    second.load_state_dict(state)
    assert state["exact"] and first.collect(steps=40).steps == second.collect(steps=40).steps
    np.testing.assert_equal(loaded.episodes, buffer.episodes)
    np.testing.assert_equal(second.totals.episodes, first.totals.episodes)
    np.testing.assert_equal(*([own.episode(i) for i in range(len(own.episodes["id"]))] for own in (loaded, buffer)))


def test_a_background_actor_fills_a_buffer_on_a_device(real_device):
    env = Lab(device=real_device)
    buffer = buffer_for(env, 60, device=real_device)
    with rs.Collector(env, policy, buffer, arrays="torch") as collector:
        collector.start()
        sampler = rs.Sampler(buffer, 64, device=real_device)
        while collector.stats().steps < 1200:
            batch = sampler.sample(timeout=30)
            assert torch.equal(batch["next_obs"]["policy"][:, 2], batch["reward"])
            assert torch.equal(batch["next_obs"]["policy"][:, :2], batch["obs"]["policy"][:, :2])
    with pytest.raises(ValueError, match="expected workers=0"):
        rs.Collector(Lab, policy, buffer, workers=1)
