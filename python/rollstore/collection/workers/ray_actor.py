"""The Ray actor. Its worker steps on a thread of its own, while the driver polls."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import ray

from rollstore import _core
from rollstore.collection.envs.status import ALLOWANCE, HEARTBEAT, IDLE, STOP, WHERE, new_status
from rollstore.collection.loop.destinations import Series
from rollstore.collection.loop.stored_fields import StoredFields
from rollstore.collection.workers.messages import Done, WorkerConfig
from rollstore.collection.workers.remote_output import RemoteOutput
from rollstore.collection.workers.server import Server
from rollstore.storage.scratch import scratch_folder


class Pace(NamedTuple):
    """How often a dataset's pieces are sent, the size of a piece or block, and the unsent bytes that hold a worker."""

    send_seconds: float
    piece_bytes: int
    backlog_bytes: int


class Streamed(NamedTuple):
    """The worker writes its share into a replica, and the driver fetches pieces of it."""

    history: tuple[bytes, list[bytes]]


class Shipped(NamedTuple):
    """The driver fetches blocks of rows, and stores them itself in a target with these fields, if there is one."""

    fields: StoredFields | None


class VideoPart(NamedTuple):
    name: str
    offset: int
    data: bytes


class Response(NamedTuple):
    """What a poll returns.

    Attributes:
        report: A pickled `Report`. It has a reply only once all that came before has been sent.
        payload: A piece, a `Shipment`, a `VideoPart` or None.
        is_waiting: Nothing more will happen until the driver says something.
    """

    status: list[int]
    report: bytes
    payload: Any
    is_waiting: bool


class RayWorker:
    def __init__(self, number: int, import_path: Sequence[str], pace: Pace) -> None:
        # As for local workers, though this node's own packages come first.
        sys.path += [entry for entry in import_path if entry not in sys.path and os.path.exists(entry)]
        self._number, self._pace = number, pace
        self._replies: deque[Any] = deque()
        self._replied = threading.Event()
        status = new_status()
        self._server = Server(status, self._on_reply, [status], self._is_behind, self._localize)
        self._thread = threading.Thread(target=self._server.serve, name="rollstore-worker", daemon=True)
        self._thread.start()
        self._cleanup = contextlib.ExitStack()
        self._replica: _core.Replica | None = None
        self._rows: RemoteOutput | None = None
        self._videos: Path | None = None
        self._video_parts: Iterator[VideoPart] | None = None
        self._send_at = self._checked = 0.0
        self._was_behind = False

    def describe(self) -> tuple[str, str]:
        return _core.__version__, platform.node()

    def can_see(self, file: Path, token: str) -> bool:
        """Whether this node shares the folder in which the driver has written `token`."""
        try:
            return file.read_text() == token and os.access(file.parent, os.W_OK)
        except OSError:
            return False

    def poll(self, messages: Sequence[tuple[Any, ...]], wait: float) -> Response:
        """Take the driver's messages, and respond when there is something to say, or after `wait` seconds."""
        server, status, stack = self._server, self._server.status, False
        for kind, *arguments in messages:
            if kind == "open":
                stream, config, own, into = arguments
                server.post("open", (stream, ray.get(config), own, self._destination(into)))
            elif kind == "destination":
                server.post("answer", (self._destination(arguments[0]),))
            elif kind == "update":
                server.mirror.post(arguments[0], ray.get(arguments[1]))
            elif kind == "steer":
                status[STOP], status[ALLOWANCE] = arguments
            elif kind == "stack":
                stack = True
            else:
                getattr(server, kind)(*arguments)
        deadline = time.monotonic() + wait
        while not self._is_waiting() and self._backlog() < self._pace.piece_bytes and time.monotonic() < deadline:
            self._replied.wait(min(wait / 8, 0.1))
        status[HEARTBEAT] += 1
        is_waiting, has_reply = self._is_waiting(), bool(self._replies)
        # The counters are taken first, so that they have no episode whose steps are not sent with them.
        report, shown = server.report(stack=stack), list(status)
        payload = self._payload(final=is_waiting)
        is_drained = not self._backlog() and not isinstance(payload, VideoPart)
        if has_reply and is_drained:
            self._replied.clear()
            report = report._replace(reply=self._replies.popleft())
        return Response(shown, cloudpickle.dumps(report), payload, is_waiting and is_drained and not self._replies)

    def clean_up(self) -> None:
        self._cleanup.close()

    def _is_waiting(self) -> bool:
        status = self._server.status
        is_held = self._server.steering.is_held() and not status[STOP] and status[WHERE] == IDLE
        is_held = is_held and self._server.worker is not None
        return bool(self._replies) or is_held or not self._thread.is_alive()

    def _on_reply(self, reply: Any) -> None:
        if isinstance(reply, Done) and self._videos is not None:
            self._video_parts = self._read_videos(self._videos)
        self._replies.append(reply)
        self._replied.set()

    def _localize(self, config: WorkerConfig) -> WorkerConfig:
        if config.video is not None:
            self._videos = self._cleanup.enter_context(scratch_folder())
        return replace(config, video=self._videos)

    def _is_behind(self) -> bool:
        if time.monotonic() - self._checked > 0.05:  # For a replica this reads a file.
            self._checked, self._was_behind = time.monotonic(), self._backlog() > self._pace.backlog_bytes
        return self._was_behind

    def _destination(self, into: Any) -> Any:
        if isinstance(into, Streamed):
            folder = self._cleanup.enter_context(scratch_folder())
            self._replica = _core.Replica(folder, self._number, into.history)
            return Series(folder)
        if isinstance(into, Shipped):
            self._rows = RemoteOutput(into.fields)
            return self._rows
        return into

    def _backlog(self) -> int:
        return self._replica.backlog() if self._replica else self._rows.backlog if self._rows else 0

    def _payload(self, *, final: bool) -> Any:
        if self._rows is not None:
            return self._rows.take(self._pace.piece_bytes)
        if self._replica is not None:
            # Each piece costs the driver a few syncs, however small it is.
            if not (final or time.monotonic() >= self._send_at or self._backlog() >= self._pace.piece_bytes):
                return None
            if (piece := self._replica.next_piece(self._pace.piece_bytes)) is not None and not self._backlog():
                self._send_at = time.monotonic() + self._pace.send_seconds
            return piece
        return next(self._video_parts, None) if self._video_parts else None

    def _read_videos(self, folder: Path) -> Iterator[VideoPart]:
        for video in sorted(folder.iterdir()):
            with open(video, "rb") as file:
                for offset in range(0, video.stat().st_size, self._pace.piece_bytes):
                    yield VideoPart(video.name, offset, file.read(self._pace.piece_bytes))
