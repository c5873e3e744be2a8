"""The proxy of a Ray worker that stays between calls, for a `Collector`. The driver stores its rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from rollstore.collection.envs.status import STOP, env_range
from rollstore.collection.loop.destinations import Destination, Uncreated
from rollstore.collection.loop.output import TargetOutput
from rollstore.collection.stats import Counters
from rollstore.collection.workers import ray_proxy
from rollstore.collection.workers.jobs import Collect
from rollstore.collection.workers.messages import Report
from rollstore.collection.workers.ray_actor import Shipped
from rollstore.collection.workers.remote_output import Shipment

_SOUND_SECONDS = 60.0  # A worker that has run for this long has its retries back.


class CollectorProxy(ray_proxy.Proxy):
    """A worker that is lost is followed by one that runs the rest of its job. Only steps that have arrived count."""

    runs_beside_others = True
    _output: TargetOutput | None = None
    _stores = False

    def _poll_seconds(self) -> float:
        return ray_proxy.SHIPMENT_SECONDS

    def _route(self, into: Destination) -> Any:
        if isinstance(into, Uncreated):
            return into
        fields = into.fields(self._driver.config.options.exclude)
        self._stores = fields is not None
        return Shipped(fields)

    def _store(self, payload: Any, report: Report) -> None:
        shipment = payload or Shipment(None, [])
        if self._stores:
            if payload is not None:
                shipment.store(self._opened())
            report.counters.steps = shipment.step_count()
        if self._call is not None and self._call[0] == "run":
            (job,) = self._call[1]
            self._call = "run", (job.remainder(report.counters.steps, shipment.started(), self._driver.config.workers),)

    def _opened(self) -> TargetOutput:
        if self._output is None:
            exclude = self._driver.config.options.exclude
            output = self._driver.destination().open(self._number, env_range(self.status), exclude)
            assert isinstance(output, TargetOutput)
            self._output = output
        return self._output

    def _on_loss(self, seconds: float) -> None:
        if seconds > _SOUND_SECONDS:
            self._losses = 1
        if self._output is not None:
            self._output.cut(np.arange(len(env_range(self.status))))

    def _close(self) -> None:
        if self._output is not None:
            self._output.close()

    def _is_awaited(self) -> bool:
        """It answers the calls that need no actor itself."""
        if self._call is None and not self._calls.empty():
            self._call = self._calls.get()
        if self._call is None:
            return False
        method, arguments = self._call
        job = arguments[0] if method == "run" else None
        if isinstance(job, Collect):
            needs_no_actor = job.steps == 0 or self.status[STOP]
        else:
            needs_no_actor = not arguments
        if self._done is None or not needs_no_actor:
            return not isinstance(job, Collect) or job.has_quota

        next_id = self._done.next_id if job is None else max(self._done.next_id, job.first_id)
        self._call = None
        self._driver.deliver(self._number, Report(self._done._replace(next_id=next_id, result=None), Counters(), []))
        return False
