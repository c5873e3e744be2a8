"""The limits that rows are held against: a bare gather, `memcpy` and the disk itself."""

import ctypes
import functools
import itertools
import mmap
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benches.harness import Bench, Contender
from benches.machine import MB

PAGE = 4096
_BLOCK = 8 << 20


@functools.cache
def _native() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    library.gather_prefetching.argtypes = library.gather_touching.argtypes = [pointer] * 3 + [integer] * 3
    library.open_queue.restype = ctypes.c_ulong
    library.read_all.argtypes = [ctypes.c_ulong, ctypes.c_int, pointer, pointer, integer, integer]
    return library


def _aligned(size: int) -> NDArray[np.uint8]:
    """Random bytes that start on a page, as direct I/O needs."""
    block = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    block[:] = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    return block


def gather(bench: Bench, memory: NDArray[np.uint8], batch: int, width: int, *, shift: int = 0) -> Contender:
    """Copy `batch` runs of `width` bytes from places in `memory` that are drawn beforehand.

    With `shift`, every second run starts that many bytes after the one before it.
    """
    batches = max(1, MB // (batch * width))
    pool = max(2, 200 * MB // (batches * batch * width))  # enough to outrun the caches
    offsets = np.random.default_rng(0).integers(0, memory.size - width - shift, (pool, batches * batch))
    offsets &= ~7
    if shift:
        offsets[:, 1::2] = offsets[:, ::2] + shift
    out = np.ones((batch, width), np.uint8)
    draws = itertools.cycle([draw.ctypes.data for draw in offsets])
    addresses = out.ctypes.data, memory.ctypes.data

    def call(copy: Callable[..., None], alive: object = (out, memory, offsets)) -> None:
        copy(*addresses, next(draws), batches * batch, batch, width)

    ways = _native().gather_prefetching, _native().gather_touching
    measures = [bench.timed(functools.partial(call, way), per=batches) for way in ways]
    return Contender("bare gather", min(measures, key=lambda measure: measure()), "limit")


def memcpy(bench: Bench, size: int, width: int) -> Contender:
    """Fill `size` bytes front to back; the figure is for each `width` of them."""
    source = np.ones(min(size, 64 << 10), np.uint8)
    target = np.ones((size // source.size, source.size), np.uint8)
    call = functools.partial(np.copyto, target, source)
    return Contender("memcpy", bench.timed(call, per=target.size // width), "limit")


def random_reads(path: Path, count: int, *, pages: int = 1) -> Contender:
    """Milliseconds for `count` direct reads at random places in a file, all asked for at once."""
    rng = np.random.default_rng(0)
    out = _aligned(count * pages * PAGE)
    queue = _native().open_queue()

    def measure(batches: int = 40) -> float:
        draws = PAGE * rng.integers(0, path.stat().st_size // PAGE - pages, (batches, count))
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            read = functools.partial(_native().read_all, queue, file.fileno(), out.ctypes.data)
            start = time.perf_counter()
            if any(read(draw.ctypes.data, count, pages * PAGE) for draw in draws):
                raise OSError(f"direct reads of {path} failed")
            return (time.perf_counter() - start) / batches * 1e3

    return Contender("the device", measure, "limit")


def append(path: Path, size: int, *, direct: bool) -> float:
    """Add `size` bytes to a file and sync it. Returns MB/s."""
    block = _aligned(_BLOCK)
    blocks = -(-size // _BLOCK)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_DIRECT * direct
    with open(os.open(path, flags, 0o644), "wb", buffering=0) as file:
        start = time.perf_counter()
        written = sum(file.write(block.data) for _ in range(blocks))
        os.fsync(file.fileno())
        return written / MB / (time.perf_counter() - start)


def read_through(path: Path, size: int, *, direct: bool) -> float:
    """Read the first `size` bytes of a file in order. Returns MB/s."""
    block = _aligned(_BLOCK)
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", buffering=0) as file:
        start = time.perf_counter()
        read = sum(file.readinto(block.data) for _ in range(-(-size // _BLOCK)))
        return read / MB / (time.perf_counter() - start)
