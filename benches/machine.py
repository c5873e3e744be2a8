"""What Linux can tell about the machine, its memory and its page cache."""

import gc
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import psutil

MB, GB = 10**6, 10**9


def describe() -> str:
    """The hardware, and the versions of everything in `requirements.txt` that is pinned."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    requirements = Path(__file__).with_name("requirements.txt").read_text()
    versions = []
    for name in re.findall(r"^([\w-]+)\S*==", requirements, re.MULTILINE):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / GB:.0f} GB of memory, "
        f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}.\n"
        f"{', '.join(versions)}."
    )


def files(path: Path) -> list[Path]:
    """The file, or all the files below the folder."""
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def size_of(path: Path) -> int:
    """The bytes in a file or folder; 0 if it is absent."""
    return sum(file.stat().st_size for file in files(path))


def evict(path: Path) -> None:
    """Drop a file or folder from the page cache. Nothing may have it mapped: those pages stay."""
    gc.collect(1)
    for file in files(path):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    """How much this process has had read from a disk, rather than from the page cache."""
    return int(psutil.Process().io_counters().read_bytes)


def memory(pid: int) -> int:
    """A process's anonymous and shared memory in bytes: all that no file on a disk backs."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


@contextmanager
def memory_readings() -> Iterator[list[int]]:
    """Read the memory of this process and its descendants 20 times a second, into a list."""
    me = psutil.Process()
    readings: list[int] = []
    stop = threading.Event()

    def read() -> None:
        readings.append(sum(memory(each.pid) for each in [me, *me.children(recursive=True)]))

    def watch() -> None:
        while not stop.wait(0.05):
            read()

    read()
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()
        read()
