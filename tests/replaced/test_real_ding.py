"""rollstore beside the real `ding.entry`, on every classic-control config. Run by `make test-replaced`."""

import pickle
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import ding.entry
import dizoo.classic_control
import h5py
import numpy as np
import pytest
import torch
from ding.config import compile_config
from ding.envs import get_env_cls
from ding.policy import create_policy
from ding.utils import POLICY_REGISTRY
from dizoo.classic_control.cartpole.envs import CartPoleEnv

import rollstore as rs
from rollstore.compat import ding as compat
from rollstore.compat.ding import stock_policy

FILES = {
    file.stem.removesuffix("_config"): file
    for file in Path(dizoo.classic_control.__file__).parent.glob("*/config/[!_]*.py")
}
EVERY_CONFIG = pytest.mark.parametrize("name", sorted(FILES))


def config_of(name):
    file = FILES[name]
    module = import_module(f"dizoo.classic_control.{file.parents[1].name}.config.{file.stem}")
    main, create = deepcopy(module.main_config), deepcopy(module.create_config)
    create.env_manager.type = "base"
    main.policy.cuda = main.policy.multi_gpu = False
    main.policy.collect = {**main.policy.get("collect", {}), "data_type": "naive"}
    main.env.update(collector_env_num=2, evaluator_env_num=2, n_evaluator_episode=2, replay_path=None)
    return main, create


def compiled(config):
    return compile_config(config[0], auto=True, create_cfg=config[1], save_cfg=False)


def fresh_policy(config, modes=("eval",)):
    torch.manual_seed(1)
    return create_policy(compiled(config).policy, enable_field=modes)


def fresh_weights(config):
    return {"model": fresh_policy(config)._model.state_dict()}


def one_start(config):
    """An `env_setting` whose episodes all start alike, so that both sides meet the same ones."""
    settings = compiled(config).env

    class OneStart(get_env_cls(settings)):
        def seed(self, seed, dynamic_seed=True):
            self._seed, self._dynamic_seed = 7, False

    return [OneStart, [settings] * 2, [settings] * 2]


def demos(entry, config, count, weights, **options):
    entry.collect_demo_data(config, 0, count, "demos.pkl", state_dict=weights, **options)
    return pickle.loads(Path("demos.pkl").read_bytes())


def episodes(entry, config, weights):
    entry.collect_episodic_demo_data(config, 0, 2, "episodes.pkl", one_start(config), state_dict=weights)
    return pickle.loads(Path("episodes.pkl").read_bytes())


def layout(value):
    if isinstance(value, dict):
        return {key: layout(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [layout(part) for part in value]
    return (value.dtype, tuple(value.shape)) if torch.is_tensor(value) else type(value)


def theirs_or_skip(call):
    try:
        return call()
    except Exception as error:
        pytest.skip(f"DI-engine itself fails: {error!r:.100}")


def prepared(name):
    config = theirs_or_skip(lambda: config_of(name))
    return config, theirs_or_skip(lambda: fresh_weights(config))


@EVERY_CONFIG
def test_eval_gives_di_engines_return(name):
    config, weights = prepared(name)
    setting = one_start(config)
    expected = theirs_or_skip(lambda: ding.entry.eval(config, 0, setting, state_dict=weights))
    got = compat.eval(config, 0, setting, state_dict=weights)
    assert np.isfinite(compat.eval(config, state_dict=weights))
    draws_when_evaluated = config[1].policy.type == "iqn"
    assert draws_when_evaluated or got == pytest.approx(expected, rel=1e-4)


@EVERY_CONFIG
def test_demos_have_di_engines_rows(name):
    config, weights = prepared(name)
    expected = theirs_or_skip(lambda: demos(ding.entry, config, 4, weights))
    got = demos(compat, config, 4, weights)
    assert len(got) == 4 and layout(got[0]) == layout(expected[0])


@pytest.mark.parametrize(
    ("name", "key"),
    [("cartpole_ppo", "adv"), ("cartpole_pg", "return"), ("cartpole_bc", "action"), ("pendulum_d4pg", "value_gamma")],
)
def test_policies_run_that_di_engines_entry_points_fail_on(name, key):
    config, weights = prepared(name)
    assert np.isfinite(compat.eval(config, state_dict=weights))
    assert key in demos(compat, config, 4, weights)[0]


@pytest.mark.parametrize("name", ["cartpole_ngu", "cartpole_sqn"])
def test_a_failure_of_di_engines_policy_is_named(name):
    config, weights = prepared(name)
    with pytest.raises(ValueError, match=r"DI-engine's own .* policy fails"):
        demos(compat, config, 4, weights)


@EVERY_CONFIG
def test_episodes_equal_di_engines_if_its_policy_draws_nothing(name):
    config, weights = prepared(name)
    config[0].policy.collect.collector = {**config[0].policy.collect.get("collector", {}), "get_train_sample": False}
    expected = theirs_or_skip(lambda: episodes(ding.entry, config, weights))
    got = episodes(compat, config, weights)
    assert layout(got[0][1]) == layout(expected[0][1])

    for entry in (ding.entry, compat):
        entry.episode_to_transitions("episodes.pkl", f"{entry.__name__}.pkl", 2)
    theirs, ours = (pickle.loads(Path(f"{entry.__name__}.pkl").read_bytes()) for entry in (ding.entry, compat))
    for key in theirs[0].keys() & {"obs", "next_obs", "action", "reward", "done"}:
        torch.testing.assert_close([row[key] for row in ours], [row[key] for row in theirs])

    def actions(episode):
        return [row["action"].tolist() for row in episode]

    draws = actions(expected[0]) != actions(expected[1])
    assert draws == (actions(got[0]) != actions(got[1]))
    if not draws:
        for key in expected[0][0].keys() & {"obs", "next_obs", "action", "reward", "done"}:
            torch.testing.assert_close([row[key] for row in got[0]], [row[key] for row in expected[0]])


@pytest.fixture
def uninstall(monkeypatch):
    return lambda: monkeypatch.setattr("rollstore.compat.ding.entry.is_installed", lambda: False)


def distance_from_eval(rows, policy):
    best = policy.eval_mode.forward({number: row["obs"] for number, row in enumerate(rows)})
    return np.mean([float((row["action"] - best[number]["action"]).abs().sum()) for number, row in enumerate(rows)])


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize(
    "name",
    [f"cartpole_{name}" for name in ("dqn", "c51", "sql", "pg", "ppopg", "ppo", "a2c", "sac")]
    + [f"pendulum_{name}" for name in ("ddpg", "td3", "sac", "ppo")],
)
def test_demos_explore_as_much_as_di_engines(name, installed, uninstall):
    config = config_of(name)
    policy = fresh_policy(config, ["collect", "eval"])
    weights = {"model": policy._model.state_dict()}
    if not installed:
        uninstall()
    rows = demos(compat, config, 600, weights, model=None if installed else policy._model)
    greedy = {"eps": 0.0} if "eps" in policy.cfg.other else {}
    drawn = policy.collect_mode.forward({number: row["obs"] for number, row in enumerate(rows)}, **greedy)
    expected = distance_from_eval([{**row, **drawn[number]} for number, row in enumerate(rows)], policy)
    assert distance_from_eval(rows, policy) == pytest.approx(expected, rel=0.25, abs=1e-5)


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("left_out", ["nstep", "discount_factor"])
@pytest.mark.parametrize("name", ["cartpole_dqn", "cartpole_rainbow"])
def test_a_policy_has_its_own_defaults(name, left_out, installed, uninstall):
    config = config_of(name)
    config[0].policy.nstep = 2
    config[0].policy.collect.n_sample = 100
    config[0].policy.pop(left_out)
    weights = fresh_weights(config)
    expected = demos(ding.entry, config, 1, weights)[0]
    if not installed:
        uninstall()
    rows = demos(compat, config, 40, weights, model=fresh_policy(config)._model)
    assert (len(rows[0]["reward"]), rows[0].get("value_gamma")) == (
        len(expected["reward"]),
        expected.get("value_gamma"),
    )
    if "value_gamma" in expected:
        gamma = expected["value_gamma"] ** (1 / len(expected["reward"]))
        assert [row["value_gamma"] for row in rows] == pytest.approx(
            [gamma ** int(row["reward"].sum()) for row in rows]
        )


@pytest.mark.parametrize("name", sorted(filter(None, stock_policy._KINDS)))
def test_the_defaults_that_serve_without_di_engine_are_its_own(name):
    kind, defaults = stock_policy._KINDS[name], POLICY_REGISTRY.get(name).default_config()
    assert defaults.collect.unroll_len == 1 and kind.noise_sigma == defaults.collect.get("noise_sigma")
    assert kind.gamma == defaults.get("discount_factor")
    assert kind.nstep == (defaults.get("nstep") if defaults.get("nstep_return", True) else None)
    assert kind.alpha is None or kind.alpha == defaults.learn.alpha


def test_episodic_train_samples_have_di_engines_rows():
    config, weights = prepared("cartpole_ppopg")
    theirs, ours = (episodes(entry, config, weights) for entry in (ding.entry, compat))
    assert layout(ours[0]) == layout(theirs[0]) and sum(row["done"] for row in ours) == 2


def test_hdf5_has_di_engines_arrays_and_a_seed_repeats_them():
    config = config_of("pendulum_sac")
    config[0].policy.collect.data_type = "hdf5"
    weights = fresh_weights(config)
    ding.entry.collect_demo_data(config, 0, 20, "theirs.pkl", state_dict=weights)
    generators = np.random.get_state()[1].copy(), torch.get_rng_state()
    for name in ("ours", "again"):
        compat.collect_demo_data(config, 0, 20, f"{name}.pkl", state_dict=weights)
    assert (generators[0] == np.random.get_state()[1]).all() and torch.equal(generators[1], torch.get_rng_state())
    with (
        h5py.File("theirs_demos.hdf5") as theirs,
        h5py.File("ours_demos.hdf5") as ours,
        h5py.File("again_demos.hdf5") as again,
    ):
        assert {key: (x.dtype, x.shape) for key, x in ours.items()} == {
            key: (x.dtype, x.shape) for key, x in theirs.items()
        }
        assert all(np.array_equal(ours[key], again[key]) for key in ours)


def test_an_endless_episode_is_cut_with_whole_windows():
    class Endless(CartPoleEnv):
        def step(self, action):
            return super().step(action)._replace(reward=np.float32([1]), done=False)

    config = config_of("cartpole_dqn")
    config[0].policy.nstep = 3
    rows = demos(compat, config, 30, fresh_weights(config), env_setting=[Endless, [{}] * 2, None])
    assert [row["reward"].tolist() for row in rows] == [[1, 1, 1]] * 30


def test_a_trained_experiment_loads_with_its_activation():
    config = config_of("cartpole_dqn")
    config[0].policy.model.activation = torch.nn.Tanh()
    config[0].env.stop_value = 1000
    policy = ding.entry.serial_pipeline(deepcopy(config), max_train_iter=2)
    checkpoint = max(Path(config[0].exp_name, "ckpt").glob("iteration_*"))
    saved = str(Path(config[0].exp_name, "formatted_total_config.py"))
    compat.collect_demo_data(saved, 0, 50, "demos.pkl", state_dict_path=checkpoint)
    assert distance_from_eval(pickle.loads(Path("demos.pkl").read_bytes()), policy) == 0
    data = rs.collect("CartPole-v1", checkpoint, "steps", steps=50, progress=False)
    rows = [
        {"obs": torch.tensor(obs), "action": action} for obs, action in zip(data["obs"], data["action"], strict=True)
    ]
    assert distance_from_eval(rows, policy) == 0


def test_a_plain_network_and_a_bare_config_still_serve():
    config = {"env": {}, "policy": {"nstep": 3}}, {"env": {"type": "cartpole"}, "policy": {"type": "dqn"}}
    network = torch.nn.Linear(4, 2)
    assert len(demos(compat, config, 5, network.state_dict(), model=network)[0]["reward"]) == 3
    assert compat.eval(config, state_dict=fresh_weights(config_of("cartpole_dqn"))) > 5


def test_a_config_file_imports_its_modules_only_with_trust(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_policy.py").write_text(
        "from ding.policy import DQNPolicy\nfrom ding.utils import POLICY_REGISTRY\n"
        "@POLICY_REGISTRY.register('mine')\nclass Mine(DQNPolicy): pass\n"
    )
    source = FILES["cartpole_dqn"].read_text().replace("type='dqn'", "type='mine', import_names=['my_policy']")
    Path("config.py").write_text(source.replace("replay_path=", "unused="))
    weights = fresh_weights(config_of("cartpole_dqn"))
    with pytest.raises(ValueError, match="trust=True"):
        compat.eval("config.py", state_dict=weights)
    assert "my_policy" not in sys.modules
    assert compat.eval("config.py", state_dict=weights, trust=True) > 5


def test_a_network_that_evaluates_its_config_needs_trust():
    Path("config.py").write_text(
        "main_config = dict(policy=dict(model=dict()))\n"
        "create_config = dict(env=dict(type='cartpole'), policy=dict(type='pd'))"
    )
    with pytest.raises(ValueError, match="runs its config: pass trust=True"):
        compat.eval("config.py", state_dict={"model": {}})
