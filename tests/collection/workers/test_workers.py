"""Worker processes: how they start, what reaches them, and how they fail."""

import errno
import os
import signal
import threading
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from helpers.interpreter import run_script
from helpers.systems import WINDOWS, die, not_portable, unix_only
from helpers.toy_envs import Count, check_episodes, children, same_steps, varied_env, zeros
from rollstore import WorkerError, system
from rollstore.collection.workers import fork, processes


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = children()
    yield
    assert children() <= before


def run(tmp_path, env, policy=None, name="data", **options):
    return rs.collect(env, policy, tmp_path / name, **{"progress": False, "seed": 0, "workers": 2, **options})


def failing_in_env_3(fail):
    def on_step(env):
        if env.steps == 20:
            fail()

    return [Count, Count, Count, lambda: Count(on_step=on_step)]


def test_the_total_equals_the_envs_own_counters(tmp_path):
    class Counted(Count):
        def close(self):
            with open(tmp_path / "counts", "a") as file:
                print(os.getpid(), self.steps, file=file)

    data = run(tmp_path, lambda: Counted(lambda tag: 1 + tag % 9), episodes=50, num_envs=8)
    pids, steps = np.loadtxt(tmp_path / "counts", np.int64).T
    assert len(steps) == 8 and steps.sum() == len(data)
    assert len(set(pids) - {os.getpid()}) == 2
    check_episodes(data)


def test_an_error_names_its_env_and_keeps_the_data(tmp_path):
    def broken_joint():
        raise KeyError("knee")

    with pytest.raises(WorkerError, match=r"(?s)worker 1 .* in env 3: KeyError: 'knee'.*in broken_joint"):
        run(tmp_path, failing_in_env_3(broken_joint), steps=10**9)
    data = rs.Dataset(tmp_path / "data")
    assert data.episodes["length"][data.episodes["env"] == 3].sum() == 19


def test_an_error_in_this_process_is_itself(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        run(tmp_path, failing_in_env_3(lambda: 1 / 0), steps=10**9, workers=0)
    assert caught.value.__notes__ == ["Raised in env 3."]


def test_an_os_error_stays_one(tmp_path):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space left") as caught:
        run(tmp_path, failing_in_env_3(full), steps=10**9)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (die, "code 15 in env 3" if WINDOWS else r"signal 9 \(SIGKILL\) in env 3"),
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGTERM), r"signal 15 \(SIGTERM\) in env 3", marks=unix_only),
        (lambda: os._exit(7), "exited with code 7 in env 3"),
        (lambda: time.sleep(1000), r"(?s)timed out in env 3.*in on_step"),
    ],
)
def test_a_worker_that_dies_or_hangs(tmp_path, fail, message):
    with pytest.raises(WorkerError, match=message):
        run(tmp_path, failing_in_env_3(fail), steps=10**9, step_timeout=2)
    rs.Dataset(tmp_path / "data").verify()


def test_a_worker_that_ignores_the_request_to_end_is_killed(tmp_path, monkeypatch):
    def deaf():
        signal.signal(system.END_SIGNAL, signal.SIG_IGN)
        time.sleep(1000)

    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.5)
    with pytest.raises(WorkerError, match="timed out"):
        run(tmp_path, failing_in_env_3(deaf), steps=10**9, step_timeout=1)


def test_a_slow_env_holds_up_only_its_own_worker(tmp_path):
    flag = tmp_path / "other worker finished"

    def wait_for_the_other(env):
        while not flag.exists():
            time.sleep(0.01)

    envs = [lambda: Count(on_step=wait_for_the_other), lambda: Count(on_step=lambda e: e.steps == 300 and flag.touch())]
    assert len(run(tmp_path, envs, episodes=[1, 100])) == 303


def test_warnings_reach_the_caller(tmp_path):
    with pytest.warns(UserWarning, match="wobbly"):
        run(tmp_path, lambda: Count(on_step=lambda env: warnings.warn("wobbly", stacklevel=1)), steps=10)


def test_what_cannot_be_pickled_says_so(tmp_path):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"pickling.*lock"):
        run(tmp_path, Count, lambda obs: lock and zeros(obs), steps=10)


def test_envs_that_use_the_global_generator_differ_between_workers(tmp_path):
    np.random.seed(0)
    data = run(tmp_path, lambda: Count(1, on_step=lambda env: {"x": np.random.random()}), episodes=2, info=["x"])
    assert len(set(data["info"]["x"])) == 2


def test_a_process_with_threads_is_not_forked_and_gets_the_same_data(tmp_path):
    gym.register("Toy-v0", varied_env)
    usual = run(tmp_path, "Toy-v0", name="usual", steps=300, num_envs=4)
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        with fork.forking() as can_fork:
            assert not can_fork
        assert same_steps(usual, run(tmp_path, "Toy-v0", steps=300, num_envs=4))
    finally:
        stop.set()
        thread.join()
        del gym.registry["Toy-v0"]


UNGUARDED = """
import importlib.util, sys, threading, time
import numpy as np, rollstore as rs
from helpers import toy_envs

print("top of the script")
threading.Thread(target=time.sleep, args=(99,), daemon=True).start()

class Mine(toy_envs.Count):
    pass

spec = importlib.util.spec_from_file_location("plugin", "elsewhere/plugin.py")
plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(plugin)
import trained
trained.WEIGHT[0] = 0.75
mix = [(plugin.Half(), 2), (trained.policy, 2)]
print(rs.collect(Mine, mix, "data", workers=2, progress=False)["action"].ravel().tolist(), "torch" in sys.modules)
"""


def test_a_script_without_a_main_guard_and_with_its_own_modules(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/plugin.py").write_text(
        "import rollstore as rs\nclass Half(rs.Policy):\n def act(self, obs, *_): return [[0.5]] * len(obs), None, {}"
    )
    (tmp_path / "trained.py").write_text("WEIGHT = [0.0]\ndef policy(obs): return [WEIGHT] * len(obs)")
    assert run_script(tmp_path, UNGUARDED) == "top of the script\n[0.5, 0.5, 0.75, 0.75] False\n"


AFTER_TRAINING = """
import os, threading, numpy as np, torch, rollstore as rs
from helpers import toy_envs
from rollstore.collection.workers.fork import forking

def can_fork():
    with forking() as possible:
        return possible

def train():
    big = torch.ones(600, 600, requires_grad=True)
    (big @ big).tanh().sum().backward()
    return float((np.ones((600, 600)) @ np.ones((600, 600)))[0, 0])

def policy(obs):
    with torch.enable_grad():
        train()
    pooled = len(os.listdir("/proc/self/task")) - threading.active_count()
    return np.full((len(obs), 1), torch.get_num_threads() / 4 - (pooled > 0))

train()
print(can_fork() or torch.cuda.is_available(), flush=True)
seen = lambda fields, infos: os.write(1, b"%a " % fields["action"].item())
rs.evaluate(toy_envs.Count(1), policy, episodes=2, workers=2, on_step=seen)
print(train())
"""


BESIDE_OUR_THREADS = """
import os, sys, threading, rollstore as rs
from helpers import toy_envs

env = toy_envs.Count(50)
buffer = rs.ReplayBuffer(10_000, env.observation_space, env.action_space)
background = rs.Collector(env, None, buffer)
background.collect(steps=80)
background.start()
sampler = rs.Sampler(buffer, 4096, device=None, prefetch=2)
sampler.sample()
writer = rs.DatasetWriter("open", env.observation_space, env.action_space)
rs.Collector(toy_envs.Count(50), None, writer).collect(steps=80)

def is_forked():
    with rs.Collector(Marked, None, None, workers=1) as collector:
        collector.collect(steps=10)
        return collector.call("has_mark")

class Marked(toy_envs.Count):
    def has_mark(self):
        return hasattr(sys.modules["sys"], "mark")

sys.mark = True
print(len(os.listdir("/proc/self/task")) >= 4, is_forked())
taken = background.totals.steps
while background.totals.steps == taken:
    pass
done = threading.Event()
threading.Thread(target=done.wait).start()
print(is_forked())
done.set()
background.close()
writer.close()
"""


@not_portable
def test_workers_are_forked_beside_our_own_threads_but_no_others(tmp_path):
    assert run_script(tmp_path, BESIDE_OUR_THREADS) == "True [True]\n[False]\n"


@not_portable
def test_a_parent_that_has_used_its_thread_pools_forks_safely(tmp_path):
    lines = run_script(tmp_path, AFTER_TRAINING).splitlines()
    assert (lines[0], lines[-1]) == ("True", "0.25 0.25 600.0")
