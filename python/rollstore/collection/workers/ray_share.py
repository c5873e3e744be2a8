"""The proxy of a Ray worker that runs one job and ends, for `collect` and `evaluate`.

An actor that Ray has given up may still be running. It is never polled again, so what it streams does not count.
Through a shared folder it can still join its share, and so fence off its successor. A result is therefore accepted only
if the dataset holds its steps.
"""

from __future__ import annotations

import contextlib
from typing import Any

from rollstore import _core
from rollstore.collection.envs.status import KEPT_STEPS
from rollstore.collection.loop.destinations import Destination, Series
from rollstore.collection.workers import ray_proxy
from rollstore.collection.workers.errors import WorkerError
from rollstore.collection.workers.messages import Report
from rollstore.collection.workers.ray_actor import Streamed, VideoPart
from rollstore.errors import Fenced
from rollstore.storage.shares import fence


class ShareProxy(ray_proxy.Proxy):
    """Its workers may take turns on the cluster. One that is lost is followed by one that runs the same job."""

    runs_beside_others = False
    _series: Series | None = None
    _receiver: _core.Receiver | None = None

    def _poll_seconds(self) -> float:
        return ray_proxy.REPORT_SECONDS

    def _route(self, into: Destination) -> Any:
        if not isinstance(into, Series):
            return into
        self._series = into
        probe = self._driver.probe(into.path)
        if probe is not None and self._get(self._actor.can_see.remote(*probe)):
            return into
        self._receiver = _core.Receiver(into.path, self._number)
        return Streamed(self._receiver.history())

    def _store(self, payload: Any, report: Report) -> None:
        folder = self._driver.config.video
        if isinstance(payload, VideoPart) and folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / payload.name, "ab" if payload.offset else "wb") as file:
                file.write(payload.data)
        elif payload is not None and self._receiver is not None:
            self._receiver.append(payload)

    def _on_done(self) -> None:
        if self._series is not None:
            if self._attempts:  # An attempt that is about to join now loses its name to this one, and inherits all.
                fence(self._series.path, self._number)
            if _core.committed_steps(self._series.path, self._number) != self.status[KEPT_STEPS]:
                raise Fenced("an earlier attempt has joined its share since")
        self._is_ended = True

    def _on_loss(self, seconds: float) -> None:
        self._driver.deliver(self._number, None)

    def _stop_actor(self) -> None:
        super()._stop_actor()
        if self._end_at and self._series is not None and not self._is_ended and self._receiver is None:
            with contextlib.suppress(OSError):  # It may not have died yet.
                fence(self._series.path, self._number)
        self._receiver = None

    def check_stored(self) -> None:
        if self._series is None:
            return
        held = _core.committed_steps(self._series.path, self._number)
        if held != self.status[KEPT_STEPS]:
            raise WorkerError(
                f"worker {self._number} finished with {self.status[KEPT_STEPS]} steps, but the dataset holds {held} of "
                "it: another run has written to its share since. resume=True completes the dataset"
            )
