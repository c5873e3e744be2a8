"""Qlib's collector for a finite list of tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rollstore.arguments import whole_number
from rollstore.collection import collector as collecting
from rollstore.collection.collector import collect_until
from rollstore.collection.stats import Stats
from rollstore.compat.qlib import buffers
from rollstore.compat.qlib.batch import as_batch, as_tree, row_of
from rollstore.compat.qlib.envs import UNKNOWN_SPACE, FiniteEnvs, task_envs
from rollstore.compat.qlib.policy import BatchPolicy, CalledNoise, takes_batches
from rollstore.policies.noise import Noise

Call = Callable[..., Stats]

_STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "info", "env", "episode_id", "task")


class Collector:
    """Runs a policy on a pool of envs that draw their tasks from a sampler, each task exactly once.

    Args:
        policy: Called as ``policy(batch, state)`` for a Batch with `act`, and perhaps `state` and `policy`. Any policy
            that `rollstore.Collector` takes will do as well.
        env: Qlib's vector env, or pyqlib's `FiniteVectorEnv`.
            Or one env with ``reset(task)`` and a `sampler` attribute, or a list of envs of which
            the first has it. ``sampler.sample()`` gives a task, or None after the last; ``sampler.reset()`` rewinds.
        testing: Whether `collect` may be called without a quota, to run all remaining tasks.
        buffer: Gets whole episodes as they finish: Tianshou's ReplayBuffer, or rollstore's, or a DatasetWriter.
        preprocess_fn: Called with a step's fields as keywords, and with `obs` alone after resets. Returns the
            fields to replace.
        action_noise: Called with the actions' shape, or one of the noises in `rollstore.policies`. The sum is clipped
            to the action space.
        reward_metric: Reduces the sum of an episode's rewards to one number.
        seed: Seeds random actions and the policy's torch draws. By default it is drawn from torch, so that
            ``torch.manual_seed`` repeats a run.
        exploration_noise: Pass the actions through ``policy.exploration_noise``, as Tianshou 0.4 does.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        testing: bool = False,
        buffer: Any = None,
        preprocess_fn: Callable[..., Any] | None = None,
        action_noise: Any = None,
        reward_metric: Callable[[Any], Any] | None = np.sum,
        *,
        seed: int | None = None,
        exploration_noise: bool = False,
    ) -> None:
        if testing is None or hasattr(testing, "add"):  # Tianshou 0.4's order, which pyqlib follows.
            if buffer is not None and not hasattr(buffer, "add"):
                raise TypeError(
                    "expected at most three positional arguments in Tianshou 0.4's order: pass exploration_noise= and "
                    "preprocess_fn= by name. The latter gets Tianshou 0.3's keywords"
                )
            testing, buffer = False, buffer if testing is None else testing
        self.env, self.testing, self.buffer, self.preprocess_fn = env, testing, buffer, preprocess_fn
        self._envs = task_envs(env)
        self.env_num = self._envs.num_envs
        self._noise, self._metric, self._explores = action_noise, reward_metric or np.sum, exploration_noise
        self._take(policy)
        as_it_is = action_noise is None or isinstance(action_noise, Noise)
        self._collector = collecting.Collector(
            self._envs,
            self._batch_policy or policy,
            seed=int(torch.randint(2**48, ())) if seed is None else seed,
            noise=action_noise if as_it_is else CalledNoise(action_noise),
            clip_actions=action_noise is not None,
            preprocess=self._on_fields,
        )
        self._open: list[list[buffers.Row]] = [[] for _ in range(self.env_num)]
        self._rewound = False
        self._sampler: Any = None
        self._tasks: Iterator[Any] | None = None
        self._mark = object()
        self._log_fn: Callable[[Any], object] | None = None
        self._returns: list[float] = []
        self._lengths: list[int] = []
        self._starts: list[int] = []
        self._steps = 0
        self.reset_stat()

    @property
    def policy(self) -> Any:
        """The policy, whose current weights each `collect` uses."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        self._take(policy)
        self._collector.update_policy(self._batch_policy or policy)

    def _take(self, policy: Any) -> None:
        self._policy = policy
        self._batch_policy = BatchPolicy(policy, self.env_num, self._explores) if takes_batches(policy) else None
        if isinstance(self._envs, FiniteEnvs):
            self._envs.map_action = getattr(policy, "map_action", lambda action: action)

    def get_env_num(self) -> int:
        """Return the number of envs."""
        return self.env_num

    def reset(self) -> None:
        """Reset the envs, the buffer, the totals and the noise."""
        self.reset_env()
        self.reset_buffer()
        self.reset_stat()
        if hasattr(self._noise, "reset"):
            self._noise.reset()

    def reset_env(self) -> None:
        """Rewind the sampler and drop the unfinished episodes. An env draws its task only when it is about to step."""
        self._drop_open()
        self._envs.rewind()
        self._rewound, self._sampler, self._tasks = True, None, None

    def reset_buffer(self) -> None:
        """Empty the buffer."""
        if self.buffer is not None:
            buffers.clear(self.buffer)

    def reset_stat(self) -> None:
        """Zero the totals `collect_time`, `collect_step` and `collect_episode`."""
        self.collect_time, self.collect_step, self.collect_episode = 0.0, 0, 0

    def collect(
        self,
        n_step: int | None = None,
        n_episode: int | Sequence[int] | None = None,
        random: bool = False,
        render: float | None = None,
        log_fn: Callable[[Any], object] | None = None,
        no_grad: bool = True,
    ) -> dict[str, Any]:
        """Run until the quota is met or the tasks run out, and describe the episodes that finished.

        Args:
            n_step: Stop once finished episodes hold this many steps. The others go on in the next call.
            n_episode: Run this many episodes to their end; except on a `FiniteVectorEnv`, at least one for each env. A
                list gives each env its own exact number.
            random: Whether to take uniformly random actions.
            render: Seconds to wait after rendering each step.
            log_fn: Called with the infos of each vector step.
            no_grad: Whether to turn gradients off for a policy that takes a Batch.

        Returns:
            Episodes ``n/ep``, their steps ``n/st`` and mean length ``len``; the returns' mean ``rew`` and standard
            deviation ``rew_std``; steps and episodes a second, ``v/st`` and ``v/ep``; seconds a step in the env and the
            policy, ``t/st`` and ``t/mo``; and seconds an episode in resets, ``t/re``. A mean of nothing is NaN.
            On a `FiniteVectorEnv` also Tianshou 0.4's ``rews``, ``lens``, ``len_std`` and ``idxs``.

        Raises:
            StopIteration: A `FiniteVectorEnv` ran out of tasks before the quota, inside its `collector_guard()`. As
                with Tianshou's collector, that ends the guard's block. The buffer has all finished episodes.
        """
        if (n_step is not None and n_episode is not None) or (n_step is n_episode is None and not self.testing):
            raise ValueError(f"expected one of n_step and n_episode, got n_step={n_step}, n_episode={n_episode}")
        if random and self._envs.action_space is UNKNOWN_SPACE:
            raise ValueError("random=True needs the envs to have an action_space")
        self._prepare()
        self._log_fn, self._steps = log_fn, 0
        self._returns, self._lengths, self._starts = [], [], []
        quotas: Iterable[Call] = self._quotas(n_step, n_episode)
        if isinstance(self._envs, FiniteEnvs) and not np.iterable(n_episode):
            quotas = self._until_exhausted(self._envs, next(iter(quotas)), n_step, n_episode)
        if self._batch_policy:
            self._batch_policy.no_grad, self._batch_policy.latest = no_grad, {}
        try:
            runs = [collect(tasks=self._tasks, random=random, render=render or None).seconds for collect in quotas]
        except BaseException:
            self._drop_open()
            self._sampler = None  # If the error passed through the generator of tasks, that has ended.
            raise
        result = self._result({key: sum(run[key] for run in runs) for key in runs[0]})
        if not isinstance(self._envs, FiniteEnvs):
            return result
        has_quota = n_step is not None or n_episode is not None
        if has_quota and self._envs.is_exhausted and self._envs.is_guarded:
            raise StopIteration
        return result | {
            "rews": np.array(self._returns),
            "lens": np.array(self._lengths, int),
            "idxs": np.array(self._starts, int),
            "len_std": float(np.std(self._lengths or math.nan)),
        }

    def _prepare(self) -> None:
        if not self._rewound:
            self.reset_env()
        # A training and a testing collector often share one pool. Episodes that the other has run over are gone.
        if vars(self._envs.holder).get("_stepped_by") is not self._mark:
            vars(self._envs.holder)["_stepped_by"] = self._mark
            self._drop_open()
        if self._envs.sampler is not self._sampler:
            self._sampler = self._envs.sampler
            self._tasks = None if self._sampler is None else _drawn(self._sampler)

    def _quotas(self, n_step: int | None, n_episode: Any) -> Sequence[Call]:
        """The calls that fulfil a quota. Open episodes are finished, and count towards it."""
        collect = self._collector.collect
        is_open = [bool(rows) for rows in self._open]
        if n_step is not None:
            steps = whole_number("n_step", n_step, least=1)
            return [partial(collect_until, self._collector, lambda: self._steps >= steps)]
        if n_episode is None:
            return [collect]
        if np.ndim(n_episode) == 0:
            least = 1 if isinstance(self._envs, FiniteEnvs) else self.env_num
            episodes = max(whole_number("n_episode", n_episode, least=1), least)
            return [partial(collect, episodes=max(episodes - sum(is_open), 0))]
        if len(n_episode) != self.env_num:
            raise ValueError(f"n_episode: expected a count for each of {self.env_num} envs, got {len(n_episode)}")
        counts = [max(whole_number("n_episode", n) - has, 0) for n, has in zip(n_episode, is_open, strict=True)]
        return [partial(collect, episodes=0), partial(collect, episodes=counts)]

    def _until_exhausted(self, envs: FiniteEnvs, first: Call, n_step: int | None, n_episode: Any) -> Iterator[Call]:
        """One env's tasks may run out while another, which is still in an episode, has more of its own."""
        call = first
        while True:
            self._tasks = _drawn(envs)
            yield call
            missing = math.inf if n_episode is None else n_episode - len(self._returns)
            if envs.is_exhausted or missing <= 0 or self._steps >= (n_step or math.inf):
                return
            call = call if n_episode is None else partial(self._collector.collect, episodes=int(missing))

    def _drop_open(self) -> None:
        self._collector.reset()
        if isinstance(self._envs, FiniteEnvs):
            self._envs.rewind()
        self._open = [[] for _ in range(self.env_num)]
        if self._batch_policy:
            self._batch_policy.restart()

    def _on_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The stepping loop's `preprocess`: it sees each reset, and each step with its infos."""
        if "env" not in fields:
            return self._preprocessed(fields)
        infos = np.array(list(fields["info"]), object)
        if self._log_fn:
            self._log_fn(infos)
        done = fields["terminated"] | fields["truncated"]
        extras = {key: value for key, value in fields.items() if key not in _STEP_KEYS}
        policy = {**extras, **(self._batch_policy.latest if self._batch_policy else {})}
        step = {"obs": fields["obs"], "act": fields["action"], "rew": fields["reward"], "done": done.copy()}
        step |= {"obs_next": fields["next_obs"], "policy": policy}
        changes = self._preprocessed({**step, "info": infos, "state": policy.get("_state", {})})
        step["info"] = list(infos) if buffers.is_vectorized(self.buffer) else {}
        step |= {key: value for key, value in changes.items() if key in step}
        kept = step if self.buffer is not None else {"rew": step["rew"]}
        for row, env in enumerate(fields["env"].tolist()):
            self._open[env].append(row_of(kept, row))
            if done[row]:
                self._finish(env, truncated=not fields["terminated"][row])
        if self._batch_policy:
            self._batch_policy.restart(fields["env"][done])
        return {"next_obs": step["obs_next"]}

    def _preprocessed(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.preprocess_fn is None:
            return {}
        changes = self.preprocess_fn(**{key: as_batch(value) for key, value in fields.items()})
        if changes is not None and not hasattr(changes, "keys"):
            raise TypeError(f"preprocess_fn: expected it to return a Batch or a dict, got {type(changes).__name__}")
        # Infos need not share their keys, so a list of them stays a list.
        items = () if changes is None else changes.items()
        return {key: value if key == "info" and not hasattr(value, "keys") else as_tree(value) for key, value in items}

    def _finish(self, env: int, *, truncated: bool) -> None:
        rows, self._open[env] = self._open[env], []
        self._returns.append(float(self._metric(np.sum([row["rew"] for row in rows], axis=0))))
        self._lengths.append(len(rows))
        self._steps += len(rows)
        if buffers.is_vectorized(self.buffer):
            self._starts.append(buffers.store_vectorized(self.buffer, rows, env, truncated=truncated))
        elif self.buffer is not None:
            buffers.store(self.buffer, rows, truncated=truncated)

    def _result(self, seconds: dict[str, float]) -> dict[str, Any]:
        steps, episodes, duration = self._steps, len(self._returns), max(seconds["total"], 1e-9)
        self.collect_step += steps
        self.collect_episode += episodes
        self.collect_time += duration
        per_step, per_episode = steps or math.nan, episodes or math.nan
        return {
            "n/ep": float(episodes),
            "n/st": steps,
            "v/st": steps / duration,
            "v/ep": episodes / duration,
            "t/st": seconds["env"] / per_step,
            "t/re": seconds["reset"] / per_episode,
            "t/mo": seconds["policy"] / per_step,
            "rew": float(np.mean(self._returns or math.nan)),
            "rew_std": float(np.std(self._returns or math.nan)),
            "len": steps / per_episode,
        }


def _drawn(sampler: Any) -> Iterator[Any]:
    """The tasks up to the first end marker. Asking again after that can block Qlib's sampler for ever."""
    while (task := sampler.sample()) is not None:
        yield task
