"""A worker's place in a run: its number and its envs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.make import EnvSource, describe, divide
from rollstore.collection.layout import Layout
from rollstore.collection.marks import FIRST_ENV, NUM_ENVS, Marks
from rollstore.collection.options import Options


@dataclass(frozen=True)
class Seat:
    """Worker `number` of `workers`. Without `first_env`, all workers have equally many envs."""

    number: int
    workers: int
    first_env: int | None
    source: EnvSource

    def open(self, marks: Marks) -> Envs:
        """Make this worker's envs, which will show their progress in `marks`."""
        envs = self.source.open()
        envs.marks = marks
        marks[FIRST_ENV] = self.number * envs.num_envs if self.first_env is None else self.first_env
        marks[NUM_ENVS] = envs.num_envs
        return envs


def seats(env: Any, options: Options, workers: int, *, by_default: int | None = None) -> list[Seat]:
    """Divide the envs among `workers` workers. `by_default` is their number if nothing else gives one."""
    parts = divide(env, options.num_envs, workers, options.env_kwargs, by_default)
    return [Seat(number, workers, first_env, source) for number, (first_env, source) in enumerate(parts)]


def env_range(envs: Envs) -> range:
    """Return the numbers that a worker's envs have in the whole run."""
    return range(envs.marks[FIRST_ENV], envs.marks[FIRST_ENV] + envs.num_envs)


def bare_layout(envs: Envs) -> Layout:
    """Return the layout as far as it is known before the first step."""
    return Layout(envs.observation_space, envs.action_space, describe(envs.spec))
