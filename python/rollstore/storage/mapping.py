"""`save(map=)`: writing what a function makes of each episode, in the spaces that its values turn out to have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.arrays import Array
from rollstore.nested import leaves, map_leaves
from rollstore.storage import folder, spaces
from rollstore.storage.codecs import Compress
from rollstore.storage.dataset import Dataset
from rollstore.storage.observed import Leaf, Observed, as_arrays, check_length
from rollstore.storage.schema import MAX_VALUE_BYTES, RESERVED, STEP_KEYS, Schema
from rollstore.storage.shares import ShareWriter
from rollstore.storage.source import LINE_KEYS, Steps
from rollstore.storage.spaces import Json

Map = Callable[[Steps], Mapping[str, Any] | Sequence[Mapping[str, Any]] | None]
_INFO_KEYS = ("info", "infos")


def results_of(function: Map, episode: Steps, data: Dataset) -> Iterator[Steps]:
    """The episodes that `function` makes of one, each with what it inherits."""
    returned = function(map_leaves(lambda value: value, episode))
    results = [] if returned is None else [returned] if isinstance(returned, Mapping) else returned
    if not isinstance(results, list | tuple) or not all(isinstance(result, Mapping) for result in results):
        raise TypeError(f"map: expected it to return an episode, a list of them or None, got {returned!r:.80}")
    for result in results:
        if missing := [key for key in STEP_KEYS if key not in result]:
            raise ValueError(f"map: expected episodes with the keys {', '.join(STEP_KEYS)}, got one without {missing}")
        if np.shape(result["terminated"]) == (0,):
            raise ValueError("map: expected episodes of at least one step, got an empty one; return None to drop it")
        yield _with_inherited(dict(result), episode, data)


def _with_inherited(result: Steps, episode: Steps, data: Dataset) -> Steps:
    """What a result does not say of itself, or has left as it was, is what is true of the steps that it has."""
    count, length = len(np.atleast_1d(result["terminated"])), len(episode["terminated"])
    line = [key for key in LINE_KEYS if key not in data.extras]
    own = {key: episode[key] for key in (*line, *data._covering.of_episodes) if key not in data.extras}
    first = 0 if count == length else _first_step(result, episode)
    if first is not None:
        own |= {"length": count} if "length" in own else {}
        own |= {"start": "unknown", "seed": None, "has_seed": False} if first > 0 else {}
        own |= {"has_final_obs": True} if first + count < length else {}
        own |= {"infos": episode["infos"][first : first + count + 1]} if "infos" in episode else {}
        own |= {"info": map_leaves(lambda v: v[first : first + count], episode["info"])} if "info" in episode else {}
    for key in (key for key in (*line, *_INFO_KEYS) if key in result and key in episode):
        before, after = (leaves(side[key]).values() for side in (episode, result))
        if len(before) == len(after) and all(old is new for old, new in zip(before, after, strict=True)):
            del result[key]
    if data.info and not any(key in own or key in result for key in _INFO_KEYS):
        raise ValueError(
            f"map: expected an episode of {count} steps that was made from one of {length} to have its own "
            f"{'infos' if data.info is True else 'info'}, since its arrays do not show which steps it has"
        )
    return own | result


def _first_step(result: Steps, episode: Steps) -> int | None:
    """Where a result begins in its episode, if one of its arrays is a slice of the episode's."""
    for key in STEP_KEYS:
        for part, whole in zip(leaves(result[key]).values(), leaves(episode[key]).values(), strict=False):
            if isinstance(part, np.ndarray) and part.strides == whole.strides and np.may_share_memory(part, whole):
                first, rest = divmod(part.ctypes.data - whole.ctypes.data, whole.strides[0])
                if not rest and 0 <= first <= len(whole) - len(part):
                    return int(first)
    return None


class MappedWriter(ExitStack):
    """Makes the dataset when the first episode comes, and settles its spaces after the last.

    A field keeps the space that it has in `like` while its values have that shape and dtype and stay within it.

    Attributes:
        columns: For each key that has one value for an episode, those values.
    """

    def __init__(self, path: Path, like: Schema, metadata: Mapping[str, Any], compress: Compress) -> None:
        super().__init__()
        self.path, self.like, self._metadata, self._compress = path, like, metadata, compress
        self._known = _leaf_spaces(like)
        self._observed: dict[str, Observed] = {}
        self._bounds: dict[str, tuple[Array, ...] | None] = {}
        self.columns: dict[str, list[Any]] = {}

    def add(self, episode: Steps, unchanged: Steps, of_episodes: Sequence[str]) -> None:
        """The arrays of `unchanged` are known to suit the spaces of `like`."""
        line = {
            key: episode[key] for key in (*LINE_KEYS, *_INFO_KEYS) if key in episode and key not in self.like.extras
        }
        given = {key: as_arrays(key, value) for key, value in episode.items() if key not in line}
        single = [
            key
            for key in given
            if key not in STEP_KEYS and ((key in of_episodes and key not in self.like.extras) or _is_single(given[key]))
        ]
        steps = {key: tree for key, tree in given.items() if key not in single}
        for key, tree in steps.items():
            check_length(key, tree, max(1, len(np.atleast_1d(steps["terminated"]))), "steps")
        if steps["reward"].dtype.name != self.like.fields[self.like.tree["reward"]].dtype:
            steps["reward"] = steps["reward"].astype(np.float64)
        if not self._observed:
            self._begin(steps, single)
        if (keys := sorted(given)) != (expected := sorted({*self._observed, *self.columns, *STEP_KEYS})):
            raise ValueError(f"map: expected each episode to have the keys {expected}, as the first had, got {keys}")
        for key in ("next_obs", *self._observed):
            own = "obs" if key == "next_obs" else key
            rows, before = self._observed[own].take(steps[key]), leaves(unchanged.get(key), own)
            for name, values in rows.items():
                self._check_bounds(name, values, before.get(name))
        _check_whole(steps)
        for key in single:
            self.columns[key].append(map_leaves(np.copy, given[key]))
        self._writer.add_episode(line | steps)

    def _begin(self, steps: Steps, single: Sequence[str]) -> None:
        names = [key for key in steps if key not in STEP_KEYS]
        if taken := [name for name in (*names, *single) if not isinstance(name, str) or name in RESERVED]:
            raise ValueError(f"map: expected new keys to have names that batches do not use, got {taken[0]!r}")
        self._observed = {key: Observed(key, steps[key]) for key in ("obs", "action", "reward", *names)}
        self.columns = {key: [] for key in single}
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
            folder.replace_schema(self.path, self._schema(is_final=True))
        else:
            folder.create(self.path, self.like, self._metadata, self._compress)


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
