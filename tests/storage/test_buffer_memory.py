"""What a buffer takes from the machine, and gives back."""

import gc
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need, unavailable
from helpers.stamped import STAMPS, add, make, running, write
from helpers.systems import not_portable

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and mounts a tmpfs"),
]

FRAMES = spaces.Box(0, 255, (84, 84), np.uint8)


def held(name):
    """A figure of this process's memory, in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def in_child(function):
    with running(function) as process:
        process.join(200)
        assert process.exitcode == 0


def fill(buffer, steps):
    frames = np.arange(251, dtype=np.uint8).repeat(84 * 84).reshape(-1, 84, 84)
    for step in range(steps):
        buffer.add(frames[step % 250], step, 1, frames[step % 250 + 1], step % 250 == 249, False)
    return buffer


@not_portable
def test_stacked_frames_are_stored_once():
    def measure():
        before = held("VmRSS")
        buffer = fill(rs.ReplayBuffer(10_040, FRAMES, STAMPS), 10_000)
        assert rs.Sampler(buffer, 32, frame_stack=4, device=None).sample()["next_obs"].shape == (32, 4, 84, 84)
        assert len(buffer) == 10_000 and 70e6 < held("RssShmem") < 72e6
        assert held("VmRSS") - held("RssFile") - before < 80e6

    in_child(measure)


def test_unused_capacity_takes_no_memory():
    def measure():
        before, buffer = held("RssAnon"), rs.ReplayBuffer(10_000_000, STAMPS, STAMPS)
        samplers = [
            rs.Sampler(buffer, 8, order=o, sequence_length=2, boundary="inside", device=None)
            for o in ("epoch", rs.Prioritized())
        ]
        for step in range(200):
            buffer.add(step, 0, 1, step + 1, False, False)
            assert step == 0 or all(sampler.sample()["obs"].max() <= step for sampler in samplers)
        assert held("RssAnon") - before + held("RssShmem") < 16e6

    in_child(measure)


def test_saving_and_sampling_the_copy_take_bounded_memory(tmp_path):
    def measure():
        buffer = fill(rs.ReplayBuffer(36_000, FRAMES, STAMPS), 35_000)
        before = held("VmHWM")
        data = rs.save(buffer, tmp_path / "data")
        assert held("VmHWM") - before < 50e6
        before = held("RssAnon")
        for order in ("epoch", "blocks"):
            counts = np.zeros(len(data), int)
            for batch in rs.Sampler(data, 256, order=order, device=None, prefetch=2):
                counts[batch["action"]] += 1
                assert (batch["obs"][:, -1, -1] == batch["action"] % 250).all() and held("RssAnon") - before < 50e6
            assert (counts == 1).all()

    in_child(measure)
    shutil.rmtree(tmp_path / "data")


def test_more_than_the_memory_is_refused_with_the_sizes():
    with pytest.raises(MemoryError, match=r"needs \d+ bytes and the memory holds \d+"):
        rs.ReplayBuffer(5 * 10**9, FRAMES, STAMPS)


def test_a_compressed_buffer_that_will_not_fit_says_so_early():
    noise = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    buffer = rs.ReplayBuffer(10**6, spaces.Box(0, 255, (1 << 20,), np.uint8), STAMPS, compress=True)
    with pytest.raises(MemoryError, match=r"needs \d+ bytes and the memory holds .*lower capacity"):
        for step in range(300):
            buffer.add(np.roll(noise, step), step, 0, np.roll(noise, step + 1), False, False)
    assert len(buffer) == step < 100


SMALL_FILESYSTEMS = """
import os, re, sys
from helpers.stamped import make, write
folder = sys.argv[1]
# 16 MB without a path work, beside a /dev/shm of 1 MB.
write(make(lane=4000), 1, episodes=700)
try:
    make(lane=4000, path=folder + "/large")
    sys.exit("16 MB fitted into 1 MB")
except OSError as error:
    assert re.search(r"needs \\d{8} bytes and \\d{7} are free", str(error)), error
assert os.listdir(folder) == os.listdir("/dev/shm") == []
# A buffer that was made has its blocks, whoever takes the rest.
buffer = make(lane=100, path=folder + "/small")
with open(folder + "/rest", "wb", buffering=0) as rest:
    assert rest.write(bytes(1 << 20)) < 1 << 20
write(buffer, 1, episodes=50)
buffer.close()
"""


def test_a_small_filesystem_gives_no_bus_error(tmp_path):
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        unavailable("a private tmpfs cannot be mounted here")
    subprocess.run([*private, sys.executable, "-c", SMALL_FILESYSTEMS, tmp_path], check=True)


def test_no_temporary_file_outlives_a_killed_creator(tmp_path):
    script = "import os; from helpers.stamped import make; buffer = make(); os.kill(os.getpid(), 9)"
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=env).returncode == -9
    deadline = time.monotonic() + 20
    while list(tmp_path.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@not_portable
def test_nothing_outlives_a_killed_creator():
    psutil, (ours, theirs) = need("psutil"), multiprocessing.Pipe()

    def create():
        buffer = make()
        add(buffer, 0)
        theirs.send_bytes(ForkingPickler.dumps(buffer))
        time.sleep(200)

    with running(create) as process:
        pickled = ours.recv_bytes()
        survivor = pickle.loads(pickled)
        assert psutil.Process(process.pid).children() == []
    with pytest.raises(FileNotFoundError, match="while its creator lives"):
        pickle.loads(pickled)
    # A process that had it open goes on, in memory that has no name in any folder.
    write(survivor, 1, episodes=2)
    assert len(survivor) == 4
    assert all(line.endswith("(deleted)") for line in mappings()) and mappings()


def mappings():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:rollstore" in line]


def test_dropping_a_buffer_frees_its_memory_and_descriptors():
    def use():
        buffer = make()
        write(buffer.handle([0]), 1, episodes=3)
        rs.Sampler(pickle.loads(ForkingPickler.dumps(buffer)), 4, order=rs.Prioritized(), device=None).sample()

    def measure():
        use()
        gc.collect()
        before = len(mappings()), os.listdir("/proc/self/fd")
        use()
        gc.collect()
        assert (len(mappings()), os.listdir("/proc/self/fd")) == before

    in_child(measure)
