"""Drives a vector env that steps all its envs at once, with no Python loop over them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.collection.envs.autoreset import (
    VectorInfos,
    VectorStep,
    check_synchronous,
    is_envpool,
    mode_of,
    takes_seed_lists,
)
from rollstore.collection.envs.base import Envs, Infos, Outcome
from rollstore.collection.envs.batch import Rows, copy, put, take
from rollstore.collection.marks import STORING, VECTOR_ENV, WHERE
from rollstore.policies.uniform import uniform


class VectorEnvs(Envs):
    """No env can stand still, so those without an episode repeat their last action, unrecorded.

    Where the vector env can reset chosen envs, each episode starts that way. Otherwise an episode starts
    when the env has reset itself, and only the first reset of all is seeded.
    """

    pausable = False

    def __init__(self, env: Any, *, owned: bool) -> None:
        n = int(env.num_envs)
        super().__init__(n, env.single_observation_space, env.single_action_space)
        inner = getattr(env, "unwrapped", env)
        check_synchronous(env)
        self._pool = is_envpool(env)
        self._env, self._owned = env, owned
        self._mode = mode_of(env)
        self.spec, self.metadata = getattr(env, "spec", None), getattr(env, "metadata", {})
        self._steerable = takes_seed_lists(env) and hasattr(inner, "autoreset_mode")
        # Vector wrappers that keep statistics do not all survive a partial reset, so none is made unasked.
        bare = self._steerable and env is inner and self._mode == "NextStep"
        self._manual = bare or self._mode == "Disabled"
        self.seeded = self._manual and self._steerable
        self._fresh = np.zeros(n, np.bool_)  # The env's observation is the first of an episode.
        self._ended = np.zeros(n, np.bool_)  # It is the last of one.
        self._action = uniform(self.action_space)(np.random.default_rng(0), n)
        self._obs: Any = None
        self._info: Any = None

    def expect_tasks(self) -> None:
        if not self._steerable:
            raise ValueError(
                f"tasks: {type(self._env).__name__} cannot give one env its own reset options; "
                "pass an id or a function that makes a single env, and num_envs"
            )
        self._manual = self.seeded = True

    def ready(self) -> NDArray[np.bool_] | None:
        return None if self._manual and (self._steerable or self._obs is not None) else self._fresh

    def regroup(self) -> None:
        if not self._manual and not (self._ended | self._fresh).all():
            # One reset of all is better than some envs waiting for the end of an episode that nobody records.
            self._fresh[:] = self._ended[:] = False

    def make_ready(self, rng: np.random.Generator) -> None:
        self.marks[WHERE] = VECTOR_ENV
        if self._ended.any() and (self._ended | self._fresh).all():
            self._step_all()
            return
        first_time = self._obs is None and not self._pool  # EnvPool is seeded when it is made.
        self._note_reset(self._env.reset(seed=int(rng.integers(1 << 30))) if first_time else self._env.reset())
        self._fresh[:], self._ended[:] = True, False

    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        if self._manual and (self.seeded or not self._fresh[envs].all()):
            self.marks[WHERE] = VECTOR_ENV
            if options is not None and seeds is not None:
                if self._obs is None:
                    self._reset_chosen(envs, seeds)
                infos = []
                for row, option in enumerate(options):
                    self._reset_chosen(envs[row : row + 1], seeds[row : row + 1], option)
                    infos.append(VectorInfos(self._info, envs)[row])
                return take(self._obs, envs), infos
            self._reset_chosen(envs, seeds)
        return take(self._obs, envs), VectorInfos(self._info, envs)

    def step(self, envs: Rows, action: Any) -> Outcome:
        self._action = copy(action) if len(envs) == self.num_envs else put(self._action, envs, action)
        self.marks[WHERE] = VECTOR_ENV
        step = self._step_all()
        self.marks[WHERE] = STORING
        return step.outcome(envs)

    def _step_all(self) -> VectorStep:
        if self._mode == "Disabled" and self._ended.any():
            self._reset_chosen(self._ended.nonzero()[0], None)
        step = VectorStep(self._env.step(self._action), self.num_envs, self._mode, self.observations)
        self._obs, self._info = step.obs, step.info
        if self._mode == "SameStep":
            self._fresh = step.done.copy()
        else:
            self._fresh, self._ended = self._ended, step.done.copy()
        return step

    def _reset_chosen(self, envs: Rows, seeds: list[int] | None, options: Any = None) -> None:
        if not isinstance(options, (dict, type(None))):
            raise TypeError(f"tasks: a vector env takes dicts as reset options, got {type(options).__name__}")
        keywords: dict[str, Any] = {"options": None if options is None else dict(options)}
        if len(envs) < self.num_envs and self._obs is not None:  # The very first reset must be of all envs.
            keywords["options"] = {**(options or {}), "reset_mask": np.isin(np.arange(self.num_envs), envs)}
        if seeds is not None:
            by_env = dict(zip(envs.tolist(), seeds, strict=True))
            keywords["seed"] = [by_env.get(env) for env in range(self.num_envs)]
        self._note_reset(self._env.reset(**keywords))
        self._fresh[envs], self._ended[envs] = True, False

    def _note_reset(self, result: tuple[Any, Any]) -> None:
        self._obs, self._info = self.observations.conform(result[0], self.num_envs), result[1]

    def render(self, envs: Rows) -> list[Any]:
        if self._pool:
            return [self._env.render(int(env))[0] for env in envs]
        frames = self._env.render()
        return [None if frames is None else frames[env] for env in envs]

    def close(self) -> None:
        if self._owned:
            self._owned = False
            self._env.close()
