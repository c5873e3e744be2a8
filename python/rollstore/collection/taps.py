"""Follows the resets and steps of an env that someone else drives, for `Recorder`."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from rollstore.collection.envs.autoreset import (
    VectorInfos,
    VectorStep,
    check_synchronous,
    is_envpool,
    mode_of,
    takes_seed_lists,
)
from rollstore.collection.envs.base import Infos, Outcome
from rollstore.collection.envs.batch import Rows, batcher, put, take, widen
from rollstore.collection.envs.legacy_gym import before_autoreset, current_space, split_reset, wrapped_autoreset
from rollstore.collection.envs.make import describe
from rollstore.collection.envs.multi_agent import Agents
from rollstore.collection.envs.single import unpack
from rollstore.collection.layout import Blueprint, Layout, check_free
from rollstore.collection.options import InfoKeys
from rollstore.collection.sinks import LateSink, Sink, TargetSink, check_info, check_target
from rollstore.collection.step import Step
from rollstore.nested import leaves
from rollstore.storage.folder import locate
from rollstore.storage.shares import ShareWriter
from rollstore.storage.spaces import check_space


class Tap(ABC):
    """Keeps each env's latest observation, and knows whose episodes are being recorded."""

    def __init__(self, env: Any, into: Any, episodes: int | None, info: InfoKeys) -> None:
        self._env = env
        n, observation_space, action_space = self._describe()
        check_space("obs", observation_space)
        check_space("action", action_space)
        self._observations, self._actions = batcher("obs", observation_space), batcher("action", action_space)
        self._all = np.arange(n)
        self._recording = np.zeros(n, np.bool_)
        self._obs: Any = None
        self._to_start = self._to_end = math.inf if episodes is None else episodes
        self._closed = False
        self._sink: Sink
        if isinstance(into, (str, os.PathLike)):
            layout = Layout(observation_space, action_space, describe(getattr(env, "spec", None)))
            blueprint = Blueprint(locate(into), {}, info)
            check_free(blueprint.path, "to add to it, pass a DatasetWriter made with append=True")

            def open_sink(step: Step | None) -> TargetSink:
                blueprint.create(layout if step is None else layout.fitted(step, {}))
                return TargetSink(ShareWriter(blueprint.path, share=0, num_envs=n), n, owned=True, inferred=True)

            self._sink = LateSink(open_sink, infos=info is True)
        else:
            check_target(into)
            check_info(into, info)
            self._sink = TargetSink(into, n, owned=False)

    @abstractmethod
    def _describe(self) -> tuple[int, Space[Any], Space[Any]]:
        """Return the number of envs, and one env's observation and action spaces."""

    @abstractmethod
    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Reset the env with these arguments, and return its result."""

    @abstractmethod
    def step(self, action: Any) -> Any:
        """Step the env, and return its result."""

    @property
    def finished(self) -> bool:
        """Whether the quota of episodes is met."""
        return self._to_end <= 0

    def close(self, kwargs: dict[str, Any]) -> None:
        """Close the sink and then the env, once."""
        if self._closed:
            return
        self._closed, self._to_start = True, 0
        self._recording[:] = False
        try:
            if isinstance(self._sink, LateSink):
                self._sink.open()
            self._sink.close()
        finally:
            getattr(self._env, "close", lambda: None)(**kwargs)

    def _abandon(self, envs: Rows) -> None:
        """Cut these envs' open episodes, whose places in the quota become free."""
        envs = envs[self._recording[envs]]
        self._recording[envs] = False
        self._to_start += len(envs)
        self._sink.cut(envs)

    @contextlib.contextmanager
    def _cut_on_error(self) -> Iterator[None]:
        """After a step that could not be stored, the next would be joined to the wrong observation."""
        try:
            yield
        except BaseException:
            self._abandon(self._all)
            raise

    def _begin(self, envs: Rows, obs: Any, seeds: list[Any] | None, infos: Infos) -> None:
        """Record the episodes that start in these envs, as far as the quota has room."""
        n = int(min(len(envs), self._to_start))
        if not n:
            return
        if n < len(envs):
            envs, obs, infos = envs[:n], take(obs, np.arange(n)), infos[:n]
        self._to_start -= n
        self._recording[envs] = True
        self._obs = put(widen(obs, len(self._all)) if self._obs is None else self._obs, envs, obs)
        known = [isinstance(seed, (int, np.integer)) and 0 <= seed < 1 << 64 for seed in (seeds or ())[:n]]
        if seeds is None or not any(known):
            self._sink.begin(envs, None, None, None, 0, infos)
        else:
            for row in range(n):
                self._sink.begin(envs[row : row + 1], None, [seeds[row]] if known[row] else None, None, 0, [infos[row]])

    def _store(self, envs: Rows, action: Any, outcome: Outcome) -> None:
        everyone = len(envs) == len(self._all)
        step = Step(envs, self._obs if everyone else take(self._obs, envs), action, *outcome)
        self._sink.add(step)
        self._obs = step.next_obs if everyone else put(self._obs, envs, step.next_obs)
        ended = envs[step.terminated | step.truncated]
        if len(ended):
            self._recording[ended] = False
            self._to_end -= len(ended)
            if self.finished:
                self._sink.flush()


class SingleTap(Tap):
    """A Gymnasium, Safety-Gymnasium or old Gym env."""

    def _describe(self) -> tuple[int, Space[Any], Space[Any]]:
        self._space = current_space(self._env.observation_space)
        self._autoreset, self._resets_next = wrapped_autoreset(self._env), False
        return 1, self._space, current_space(self._env.action_space)

    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._abandon(self._all)
        result = self._env.reset(*args, **kwargs)
        obs, info = split_reset(result, self._space)
        self._begin(self._all, self._observations.stack([obs]), [kwargs.get("seed")], [info])
        return result

    def step(self, action: Any) -> Any:
        if not self._recording[0]:
            return self._pass_through(action)
        sent = self._actions.stack([action.numpy(force=True) if hasattr(action, "detach") else action])
        result = self._env.step(action)
        with self._cut_on_error():
            same_step = self._autoreset == "SameStep"
            obs, reward, terminated, truncated, extras, infos = unpack(
                [before_autoreset(result) if same_step else result]
            )
            reward = reward[:, 0] if reward.shape == (1, 1) else reward
            self._store(self._all, sent, (self._observations.stack(obs), reward, terminated, truncated, extras, infos))
        self._resets_next = not self._recording[0] and self._autoreset == "NextStep"
        if same_step and not self._recording[0]:
            info = {key: value for key, value in result[-1].items() if key not in ("final_observation", "final_info")}
            self._begin(self._all, self._observations.stack([result[0]]), None, [info])
        return result

    def _pass_through(self, action: Any) -> Any:
        result = self._env.step(action)
        if self._resets_next:
            self._resets_next = False
            self._begin(self._all, self._observations.stack([result[0]]), None, [result[-1]])
        elif self._to_start:
            warnings.warn("Recorder: steps outside an episode are not recorded; call reset() first", stacklevel=4)
        return result


class AgentsTap(Tap):
    """A PettingZoo parallel env."""

    def _describe(self) -> tuple[int, Space[Any], Space[Any]]:
        self._agents = Agents(self._env)
        return 1, self._agents.observation_space, self._agents.action_space

    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._abandon(self._all)
        obs, infos = result = self._env.reset(*args, **kwargs)
        joined = self._observations.stack([self._agents.observations.join(obs)])
        info = {str(name): value for name, value in infos.items()}
        self._begin(self._all, joined, [args[0] if args else kwargs.get("seed")], [info])
        return result

    def step(self, action: Any) -> Any:
        if not self._recording[0]:
            return self._env.step(action)
        acting, sent = list(self._env.agents), self._actions.stack([self._agents.actions.join(action)])
        result = self._env.step(action)
        with self._cut_on_error():
            obs, reward, terminated, truncated, _, infos = unpack([self._agents.join(acting, result)])
            extras = Agents.extras([self._agents])
            self._store(self._all, sent, (self._observations.stack(obs), reward, terminated, truncated, extras, infos))
        return result


class VectorTap(Tap):
    """A vector env, in any autoreset mode."""

    def _describe(self) -> tuple[int, Space[Any], Space[Any]]:
        env, n = self._env, int(self._env.num_envs)
        check_synchronous(env)
        self._mode = mode_of(env)
        self._ended = np.zeros(n, np.bool_)  # Under next-step autoreset, these envs' next step is a reset.
        return n, env.single_observation_space, env.single_action_space

    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = kwargs.get("options")
        mask = options.get("reset_mask") if isinstance(options, Mapping) else None  # Gymnasium removes the key.
        chosen = kwargs.get("env_id", args[0] if args else None)  # EnvPool's way.
        result = self._env.reset(*args, **kwargs)
        obs, info = result
        n = len(self._all)
        envs = rows = self._all if mask is None else np.flatnonzero(mask)
        if is_envpool(self._env):  # It returns only the rows that it reset.
            envs = envs if chosen is None else np.atleast_1d(chosen).astype(np.int64)
            rows, n = np.argsort(envs), len(envs)
            envs = envs[rows]
        obs = self._observations.conform(obs, n)
        if len(envs) < n and self._ignored_mask(obs, envs):
            envs = rows = self._all
        self._abandon(envs)
        self._ended[envs] = False
        self._begin(envs, take(obs, rows), self._seeds(kwargs.get("seed"), envs), VectorInfos(info, rows))
        return result

    def _ignored_mask(self, obs: Any, envs: Rows) -> bool:
        """Some vector envs reset everything whatever the mask says, which shows in the other envs' observations."""
        others = np.setdiff1d(self._recording.nonzero()[0], envs)
        if takes_seed_lists(self._env) or not len(others):
            return False
        before, after = (leaves(take(batch, others), "obs").values() for batch in (self._obs, obs))
        return not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(before, after, strict=True))

    def _seeds(self, seed: Any, envs: Rows) -> list[Any] | None:
        if seed is None or not takes_seed_lists(self._env):
            return None
        return [seed + env if isinstance(seed, int) else seed[env] for env in envs.tolist()]

    def step(self, action: Any) -> Any:
        envs = self._recording.nonzero()[0]
        if not len(envs) and not self._to_start:
            return self._env.step(action)
        sent = take(self._actions.conform(action, len(self._all)), envs)
        result = self._env.step(action)
        with self._cut_on_error():
            step = VectorStep(result, len(self._all), self._mode, self._observations)
            if len(envs):
                self._store(envs, sent, step.outcome(envs))
        starting = (step.done if self._mode == "SameStep" else self._ended).nonzero()[0]
        if self._mode == "NextStep":
            self._ended = step.done
        if len(starting):
            self._begin(starting, take(step.obs, starting), None, VectorInfos(step.info, starting))
        return result
