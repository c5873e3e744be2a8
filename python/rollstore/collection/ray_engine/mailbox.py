"""How tasks talk to the driver, which Ray gives no address: an actor holds each letter until the driver answers it."""

from __future__ import annotations

import asyncio
import functools
import itertools
import pickle
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollstore.collection.processes.shipping import dumps

_MAX_WAITING = 1 << 16  # More than the workers that a dataset can have, with two letters each.


class Dismissed(Exception):
    """This attempt at a share no longer counts. If it is Ray's current one, Ray starts another."""


class Letter(NamedTuple):
    """`body` is a pickle, or a reference to something large in the object store. The mailbox opens neither."""

    share: int
    sender: str
    kind: str
    body: Any


# By ticket, a pickle; or None, which dismisses the sender.
Answers = dict[int, bytes | None]


@dataclass
class _Box:
    unread: list[tuple[int, Letter]] = field(default_factory=list)
    waiting: dict[int, asyncio.Future[bytes | None]] = field(default_factory=dict)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class Mailbox:
    """The actor, with a box for each run. Each sender waits for its answer, so neither letters nor pieces pile up."""

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._boxes: defaultdict[str, _Box] = defaultdict(_Box)
        self._closed: set[str] = set()

    async def ask(self, run: str, letter: Letter) -> bytes | None:
        """Leave a letter, and return its answer."""
        if run in self._closed:
            return None
        box, ticket = self._boxes[run], next(self._tickets)
        box.waiting[ticket] = asyncio.get_running_loop().create_future()
        box.unread.append((ticket, letter))
        box.arrived.set()
        return await box.waiting[ticket]

    async def answer(self, run: str, answers: Answers) -> None:
        """Hand out answers."""
        if run not in self._closed:
            for ticket, answer in answers.items():
                self._boxes[run].waiting.pop(ticket).set_result(answer)

    async def take(self, run: str, answers: Answers) -> list[tuple[int, Letter]]:
        """Hand out answers, wait for a letter, and return all that have come, with their tickets."""
        if run in self._closed:
            return []
        await self.answer(run, answers)
        box = self._boxes[run]
        await box.arrived.wait()
        box.arrived.clear()
        letters, box.unread = box.unread, []
        return letters

    async def close(self, run: str) -> None:
        """Dismiss whoever waits, and whoever writes later."""
        self._closed.add(run)
        box = self._boxes.pop(run, _Box())
        for answer in box.waiting.values():
            answer.set_result(None)
        box.arrived.set()


class Address(NamedTuple):
    """One run's box."""

    actor: Any
    run: str


def new_address() -> Address:
    """Return an unused box in this driver's mailbox."""
    context = ray.get_runtime_context()
    return Address(_mailbox(context.get_node_id(), context.get_job_id()), secrets.token_hex(8))


@functools.lru_cache(maxsize=1)
def _mailbox(node: str, job: str) -> Any:
    """An actor takes a second to start, so it serves all runs of a Ray job. It is lost only with the driver's node."""
    here = NodeAffinitySchedulingStrategy(node, soft=True)
    actor: Any = ray.remote(Mailbox)
    return actor.options(num_cpus=0, max_concurrency=_MAX_WAITING, max_restarts=-1, scheduling_strategy=here).remote()


class Line:
    """One attempt's connection to the driver's `Desk`. Any thread may use it."""

    def __init__(self, address: Address, share: int) -> None:
        self._address, self._share, self._sender = address, share, secrets.token_hex(8)

    def ask(self, kind: str, *arguments: Any) -> Any:
        """Call the desk's method of this name."""
        return self._post(kind, dumps(arguments))

    def send(self, kind: str, large: Any) -> None:
        """Pass a value straight from this node's object store to the desk's method, and wait until it has run."""
        self._post(kind, ray.put(large))

    def _post(self, kind: str, body: Any) -> Any:
        actor, run = self._address
        try:
            # ray.get would lend this task's CPU to another for as long as it waits.
            answer = actor.ask.remote(run, Letter(self._share, self._sender, kind, body)).future().result()
        except ray.exceptions.RayError as error:
            raise Dismissed("the driver cannot be reached") from error
        if answer is None:
            raise Dismissed("the run is over, or another attempt has taken over this share")
        return pickle.loads(answer)
