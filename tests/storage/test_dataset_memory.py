"""Anonymous memory stays flat, and the disk is written no more than is needed."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from helpers.dataset_model import CHOICE, NUMBER, add_counting, box

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MB = 1 << 20
FRAME = 1 << 14


def counter(file, name):
    return int(next(line for line in Path(file).read_text().splitlines() if line.startswith(name)).split()[1])


@contextmanager
def growth_below(megabytes, doing):
    """Watches this process's anonymous memory from a thread."""
    done, seen = threading.Event(), [counter("/proc/self/status", "RssAnon")]

    def watch():
        while not done.wait(0.002):
            seen.append(counter("/proc/self/status", "RssAnon"))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    grown = (max(*seen, counter("/proc/self/status", "RssAnon")) - seen[0]) / 1024
    print(f"{doing}: {grown:.0f} MB")
    assert grown < megabytes, doing


def frame(at):
    return np.full(FRAME // 8, at, np.int64)


def recording(folder):
    space = box("int64", (FRAME // 8,))
    with rs.DatasetWriter(folder / "data", space, CHOICE) as writer:
        for at in range(100):
            writer.add(frame(at), 0, at, frame(at + 1), True, False)
        with growth_below(40, "many episodes, then a long one"):
            for at in range(100, 12_000):
                writer.add(frame(at), 0, at, frame(at + 1), at < 2000, False)
    data = rs.Dataset(folder / "data")
    assert data.episodes["length"][-1] * FRAME > 150 * MB
    with growth_below(50, "saving"):
        assert len(rs.save(data, folder / "saved")) == len(data)
    with growth_below(30, "verifying, statistics and sampling"):
        data.verify()
        assert data.statistics()["obs"]["max"][0] == 11_999
        sampler, regions = rs.Sampler(data, 64, device=None, seed=0), set()
        for _ in range(200):
            batch = sampler.sample()
            assert np.array_equal(batch["obs"][:, -1], batch["reward"])
            regions.update((batch["reward"] // 100).tolist())
    assert len(regions) == 120


def many_open_episodes(folder):
    writer = rs.DatasetWriter(folder / "data", box("int64", (FRAME // 8,)), CHOICE, num_envs=64)
    zeros = np.zeros(64, bool)
    with growth_below(110, "64 open episodes"), writer:
        for at in range(200):
            writer.add(np.tile(frame(at), (64, 1)), zeros, zeros, np.tile(frame(at + 1), (64, 1)), zeros, zeros)
    data = rs.Dataset(folder / "data")
    assert data.episodes["length"].tolist() == [200] * 64
    assert data.episode(63)["obs"][:, -1].tolist() == list(range(200))


def saving_a_buffer_and_large_infos(folder):
    buffer = rs.ReplayBuffer(8000, box("int64", (FRAME // 8,)), CHOICE)
    for at in range(9000):
        buffer.add(frame(at), 0, at, frame(at + 1), False, False)
    with growth_below(50, "saving a buffer"):
        assert len(rs.save(buffer, folder / "buffer")) == 7999
    with rs.DatasetWriter(folder / "data", NUMBER, CHOICE, info=["text"]) as writer:
        add_counting(writer, 0, 1000, info={"text": "x" * 80_000})
    with growth_below(70, "reading and saving large infos"):
        assert len(rs.save(rs.Dataset(folder / "data"), folder / "saved")[999]["info"]["text"]) == 80_000


def editing(folder):
    with rs.DatasetWriter(folder / "data", NUMBER, CHOICE) as writer:
        obs, flags = np.arange(10_001.0), np.zeros(10_000, bool)
        steps = {"obs": obs[:-1], "next_obs": obs[1:], "action": flags, "reward": flags}
        for _ in range(1000):
            writer.add_episode(steps | {"terminated": flags, "truncated": flags})
    with growth_below(30, "annotating 10M steps"):
        data = rs.Dataset(folder / "data").annotate(steps={"x": lambda episode: episode["obs"][:, None] * [1, -1]})
    with growth_below(60, "their quantiles"):
        assert data.statistics(["x"], quantiles=[0.5])["x"]["quantiles"].tolist() == [[4999.5, -4999.5]]
    with growth_below(50, "mapping them"):
        assert len(rs.save(data.select(slice(300)), folder / "mapped", map=lambda episode: episode)) == 3_000_000


@pytest.mark.parametrize("job", [recording, many_open_episodes, saving_a_buffer_and_large_infos, editing])
def test_memory_stays_flat(job):
    # In a process of its own, where no memory that other tests freed can hide the growth.
    subprocess.run([sys.executable, __file__, job.__name__], check=True)


def test_a_flush_writes_only_what_is_new(tmp_path):
    if not os.path.exists("/proc/self/io"):
        pytest.skip("the kernel does not count writes")
    with rs.DatasetWriter(tmp_path, box("int64", (FRAME // 8,)), CHOICE) as writer:
        written = [counter("/proc/self/io", "wchar")]
        for steps in range(500), range(500, 505):
            for at in steps:
                writer.add(frame(at), 0, 1, frame(at + 1), False, False)
            writer.flush()
            written.append(counter("/proc/self/io", "wchar"))
    first, second = np.diff(written)
    assert 0.009 < second / first < 0.012


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as temporary:
        globals()[sys.argv[1]](Path(temporary))
