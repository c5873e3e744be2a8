"""The way from the core's memory to a torch device. Importing this imports torch."""

import math
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollstore import _core
from rollstore.arrays import upload

Batch = dict[str, Any]
# With three, the copy of one batch and the gather of the next never wait for each other.
_STAGING_BUFFERS = 3


def wrapper(device: torch.device) -> Callable[[NDArray[Any]], torch.Tensor]:
    """What makes a tensor of one array: on the CPU without a copy."""
    return torch.from_numpy if device.type == "cpu" else lambda array: upload(array, device)


class Staging:
    """Draws batches into staging buffers in turn, and sends each to the device as one block."""

    def __init__(self, core: _core.Sampler, link: "CudaLink") -> None:
        self._core, self._link, self._turn = core, link, 0
        self._buffers = [torch.empty(0, dtype=torch.uint8, device="cpu")] * _STAGING_BUFFERS
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._sent: list[Any] = [None] * _STAGING_BUFFERS

    def sample(self) -> Batch | None:
        if self._pid != os.getpid():
            raise RuntimeError(
                "a forked process, such as a DataLoader worker, cannot use its parent's GPU. Use prefetch= in place of "
                'workers, or give the sampler device="cpu" and the DataLoader pin_memory=True'
            )
        with self._lock:
            return self._sample()

    def _sample(self) -> Batch | None:
        turn = self._turn = (self._turn + 1) % _STAGING_BUFFERS
        if self._sent[turn] is not None:
            self._sent[turn].synchronize()

        def grow(size: int) -> NDArray[np.uint8]:
            self._buffers[turn] = self._link.allocate(size)
            return self._buffers[turn].numpy()

        def send(size: int) -> Callable[[int, str, list[int]], torch.Tensor]:
            block, self._sent[turn] = self._link.send(self._buffers[turn][:size])

            def place(offset: int, name: str, shape: list[int]) -> torch.Tensor:
                dtype = getattr(torch, name)
                # `data` has a version counter of its own, so autograd lets one tensor change while it needs another.
                return block[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape).data

            return place

        return self._core.sample_staged(self._buffers[turn].numpy(), grow, send)


class CudaLink:
    """Pinned memory, and copies from it on a stream of their own, which overlap the learner's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def send(self, staged: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The block on the device, safe to use on the current stream, and the event after which `staged` is free."""
        with torch.cuda.stream(self._stream):
            block = staged.to(self._device, non_blocking=True)
        event, consumer = self._stream.record_event(), torch.cuda.current_stream(self._device)
        consumer.wait_event(event)
        block.record_stream(consumer)
        return block, event


def drawer(core: _core.Sampler, device: torch.device) -> Callable[[], Batch | None]:
    """What gives the next batch of a core that was made with `wrapper(device)`."""
    return Staging(core, CudaLink(device)).sample if device.type == "cuda" else core.sample
