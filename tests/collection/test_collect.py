"""rs.collect: quotas, seeds, mixed policies, what is stored, and what is refused."""

import itertools
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.toy_envs import Count, check_episodes, jobs, same_steps, varied, varied_env, zeros
from rollstore.collection.seeds import Seeds


def run(tmp_path, env=varied_env, policy=None, name="data", **options):
    return rs.collect(env, policy, tmp_path / name, **{"progress": False, "seed": 0, **options})


def first_steps(seed, ids, quota):
    """The model: whole episodes in id order, and the last one shortened to fit."""
    kept = []
    for k in ids:
        if not quota:
            return kept
        kept.append((k, min(varied(Seeds(seed).episode(k)), quota)))
        quota -= kept[-1][1]


def id_lengths(data):
    return list(zip(data.episodes["id"].tolist(), data.episodes["length"].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(25))
def test_a_step_quota_keeps_the_first_steps_in_id_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    steps, num_envs = int(rng.choice([1, 7, 90, 600, 6000])), int(rng.choice([1, 2, 5, 64]))
    data = run(tmp_path, steps=steps, num_envs=num_envs, seed=seed)
    assert id_lengths(data) == first_steps(seed, itertools.count(), steps)
    assert (data.episodes["end"][:-1] != "cut").all()
    check_episodes(data, varied)


def test_each_worker_keeps_its_own_first_steps(tmp_path):
    data = run(tmp_path, steps=1001, num_envs=7, workers=2)
    expected = first_steps(0, itertools.count(0, 2), 501) + first_steps(0, itertools.count(1, 2), 500)
    assert id_lengths(data) == sorted(expected)
    assert set(data.episodes["env"]) == set(range(7))
    check_episodes(data, varied)


def test_no_step_is_wasted_when_the_length_is_known(tmp_path):
    taken = []
    data = run(tmp_path, "Pendulum-v1", steps=1000, num_envs=64, on_step=lambda f, _: taken.append(len(f["env"])))
    assert len(data) == sum(taken) == 1000


def test_an_episode_that_never_ends_still_meets_a_step_quota(tmp_path):
    assert id_lengths(run(tmp_path, lambda: Count(10**9), steps=50, num_envs=4)) == [(0, 50)]


@pytest.mark.parametrize("workers", [0, 2])
def test_episodes_do_not_depend_on_how_they_are_spread(tmp_path, workers):
    one = run(tmp_path, policy=zeros, name="one", episodes=23)
    many = run(tmp_path, policy=zeros, name="many", episodes=23, num_envs=6, workers=workers)
    assert many.episodes["id"].tolist() == list(range(23))
    assert same_steps(one, many)


def test_exactly_the_asked_episodes_are_started(tmp_path):
    envs = [varied_env() for _ in range(8)]
    data = run(tmp_path, envs, episodes=5)
    assert sum(env.resets for env in envs) == 5
    assert sum(env.steps for env in envs) == len(data)
    assert not any(env.closed for env in envs)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_count_for_each_env(tmp_path, workers):
    data = run(tmp_path, episodes=[2, 0, 1, 3], num_envs=4, workers=workers)
    assert data.episodes["env"].tolist() == [0, 2, 3, 0, 3, 3]
    check_episodes(data, varied)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("lengths", [[], [4], [3, 5, 2, 4, 6, 1, 3]])
def test_each_task_runs_once(tmp_path, lengths, workers):
    data = run(tmp_path, tasks=iter(jobs(lengths)), num_envs=3, workers=workers)
    assert data.episodes["length"].tolist() == lengths
    assert data.episodes["task"].tolist() == list(range(len(lengths)))
    check_episodes(data)


@pytest.mark.parametrize("quota", [{"episodes": 6}, {"steps": 50}, {"episodes": [1, 0, 2, 1]}])
def test_no_task_of_an_endless_stream_is_lost(tmp_path, quota):
    stream = ({"tag": tag, "length": varied(tag + 1)} for tag in itertools.count())
    data = run(tmp_path, tasks=stream, num_envs=4, **quota)
    assert data.episodes["task"].tolist() == list(range(next(stream)["tag"]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_mix_gives_each_policy_its_steps(tmp_path, workers):
    class Logged(rs.Policy):
        def act(self, obs, state, context):
            return zeros(obs) + 0.5, None, {"log_prob": np.full(len(obs), -1.5, np.float32)}

    data = run(tmp_path, policy=[(zeros, 130), (Logged(), 71)], num_envs=4, workers=workers)
    assert data["action"][:, 0].tolist() == [0.0] * 130 + [0.5] * 71
    np.testing.assert_equal(data["log_prob"], [np.nan] * 130 + [-1.5] * 71)
    assert np.repeat(data.episodes["policy"], data.episodes["length"]).tolist() == [0] * 130 + [1] * 71
    assert (data.episodes["end"] == "cut").sum() <= 2 * max(1, workers)
    assert [policy["name"] for policy in data.metadata["policies"]] == ["zeros", "Logged"]
    check_episodes(data, varied)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_drawn_seed_is_recorded_and_repeats_the_run(tmp_path, workers):
    options = {"env": "CartPole-v1", "steps": 500, "num_envs": 4, "workers": workers}
    drawn = run(tmp_path, name="a", seed=None, **options)
    assert same_steps(drawn, run(tmp_path, name="b", seed=drawn.metadata["seed"], **options))
    assert not same_steps(drawn, run(tmp_path, name="c", seed=None, **options))
    assert drawn.metadata["env"]["id"] == drawn.metadata["env"]["spec"]["id"] == "CartPole-v1"


def test_episode_seeds_are_distinct_and_evaluation_has_its_own():
    seeds = [Seeds(3, evaluating).episode(k) for evaluating in (False, True) for k in range(50_000)]
    assert len(set(seeds)) == len(seeds)
    assert min(seeds) >= 0 and max(seeds) < 2**31


def test_an_env_that_reuses_its_array(tmp_path):
    class InPlace(gym.Env):
        observation_space, action_space = spaces.Box(0, 9, (1,), np.int64), spaces.Box(-1, 1, (1,))

        def __init__(self):
            self.x = np.zeros(1, np.int64)

        def reset(self, *, seed=None, options=None):
            self.x[:] = 0
            return self.x, {"x": self.x}

        def step(self, action):
            self.x += 1
            action[:] = 9
            return self.x, 0, self.x[0] == 3, False, {"x": self.x}

    def vandal(obs):
        obs[:] = 7
        return zeros(obs)

    data = run(tmp_path, InPlace, vandal, episodes=2, info=True)
    assert data["obs"].ravel().tolist() == [0, 1, 2] * 2
    assert data["next_obs"].ravel().tolist() == [1, 2, 3] * 2
    assert not data["action"].any()
    assert [info["x"][0] for info in data.episode(0)["infos"]] == [0, 1, 2, 3]


def test_a_cost_that_appears_late_is_kept(tmp_path):
    def late(env):
        return {"cost": 0.5} if env.resets == 3 and env.t == 2 else {}

    data = run(tmp_path, lambda: Count(on_step=late), episodes=3)
    assert data["cost"].tolist() == [0] * 7 + [0.5, 0]
    assert "cost" not in run(tmp_path, name="free", episodes=1)[:]


def test_a_six_value_step(tmp_path):
    class Safe(Count):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward, self.t % 2, *rest

    assert run(tmp_path, Safe, episodes=2, num_envs=2).episodes["cost"].tolist() == [2, 2]


def test_info_keys_that_come_and_go(tmp_path):
    data = run(tmp_path, lambda: Count(on_step=lambda env: {"x": 0.25} if env.t == 2 else {}), episodes=2, info=["x"])
    assert data["info"]["_x"].tolist() == [False, True, False] * 2
    assert data["info"]["x"][[1, 4]].tolist() == [0.25, 0.25]


def test_nested_and_text_spaces(tmp_path):
    class Nested(gym.Env):
        observation_space = spaces.Dict(
            inner=spaces.Dict(x=spaces.Box(0, 1, (2,))), parts=spaces.Tuple([spaces.Discrete(3), spaces.Text(5)])
        )
        action_space = spaces.Dict(
            a=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2), c=spaces.Text(3), d=spaces.Discrete(2, start=5)
        )

        def reset(self, *, seed=None, options=None):
            return {"inner": {"x": np.zeros(2, np.float32)}, "parts": (0, "ä")}, {}

        def step(self, action):
            assert action in self.action_space
            return {"inner": {"x": np.ones(2, np.float32)}, "parts": (2, action["c"])}, 1, True, False, {}

    steps = run(tmp_path, Nested, episodes=5, num_envs=3)[:]
    assert list(steps["obs"]["parts"][1]) == ["ä"] * 5
    assert list(steps["next_obs"]["parts"][1]) == list(steps["action"]["c"])
    assert steps["next_obs"]["inner"]["x"].tolist() == [[1, 1]] * 5


def test_preprocess_may_change_the_shape_and_add_a_field(tmp_path):
    def preprocess(fields):
        if "next_obs" not in fields:
            return {"obs": fields["obs"][:, 1:].astype(np.uint8)}
        return {"next_obs": fields["next_obs"][:, 1:].astype(np.uint8), "t": np.array([i["t"] for i in fields["info"]])}

    data = run(tmp_path, Count, lambda obs: obs / 4, episodes=2, num_envs=2, preprocess=preprocess)
    assert data["obs"].dtype == np.uint8
    assert data["action"].ravel().tolist() == [0, 0.25, 0.5] * 2
    assert data["t"].tolist() == [1, 2, 3] * 2


def test_storage_options_and_env_kwargs(tmp_path):
    data = run(tmp_path, Count, episodes=1, env_kwargs={"length": 5}, dtypes={"obs": "float32"}, compress=True)
    assert (len(data), data["obs"].dtype) == (5, np.float32)
    assert len(run(tmp_path, "Pendulum-v1", name="id", episodes=1, env_kwargs={"max_episode_steps": 7})) == 7


def test_an_existing_dataset_is_replaced_only_by_a_complete_one(tmp_path):
    old = run(tmp_path, steps=10)["obs"].copy()
    with pytest.raises(FileExistsError, match="resume=True"):
        run(tmp_path, steps=20)
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="is unchanged; what was written"):
        run(tmp_path, lambda: Count(on_step=lambda env: {"x": 1 / (5 - env.steps)}), steps=20, overwrite=True)
    assert np.array_equal(rs.Dataset(tmp_path / "data")["obs"], old)
    (draft,) = tmp_path.glob("data.draft-*")
    assert len(rs.Dataset(draft)) == 4
    assert len(run(tmp_path, steps=20, overwrite=True)) == 20
    assert set(tmp_path.iterdir()) == {tmp_path / "data", draft}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_and_the_summary(tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run(tmp_path, lambda: Count(on_step=lambda env: {"cost": 1}), [(None, 7), (zeros, 2)], progress=True)
    out, err = capsys.readouterr()
    assert "100%" in err if is_terminal else not err
    assert "policy 0 (random): 2 episodes" in out and "policy 1 (zeros): 0 episodes" in out
    assert "return  mean 6" in out and "cost    mean 3" in out and "steps/s" in out


class Misshapen(Count):
    def step(self, action):
        return 1.0, *super().step(action)[1:]


class Graphs(Count):
    observation_space = spaces.Dict(links=spaces.Sequence(spaces.Discrete(2)))


def discrete():
    return Count(actions=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "quota"),
        ({"episodes": 1}, "both"),
        ({"steps": -1}, "steps"),
        ({"steps": 2.5}, "steps"),
        ({"steps": None, "episodes": [1, 2], "num_envs": 3}, "each of 3 envs"),
        ({"tasks": {"tag": 1}}, "tasks"),
        ({"num_envs": 1, "workers": 2}, "num_envs"),
        ({"worker": 2}, "worker"),
        ({"engine": "dask"}, "engine"),
        ({"resume": True, "overwrite": True}, "both"),
        ({"policy": 3}, "policy"),
        ({"policy": [(None, 4)]}, "sum"),
        ({"policy": lambda obs: np.zeros(len(obs))}, r"action: expected shape \(1, 1\).*got \(1,\)"),
        ({"policy": lambda obs: np.zeros(len(obs)), "workers": 1}, "action: expected shape"),
        ({"policy": lambda obs: (np.zeros((len(obs), 1)), None)}, r"action: expected one array .*got a tuple"),
        ({"policy": lambda obs: np.full(len(obs), 0.5), "env": discrete}, "action: expected int64 values, got 0.5"),
        ({"env": Misshapen}, r"obs: expected shape \(2,\), got \(\)"),
        ({"env": Graphs}, "obs/links"),
        ({"env": 3}, "env"),
        ({"env": [Count()] * 2}, "same object"),
        ({"env": [Count, discrete]}, "same spaces"),
        ({"noise": 0.1}, "noise"),
    ],
)
def test_bad_input_is_refused_by_name_and_leaves_nothing(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(tmp_path, **{"steps": 5, **options})
    assert not list(tmp_path.iterdir())
