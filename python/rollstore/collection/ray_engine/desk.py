"""What the driver does for the tasks, and how it keeps two attempts at a share from both counting.

Ray retries a task when it loses touch with it, so the earlier attempt may be alive, and may even start second. The
attempt that called `begin` last is the share's only one here. That does not stop another from joining the share through
a shared folder, which fences it off. So a result is accepted only if the dataset holds its steps.
"""

from __future__ import annotations

import contextlib
import secrets
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rollstore.collection.layout import Layout
from rollstore.collection.processes.errors import Failure, WorkerError
from rollstore.collection.ray_engine.mailbox import Dismissed
from rollstore.collection.share import Progress, Result
from rollstore.storage import replica
from rollstore.storage.folder import is_dataset

Warned = tuple[str, type[Warning], str, int]  # The message, its category, and its file and line.


class Probe(NamedTuple):
    """A file that the driver keeps in the dataset's folder. Who reads the token in it shares that folder."""

    file: Path
    token: str


class Site(NamedTuple):
    """The dataset exists. Without a probe, every worker streams."""

    probe: Probe | None


@dataclass
class Slot:
    """What the driver knows of one share."""

    number: int
    sender: str | None = None
    attempts: int = 0
    place: str = "before it began"
    receiver: replica.Receiver | None = None
    result: Result | None = None
    steps: int = 0


class Desk:
    """A task's letter names one of the methods that take a slot first.

    Attributes:
        unfinished: The number of shares without a result.
        stopping: Tells the tasks to commit what they have and end.
    """

    def __init__(
        self,
        shares: int,
        path: Path | None,
        video: Path | None,
        create: Callable[[Layout], None],
        report: Callable[[int, Progress], None],
        *,
        stream: bool,
    ) -> None:
        self.slots = [Slot(number) for number in range(shares)]
        self.unfinished = shares
        self.stopping = False
        self._path, self._video, self._create, self._report, self._stream = path, video, create, report, stream
        self._site: Site | None = None
        self._warned: set[Warned] = set()

    def slot_of(self, share: int, sender: str, kind: str) -> Slot:
        """Return the share's slot, if this is the attempt that counts."""
        slot = self.slots[share]
        if kind == "begin" and slot.result is None and not self.stopping:
            slot.sender, slot.attempts, slot.receiver, slot.place = sender, slot.attempts + 1, None, "while starting"
        if slot.sender != sender:
            raise Dismissed
        return slot

    def begin(self, slot: Slot) -> Site | None:
        """Say where the dataset is, if there is one yet."""
        return self._locate(self._path) if self._path is not None and is_dataset(self._path) else None

    def create(self, slot: Slot, layout: Layout) -> Site:
        """Make the dataset, unless it is there."""
        self._create(layout)
        return self._locate(self._dataset())

    def claim(self, slot: Slot) -> replica.Handover:
        """Begin a segment on behalf of a worker that cannot see the folder."""
        slot.receiver = replica.Receiver(self._dataset(), slot.number)
        return slot.receiver.handover

    def read_index(self, slot: Slot, attempt: int, offset: int, size: int) -> replica.Bytes:
        """Give such a worker part of what it inherits."""
        return self.receiver(slot).read_index(attempt, offset, size)

    def receiver(self, slot: Slot) -> replica.Receiver:
        """Return what takes the share's pieces."""
        if slot.receiver is None:
            raise Dismissed
        return slot.receiver

    def report(self, slot: Slot, progress: Progress | None, place: str, warned: Sequence[Warned]) -> bool:
        """Take a worker's progress and warnings, and say whether it is to go on."""
        slot.place = place
        if progress is not None:
            self._report(slot.number, progress)
        for warning in warned:
            if warning not in self._warned:
                self._warned.add(warning)
                warnings.warn_explicit(*warning)
        return not self.stopping

    def film(self, slot: Slot, name: str, offset: int, data: bytes) -> None:
        """Store part of an episode's video."""
        if self._video is not None:
            self._video.mkdir(parents=True, exist_ok=True)
            with open(self._video / name, "ab" if offset else "wb") as file:
                file.write(data)

    def finish(self, slot: Slot, result: Result, steps: int) -> None:
        """Accept a share's result, or have it run again if it was fenced off."""
        if slot.attempts > 1:
            # An attempt that is about to join now loses its name to this one, looks again, and inherits everything.
            self.fence(slot)
        if self._held(slot) not in (None, steps):
            raise Dismissed
        slot.result, slot.steps, slot.sender = result, steps, None
        self.unfinished -= 1

    def fail(self, slot: Slot, failure: Failure, who: str, place: str) -> None:
        """Raise a worker's error."""
        raise failure.error(who, place)

    def fence(self, slot: Slot) -> None:
        """Make sure that no attempt at the share until now adds to the dataset."""
        if self._site is not None:
            replica.fence(self._dataset(), slot.number)

    def results(self) -> list[Result]:
        """Return the results, after a last look at whether the dataset agrees with them."""
        for slot in self.slots:
            if (held := self._held(slot)) not in (None, slot.steps):
                raise WorkerError(
                    f"worker {slot.number} finished with {slot.steps} steps, but the dataset holds {held} of it: "
                    "another run has written to its share since. resume=True completes the dataset"
                )
        return [slot.result for slot in self.slots if slot.result is not None]

    def close(self) -> None:
        """Remove the probe."""
        if self._site is not None and self._site.probe is not None:
            with contextlib.suppress(OSError):
                self._site.probe.file.unlink()

    def _held(self, slot: Slot) -> int | None:
        return None if self._site is None else replica.committed_steps(self._dataset(), slot.number)

    def _dataset(self) -> Path:
        if self._path is None:
            raise RuntimeError("this run stores nothing")
        return self._path

    def _locate(self, path: Path) -> Site:
        if self._site is None:
            # The same path is no proof: on another machine it may be missing, or hold a copy of the dataset.
            probe = None if self._stream else Probe(path / ".tmp-driver", secrets.token_hex(16))
            if probe is not None:
                probe.file.write_text(probe.token)
            self._site = Site(probe)
        return self._site
