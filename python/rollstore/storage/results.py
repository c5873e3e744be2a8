"""What a map returns for an episode. Each key is honoured or refused, and what it leaves alone is inherited."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstore.arguments import flag, whole_number
from rollstore.arrays import to_numpy
from rollstore.nested import leaves, map_leaves
from rollstore.storage import infos as stored_infos
from rollstore.storage.dataset import Dataset
from rollstore.storage.observed import as_arrays, check_length
from rollstore.storage.schema import STEP_KEYS
from rollstore.storage.slices import SliceFinder
from rollstore.storage.source import ENDS, LINE_KEYS, STARTS, Steps

Map = Callable[[Steps], Mapping[str, Any] | Sequence[Mapping[str, Any]] | None]
_INFO_KEYS = ("info", "infos")


class Result(NamedTuple):
    """One episode to write.

    Attributes:
        fields: The arrays of its steps, and new keys with a single value.
        line: Its `start`, `seed`, `policy`, `task`, `env` and `has_final_obs`.
        labels: Its values of the sources' annotations of episodes.
        reset_info: The info of its reset.
        infos: That of each step, or None if it has none.
    """

    fields: Steps
    line: dict[str, Any]
    labels: dict[str, Any]
    reset_info: Mapping[Any, Any]
    infos: Sequence[Mapping[Any, Any]] | None


class Original:
    """One episode of a source.

    Attributes:
        episode: What the map is given a copy of.
        deleted: The keys that the map has deleted from that copy.
    """

    def __init__(self, data: Dataset, position: int, labels: Mapping[str, Any], label_names: Collection[str]) -> None:
        self._data, self._labels = data, labels
        # An extra hides the table's value of the same name, which is then only inherited.
        self._line = data._episode(data._source.episodes(position), {})
        self._line_keys = [key for key in LINE_KEYS if key not in data.extras]
        self._label_keys = [key for key in label_names if key not in data.extras]
        self.episode: Steps = map_leaves(lambda value: value[()], dict(labels)) | data.episode(position)
        self.deleted: set[str] = set()
        self._finder = SliceFinder(self.episode)

    def results(self, function: Map) -> Iterator[Result]:
        given = map_leaves(lambda value: value, self.episode)
        returned: Any = function(given)
        self.deleted = self.episode.keys() - given.keys()
        if returned is None:
            return
        if isinstance(returned, Mapping):
            returned = [returned]
        if not isinstance(returned, list | tuple) or not all(isinstance(each, Mapping) for each in returned):
            raise TypeError(f"map: expected it to return an episode, a list of them or None, got {returned!r:.80}")
        for each in returned:
            yield self._result(each)

    def _result(self, returned: Mapping[str, Any]) -> Result:
        not_fields = (*self._line_keys, *self._label_keys, *_INFO_KEYS)
        fields = {key: as_arrays(key, value) for key, value in returned.items() if key not in not_fields}
        count = _step_count(fields)
        first, stated = self._finder.first_step(fields), self._stated(returned)
        _check_derived(stated, fields)
        if "end" in stated:
            fields |= self._flags_for(stated["end"], fields, first)
        labels = {key: value for key, value in self._labels.items() if key in returned or key not in self.deleted}
        labels |= {key: returned[key] for key in self._changed(returned, self._label_keys)}
        return Result(fields, self._line_of(stated, fields, first), labels, *self._infos(returned, first, count))

    def _changed(self, returned: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in returned and not _is_same(returned[key], self.episode.get(key))]

    def _stated(self, returned: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the episode table that the map has set, rather than passed on."""
        stated = {}
        for key in self._line_keys:
            if key not in returned or returned[key] is self.episode[key]:
                continue
            value = to_numpy(returned[key])
            if not isinstance(value, np.ndarray) or value.ndim:
                raise ValueError(
                    f"map: expected one value as {key!r}, a column of the episode table, got {returned[key]!r:.80}. "
                    "Give a field of steps another name"
                )
            # A word that the map wrote counts even if it is the old one: it may end a slice as "truncated".
            if type(returned[key]) is str or value.item() != self.episode[key]:
                stated[key] = value.item()
        for key, words in (("start", STARTS.tolist()), ("end", ENDS.tolist())):
            if key in stated and stated[key] not in words:
                raise ValueError(f"map: expected {key} to be one of {words}, got {stated[key]!r:.80}")
        return stated

    def _flags_for(self, end: str, fields: Steps, first: int | None) -> Steps:
        """The flags that give an episode this end."""
        own = _end_at(fields, -1)
        if own == end:
            return {}
        if first is not None and own != _end_at(self.episode, first + len(fields["terminated"]) - 1):
            raise ValueError(f"map: expected end to agree with the flags that it set, which say {own!r}, got {end!r}")
        flags = {key: fields[key].copy() for key in ("terminated", "truncated")}
        for key, column in flags.items():
            column[-1] = key == end
        return flags

    def _line_of(self, stated: Mapping[str, Any], fields: Steps, first: int | None) -> dict[str, Any]:
        line = {key: self._line[key] for key in ("start", "seed", "policy", "task", "env", "has_final_obs")}
        has_start = first == 0 or (first is None and self._finder.has_first_obs(fields))
        if not has_start and stated.get("start") != "reset":
            line |= {"start": "unknown", "seed": None}
        if first is not None and first + len(fields["terminated"]) < self._line["length"]:
            line["has_final_obs"] = True
        line |= {key: value for key, value in stated.items() if key in line}
        if "has_seed" in stated and not flag("has_seed", stated["has_seed"]):
            line["seed"] = None
        elif "has_seed" in stated and line["seed"] is None:
            raise ValueError("map: expected a seed, since it set has_seed, got None")
        if line["seed"] is not None:
            line["seed"] = whole_number("seed", line["seed"], most=2**64 - 1)
        line["has_final_obs"] = flag("has_final_obs", line["has_final_obs"])
        line["task"] = whole_number("task", line["task"], least=-1)
        return line | {key: whole_number(key, line[key]) for key in ("policy", "env")}

    def _infos(
        self, returned: Mapping[str, Any], first: int | None, count: int
    ) -> tuple[Mapping[Any, Any], Sequence[Mapping[Any, Any]] | None]:
        """The reset's info, and each step's."""
        stored = self._data.info
        changed = self._changed(returned, _INFO_KEYS)
        if changed and not stored:
            raise ValueError(f"map: expected no {changed[0]}, since the source stores none; return each as a field")
        if len(changed) > 1:
            raise ValueError("map: expected info or infos, got both")
        if changed:
            key, given = changed[0], returned[changed[0]]
        else:
            key = "infos" if stored is True else "info"
            if not stored or (key in self.deleted and key not in returned):
                return {}, None
            given = self._inherited_infos(key, first, count)
        if key == "infos":
            reset, *infos = stored_infos.split(given, count + 1, key)
        else:
            reset, infos = {}, list(stored_infos.split(given, count))
        if changed and stored is not True:
            others = {name for info in infos for name in info} - {*stored, *(f"_{name}" for name in stored)}
            if others:
                raise ValueError(f"map: expected info keys among {list(stored)}, got {others}; return each as a field")
        return reset, infos

    def _inherited_infos(self, key: str, first: int | None, count: int) -> Any:
        if first is None:
            raise ValueError(
                f"map: expected an episode of {count} steps that was made from one of {self._line['length']} to have "
                f"its own {key}, since its arrays do not show which steps it has"
            )
        if key == "infos":
            return self.episode[key][first : first + count + 1]
        return map_leaves(lambda column: column[first : first + count], self.episode[key])


def _step_count(fields: Steps) -> int:
    missing = [key for key in STEP_KEYS if key not in fields]
    if missing:
        raise ValueError(f"map: expected episodes with the keys {', '.join(STEP_KEYS)}, got one without {missing}")
    if not isinstance(fields["reward"], np.ndarray) or fields["reward"].dtype.hasobject:
        raise ValueError(f"reward: expected an array of numbers, got {fields['reward']!r:.80}")
    for key in ("terminated", "truncated"):
        if not isinstance(fields[key], np.ndarray) or fields[key].ndim != 1:
            raise ValueError(f"{key}: expected a flag for each step, got {fields[key]!r:.80}")
    count = len(fields["terminated"])
    if not count:
        raise ValueError("map: expected episodes of at least one step, got an empty one; return None to drop it")
    for key in STEP_KEYS:
        check_length(key, fields[key], count, "steps")
    return count


def _check_derived(stated: Mapping[str, Any], fields: Steps) -> None:
    """Some columns of the episode table follow from the steps."""
    if "id" in stated:
        raise ValueError("map: expected no new id, since a copy numbers its episodes from 0; give it another name")
    count = len(fields["terminated"])
    if stated.get("length", count) != count:
        raise ValueError(f"map: expected length to be the {count} steps of its arrays, got {stated['length']!r:.80}")
    if "return" in stated:
        total, given = float(np.sum(fields["reward"], dtype=np.float64)), stated["return"]
        if not isinstance(given, int | float) or not math.isclose(given, total, rel_tol=1e-4, abs_tol=1e-4):
            raise ValueError(
                f"map: expected return to be the sum of the rewards, {total}, got {given!r:.80}; change the rewards, "
                "or give it another name"
            )


def _end_at(steps: Steps, step: int) -> str:
    for key in ("terminated", "truncated"):
        if steps[key][step]:
            return key
    return "cut"


def _is_same(new: Any, old: Any) -> bool:
    """Whether two trees have the very same leaves."""
    after, before = leaves(new), leaves(old)
    return after.keys() == before.keys() and all(after[name] is before[name] for name in after)
