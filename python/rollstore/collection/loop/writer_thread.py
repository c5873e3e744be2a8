"""Copies tensor envs' rows to the host and writes them into a dataset, while the envs take their next step."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rollstore.collection.envs.base import Arrived
from rollstore.collection.envs.infos import kept_infos
from rollstore.collection.loop.output import Output, TargetOutput
from rollstore.collection.loop.quotas import Trims
from rollstore.collection.own_threads import OWN_THREADS
from rollstore.storage.block import Block, Indices

_MOST_WAITING = 4  # Blocks: two of steps, each with one of the episodes that start after it.


class ThreadedOutput(Output):
    """After an error on its thread, nothing more is written until that error has been raised."""

    def __init__(self, output: TargetOutput) -> None:
        self._output = output
        self._thread = ThreadPoolExecutor(1, "rollstore-writer")
        self._waiting: deque[Future[None]] = deque()
        self._error: Exception | None = None
        self._stream: Any = None

    def write(self, block: Arrived) -> None:
        fields = self._output.fields
        own = fields.fit(block, block.is_random).copy(kept_infos(block, fields.info))
        self._later(self._write, own, self._when_ready(own))

    def _write(self, block: Block, ready: contextlib.AbstractContextManager[None]) -> None:
        with ready:
            self._output.write_fitted(block.on_host())

    def cut(self, lanes: Indices) -> None:
        self._later(self._output.cut, lanes)

    def trim(self, trims: Trims) -> None:
        self._later(self._output.trim, trims)

    def _later(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._error is not None:
            self.wait()
        while len(self._waiting) >= _MOST_WAITING:
            self._waiting.popleft().result()
        self._waiting.append(self._thread.submit(self._call, function, arguments))

    def _call(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        try:
            with OWN_THREADS.working():
                if self._error is None:
                    function(*arguments)
        except Exception as error:
            self._error = error

    def _when_ready(self, block: Block) -> contextlib.AbstractContextManager[None]:
        """The context in which values on a GPU are copied: a stream of its own, which waits for them."""
        tensors = [column for column in block.columns.values() if getattr(column, "is_cuda", False)]
        if not tensors:
            return contextlib.nullcontext()
        import torch

        device = tensors[0].device
        self._stream = self._stream or torch.cuda.Stream(device)
        return _after(self._stream, torch.cuda.current_stream(device).record_event())

    def wait(self) -> None:
        while self._waiting:
            self._waiting.popleft().result()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def flush(self) -> None:
        self.wait()
        self._output.flush()

    def inherited(self) -> dict[str, Any] | None:
        return self._output.inherited()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            self._output.close()


@contextlib.contextmanager
def _after(stream: Any, event: Any) -> Iterator[None]:
    import torch

    stream.wait_event(event)
    with torch.cuda.stream(stream):
        yield
