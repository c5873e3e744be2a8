"""Runs each share of a job as a Ray task. Ray schedules the tasks, and retries those that it loses.

A task (`task`) runs the same `run_share` as a local worker. All that it has to say goes through one actor (`mailbox`)
to the driver (`driver`), whose `desk` decides which attempt at a share counts.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rollstore.extras import require

if TYPE_CHECKING:
    from rollstore.collection.engines import Engine


def make_engine(resources: Mapping[str, float] | None) -> Engine:
    """Return the engine whose workers each ask for `resources`. It connects to Ray only when it is called."""
    require("ray", "ray")
    from rollstore.collection.ray_engine import cluster, driver

    return functools.partial(driver.run, cluster.demand(resources))
