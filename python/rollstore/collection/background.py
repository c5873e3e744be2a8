"""The learner's side of background actors: their statistics, their errors, and the rate limit."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from rollstore.collection.episode_log import Totals
from rollstore.collection.stats import Counters
from rollstore.collection.workers.group import WorkerGroup, combined
from rollstore.collection.workers.steering import WAIT_SECONDS
from rollstore.errors import NothingToSample
from rollstore.interrupts import Hold
from rollstore.policies import noise
from rollstore.storage.access import draw_hooks

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 0.25  # How long `counters` waits for an actor to report.


class Background:
    """Lives from `Collector.start` to `Collector.stop`.

    The rate limit cannot deadlock. Before the learner waits for steps it allows the actors more than it waits for, and
    when its sampler finds nothing to draw it allows them another round.

    Args:
        totals: The collector's, and those since the start. Both get all that the actors report.
    """

    def __init__(
        self, group: WorkerGroup, buffer: Any, totals: tuple[Totals, Totals], ratio: float | None, warmup: int | None
    ) -> None:
        self._group, self._buffer, self._totals, self._ratio, self._warmup = group, buffer, totals, ratio, warmup
        self._lock = threading.RLock()  # Samplers may call from several threads.
        self._error: BaseException | None = None
        self._stopped, self._pid = False, os.getpid()
        self._counted = self._polled = time.perf_counter()
        self._num_envs, self._steps_before = group.num_envs(), group.steps()
        self._allowed = -1
        self._due: float | None = None  # The actors' steps that the samples drawn so far call for.

    def start(self) -> None:
        if self._ratio is not None and self._warmup is not None:
            self._allow(self._steps_before + self._warmup)
        self._group.start()
        if self._buffer is not None:
            draw_hooks(self._buffer).append(self._before_sampling)
        if self._group.config.options.noise is not None:
            noise.ON_CHANGE.append(self._send_noise)

    def _allow(self, steps: int) -> None:
        self._allowed = max(self._allowed, steps)
        self._group.allow(steps)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The actors wait between two steps, and can be called. The rate limit goes on where it was."""
        with self._lock:
            self._poll()
            with self._guard():
                self._group.stop()
                self._count()
                yield
                if self._allowed >= 0:
                    self._group.allow(self._allowed)
                self._group.start()

    def update_policy(self) -> None:
        with self._lock:
            self._poll()
            with self._guard(passing=TypeError):  # A policy that cannot be pickled is refused, and the old one stays.
                self._group.update(policy=True)

    def counters(self) -> Counters:
        """Ask the actors for their counts, and return the sum since the start."""
        with self._lock:
            self._poll()
            with self._guard():
                self._group.request_counters(_ANSWER_SECONDS)
            self._count()
            return self._totals[1].snapshot()

    def stop(self) -> tuple[Counters, BaseException | None]:
        """Stop the actors. Return the counts since the start, and any error that has not been raised yet."""
        with self._lock:
            self._stopped, error = True, None
            for hooks, hook in ((noise.ON_CHANGE, self._send_noise), (self._hooks(), self._before_sampling)):
                if hook in hooks:
                    hooks.remove(hook)  # type: ignore[arg-type]
            try:
                if self._error is None:
                    with self._guard():
                        self._group.stop()
            except BaseException as failure:
                error = failure
            self._count()
            return self._totals[1].snapshot(), error

    def _hooks(self) -> list[Any]:
        return [] if self._buffer is None else draw_hooks(self._buffer)

    @contextlib.contextmanager
    def _guard(self, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """After an exception the actors are ended, and each later call raises."""
        with Hold():
            try:
                yield
            except BaseException as error:
                if type(error) is not passing:
                    interrupted = RuntimeError("the background actors were interrupted: call stop(), and start() again")
                    self._error = error if isinstance(error, Exception) else interrupted
                    self._group.abort()
                raise

    def _count(self) -> None:
        with Hold():
            counters, now = combined(self._group.take_counters()), time.perf_counter()
            counters.total, self._counted = now - self._counted, now
            for totals in self._totals:
                totals.add(counters)

    def _poll(self) -> None:
        if self._error is not None:
            raise self._error
        self._polled = time.perf_counter()
        with self._guard():
            self._group.poll(0)
        if self._polled - self._counted > 1:
            self._count()
            self._send_noise()

    def _send_noise(self) -> None:
        """Send the noise, and any hook that has changed, to the workers."""
        if os.getpid() == self._pid:
            with self._lock:
                if not self._stopped and self._error is None:
                    with self._guard():
                        self._group.update(policy=False)

    def _check(self) -> None:
        if self._error is not None or time.perf_counter() - self._polled > _POLL_SECONDS:
            with self._lock:
                if not self._stopped:
                    self._poll()

    def _before_sampling(self, rows: int, deadline: float) -> None:
        self._check()
        group = self._group
        if self._ratio is None:
            if rows and self._warmup is not None:
                self._wait_for(self._steps_before + self._warmup, deadline)
        elif not rows:
            self._allow(group.steps() + self._num_envs)
        else:
            with self._lock:
                if self._due is None:
                    self._due = group.steps() if self._warmup is None else self._steps_before + self._warmup
                needed, share = self._due, rows / self._ratio
                self._due += share
                # The actors may run a little ahead, so that the two sides work at the same time.
                self._allow(math.ceil(self._due + group.lead * self._num_envs + 4 * share))
            try:
                self._wait_for(needed, deadline)
            except NothingToSample:
                with self._lock:
                    self._due -= share
                raise

    def _wait_for(self, steps: float, deadline: float) -> None:
        while self._group.steps() < steps and not self._stopped:
            if time.monotonic() >= deadline:
                missing = math.ceil(steps - self._group.steps())
                raise NothingToSample(f"warmup or samples_per_insert waits for {missing:,} more of the actors' steps")
            time.sleep(WAIT_SECONDS)
            self._check()
