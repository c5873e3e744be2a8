"""Copies steps to the host and writes them into a dataset while the envs take their next."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Infos
from rollstore.collection.envs.batch import Rows, copy
from rollstore.collection.envs.infos import VectorInfos, copy_infos
from rollstore.collection.loop.chunks import Chunk, Replay
from rollstore.collection.loop.output import Begin, Output, TargetOutput
from rollstore.collection.loop.quotas import Trims
from rollstore.collection.loop.step import Step
from rollstore.interrupts import deferred
from rollstore.nested import leaves
from rollstore.storage.writer import DatasetWriter

_BACKLOG = 4  # Calls: two steps, each with the episodes that start after it.


def overlapped(output: Output, num_envs: int) -> Output:
    """For envs that are tensors. A buffer is written at once, since its samplers expect the step."""
    is_dataset = isinstance(output, TargetOutput) and isinstance(output.target, DatasetWriter)
    return OverlappedOutput(output, num_envs, output.target.info) if is_dataset else output  # type: ignore[attr-defined]


class OverlappedOutput(Output):
    """Makes the calls of an output on a thread, in order. After an error, none is made until that has been raised."""

    def __init__(self, output: Output, num_envs: int, info: Any) -> None:
        self._output, self._replay, self._info = output, Replay(output, num_envs), info
        self._thread = ThreadPoolExecutor(1, "rollstore-writer")
        self._calls: deque[Future[None]] = deque()
        self._error: Exception | None = None
        self._stream: Any = None

    def begin(self, begin: Begin) -> None:
        begin = begin._replace(obs=copy(begin.obs), infos=self._kept(begin.infos) if self._info is True else ())
        self._later(lambda: Chunk([("begin", begin._replace(obs=to_numpy(begin.obs)))], []), begin.obs)

    def add(self, step: Step) -> None:
        own = {key: copy(getattr(step, key)) for key in ("next_obs", "action", "extras")}
        step = replace(step, obs=None, policy_action=None, env_reward=None, infos=self._kept(step.infos), **own)
        self._later(lambda: Chunk([("add", 0, 0, len(step.envs))], [step.on_host()]), step.reward)

    def cut(self, envs: Rows) -> None:
        if len(envs):
            self._later(lambda: Chunk([("cut", envs)], []))

    def trim(self, trims: Trims) -> None:
        self._later(lambda: Chunk([("trim", trims)], []))

    def _kept(self, infos: Infos) -> Infos:
        if not self._info:
            return ()
        return infos.copied(self._info) if isinstance(infos, VectorInfos) else copy_infos(infos, self._info)

    @deferred()  # An exception within the executor's own code can leave its locks held.
    def _later(self, chunk: Callable[[], Chunk], values: Any = ()) -> None:
        if self._error is not None:
            self.wait()
        while len(self._calls) >= _BACKLOG:
            self._calls[0].result()
            self._calls.popleft()
        self._calls.append(self._thread.submit(self._make, chunk, self._when_ready(values)))

    def _when_ready(self, values: Any) -> Any:
        """The context in which values on a GPU are copied: a stream of its own, which waits for them."""
        tensor = next((leaf for leaf in leaves(values).values() if getattr(leaf, "is_cuda", False)), None)
        if tensor is None:
            return contextlib.nullcontext()
        import torch

        self._stream = self._stream or torch.cuda.Stream(tensor.device)
        return _after(self._stream, torch.cuda.current_stream(tensor.device).record_event())

    def _make(self, chunk: Callable[[], Chunk], context: Any) -> None:
        try:
            if self._error is None:
                with context:
                    self._replay(chunk())
        except Exception as error:
            self._error = error

    @deferred()
    def wait(self) -> None:
        while self._calls:
            self._calls[0].result()
            self._calls.popleft()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def flush(self) -> None:
        self.wait()
        self._output.flush()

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
