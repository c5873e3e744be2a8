"""Qlib's pool of envs, or single envs that take ``reset(task)``, in the form that the stepping loop drives.

The loop draws each task just before the reset that uses it, so no env ever draws the end marker.
"""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.legacy_gym import current_space, split_reset
from rollstore.collection.envs.results import unpack
from rollstore.collection.envs.trees import check_rows, copy
from rollstore.collection.envs.values import Values
from rollstore.compat.qlib.batch import as_tree, row_of
from rollstore.interrupts import interruptible
from rollstore.nested import leaves, map_named
from rollstore.storage.block import Columns, Indices

UNKNOWN_SPACE = spaces.Box(-np.inf, np.inf, ())


Infos = Sequence[dict[str, Any]]


class _AsGiven(Values):
    """Qlib's protocol has no spaces, so values are not held to whatever an env declares."""

    def __init__(self, key: str, space: Space[Any]) -> None:
        super().__init__(key, None)
        self._space = space

    def conform(self, value: Any, count: int) -> Columns:
        value = to_numpy(value)
        check_rows(self.key, value, count)
        self.names = map_named(lambda name, _: name, value, self.key)
        return leaves(value, self.key)

    def confine(self, columns: Columns, clip: bool) -> Columns:
        if clip and isinstance(self._space, spaces.Box) and self.key in columns:
            return {self.key: np.clip(columns[self.key], self._space.low, self._space.high)}
        return columns


class TaskEnvs(Envs):
    """What both kinds share. `holder` is the object whose `sampler` attribute gives the tasks."""

    seeded = False

    def __init__(self, holder: Any, first: Any, num_envs: int) -> None:
        super().__init__(num_envs, _space(first, "observation_space"), _space(first, "action_space"))
        self.observations = _AsGiven("obs", self.observation_space)
        self.actions = _AsGiven("action", self.action_space)
        self.holder = holder

    @abstractmethod
    def reset_envs(self, envs: Indices, options: list[Any] | None) -> tuple[Any, Infos]:
        """Return the envs' first observations, as one nested batch, and their infos."""

    @abstractmethod
    def step_envs(self, envs: Indices, action: Any) -> Sequence[Sequence[Any]]:
        """Return what each env's step gave."""

    @interruptible
    def reset(self, lanes: Indices, seeds: list[int] | None, tasks: list[Any] | None) -> None:
        obs, infos = self.reset_envs(lanes, tasks)
        self.arrived.append(Arrived.of_starts(lanes, self.observations.conform(obs, len(lanes)), infos))

    @interruptible
    def send(self, lanes: Indices, columns: Columns) -> None:
        results = self.step_envs(lanes, self.actions.nest(columns))
        # Infos are left out of `unpack`, which would take an order's "cost" for a safety cost.
        timeouts = [(*values, {"TimeLimit.truncated": info.get("TimeLimit.truncated")}) for *values, info in results]
        obs, own, _ = unpack(timeouts)
        own |= self.observations.conform(as_tree(list(obs)), len(lanes))
        self.arrived.append(Arrived.of_steps(lanes, own, columns, [result[-1] for result in results]))

    @property
    def sampler(self) -> Any:
        """The source of tasks, which users replace between calls. None if resets take none."""
        return getattr(self.holder, "sampler", None)

    def rewind(self) -> None:
        """Start the tasks again from the top."""
        if self.sampler is not None:
            self.sampler.reset()


class PoolEnvs(TaskEnvs):
    """A vector env with a `sampler`, ``reset(ids) -> (obs, stop_id)`` and ``step(actions, ids)``."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool, pool, len(pool))

    def rewind(self) -> None:
        self.holder.reset_sampler()

    def reset_envs(self, envs: Indices, options: list[Any] | None) -> tuple[Any, Infos]:
        if options is None:
            raise ValueError("env.sampler: expected an object with sample() and reset(), got None")
        sampler = self.sampler
        self.holder.sampler = SimpleNamespace(sample=iter(options).__next__)
        try:
            obs, _ = self.holder.reset(envs.tolist())
        finally:
            self.holder.sampler = sampler
        return copy(as_tree(obs)), [{} for _ in envs]

    def step_envs(self, envs: Indices, action: Any) -> Sequence[Sequence[Any]]:
        ids, action = envs.tolist(), copy(action)
        results: dict[int, Any] = {}
        while len(results) < len(ids):  # An asynchronous pool answers for those that are ready; None asks for more.
            obs, reward, done, infos = self.holder.step(action, ids)
            obs, action = copy(as_tree(obs)), None
            for row, info in enumerate(infos):
                results[info.get("env_id", ids[row])] = row_of(obs, row), reward[row], done[row], info
        return [results[env] for env in ids]

    def render(self, lanes: Indices) -> list[Any]:
        return [self.holder.render()]


class FiniteEnvs(TaskEnvs):
    """pyqlib's `FiniteVectorEnv`. Each env draws its own task when it is reset, and dies if there is none.

    So here a task is an env that has just been reset, with its observation, and any of the loop's envs takes it.
    """

    def __init__(self, pool: Any) -> None:
        super().__init__(pool, pool, len(pool))
        self.map_action: Callable[[Any], Any] = lambda action: action
        self._ids: dict[int, int] = {}  # For each of the loop's envs that is in an episode, the pool's.
        self._busy: set[int] = set()

    @property
    def sampler(self) -> Any:
        return self

    @property
    def is_exhausted(self) -> bool:
        return bool(self.holder._zombie)

    @property
    def is_guarded(self) -> bool:
        """Whether the caller is inside the pool's `collector_guard`, which waits for StopIteration."""
        return bool(self.holder._collector_guarded)

    def rewind(self) -> None:
        self._busy.clear()

    def sample(self) -> tuple[int, Any] | None:
        for env in sorted(self.holder._alive_env_ids - self._busy):
            with contextlib.suppress(StopIteration):  # The last env has died.
                (obs,) = self.holder.reset([env])
                if env in self.holder._alive_env_ids:
                    self._busy.add(env)
                    return env, obs
        return None

    def reset_envs(self, envs: Indices, options: list[Any] | None) -> tuple[Any, Infos]:
        ids, obs = zip(*options or (), strict=True)
        self._ids.update(zip(envs.tolist(), ids, strict=True))
        return as_tree(list(obs)), [{} for _ in envs]

    def step_envs(self, envs: Indices, action: Any) -> Sequence[Sequence[Any]]:
        ids = [self._ids[env] for env in envs.tolist()]
        results = list(zip(*self.holder.step(self.map_action(copy(action)), ids), strict=True))
        self._busy -= {env for env, result in zip(ids, results, strict=True) if result[2]}
        return results

    def render(self, lanes: Indices) -> list[Any]:
        return [self.holder.render()]


class SingleEnvs(TaskEnvs):
    """Envs that step one after another in this process. The first has the `sampler`, if there is one."""

    def __init__(self, envs: Sequence[Any]) -> None:
        if not envs:
            raise ValueError("env: expected at least one env, got none")
        super().__init__(envs[0], envs[0], len(envs))
        self._envs = envs

    def reset_envs(self, envs: Indices, options: list[Any] | None) -> tuple[Any, Infos]:
        tasks = [()] * len(envs) if options is None else [(task,) for task in options]
        results = [self._envs[env].reset(*task) for env, task in zip(envs.tolist(), tasks, strict=True)]
        obs, infos = zip(*(split_reset(result, self.observation_space) for result in results), strict=True)
        return as_tree(list(obs)), infos

    def step_envs(self, envs: Indices, action: Any) -> Sequence[Sequence[Any]]:
        action, results = copy(action), []
        for row, env in enumerate(envs.tolist()):
            *values, info = self._envs[env].step(row_of(action, row))
            results.append((*values, {**info, "env_id": env}))
        return results

    def render(self, lanes: Indices) -> list[Any]:
        return [self._envs[env].render() for env in lanes]


def task_envs(env: Any) -> TaskEnvs:
    """Wrap a pool, one env or a list of envs."""
    if isinstance(env, list | tuple):
        return SingleEnvs(env)
    if hasattr(type(env), "collector_guard"):
        return FiniteEnvs(env)
    return PoolEnvs(env) if hasattr(env, "__len__") and hasattr(env, "reset_sampler") else SingleEnvs([env])


def _space(env: Any, name: str) -> Space[Any]:
    space = getattr(env, name, None)
    space = current_space(space[0] if isinstance(space, list) else space)  # A pool lists each env's.
    return space if isinstance(space, Space) else UNKNOWN_SPACE
