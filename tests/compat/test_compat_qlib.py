import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from rollstore.compat.qlib import Collector

LENGTHS = [3, 5, 2, 4, 6, 1, 3]


class Orders:
    """A finite sampler. Like Qlib's, it must not be asked much past its end."""

    def __init__(self, lengths):
        self.lengths, self.drawn = lengths, 0

    def reset(self):
        self.drawn = 0

    def sample(self):
        self.drawn += 1
        assert self.drawn <= len(self.lengths) + 1
        return np.array([self.drawn - 1, self.lengths[self.drawn - 1]]) if self.drawn <= len(self.lengths) else None


class Order:
    """Sees (task, time), and pays 1 a step. It reuses its array."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.obs, self.left = np.zeros(2), 0

    def reset(self, task):
        self.obs[:], self.left = (task[0], 0), task[1]
        return self.obs

    def step(self, action):
        assert self.left > 0, "stepped without a task"
        self.obs[1] += 1
        self.left -= 1
        return self.obs, 1.0, self.left == 0, {"action": action, "cost": "a trading cost"}


class Pool:
    """Qlib's finite-env protocol. If asynchronous, it answers for one env at a time, the last first."""

    def __init__(self, lengths, size=3, *, asynchronous=False, env=Order):
        self.sampler, self.envs = Orders(lengths), [env() for _ in range(size)]
        self.action_space = [env.action_space for env in self.envs]
        self.asynchronous, self.waiting, self.frames = asynchronous, [], 0

    def __len__(self):
        return len(self.envs)

    def reset_sampler(self):
        self.sampler.reset()

    def reset(self, ids):
        tasks = {i: self.sampler.sample() for i in ids}
        obs = [np.full(2, -1.0) if task is None else self.envs[i].reset(task) for i, task in tasks.items()]
        return np.stack(obs), [i for i, task in tasks.items() if task is None]

    def step(self, action, ids):
        if action is not None:
            for i, one in zip(ids, action, strict=True):
                *values, info = self.envs[i].step(one)
                self.waiting.append((*values, {**info, "env_id": i}))
        ready = [self.waiting.pop()] if self.asynchronous else [self.waiting.pop(0) for _ in ids]
        return [np.stack(column) for column in zip(*ready, strict=True)]

    def render(self):
        self.frames += 1


class Buffer(list):
    """What the collector uses of Tianshou's ReplayBuffer."""

    def add(self, obs, act, rew, done, obs_next=None, info=None, policy=None):
        self.append(SimpleNamespace(obs=obs, act=act, rew=rew, done=done, obs_next=obs_next, info=info, policy=policy))

    reset = list.clear

    @property
    def tasks(self):
        return [int(row.obs[0]) for row in self if row.done]


def idle(batch, state):
    return {"act": np.zeros((len(batch.obs), 1), np.float32)}


def collector_for(pool, policy=idle, **options):
    collector = Collector(policy, pool, **{"buffer": Buffer(), **options})
    collector.reset()
    return collector


def singles():
    envs = [Order() for _ in range(3)]
    envs[0].sampler = Orders(LENGTHS)
    return envs


@pytest.mark.parametrize("make", [lambda: Pool(LENGTHS), lambda: Pool(LENGTHS, asynchronous=True), singles])
def test_draining_gives_qlibs_results(make):
    collector = collector_for(make(), testing=True)
    result = collector.collect()
    assert list(result) == ["n/ep", "n/st", "v/st", "v/ep", "t/st", "t/re", "t/mo", "rew", "rew_std", "len"]
    assert (result["n/ep"], result["n/st"], type(result["n/ep"])) == (7, 24, float)
    assert [result[key] for key in ("rew", "rew_std", "len")] == pytest.approx([3.428571, 1.590790, 3.428571])
    assert all(0 < value < math.inf for value in result.values())
    steps = [(task, t) for task in (2, 0, 1, 5, 3, 4, 6) for t in range(LENGTHS[task])]
    assert [(*row.obs, *row.obs_next, row.done, row.info) for row in collector.buffer] == [
        (task, t, task, t + 1, t + 1 == LENGTHS[task], {}) for task, t in steps
    ]
    assert (collector.get_env_num(), collector.collect_step, collector.collect_episode) == (3, 24, 7)


def test_a_step_quota_counts_finished_episodes_and_the_rest_go_on():
    collector = collector_for(Pool(LENGTHS), testing=True)
    assert collector.collect(n_step=4)["n/st"] == 5
    assert collector.buffer.tasks == [2, 0]
    assert collector.collect()["n/st"] == 19
    assert collector.buffer.tasks == [2, 0, 1, 5, 3, 4, 6]


def test_an_episode_quota_occupies_every_env():
    assert collector_for(Pool([2] * 9)).collect(n_episode=2)["n/ep"] == 3


def test_an_episode_quota_does_not_favour_short_episodes():
    collector = collector_for(Pool([20, 20, *[1] * 30]))
    assert collector.collect(n_episode=4)["len"] == 10.5
    assert sorted(collector.buffer.tasks) == [0, 1, 2, 3]


def test_per_env_quotas_draw_only_the_tasks_that_they_run():
    pool, envs = Pool([2] * 9), []
    collector = collector_for(pool)
    assert (
        collector.collect(n_episode=[1, 0, 2], log_fn=lambda infos: envs.append([i["env_id"] for i in infos]))["n/ep"]
        == 3
    )
    assert envs == [[0, 2], [0, 2], [2], [2]]
    assert (collector.buffer.tasks, pool.sampler.drawn) == ([0, 1, 2], 3)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_quotas_runs_each_task_once(seed):
    rng = np.random.default_rng(seed)
    lengths, size = rng.integers(1, 7, rng.integers(0, 30)).tolist(), int(rng.integers(1, 6))
    collector = collector_for(Pool(lengths, size), testing=True)
    quotas = [{"n_step": 5}, {"n_episode": 3}, {"n_episode": rng.integers(0, 3, size).tolist()}]
    results = [collector.collect(**quotas[i]) for i in rng.integers(0, 3, 4)] + [collector.collect()]
    assert sorted(collector.buffer.tasks) == list(range(len(lengths)))
    assert sum(result["n/st"] for result in results) == sum(lengths) == len(collector.buffer)


@pytest.mark.parametrize("lengths", [[], [2], [2, 3]])
@pytest.mark.parametrize("quota", [{"n_step": 99}, {"n_episode": 9}, {"n_episode": [3, 3, 3]}])
def test_when_tasks_run_out_it_returns_what_it_has(lengths, quota):
    collector = collector_for(Pool(lengths))
    assert collector.collect(**quota)["n/st"] == sum(lengths)
    again = collector.collect(**quota)
    assert (again["n/ep"], again["n/st"], math.isnan(again["rew"])) == (0, 0, True)
    collector.reset()
    assert collector.collect(**quota)["n/ep"] == len(lengths) == len(collector.buffer.tasks)


def test_two_collectors_share_a_pool_and_swap_its_sampler():
    pool = Pool([4, 1, 4, 2, 2])
    train, train_orders = collector_for(pool), pool.sampler
    train.collect(n_step=1)
    pool.sampler = Orders(LENGTHS)
    assert collector_for(pool, testing=True).collect()["n/ep"] == 7
    pool.sampler = train_orders
    train.collect(n_step=4)
    assert train.buffer.tasks == [1, 3, 4]


def test_an_interrupted_sampler_is_asked_again(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    pool = Pool(LENGTHS)
    collector = collector_for(pool, testing=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool.sampler, "sample", interrupt)
        collector.collect()
    assert collector.collect()["n/ep"] == 7


def test_the_reset_methods():
    collector = Collector(idle, Pool(LENGTHS), buffer=Buffer())
    collector.collect(n_step=1)
    collector.reset_env()
    collector.collect(n_step=1)
    assert (collector.buffer.tasks, collector.collect_step) == ([2, 2], 4)
    collector.reset_buffer()
    collector.reset_stat()
    assert (len(collector.buffer), collector.collect_step, collector.collect_episode, collector.collect_time) == (
        0,
    ) * 4


class Counting(torch.nn.Module):
    """A recurrent policy whose state counts the episode's steps."""

    def __init__(self):
        super().__init__()
        self.modes = set()

    def forward(self, batch, state=None):
        self.modes.add((self.training, torch.is_grad_enabled()))
        count = 1 + (torch.zeros(len(batch.obs), 1) if state is None else state.count)
        return SimpleNamespace(act=count / 10, state={"count": count}, policy={"seen": batch.obs[:, 1]})


@pytest.mark.parametrize("no_grad", [True, False])
def test_recurrent_state_restarts_and_the_policys_mode_is_left_alone(no_grad):
    policy = Counting()
    collector = collector_for(Pool(LENGTHS), policy, testing=True)
    collector.collect(n_step=4, no_grad=no_grad)
    collector.collect(no_grad=no_grad)
    assert policy.modes == {(True, not no_grad)}
    for row in collector.buffer:
        assert row.policy.seen + 1 == row.policy._state.count == row.obs[1] + 1 == pytest.approx(10 * row.act[0])


@pytest.mark.parametrize("buffer", [None, Buffer()])
def test_preprocess_sees_real_rows_only_and_its_reward_is_reported(buffer):
    def preprocess(obs, **fields):
        assert (obs[:, 0] >= 0).all()
        if not fields:
            return {"obs": obs + 100}
        assert set(fields) == {"act", "rew", "done", "obs_next", "info", "policy", "state"}
        return {"obs_next": fields["obs_next"] + 100, "rew": np.c_[fields["rew"], 5 * fields["rew"]]}

    pool = Pool([2, 4])
    result = collector_for(pool, testing=True, buffer=buffer, preprocess_fn=preprocess, reward_metric=np.max).collect()
    assert (result["rew"], result["rew_std"]) == (15, 5)
    assert buffer is None or [row.obs[1] for row in buffer] == [100, 101, 100, 101, 102, 103]


def test_noise_is_added_clipped_and_reset():
    class Noise:
        resets = 0

        def __call__(self, shape):
            return np.array([[0.25], [7.0], [-7.0]])[: shape[0]]

        def reset(self):
            self.resets += 1

    noise, received = Noise(), []
    collector = collector_for(Pool([1, 1, 1]), testing=True, action_noise=noise)
    collector.collect(log_fn=received.extend)
    assert [row.act[0] for row in collector.buffer] == [info["action"][0] for info in received] == [0.25, 1, -1]
    assert noise.resets == 1


def test_random_actions_and_rendering():
    pool = Pool(LENGTHS)
    collector = collector_for(pool, testing=True)
    collector.collect(random=True, render=1e-6)
    assert len({float(row.act[0]) for row in collector.buffer}) == 24
    assert pool.frames == 9


def test_rollstores_own_policy_and_buffer():
    class Sevens(rs.Policy):
        def act(self, obs, state, context):
            return np.zeros((len(obs), 1), np.float32), None, {"log_prob": np.full(len(obs), 7.0)}

    spaces = gym.spaces.Box(0, 9, (2,), np.float64), Order.action_space
    buffer = rs.ReplayBuffer(100, *spaces, extras={"log_prob": ((), np.float64)})
    collector = collector_for(Pool(LENGTHS), Sevens(), testing=True, buffer=buffer)
    collector.collect()
    assert buffer.episodes["length"].tolist() == [2, 3, 5, 1, 4, 6, 3]
    assert buffer.episode(0)["log_prob"].tolist() == [7, 7]
    collector.reset()
    assert len(buffer) == 0


def test_dict_observations_reach_the_policy_as_a_batch():
    class Nested(Order):
        def reset(self, task):
            return {"order": super().reset(task).copy()}

        def step(self, action):
            obs, *rest = super().step(action)
            return {"order": obs.copy()}, *rest

    collector = collector_for(Pool([1, 2], env=Nested), lambda batch, _: {"act": batch.obs.order[:, :1]}, testing=True)
    collector.collect()
    assert [(*row.obs_next.order, *row.act) for row in collector.buffer] == [(0, 1, 0), (1, 1, 1), (1, 2, 1)]


def test_a_plain_env_without_tasks():
    collector = collector_for(gym.make("Pendulum-v1"), lambda obs: np.zeros((len(obs), 1), np.float32))
    assert collector.collect(n_episode=2)["n/st"] == 400


def test_an_endless_episode_draws_a_warning(monkeypatch):
    monkeypatch.setattr("rollstore.collection.loop.episodes.SUSPICIOUS_LENGTH", 100)
    with pytest.warns(UserWarning, match="without ending"):
        collector_for(Pool([300])).collect(n_step=1)


@pytest.mark.parametrize(
    "quota", [{}, {"n_step": 1, "n_episode": 1}, {"n_step": 0}, {"n_episode": [1, 1]}, {"n_episode": [1, -1, 1]}]
)
def test_a_bad_quota_draws_no_task(quota):
    pool = Pool(LENGTHS)
    with pytest.raises(ValueError, match=r"n_step|n_episode"):
        collector_for(pool).collect(**quota)
    assert pool.sampler.drawn == 0


class Finite:
    """Follows pyqlib 0.9.7's `FiniteVectorEnv`: each env draws its own tasks, and dies when it has none."""

    def __init__(self, *tasks):
        self.tasks, self.envs = [iter(own) for own in tasks], [Order() for _ in tasks]
        self._alive_env_ids, self._zombie = set(range(len(tasks))), False
        self._collector_guarded = False

    def __len__(self):
        return len(self.envs)

    def collector_guard(self):
        raise AssertionError("that is for the caller")

    def reset(self, ids):
        (env,) = ids
        if (length := next(self.tasks[env], None)) is not None:
            return [self.envs[env].reset((length, length)).copy()]
        self._alive_env_ids.remove(env)
        self._zombie = not self._alive_env_ids
        if self._zombie:
            raise StopIteration
        return [np.zeros(2)]

    def step(self, action, ids):
        results = [self.envs[env].step(own) for env, own in zip(ids, action, strict=True)]
        return [np.array(column) for column in zip(*results, strict=True)]


class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, batch, state=None):
        return SimpleNamespace(act=np.full((len(batch.obs), 1), self.value, np.float32))


def test_inside_pyqlibs_guard_running_out_of_tasks_ends_the_block():
    pool = Finite([3, 1, 4], [9], [2])
    pool._collector_guarded = True
    collector = Collector(Constant(0.5), pool)
    assert collector.collect(n_episode=1)["lens"].tolist() == [3]
    with pytest.raises(StopIteration):
        collector.collect(n_step=10**18)
    assert collector.collect_episode == 5


def test_pyqlibs_finite_envs_run_each_task_once_and_the_policy_can_be_assigned():
    rows = []
    collector = Collector(
        Constant(0.5), Finite([3, 1, 4], [9], []), SimpleNamespace(add=lambda **row: rows.append(row))
    )
    assert collector.collect(n_episode=3)["n/ep"] == 3
    collector.policy = Constant(-0.5)
    assert collector.collect(n_step=10**18)["n/ep"] == 1
    assert sorted(row["obs"][0] for row in rows if row["done"]) == [1, 3, 4, 9] and len(rows) == 17
    assert [row["act"][0] for row in rows] == [0.5] * 13 + [-0.5] * 4
