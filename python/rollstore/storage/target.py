"""What writers, buffers and handles share beyond the native `add` and `cut`."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arguments import whole_number
from rollstore.storage import infos as stored_infos
from rollstore.storage.autoreset import Evidence, Suspects
from rollstore.storage.block import Block, Transitions
from rollstore.storage.bulk import add_steps, columns_of
from rollstore.storage.schema import STEP_KEYS, Described
from rollstore.storage.source import LINE_KEYS

MAX_ENVS = 1 << 16
# What a target is made with, and can never change.
_ATTRIBUTES = frozenset({"observation_space", "action_space", "extras", "num_envs", "path"})
_ARGUMENTS = frozenset({"capacity", "dtypes", "metadata", "compress", "mutable", "device", "append", "overwrite"})


def check_num_envs(num_envs: int | None) -> int | None:
    return None if num_envs is None else whole_number("num_envs", num_envs, least=1, most=MAX_ENVS)


def _episode_length(episode: Mapping[str, Any]) -> int:
    if not isinstance(episode, Mapping):
        raise TypeError(f"episode: expected a dict, got {type(episode).__name__}")
    if missing := [key for key in STEP_KEYS if key not in episode]:
        raise ValueError(f"episode: expected the keys {', '.join(STEP_KEYS)}, got none for {', '.join(missing)}")
    shape = np.shape(episode["terminated"])
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"terminated: expected a flag for each of at least one step, got the shape {shape}")
    return int(shape[0])


def _of_a_part(episode: Mapping[str, Any], line: Mapping[str, Any]) -> dict[str, Any]:
    """What is no longer true of an episode whose arrays were sliced, as its `length` shows."""
    if episode["terminated"][-1] or episode["truncated"][-1] or line.get("start") == "unknown":
        return {"start": "unknown", "has_seed": False}
    if line.get("start") == "reset":
        raise ValueError(
            f"episode: expected the {line['length']} steps that its length says, got {len(episode['terminated'])}. If "
            "it still begins at its reset, set its 'length'; if its head was sliced off, set its 'start' to 'unknown'"
        )
    return {}


class Target(_core.Target, Described):
    num_envs: int | None
    _can_store_infos = True

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in _ATTRIBUTES and hasattr(self, name)
        # A user's subclass may keep its own arguments under these names.
        is_argument = name in _ARGUMENTS and type(self).__module__.startswith("rollstore.")
        if is_fixed or is_argument:
            raise AttributeError(f"{name}: it is fixed when the {type(self).__name__} is made, so make a new one")
        super().__setattr__(name, value)

    def add_episode(self, episode: Mapping[str, Any]) -> None:
        """Store a whole episode, under a new id. This is the inverse of `episode(i)`.

        Without a flag at its last step, it ends as cut. Each `obs` must be the `next_obs` of the step before, unless
        that has a flag. In a buffer, [the episode goes where there is room](buffers.md#whole-episodes).

        Args:
            episode: A dict with `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated` and the extras.
                `start`, `seed`, `policy`, `task`, `env` and `has_final_obs` are kept if they are there. A key that
                has no place here is refused, except infos in a buffer.
        """
        length = _episode_length(episode)
        extras = self._schema.extras
        self._check_keys(episode)
        # An extra hides the table's value of the same name.
        line = {key: episode[key] for key in LINE_KEYS if key in episode and key not in extras}
        if line.get("start", "reset") not in ("reset", "unknown"):
            raise ValueError(f"start: expected 'reset' or 'unknown', got {line['start']!r}")
        if np.ndim(line.get("length", length)) == 0 and line.get("length", length) > length:
            line |= _of_a_part(episode, line)
        steps = {key: episode[key] for key in (*STEP_KEYS, *extras) if key in episode}
        reset_infos = None
        if self._schema.info and "infos" in episode:
            whole = stored_infos.split(list(episode["infos"]), length + 1, "infos")
            reset_infos, steps["info"] = whole[:1], whole[1:]
        elif self._schema.info and "info" in episode:
            steps["info"] = episode["info"]
        step = np.arange(length)
        add_steps(
            self,
            steps,
            first=step == 0,
            unknown_start=(step == 0) & (line.get("start") == "unknown"),
            no_next_obs=(step == length - 1) & (not line.get("has_final_obs", True)),
            has_seed=(step == 0) & bool(line.get("has_seed", True)),
            reset_infos=reset_infos,
            is_one_episode=True,
            env=self._env_for(line.get("env"), length),
            **{key: line.get(key) for key in ("seed", "policy", "task")},
        )

    def _check_keys(self, episode: Mapping[str, Any]) -> None:
        extras = list(self._schema.extras)
        unknown = [key for key in episode if key not in (*STEP_KEYS, *extras, *LINE_KEYS, "info", "infos")]
        if unknown:
            raise ValueError(
                f"episode: {unknown} are not among the extras {extras}. Declare them in extras=, or leave them out of "
                "the dict"
            )
        has_infos = len(episode.get("info", ())) > 0 or any(episode.get("infos", ()))
        if has_infos and self._can_store_infos and not self._schema.info:
            raise ValueError(
                "episode: it has infos, and this writer stores none. Make the writer with info=, or leave 'info' and "
                "'infos' out of the dict"
            )

    def _env_for(self, env: Any, steps: int) -> Any:
        """The env under which a whole episode is stored that came from `env`."""
        return env

    def _lane(self, env: Any) -> int:
        """The lane of consecutive steps that came from `env`. A dataset gives them one of their own."""
        return 0

    def _row_writer(self) -> Callable[[Block], None]:
        return partial(self._write, _core.Author())

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self.num_envs is not None)

    def _weigh_step(self, suspects: Suspects, obs: Any, next_obs: Any) -> bool:
        """The native `add` calls this, before it stores steps that look as if the env had reset itself."""
        before, after = columns_of(self._schema, "obs", obs), columns_of(self._schema, "obs", next_obs)
        if self.num_envs is None:
            before = {name: [leaf] for name, leaf in before.items()}
            after = {name: [leaf] for name, leaf in after.items()}
        return self._evidence.weigh(suspects, before, after)

    def _weigh_block(self, suspects: Suspects, block: Transitions) -> bool:
        """As `_weigh_step`, for the native `_write`."""
        return self._evidence.weigh(suspects, block.before, block.columns)

    def _encode_info(self, info: Any, count: int | None) -> list[list[str]]:
        keys = self._schema.info
        if not keys:
            raise ValueError("info: nothing here stores infos; make a DatasetWriter with info=True or a list of keys")
        if keys is not True and isinstance(info, Mapping):
            info = {key: info[key] for name in keys for key in (name, f"_{name}") if key in info}
        return stored_infos.encode(stored_infos.split(info, count), keys)
