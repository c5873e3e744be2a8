"""Resuming a dataset: what is missing of the whole, and what counts of each worker's share."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.collection.envs.batch import Rows
from rollstore.collection.loop.quotas import Trims
from rollstore.storage.access import task_texts
from rollstore.storage.dataset import Dataset

# The dataset's own setting holds for these where the call leaves them out.
_STORAGE_DEFAULTS: dict[str, Any] = {"info": [], "dtypes": None, "compress": False}


class EarlierCall:
    """What an earlier call recorded about itself, and what it committed."""

    def __init__(self, path: Path) -> None:
        data = Dataset(path)
        self._metadata = data.metadata
        if "collect" not in self._metadata:
            raise ValueError(f"resume: expected a dataset that rollstore.collect made, but {path} was made otherwise")
        self.arguments: dict[str, Any] = self._metadata["collect"]
        self.seed: int = self._metadata["seed"]
        self.shares: int = self.arguments["shares"]
        table = data.episodes
        self._ids, self._lengths, self._policies = table["id"].astype(np.int64), table["length"], table["policy"]
        self._finished = table["end"] != "cut"
        self.episodes = len(self._ids)
        texts = task_texts(data)
        # The stored tasks that the finished episodes ran, by number.
        self.tasks = {task: texts[task] for task in table["task"][self._finished].tolist() if 0 <= task < len(texts)}

    def check(self, arguments: Mapping[str, Any], seed: int, env_id: str | None) -> None:
        """Raise if the new arguments would make a different dataset, rather than more or less of the same."""
        before = self.arguments
        pairs = {name: (before[name], arguments[name]) for name in ("deterministic", "clip_actions", "noise", "tasks")}
        pairs |= {
            name: (before[name], arguments[name]) for name, v in _STORAGE_DEFAULTS.items() if arguments[name] != v
        }
        pairs["seed"] = self.seed, seed
        if env_id and self._metadata["env"]["id"]:
            pairs["env"] = self._metadata["env"]["id"], env_id
        if before["env_kwargs"] is not None and arguments["env_kwargs"] is not None:
            pairs["env_kwargs"] = before["env_kwargs"], arguments["env_kwargs"]
        if isinstance(before["episodes"], list) or isinstance(arguments["episodes"], list):
            pairs["episodes"] = before["episodes"], arguments["episodes"]
            pairs["num_envs"] = before["num_envs"] or self.shares, arguments["num_envs"] or self.shares
        old, new = before["steps"], arguments["steps"]
        # Each policy's ids follow the quota of the one before, so only the last quota can change.
        if (old is None) != (new is None) or (old and old[:-1] != new[:-1]):
            pairs["steps"] = old, new
        for name, (recorded, given) in pairs.items():
            if recorded != given:
                raise ValueError(f"{name}: expected {recorded!r}, with which this dataset was begun, got {given!r}")

    def split(self, policy: int, total: int) -> tuple[list[int], bool]:
        """Return each share's steps of a policy, and whether they are all there."""
        mine = self._policies == policy
        owners, lengths, finished = self._ids[mine] % self.shares, self._lengths[mine], self._finished[mine]

        def by_share(values: Any) -> list[int]:
            return [int(count) for count in np.bincount(owners, values, self.shares)]

        if lengths.sum() == total and max(by_share(~finished)) <= 1:
            return by_share(lengths), True
        kept = by_share(lengths * finished)
        if sum(kept) <= total:
            return split_steps(total, self.shares, kept), False
        if total < self.arguments["steps"][policy]:
            raise ValueError(f"steps: expected a total of at least the {sum(kept)} that are kept, got {total}")
        return split_steps(total, self.shares), False

    def id_limit(self, total: int) -> int:
        """Return the id below which the missing episodes make, with those kept, a total of `total`."""
        kept = self._ids[self._finished]
        if len(kept) > total:
            raise ValueError(f"episodes: expected a total of at least the {len(kept)} that are kept, got {total}")
        missing = np.setdiff1d(np.arange(total), kept)[: total - len(kept)]
        return int(missing[-1]) + 1 if len(missing) else 0

    def has_episodes(self, total: int | None) -> bool:
        """Whether `total` episodes are there, and no fragment."""
        return total is not None and len(self._ids) >= total and bool(self._finished.all())


def split_steps(total: int, shares: int, at_least: Sequence[int] | None = None) -> list[int]:
    """Split `total` as evenly as is possible when each share gets `at_least` what it already has."""
    floors = list(at_least or [0] * shares)
    fixed: set[int] = set()
    while True:
        free = [share for share in range(shares) if share not in fixed]
        each, more = divmod(total - sum(floors[share] for share in fixed), len(free))
        even = {share: each + (rank < more) for rank, share in enumerate(free)}
        over = {share for share in free if floors[share] > even[share]}
        if not over:
            return [even.get(share, floors[share]) for share in range(shares)]
        fixed |= over


class Kept(NamedTuple):
    """One policy's episodes that stay, the lengths by id of the fragments to replace, and any surplus to trim."""

    ids: Rows
    tasks: Rows
    steps: int
    fragments: Mapping[int, int]
    trims: Trims = ()


NOTHING = Kept(np.zeros(0, np.int64), np.zeros(0, np.int64), 0, {})


class ResumeState:
    """The episode table that earlier attempts at a share have committed, or None if there was no dataset."""

    def __init__(self, table: Mapping[str, Any] | None) -> None:
        self._ids, self._lengths, self._policies, self._tasks = (
            NOTHING.ids if table is None else np.asarray(table[key], np.int64)
            for key in ("id", "length", "policy", "task")
        )
        self._cut = NOTHING.ids > 0 if table is None else table["end"] == "cut"
        self.finished = int(np.count_nonzero(~self._cut))

    def __len__(self) -> int:
        return len(self._ids)

    def settle(self, policy: int, quota: int | None) -> Kept:
        """Keep a policy's finished episodes, and its one cut episode too if that completes the quota of steps."""
        rows = np.flatnonzero(self._policies == policy)
        rows = rows[np.argsort(self._ids[rows])]
        cut = self._cut[rows]
        if quota is not None and self._lengths[rows].sum() == quota and cut.sum() <= 1:
            return Kept(self._ids[rows], self._tasks[rows], quota, {})
        fragments = dict(zip(self._ids[rows[cut]].tolist(), self._lengths[rows[cut]].tolist(), strict=True))
        rows = rows[~cut]
        steps, trims = int(self._lengths[rows].sum()), []
        # A worker that is killed between storing a surplus and trimming it leaves too much.
        for row in rows[::-1]:
            if quota is None or steps <= quota:
                break
            length = int(self._lengths[row])
            keep = max(0, length - (steps - quota))
            trims.append((int(self._ids[row]), length, keep))
            steps -= length - keep
        return Kept(self._ids[rows], self._tasks[rows], steps, fragments, trims)


def as_json(value: Mapping[str, Any] | Sequence[Any] | None) -> Any:
    """Return `value` as the metadata would give it back, or None if it has no JSON form."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None
