"""Resuming a dataset: what is missing of the whole, and what counts of each worker's share."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollstore.arguments import names
from rollstore.collection import fingerprints, run_record
from rollstore.collection.loop.quotas import Trims
from rollstore.collection.run_record import Record
from rollstore.storage import values
from rollstore.storage.access import task_texts
from rollstore.storage.block import Indices
from rollstore.storage.dataset import Dataset

# The dataset's own setting holds for these where the call leaves them out.
_STORAGE_DEFAULTS: dict[str, Any] = {"info": [], "dtypes": None, "compress": False}
# The caller may know better than the record whether these are the same. The options that make an env are part of "env".
_ASSUMABLE = {
    "env": ("env", "env_kwargs", "autoreset"),
    "policy": ("policy",),
    "noise": ("noise",),
    "preprocess": ("preprocess",),
    "tasks": ("tasks",),
}
_ADVICE = {
    argument: f'If it is the same in effect, pass assume_same="{name}"'
    for name, arguments in _ASSUMABLE.items()
    for argument in arguments
}


def assumed_arguments(assume_same: Any) -> set[str]:
    """The arguments that `assume_same` takes out of the comparison."""
    assumed: set[str] = set()
    for name in names("assume_same", assume_same):
        if name not in _ASSUMABLE:
            raise ValueError(f"assume_same: expected some of {list(_ASSUMABLE)}, got {name!r}")
        assumed.update(_ASSUMABLE[name])
    return assumed


class EarlierCall:
    """What an earlier call recorded about itself, and what it committed."""

    def __init__(self, path: Path, assumed: Collection[str]) -> None:
        data = Dataset(path)
        self._assumed = assumed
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

    def check(self, given: Record) -> None:
        """Raise if the new call would make a different dataset, rather than more or less of the same."""
        recorded = self._record()
        compared = self._without_defaults(given)
        if isinstance(recorded["episodes"], list) or isinstance(given["episodes"], list):
            recorded["num_envs"] = recorded["num_envs"] or self.shares
            compared["num_envs"] = given["num_envs"] or self.shares
        else:
            del compared["episodes"], compared["num_envs"]
        old, new = recorded["steps"], given["steps"]
        # Each policy's ids follow the quota of the one before, so only the last quota can change.
        if old is not None and new is not None and old[:-1] == new[:-1]:
            del compared["steps"]
        self._compare(recorded, compared)

    def check_envs(self, given: Record) -> None:
        recorded = self._record()
        if "env/specs" not in recorded:
            # Release 0.1.0 has only the spec of one env, and only its id if the spec held code.
            env = self._metadata["env"]
            spec = fingerprints.describe_spec(env["spec"])
            specs = [each for each in given["env/specs"] if each is not None]
            if spec is not None and spec not in specs:
                recorded |= run_record.of_specs([spec])
            elif env["id"] is not None and env["id"] not in [each["id"] for each in specs]:
                recorded |= run_record.of_specs([{"id": env["id"]}])
        self._compare(recorded, given)

    def checked_tasks(self, tasks: Iterable[Any]) -> Iterable[Any]:
        """`tasks`, once those that finished episodes have run are found to be the same."""
        rest = iter(tasks)
        first = list(itertools.islice(rest, max(self.tasks, default=-1) + 1))
        # A kill may have come before a task was stored, which leaves null in its place.
        recorded = {f"tasks/{number}": _comparable(text) for number, text in self.tasks.items() if text != "null"}
        given = {f"tasks/{number}": _comparable(_task_text(task)) for number, task in enumerate(first)}
        self._compare(recorded, given)
        if rest is not tasks and isinstance(tasks, Sized):
            return tasks
        return itertools.chain(first, rest)

    def continued(self, given: Record) -> Record:
        """What the dataset records once the new call goes on with it."""
        return self.arguments | self._without_defaults(given) | {"num_envs": self.arguments["num_envs"]}

    def _record(self) -> Record:
        recorded = {**self.arguments, "seed": self.seed}
        if "policy" not in recorded:  # Release 0.1.0 has only the names, and `env_kwargs` as they are or not at all.
            recorded |= run_record.of_policy_names(policy["name"] for policy in self._metadata["policies"])
            env_kwargs = recorded.pop("env_kwargs")
            if env_kwargs is not None:
                recorded["env_kwargs"] = fingerprints.describe(env_kwargs)
        return recorded

    def _without_defaults(self, given: Record) -> Record:
        left_out = [name for name, default in _STORAGE_DEFAULTS.items() if given[name] == default]
        return {name: value for name, value in given.items() if name not in left_out}

    def _compare(self, recorded: Record, given: Record) -> None:
        run_record.check_same(recorded, given, begun="this dataset was begun", ignore=self._assumed, advice=_ADVICE)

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

    ids: Indices
    tasks: Indices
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


def _task_text(task: Any) -> str:
    try:
        return values.dumps(task, "tasks")
    except (TypeError, ValueError):
        return json.dumps(repr(task))


def _comparable(text: str) -> Any:
    return fingerprints.describe(values.loads(run_record.without_addresses(text)))
