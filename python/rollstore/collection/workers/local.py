"""Workers in this process."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import ALLOWANCE, STOP, new_status
from rollstore.collection.loop.destinations import Destination
from rollstore.collection.loop.new_dataset import NewDataset
from rollstore.collection.own_threads import OWN_THREADS
from rollstore.collection.stats import Counters
from rollstore.collection.workers.group import POLL_SECONDS, WorkerGroup
from rollstore.collection.workers.jobs import Collect, Job
from rollstore.collection.workers.messages import Assignment, Done, WorkerConfig
from rollstore.collection.workers.mirror import Mirror, Original
from rollstore.collection.workers.steering import Steering
from rollstore.collection.workers.watchdog import Watchdog, stack_of
from rollstore.collection.workers.worker import Worker
from rollstore.interrupts import interruptible
from rollstore.policies.base import Policy


class LocalGroup(WorkerGroup):
    """Its workers run one after another, in the calling thread. In the background the only one gets a thread."""

    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Destination | NewDataset) -> None:
        super().__init__(config, envs, into)
        self.statuses = [new_status() for _ in envs]
        self._workers: list[Worker] = []
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        # The thread acts with a copy of the policy, which the learner cannot change under it.
        classes: dict[int, type] = {}
        self._original = Original(classes)
        self._steering = Steering(self.statuses[0], Mirror(classes), self.statuses)

    def attempt(self, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except Exception as error:
            return error

    def _worker(self, number: int) -> Worker:
        if self._thread is not None:
            self._check_not_hung()
        if number == len(self._workers):
            own = Assignment(number, self._envs[number], self.config.generation)
            self._workers.append(Worker(self.config, own, self.destination(), self.statuses[number], self))
        return self._workers[number]

    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> None:
        for number, own in enumerate(arguments):
            worker = self._worker(number)
            self._finish(number, worker.done(getattr(worker, method)(*own)))

    def run(self, jobs: Sequence[Job], progress: Callable[[], None] | None = None) -> list[Done]:
        pause = None if progress is None else _Progress(progress).pause
        self.submit("run", [(job, pause) for job in jobs])
        if progress is not None:
            progress()
        return self.wait()

    def collect(self, job: Collect) -> Counters:
        worker = self._worker(0)
        job.first_id = self.next_id
        worker.run(job)
        if worker.loop.schedule.next_id > self.next_id:
            self.next_id = worker.loop.schedule.next_id
        return worker.loop.take_counters()

    def start(self) -> None:
        worker = self._worker(0)
        self._done.clear()
        self._publish()
        self._steering.catch_up(worker.loop)
        worker.loop.apply(self._steering.mirror.settings)
        worker.loop.actor.share_torch_stream()
        self._watchdog = Watchdog(self.config.options.step_timeout)
        self._thread = threading.Thread(target=self._run_until_stopped, name="rollstore-actor", daemon=True)
        self._thread.start()

    def _run_until_stopped(self) -> None:
        worker = self._workers[0]
        pause = functools.partial(self._steering.pause, worker.loop)
        try:
            with OWN_THREADS.working():
                if not pause():
                    worker.run(Collect(self.next_id), pause)
                self._finish(0, worker.done(None))
        except BaseException as error:
            self._error = error

    def _publish(self) -> None:
        changes = self._original.update({"policies": self.config.policies})
        if changes is not None:
            update, buffers = changes
            self._steering.mirror.post(update, [buffer.copy() for buffer in buffers])

    def update(self, *, policy: bool) -> None:
        if policy and self._thread is not None:
            self._publish()

    def use(self, policy: Policy) -> None:
        if self._thread is None:
            self._workers[0].loop.apply({"policies": (policy,)})
        super().use(policy)

    def poll(self, wait: float) -> None:
        if self._thread is not None:
            _join(self._thread, wait)
            if self._thread.is_alive() and self._watchdog.is_hung(self.statuses[0], is_alive=True):
                raise self._watchdog.error("the actor thread", self.statuses[0], stack_of(self._thread))
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def stop(self) -> None:
        super().stop()
        self._leave_thread(None)

    def _leave_thread(self, wait: float | None) -> None:
        """Go back to the calling thread, if the actor's has ended by then."""
        if self._thread is None:
            return
        self._thread.join(wait)
        if not self._thread.is_alive():
            self._thread = self._error = None
            self.statuses[0][STOP], self.statuses[0][ALLOWANCE] = 0, -1
            self._workers[0].loop.apply({"policies": self.config.policies})

    def _check_not_hung(self) -> None:
        self._leave_thread(0)
        if self._thread is not None:
            raise RuntimeError("this collector's actor thread is still in a step that does not end: make a new one")

    def request_counters(self, wait: float) -> None:
        return

    def take_counters(self) -> list[Counters]:
        return [worker.loop.take_counters() for worker in self._workers]

    def abort(self) -> None:
        if self._thread is not None:
            self.statuses[0][STOP] = 1
            self._leave_thread(1.0)
        self._done.clear()
        if self._thread is None:
            for worker in self._workers:
                self.next_id = max(self.next_id, worker.loop.schedule.next_id)
                worker.loop.abandon()

    def close(self) -> None:
        self.abort()
        if self._thread is None:
            for number, worker in enumerate(self._workers):
                worker.close()
                self._finish(number, worker.done(None))


class _Progress:
    """Calls `show` now and then, between two steps."""

    def __init__(self, show: Callable[[], None]) -> None:
        self._show, self._due = show, 0.0

    def pause(self) -> bool:
        if time.monotonic() >= self._due:
            self._show()
            self._due = time.monotonic() + 2 * POLL_SECONDS
        return False


@interruptible
def _join(thread: threading.Thread, seconds: float) -> None:
    """As `Thread.join`, which takes a thread for ended if Ctrl-C comes at the wrong moment."""
    deadline = time.monotonic() + seconds
    while thread.ident in sys._current_frames() and time.monotonic() < deadline:
        time.sleep(0.001)
