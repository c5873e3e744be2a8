"""Qlib's pool of envs, or single envs that take ``reset(task)``, in the form that the stepping loop drives.

The loop draws each task just before the reset that uses it, so no env ever draws the end marker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.arrays import to_numpy
from rollstore.collection.envs.base import Envs, Infos, Outcome
from rollstore.collection.envs.batch import Batcher, Rows, check_rows, copy
from rollstore.collection.envs.legacy_gym import current_space, split_reset
from rollstore.collection.envs.single import unpack
from rollstore.compat.qlib.batch import as_tree, row_of

UNKNOWN_SPACE = spaces.Box(-np.inf, np.inf, ())


class _AsGiven(Batcher):
    """Qlib's protocol has no spaces, so actions are not held to whatever an env declares."""

    def conform(self, batch: Any, n: int) -> Any:
        batch = to_numpy(batch)
        check_rows(self.name, batch, n)
        return batch

    def confine(self, batch: Any, clip: bool) -> Any:
        return np.clip(batch, *self._bounds) if clip and self._is_box and self._bounds else batch


class TaskEnvs(Envs):
    """What both kinds share. `holder` is the object whose `sampler` attribute gives the tasks."""

    seeded = False

    def __init__(self, holder: Any, first: Any, num_envs: int) -> None:
        super().__init__(num_envs, _space(first, "observation_space"), _space(first, "action_space"))
        self.actions = _AsGiven("action", self.action_space, self.arrays, warn=False)
        self.holder = holder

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

    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        if options is None:
            raise ValueError("env.sampler: expected an object with sample() and reset(), got None")
        sampler = self.sampler
        self.holder.sampler = SimpleNamespace(sample=iter(options).__next__)
        try:
            obs, _ = self.holder.reset(envs.tolist())
        finally:
            self.holder.sampler = sampler
        return copy(as_tree(obs)), [{} for _ in envs]

    def step(self, envs: Rows, action: Any) -> Outcome:
        ids, action = envs.tolist(), copy(action)
        results: dict[int, Any] = {}
        while len(results) < len(ids):  # An asynchronous pool answers for those that are ready; None asks for more.
            obs, reward, done, infos = self.holder.step(action, ids)
            obs, action = copy(as_tree(obs)), None
            for row, info in enumerate(infos):
                results[info.get("env_id", ids[row])] = row_of(obs, row), reward[row], done[row], info
        return _outcome([results[env] for env in ids])

    def render(self, envs: Rows) -> list[Any]:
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

    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        ids, obs = zip(*options or (), strict=True)
        self._ids.update(zip(envs.tolist(), ids, strict=True))
        return as_tree(list(obs)), [{} for _ in envs]

    def step(self, envs: Rows, action: Any) -> Outcome:
        ids = [self._ids[env] for env in envs.tolist()]
        results = list(zip(*self.holder.step(self.map_action(copy(action)), ids), strict=True))
        self._busy -= {env for env, result in zip(ids, results, strict=True) if result[2]}
        return _outcome(results)

    def render(self, envs: Rows) -> list[Any]:
        return [self.holder.render()]


class SingleEnvs(TaskEnvs):
    """Envs that step one after another in this process. The first has the `sampler`, if there is one."""

    def __init__(self, envs: Sequence[Any]) -> None:
        if not envs:
            raise ValueError("env: expected at least one env, got none")
        super().__init__(envs[0], envs[0], len(envs))
        self._envs = envs

    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        tasks = [()] * len(envs) if options is None else [(task,) for task in options]
        results = [self._envs[env].reset(*task) for env, task in zip(envs.tolist(), tasks, strict=True)]
        obs, infos = zip(*(split_reset(result, self.observation_space) for result in results), strict=True)
        return as_tree(list(obs)), infos

    def step(self, envs: Rows, action: Any) -> Outcome:
        action, results = copy(action), []
        for row, env in enumerate(envs.tolist()):
            *values, info = self._envs[env].step(row_of(action, row))
            results.append((*values, {**info, "env_id": env}))
        return _outcome(results)

    def render(self, envs: Rows) -> list[Any]:
        return [self._envs[env].render() for env in envs]


def task_envs(env: Any) -> TaskEnvs:
    """Wrap a pool, one env or a list of envs."""
    if isinstance(env, list | tuple):
        return SingleEnvs(env)
    if hasattr(type(env), "collector_guard"):
        return FiniteEnvs(env)
    return PoolEnvs(env) if hasattr(env, "__len__") and hasattr(env, "reset_sampler") else SingleEnvs([env])


def _outcome(results: Sequence[Sequence[Any]]) -> Outcome:
    # Infos are left out of `unpack`, which would take an order's "cost" for a safety cost.
    timeouts = [(*values, {"TimeLimit.truncated": info.get("TimeLimit.truncated")}) for *values, info in results]
    obs, reward, terminated, truncated, extras, _ = unpack(timeouts)
    return as_tree(list(obs)), reward, terminated, truncated, extras, [result[-1] for result in results]


def _space(env: Any, name: str) -> Space[Any]:
    space = getattr(env, name, None)
    space = current_space(space[0] if isinstance(space, list) else space)  # A pool lists each env's.
    return space if isinstance(space, Space) else UNKNOWN_SPACE
