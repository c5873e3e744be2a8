import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import rollstore as rs
from helpers.optional import need
from helpers.shell import OMNISAFE, error_of, invoke, run, run_json
from helpers.systems import unix_only

OWN_CODE = """
import gymnasium as gym
import numpy as np
import rollstore as rs

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 100, (1,)), gym.spaces.Discrete(3)

    def __init__(self, length=3, loud=False, label="plain"):
        self.default, self.loud, self.label = length, loud, label

    def reset(self, *, seed=None, options=None):
        if self.loud:
            print("resetting")
        self.length, self.time = (options or {}).get("length", self.default), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "letters": len(self.label), "cost": 0.5}
        return np.full(1, self.time, np.float32), float(action), self.time == self.length, False, info

def make(**arguments):
    return Walk(**arguments)

def two(obs):
    return np.full(len(obs), 2)

def broken(obs):
    raise KeyError("no such weight")

class One(rs.Policy):
    def act(self, obs, state, context):
        return np.ones(len(obs), int), None, None

def doubled(fields):
    return {"reward": 2 * fields["reward"]} if "reward" in fields else {}

def network():
    import torch
    return torch.nn.Linear(1, 3)

TASKS = [{"length": 1}, {"length": 5}]

if "OwnWalk-v0" not in gym.registry:
    gym.register("OwnWalk-v0", Walk)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_code", None)


def test_collect_gives_the_bits_of_the_python_call():
    options = "--steps 5e2 --workers 2 --num-envs 4 --seed 3 --noise gaussian:0.3 --env-kwargs g=5.0"
    result = run("collect", "Pendulum-v1", "data", *options.split())
    assert "500 steps" in result.stdout
    assert result.stderr == ""
    rollout = {"workers": 2, "num_envs": 4, "seed": 3, "noise": rs.policies.GaussianNoise(0.3)}
    expected = rs.collect("Pendulum-v1", None, "same", steps=500, env_kwargs={"g": 5.0}, progress=False, **rollout)
    np.testing.assert_equal(rs.Dataset("data")[:], expected[:])


def test_a_progress_bar_goes_to_stderr_and_the_summary_is_printed_once():
    result = run("collect", "CartPole-v1", "data", "--episodes", 3, "--progress")
    assert "100%" in result.stderr
    assert result.stdout.count("policy 0") == 1


@pytest.mark.parametrize(("steps", "expected"), [([30, 12, 6], [30, 12, 6]), ([20], [7, 7, 6])])
def test_policies_have_their_quotas(steps, expected):
    policies = ["--policy", "own_code:two", "--policy", "own_code:One", "--policy", "random"]
    facts = run_json("collect", "own_code:make", "data", *policies, *(f"--steps={count}" for count in steps))
    assert [policy["name"] for policy in facts["policies"]] == ["two", "One", "random"]
    assert [policy["steps"] for policy in facts["policies"]] == expected
    assert [policy["return"]["mean"] for policy in facts["policies"][:2]] == [6, 3]


@pytest.mark.parametrize("env", ["own_code:make", "own_code:Walk", "own_code.py:make", "own_code:OwnWalk-v0"])
def test_own_env_and_policy_reach_the_workers(env):
    options = "--policy own_code:two --episodes 4 --workers 2 --env-kwargs length=5 --env-kwargs label=ab"
    run("collect", env, "data", *options.split(), "--info", "letters", "--preprocess", "own_code:doubled")
    data = rs.Dataset("data")
    assert data.episodes["return"].tolist() == [20] * 4
    assert data[0]["info"]["letters"] == 2


@pytest.mark.parametrize("arguments", ["loud=True", "loud=true", "loud=TRUE", '{"loud": true}'])
def test_json_parses_although_the_env_prints(arguments):
    result = run("collect", "own_code:make", "data", "--episodes=1", "--env-kwargs", arguments, "--progress", "--json")
    assert json.loads(result.stdout)["steps"] == 3
    assert "resetting" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tasks_from_a_file(tmp_path, encoding):
    (tmp_path / "tasks.json").write_text('[{"length": 2},\r\n {"length": 4}]', encoding)
    assert run_json("evaluate", "own_code:make", "--tasks", "tasks.json")["episodes"]["length"] == [2, 4]


def test_storage_options_and_tasks_from_a_module():
    run("collect", "own_code:make", "data", "--tasks", "own_code:TASKS", "--whole-info", "--dtypes", "obs=float16")
    data = rs.Dataset("data")
    assert data.episodes["length"].tolist() == [1, 5]
    assert data["obs"].dtype == np.float16
    assert data.episode(1)["infos"][-1]["time"] == 5


def test_episodes_for_each_env():
    assert sorted(run_json("evaluate", "own_code:make", "--episodes=1,3", "--num-envs=2")["episodes"]["env"]) == [
        0,
        1,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--steps=1,500", "steps", 1500),
        ("--episodes=1,000", "episodes", 1000),
        ("--episodes=1,500, --num-envs=2", "episodes", 501),
        ("--episodes=100,100 --num-envs=2", "episodes", 200),
        ("--episodes=1 --env-kwargs length=1,000", "steps", 1000),
    ],
)
def test_commas_in_numbers(flags, key, expected):
    assert run_json("collect", "own_code:make", "data", *flags.split())[key] == expected


def test_info_shows_the_arguments_that_were_given():
    run("collect", "own_code:make", "data", "--steps=3", "--no-seed-episodes", "--exclude=cost")
    (row,) = (line for line in run("info", "data").stdout.splitlines() if line.startswith("collect"))
    assert row.split(maxsplit=1)[1] == "steps=[3], seed_episodes=False, exclude=['cost']"
    assert "cost" not in rs.Dataset("data").extras


def test_false_in_capitals_is_false():
    assert "resetting" not in run("evaluate", "own_code:make", "--env-kwargs", "loud=FALSE").stdout


def test_rollout_flags_reach_the_python_call(monkeypatch):
    given = {}
    monkeypatch.setattr(rs, "evaluate", lambda env, policy, **options: given.update(options))
    flags = "--autoreset same_step --trust --action-mask --frame-stack 4 --arrays torch --no-clip-actions"
    run("evaluate", "CartPole-v1", *flags.split(), "--step-timeout=0", "--no-seed-episodes")
    expected = {"autoreset": "same_step", "trust": True, "action_mask": True, "frame_stack": 4, "arrays": "torch"}
    expected |= {"clip_actions": False, "step_timeout": None, "seed_episodes": False}
    assert {name: given[name] for name in expected} == expected


def test_a_refused_resume_names_the_flag_that_lets_it_go_on():
    run("collect", "own_code:make", "data", "--episodes=1")
    again = "collect", "own_code:make", "data", "--episodes=2", "--resume", "--env-kwargs", "label=other"
    assert "--assume-same env" in invoke(*again).stderr
    assert run_json(*again, "--assume-same", "env")["episodes"] == 2


def test_a_taken_path_is_kept_until_resume_or_overwrite():
    run("collect", "CartPole-v1", "data", "--episodes", 2)
    line = error_of("collect", "CartPole-v1", "data", "--episodes", 5)
    assert "--resume" in line and "--overwrite" in line and "=True" not in line
    assert run_json("collect", "CartPole-v1", "data", "--episodes", 5, "--resume")["episodes"] == 5
    assert run_json("collect", "CartPole-v1", "data", "--episodes", 1, "--overwrite")["episodes"] == 1


def test_evaluate_a_checkpoint_as_python_does():
    checkpoint = OMNISAFE / "sac_pendulum"
    found = run_json("evaluate", "Pendulum-v1", "--policy", checkpoint, "--episodes=3", "--num-envs=3", "--seed=1")
    expected = rs.evaluate("Pendulum-v1", checkpoint, episodes=3, num_envs=3, seed=1)
    assert found["episodes"]["return"] == expected.episodes["return"].tolist()
    assert found["return"] == expected.summary()._asdict()
    assert found["return"]["mean"] > -500


def test_a_state_dict_needs_its_model():
    import torch

    torch.save({"weight": torch.zeros(3, 1), "bias": torch.tensor([0.0, 0.0, 1.0])}, "weights.pt")
    assert "--model" in error_of("evaluate", "own_code:make", "--policy", "weights.pt")
    found = run_json("evaluate", "own_code:make", "--policy", "weights.pt", "--model", "own_code:network")
    assert (found["return"]["count"], found["return"]["mean"], found["cost"]["mean"]) == (10, 6, 1.5)


def test_one_episode_has_null_for_its_spread():
    assert run_json("evaluate", "CartPole-v1", "--episodes", 1)["return"]["std"] is None


def test_video(tmp_path):
    need("imageio_ffmpeg")
    need("pygame")
    assert "return" in run("evaluate", "CartPole-v1", "--episodes", 1, "--video", "films").stdout
    assert (tmp_path / "films" / "episode-0.mp4").stat().st_size > 1000


def test_engine_and_resources_are_passed_on(monkeypatch):
    from rollstore.collection.workers import engines

    asked = []
    monkeypatch.setattr(engines, "choose", lambda *given, **_: asked.append(given) or engines.LocalGroup)
    run("collect", "CartPole-v1", "data", "--steps=9", "--workers=3", "--engine=ray", "--resources", "GPU=0.25")
    assert asked == [("ray", 3, {"GPU": 0.25})]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("CartPole-v1 data", 2, "--steps, --episodes or --tasks"),
        ("CartPole-v1 data --steps 1.5", 2, "whole number"),
        ("CartPole-v1 data --steps 5 --steps 6", 2, "once for each --policy"),
        ("CartPole-v1 data --policy random --policy random --episodes 4", 2, "once for each --policy"),
        ("CartPole-v1 data --steps 5 --noise pink:1", 2, "gaussian:SIGMA"),
        ("CartPole-v1 data --steps 5 --env-kwargs g", 2, "KEY=VALUE"),
        ("CartPole-v1 data --steps 5 --model own_code:network", 2, "need a checkpoint"),
        ("CartPole-v1 data --steps 5 --episodes 5", 2, "got both"),
        ("CartPole-v1 data --episodes 1,500 --num-envs 2", 2, "write 1500 for a total"),
        ("CartPole-v1 data --steps 10.000", 2, "expected 10000"),
        ("CartPole-v1 data --steps nan", 2, "whole number"),
        ("CartPole-v1 data --steps 5 --workers -1", 2, "workers"),
        ("CartPole-v1 data --steps 5 --resume --overwrite", 2, "resume"),
        ("CartPol-v1 data --steps 5", 1, "CartPole"),
        ("CartPole-v1 data --steps 5 --policy missing.pt", 1, "no checkpoint at"),
        ("CartPole-v1 data --steps 5 --policy own_code:three", 1, "nothing named 'three'"),
        ("CartPole-v1 data --tasks own_code.py", 1, "JSON list"),
        ("absent_module:make data --steps 5", 1, "absent_module"),
        ("absent.py:make data --steps 5", 1, "no file absent.py"),
        ("own_code:make data --steps 5 --policy own_code:broken", 1, "KeyError: 'no such weight'"),
        ("own_code:make data --steps 5 --policy own_code:broken --workers 1", 1, "KeyError: 'no such weight'"),
    ],
)
def test_an_error_is_one_line_and_leaves_no_dataset(tmp_path, arguments, code, words):
    line = error_of("collect", *arguments.split(), code=code)
    assert words in line and "Traceback" not in line
    assert not (tmp_path / "data").exists()


def test_traceback_on_request():
    result = invoke("--traceback", "evaluate", "own_code:make", "--policy", "own_code:broken")
    assert result.exit_code == 1 and ", in broken\n" in result.stderr and "no such weight" in result.stderr


@unix_only
def test_ctrl_c_keeps_the_steps_and_says_how_to_go_on(tmp_path):
    command = [sys.executable, "-m", "rollstore", "collect", "CartPole-v1", "data", "--steps=1e12", "--workers=1"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as process:
        try:
            while not (tmp_path / "data" / "dataset.json").exists() or not len(rs.Dataset("data")):
                assert process.poll() is None
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGINT)
            (line,) = process.communicate()[1].splitlines()
        finally:
            process.kill()
    assert process.returncode == 130
    assert "--resume" in line
    rs.Dataset("data").verify()
