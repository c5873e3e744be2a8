import pytest

from helpers.acting import DATA
from rollstore.errors import FormatError
from rollstore.policies.checkpoints.ding.config import read_config

SAVED = DATA / "ding/cartpole_dqn/formatted_total_config.py"
TYPED = '''
"""An experiment."""
import os
from copy import deepcopy
from easydict import EasyDict
import torch.nn as nn

os.environ["OMP_NUM_THREADS"] = "1"
envs, seed = 2 * 4, 3
big: bool = envs > 4
base = dict(nstep=1, model={"sizes": [64] * 2 + [32], "activation": nn.Tanh()})
config = dict(
    exp_name=f"run_seed{seed}",
    env=dict(collector_env_num=envs, stop_value=int(1e6), replay_path="{}/video".format("run")),
    policy=dict(**deepcopy(base), discount_factor=1 - 0.5**2 if big else 0.9, path=os.getcwd()),
)
config = EasyDict(config)
main_config = config
main_config.policy.nstep += 2
config["env"].update(n_evaluator_episode=-(-5))
if seed == 3:
    config.env.env_id = "CartPole-v%d" % 1
create_config = EasyDict(env=dict(type="cartpole"))

if __name__ == "__main__":
    for seed in range(5):
        train(main_config, seed)
'''


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.py").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "config.py")


def test_a_config_as_people_type_it(tmp_path):
    config = written(tmp_path, TYPED)
    assert config.get("exp_name") == "run_seed3"
    assert config.section("env") == {
        "collector_env_num": 8,
        "stop_value": 1_000_000,
        "replay_path": "run/video",
        "n_evaluator_episode": 5,
        "env_id": "CartPole-v1",
        "type": "cartpole",
    }
    assert config.get("policy.model.sizes") == [64, 64, 32]
    assert (config.count("policy.nstep", 1), config.fraction("policy.discount_factor", 1)) == (3, 0.75)
    with pytest.raises(FormatError, match=r"line 15: policy\.path depends on `os\.getcwd\(\)`.*main_config"):
        config.get("policy.path")


def test_a_config_saved_on_windows(tmp_path):
    config = written(tmp_path, SAVED.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert config.main == read_config(SAVED).main
    assert config.get("env.manager.episode_num") == float("inf")


def test_the_file_is_not_run(tmp_path):
    ran = str(tmp_path / "ran")
    config = written(tmp_path, f"import os\nos.mkdir({ran!r})\nx = os.mkdir({ran!r})\n{SAVED.read_text()}")
    assert config.get("policy.nstep") == 3
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("for key in 'ab': main_config.policy[key] = 1", "cannot follow `for key"),
        ("tune(main_config)", r"cannot follow `tune\(main_config\)`"),
        ("result = tune(main_config.policy)", "cannot follow `result = tune"),
        ("main_config = tune()", r"main_config is `tune\(\)`"),
        ("from other import main_config", "main_config is `from other import main_config`"),
        ("main_config.polcy.nstep = 1", "cannot follow"),
        ("main_config.policy.nstep = 9**9**9", "policy.nstep depends on"),
        ("main_config.policy.nstep = 2.5", "policy.nstep to be a whole number from 1 up, got 2.5"),
        ("main_config.policy.nstep = '3'", "got '3'"),
        ("create_config = None", "set create_config to a dict"),
        ("main_config = dict(", "not valid Python"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        written(tmp_path, f"{SAVED.read_text()}\n{line}\n").count("policy.nstep", 1)
