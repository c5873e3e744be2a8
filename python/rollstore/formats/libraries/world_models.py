"""Folders of npz files: DreamerV3's chunks of each env's stream, and the episodes of dreamerv3-torch and ExORL.

In all three an episode of T steps has T + 1 rows, and a row has the reward that led there. DreamerV3's has the action
taken there, and the others' the action that led there.
"""

import itertools
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.containers import check_is_data, in_order
from rollstore.formats.libraries import dreamer
from rollstore.formats.steps.blame import blaming
from rollstore.formats.steps.columns import Array, joined, stretch
from rollstore.formats.steps.episodic import Entry, Episode, last_is_set, record_episodes
from rollstore.formats.steps.recording import Reading, Recording

_CHUNK = re.compile(r"[^-]+-([^-]+)-([^-]+)-(\d+)\.npz")
_FLAGS = ("is_first", "is_last", "is_terminal")
_OF_THE_ACTION = ("discount", "logprob")


def _files(reading: Reading) -> list[Path]:
    if reading.container != "folder":
        return [reading.path] if reading.container == "npz" and reading.path else []
    return in_order(file for file in reading.content.glob("*.npz") if not file.name.startswith("."))


def _load(path: Path, keys: Any = None) -> dict[str, Array]:
    check_is_data(path)
    with blaming(path.name), np.load(path, allow_pickle=False) as file:
        return {key: file[key] for key in file.files if keys is None or key in keys}


def _keys(reading: Reading) -> set[str]:
    if reading.container != "folder":
        return set(reading.content)
    if not (files := _files(reading)):
        return set()
    check_is_data(files[0])
    with np.load(files[0], allow_pickle=False) as file:
        return set(file.files)


def recognise_dreamer(reading: Reading) -> bool:
    return {"is_first", "action", "reward"} <= _keys(reading)


def recognise_exorl(reading: Reading) -> bool:
    keys = _keys(reading)
    return {"observation", "action", "reward", "discount"} <= keys and (
        "physics" in keys or reading.container == "folder"
    )


def read_dreamer(reading: Reading) -> Recording:
    """One file, or arrays, are read as other flagged rows are."""
    if reading.container != "folder":
        return dreamer.read(reading, writer="dreamer")
    files = _files(reading)
    if "stepid" in _keys(reading) and all(_CHUNK.fullmatch(file.name) for file in files):
        reading.note("the files are read as DreamerV3's chunks, and chained by their ids")
        return record_episodes(reading, (entry for chain in _chains(files) for entry in _of_chain(chain)), None)
    reading.note("the files are read as dreamerv3-torch's episodes")
    return record_episodes(reading, ((file.name, partial(_dreamer_episode, file)) for file in files), None)


def read_exorl(reading: Reading) -> Recording:
    def number(file: Path) -> int:
        found = re.search(r"_(\d+)_\d+$", file.stem)
        return int(found[1]) if found else 0

    files = sorted(_files(reading), key=number)
    return record_episodes(reading, ((file.name, partial(_exorl_episode, file)) for file in files), None)


def _episode(rows: dict[str, Any], obs: Any, *, action_led_there: bool, **ends: bool) -> Episode:
    if missing := {"action", "reward"} - rows.keys():
        raise FormatError(f"the key {min(missing)!r} is missing; there are {list(rows)}")
    count = rows["reward"].shape[0]
    later = {"reward", *(("action", *_OF_THE_ACTION) if action_led_there else ())}
    steps = {key: stretch(own, key in later, own.shape[0] - (key not in later)) for key, own in rows.items() if count}
    action, reward = steps.pop("action", rows["action"]), steps.pop("reward", None)
    return Episode(obs=obs, action=action, reward=reward, has_final_obs=True, extras=steps, **ends)  # type: ignore[arg-type]


def _observed(rows: dict[str, Any]) -> dict[str, Any]:
    """Takes out the flags, and returns what the env has shown. Keys with a slash are the agent's."""
    for key in (*_FLAGS, "stepid"):
        rows.pop(key, None)
    others = ("action", "reward", "consec", *_OF_THE_ACTION)
    return {
        key: rows.pop(key) for key in list(rows) if key not in others and "/" not in key and not key.startswith("log_")
    }


def _dreamer_episode(path: Path) -> Episode:
    rows = _load(path)
    terminated = last_is_set(rows.get("is_terminal"))
    return _episode(rows, _observed(rows), action_led_there=True, terminated=terminated, truncated=not terminated)


def _exorl_episode(path: Path) -> Episode:
    rows = _load(path)
    if not {"observation", "discount"} <= rows.keys():
        raise FormatError(f"expected the keys observation and discount, got {list(rows)}")
    goes_on = last_is_set(rows["discount"])
    return _episode(rows, rows.pop("observation"), action_led_there=True, terminated=not goes_on, truncated=goes_on)


def _chains(files: list[Path]) -> Iterator[list[Path]]:
    """A chunk that was saved while it grew is there more than once, and the longest counts."""
    names = sorted(((file, _CHUNK.findall(file.name)[0]) for file in files), key=lambda pair: int(pair[1][2]))
    chunks = {own: (file, successor) for file, (own, successor, _) in names}
    followers = {successor for _, successor in chunks.values()}
    for own in sorted(chunks.keys() - followers, key=lambda own: chunks[own][0].name):
        chain = []
        while own in chunks:
            file, own = chunks.pop(own)
            chain.append(file)
        yield chain
    if chunks:
        raise FormatError(f"the chunks follow each other in a circle, {min(chunks.values())[0].name} among them")


def _of_chain(chain: list[Path]) -> Iterator[Entry]:
    load = lru_cache(2)(_load)
    each = [_load(file, _FLAGS) for file in chain]
    first, last, terminal = (np.concatenate([own[key] for own in each]).astype(bool) for key in _FLAGS)
    lengths = [len(own["is_first"]) for own in each]
    columns = {
        key: joined(lambda number, key=key: load(chain[number])[key], lengths, like.shape[1:], like.dtype)  # type: ignore[misc]
        for key, like in load(chain[0]).items()
    }
    edges = np.union1d([0, len(first)], np.union1d(np.flatnonzero(first), np.flatnonzero(last) + 1)).tolist()

    def episode(start: int, stop: int) -> Episode:
        rows, ends = stretch(columns, start, stop), {"terminated": bool(terminal[stop - 1])}
        ends |= {"truncated": bool(last[stop - 1] and not terminal[stop - 1]), "unknown_start": not first[start]}
        return _episode(rows, _observed(rows), action_led_there=False, **ends)

    for start, stop in itertools.pairwise(edges):
        file = chain[np.searchsorted(np.cumsum(lengths), start, "right")]
        yield f"the episode that starts in {file.name}", partial(episode, start, stop)
