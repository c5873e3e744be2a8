"""The options `preprocess` and `on_step`. They and the policy are all that sees nested values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rollstore.arrays import kind_of
from rollstore.collection.envs.arrays import flags, is_on_accelerator
from rollstore.collection.envs.base import Arrived, Envs
from rollstore.collection.envs.status import HOOK, WHERE
from rollstore.collection.envs.trees import Nesting, check_rows, copy, is_under
from rollstore.collection.loop.episodes import OpenEpisodes
from rollstore.collection.loop.observations import Newest
from rollstore.collection.loop.stage import Stage
from rollstore.collection.options import Fields
from rollstore.collection.stats import ENV, ID, TASK
from rollstore.interrupts import interruptible
from rollstore.storage.block import CUT, Indices

_READ_ONLY = ("obs", "env", "episode_id", "task", "info")
_FLAGS = ("terminated", "truncated")


class HookFields:
    """Makes the `fields` that a hook gets: copies, of the kind that the option `arrays` names."""

    def __init__(self, envs: Envs, episodes: OpenEpisodes, newest: Newest, nesting: Nesting) -> None:
        self.envs, self.nesting = envs, nesting
        self._episodes, self._newest = episodes, newest

    def of_steps(self, block: Arrived, nesting: Nesting) -> Fields:
        values = nesting.nest(block.columns)
        values["next_obs"], values["obs"] = values["obs"], self._newest.of(block.lanes)
        tags = self._episodes.tags[block.lanes].T
        where = {"env": tags[ENV], "episode_id": tags[ID], "task": tags[TASK]}
        fields: Fields = self.envs.arrays.hand_out(copy(values))
        return fields | where

    @interruptible
    def call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        self.envs.status[WHERE] = HOOK
        return hook(*arguments)


class OnStep(Stage):
    def __init__(self, function: Callable[..., Any], fields: HookFields) -> None:
        self.function, self._fields = function, fields

    def written(self, block: Arrived, ended: Indices | None) -> None:
        self._fields.call(self.function, self._fields.of_steps(block, self._fields.nesting), block.infos)


class Preprocess(Stage):
    """It may give the observations and the actions another nesting than the envs' own."""

    def __init__(self, function: Callable[..., Any], fields: HookFields) -> None:
        self.function, self._fields = function, fields
        self._envs, self._nesting = fields.envs, fields.nesting

    def started(self, block: Arrived) -> None:
        obs = self._envs.observations.nest(block.columns)
        changes = self._changes({"obs": self._envs.arrays.hand_out(copy(obs))})
        if "obs" in changes:
            obs = self._taken_in("obs", changes["obs"], block)
        block.columns = self._nesting.flatten("obs", obs)

    def stepped(self, block: Arrived) -> None:
        raw = Nesting(self._nesting, obs=self._envs.observations, action=self._envs.actions)
        changes = self._changes_of_steps(self._fields.of_steps(block, raw) | {"info": block.infos})
        columns = block.columns
        ended_by_env = columns["terminated"] | columns["truncated"]
        obs_names = self._nesting["obs"].column_names()
        self._nesting["action"] = self._envs.actions

        for key, value in changes.items():
            if key in _FLAGS:
                check_rows(f"preprocess's {key}", value, len(block.lanes))
                columns[key] = flags(key, value, len(block.lanes))
            elif key not in _READ_ONLY:
                self._replace(block, key, self._taken_in(key, value, block))
        found = [name for name in columns if is_under(name, "obs")]
        if sorted(found) != sorted(obs_names):
            raise ValueError(
                f"preprocess: expected next_obs to have the parts of a reset's obs, {obs_names}, got {found}"
            )
        # An episode that the env has ended cannot go on, though the hook has taken its flag away.
        is_cut = ended_by_env & ~(columns["terminated"] | columns["truncated"])
        if is_cut.any():
            block.mark(is_cut, CUT)

    def _changes_of_steps(self, fields: Fields) -> Mapping[str, Any]:
        """The flags among them are on the host. That takes a wait for a device, unless the hook has left them alone."""
        given = {key: (fields[key], _version(fields[key])) for key in _FLAGS}
        changes = dict(self._changes(fields))
        for key, (flag, version) in given.items():
            if version is not None and changes.get(key) is flag and _version(flag) == version:
                del changes[key]
        keys = [key for key in _FLAGS if key in changes]
        if keys:
            changes.update(zip(keys, self._envs.arrays.fetch(*(changes[key] for key in keys)), strict=True))
        return changes

    def _changes(self, fields: Fields) -> Mapping[str, Any]:
        changes = self._fields.call(self.function, fields)
        if not isinstance(changes, Mapping | None):
            raise TypeError(f"preprocess: expected it to return a dict of fields, got {type(changes).__name__}")
        return changes or {}

    def _taken_in(self, key: str, value: Any, block: Arrived) -> Any:
        value = copy(self._envs.arrays.take_in(value))
        check_rows(f"preprocess's {key}", value, len(block.lanes))
        return value

    def _replace(self, block: Arrived, key: str, value: Any) -> None:
        columns = block.columns
        if key == "reward":
            block.env_reward = columns[key]
        if key in ("reward", "cost"):
            columns[key] = self._envs.arrays.reals(key, value)
        else:
            own_key = "obs" if key == "next_obs" else key
            for name in [name for name in columns if is_under(name, own_key)]:
                del columns[name]
            columns.update(self._nesting.flatten(own_key, value))


def _version(flag: Any) -> int | None:
    """What counts the changes to a flag on a device, or None if nothing does."""
    if not is_on_accelerator(flag):
        return None
    if kind_of(flag) == "jax":
        return 0
    return None if flag.is_inference() else int(flag._version)
