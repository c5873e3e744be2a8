"""A few integers through which a stepping loop shows what it is doing, and is told to stop.

A worker's marks lie in memory that it shares with its parent. So the parent can count its steps, and
name the env in which it died or hangs, though no message is sent per step.
"""

from __future__ import annotations

from typing import Any

# Written by the loop.
WHERE = 0  # The env that is being stepped or reset, numbered within its worker, or one of the places below.
STEPS = 1
FIRST_ENV = 2
NUM_ENVS = 3
# Written by the parent.
STOP = 4
ASKED = 5  # Grows when the parent wants statistics.
POLICY_VERSION = 6
ALLOWANCE = 7  # The total of all workers' STEPS at which background actors wait.
SIZE = 8

STARTING, IDLE, POLICY, VECTOR_ENV, STORING, HOOK = range(-1, -7, -1)
_PLACES = {
    STARTING: "while starting",
    IDLE: "between steps",
    POLICY: "in the policy",
    VECTOR_ENV: "in the vector env",
    STORING: "while storing steps",
    HOOK: "in preprocess or on_step",
}

Marks = Any  # A list of SIZE integers, or a memoryview of as many.


def private() -> Marks:
    """Return marks for a loop that no other process watches."""
    return [STARTING] + [0] * (SIZE - 1)


def place(marks: Marks) -> str:
    """Say where the loop is, as the end of a sentence."""
    where = marks[WHERE]
    return f"in env {marks[FIRST_ENV] + where}" if where >= 0 else _PLACES[where]
