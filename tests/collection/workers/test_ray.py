"""`engine="ray"` on real Ray. The bodies marked `on_cluster` run in a network namespace, and share one cluster."""

import errno
import io
import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from tqdm import tqdm

import rollstore as rs
from helpers import isolation
from helpers.cluster_envs import Walk, assert_same, committed, gate, held, still, wait_until
from helpers.optional import need, unavailable
from helpers.ray_host import Host, far_node, on_cluster
from rollstore.storage.shares import ShareWriter

either_way = pytest.mark.parametrize("stream", ["0", "1"], ids=["shared", "streamed"])
collect = partial(rs.collect, seed=3, progress=False)


@pytest.fixture(scope="module")
def host():
    need("ray")
    if reason := isolation.obstacle():
        unavailable(f"Ray is tested only in a network namespace, and {reason}")
    host = Host()
    yield host
    host.close()


def hurry(monkeypatch, stream="0"):
    """Small pieces, sent often. Returns the list to which the size of each is added."""
    from rollstore.collection.workers import ray_proxy

    monkeypatch.setenv("ROLLSTORE_RAY_STREAM", stream)
    monkeypatch.setattr(ray_proxy, "REPORT_SECONDS", 0.1)
    monkeypatch.setattr(ray_proxy, "PACE", ray_proxy.PACE._replace(send_seconds=0.1, piece_bytes=100_000))
    sizes, take = [], ray_proxy.Proxy._take

    def counted(proxy, response):
        sizes.extend([response.payload.size] if isinstance(response.payload, np.ndarray) else [])
        return take(proxy, response)

    monkeypatch.setattr(ray_proxy.Proxy, "_take", counted)
    return sizes


def meanwhile(action, run):
    """Call `run` while `action` goes on in a thread."""
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(action)
        try:
            return run()
        finally:
            acting.result()


def all_held(folder, workers):
    """Wait until every worker stands at the gate, with some of its episodes in the dataset."""
    wait_until(lambda: len(held(folder)) == workers == len(set(committed(folder / "out/data") % workers)))


def assert_complete(data, folder):
    data.verify()
    assert data.episodes["id"].tolist() == list(range(120))
    np.testing.assert_equal(data[:], collect(Walk, still, folder / "local", episodes=120)[:])


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (None, {"steps": 1001, "workers": 3, "num_envs": 7, "info": True}),
        ([(still, 150), (None, 77)], {"workers": 2, "compress": True}),
        (None, {"episodes": [2, 0, 0, 0], "workers": 2, "num_envs": 4}),
        (None, {"tasks": [{"k": k} for k in range(9)], "workers": 0}),
        (None, {"steps": 0, "workers": 0}),
    ],
    ids=["more workers than CPUs", "mixed", "an idle worker", "tasks", "empty"],
)
@on_cluster
def test_ray_and_local_workers_give_the_same_dataset(tmp_path, monkeypatch, policy, options):
    sizes, theirs = hurry(monkeypatch), collect(Walk, policy, tmp_path / "local", **options)
    for stream in "01":
        assert not sizes
        monkeypatch.setenv("ROLLSTORE_RAY_STREAM", stream)
        ours = collect(Walk, policy, tmp_path / stream, engine="ray", **options)
        assert_same(ours, theirs)
        assert ours.metadata == theirs.metadata
        assert not list((tmp_path / stream).glob(".*"))
    assert sum(sizes) >= len(theirs)
    assert all(size <= 100_000 for size in sizes)


@on_cluster
def test_a_network_is_sent_once_and_one_bar_counts_for_all(tmp_path, monkeypatch):
    import ray
    import torch

    from rollstore.collection import shares

    class Actor(torch.nn.Linear):
        def forward(self, obs):
            return torch.distributions.Normal(super().forward(obs), 0.3)

    puts, put, bar = [], ray.put, tqdm(file=io.StringIO())
    monkeypatch.setattr(ray, "put", lambda value: (puts.append(value), put(value))[1])
    run = partial(collect, "Pendulum-v1", Actor(3, 1), steps=900, workers=2, num_envs=4)
    theirs = run(tmp_path / "local")
    monkeypatch.setattr(shares, "progress_bar", lambda *_: bar)
    assert_same(run(tmp_path / "ray", engine="ray"), theirs)
    assert len(puts) == 2  # The settings and the weights, each for both workers.
    assert bar.n == 900


@on_cluster
def test_evaluate_gives_the_same_episodes_and_brings_the_videos_home(tmp_path):
    imageio = need("imageio.v2")
    run = partial(rs.evaluate, Walk, None, episodes=2, workers=2, seed=1)
    stats = run(engine="ray", video=tmp_path / "films")
    np.testing.assert_equal(dict(stats.episodes), dict(run().episodes))
    frames = [len(imageio.mimread(tmp_path / f"films/episode-{k}.mp4")) for k in range(2)]
    assert frames == (stats.episodes["length"] + 1).tolist()


@either_way
@on_cluster
def test_a_killed_worker_is_retried_from_what_it_committed(tmp_path, monkeypatch, stream):
    def kill():
        all_held(tmp_path, 2)
        os.kill(held(tmp_path)[0], signal.SIGKILL)
        (tmp_path / "go").touch()

    hurry(monkeypatch, stream)
    run = partial(collect, partial(Walk, gate(tmp_path)), still, tmp_path / "out/data", episodes=120, workers=2)
    assert_complete(meanwhile(kill, partial(run, engine="ray")), tmp_path)
    assert len(list(tmp_path.glob("out/data/*-01.index"))) == 1


@either_way
@on_cluster
def test_an_attempt_that_was_given_up_and_lives_on_stores_nothing_twice(tmp_path, monkeypatch, stream):
    import ray

    from rollstore.collection.workers import ray_proxy

    def lose_touch(proxy, response):
        if not survivors and held(tmp_path) and len(committed(tmp_path / "out/data")):
            survivors.append(proxy._actor)
            raise ray_proxy._Lost
        return take(proxy, response)

    def open_gate():
        wait_until(lambda: len(held(tmp_path)) > 1)
        (tmp_path / "go").touch()

    hurry(monkeypatch, stream)
    survivors, take, kill = [], ray_proxy.Proxy._take, ray.kill
    monkeypatch.setattr(ray_proxy.Proxy, "_take", lose_touch)
    monkeypatch.setattr(ray, "kill", lambda actor: actor in survivors or kill(actor))
    run = partial(collect, partial(Walk, gate(tmp_path)), still, tmp_path / "out/data", episodes=120, workers=1)
    data = meanwhile(open_gate, partial(run, engine="ray"))
    kill(survivors[0])
    assert_complete(data, tmp_path)
    assert_same(rs.Dataset(tmp_path / "out/data"), data)


@either_way
@on_cluster
def test_a_share_that_a_stale_attempt_fences_off_is_run_again(tmp_path, monkeypatch, stream):
    def join_late():
        all_held(tmp_path, 1)
        ShareWriter(tmp_path / "out/data", share=0, num_envs=1).close()
        (tmp_path / "go").touch()

    hurry(monkeypatch, stream)
    run = partial(collect, partial(Walk, gate(tmp_path)), still, tmp_path / "out/data", episodes=120, workers=1)
    assert_complete(meanwhile(join_late, partial(run, engine="ray")), tmp_path)


@on_cluster
def test_a_node_without_the_folder_streams_and_may_be_killed(tmp_path, monkeypatch):
    def lose_node():
        all_held(tmp_path, 3)
        assert len(held(tmp_path, "far")) == 1
        kill()
        (tmp_path / "go").touch()

    sizes = hurry(monkeypatch)
    (tmp_path / "out").mkdir()
    run = partial(collect, partial(Walk, gate(tmp_path)), still, tmp_path / "out/data", episodes=120, workers=3)
    with far_node(tmp_path / "out") as kill:
        data = meanwhile(lose_node, partial(run, engine="ray"))
    assert sizes
    assert_complete(data, tmp_path)


@on_cluster
def test_resume_completes_what_a_killed_driver_left(tmp_path, monkeypatch):
    import ray

    hurry(monkeypatch, "1")
    script = (
        "import sys, rollstore as rs; from helpers.cluster_envs import *; folder = Path(sys.argv[1]); "
        "rs.collect(lambda: Walk(gate(folder)), still, folder / 'out/data', episodes=120, workers=1, seed=3, "
        "progress=False, engine='ray')"
    )
    address = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=os.environ | address) as driver:
        try:
            all_held(tmp_path, 1)
        finally:
            driver.kill()
    (tmp_path / "go").touch()
    assert 0 < len(committed(tmp_path / "out/data")) < 120
    data = collect(Walk, still, tmp_path / "out/data", episodes=120, workers=1, resume=True, engine="ray")
    assert_complete(data, tmp_path)
    wait_until(lambda: not psutil.pid_exists(held(tmp_path)[0]))


@either_way
@on_cluster
def test_ctrl_c_stops_the_workers_and_keeps_their_steps(tmp_path, monkeypatch, stream):
    def interrupt():
        wait_until(lambda: len(set(committed(path) % 2)) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    hurry(monkeypatch, stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    path, slow = tmp_path / "data", partial(Walk, lambda env: time.sleep(0.005))
    with pytest.raises(KeyboardInterrupt):
        meanwhile(interrupt, partial(collect, slow, still, path, steps=10**9, workers=2, num_envs=8, engine="ray"))
    kept = rs.Dataset(path)
    assert "cut" in kept.episodes["end"]  # Only a writer that is closed stores its open episodes.
    data = collect(Walk, still, path, steps=len(kept) + 300, workers=2, num_envs=8, resume=True, engine="ray")
    data.verify()
    assert len(data) == len(kept) + 300
    assert set(kept.episodes["id"][kept.episodes["end"] != "cut"]) <= set(data.episodes["id"])


@on_cluster
def test_errors_and_warnings_arrive_and_the_steps_before_them_are_kept(tmp_path, monkeypatch):
    def stumble(env):
        if env.steps == 40:
            warnings.warn("the floor is wet", stacklevel=1)
            raise ValueError("fell over")

    hurry(monkeypatch, "1")
    with pytest.warns(UserWarning, match="the floor is wet"), pytest.raises(rs.WorkerError) as caught:
        collect([Walk, partial(Walk, stumble)], still, tmp_path / "data", steps=10**9, workers=1, engine="ray")
    assert isinstance(caught.value, ValueError)
    assert all(part in str(caught.value) for part in ("worker 0", "in env 1", "fell over", "in stumble"))
    assert len(rs.Dataset(tmp_path / "data")) == 80


@on_cluster
def test_a_worker_that_hangs_or_always_dies_is_an_error(tmp_path, monkeypatch):
    from rollstore.collection.workers import ray_proxy

    monkeypatch.setattr(ray_proxy, "GRACE_SECONDS", 1.0)
    run = partial(collect, policy=still, steps=1000, workers=1, engine="ray")
    with pytest.raises(rs.WorkerError, match=r"(?s)timed out in env 0.*in wait_until"):
        run(partial(Walk, gate(tmp_path)), path=tmp_path / "hung", step_timeout=1)
    wait_until(lambda: not psutil.pid_exists(held(tmp_path)[0]), 60)
    monkeypatch.setenv("RAY_TASK_MAX_RETRIES", "0")
    with pytest.raises(rs.WorkerError, match=r"worker 0 .* Ray has given it up"):
        run(partial(Walk, lambda env: os._exit(1)), path=tmp_path / "dead")


@on_cluster
def test_a_worker_waits_for_a_slow_driver_and_a_full_disk_there_is_raised(tmp_path, monkeypatch):
    from rollstore.collection.workers import ray_proxy

    def count(env):
        (tmp_path / "steps").write_text(str(env.steps))

    def stall(proxy, response):
        if response.payload is None:
            return take(proxy, response)
        wait_until(lambda: time.time() - (tmp_path / "steps").stat().st_mtime > 1)
        raise OSError(errno.ENOSPC, "No space left on device")

    hurry(monkeypatch, "1")
    take = ray_proxy.Proxy._take
    monkeypatch.setattr(ray_proxy, "PACE", ray_proxy.PACE._replace(backlog_bytes=10_000))
    monkeypatch.setattr(ray_proxy.Proxy, "_take", stall)
    with pytest.raises(OSError, match="No space left"):
        collect(partial(Walk, count), still, tmp_path / "data", steps=10**9, workers=1, engine="ray")
    assert len(rs.Dataset(tmp_path / "data")) == 0


@on_cluster
def test_each_worker_gets_the_resources_that_it_asks_for(monkeypatch):
    import ray

    def check(env):
        assert ray.get_runtime_context().get_assigned_resources() == {"CPU": 0.5, "GPU": 0.25, "licence": 1}

    resources = {"num_cpus": 0.5, "GPU": 0.25, "licence": 1}
    assert rs.evaluate(partial(Walk, check), still, episodes=1, workers=1, engine="ray", resources=resources).steps
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="wait until such a node joins"):
        warnings.simplefilter("error", UserWarning)
        rs.evaluate(Walk, still, episodes=1, engine="ray", resources={"GPU": 8})
    for name in ("is_initialized", "init", "shutdown"):  # As if the call had started this cluster, which cannot grow.
        monkeypatch.setattr(ray, name, lambda *_, **__: None)
    with pytest.raises(ValueError, match="resources: expected a node with"):
        rs.evaluate(Walk, still, episodes=1, engine="ray", resources={"cpu": 1})


@on_cluster
def test_without_a_cluster_one_is_started_and_stopped(tmp_path):
    script = """if True:
        import signal, psutil, pytest, ray, rollstore as rs
        assert len(rs.collect("CartPole-v1", None, "data", steps=500, workers=1, engine="ray")) == 500
        assert not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        collector = rs.Collector("CartPole-v1", None, workers=1, engine="ray")
        collector.collect(steps=10)
        ray.shutdown()
        with pytest.raises(rs.WorkerError, match="Ray was shut down"):
            collector.close()
        assert not ray.is_initialized()
        assert not [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_ray_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install 'rollstore\[ray\]'"):
        collect(Walk, None, tmp_path / "data", steps=1, engine="ray")
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("resources", [2, {"GPU": "half"}, {"CPU": -1}, {"CPU": float("nan")}, {1: 1}])
def test_bad_resources_are_refused_before_ray_starts(resources):
    need("ray")
    with pytest.raises((TypeError, ValueError), match="resources: expected"):
        rs.evaluate(Walk, None, episodes=1, engine="ray", resources=resources)


def buffer_of(num_envs):
    return rs.ReplayBuffer(100_000, Walk.observation_space, Walk.action_space, num_envs=num_envs)


def by_seed(source):
    """Each episode's values, whatever order they arrived in."""
    episodes = (source.episode(position) for position in range(len(source.episodes["id"])))
    return {episode["seed"]: {key: episode[key] for key in episode if key != "id"} for episode in episodes}


def assert_true_steps(source):
    for episode in by_seed(source).values():
        at = episode["next_obs"]["at"]
        assert at.tolist() == [[episode["seed"] % 1000, t + 1] for t in range(len(at))]
        assert (episode["obs"]["at"] + [0, 1] == at).all() and (episode["reward"] == at[:, 1]).all()


@pytest.mark.parametrize("kind", ["buffer", "path", "writer"])
@on_cluster
def test_a_collector_on_ray_stores_what_local_workers_do(tmp_path, kind):
    def run(engine):
        path, weight = tmp_path / engine, np.zeros(1, np.float32)
        into = {"buffer": lambda: buffer_of(5), "path": lambda: path}.get(
            kind, lambda: rs.DatasetWriter(path, Walk.observation_space, Walk.action_space, num_envs=5, info=["t"])
        )()
        options = {"workers": 2, "num_envs": 5, "seed": 1, "info": ["t"] * (kind != "buffer")}
        with rs.Collector(Walk, lambda obs: still(obs) + weight, into, engine=engine, **options) as collector:
            for quota in ({"steps": 3}, {"steps": 101}, {"episodes": 7}, {"episodes": [1, 0, 2, 0, 1]}, {"steps": 9}):
                weight += 0.125
                assert collector.collect(**quota).steps
            collector.reset()
            collector.collect(tasks=[{"k": k} for k in range(3)])
        if kind == "writer":
            into.close()
        return by_seed(into if kind == "buffer" else rs.Dataset(path)), collector.totals

    (ours, totals), (theirs, expected) = run("ray"), run("local")
    np.testing.assert_equal(ours, theirs)
    np.testing.assert_equal(totals.episodes, expected.episodes)
    assert totals.steps == expected.steps


@on_cluster
def test_background_actors_on_ray_keep_the_ratio_and_get_weights_that_are_put_once(monkeypatch):
    import ray

    buffer, puts, put = buffer_of(4), [], ray.put
    with rs.Collector(Walk, still, buffer, workers=2, engine="ray") as collector:
        sampler = rs.Sampler(buffer, 32, device=None)
        collector.start(samples_per_insert=8, warmup=100)
        for _ in range(200):
            sampler.sample()
        time.sleep(0.5)
        assert 896 <= len(buffer) <= 900 + 4 * 64 + 16 + 8
        monkeypatch.setattr(ray, "put", lambda value: (puts.append(value), put(value))[1])
        collector.update_policy(lambda obs: still(obs) + 1)
        wait_until(lambda: max(sampler.sample()["action"].max() for _ in range(50)) == 1)
        assert len(puts) == 1
        assert collector.stop().steps == len(buffer)
    assert_true_steps(buffer)


@on_cluster
def test_a_learner_goes_on_when_a_node_is_lost_and_its_worker_starts_elsewhere(tmp_path):
    def mark(env):
        time.sleep(0.001)
        if env.steps == 5:
            (tmp_path / f"{'far' if os.environ.get('FAR') else 'near'}-{os.getpid()}").touch()

    buffer = buffer_of(3)
    (tmp_path / "hidden").mkdir()
    with far_node(tmp_path / "hidden") as kill:
        collector = rs.Collector(partial(Walk, mark), still, buffer, workers=3, engine="ray")
        sampler = rs.Sampler(buffer, 64, device=None)
        collector.start(samples_per_insert=16, warmup=300)
        wait_until(lambda: sampler.sample() and len(held(tmp_path)) == 3)
        kill()
    with collector:
        before = len(buffer)
        for _ in range(500):  # There is no room for the third worker.
            sampler.sample()
        assert len(buffer) > before + 1500 and len(held(tmp_path, "far")) == 1
        with far_node(tmp_path / "hidden"):
            wait_until(lambda: sampler.sample() and len(held(tmp_path, "far")) == 2)
            collector.stop()
            total = len(buffer)
            assert collector.collect(steps=90).steps == 90 and len(buffer) == total + 90 == collector.totals.steps
            collector.close()
    table = buffer.episodes
    assert len(set(table["seed"])) == len(table["seed"]) and (table["end"] == "cut").sum() <= 4
    assert_true_steps(buffer)


@on_cluster
def test_a_call_is_completed_by_the_successor_of_a_killed_worker(tmp_path):
    def kill():
        wait_until(lambda: len(held(tmp_path)) == 2 and len(buffer) == 120)
        os.kill(held(tmp_path)[0], signal.SIGKILL)
        (tmp_path / "go").touch()

    buffer = buffer_of(2)
    with rs.Collector(partial(Walk, gate(tmp_path)), still, buffer, workers=2, engine="ray") as collector:
        assert meanwhile(kill, partial(collector.collect, steps=300)).steps == len(buffer) == 300
    assert len(by_seed(buffer)) == len(buffer.episodes["id"])
    assert_true_steps(buffer)


def test_a_fraction_of_a_gpu_lies_within_one():
    need("ray")
    from rollstore.collection.workers.ray_cluster import _room

    assert [_room({"GPU": 2, "CPU": 2}, name, 0.4) for name in ("GPU", "CPU")] == [4, 5]
