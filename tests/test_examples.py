"""Every example runs to its end, briefly. Their results are in examples/README.md."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
A_RETURN = r"return +mean -?\d"
# The flags that make each one brief, and what its last lines show.
BRIEFLY = {
    "actor_learner.py": ("--steps 300", A_RETURN),
    "action_chunks.py": ("--episodes 4 --updates 10", A_RETURN),
    "decision_transformer.py": ("--steps 400 --updates 10 --episodes 2", A_RETURN),
    "dqn.py": ("--steps 1280", A_RETURN),
    "fast_td3.py": ("--steps 20 --envs 16 --batch-size 64", A_RETURN),
    "hindsight.py": ("--steps 2400", r"reaches the goal in \d+%"),
    "offline.py": ("--steps 400 --updates 20", A_RETURN),
    "ppo.py": ("--steps 4096", A_RETURN),
    "visuomotor.py": (f"{EXAMPLES.parent}/tests/data/robot/lerobot_v3/dataset --updates 5", r"the error is \d"),
    "quickstart.py": ("--steps 400", r"torch\.\w+ \[256"),
}


@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path):
    flags, ending = BRIEFLY[name]
    command = [sys.executable, EXAMPLES / name, *flags.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(ending, "\n".join(result.stdout.splitlines()[-3:]))
    assert f"python examples/{name}" in (EXAMPLES / "README.md").read_text()


def test_ppo_that_is_killed_ends_as_one_that_is_not(tmp_path):
    command = [sys.executable, EXAMPLES / "ppo.py", "--env", "Hopper-v5", "--steps", "1500", "--rollout", "32", "--run"]
    whole = subprocess.run([*command, tmp_path / "whole"], cwd=tmp_path, capture_output=True, text=True, check=True)
    with subprocess.Popen([*command, tmp_path / "killed"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        [process.stdout.readline() for _ in range(3)]
        process.kill()
    rest = subprocess.run([*command, tmp_path / "killed"], cwd=tmp_path, capture_output=True, text=True, check=True)
    first, second = ([line for line in run.stdout.splitlines() if "steps/s" not in line] for run in (whole, rest))
    assert len(second) < len(first) and first[-len(second) :] == second
    assert max(map(float, re.findall(r"first_ratio_error (\S+)", whole.stdout))) < 1e-5
