import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.shell import error_of, invoke, run, run_json, write, write_mixed

COMMANDS = ["collect", "evaluate", "info", "plot", "convert", "export", "filter", "merge", "verify"]


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    assert f"  {command} " in run("--help").stdout
    assert f"Usage: rollstore {command} [OPTIONS]" in run(command, "-h").stdout


def test_version_and_wrong_usage():
    assert run("--version").stdout == f"rollstore {rs.__version__}\n"
    assert "collect, evaluate" in error_of("colect", code=2)
    assert "rollstore info --help" in error_of("info", code=2)


def test_info_leaves_fragments_out_of_the_figures(tmp_path):
    facts = run_json("info", write_mixed(tmp_path / "data"))
    assert (facts["env"], facts["steps"], facts["episodes"], facts["fragments"]) == ("Toy-v0", 21, 5, 1)
    assert facts["ends"] == {"terminated": 2, "truncated": 2, "cut": 1}
    good, poor = facts["policies"]
    assert (good["name"], good["steps"], good["episodes"]) == ("good", 11, 3)
    assert good["return"] == {"mean": -15, "std": pytest.approx(50**0.5), "min": -20, "max": -10}
    assert (poor["cost"]["mean"], poor["length"]["mean"]) == (5, 5)

    text = rows(run("info", tmp_path / "data").stdout)
    assert "0 good 11 3 -15.0 7.07 -20.0 -10.0 1.5 5" in text
    assert "all 21 5 -27.5 17.1 -50.0 -10.0 3.25 5" in text


def test_info_imports_neither_torch_nor_gymnasium(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "rollstore", "info", write_mixed(tmp_path / "data")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Toy-v0" in result.stdout and "numpy" in imported
    assert not imported & {"torch", "gymnasium", "matplotlib", "rollstore.collection", "rollstore.formats"}


def test_info_shows_every_kind_of_space(tmp_path):
    parts = (spaces.Discrete(3, start=1), spaces.MultiBinary(4), spaces.MultiDiscrete([2, 5]), spaces.Text(7))
    space = spaces.Dict(arm=spaces.Box(-np.arange(1.0, 9), np.inf, dtype=np.float64), rest=spaces.Tuple(parts))
    text = rows(run("info", write(tmp_path / "data", [], space=space, dtypes={"obs/arm": "float32"})).stdout)
    assert "episodes 0" in text
    assert [line for line in text if line.startswith("obs")] == [
        f"{line} (raw, 0 bytes)"
        for line in [
            "obs/arm Box float64[8] from [-1, -2, -3, -4, -5, -6, ...] to inf, stored as float32",
            "obs/rest/0 Discrete(3, start=1)",
            "obs/rest/1 MultiBinary(4)",
            "obs/rest/2 MultiDiscrete([2, 5])",
            "obs/rest/3 Text(1 to 7 characters)",
        ]
    ]


def test_info_takes_any_metadata_and_a_nan_return(tmp_path):
    metadata = {"env": "mine", "policies": ["first"], "source": "lab", "saved_from": [1], "collect": 3, "note": "a\nb"}
    path = write(tmp_path / "data", [(np.nan, 2, 0, "terminated"), (1, 1, 2, "cut")], metadata=metadata)
    assert {"env mine", "source lab", "note a b", "2 unnamed 1 1 - - - - -"} <= set(rows(run("info", path).stdout))
    first, other = run_json("info", path)["policies"]
    assert (first["name"], first["return"]["mean"], other["return"]["mean"]) == ("first", None, None)


def test_info_on_something_else(tmp_path):
    assert "no dataset at" in error_of("info", tmp_path / "absent")
    (tmp_path / "steps.npz").write_bytes(b"PK")
    assert "rollstore convert" in error_of("info", tmp_path / "steps.npz")


def test_verify_checks_all_and_fails_if_one_is_damaged(tmp_path):
    good, bad = (write(tmp_path / name, [(1, 500, 0, "truncated")]) for name in ("good", "bad"))
    assert run("verify", good, bad).stdout.count(": ok") == 2
    value = rs.Dataset(bad)[250]["obs"].tobytes()
    (file,) = (file for file in bad.rglob("*") if file.is_file() and value in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(value, bytes(8)))

    assert "bad" in error_of("verify", bad)
    result = invoke("verify", bad, tmp_path / "absent", good, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, False)
    assert [each["ok"] for each in report["datasets"]] == [False, False, True]
