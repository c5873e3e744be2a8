"""Steps single envs one after another, which is faster than Gymnasium's vector classes and loses no info.

A family of single envs is a subclass that says how one env is reset and stepped, and what it returns.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gymnasium import Space

from rollstore.arrays import ArrayKind
from rollstore.collection.envs import attributes
from rollstore.collection.envs.arrays import Arrays
from rollstore.collection.envs.base import Arrived, Envs, seed_origins, time_limit
from rollstore.collection.envs.status import STORING, WHERE
from rollstore.collection.envs.supply import Supply
from rollstore.collection.options import Autoreset
from rollstore.interrupts import interruptible
from rollstore.storage.block import Columns, Indices

Infos = Sequence[dict[str, Any]]


class SerialEnvs(Envs):
    """One env object for each lane.

    The constructor calls `spaces_of`, `resetter` and `stepper`. The last two are called again after an env has changed.

    Args:
        autoreset: How the user says that a recorded env resets itself.
    """

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        self._supply, self.originals, self._autoreset = supply, supply.envs, autoreset
        found = [self.spaces_of(env) for env in supply.envs]
        for lane, pair in enumerate(found):
            if pair != found[0]:
                raise ValueError(
                    f"env: expected the same spaces in all envs, got {found[0]} and, in env {lane}, {pair}"
                )
        super().__init__(len(found), *found[0], Arrays(arrays))
        self.spec = getattr(supply.envs[0], "spec", None)
        self.metadata = getattr(supply.envs[0], "metadata", {})
        self._attributes: dict[str, Any] = {}
        self._has_stepped = False
        self._bind()

    # What a family says.

    @staticmethod
    @abstractmethod
    def recognises(env: Any) -> bool:
        """Whether the env is of this family."""

    @abstractmethod
    def spaces_of(self, env: Any) -> tuple[Space[Any], Space[Any]]:
        """Return the env's observation and action spaces, as Gymnasium's. `widest_space` gives an unbounded one."""

    @abstractmethod
    def resetter(self, env: Any) -> Callable[[int | None, Any], Any]:
        """Return a function of a seed and a task, either of which may be None, that resets the env."""

    def stepper(self, env: Any) -> Callable[[Any], Any]:
        """Return a function of one value of the action space that steps the env. It nests as the space does."""
        step: Callable[[Any], Any] = env.step
        return step

    @abstractmethod
    def read_reset(self, result: Any) -> tuple[Any, dict[str, Any]]:
        """Return the observation and the info in what one env's reset returned."""

    @abstractmethod
    def read_steps(self, results: list[Any]) -> tuple[Columns, Infos]:
        """Return the columns and the infos of what several envs' steps returned.

        The columns are ``self.observations.stack(obs) | results.step_columns(...)``, which check, cast and copy. Any
        further column is stored as an extra.
        """

    # The same for every family.

    def _bind(self) -> None:
        self._resets = [self.resetter(env) for env in self.originals]
        self._steps = [self.stepper(env) for env in self.originals]
        self._masks: list[Any] | None = None  # Looking for the methods slows an env's steps, so it waits for a need.

    def reset(self, lanes: Indices, seeds: list[int] | None, tasks: list[Any] | None) -> None:
        nothing = [None] * len(lanes)
        starts = zip(lanes.tolist(), seeds or nothing, tasks or nothing, strict=True)
        results = [self._reset_one(lane, seed, task) for lane, seed, task in starts]
        self.status[WHERE] = STORING
        self.arrived.append(self._starts_of(lanes, results))

    @interruptible
    def _reset_one(self, lane: int, seed: int | None, task: Any) -> Any:
        self.status[WHERE] = lane
        self._replace_if_dead(lane)
        try:
            return self._resets[lane](seed, task)
        except Exception:
            self._supply.note_failure(lane)
            if not self._replace_if_dead(lane):
                raise
        return self._resets[lane](seed, task)

    def _replace_if_dead(self, lane: int) -> bool:
        if not self._supply.replace_if_dead(lane):
            return False
        for name, value in self._attributes.items():
            setattr(attributes.holder_to_set(self.originals[lane], name), name, value)
        self._bind()
        return True

    def _starts_of(self, lanes: Indices, results: list[Any]) -> Arrived:
        obs, infos = zip(*map(self.read_reset, results), strict=True)
        if not self._has_stepped:
            self.arrays.observe(obs[0])
        return Arrived.of_starts(lanes, self.observations.stack(obs), infos)

    def send(self, lanes: Indices, columns: Columns) -> None:
        actions = self.actions.split(columns)
        if self.arrays.kind != "numpy":
            actions = map(self.arrays.hand_out, actions)
        try:
            results = self._step_each(lanes, actions)
        except Exception as error:
            self._supply.note_failure(self.status[WHERE])
            if not self._has_stepped:
                self.arrays.explain(error)
            raise
        self.status[WHERE], self._has_stepped = STORING, True
        if self._supply.failures:
            for lane in lanes.tolist():
                self._supply.failures.pop(lane, None)
        own, infos = self.read_steps(results)
        self.arrived.append(Arrived.of_steps(lanes, own, columns, infos))

    @interruptible
    def _step_each(self, lanes: Indices, actions: Iterable[Any]) -> list[Any]:
        status, steps, results = self.status, self._steps, []
        for lane, action in zip(lanes.tolist(), actions, strict=False):
            status[WHERE] = lane
            results.append(steps[lane](action))
        return results

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        result = self._reset_as_told(arguments, keywords)
        block = self._starts_of(self.all_lanes, [result])
        block.origins = seed_origins([keywords.get("seed")])
        self.arrived.append(block)
        return result

    @interruptible
    def _reset_as_told(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self.originals[0].reset(*arguments, **keywords)

    def check_action(self, action: Any) -> None:
        self.actions.stack([action])

    def follow_step(self, action: Any, lanes: Indices) -> Any:
        sent = self.actions.stack([action])
        (result,) = self._step_each(self.all_lanes, [action])
        own, infos = self.read_steps([result])
        self.arrived.append(Arrived.of_steps(lanes, own, sent, infos))
        return result

    @property
    def limit(self) -> int | None:
        limits = [time_limit(getattr(env, "spec", None)) or 0 for env in self.originals]
        return max(limits) if all(limits) else None

    @interruptible
    def action_masks(self, lanes: Indices) -> list[Any] | None:
        if self._masks is None:
            self._masks = [attributes.method(env, "action_masks") for env in self.originals]
        if not all(self._masks):
            return None
        return [self._masks[lane]() for lane in lanes.tolist()]

    @interruptible
    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        results = []
        for lane, env in enumerate(self.originals):
            self.status[WHERE] = lane
            results.append(attributes.call(env, name, arguments, keywords))
        return results

    def set_attr(self, name: str, value: Any) -> None:
        for holder in [attributes.holder_to_set(env, name) for env in self.originals]:
            setattr(holder, name, value)
        self._attributes[name] = value

    @interruptible
    def render(self, lanes: Indices) -> list[Any]:
        return [self.originals[lane].render() for lane in lanes]

    def over(self, copies: Sequence[Any]) -> Envs:
        return type(self)(Supply(copies), self.arrays.kind)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._bind()

    def close(self) -> None:
        self._supply.close()
