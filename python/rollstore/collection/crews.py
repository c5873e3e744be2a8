"""A `Collector`'s stations, behind one interface whether they are in this process or in workers."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

from rollstore.collection import marks as marking
from rollstore.collection.layout import Layout
from rollstore.collection.marks import POLICY_VERSION, Marks
from rollstore.collection.options import Options
from rollstore.collection.processes.shipping import dumps
from rollstore.collection.seat import Seat
from rollstore.collection.station import Order, Station
from rollstore.collection.stats import Tally
from rollstore.policies.base import Policy


class Crew(Protocol):
    """What a `Collector` asks of its stations."""

    layout: Layout
    marks: list[Marks]

    @property
    def next_id(self) -> int:
        """An id past every one that was used."""

    def prepare(self) -> None:
        """Replace any workers that have failed, so that `marks` are those of live ones."""

    def use(self, policy: Policy) -> None:
        """Act with this policy, as its weights are at each later order."""

    def fulfil(self, order: Order, until: Callable[[], bool] | None) -> Tally:
        """Carry out a whole call."""

    def salvage(self) -> Tally:
        """Return what is known of the steps of an order that failed."""

    def reset(self) -> None:
        """Cut the open episodes."""

    def start(self) -> None:
        """Begin to collect in the background, until the marks say stop."""

    def publish(self, policy: Policy) -> None:
        """Give background actors a copy of this policy."""

    def poll(self, wait: float) -> list[tuple[int, Tally]]:
        """Return the background actors' answers by worker, and raise if one has failed."""

    def join(self) -> list[tuple[int, Tally]]:
        """Wait for background actors that were told to stop, and return their last answers."""

    def close(self) -> None:
        """Close the sinks and the envs."""


class LocalCrew:
    """One station in this process. In the background it is a thread, with a copy of the policy."""

    def __init__(
        self, seat: Seat, policy: Policy, into: Any, options: Options, create: Callable[[Layout], None]
    ) -> None:
        self.marks = [marking.private()]
        self._station = Station(seat, policy, into, options, self.marks[0], create)
        self._policy, self._noise = policy, options.noise
        self._answers: queue.SimpleQueue[Tally | BaseException] = queue.SimpleQueue()
        self._published = b""
        self.layout = self._station.layout

    @property
    def next_id(self) -> int:
        return self._station.next_id

    def prepare(self) -> None:
        pass

    def use(self, policy: Policy) -> None:
        self._station.actor.set_policy(policy, keep_state=True, noise=self._noise)
        self._policy = policy

    def fulfil(self, order: Order, until: Callable[[], bool] | None) -> Tally:
        if isinstance(order.episodes, tuple) and order.tasks is not None:
            order = order._replace(tasks=list(itertools.islice(order.tasks, sum(order.episodes))))
        self._station.fulfil(order, until)
        return self._station.take_tally()

    def salvage(self) -> Tally:
        return self._station.take_tally()

    def reset(self) -> None:
        self._station.rollout.cut()

    def start(self) -> None:
        self.publish(self._policy)
        self._station.actor.share_torch_stream()
        self._thread = threading.Thread(target=self._roam, name="rollstore-actor", daemon=True)
        self._thread.start()

    def _roam(self) -> None:
        try:
            self._station.roam(self.next_id, self.marks, lambda: self._published, self._answers.put)
        except BaseException as error:
            self._answers.put(error)

    def publish(self, policy: Policy) -> None:
        self._published, self._policy = dumps((policy, self._noise)), policy
        self.marks[0][POLICY_VERSION] += 1

    def poll(self, wait: float) -> list[tuple[int, Tally]]:
        answers: list[tuple[int, Tally]] = []
        while not self._answers.empty() or (wait and not answers):
            try:
                answer = self._answers.get(timeout=wait)
            except queue.Empty:
                break
            if isinstance(answer, BaseException):
                raise answer
            answers.append((0, answer))
        return answers

    def join(self) -> list[tuple[int, Tally]]:
        self._thread.join()
        self.use(self._policy)
        return [*self.poll(0), (0, self._station.take_tally())]

    def close(self) -> None:
        self._station.close()
