"""Storing many steps in one call, and saying where episodes come from. These work on writers, buffers and handles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rollstore import _core
from rollstore.arrays import put_rows, take_rows
from rollstore.nested import map_leaves
from rollstore.storage import infos as stored_infos
from rollstore.storage import values
from rollstore.storage.block import CUT, NO_OBS, SKIP, START, UNKNOWN_START, Block, take_columns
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


def writer_of(target: Any) -> Callable[[Block], None]:
    """Return the function that stores a block of rows in `target`."""
    return _RowsThroughAdd(target)


class _RowsThroughAdd:
    def __init__(self, target: Any) -> None:
        self._target, self._add, self._schema = target, adder(target), target._schema
        self._count = max(getattr(target, "envs", [target.num_envs or 1])) + 1
        self._obs: dict[str, Any] = {}

    def __call__(self, block: Block) -> None:
        start, seen, kinds = 0, set(), block.rows_marked(START) + 2 * block.rows_marked(SKIP)
        if len(np.unique(block.lanes)) == len(kinds) and (kinds == kinds[0]).all():
            self._write(block, np.arange(len(kinds)))
            return
        for row, lane in enumerate(block.lanes.tolist()):
            if lane in seen or kinds[row] != kinds[start]:
                self._write(block, np.arange(start, row))
                start, seen = row, set()
            seen.add(lane)
        self._write(block, np.arange(start, len(kinds)))

    def _nest(self, key: str, columns: Any) -> Any:
        single = self._target.num_envs is None
        fields = self._schema.fields
        return map_leaves(
            lambda n: columns[fields[n].name][0] if single else columns[fields[n].name], self._schema.tree[key]
        )

    def _write(self, block: Block, rows: Any) -> None:
        target, lanes, single = self._target, block.lanes[rows], self._target.num_envs is None
        cut = lanes[block.rows_marked(CUT)[rows]]
        if not block.rows_marked(SKIP)[rows[0]]:
            columns = take_columns(block.columns, rows)
            infos = [block.infos[row] for row in rows] if self._schema.info and len(block.infos) else None
            if block.rows_marked(START)[rows[0]]:
                own = take_columns(block.origins or {}, rows)
                unknown = block.rows_marked(UNKNOWN_START)[rows]
                tags = own.get("id"), own.get("seed"), own.get("has_seed"), own.get("task"), own.get("policy"), None
                target._tag(lanes, (*tags, unknown, _encode_resets(target, infos)))
            else:
                lack_next_obs(target, lanes[block.rows_marked(NO_OBS)[rows]])
                before = take_columns(self._obs, lanes) if self._obs else _last_obs(target, lanes)
                keys = "action", "reward", "obs", "terminated", "truncated"
                values = [self._nest("obs", before), *(self._nest(key, columns) for key in keys)]
                extras = {
                    key: self._nest(key, columns) for key in self._schema.extras if key != "cost" or key in columns
                }
                more = {"info": infos[0] if single else infos} if infos else {}
                add = target.add if more else self._add
                add(*values, extras=extras or None, envs=None if single else lanes, **more)
            for field in self._schema.fields:
                if field.role == "obs":
                    column = columns[field.name]
                    table = self._obs.get(field.name)
                    table = take_rows(column, np.zeros(self._count, int)) if table is None else table
                    self._obs[field.name] = put_rows(table, lanes, column)
        if len(cut):
            target.cut(None if single else cut)


def _last_obs(target: Any, lanes: Any) -> Any:
    raise NotImplementedError("an adopted episode")
