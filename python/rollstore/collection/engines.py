"""Runs the shares of a job: in this process, in local workers, or through Ray."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from rollstore.collection.layout import Layout
from rollstore.collection.processes.pool import Pool
from rollstore.collection.processes.worker import Link
from rollstore.collection.share import Job, Progress, Result, Share, run_share

EngineName = Literal["local", "ray"]


class Engine(Protocol):
    """Calls `run_share` for every share, and returns the results in order.

    `create` and `report` are called in the caller's process, `report` with the share's number. `create`
    may be called more than once. When an engine returns or raises, no worker writes any more.
    """

    def __call__(
        self,
        job: Job,
        shares: Sequence[Share],
        path: Path | None,
        *,
        create: Callable[[Layout], None],
        report: Callable[[int, Progress], None],
    ) -> list[Result]: ...


def choose(name: EngineName, workers: int, resources: Any) -> Engine:
    """Return the engine, or raise before anything is made."""
    if name == "ray":
        engine: Engine = importlib.import_module("rollstore.collection.ray_engine").make_engine(resources)
        return engine
    if name != "local":
        raise ValueError(f"engine: expected 'local' or 'ray', got {name!r}")
    if resources is not None:
        raise ValueError("resources: expected engine='ray', as local workers share this machine's")
    return in_workers if workers else in_this_process


def in_this_process(
    job: Job,
    shares: Sequence[Share],
    path: Path | None,
    *,
    create: Callable[[Layout], None],
    report: Callable[[int, Progress], None],
) -> list[Result]:
    """Run the shares one after another."""
    return [
        run_share(job, share, path, create=create, report=functools.partial(report, share.seat.number))
        for share in shares
    ]


def in_workers(
    job: Job,
    shares: Sequence[Share],
    path: Path | None,
    *,
    create: Callable[[Layout], None],
    report: Callable[[int, Progress], None],
) -> list[Result]:
    """Run each share in a process of its own."""
    handlers: dict[str, Callable[[int, Any], Any]] = {"layout": lambda _, layout: create(layout), "progress": report}
    pool = Pool(_work, (job, path), shares, handlers, job.options.step_timeout)
    with contextlib.closing(pool):
        return pool.results()


def _work(link: Link, common: tuple[Job, Path | None], share: Share) -> None:
    job, path = common
    create, report = functools.partial(link.ask, "layout"), functools.partial(link.tell, "progress")
    link.finish(run_share(job, share, path, create=create, report=report, marks=link.marks))
