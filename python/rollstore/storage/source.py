"""What datasets and replay buffers share as things to read."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from rollstore import _core
from rollstore.nested import map_leaves
from rollstore.storage import codecs, infos
from rollstore.storage.columns import Columns, stored_keys
from rollstore.storage.schema import Described

Array = NDArray[Any]
Table = dict[str, Any]
Steps = dict[str, Any]

# What `source.episode(i)` has from the episode table.
LINE_KEYS = ("id", "length", "return", "start", "end", "seed", "has_seed", "policy", "task", "env", "has_final_obs")
STARTS = np.array(["reset", "unknown"])
ENDS = np.array(["cut", "terminated", "truncated"])
# An info key's usual dtype and shape are taken from the first steps, up to so many and so many bytes.
_PROBE_STEPS = 20_000
_PROBE_BYTES = 16 << 20


def episode_table(raw: dict[str, Array], with_cost: bool) -> Table:
    """The core's table in the words of the interface."""
    table = {"id": raw["id"], "length": raw["length"], "return": raw["reward"]}
    table |= {"start": STARTS[raw["unknown_start"].view(np.uint8)], "end": ENDS[raw["end"]]}
    table |= {key: raw[key] for key in ("seed", "has_seed", "policy", "task", "env", "has_final_obs")}
    return table | ({"cost": raw["cost"]} if with_cost else {})


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def position_in(name: str, index: Any, count: int) -> int:
    """A position from an index that may count from the end."""
    try:
        position = operator.index(index)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {index!r:.80}") from None
    if not -count <= position < count:
        raise IndexError(f"{name}: expected a position below {count}, got {position}")
    return position % count


class Explaining(dict[str, Any]):
    """Says why an annotation is not among its keys."""

    def __init__(self, found: Mapping[str, Any], lacking: Mapping[str, str]) -> None:
        super().__init__(found)
        self._lacking = lacking

    def __missing__(self, key: str) -> Any:
        raise KeyError(self._lacking.get(key, key))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _EpisodeTable(Explaining):
    """Refuses a column, which would seem to be stored."""

    def __setitem__(self, key: str, value: Any) -> NoReturn:
        raise TypeError(
            f"episodes: cannot assign {key!r}. Dataset.annotate(episodes=) stores a column, and dict(episodes) is a "
            "table of your own"
        )


class Source(Described):
    _source: _core.Source

    def _raw_table(self) -> dict[str, Array]:
        """The core's episode table, in the order of ids."""
        raise NotImplementedError

    @cached_property
    def _codecs(self) -> dict[str, Any]:
        """Each field's, as a dataset's description spells it."""
        return {}

    @cached_property
    def _step_bytes(self) -> int:
        """About how much memory one step takes when it is read."""
        return self._schema.step_bytes()

    def __len__(self) -> int:
        """The number of steps."""
        return self._source.steps()

    @property
    def episodes(self) -> Table:
        """[The episode table](datasets.md#the-episode-table): a dict of arrays, with a row for each episode.

        Its columns are `id`, `length`, `return`, `start`, `end`, `seed`, `has_seed`, `policy`, `task`, `env` and
        `has_final_obs`, and `cost` and `info` if those are stored.
        """
        return _EpisodeTable(self._episode_table(), self._schema.lacking)

    def _episode_table(self) -> Table:
        raw = self._raw_table()
        table = episode_table(raw, self._schema.has_cost)
        if "info" in stored_keys(self._schema):
            table |= self._decoded(self._reader(["info"]).take(raw["first_step"] + raw["length"] - 1))
        return table

    def _episode_sums(self, key: str) -> Array:
        raw, reader = self._raw_table(), self._reader([key])
        sums = np.zeros((len(raw["id"]), *self._schema.fields[self._schema.tree[key]].shape))
        for ids, places in self._stretches(raw, 8 << 20):
            np.add.at(sums, places["episode"], reader.take(ids)[key])
        return sums

    def _reader(self, keys: Sequence[str], source: _core.Source | None = None) -> _core.Reader:
        columns = Columns(self._schema)
        template = {key: columns.stored(key) for key in keys}
        return _core.Reader(source or self._source, columns.columns, template)

    @cached_property
    def _steps(self) -> _core.Reader:
        return self._reader(stored_keys(self._schema))

    @cached_property
    def _usual_infos(self) -> dict[str, Array]:
        """For each info key that the first steps have, no values, in the dtype and shape that those steps give it."""
        count = min(len(self), _PROBE_STEPS, 1 + _PROBE_BYTES // self._step_bytes)
        texts = self._reader(["info"]).run(0, count)["info"]
        columns = {key: infos.decode_column(column) for key, column in texts.items()}
        return {key: column[:0].copy() for key, (column, present) in columns.items() if present.any()}

    def _decoded(self, steps: Steps) -> Steps:
        """Turn the JSON under "info" into a column and a presence mask for each key."""
        if "info" in steps:
            texts, steps["info"] = steps["info"], {}
            for key, column in texts.items():
                steps["info"][key], steps["info"][f"_{key}"] = infos.decode_column(column, self._usual_infos.get(key))
        return steps

    def _episode(self, line: dict[str, Array], steps: Steps) -> Steps:
        """An episode from its line of the core's table and its steps."""
        values = {key: column[0].item() for key, column in episode_table(line, with_cost=False).items()}
        return values | ({} if values["has_seed"] else {"seed": None}) | map_leaves(read_only, steps)  # type: ignore[no-any-return]

    def _stretches(self, raw: dict[str, Array], max_bytes: int) -> Iterator[tuple[Array, dict[str, Array]]]:
        """All steps in order, a bounded number at a time: their ids, and their places in the episodes of `raw`."""
        ends = np.cumsum(raw["length"])
        size = max(1, max_bytes // (self._step_bytes + 64))
        if codecs.lossy(self._codecs):  # Enough for all cores to decode.
            size = max(size, min(64, 16 * max_bytes // self._step_bytes))
        for start in range(0, int(ends[-1]) if len(ends) else 0, size):
            stop = min(start + size, int(ends[-1]))
            episodes = np.arange(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop, "left") + 1)
            episode = np.repeat(episodes, np.diff(np.minimum(ends[episodes], stop), prepend=start))
            length = raw["length"][episode]
            timestep = np.arange(start, stop) - (ends[episode] - length)
            marks = {"episode": episode, "timestep": timestep, "first": timestep == 0, "last": timestep == length - 1}
            yield raw["first_step"][episode] + timestep, marks
