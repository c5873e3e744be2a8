"""The Ray task: one attempt at a share."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rollstore import _core
from rollstore.collection import marks as marking
from rollstore.collection.processes.errors import Failure
from rollstore.collection.ray_engine.courier import Courier, Pace, Stopped
from rollstore.collection.ray_engine.desk import Probe, Site
from rollstore.collection.ray_engine.mailbox import Address, Dismissed, Line
from rollstore.collection.ray_engine.watchdog import watched
from rollstore.collection.share import Job, Share, run_share
from rollstore.storage.replica import Replica, is_fenced


class Brief(NamedTuple):
    """What a task needs before it can unpickle its job."""

    version: str
    import_path: list[str]
    stores: bool
    pace: Pace


def work(address: Address, brief: Brief, job: bytes, number: int, share: bytes) -> None:
    """Run what is missing of a share. The result or the error goes to the driver by mail.

    Raises:
        Dismissed: If this attempt has lost its share, which Ray takes as a reason to retry.
    """
    line, marks = Line(address, number), marking.private()

    def fail(failure: Failure, place: str) -> None:
        first, count = marks[marking.FIRST_ENV], marks[marking.NUM_ENVS]
        who = f"worker {number}" + (f" (envs {first} to {first + count - 1})" if count > 1 else "")
        with contextlib.suppress(Dismissed):
            line.ask("fail", failure, f"{who} on {os.uname().nodename}", place)

    try:
        site = line.ask("begin")
    except Dismissed:  # The share is finished, or the run is over.
        return
    try:
        if brief.version != _core.__version__:
            raise ImportError(f"expected rollstore {brief.version}, as on the driver, got {_core.__version__}")
        # As for local workers, though this node's own packages come first.
        sys.path += [entry for entry in brief.import_path if entry not in sys.path and os.path.exists(entry)]
        with tempfile.TemporaryDirectory(prefix="rollstore-", ignore_cleanup_errors=True) as scratch:
            courier = Courier(line, marks, brief.pace)
            attempt = _Attempt(line, courier, Path(scratch), brief)
            with warnings.catch_warnings():
                warnings.showwarning = courier.warn
                loaded: Job = pickle.loads(job)
                with watched(marks, loaded.options.step_timeout, fail):
                    attempt.run(loaded, pickle.loads(share), site, marks)
    except Stopped:
        pass
    except Dismissed:
        raise
    except (Exception, SystemExit) as error:
        if is_fenced(error):
            raise Dismissed(str(error)) from None
        fail(Failure.of(error), marking.place(marks))


class _Attempt:
    """Writes to a path in `scratch`, which becomes a link to the dataset or a replica of it once there is one."""

    def __init__(self, line: Line, courier: Courier, scratch: Path, brief: Brief) -> None:
        self._line, self._courier, self._brief = line, courier, brief
        self._path, self._films = scratch / "dataset", scratch / "video"

    def run(self, job: Job, share: Share, site: Site | None, marks: marking.Marks) -> None:
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        if job.video is not None:
            job = replace(job, video=self._films)
        if site is not None:
            self._settle(site)
        with self._courier as courier:
            result = run_share(
                job,
                share,
                self._path if self._brief.stores else None,
                create=lambda layout: self._settle(self._line.ask("create", layout)),
                report=courier.report,
                marks=marks,
            )
        marks[marking.WHERE] = marking.IDLE
        for film in sorted(self._films.glob("*")):
            with open(film, "rb") as file:
                for offset in range(0, film.stat().st_size, self._brief.pace.piece_bytes):
                    self._line.ask("film", film.name, offset, file.read(self._brief.pace.piece_bytes))
        self._line.ask("finish", result, courier.progress.steps if courier.progress else 0)

    def _settle(self, site: Site) -> None:
        if site.probe is not None and _is_shared(site.probe):
            self._path.symlink_to(site.probe.file.parent)
        else:
            handover = self._line.ask("claim")
            self._courier.replica = Replica(self._path, handover, lambda *span: self._line.ask("read_index", *span))


def _is_shared(probe: Probe) -> bool:
    try:
        return probe.file.read_text() == probe.token and os.access(probe.file.parent, os.W_OK)
    except OSError:
        return False
