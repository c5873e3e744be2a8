"""An output that keeps what it is given, to be stored later or on another machine."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollstore.arrays import to_numpy
from rollstore.collection.envs.batch import Rows, copy, put, take, widen
from rollstore.collection.envs.infos import copy_infos
from rollstore.collection.loop.output import Begin, Output
from rollstore.collection.loop.step import Step
from rollstore.collection.options import InfoKeys
from rollstore.nested import leaves, map_leaves

_ARRAYS = ("envs", "action", "next_obs", "reward", "terminated", "truncated", "extras")


class Chunk(NamedTuple):
    """Some calls of an output, each a method's name and its arguments.

    Steps are joined into a few large ones, which pickle and unpickle far sooner. An "add" names one of those and a
    slice of its rows. They have no `obs`, which follows from the calls before.
    """

    calls: list[tuple[Any, ...]]
    steps: list[Step]

    def step_count(self) -> int:
        return sum(len(step.envs) for step in self.steps)

    def begun(self) -> list[int]:
        """The ids of the episodes that start in it."""
        return [episode for name, *arguments in self.calls if name == "begin" for episode in arguments[0].ids.tolist()]


class ChunkOutput(Output):
    """One thread may take chunks while another adds.

    Args:
        info: What to keep of the infos.
        stores: If false, only the starts of episodes are kept.
    """

    def __init__(self, info: InfoKeys, *, stores: bool = True, is_pending: bool = False) -> None:
        self._info, self.stores, self.is_pending = info, stores, is_pending
        self._calls: deque[tuple[Any, ...]] = deque()
        self._added = self._taken = self._row_bytes = 0

    @property
    def backlog(self) -> int:
        """About the bytes that wait to be taken."""
        return (self._added - self._taken) * self._row_bytes

    def begin(self, begin: Begin) -> None:
        infos = copy_infos(begin.infos, True) if self._info is True else ()
        self._calls.append(
            ("begin", begin._replace(obs=copy(to_numpy(begin.obs)) if self.stores else None, infos=infos))
        )

    def add(self, step: Step) -> None:
        if self.stores:
            step = replace(step, obs=None, policy_action=None, env_reward=None).on_host()
            infos = copy_infos(step.infos, self._info) if self._info else ()
            own = {"next_obs": copy(step.next_obs), "action": copy(step.action), "extras": copy(step.extras)}
            self._row_bytes = self._row_bytes or sum(leaf.nbytes for leaf in leaves(own).values()) // len(step.envs)
            self._calls.append(("add", replace(step, infos=infos, **own)))
            self._added += len(step.envs)

    def cut(self, envs: Rows) -> None:
        self._calls.append(("cut", envs))

    def flush(self) -> None:
        self._calls.append(("flush",))

    def release(self) -> None:
        self._calls.append(("release",))

    def take(self, max_bytes: float = np.inf) -> Chunk | None:
        """The oldest calls, up to about so many bytes, or None if there are none."""
        calls: list[tuple[Any, ...]] = []
        groups: dict[Any, tuple[int, list[Step], list[int]]] = {}
        first = self._taken
        while self._calls and (self._taken - first) * self._row_bytes < max_bytes:
            call = self._calls.popleft()
            if call[0] == "add":
                step = call[1]
                kind = tuple(step.extras), step.no_final_obs is None, step.is_random
                number, steps, ends = groups.setdefault(kind, (len(groups), [], [0]))
                steps.append(step)
                ends.append(ends[-1] + len(step.envs))
                call = "add", number, ends[-2], ends[-1]
                self._taken += len(step.envs)
            calls.append(call)
        return Chunk(calls, [_join(steps) for _, steps, _ in groups.values()]) if calls else None


def _join(steps: list[Step]) -> Step:
    def joined(key: str) -> Any:
        return map_leaves(lambda *parts: np.concatenate(parts), *(getattr(step, key) for step in steps))

    infos = [info for step in steps for info in step.infos]
    keys = _ARRAYS if steps[0].no_final_obs is None else (*_ARRAYS, "no_final_obs")
    return replace(steps[0], infos=infos, **{key: joined(key) for key in keys})


class Replay:
    """Makes the calls of one chunk after another on a real output, which has `num_envs` envs."""

    def __init__(self, output: Output, num_envs: int) -> None:
        self.output, self._num_envs = output, num_envs
        self._obs: Any = None
        self._owns_obs = True

    def __call__(self, chunk: Chunk) -> None:
        for name, *arguments in chunk.calls:
            if name == "add":
                self._add(chunk.steps[arguments[0]], slice(*arguments[1:]))
                continue
            if name == "begin" and (obs := arguments[0].obs) is not None:
                self._put(arguments[0].envs, obs)
            getattr(self.output, name)(*arguments)
        if not self._owns_obs:  # Or it would keep the whole chunk alive.
            self._obs, self._owns_obs = copy(self._obs), True

    def _put(self, envs: Rows, obs: Any) -> None:
        own = widen(obs, self._num_envs) if self._obs is None else self._obs if self._owns_obs else copy(self._obs)
        self._obs, self._owns_obs = put(own, envs, obs), True

    def _add(self, steps: Step, rows: slice) -> None:
        def part(tree: Any) -> Any:
            return tree[rows] if type(tree) is np.ndarray else map_leaves(lambda leaf: leaf[rows], tree)

        envs, next_obs, extras = steps.envs[rows], part(steps.next_obs), steps.extras and part(steps.extras)
        everyone = len(envs) == self._num_envs
        values = part(steps.action), next_obs, steps.reward[rows], steps.terminated[rows], steps.truncated[rows]
        obs = self._obs if everyone else take(self._obs, envs)
        no_final_obs = None if steps.no_final_obs is None else steps.no_final_obs[rows]
        self.output.add(Step(envs, obs, *values, extras, steps.infos[rows], no_final_obs, steps.is_random))
        if everyone:
            self._obs, self._owns_obs = next_obs, False
        else:
            self._put(envs, next_obs)


def hand_over(pending: Output, output: Output, num_envs: int) -> Output:
    """Give `output` the starts of episodes that a pending one has kept, and return it."""
    if isinstance(pending, ChunkOutput) and (chunk := pending.take()):
        Replay(output, num_envs)(chunk)
    return output
