"""The learner's side of background actors: their statistics, their errors, and the rate limit."""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from rollstore.collection.crews import Crew
from rollstore.collection.marks import ALLOWANCE, ASKED, NUM_ENVS, POLICY_VERSION, STEPS, STOP
from rollstore.collection.station import PAUSE_SECONDS
from rollstore.collection.stats import Tally
from rollstore.policies.base import Policy
from rollstore.storage.access import draw_hooks

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 0.25  # How long `tally` waits for an actor that is in the middle of a step.


class Background:
    """Lives from `Collector.start` to `Collector.stop`.

    The rate limit cannot deadlock. Before the learner waits for steps it allows the actors more than
    it waits for, and when its sampler finds nothing to draw it allows them another round.
    """

    def __init__(self, crew: Crew, buffer: Any, samples_per_insert: float | None, warmup: int | None) -> None:
        crew.prepare()
        self._crew, self._buffer, self._marks = crew, buffer, crew.marks
        self._ratio, self._warmup = samples_per_insert, warmup
        self._lock = threading.RLock()  # A prefetching sampler calls from a thread of its own.
        self._tally = Tally()
        self._error: BaseException | None = None
        self._stopped = False
        self._began = self._polled = time.perf_counter()
        self._num_envs: int = sum(marks[NUM_ENVS] for marks in self._marks)
        self._steps_before = self._steps()
        self._due: float | None = None  # The actors' steps that the samples drawn so far call for.
        for marks in self._marks:
            marks[STOP] = marks[ASKED] = marks[POLICY_VERSION] = 0
            marks[ALLOWANCE] = -1 if samples_per_insert is None or warmup is None else self._steps_before + warmup
        crew.start()
        if buffer is not None:
            draw_hooks(buffer).append(self._before_sampling)

    def publish(self, policy: Policy) -> None:
        """Hand the actors a copy of `policy`."""
        with self._lock:
            self._poll(0)
            self._crew.publish(policy)

    def tally(self) -> Tally:
        """Ask the actors for their counts, and return the sum since the start."""
        with self._lock:
            self._poll(0)
            for marks in self._marks:
                marks[ASKED] += 1
            silent, deadline = set(range(len(self._marks))), time.perf_counter() + _ANSWER_SECONDS
            while silent and (left := deadline - time.perf_counter()) > 0:
                silent -= self._poll(left)
            self._tally.total = time.perf_counter() - self._began
            return self._tally.copy()

    def stop(self) -> tuple[Tally, BaseException | None]:
        """Stop the actors. Return the counts since the start, and any error that has not been raised yet."""
        with self._lock:
            self._stopped = True
            if self._buffer is not None:
                draw_hooks(self._buffer).remove(self._before_sampling)
            for marks in self._marks:
                marks[STOP] = 1
            error = None
            try:
                self._add(self._crew.join())
            except BaseException as failure:
                error = failure
            self._crew.salvage()
            self._tally.steps = self._steps() - self._steps_before
            self._tally.total = time.perf_counter() - self._began
            return self._tally, error

    def _steps(self) -> int:
        return sum([marks[STEPS] for marks in self._marks])

    def _add(self, answers: list[tuple[int, Tally]]) -> set[int]:
        for _, tally in answers:
            self._tally.add(tally, among=len(self._marks))
        return {number for number, _ in answers}

    def _poll(self, wait: float) -> set[int]:
        if self._error is not None:
            raise self._error
        self._polled = time.perf_counter()
        try:
            return self._add(self._crew.poll(wait))
        except Exception as error:
            self._error = error
            raise
        except BaseException:
            self._error = RuntimeError("the background actors were interrupted: call stop(), and start() again")
            raise

    def _check(self) -> None:
        if self._error is not None or time.perf_counter() - self._polled > _POLL_SECONDS:
            with self._lock:
                if not self._stopped:
                    self._poll(0)

    def _before_sampling(self, rows: int, deadline: float) -> None:
        self._check()
        if self._ratio is None:
            if rows and self._warmup is not None:
                self._wait_for(self._steps_before + self._warmup)
        elif not rows:
            self._allow(self._steps() + self._num_envs)
        else:
            with self._lock:
                if self._due is None:
                    self._due = self._steps() if self._warmup is None else self._steps_before + self._warmup
                needed = self._due
                self._due += rows / self._ratio
                # The actors may run a little ahead, so that the two sides work at the same time.
                self._allow(self._due + 2 * self._num_envs + 4 * rows / self._ratio)
            self._wait_for(needed)

    def _allow(self, steps: float) -> None:
        for marks in self._marks:
            marks[ALLOWANCE] = max(marks[ALLOWANCE], math.ceil(steps))

    def _wait_for(self, steps: float) -> None:
        while self._steps() < steps and not self._stopped:
            time.sleep(PAUSE_SECONDS)
            self._check()
