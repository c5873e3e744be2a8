"""Steps single envs one after another, which is faster than Gymnasium's vector classes and loses no info."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rollstore import _core
from rollstore.arrays import ArrayKind, to_numpy
from rollstore.collection.envs import attributes
from rollstore.collection.envs.arrays import Arrays, flags, reals
from rollstore.collection.envs.base import Envs, Infos, Outcome
from rollstore.collection.envs.batch import Rows
from rollstore.collection.envs.legacy_gym import before_autoreset, current_space, layers, resetter, wrapped_autoreset
from rollstore.collection.envs.multi_agent import Agents, is_parallel
from rollstore.collection.envs.status import STORING, WHERE

_MASKS = "action_masks"


class SingleEnvs(Envs):
    """Gymnasium, Safety-Gymnasium, old Gym or PettingZoo parallel envs.

    Args:
        owned: The envs to close.
        remake: Makes the env with this number anew, or returns None if it is the user's own object.
    """

    def __init__(
        self, envs: Sequence[Any], owned: Sequence[Any], arrays: ArrayKind, remake: Callable[[int], Any] | None = None
    ) -> None:
        self.originals, self._owned, self._remake = list(envs), list(owned), remake
        self._attributes: dict[str, Any] = {}
        self._failures: dict[int, int] = {}  # By env: its errors since its last good step.
        self._agents = [Agents(env) for env in envs] if is_parallel(envs[0]) else None
        envs = self._agents or envs
        found = [(current_space(env.observation_space), current_space(env.action_space)) for env in envs]
        super().__init__(len(envs), *found[0], Arrays(arrays))
        self._has_stepped = False
        for number, pair in enumerate(found):
            if pair != found[0]:
                raise ValueError(
                    f"env: expected the same spaces in all envs, got {found[0]} and, in env {number}, {pair}"
                )
        self.spec = getattr(envs[0], "spec", None)
        self.metadata = getattr(self.originals[0], "metadata", {})
        self.agents = self._agents[0].layout if self._agents else None
        self._bind()
        self._self_resetting = any(wrapped_autoreset(env) == "same_step" for env in envs)
        space = self.observation_space
        self._like = np.empty(space.shape, space.dtype) if isinstance(space, Box) and not self._agents else None

    def _bind(self) -> None:
        self._resets = [resetter(env) for env in self._agents or self.originals]
        self._steps = [env.step for env in self._agents or self.originals]

    @property
    def limit(self) -> int | None:
        limits = [getattr(getattr(env, "spec", None), "max_episode_steps", None) or 0 for env in self.originals]
        return max(limits) if all(limits) else None

    def reset(self, envs: Rows, seeds: list[int] | None, options: list[Any] | None) -> tuple[Any, Infos]:
        results = []
        for row, env in enumerate(envs.tolist()):
            self.status[WHERE] = env
            results.append(self._reset(env, seeds[row] if seeds else None, options[row] if options else None))
        self.status[WHERE] = STORING
        obs, infos = zip(*results, strict=True)
        if not self._has_stepped:
            self.arrays.observe(obs[0])
        return self.observations.stack(obs), infos

    def _reset(self, env: int, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        """An env that fails twice with no good step between has died, and is made anew if it can be."""
        if self._failures.get(env, 0) > 1:
            self._replace(env)
        try:
            return self._resets[env](seed, options)
        except Exception:
            self._failures[env] = self._failures.get(env, 0) + 1
            if self._failures[env] == 1 or not self._replace(env):
                raise
        return self._resets[env](seed, options)

    def _replace(self, env: int) -> bool:
        new = None if self._remake is None else self._remake(env)
        if new is None:
            return False
        old, self.originals[env] = self.originals[env], new
        self._owned = [own for own in self._owned if own is not old] + [new]
        with contextlib.suppress(Exception):  # It is dead.
            old.close()
        for name, value in self._attributes.items():
            setattr(attributes.holder_to_set(new, name), name, value)
        if self._agents:
            self._agents[env] = Agents(new)
        vars(self).pop("_masks", None)
        self._bind()
        del self._failures[env]
        return True

    def step(self, envs: Rows, action: Any) -> Outcome:
        status, steps = self.status, self._steps
        results, each = [], self.actions.split(action)
        if self.arrays.kind != "numpy":
            each = [self.arrays.hand_out(one) for one in each]
        try:
            for env, one in zip(envs.tolist(), each, strict=False):
                status[WHERE] = env
                results.append(steps[env](one))
        except Exception as error:
            self._failures[env] = self._failures.get(env, 0) + 1
            if not self._has_stepped:
                self._explain(error)
            raise
        status[WHERE], self._has_stepped = STORING, True
        if self._failures:
            self._failures = {env: count for env, count in self._failures.items() if env not in envs}
        if self._self_resetting:
            results = [before_autoreset(result) for result in results]
        if self._like is not None:
            if plain := _core.plain_columns(results, self._like):
                (obs, reward, terminated, truncated), infos = plain
                return obs, reward, terminated, truncated, {}, infos
            self._like = None  # An env that is unusual once mostly stays so.
        obs, reward, terminated, truncated, extras, infos = unpack(results)
        if self._agents:
            extras = Agents.extras([self._agents[env] for env in envs])
        elif reward.ndim == 2 and reward.shape[1] == 1:
            reward = reward[:, 0]
        return self.observations.stack(obs), reward, terminated, truncated, extras, infos

    def action_masks(self, envs: Rows) -> Sequence[Any] | None:
        return None if self._masks is None else [self._masks[env]() for env in envs.tolist()]

    @cached_property
    def _masks(self) -> list[Any] | None:
        found = [
            next((getattr(part, _MASKS) for part in layers(env) if _MASKS in dir(part)), None) for env in self.originals
        ]
        return found if all(found) else None

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        results = []
        for number, env in enumerate(self.originals):
            self.status[WHERE] = number
            results.append(attributes.call(env, name, arguments, keywords))
        return results

    def set_attr(self, name: str, value: Any) -> None:
        for holder in [attributes.holder_to_set(env, name) for env in self.originals]:
            setattr(holder, name, value)
        self._attributes[name] = value

    def over(self, copies: Sequence[Any]) -> Envs:
        return SingleEnvs(copies, [], self.arrays.kind)

    def restore(self, state: Mapping[str, Any]) -> None:
        vars(self).pop("_masks", None)
        self._bind()

    def render(self, envs: Rows) -> list[Any]:
        return [self.originals[env].render() for env in envs]

    def close(self) -> None:
        while self._owned:
            getattr(self._owned.pop(), "close", lambda: None)()


def unpack(results: Sequence[Sequence[Any]]) -> Outcome:
    """Turn what several envs' `step` returned into columns. The observations are left unstacked."""
    columns = tuple(zip(*results, strict=True))
    costs: Sequence[Any] | None = None
    terminated: Sequence[Any]
    truncated: Sequence[Any]
    if len(columns) == 5:
        obs, reward, terminated, truncated, infos = columns
    elif len(columns) == 6:
        obs, reward, costs, terminated, truncated, infos = columns
    elif len(columns) == 4:
        obs, reward, done, infos = columns
        truncated = [bool(end and info.get("TimeLimit.truncated")) for end, info in zip(done, infos, strict=True)]
        terminated = [bool(end) and not timeout for end, timeout in zip(done, truncated, strict=True)]
    else:
        raise ValueError(f"env.step: expected 4, 5 or 6 values, got {len(columns)}")
    if costs is None and any(infos):
        costs = costs_in(infos)
    extras = {} if costs is None else {"cost": _cost_column(costs)}
    n = len(results)
    return (
        obs,
        reals("reward", reward),
        flags("terminated", terminated, n),
        flags("truncated", truncated, n),
        extras,
        infos,
    )


def is_numeric(cost: Any) -> bool:
    """An info's "cost" may be something else than a safety cost."""
    try:
        return type(cost) is float or np.asarray(to_numpy(cost)).dtype.kind in "biuf"
    except (ValueError, TypeError, RuntimeError):
        return False


def costs_in(infos: Infos) -> list[Any] | None:
    """Return each info's cost, 0 where it has none, or None if no info has one."""
    for info in infos:
        if "cost" in info and is_numeric(info["cost"]):
            zero = np.zeros(np.shape(info["cost"]))[()]
            return [info.get("cost", zero) for info in infos]
    return None


def _cost_column(costs: Sequence[Any]) -> Any:
    column = reals("cost", costs)
    return column[:, 0] if column.ndim == 2 and column.shape[1] == 1 else column
