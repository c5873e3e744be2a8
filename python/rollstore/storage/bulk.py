"""Storing many steps in one call, and saying where episodes come from. These work on writers, buffers and handles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.storage import infos as stored_infos
from rollstore.storage import values
from rollstore.storage.schema import STEP_KEYS

# Steps may carry their infos under this key, in the form in which they are stored.
ENCODED_INFO = "\0info"


def is_target(thing: Any) -> bool:
    """Whether steps can be added to it."""
    return isinstance(thing, _core.Target)


def adder(target: Any) -> Callable[..., None]:
    """`add`, for a caller whose `obs` is always its last `next_obs` unless it has called `begin_episodes`."""
    return getattr(target, "_adder", lambda: target.add)()  # type: ignore[no-any-return]


def add_steps(
    target: Any,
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
    is_one_episode: bool = False,
) -> None:
    """Store consecutive steps, with the keys of `data[a:b]`, in one native call.

    An episode starts after a flag, where `obs` is not the last `next_obs`, and where `first` is true; it may run on
    into the next call. `no_next_obs` marks a last step whose `next_obs` is unknown. The other arrays, or scalars,
    are read at the steps that start an episode. `reset_infos` has one entry for each true `first`.
    With `is_one_episode`, a step that does not follow on is refused, and the last one ends its episode.
    """
    count, schema = len(steps["terminated"]), target._schema
    marks = np.zeros(count, np.uint8)
    for bit, flags in ((1, first), (2, no_next_obs)):
        if flags is not None:
            marks |= np.asarray(flags, bool) * np.uint8(bit)
    given = steps.get("infos", steps.get("info")) if schema.info else None
    info = steps.get(ENCODED_INFO) if given is None else target._encode_info(given, count)
    extras = {name: steps[name] for name in schema.extras if name in steps}
    resets = _encode_resets(target, reset_infos)
    tags = (None, seed, has_seed, task, policy, 0 if env is None else env, unknown_start, resets)
    target._extend(target._lane(env), [*(steps[key] for key in STEP_KEYS), extras], info, marks, tags, is_one_episode)


def begin_episodes(
    target: Any,
    envs: ArrayLike,
    *,
    ids: ArrayLike | None = None,
    seeds: ArrayLike | None = None,
    tasks: ArrayLike | None = None,
    policy: ArrayLike = 0,
    infos: Any = None,
    unknown_start: bool = False,
) -> None:
    """Cut the open episodes of `envs`, and say where their next ones come from. Buffers give their own ids."""
    if infos is not None and target._schema.info is True:
        infos = stored_infos.split(infos, np.size(envs))
    target._tag(envs, (ids, seeds, None, tasks, policy, None, unknown_start, _encode_resets(target, infos)))


def lack_next_obs(target: Any, envs: ArrayLike) -> None:
    """The next step of each of `envs` ends its episode, and its `next_obs` is not known."""
    target._mark(envs, True, False)


def in_mid_episode(target: Any, envs: ArrayLike) -> None:
    """The next step of each of `envs` is not an episode's first. If it does not follow on, its start is unknown."""
    target._mark(envs, False, True)


def _encode_resets(target: Any, infos: Sequence[Mapping[Any, Any] | str] | None) -> list[str]:
    if infos is None or target._schema.info is not True:
        return []
    return [info if isinstance(info, str) else values.dumps(info, "info") for info in infos]
