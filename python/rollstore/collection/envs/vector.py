"""Drives a vector env that steps all its envs at once, with no Python loop over them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import ArrayKind, to_numpy
from rollstore.collection.envs import attributes
from rollstore.collection.envs import vector_kinds as kinds
from rollstore.collection.envs.arrays import Arrays
from rollstore.collection.envs.autoreset import AutoresetState, VectorStep
from rollstore.collection.envs.base import Envs, Infos, Outcome
from rollstore.collection.envs.batch import Rows, copy, put, take
from rollstore.collection.envs.infos import VectorInfos, per_env
from rollstore.collection.envs.status import STORING, VECTOR_ENV, WHERE
from rollstore.collection.options import Autoreset
from rollstore.policies.uniform import uniform


class VectorEnvs(Envs):
    """A vector env steps all its envs together, so those without an episode repeat their last action, unrecorded.

    Where the vector env can reset chosen envs, each episode starts that way. Otherwise an episode starts
    when the env has reset itself, and only the first reset of all is seeded.
    """

    pausable = False

    def __init__(self, env: Any, autoreset: Autoreset | None, arrays: ArrayKind, *, owned: bool) -> None:
        env = kinds.to_drive(env)
        super().__init__(*kinds.describe_vector(env), Arrays(arrays, stays_on_device=arrays != "numpy"))
        n, inner = self.num_envs, getattr(env, "unwrapped", env)
        self._env, self._owned = env, owned
        self.originals = [env]
        self._state = AutoresetState(env, n, self.observations, self.arrays, autoreset)
        self.spec, self.metadata = getattr(env, "spec", None), getattr(env, "metadata", {})
        self._steerable = kinds.takes_seed_lists(env) and hasattr(inner, "autoreset_mode")
        # Vector wrappers that keep statistics do not all survive a partial reset, so none is made unasked.
        bare = self._steerable and env is inner and self._state.mode == "next_step"
        self._manual = bare or self._state.mode == "disabled"
        self.seeded = self._manual and self._steerable
        self._was_seeded = self._has_stepped = False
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
        return None if self._manual and (self._steerable or self._obs is not None) else self._state.fresh

    def regroup(self) -> None:
        if not self._manual and not (self._state.ended | self._state.fresh).all():
            # One reset of all is better than some envs waiting for the end of an episode that nobody records.
            self._state.forget()

    def make_ready(self, rng: np.random.Generator) -> None:
        self.status[WHERE] = VECTOR_ENV
        if self._state.ended.any() and (self._state.ended | self._state.fresh).all():
            self._step_all()
            return
        seed = None if self._was_seeded or kinds.is_envpool(self._env) else int(rng.integers(1 << 30))
        self._note_reset(kinds.reset_all(self._env, seed))
        self._state.was_reset()
        self._was_seeded = True

    def forget(self) -> None:
        self._state.forget()
        self._obs = None  # So the next reset is of all envs.

    def action_masks(self, envs: Rows) -> Any:
        masks = kinds.action_masks(self._env)
        if hasattr(masks, "ndim"):
            return to_numpy(masks)[envs]
        return None if masks is None else [masks[env] for env in envs.tolist()]

    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        if self._manual and (self.seeded or not self._state.fresh[envs].all()):
            self.status[WHERE] = VECTOR_ENV
            if options is not None:
                if self._obs is None:
                    self._reset_chosen(envs, seeds)
                infos = []
                for row, option in enumerate(options):
                    self._reset_chosen(envs[row : row + 1], seeds and seeds[row : row + 1], option)
                    infos.append(VectorInfos(self._info, envs)[row])
                return take(self._obs, envs), infos
            self._reset_chosen(envs, seeds)
        return take(self._obs, envs), VectorInfos(self._info, envs)

    def step(self, envs: Rows, action: Any) -> Outcome:
        self._action = copy(action) if len(envs) == self.num_envs else put(copy(self._action), envs, action)
        self.status[WHERE] = VECTOR_ENV
        step = self._step_all()
        self.status[WHERE] = STORING
        self.no_final_obs = take(step.no_final_obs, envs)
        return step.outcome(envs)

    def _step_all(self) -> VectorStep:
        if self._state.mode == "disabled" and self._state.ended.any():
            self._reset_chosen(self._state.ended.nonzero()[0], None)
        try:
            result = self._env.step(self.arrays.hand_out(self._action))
        except Exception as error:
            if not self._has_stepped:
                self._explain(error)
            raise
        step = self._state.read(result)
        self._obs, self._info, self._has_stepped = step.obs, step.info, True
        self._keep_own(step.own_obs)
        return step

    def _keep_own(self, obs: Any) -> None:
        self.own_obs = obs if self.arrays.own == self.arrays.kind != "numpy" else None

    def _reset_chosen(self, envs: Rows, seeds: list[int] | None, options: Any = None) -> None:
        if not isinstance(options, (dict, type(None))):
            raise TypeError(f"tasks: a vector env takes dicts as reset options, got {type(options).__name__}")
        keywords: dict[str, Any] = {"options": None if options is None else dict(options)}
        if len(envs) < self.num_envs and self._obs is not None:  # The very first reset must be of all envs.
            keywords = kinds.choosing(self._env, np.isin(np.arange(self.num_envs), envs), options)
        if seeds is not None:
            by_env = dict(zip(envs.tolist(), seeds, strict=True))
            keywords["seed"] = [by_env.get(env) for env in range(self.num_envs)]
        self._note_reset(self._env.reset(**keywords))
        self._state.was_reset(envs)

    def _note_reset(self, result: Any) -> None:
        obs, info = kinds.split_vector_reset(self._env, result)
        self.arrays.observe(obs)
        self._keep_own(obs)
        self._obs, self._info = self.observations.conform(obs, self.num_envs), per_env(info, self.num_envs)

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        self.status[WHERE] = VECTOR_ENV
        if kinds.is_sb3(self._env):
            is_method = arguments or keywords or callable(self._env.get_attr(name, 0)[0])
            return list(self._env.env_method(name, *arguments, **keywords) if is_method else self._env.get_attr(name))
        if kinds.takes_seed_lists(self._env):
            # Gymnasium ends its processes after an error in one.
            if hasattr(self._env.unwrapped, "autoreset_mode") and not all(
                self._env.unwrapped.call("has_wrapper_attr", name)
            ):
                raise AttributeError(f"the envs have no attribute {name!r}")
            return list(self._env.unwrapped.call(name, *arguments, **keywords))
        return [attributes.call(self._env, name, arguments, keywords)]

    def set_attr(self, name: str, value: Any) -> None:
        if kinds.is_sb3(self._env):
            if not all(self._env.env_method("has_wrapper_attr", name)):
                raise attributes.unknown_attribute(self._env, name)
            self._env.env_method("set_wrapper_attr", name, value)
        elif kinds.takes_seed_lists(self._env):
            inner = self._env.unwrapped
            if hasattr(inner, "autoreset_mode") and not all(inner.call("has_wrapper_attr", name)):
                raise attributes.unknown_attribute(self._env, name)
            inner.set_attr(name, [value] * self.num_envs)
        else:
            setattr(attributes.holder_to_set(self._env, name), name, value)

    def over(self, copies: Sequence[Any]) -> Envs:
        return VectorEnvs(copies[0], self._state.known_mode(), self.arrays.kind, owned=False)

    def state(self) -> dict[str, Any]:
        seeding = {"resets_by_hand": self._manual, "seeds_episodes": self.seeded, "was_seeded": self._was_seeded}
        newest = {"action": self._action, "obs": self._obs, "info": self._info}
        return self._state.state() | self.arrays.state() | seeding | newest

    def restore(self, state: Mapping[str, Any]) -> None:
        self._state.restore(state)
        self.arrays.restore(state)
        self._manual, self.seeded = state["resets_by_hand"], state["seeds_episodes"]
        self._was_seeded, self.own_obs = state["was_seeded"], None
        self._action, self._obs, self._info = state["action"], state["obs"], state["info"]

    def render(self, envs: Rows) -> list[Any]:
        if kinds.is_envpool(self._env):
            return [self._env.render(int(env))[0] for env in envs]
        frames = self._env.render()
        return [None if frames is None else frames[env] for env in envs]

    def close(self) -> None:
        if self._owned and hasattr(self._env, "close"):
            self._owned = False
            self._env.close()
