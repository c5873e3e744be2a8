"""A few integers through which a worker shows what it is doing, and is told to stop or to wait.

A process's status lies in memory that it shares with its parent. So the parent can count its steps, and name the env
in which it died or hangs, though no message is sent per step.
"""

from typing import Any

# Written by the worker.
WHERE = 0  # The env that is being stepped or reset, numbered within its worker, or one of the places below.
STEPS = 1
FIRST_ENV = 2
NUM_ENVS = 3
KEPT_STEPS = 4  # The steps and the episodes that count towards a share, with those of earlier attempts.
KEPT_EPISODES = 5
HEARTBEAT = 6  # Grows while the process is alive, also between calls.
UPDATED = 7  # It no longer needs the memory of the updates up to this version.
# Written by the parent.
STOP = 8
ALLOWANCE = 9  # The total of all workers' STEPS at which they wait, or -1.
SIZE = 16  # Two cache lines, so that workers share none.

STARTING, IDLE, POLICY, VECTOR_ENV, STORING, HOOK = range(-1, -7, -1)
_PLACES = {
    STARTING: "while starting",
    IDLE: "between steps",
    POLICY: "in the policy",
    VECTOR_ENV: "in the vector env",
    STORING: "while storing steps",
    HOOK: "in preprocess or on_step",
}

WorkerStatus = Any  # A list of SIZE integers, or a memoryview of as many.


def new_status() -> WorkerStatus:
    status = [0] * SIZE
    status[WHERE], status[ALLOWANCE] = STARTING, -1
    return status


def env_range(status: WorkerStatus) -> range:
    """The numbers that a worker's envs have in the whole run."""
    return range(status[FIRST_ENV], status[FIRST_ENV] + status[NUM_ENVS])


def place(status: WorkerStatus) -> str:
    """Where the worker is, as the end of a sentence."""
    where = status[WHERE]
    return f"in env {status[FIRST_ENV] + where}" if where >= 0 else _PLACES[where]
