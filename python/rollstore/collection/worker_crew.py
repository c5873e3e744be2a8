"""A `Collector`'s stations in worker processes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollstore.collection.layout import Layout
from rollstore.collection.marks import NUM_ENVS, POLICY_VERSION, STEPS
from rollstore.collection.options import Options
from rollstore.collection.plans import Task
from rollstore.collection.processes.pool import Pool
from rollstore.collection.processes.shipping import dumps
from rollstore.collection.processes.worker import Link
from rollstore.collection.seat import Seat
from rollstore.collection.station import Folder, Order, Station
from rollstore.collection.stats import Tally
from rollstore.policies.base import Policy


class WorkerCrew:
    """A station in each of several processes. After a failure or Ctrl-C, the next order starts new ones."""

    def __init__(
        self, seats: list[Seat], policy: Policy, into: Any, options: Options, create: Callable[[Layout], None]
    ) -> None:
        self._seats, self._policy, self._into, self._options, self._create = seats, policy, into, options, create
        self._pool: Pool | None = None
        self._generation = self._turn = self._counted = self._lost = 0
        self._answers: list[tuple[int, Tally]] = []
        self._tasks: list[Iterator[Task]] = []
        self.next_id = 0
        self._running()

    def _running(self) -> Pool:
        if self._pool is None:
            # The handlers do not refer to `self`, so a collector that is dropped ends its workers at once.
            answers, tasks, create = self._answers, self._tasks, self._create
            handlers: dict[str, Callable[[int, Any], Any]] = {
                "layout": lambda _, layout: create(layout),
                "task": lambda *_: next(tasks[0], None),
                "tally": lambda number, tally: answers.append((number, tally)),
            }
            self._sent = dumps((self._policy, self._options.noise))
            common = self._policy, self._into, self._options, self._generation
            self._pool = Pool(_serve, common, self._seats, handlers, self._options.step_timeout)
            self.marks, self._counted = self._pool.marks, 0
            self._generation += 1
            with self._guard():
                self.layout: Layout = self._pool.results()[0]
        return self._pool

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._pool is not None:
                pool, self._pool = self._pool, None
                pool.close()
                steps = sum(marks[STEPS] for marks in self.marks) - self._counted
                self._lost += steps
                self.next_id += len(self._seats) * (steps + sum(marks[NUM_ENVS] for marks in self.marks))
            raise

    def _command(self, commands: Iterable[tuple[str, Any]]) -> None:
        """Send each worker its command, and the policy too if that has changed."""
        pool = self._running()
        pickled = dumps((self._policy, self._options.noise))
        changed, self._sent = None if pickled == self._sent else pickled, pickled
        messages = [dumps((*command, changed)) for command in commands]
        with self._guard():
            for number, message in enumerate(messages):
                pool.send_pickled(number, message)

    def _finish(self) -> list[Tally]:
        with self._guard():
            results = self._running().results()
        self.next_id = max(self.next_id, *(next_id for _, next_id in results))
        self._counted = sum(marks[STEPS] for marks in self.marks)
        return [tally for tally, _ in results]

    def use(self, policy: Policy) -> None:
        self._policy = policy

    def fulfil(self, order: Order, until: Callable[[], bool] | None) -> Tally:
        workers, total = len(self._seats), Tally()
        self._running()
        if order.steps is not None:
            parts = self._take_steps(order, order.steps)
        else:
            quota = sum(order.episodes) if isinstance(order.episodes, tuple) else order.episodes
            tasks = None if order.tasks is None else list(itertools.islice(order.tasks, quota))
            orders = [order._replace(first_id=self.next_id, tasks=tasks)] * workers
            if not isinstance(order.episodes, tuple):
                orders = [
                    each._replace(episodes=quota and len(range(w, quota, workers)), tasks=tasks and tasks[w::workers])
                    for w, each in enumerate(orders)
                ]
            first_id = self.next_id
            try:
                self._command(("fulfil", each) for each in orders)
                parts = self._finish()
            finally:
                self.next_id = max(self.next_id, first_id + (quota or 0 if tasks is None else len(tasks)))
        for part in parts:
            total.add(part, among=workers)
        return total

    def _take_steps(self, order: Order, steps: int) -> list[Tally]:
        """Give each env the same share of the steps. A worker whose tasks run out leaves its rest to the others."""
        self._tasks[:] = [] if order.tasks is None else [iter(order.tasks)]
        owners = [number for number, marks in enumerate(self.marks) for _ in range(marks[NUM_ENVS])]
        tallies: list[Tally] = []
        while steps and owners:
            each, more = divmod(steps, len(owners))
            quotas = [0] * len(self._seats)
            for env, owner in enumerate(owners):
                quotas[owner] += each + ((env - self._turn) % len(owners) < more)
            self._turn += more
            bare = order._replace(first_id=self.next_id, tasks=None)
            self._command(("ask" if self._tasks else "fulfil", bare._replace(steps=quota)) for quota in quotas)
            parts = self._finish()
            owners = [owner for owner in owners if parts[owner].steps == quotas[owner]]
            steps -= sum(part.steps for part in parts)
            tallies += parts
        return tallies

    def salvage(self) -> Tally:
        lost, self._lost = self._lost, 0
        return Tally(lost)

    def reset(self) -> None:
        self._tell_all("reset")

    def _tell_all(self, command: str) -> None:
        if self._pool is not None:
            with self._guard():
                for number in range(len(self._seats)):
                    self._pool.send(number, (command, None, None))
            self._finish()

    def prepare(self) -> None:
        self._running()

    def start(self) -> None:
        self._command([("roam", self.next_id)] * len(self._seats))
        # A worker's first step asks for the dataset to be created, and later nobody may be listening.
        while isinstance(self._into, Folder) and not all(marks[STEPS] for marks in self.marks):
            with self._guard():
                self._running().poll(0.01)

    def publish(self, policy: Policy) -> None:
        self._running().publish(dumps((policy, self._options.noise)))
        self._policy, self._sent = policy, b""
        for marks in self.marks:
            marks[POLICY_VERSION] += 1

    def poll(self, wait: float) -> list[tuple[int, Tally]]:
        with self._guard():
            self._running().poll(wait)
        return self._drain()

    def _drain(self) -> list[tuple[int, Tally]]:
        answers, self._answers[:] = list(self._answers), []
        return answers

    def join(self) -> list[tuple[int, Tally]]:
        last = self._finish() if self._pool is not None else []
        return [*self._drain(), *enumerate(last)]

    def close(self) -> None:
        try:
            self._tell_all("close")
        finally:
            if self._pool is not None:
                self._pool.close()


def _serve(link: Link, common: tuple[Policy, Any, Options, int], seat: Seat) -> None:
    """A worker's life: obey commands until told to close."""
    policy, into, options, generation = common
    station = Station(seat, policy, into, options, link.marks, lambda layout: link.ask("layout", layout), generation)
    with contextlib.closing(station):
        link.finish(station.layout)
        while True:
            command, argument, pickled = link.receive()
            if pickled is not None:
                station.adopt(pickled)
            if command == "fulfil":
                station.fulfil(argument)
            elif command == "ask":
                station.fulfil(argument._replace(tasks=iter(lambda: link.ask("task"), None)))
            elif command == "roam":
                station.roam(argument, link.all_marks, link.published, lambda tally: link.tell("tally", tally))
            elif command == "reset":
                station.rollout.cut()
            else:
                break
            link.finish((station.take_tally(), station.next_id))
    link.finish((Tally(), 0))
