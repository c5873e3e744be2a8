"""How tasks talk to the driver, which Ray gives no address: an actor holds each letter until the driver answers it."""

from __future__ import annotations

import asyncio
import itertools
import pickle
import secrets
from typing import Any, NamedTuple

import ray

from rollstore.collection.processes.shipping import dumps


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


class Mailbox:
    """The actor. Each sender waits for its answer, so neither letters nor pieces pile up."""

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._unread: list[tuple[int, Letter]] = []
        self._waiting: dict[int, asyncio.Future[bytes | None]] = {}
        self._arrived = asyncio.Event()

    async def ask(self, letter: Letter) -> bytes | None:
        """Leave a letter, and return its answer."""
        ticket = next(self._tickets)
        self._waiting[ticket] = answer = asyncio.get_running_loop().create_future()
        self._unread.append((ticket, letter))
        self._arrived.set()
        return await answer

    async def answer(self, answers: Answers) -> None:
        """Hand out answers."""
        for ticket, answer in answers.items():
            self._waiting.pop(ticket).set_result(answer)

    async def take(self, answers: Answers) -> list[tuple[int, Letter]]:
        """Hand out answers, wait for a letter, and return all that have come, with their tickets."""
        await self.answer(answers)
        await self._arrived.wait()
        self._arrived.clear()
        letters, self._unread = self._unread, []
        return letters


class Line:
    """One attempt's connection to the driver's `Desk`. Any thread may use it."""

    def __init__(self, mailbox: Any, share: int) -> None:
        self._mailbox, self._share, self._sender = mailbox, share, secrets.token_hex(8)

    def ask(self, kind: str, *arguments: Any) -> Any:
        """Call the desk's method of this name."""
        return self._post(kind, dumps(arguments))

    def send(self, kind: str, large: Any) -> None:
        """Pass a value straight from this node's object store to the desk's method, and wait until it has run."""
        self._post(kind, ray.put(large))

    def _post(self, kind: str, body: Any) -> Any:
        try:
            # ray.get would lend this task's CPU to another for as long as it waits.
            answer = self._mailbox.ask.remote(Letter(self._share, self._sender, kind, body)).future().result()
        except ray.exceptions.RayError as error:
            raise Dismissed("the driver cannot be reached") from error
        if answer is None:
            raise Dismissed("the run is over, or another attempt has taken over this share")
        return pickle.loads(answer)
