"""`save(map=)`: writing what a function makes of each episode, in the spaces that its values turn out to have."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from rollstore import _core
from rollstore.arrays import Array
from rollstore.nested import leaves, map_leaves
from rollstore.storage import folder, spaces
from rollstore.storage.bulk import add_steps
from rollstore.storage.codecs import Compress
from rollstore.storage.observed import Leaf, Observed, as_arrays, check_distinct, check_length
from rollstore.storage.results import Result
from rollstore.storage.schema import MAX_VALUE_BYTES, RESERVED, STEP_KEYS, Schema
from rollstore.storage.shares import ShareWriter
from rollstore.storage.source import Steps
from rollstore.storage.spaces import Json


class MappedWriter(ExitStack):
    """Makes the dataset when the first episode comes, and settles its spaces after the last.

    A field keeps the space that it has in `like` while its values have that shape and dtype and stay within it.

    Attributes:
        columns: For each key that has one value for an episode, those values by the episode's position.
    """

    def __init__(self, path: Path, like: Schema, metadata: Mapping[str, Any], compress: Compress) -> None:
        super().__init__()
        self.path, self.like, self._metadata, self._compress = path, like, metadata, compress
        self._known = _leaf_spaces(like)
        self._observed: dict[str, Observed] = {}
        self._bounds: dict[str, tuple[Array, ...] | None] = {}
        self._single: Sequence[str] = ()
        self._count = 0
        self.columns: dict[str, dict[int, Any]] = {}

    def add(self, result: Result, unchanged: Steps) -> None:
        """The arrays of `unchanged` are known to suit the spaces of `like`."""
        given, count = result.fields, len(result.fields["terminated"])
        single = [key for key in given if _is_single(given[key])]
        steps = {key: tree for key, tree in given.items() if key not in single}
        for key, tree in steps.items():
            check_length(key, tree, count, "steps")
        if steps["reward"].dtype.name != self.like.fields[self.like.tree["reward"]].dtype:
            steps["reward"] = steps["reward"].astype(np.float64)
        if not self._observed:
            self._begin(steps, single)
        for got, expected in ((steps, {*self._observed, *STEP_KEYS}), (single, set(self._single))):
            if set(got) != expected:
                raise ValueError(
                    f"map: expected each episode to have the keys {sorted(expected)}, as the first had, got {list(got)}"
                )
        for key in ("next_obs", *self._observed):
            own = "obs" if key == "next_obs" else key
            rows, before = self._observed[own].take(steps[key]), leaves(unchanged.get(key), own)
            for name, values in rows.items():
                self._check_bounds(name, values, before.get(name))
        _check_whole(steps)
        for key, value in (result.labels | {key: given[key] for key in single}).items():
            self.columns.setdefault(key, {})[self._count] = map_leaves(np.copy, as_arrays(key, value))
        line, step = result.line, np.arange(count)
        add_steps(
            self._writer,
            steps | {"info": result.infos},
            first=step == 0,
            unknown_start=line["start"] == "unknown",
            no_next_obs=(step == count - 1) & (not line["has_final_obs"]),
            reset_infos=[result.reset_info],
            **{key: line[key] for key in ("seed", "policy", "task", "env")},
        )
        self._count += 1

    def _begin(self, steps: Steps, single: Sequence[str]) -> None:
        names = [key for key in steps if key not in STEP_KEYS]
        if taken := [name for name in (*names, *single) if not _is_free(name)]:
            raise ValueError(f"map: expected new keys to have names that batches do not use, got {taken[0]!r}")
        check_distinct("map", steps)
        if "cost" in single:
            raise ValueError("map: expected a cost for each step, got a single value; give that another name")
        self._observed = {key: Observed(key, steps[key]) for key in ("obs", "action", "reward", *names)}
        self._single = single
        for leaf in (leaf for observed in self._observed.values() for leaf in observed.leaves.values()):
            if self._is_alike(leaf) and not leaf.is_text:
                self._bounds[leaf.name] = spaces.bounds_of(spaces.from_json(self._known[leaf.name]))
        folder.create(self.path, self._schema(is_final=False), self._metadata, self._compress)
        self._writer = self.enter_context(ShareWriter(self.path, share=0, num_envs=None))

    def _is_alike(self, leaf: Leaf) -> bool:
        field = next((field for field in self.like.fields if field.name == leaf.name), None)
        if field is None or leaf.name not in self._known or field.variable != leaf.is_text:
            return False
        return leaf.is_text or (field.dtype, tuple(field.shape)) == (leaf.dtype.name, leaf.shape)

    def _check_bounds(self, name: str, values: Array, before: Any) -> None:
        bounds = self._bounds.get(name)
        is_new = bounds and not (isinstance(before, np.ndarray) and np.may_share_memory(values, before))
        if bounds and is_new and ((values < bounds[0]) | (values > bounds[1])).any():
            del self._bounds[name]

    def _schema(self, *, is_final: bool) -> Schema:
        def space_of(leaf: Leaf) -> Json:
            if not leaf.is_text:
                return self._known[leaf.name] if leaf.name in self._bounds else leaf.space()
            found = leaf.space(self._known[leaf.name] if self._is_alike(leaf) else None)
            return found if is_final else found | {"max_length": MAX_VALUE_BYTES}

        every = {name: leaf for observed in self._observed.values() for name, leaf in observed.leaves.items()}
        of_leaves = {name: space_of(leaf) for name, leaf in every.items()}
        obs, action, _, *extras = ([key, observed.space(of_leaves)] for key, observed in self._observed.items())
        dtypes = {k: dtype for k, dtype in self.like.about["dtypes"].items() if k in every and every[k].dtype == dtype}
        about = {"observation_space": obs[1], "action_space": action[1], "extras": extras, "optional_cost": False}
        return Schema(self.like.about | about | {"reward_shape": list(every["reward"].shape), "dtypes": dtypes})

    def finish(self) -> None:
        self.close()
        if self._observed:
            if _core.Snapshot(self.path).source().episode_count() != self._count:  # As -0.0 after 0.0 does.
                raise ValueError(
                    "map: expected next_obs to have the very bits of the next step's obs; change both alike"
                )
            folder.replace_schema(self.path, self._schema(is_final=True))
        else:
            folder.create(self.path, self.like, self._metadata, self._compress)


def _is_free(name: Any) -> bool:
    return isinstance(name, str) and name != "" and name not in RESERVED


def _is_single(tree: Any) -> bool:
    return all(array.ndim == 0 for array in leaves(tree).values())


def _leaf_spaces(schema: Schema) -> dict[str, Json]:
    def nested(space: Json) -> Any:
        if space["type"] == "Dict":
            return {key: nested(item) for key, item in space["spaces"]}
        return tuple(map(nested, space["spaces"])) if space["type"] == "Tuple" else [space]

    about = schema.about
    roots = {"obs": about["observation_space"], "action": about["action_space"], **dict(about["extras"])}
    return {name: leaf[0] for name, leaf in leaves({key: nested(space) for key, space in roots.items()}).items()}


def _check_whole(steps: Steps) -> None:
    """Steps that do not follow on would be stored as several episodes."""
    if np.any(steps["terminated"][:-1]) or np.any(steps["truncated"][:-1]):
        raise ValueError(
            "map: expected terminated and truncated only at an episode's last step; return a list to split it"
        )
    following = leaves(steps["next_obs"], "obs")
    for name, obs in leaves(steps["obs"], "obs").items():
        if not np.array_equal(obs[1:], following[name][:-1], equal_nan=obs.dtype.kind == "f"):
            raise ValueError(f"map: expected next_{name} to be the next step's {name}; change both alike")
