import copy
import pickle
from collections import namedtuple
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from helpers.optional import need
from rollstore.compat import ding
from rollstore.policies.checkpoints.ding.config import read_config

DATA = Path(__file__).parent.parent / "data/ding"
CONFIG = str(DATA / "cartpole_dqn/formatted_total_config.py")
BEST, WEAK = (str(DATA / f"cartpole_dqn/{name}.pth.tar") for name in ("ckpt_best", "iteration_400"))
Timestep = namedtuple("Timestep", "obs reward done info")


def cartpole(**changes):
    """The saved pair of configs, with `a__b=1` setting main_config.a.b."""
    config = read_config(Path(CONFIG))
    for key, value in changes.items():
        *parents, last = key.split("__")
        section = config.main
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return config.main, config.create


def rows_of(path):
    return pickle.loads(Path(path).read_bytes())


def column(rows, key):
    return np.stack([np.asarray(row[key]) for row in rows])


def layout(row):
    return {key: (value.dtype, value.shape) if torch.is_tensor(value) else type(value) for key, value in row.items()}


class Ladder:
    """A DI-engine env. It climbs to a rung that depends on its seed, and reports ten times its return."""

    observation_space = action_space = None

    def __init__(self, cfg):
        self.log = cfg["log"]

    def seed(self, seed, dynamic_seed=True):
        np.random.RandomState(seed)
        self.top, self.dynamic = 2 + seed % 7, dynamic_seed

    def reset(self):
        self.observation_space, self.action_space = gym.spaces.Box(0, 9, (4,)), gym.spaces.Discrete(2)
        self.rung = 0
        return np.zeros(4, np.float32)

    def step(self, action):
        assert action.shape == (1,) and not self.dynamic
        self.rung += 1
        done = self.rung == self.top
        self.log += [self.top] * done
        info = {"eval_episode_return": np.float32([10 * self.top])} if done else {}
        return Timestep(np.full(4, self.rung, np.float32), np.float32([1]), done, info)

    def close(self):
        self.log.append("closed")


def test_eval_has_di_engines_score_and_leaves_no_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    score = ding.eval(CONFIG, load_path=BEST)
    assert type(score) is float and score == 200
    assert not list(tmp_path.iterdir())


def test_eval_takes_the_first_weights_available():
    configs = cartpole(policy__learn__learner__load_path=BEST)
    unchanged = copy.deepcopy(configs)
    assert ding.eval(configs) == 200
    assert ding.eval(configs, load_path=WEAK) < 60
    assert ding.eval(configs, state_dict=torch.load(BEST), load_path=WEAK) == 200
    assert configs == unchanged


def test_eval_runs_distinct_episodes_and_repeats_with_its_seed():
    starts = []

    class Watched(gym.Wrapper):
        def reset(self, **options):
            obs, info = self.env.reset(**options)
            starts.append(tuple(obs))
            return obs, info

    setting = [lambda cfg: Watched(gym.make(cfg["id"])), None, [{"id": "CartPole-v1"}] * 2]
    assert ding.eval(CONFIG, 3, setting, load_path=WEAK) == ding.eval(CONFIG, 3, setting, load_path=WEAK)
    assert len(set(starts[:4])) == 4 and starts[:4] == starts[4:]


def test_eval_on_di_engine_envs_uses_their_own_score():
    log = []
    score = ding.eval(cartpole(env__n_evaluator_episode=9), 0, [Ladder, [], [{"log": log}] * 2], load_path=WEAK)
    assert log[9:] == ["closed"] * 2 and len(set(log[:9])) > 2
    assert score == pytest.approx(10 * np.mean(log[:9]))


def test_eval_saves_replays(tmp_path):
    need("imageio_ffmpeg"), need("pygame")
    configs = cartpole(env__replay_path=str(tmp_path / "unused"), env__n_evaluator_episode=1)
    ding.eval(configs, load_path=WEAK, replay_path=str(tmp_path / "video"))
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".mp4"] and not (tmp_path / "unused").exists()


def test_demo_data_has_whole_windows_and_the_right_discount(tmp_path):
    ding.collect_demo_data(cartpole(policy__nstep=1), 0, 100, str(tmp_path / "one.pkl"), state_dict_path=WEAK)
    ding.collect_demo_data(CONFIG, 0, 100, str(tmp_path / "three.pkl"), state_dict_path=WEAK)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.pkl", "three.pkl"]
    one, three = rows_of(tmp_path / "one.pkl"), rows_of(tmp_path / "three.pkl")
    assert len(one) == len(three) == 100
    assert layout(one[0]) == layout(rows_of(DATA / "cartpole_dqn/episodes.pkl")[0][0])
    ends = [t for t, row in enumerate(one) if row["done"] or t == 99]
    assert len(ends) > 2
    for t, row in enumerate(three):
        last = min(t + 2, next(end for end in ends if end >= t))
        m = last - t + 1
        assert t in ends or torch.equal(one[t]["next_obs"], one[t + 1]["obs"])
        assert torch.equal(row["obs"], one[t]["obs"]) and torch.equal(row["next_obs"], one[last]["next_obs"])
        assert (row["reward"].tolist(), row["done"]) == ([1] * m + [0] * (3 - m), one[last]["done"])
        assert row["value_gamma"] == pytest.approx(0.97**m)


def test_demo_data_as_hdf5_at_the_configs_path(tmp_path):
    h5py = need("h5py")
    configs = cartpole(policy__collect__data_type="hdf5", policy__collect__save_path=str(tmp_path / "new/expert.pkl"))
    ding.collect_demo_data(configs, 0, 64, state_dict=torch.load(WEAK))
    expected = np.load(DATA / "cartpole_dqn/expected.npz")
    with h5py.File(tmp_path / "new/expert_demos.hdf5") as file:
        assert set(file) == {"obs", "action", "reward", "next_obs", "done"}
        for key, values in file.items():
            original = expected[f"samples_nstep3_demos/{key}"]
            assert (values.dtype, values.shape) == (original.dtype, original.shape)


@pytest.mark.parametrize("count", [1, 5])
def test_episodic_data_is_whole_one_step_episodes(tmp_path, count):
    ding.collect_episodic_demo_data(CONFIG, 0, count, tmp_path / "e.pkl", state_dict_path=WEAK)
    episodes = rows_of(tmp_path / "e.pkl")
    assert len({tuple(episode[0]["obs"].tolist()) for episode in episodes}) == len(episodes) == count
    for episode in episodes:
        assert layout(episode[0]) == layout(rows_of(DATA / "cartpole_dqn/episodes.pkl")[0][0])
        assert column(episode, "done").tolist() == [False] * (len(episode) - 1) + [True]
        assert abs(episode[-1]["next_obs"][2]) > 0.2


def test_episodic_data_from_di_engine_envs_as_train_samples(tmp_path):
    log, configs = [], cartpole(policy__collect__collector__get_train_sample=True)
    setting = [Ladder, [{"log": log}] * 3, None]
    ding.collect_episodic_demo_data(configs, 0, 4, tmp_path / "e.pkl", setting, state_dict_path=WEAK)
    assert column(rows_of(tmp_path / "e.pkl"), "reward").shape == (sum(log[:4]), 3)


class SAC(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu = nn.Linear(3, 1)

    def forward(self, obs, mode):
        return {"logit": [self.mu(obs), torch.ones(len(obs), 1)]}


def torque_of(rows):
    obs, next_obs = column(rows, "obs"), column(rows, "next_obs")
    return ((next_obs[:, 2] - obs[:, 2]) / 0.05 - 15 * obs[:, 1]) / 3


def test_sac_through_model_stores_its_unscaled_samples(tmp_path):
    configs = {"env": {"act_scale": True}, "policy": {}}, {"env": {"type": "pendulum"}, "policy": {"type": "sac"}}
    weights = {"model": {"mu.weight": torch.zeros(1, 3), "mu.bias": torch.zeros(1)}}
    with pytest.raises(ValueError, match="'sac' policy as model="):
        ding.collect_demo_data(configs, 0, 10, tmp_path / "d.pkl", state_dict=weights)
    ding.collect_demo_data(configs, 0, 10, tmp_path / "d.pkl", model=SAC(), state_dict=weights)
    rows = rows_of(tmp_path / "d.pkl")
    assert layout(rows[0]) == layout(rows_of(DATA / "pendulum_sac/episodes.pkl")[0][0])
    action = column(rows, "action")[:, 0]
    assert action.std() > 0.2 and np.abs(action).max() < 1
    np.testing.assert_allclose(torque_of(rows), 2 * action, atol=1e-4)


def test_di_engines_discrete_pendulum(tmp_path):
    configs = {"env": {"act_scale": True, "continuous": False}}, {"env": {"type": "pendulum"}}
    weights = {"weight": torch.zeros(11, 3), "bias": torch.eye(11)[8]}
    ding.collect_demo_data(configs, 0, 5, tmp_path / "d.pkl", model=nn.Linear(3, 11), state_dict=weights)
    rows = rows_of(tmp_path / "d.pkl")
    assert column(rows, "action").tolist() == [[8]] * 5
    np.testing.assert_allclose(torque_of(rows), 1.2, atol=1e-4)


def demos_of(tmp_path, kind, model, count, env="cartpole", **policy):
    configs = {"env": {"act_scale": True}, "policy": policy}, {"env": {"type": env}, "policy": {"type": kind}}
    ding.collect_demo_data(configs, 0, count, tmp_path / "d.pkl", model=model, state_dict=model.state_dict())
    return rows_of(tmp_path / "d.pkl")


class Fixed(nn.Module):
    def __init__(self, key, *values):
        super().__init__()
        self.key, self.values = key, nn.Parameter(torch.tensor(values))

    def forward(self, obs):
        return {self.key: self.values.repeat(len(obs), 1)}


@pytest.mark.parametrize(
    ("kind", "settings", "nstep", "gamma"),
    [
        ("rainbow", {}, 3, 0.99**3),
        ("dqn_command", {"nstep": 2}, 2, 0.97**2),
        ("dqn", {}, 1, None),
        ("ppo", {"nstep": 3}, 1, None),
    ],
)
def test_rows_span_what_the_policys_own_class_makes_them(tmp_path, kind, settings, nstep, gamma):
    row = demos_of(tmp_path, kind, Fixed("logit", 0.0, 1.0), 9, **settings)[0]
    assert (len(row["reward"]), row.get("value_gamma")) == (nstep, pytest.approx(gamma))


@pytest.mark.parametrize(
    ("kind", "settings", "share"), [("dqn", {}, 1), ("ppo_pg", {}, 0.6), ("sql", {"learn": {"alpha": 0.25}}, 0.835)]
)
def test_stochastic_policies_sample_their_demos(tmp_path, kind, settings, share):
    rows = demos_of(tmp_path, kind, Fixed("logit", 0.0, float(np.log(1.5))), 600, **settings)
    assert column(rows, "action").mean() == pytest.approx(share, abs=0.05)


def test_td3_adds_its_noise(tmp_path):
    rows = demos_of(tmp_path, "td3", Fixed("action", 0.0), 300, "pendulum", collect={"noise_sigma": 0.2})
    assert column(rows, "action").std() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("r2d2", {}, "recurrent.*Install DI-engine"),
        ("impala", {}, "Install DI-engine"),
        (None, {"nstep": 3}, "policy.discount_factor"),
    ],
)
def test_rows_that_cannot_be_known_are_refused(tmp_path, kind, settings, message):
    with pytest.raises(ValueError, match=message):
        demos_of(tmp_path, kind, Fixed("logit", 0.0, 1.0), 9, **settings)
    assert not list(tmp_path.iterdir())


def test_a_config_file_runs_only_with_trust(tmp_path):
    source = "import json\nmain_config = json.loads('{}')\ncreate_config = dict(env=dict(type='cartpole'))"
    (tmp_path / "config.py").write_text(source)
    with pytest.raises(ValueError, match="trust=True"):
        ding.eval(tmp_path / "config.py", load_path=WEAK)
    assert ding.eval(tmp_path / "config.py", load_path=WEAK, trust=True) > 5


def test_a_gymnasium_id_names_the_env():
    main, _ = cartpole(env__env_id="CartPole-v1")
    assert ding.eval((main, {}), load_path=BEST) > 200


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"type": "smac"}, "'smac'.*env_setting="),
        ({"type": "my_cartpole", "env_id": "CartPole-v1"}, "'my_cartpole'.*env_setting="),
        ({"type": "cartpole", "import_names": ["my.cartpole"]}, "'cartpole'.*env_setting="),
        ({"type": "atari", "env_id": "PongNoFrameskip-v4"}, "'atari'.*env_setting="),
        ({"type": "cartpole", "env_id": "CartPol-v1"}, "'CartPol-v1'.*env_setting="),
        ({"type": "mujoco", "env_id": "Hopper-v4", "norm_obs": {"use_norm": True}}, "norm_obs.*env_setting="),
    ],
)
def test_an_env_that_cannot_be_rebuilt_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        ding.eval(({}, {"env": env}), load_path=BEST)


def test_other_mistakes_write_nothing(tmp_path):
    path = tmp_path / "d.pkl"
    with pytest.raises(ValueError, match="HDF5 layout cannot hold episodes"):
        ding.collect_episodic_demo_data(cartpole(policy__collect__data_type="hdf5"), 0, 2, path, state_dict_path=WEAK)
    with pytest.raises(ValueError, match="unroll_len"):
        ding.collect_demo_data(cartpole(policy__collect__unroll_len=4), 0, 8, path, state_dict_path=WEAK)
    with pytest.raises(ValueError, match="state_dict_path="):
        ding.collect_demo_data(CONFIG, 0, 8, path)
    with pytest.raises(ValueError, match="expert_data_path"):
        ding.collect_demo_data(CONFIG, 0, 8, state_dict_path=WEAK)
    with pytest.raises(ValueError, match="collect_count"):
        ding.collect_demo_data(CONFIG, 0, 0, path, state_dict_path=WEAK)
    with pytest.raises(TypeError, match="main_config, create_config"):
        ding.eval(cartpole()[0], load_path=BEST)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("run", "threshold"), [("cartpole_dqn", 27.0), ("pendulum_sac", -119)])
@pytest.mark.parametrize("name", ["transitions_nstep3", "filtered_nstep3"])
def test_conversion_equals_di_engines_but_for_the_discount(tmp_path, run, threshold, name):
    source, expected = DATA / run / "episodes.pkl", np.load(DATA / run / "expected.npz")
    if name == "filtered_nstep3":
        ding.episode_to_transitions_filter(str(source), str(tmp_path / "t.pkl"), 3, threshold)
    else:
        ding.episode_to_transitions(str(source), str(tmp_path / "t.pkl"), 3)
    rows = rows_of(tmp_path / "t.pkl")
    for key in ("obs", "action", "reward", "next_obs", "done", "collect_iter"):
        np.testing.assert_array_equal(column(rows, key), expected[f"{name}/{key}"], strict=True)
    corrected = expected[f"{name}/value_gamma"] * np.where(expected[f"{name}/done"], 0.99, 1)
    np.testing.assert_allclose(column(rows, "value_gamma"), corrected)


@pytest.fixture
def five_steps(tmp_path):
    step = {"action": torch.tensor([0]), "logit": torch.ones(2)}
    episode = [
        {
            **step,
            "obs": torch.tensor([t]),
            "next_obs": torch.tensor([t + 1]),
            "reward": torch.tensor([10.0 * (t + 1)]),
            "done": t == 4,
        }
        for t in range(5)
    ]
    (tmp_path / "e.pkl").write_bytes(pickle.dumps([episode]))
    return tmp_path / "e.pkl"


def test_conversion_with_another_gamma_keeps_other_keys(five_steps, tmp_path):
    ding.episode_to_transitions(five_steps, tmp_path / "t.pkl", 3, gamma=0.5)
    rows = rows_of(tmp_path / "t.pkl")
    assert column(rows, "reward").tolist() == [[10, 20, 30], [20, 30, 40], [30, 40, 50], [40, 50, 0], [50, 0, 0]]
    assert column(rows, "next_obs")[:, 0].tolist() == [3, 4, 5, 5, 5]
    assert column(rows, "value_gamma").tolist() == [0.125, 0.125, 0.125, 0.25, 0.5]
    assert column(rows, "logit").shape == (5, 2)
    ding.episode_to_transitions(five_steps, tmp_path / "t.pkl", 1)
    assert [layout(row) for row in rows_of(tmp_path / "t.pkl")] == [layout(row) for row in rows_of(five_steps)[0]]


def test_a_filter_that_keeps_nothing_says_so(five_steps, tmp_path):
    with pytest.warns(UserWarning, match="empty; the best has 150"):
        ding.episode_to_transitions_filter(five_steps, tmp_path / "t.pkl", 2, 151)
    assert rows_of(tmp_path / "t.pkl") == []


def test_flat_converted_or_unsafe_input_is_refused(five_steps, tmp_path):
    flat, output = tmp_path / "flat.pkl", tmp_path / "t.pkl"
    ding.episode_to_transitions(five_steps, flat, 3)
    for nstep in (1, 3):
        with pytest.raises(ValueError, match="got a flat list"):
            ding.episode_to_transitions(flat, output, nstep)
    flat.write_bytes(pickle.dumps([rows_of(flat)]))
    with pytest.raises(ValueError, match="already n-step"):
        ding.episode_to_transitions(flat, output, 3)
    flat.write_bytes(pickle.dumps([[{"obs": print}]]))
    with pytest.raises(ValueError, match="print"):
        ding.episode_to_transitions(flat, output, 3)
    assert not output.exists()


@pytest.mark.parametrize(("retired", "newest"), [("Hopper-v3", "Hopper-v5"), ("Pendulum-v0", "Pendulum-v1")])
def test_a_retired_env_names_the_version_to_use(retired, newest):
    with pytest.raises(ValueError, match=f"no longer has {retired}. Set env.env_id to '{newest}'"):
        ding.eval(
            cartpole(env__env_id=retired), state_dict={"model": nn.Linear(4, 2).state_dict()}, model=nn.Linear(4, 2)
        )
