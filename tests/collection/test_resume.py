"""Interrupted runs, and resume=True."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import rollstore as rs
from helpers.systems import unix_only
from helpers.toy_envs import Count, check_episodes, is_gone, jobs, same_steps, varied, varied_env, wait_until, zeros
from rollstore.collection.loop.output import TargetOutput
from rollstore.collection.resume import split_steps
from rollstore.storage.folder import is_dataset


def run(path, env=varied_env, policy=zeros, **options):
    return rs.collect(env, policy, path, **{"progress": False, "seed": 0, "num_envs": 4, **options})


def interrupt(path, after, **options):
    def watch(fields, infos):
        nonlocal after
        if (after := after - len(infos)) <= 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(path, on_step=watch, **options)
    return rs.Dataset(path)


def finished(data):
    table = data.episodes
    done = table["end"] != "cut"
    return set(zip(table["id"][done].tolist(), table["length"][done].tolist(), strict=True))


def files(path):
    return {file.name: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize("quota", [{"episodes": 30}, {"episodes": [9, 0, 14, 7]}, {"tasks": jobs([9, 2, 30] * 8)}])
def test_resumed_episodes_equal_those_of_an_unbroken_run(tmp_path, quota):
    partial = interrupt(tmp_path / "a", 70, **quota)
    assert len(partial) >= 70 and "cut" in partial.episodes["end"]
    interrupt(tmp_path / "a", 40, resume=True, **quota)
    resumed, unbroken = run(tmp_path / "a", resume=True, seed=None, **quota), run(tmp_path / "b", **quota)
    assert same_steps(resumed, unbroken)
    assert all(np.array_equal(resumed.episodes[key], unbroken.episodes[key]) for key in ("id", "seed", "task"))


@pytest.mark.parametrize("after", [1, 150, 390, 400])
def test_resumed_steps_are_exact_and_keep_what_had_finished(tmp_path, after):
    kept = finished(interrupt(tmp_path / "a", after, steps=400))
    data = run(tmp_path / "a", steps=400, resume=True)
    assert len(data) == 400
    assert kept <= finished(data)
    assert (data.episodes["end"] == "cut").sum() <= 1
    check_episodes(data, varied)


@pytest.mark.parametrize("after", [50, 250])
def test_a_mix_resumes_in_either_policy(tmp_path, after):
    mix = [(zeros, 150), (lambda obs: zeros(obs) + 1, 250)]
    interrupt(tmp_path / "a", after, policy=mix)
    assert run(tmp_path / "a", policy=mix, resume=True)["action"].ravel().tolist() == [0] * 150 + [1] * 250


@pytest.mark.parametrize("quota", [{"steps": 333}, {"episodes": 9}, {"tasks": jobs([1, 2, 3])}])
def test_a_complete_dataset_is_left_alone(tmp_path, quota):
    run(tmp_path / "a", resume=True, workers=2, **quota)
    before = files(tmp_path / "a")
    run(tmp_path / "a", resume=True, workers=2, **quota)
    assert files(tmp_path / "a") == before


def test_quotas_are_totals_whatever_the_workers(tmp_path):
    run(tmp_path / "a", steps=200, workers=2)
    assert same_steps(run(tmp_path / "a", steps=900, resume=True), run(tmp_path / "b", steps=900, workers=2))
    with pytest.raises(ValueError, match="steps: expected a total of at least"):
        run(tmp_path / "a", steps=100, resume=True)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"env": "Acrobot-v1"}, {"deterministic": True}, {"steps": None, "episodes": 9}, {"info": True}],
)
def test_contradicting_arguments_are_refused(tmp_path, change):
    options = {"env": "CartPole-v1", "policy": None, "steps": 50}
    run(tmp_path / "a", **options)
    before = files(tmp_path / "a")
    with pytest.raises(ValueError, match=f"{next(iter(change))}: expected"):
        run(tmp_path / "a", resume=True, **{**options, "steps": 90, **change})
    assert files(tmp_path / "a") == before


def test_other_spaces_and_foreign_datasets_are_refused(tmp_path):
    run(tmp_path / "a", steps=5)
    with pytest.raises(ValueError, match="spaces"):
        run(tmp_path / "a", "Pendulum-v1", steps=50, resume=True, assume_same="env")
    rs.DatasetWriter(tmp_path / "b", Count.observation_space, Count().action_space).close()
    with pytest.raises(ValueError, match="resume"):
        run(tmp_path / "b", steps=5, resume=True)


def test_steps_are_split_around_what_shares_already_have():
    assert split_steps(10, 3) == [4, 3, 3]
    assert split_steps(10, 3, [0, 6, 1]) == [2, 6, 2]
    assert split_steps(10, 3, [3, 7, 0]) == [3, 7, 0]


SCRIPT = """
import sys, rollstore as rs
from helpers.toy_envs import slow_env, zeros
rs.collect(slow_env, zeros, sys.argv[1], num_envs=4, workers=int(sys.argv[2]), seed=0, progress=False, resume=True,
           **{sys.argv[3]: 10**6})
"""


@pytest.mark.parametrize(
    ("workers", "unit", "how"),
    [
        (2, "steps", "kill all"),
        (2, "episodes", "kill parent"),
        (0, "steps", "kill all"),
        pytest.param(2, "steps", "ctrl-c", marks=unix_only),
    ],
)
def test_a_killed_run_is_completed(tmp_path, workers, unit, how):
    path, kept = tmp_path / "data", set()
    for delay in np.random.default_rng(workers).uniform(0, 0.5, 2):
        command = [sys.executable, "-c", SCRIPT, path, str(workers), unit]
        process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE)
        try:
            wait_until(lambda kept=kept: is_dataset(path) and finished(rs.Dataset(path)) - kept)
            kept |= finished(rs.Dataset(path))
            pids = [child.pid for child in psutil.Process(process.pid).children()]
            time.sleep(delay)
        finally:
            if how == "ctrl-c":
                os.killpg(process.pid, signal.SIGINT)
            else:
                parent = psutil.Process(process.pid)
                for victim in (parent, *(parent.children() if how == "kill all" else ())):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        victim.kill()
        errors = process.communicate()[1].decode()
        assert errors.count("Traceback") == (how == "ctrl-c"), errors
        wait_until(lambda pids=pids: all(map(is_gone, pids)))
        assert kept <= finished(rs.Dataset(path))
        kept = finished(rs.Dataset(path))
    total = len(rs.Dataset(path)) + 500 if unit == "steps" else len(kept) + 50
    data = run(path, resume=True, workers=workers, **{unit: total})
    assert (len(data) if unit == "steps" else len(finished(data))) == total
    assert (data.episodes["end"] == "cut").sum() <= (max(1, workers) if unit == "steps" else 0)
    assert kept <= finished(data)
    data.verify()
    check_episodes(data, varied)


def test_a_surplus_that_was_never_trimmed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TargetOutput, "trim", lambda *args: None)
        untrimmed = run(tmp_path / "a", lambda: Count(9), steps=30, num_envs=8)
    assert len(untrimmed) > 30
    assert run(tmp_path / "a", lambda: Count(9), steps=30, resume=True).episodes["length"].tolist() == [9, 9, 9, 3]
