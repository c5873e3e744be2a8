"""What people collect in a list or a deque: transitions as tuples or dicts, or episodes."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.libraries import arrays
from rollstore.formats.steps import names
from rollstore.formats.steps.columns import marks, take
from rollstore.formats.steps.fields import Fields, transposed
from rollstore.formats.steps.flat import record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves, map_leaves


def recognise(reading: Reading) -> bool:
    """Whether it is a sequence, or episodes that are padded to one length and come with their `lengths`."""
    content = reading.content
    if not reading.has("lengths"):
        return isinstance(content, list | tuple | deque) or (
            isinstance(content, np.ndarray) and content.dtype.hasobject
        )
    obs = next((content[name] for name in names.OBS if name in content), None)
    shape, lengths = list(getattr(obs, "shape", ())), np.asarray(content["lengths"][:])
    is_marked = any(map(reading.has, names.FIRST + names.EPISODE))
    return len(shape) > 2 and lengths.shape == (shape[0],) and lengths.max(initial=0) <= shape[1] and not is_marked


def is_episode(item: Any) -> bool:
    """Whether a dict has arrays with a row for each step, and not the values of one step."""
    action, obs, flag = (
        next((_shape(item[name]) for name in group if name in item), None)
        for group in (names.ACTION, names.OBS, names.DONE + names.TERMINATED + names.REWARD)
    )
    more = obs[0] - action[0] if action and obs and len(obs) > 1 else None  # Observations than actions.
    return more in (0, 1) if flag is None else math.prod(flag) > 1 or more == 1


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Mapping):
        return _shape(next(iter(value.values()), None))
    return (len(value), *_shape(value[0])) if isinstance(value, list) and value else tuple(getattr(value, "shape", ()))


def read(reading: Reading) -> Recording:
    """Read whichever of these it is."""
    content = reading.content
    items = _unpadded(Fields(reading)) if isinstance(content, Mapping) else list(content)
    if not items:
        raise FormatError("it holds no transitions")
    lengths: Sequence[int] | None = None
    if all(isinstance(item, Mapping) for item in items) and (
        isinstance(content, Mapping) or any(map(is_episode, items))
    ):
        columns, lengths = _from_episodes(items, reading)
    elif all(_holds_transitions(item) for item in items):
        columns, lengths = _from_transitions([row for item in items for row in item], reading), [*map(len, items)]
    else:
        columns = _from_transitions(items, reading)
    rows = arrays.rows_of(Fields(reading, columns), reading, is_marked=lengths is not None)
    total = rows.reward.shape[0]
    if lengths is not None:
        rows.first = marks(np.cumsum([0, *lengths]), total)
        if rows.terminated is None and rows.truncated is None and rows.done is None:
            if reading.done is None:
                reading.note("nothing says why the episodes ended, so they are truncated; done= can say otherwise")
            rows.done, rows.done_means = marks(np.cumsum(lengths)[np.array(lengths) > 0] - 1, total), "truncated"
    elif isinstance(content, deque) and len(content) == content.maxlen:  # Its oldest steps were dropped.
        rows.unknown_start = marks([0], total)
    rows.interleaved = lengths is None and rows.next_obs is not None and rows.first is None
    return record(rows, reading)


def _holds_transitions(item: Any) -> bool:
    kinds = (Mapping, tuple, list)
    return isinstance(item, list | tuple | deque) and all(
        isinstance(row, kinds) and len(row) == len(item[0]) for row in item
    )


def _unpadded(fields: Fields) -> list[dict[str, Any]]:
    lengths = fields.numbers("lengths")[:].astype(np.int64).tolist()
    padded = {key: fields.drop(key) for key in fields.keys()}  # noqa: SIM118
    padded = {key: column for key, column in padded.items() if len(getattr(column, "shape", ())) > 1}
    return [
        {key: column[row : row + 1][0][:length] for key, column in padded.items()} for row, length in enumerate(lengths)
    ]


def _from_transitions(rows: list[Any], reading: Reading) -> dict[str, Any]:
    if all(isinstance(row, Mapping) for row in rows):
        return shared_columns(rows, reading)
    for number, row in enumerate(rows):
        if not isinstance(row, tuple | list) or not 3 <= len(row) <= 6 or len(row) != len(rows[0]):
            got = f"a {type(row).__name__}" + (f" of {len(row)}" if isinstance(row, tuple | list) else "")
            raise FormatError(
                f"expected each item to be (obs, action, reward, next_obs, done), a dict of those, or an episode; "
                f"item {number} is {got.replace('a i', 'an i')}"
            )
    if named := getattr(rows[0], "_fields", None):
        return shared_columns([dict(zip(named, row, strict=True)) for row in rows], reading)
    raw = {f"item {place}": transposed(f"item {place}", [row[place] for row in rows]) for place in range(len(rows[0]))}
    fields = Fields(reading, raw)
    obs, action, *rest = (take(fields.tree(key), 0, len(rows)) for key in raw)
    reading.origin["columns"].clear()
    columns = {"obs": obs, "action": action}
    if len(rest) > 1:
        # People put next_obs before the reward, after it, or last. It is the one that the following obs repeats.
        scores = [_continues(part, obs) for part in rest]
        if max(scores) < 0:
            raise FormatError("expected a next observation in each tuple, got no item with the shape of the first")
        columns["next_obs"] = rest.pop(1 if scores[1] == max(scores) else scores.index(max(scores)))
    if len(rest) == 2 and [getattr(part, "dtype", None) == np.bool_ for part in rest] == [True, False]:
        rest.reverse()
    return columns | dict(
        zip(("reward", "terminated", "truncated") if rest[2:] else ("reward", "done"), rest, strict=False)
    )


def _continues(candidate: Any, obs: Any) -> int:
    """How often it is the following observation, or -1 if it cannot be one."""
    if [np.shape(leaf) for leaf in leaves(candidate).values()] != [np.shape(leaf) for leaf in leaves(obs).values()]:
        return -1
    pairs = zip(leaves(candidate).values(), leaves(obs).values(), strict=True)
    same = [np.equal(np.array(a[:-1], object if isinstance(a, list) else None), b[1:]) for a, b in pairs]
    return int(np.all([each.all(axis=tuple(range(1, each.ndim))) for each in same], axis=0).sum())


def shared_columns(rows: Sequence[Mapping[str, Any]], reading: Reading) -> dict[str, Any]:
    """The keys that all of these dicts have, each with its values."""
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        lacking = next((number for number, row in enumerate(rows) if key not in row), None)
        if lacking is None:
            try:
                columns[key] = transposed(key, [row[key] for row in rows])
            except FormatError as error:
                columns[key] = error
        elif key in names.ALL:
            raise FormatError(f"the key {key!r} is missing from item {lacking}")
        else:
            reading.note(f"left out: {key!r} is in only some of the transitions")
    return columns


def _from_episodes(episodes: list[Any], reading: Reading) -> tuple[dict[str, Any], list[int]]:
    parts, lengths = [], []
    for number, episode in enumerate(episodes):
        try:
            parts.append(_steps_of(episode, reading))
        except FormatError as error:
            raise FormatError(f"episode {number}: {error}") from None
        lengths.append(len(next(iter(leaves(parts[-1]["action"]).values()))))
    columns = {}
    for key, values in shared_columns([{k: [v] for k, v in part.items()} for part in parts], reading).items():
        try:
            columns[key] = map_leaves(lambda *each: np.concatenate(each), *(value for (value,) in values))
        except (KeyError, TypeError, ValueError) as error:
            columns[key] = FormatError(f"{key!r} has different shapes in different episodes ({error})")
    if "terminal" in columns and "image_obs" in episodes[0]:  # CS285 also sets it at the time limit.
        columns["done"] = columns.pop("terminal")
    return columns, lengths


def _steps_of(episode: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
    """One episode's arrays with a row for each step. Its observations may have one more."""
    listed = {
        key: transposed(key, v) if isinstance(v, list) and v else v
        for key, v in episode.items()
        if key not in ("info", "infos")
    }
    fields = Fields(reading, dict(episode) | listed)
    steps = {"action": fields.tree(*names.ACTION)}
    steps["obs"], length = fields.tree(*names.OBS, aligned=False), fields.rows()
    if {column.shape[0] for column in leaves(steps["obs"]).values()} == {length + 1}:
        steps |= {"obs": take(steps["obs"], 0, length), "next_obs": take(steps["obs"], 1, length + 1)}
    elif any(column.shape[0] != length for column in leaves(steps["obs"]).values()):
        raise FormatError(f"expected {length} or {length + 1} observations for its {length} actions")
    for key in [key for key in fields.keys() if key in names.ALL]:  # noqa: SIM118
        is_single = np.ndim(episode.get(key, [])) == 0 and not isinstance(episode.get(key), Mapping)
        if is_single and key in names.DONE + names.TERMINATED + names.TRUNCATED:
            steps[key] = (np.arange(length) == length - 1) & bool(fields.drop(key))
        elif not is_single:
            steps[key] = fields.tree(key)
    if np.size(episode.get("image_obs", [0])) == 0:
        fields.drop("image_obs")
    steps |= fields.extras()
    reading.origin["columns"].clear()
    return steps
