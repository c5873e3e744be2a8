"""Workers in this process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from rollstore.collection.envs.make import EnvSource
from rollstore.collection.envs.status import ALLOWANCE, STOP, new_status
from rollstore.collection.stats import Counters
from rollstore.collection.workers.group import POLL_SECONDS, WorkerGroup
from rollstore.collection.workers.messages import Assignment, Done, Request, WorkerConfig
from rollstore.collection.workers.mirror import Mirror, Original
from rollstore.collection.workers.watchdog import Watchdog, stack_of
from rollstore.collection.workers.worker import Worker


class LocalGroup(WorkerGroup):
    """Its workers run one after another, in the calling thread. In the background the only one gets a thread."""

    def __init__(self, config: WorkerConfig, envs: Sequence[EnvSource], into: Any) -> None:
        super().__init__(config, envs, into)
        self.statuses = [new_status() for _ in envs]
        self._workers: list[Worker] = []
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._classes: dict[int, type] = {}
        self._original, self._mirror = Original(self._classes), Mirror(self._classes)

    def run(self, requests: Sequence[Sequence[Request]], progress: Callable[[], None] | None = None) -> list[Done]:
        if self._thread is not None:
            self._check_not_hung()
        return [self._call(number, "run", own, progress) for number, own in enumerate(requests)]

    def extend(self, steps: int) -> Counters | None:
        """See `Worker.extend`. Returns None if it takes a request."""
        worker = self._workers[0]
        if self._thread is not None or not worker.extend(steps):
            return None
        self.next_id = worker.next_id
        return worker.rollout.take_counters()

    def submit(self, method: str, arguments: Sequence[Sequence[Any]]) -> None:
        self._check_not_hung()
        for number, own in enumerate(arguments):
            self._call(number, method, own, None)

    def _call(self, number: int, method: str, arguments: Sequence[Any], progress: Callable[[], None] | None) -> Done:
        if number == len(self._workers):
            own = Assignment(number, self._envs[number], self.config.generation)
            self._workers.append(Worker(self.config, own, self._destination(), self.statuses[number]))
        worker = self._workers[number]
        if progress is not None:
            worker.is_steered, worker.pause_seconds = True, 2 * POLL_SECONDS
        reply = getattr(worker, method)(*arguments)
        while True:
            if progress is not None:
                progress()
            if type(reply) is Done:
                self._finish(number, reply)
                return reply
            reply = worker.resume(self._answer(reply))

    def start(self, request: Request) -> None:
        self._check_not_hung()
        self._done.clear()
        worker = self._workers[0]
        self._publish()
        worker.mirror, worker.is_steered = self._mirror, True
        worker.apply(self._mirror.settings)
        worker.rollout.actor.share_torch_stream()
        self._watchdog = Watchdog(self.config.options.step_timeout)
        self._thread = threading.Thread(
            target=self._run_until_stopped, args=(request,), name="rollstore-actor", daemon=True
        )
        self._thread.start()

    def _run_until_stopped(self, request: Request) -> None:
        try:
            self._call(0, "run", (request,), None)
        except BaseException as error:
            self._error = error

    def _publish(self) -> None:
        """Give the thread a copy of the policy, which the learner cannot change under it."""
        changes = self._original.update({"policies": self.config.policies})
        if changes is not None:
            update, buffers = changes
            self._mirror.post(update, [buffer.copy() for buffer in buffers])

    def update(self, *, policy: bool) -> None:
        if policy and self._thread is not None:
            self._publish()

    def use(self, policy: Any) -> None:
        super().use(policy)
        if self._thread is None:
            self._workers[0].apply({"policies": (policy,)})

    def poll(self, wait: float) -> None:
        if self._thread is not None:
            self._thread.join(wait)
            if self._thread.is_alive() and self._watchdog.is_hung(self.statuses[0], is_alive=True):
                raise self._watchdog.error("the actor thread", self.statuses[0], stack_of(self._thread))
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def stop(self) -> None:
        super().stop()
        self._join(None)

    def _join(self, wait: float | None) -> None:
        """Go back to the calling thread, if the actor's has ended by then."""
        if self._thread is not None:
            self._thread.join(wait)
            if not self._thread.is_alive():
                worker, self._thread, self._error = self._workers[0], None, None
                self.statuses[0][STOP], self.statuses[0][ALLOWANCE], worker.is_steered = 0, -1, False
                worker.mirror = Mirror()
                worker.apply({"policies": self.config.policies})

    def _check_not_hung(self) -> None:
        self._join(0)
        if self._thread is not None:
            raise RuntimeError("this collector's actor thread is still in a step that does not end: make a new one")

    def request_counters(self, wait: float) -> None:
        return

    def take_counters(self) -> list[Counters]:
        return [worker.rollout.take_counters() for worker in self._workers]

    def abort(self) -> None:
        self._done.clear()
        if self._thread is not None:
            self.statuses[0][STOP] = 1
            self._join(1.0)
        for worker in self._workers if self._thread is None else ():
            self.next_id = max(self.next_id, worker.next_id)
            worker.rollout.abandon()

    def close(self) -> None:
        self.abort()
        for worker in self._workers if self._thread is None else ():
            worker.close()
