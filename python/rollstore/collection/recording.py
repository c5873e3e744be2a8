"""Follows the resets and steps of an env that someone else drives, for `Recorder`."""

from __future__ import annotations

import contextlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from rollstore.arrays import to_numpy
from rollstore.collection.envs import vector_kinds as kinds
from rollstore.collection.envs.arrays import Arrays
from rollstore.collection.envs.autoreset import AutoresetState
from rollstore.collection.envs.base import Infos, Outcome
from rollstore.collection.envs.batch import Rows, batcher, put, take, widen
from rollstore.collection.envs.infos import VectorInfos, per_env
from rollstore.collection.envs.legacy_gym import before_autoreset, current_space, split_reset, wrapped_autoreset
from rollstore.collection.envs.make import describe
from rollstore.collection.envs.multi_agent import Agents
from rollstore.collection.envs.single import unpack
from rollstore.collection.loop.chunks import ChunkOutput, hand_over
from rollstore.collection.loop.new_dataset import NewDataset, StepSpaces, check_free
from rollstore.collection.loop.output import Begin, Output, Series, check_info, check_target, open_output
from rollstore.collection.loop.overlap import overlapped
from rollstore.collection.loop.step import Step
from rollstore.collection.options import Autoreset, InfoKeys
from rollstore.nested import leaves
from rollstore.storage.folder import locate
from rollstore.storage.spaces import check_space


class Recording(ABC):
    """Keeps each env's latest observation, and knows whose episodes are being recorded."""

    def __init__(
        self,
        env: Any,
        into: Any,
        episodes: int | None,
        info: InfoKeys,
        autoreset: Autoreset | None,
        exclude: frozenset[str] = frozenset(),
    ) -> None:
        self._exclude = exclude
        self._env, self._autoreset, self._arrays = env, autoreset, Arrays(stays_on_device=True)
        n, observation_space, action_space = self._describe()
        check_space("obs", observation_space)
        check_space("action", action_space)
        self._observations = batcher("obs", observation_space, self._arrays)
        self._actions = batcher("action", action_space, self._arrays)
        self._all = np.arange(n, dtype=np.int64)
        self._recording = np.zeros(n, np.bool_)
        self._obs: Any = None
        self._to_start = self._to_end = math.inf if episodes is None else episodes
        self._closed = False
        self._output: Output
        if isinstance(into, (str, os.PathLike)):
            self._spaces = StepSpaces(observation_space, action_space, describe(getattr(env, "spec", None)))
            self._new = NewDataset(locate(into), {}, info)
            check_free(self._new.path, "to add to it, pass a DatasetWriter made with append=True")
            self._output = ChunkOutput(info, is_pending=True)
        else:
            check_target(into)
            check_info(into, info, is_in_stats=False)
            self._output = open_output(into, 0, range(n))

    def _create_dataset(self, spaces: StepSpaces) -> None:
        self._new.create(spaces)
        output = open_output(Series(self._new.path, self._new.info), 0, range(len(self._all)))
        output = output if self._arrays.own == "numpy" else overlapped(output, len(self._all))
        self._output = hand_over(self._output, output, len(self._all))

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
        """Close the output and then the env, once."""
        if self._closed:
            return
        self._closed, self._to_start = True, 0
        self._recording[:] = False
        try:
            if self._output.is_pending:
                self._create_dataset(self._spaces)
            self._output.close()
        finally:
            getattr(self._env, "close", lambda: None)(**kwargs)

    def _abandon(self, envs: Rows) -> None:
        """Cut these envs' open episodes, whose places in the quota become free."""
        envs = envs[self._recording[envs]]
        self._recording[envs] = False
        self._to_start += len(envs)
        self._output.cut(envs)

    def _refuse_unrecorded_step(self) -> None:
        """Raise, unless the quota of episodes wants no more steps."""
        if self._to_start:
            raise RuntimeError(
                "Recorder: no episode is open, so this step could not be recorded. Call the Recorder's reset() first, "
                "and again after an episode's end or an error. If the env resets itself, pass autoreset="
            )

    @contextlib.contextmanager
    def cut_on_error(self) -> Iterator[None]:
        """After a step that was interrupted or not stored, the next would be joined to the wrong observation."""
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
            self._output.begin(Begin(envs, obs, infos))
        else:
            for row in range(n):
                seed = [seeds[row]] if known[row] else None
                self._output.begin(Begin(envs[row : row + 1], take(obs, np.array([row])), [infos[row]], seeds=seed))

    def _store(self, envs: Rows, action: Any, outcome: Outcome, no_final_obs: Any = None) -> None:
        everyone = len(envs) == len(self._all)
        step = Step(envs, self._obs if everyone else take(self._obs, envs), action, *outcome, no_final_obs)
        step = step.without(self._exclude)
        if self._output.is_pending:
            self._create_dataset(self._spaces.fitted(step.on_host(), {}))
        self._output.add(step)
        self._obs = step.next_obs if everyone else put(self._obs, envs, step.next_obs)
        ended = envs[step.terminated | step.truncated]
        if len(ended):
            self._recording[ended] = False
            self._to_end -= len(ended)
            if self.finished:
                self._output.flush()


class SingleRecording(Recording):
    """A Gymnasium, Safety-Gymnasium or old Gym env."""

    def _describe(self) -> tuple[int, Space[Any], Space[Any]]:
        self._space = current_space(self._env.observation_space)
        self._autoreset, self._resets_next = self._autoreset or wrapped_autoreset(self._env), False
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
        sent = self._actions.stack([action])
        with self.cut_on_error():
            result = self._env.step(action)
            same_step = self._autoreset == "same_step"
            obs, reward, terminated, truncated, extras, infos = unpack(
                [before_autoreset(result) if same_step else result]
            )
            reward = reward[:, 0] if reward.shape == (1, 1) else reward
            self._store(self._all, sent, (self._observations.stack(obs), reward, terminated, truncated, extras, infos))
        self._resets_next = not self._recording[0] and self._autoreset == "next_step"
        if same_step and not self._recording[0]:
            info = {key: value for key, value in result[-1].items() if key not in ("final_observation", "final_info")}
            self._begin(self._all, self._observations.stack([result[0]]), None, [info])
        return result

    def _pass_through(self, action: Any) -> Any:
        if not self._resets_next:
            self._refuse_unrecorded_step()
            return self._env.step(action)
        self._resets_next = False
        result = self._env.step(action)
        self._begin(self._all, self._observations.stack([result[0]]), None, [result[-1]])
        return result


class AgentsRecording(Recording):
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
            self._refuse_unrecorded_step()
            return self._env.step(action)
        acting, sent = list(self._env.agents), self._actions.stack([self._agents.actions.join(action)])
        with self.cut_on_error():
            result = self._env.step(action)
            obs, reward, terminated, truncated, _, infos = unpack([self._agents.join(acting, result)])
            extras = Agents.extras([self._agents])
            self._store(self._all, sent, (self._observations.stack(obs), reward, terminated, truncated, extras, infos))
        return result


class VectorRecording(Recording):
    """A vector env, in any autoreset mode."""

    def _describe(self) -> tuple[int, Space[Any], Space[Any]]:
        n, observation_space, action_space = kinds.describe_vector(self._env)
        observations = batcher("obs", observation_space, self._arrays)
        self._state = AutoresetState(self._env, n, observations, self._arrays, self._autoreset)
        return n, observation_space, action_space

    def reset(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        some = kinds.chosen_by(kwargs)  # Now, since Gymnasium removes the key.
        chosen = kwargs.get("env_id", args[0] if args else None)  # EnvPool's way.
        result = self._env.reset(*args, **kwargs)
        obs, info = kinds.split_vector_reset(self._env, result)
        self._arrays.observe(obs)
        n = len(self._all)
        envs = rows = self._all if some is None else some
        if kinds.is_envpool(self._env):  # It returns only the rows that it reset.
            envs = envs if chosen is None else np.atleast_1d(chosen).astype(np.int64)
            rows, n = np.argsort(envs), len(envs)
            envs = envs[rows]
        obs = self._observations.conform(obs, n)
        if len(envs) < n and self._ignored_mask(obs, envs):
            envs = rows = self._all
        self._abandon(envs)
        self._state.was_reset(envs)
        self._begin(envs, take(obs, rows), self._seeds(kwargs.get("seed"), envs), VectorInfos(per_env(info, n), rows))
        return result

    def _ignored_mask(self, obs: Any, envs: Rows) -> bool:
        """Some vector envs reset everything whatever the mask says, which shows in the other envs' observations."""
        others = np.setdiff1d(self._recording.nonzero()[0], envs)
        if kinds.takes_seed_lists(self._env) or not len(others):
            return False
        before, after = (leaves(to_numpy(take(batch, others)), "obs").values() for batch in (self._obs, obs))
        return not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(before, after, strict=True))

    def _seeds(self, seed: Any, envs: Rows) -> list[Any] | None:
        if seed is None or not kinds.takes_seed_lists(self._env):
            return None
        return [seed + env if isinstance(seed, int) else seed[env] for env in envs.tolist()]

    def step(self, action: Any) -> Any:
        envs = self._recording.nonzero()[0]
        if not len(envs) and not self._to_start:
            return self._env.step(action)
        if len(envs) < len(self._all) and not (self._recording | self._state.ended).all():
            self._refuse_unrecorded_step()
        sent = take(self._actions.conform(action, len(self._all)), envs)
        with self.cut_on_error():
            result = self._env.step(action)
            step = self._state.read(result)
            if len(envs):
                self._store(envs, sent, step.outcome(envs), take(step.no_final_obs, envs))
        starting = np.flatnonzero(self._state.fresh & (self._state.mode != "disabled"))
        if len(starting):
            self._begin(starting, take(step.obs, starting), None, VectorInfos(step.info, starting))
        return result
