"""What writers, buffers and handles share beyond the native `add` and `cut`."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.storage import infos as stored_infos
from rollstore.storage import values
from rollstore.storage.schema import STEP_KEYS, Described

MAX_ENVS = 1 << 16
# Steps may carry their infos under this key, in the form in which they are stored.
ENCODED_INFO = "\0info"
# What `source.episode(i)` has from the episode table.
_LINE_KEYS = ("id", "length", "return", "start", "end", "seed", "has_seed", "policy", "task", "env", "has_final_obs")


def check_num_envs(num_envs: int | None) -> int | None:
    if num_envs is None:
        return None
    if isinstance(num_envs, bool) or not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ENVS:
        raise ValueError(f"num_envs: expected None or 1 to {MAX_ENVS}, got {num_envs!r}")
    return operator.index(num_envs)


def _episode_length(episode: Mapping[str, Any]) -> int:
    if not isinstance(episode, Mapping):
        raise TypeError(f"episode: expected a dict, got {type(episode).__name__}")
    if missing := [key for key in STEP_KEYS if key not in episode]:
        raise ValueError(f"episode: expected the keys {', '.join(STEP_KEYS)}, got none for {', '.join(missing)}")
    shape = np.shape(episode["terminated"])
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"terminated: expected a flag for each of at least one step, got the shape {shape}")
    return int(shape[0])


class Target(_core.Target, Described):
    num_envs: int | None

    def add_episode(self, episode: Mapping[str, Any]) -> None:
        """Store a whole episode, in the form that `source.episode(i)` gives. It gets a new id.

        The six keys of a step and the extras are needed; `start`, `seed`, `policy`, `task`, `env` and
        `has_final_obs` are kept if they are there. Without a flag at its last step, it ends as cut. Steps that do not
        follow on from each other make several episodes, as they would in `add`.
        """
        length = _episode_length(episode)
        extras = self._schema.extras
        if unknown := [key for key in episode if key not in (*STEP_KEYS, *extras, *_LINE_KEYS, "info", "infos")]:
            warnings.warn(f"episode: {unknown} are not among the extras {list(extras)}, so not stored", stacklevel=2)
        # An extra hides the table's value of the same name.
        line = {key: episode[key] for key in _LINE_KEYS if key in episode and key not in extras}
        if line.get("start", "reset") not in ("reset", "unknown"):
            raise ValueError(f"start: expected 'reset' or 'unknown', got {line['start']!r}")
        steps = {key: episode[key] for key in (*STEP_KEYS, *extras) if key in episode}
        reset_infos = None
        if self._schema.info and "infos" in episode:
            whole = stored_infos.split(list(episode["infos"]), length + 1, "infos")
            reset_infos, steps["info"] = whole[:1], whole[1:]
        elif self._schema.info and "info" in episode:
            steps["info"] = episode["info"]
        step = np.arange(length)
        self._add_steps(
            steps,
            first=step == 0,
            unknown_start=(step == 0) & (line.get("start") == "unknown"),
            no_next_obs=(step == length - 1) & (not line.get("has_final_obs", True)),
            has_seed=(step == 0) & bool(line.get("has_seed", True)),
            reset_infos=reset_infos,
            **{key: line.get(key) for key in ("seed", "policy", "task", "env")},
        )
        self._end_episode(line.get("env"))

    def _lane(self, env: Any) -> list[int] | None:
        """The env whose lane takes consecutive steps that came from `env`, or None for a lane of their own."""
        return None

    def _end_episode(self, env: Any) -> None:
        self._cut_extended()

    def _add_steps(
        self,
        steps: Mapping[str, Any],
        *,
        first: ArrayLike | None = None,
        unknown_start: ArrayLike | None = None,
        no_next_obs: ArrayLike | None = None,
        seed: ArrayLike | None = None,
        has_seed: ArrayLike | None = None,
        policy: ArrayLike | None = None,
        task: ArrayLike | None = None,
        env: ArrayLike | None = None,
        reset_infos: Sequence[Mapping[Any, Any] | str] | None = None,
    ) -> None:
        """Store consecutive steps, with the keys of `data[a:b]`, in one native call.

        An episode starts after a flag, where `obs` is not the last `next_obs`, and where `first` is true; it may run
        on into the next call. `no_next_obs` marks a last step whose `next_obs` is unknown. The other arrays, or
        scalars, are read at the steps that start an episode. `reset_infos` has one entry for each true `first`.
        """
        count = len(steps["terminated"])
        marks = np.zeros(count, np.uint8)
        for bit, flags in ((1, first), (2, no_next_obs)):
            if flags is not None:
                marks |= np.asarray(flags, bool) * np.uint8(bit)
        given = steps.get("infos", steps.get("info")) if self._schema.info else None
        info = steps.get(ENCODED_INFO) if given is None else self._encode_info(given, count)
        extras = {name: steps[name] for name in self._schema.extras if name in steps}
        resets = self._encode_resets(reset_infos)
        tags = (None, seed, has_seed, task, policy, 0 if env is None else env, unknown_start, resets)
        self._extend(self._lane(env), [*(steps[key] for key in STEP_KEYS), extras], info, marks, tags)

    def _begin(
        self,
        envs: ArrayLike,
        *,
        ids: ArrayLike | None = None,
        seeds: ArrayLike | None = None,
        tasks: ArrayLike | None = None,
        policy: ArrayLike = 0,
        infos: Any = None,
    ) -> None:
        """Cut the open episodes of `envs`, and say where their next ones come from. Buffers give their own ids."""
        if infos is not None and self._schema.info is True:
            infos = stored_infos.split(infos, np.size(envs))
        self._tag(envs, (ids, seeds, None, tasks, policy, None, None, self._encode_resets(infos)))

    def _encode_resets(self, infos: Sequence[Mapping[Any, Any] | str] | None) -> list[str]:
        if infos is None or self._schema.info is not True:
            return []
        return [info if isinstance(info, str) else values.dumps(info, "info") for info in infos]

    def _encode_info(self, info: Any, count: int | None) -> list[list[str]]:
        keys = self._schema.info
        if not keys:
            raise ValueError("info: nothing here stores infos; make a DatasetWriter with info=True or a list of keys")
        if keys is not True and isinstance(info, Mapping):
            info = {key: info[key] for name in keys for key in (name, f"_{name}") if key in info}
        return stored_infos.encode(stored_infos.split(info, count), keys)
