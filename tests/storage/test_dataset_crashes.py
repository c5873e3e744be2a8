"""Kills, concurrent writers, failed overwrites, and full or read-only disks. ROLLSTORE_KILLS sets how many kills."""

import gc
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import rollstore as rs
from helpers import steady_writer
from helpers.dataset_model import CHOICE, NUMBER, add_counting, checksums, counting_dataset
from helpers.optional import unavailable
from helpers.steady_writer import ENVS, check, open_writer, rounds, write_for_ever
from helpers.systems import KILLED, PROCESSES, die, linux_only, unix_only
from rollstore.storage.folder import is_dataset

KILLS = int(os.environ.get("ROLLSTORE_KILLS", "24"))
KILLS_PER_DATASET = 4
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@contextmanager
def child_process(function, *arguments, **options):
    """A child that is killed at the end, if it is still there."""
    child = PROCESSES.Process(target=function, args=arguments, kwargs=options)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


@contextmanager
def writing(path, run, flush_every, **options):
    """A child that writes until it is killed at the end. Gives its messages, and all of them in a list afterwards."""
    (pipe, theirs), heard = multiprocessing.Pipe(duplex=False), []
    with pipe:

        def messages():
            with suppress(EOFError, BrokenPipeError):
                while True:
                    heard.append(pipe.recv())
                    yield heard[-1]

        with child_process(write_for_ever, path, run, flush_every, theirs, **options) as child:
            theirs.close()
            yield messages(), heard
        assert child.exitcode in KILLED
        list(messages())


@pytest.mark.parametrize("seed", range(-(-KILLS // KILLS_PER_DATASET)))
def test_a_kill_at_any_moment_keeps_what_was_flushed(tmp_path, seed):
    rng, path, kept = np.random.default_rng(seed), tmp_path / "data", {}
    for run in range(seed, seed + KILLS_PER_DATASET):
        with writing(path, run, rng.choice([1, 1, 7, 200]), append=True) as (messages, heard):
            # After the first message alone, the kill falls in the making of the dataset or of the segment.
            list(itertools.islice(messages, rng.choice([1, 2, 4])))
            time.sleep(10 ** rng.uniform(-4, -1.5))
        found = check(rs.Dataset(path)) if is_dataset(path) else {}
        assert found.items() >= kept.items()
        assert all(found.get((run, env), 0) >= heard[-1] for env in range(ENVS))
        kept = found
    with open_writer(path, append=True) as writer:
        next(rounds(writer, 9999))
    assert check(rs.Dataset(path)) == kept | {(9999, env): 1 for env in range(ENVS)}


def die_in_the_sixth_episode(path, steps, flush):
    writer = rs.DatasetWriter(path, NUMBER, CHOICE)
    for number in range(5):
        add_counting(writer, 100 * number, 3)
    add_counting(writer, 500, steps, end=None)
    if flush:
        writer.flush()
    while len(rs.Dataset(path)) < 15:
        time.sleep(0.02)
    die()


@pytest.mark.parametrize(("steps", "flush"), [(2, False), (0, True), (2, True)])
def test_ended_episodes_are_committed_unasked_and_a_flushed_one_reads_as_cut(tmp_path, steps, flush):
    with child_process(die_in_the_sixth_episode, tmp_path, steps, flush) as child:
        child.join(60)
        assert child.exitcode in KILLED
    table, cut = counting_dataset(tmp_path, [4], append=True).episodes, bool(steps and flush)
    assert table["length"].tolist() == [3] * 5 + [2] * cut + [4]
    assert table["end"].tolist() == ["terminated"] * 5 + ["cut"] * cut + ["terminated"]


def test_a_dataset_is_read_while_it_is_written(tmp_path):
    with writing(tmp_path, 0, 1, append=True) as (first, _), writing(tmp_path, 1, 3, append=True) as (second, _):
        snapshots = []
        assert (next(first), next(second)) == (0, 0)
        for flushed in itertools.islice(zip(first, second, strict=False), 10):
            snapshots.append((flushed, rs.Dataset(tmp_path)))
            snapshots[-1][1].verify()
        lengths = [len(data) for _, data in snapshots]
    assert len(lengths) == 10 and lengths == sorted(lengths)
    for (flushed, data), length in zip(snapshots, lengths, strict=True):
        counts = check(data)
        assert sum(counts.values()) == length
        assert all(counts[run, env] >= flushed[run] for run in range(2) for env in range(ENVS))


def append_after(barrier, path, run):
    barrier.wait(60)
    with open_writer(path, append=True, metadata={"note": "shared", f"run {run}": run}) as writer:
        list(itertools.islice(rounds(writer, run), 40))


@pytest.mark.parametrize("kind", ["processes", "threads"])
def test_writers_that_start_at_once_share_one_new_dataset(tmp_path, kind):
    context = PROCESSES
    barrier, path = context.Barrier(6), tmp_path / "new" / "data"
    if kind == "threads":
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda run: append_after(barrier, path, run), range(6)))
    else:
        children = [context.Process(target=append_after, args=(barrier, path, run)) for run in range(6)]
        for action in "start", "join":
            for child in children:
                getattr(child, action)()
        assert [child.exitcode for child in children] == [0] * 6
    assert check(rs.Dataset(path)) == {(run, env): 40 for run in range(6) for env in range(ENVS)}
    assert rs.Dataset(path).metadata.items() >= {f"run {run}": run for run in range(6)}.items()


def test_threads_share_one_writer(tmp_path):
    def feed(env):
        for at in range(500):
            writer.add([at], [env], [1], [at + 1], [at % 50 == 49], [False], envs=[env])

    with rs.DatasetWriter(tmp_path, NUMBER, CHOICE, num_envs=4) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(feed, range(4)))
    steps = rs.Dataset(tmp_path)[:]
    assert all(steps["obs"][steps["action"] == env].tolist() == list(range(500)) for env in range(4))


@linux_only
def test_a_forked_child_leaves_its_parents_writer_alone(tmp_path):
    def meddle():
        with pytest.raises(RuntimeError, match="append=True"):
            add_counting(writer, 70, 1)
        writer.close()

    counting_dataset(tmp_path / "data", [9])
    with rs.DatasetWriter(tmp_path / "data", NUMBER, CHOICE, overwrite=True) as writer:
        add_counting(writer, 0, 2, end=None)
        with child_process(meddle) as child:
            child.join(60)
            assert child.exitcode == 0
        add_counting(writer, 2, 1)
    assert rs.Dataset(tmp_path / "data").episode(0)["obs"].tolist() == [0, 1, 2]


def test_an_exception_or_a_forgotten_close_keeps_the_steps(tmp_path):
    with pytest.raises(KeyboardInterrupt), rs.DatasetWriter(tmp_path, NUMBER, CHOICE) as writer:
        add_counting(writer, 0, 1, end=None)
        raise KeyboardInterrupt
    add_counting(rs.DatasetWriter(tmp_path, NUMBER, CHOICE, append=True), 10, 1, end=None)
    script = """
import sys, gymnasium, rollstore as rs
data = rs.Dataset(sys.argv[1])
writer = rs.DatasetWriter(sys.argv[1], data.observation_space, data.action_space, append=True)
writer.add(20, 0, 0, 21, False, False)
raise SystemExit(3)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 3
    assert rs.Dataset(tmp_path)["obs"].tolist() == [0, 10, 20]


def test_only_an_overwrite_that_closes_replaces_the_old_data(tmp_path):
    path = counting_dataset(tmp_path / "data", [2]).path
    before = checksums(path)
    with (
        pytest.warns(match="unchanged.*draft"),
        pytest.raises(ZeroDivisionError),
        rs.DatasetWriter(path, NUMBER, CHOICE, overwrite=True) as writer,
    ):
        add_counting(writer, 50, 1)
        raise ZeroDivisionError
    (draft,) = tmp_path.glob("data.draft-*")
    assert rs.Dataset(draft)["obs"].tolist() == [50]
    shutil.rmtree(draft)
    with pytest.raises(TypeError, match="metadata"):
        rs.DatasetWriter(path, NUMBER, CHOICE, overwrite=True, metadata={"bad": object()})
    assert checksums(path) == before and list(tmp_path.iterdir()) == [path]

    with pytest.warns(match="unchanged.*draft"):
        add_counting(rs.DatasetWriter(path, NUMBER, CHOICE, overwrite=True), 60, 1)
        gc.collect()
    assert rs.Dataset(next(tmp_path.glob("data.draft-*")))["obs"].tolist() == [60]
    with writing(path, 0, 1, overwrite=True) as (messages, _):
        assert list(itertools.islice(messages, 3)) == [0, 1, 2]
    assert checksums(path) == before

    assert counting_dataset(path, [1, 1], overwrite=True)["obs"].tolist() == [0, 100]


@unix_only
def test_a_writer_follows_a_moved_folder_and_says_when_it_is_gone(tmp_path):
    writer = rs.DatasetWriter(tmp_path / "data", NUMBER, CHOICE)
    (tmp_path / "data").rename(tmp_path / "moved")
    add_counting(writer, 0, 2)
    writer.flush()
    assert len(rs.Dataset(tmp_path / "moved")) == 2
    add_counting(writer, 2, 1, end=None)
    counting_dataset(tmp_path / "moved", [1], overwrite=True)
    with pytest.raises(FileNotFoundError):
        writer.close()


def in_own_mounts(folder, mount, *command):
    """Runs a command after `mount`, which is on "$0", the folder, and which nobody else sees."""
    shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*shell, mount, folder], capture_output=True).returncode:
        unavailable("a file system cannot be mounted here")
    subprocess.run([*shell, f'{mount} && exec "$@"', folder, *command], check=True)


def test_a_full_disk_is_an_os_error_and_what_was_committed_stays(tmp_path):
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0"'
    in_own_mounts(tmp_path, mount, sys.executable, steady_writer.__file__, tmp_path / "data")


def test_a_folder_that_cannot_be_replaced_says_where_the_new_data_is(tmp_path):
    path = counting_dataset(tmp_path / "data", [2, 1]).path
    script = """
import sys, rollstore as rs
try:
    rs.save(rs.Dataset(sys.argv[1]).select([1]), sys.argv[1], overwrite=True)
except OSError as error:
    sys.exit("data.draft-" not in str(error))
sys.exit("it was replaced")
"""
    in_own_mounts(path, 'mount --bind "$0" "$0"', sys.executable, "-c", script, path)
    assert [len(rs.Dataset(folder)) for folder in sorted(tmp_path.iterdir())] == [3, 1]


def test_a_dataset_opens_on_a_read_only_disk(tmp_path):
    counting_dataset(tmp_path / "data", [2, 1])
    script = """
import errno, pickle, sys, rollstore as rs
data = pickle.loads(pickle.dumps(rs.Dataset(sys.argv[1])))
data.verify()
assert sorted(rs.Sampler(data, 3, order="epoch", device=None).sample()["obs"]) == [0, 1, 100]
try:
    rs.save(data, sys.argv[1], overwrite=True)
except OSError as error:
    sys.exit(error.errno != errno.EROFS)
sys.exit("the disk can be written")
"""
    mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"'
    in_own_mounts(tmp_path, mount, sys.executable, "-c", script, tmp_path / "data")
