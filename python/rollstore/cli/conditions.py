"""Which episodes `rollstore filter` keeps."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rollstore as rs
from rollstore.cli import episodes
from rollstore.nested import leaves
from rollstore.storage.access import schema_of
from rollstore.storage.columns import is_under
from rollstore.storage.source import ENDS, STARTS

_BY_TOTALS = ("min_return", "max_return", "min_cost", "max_cost", "best")
_WORDS = {"start": STARTS.tolist(), "end": ENDS.tolist()}
_OPERATORS = {"<=": "le", ">=": "ge", "!=": "ne", "==": "eq", "=": "eq", "<": "lt", ">": "gt"}
_COMPARISON = re.compile(rf"\s*(.+?)\s*({'|'.join(_OPERATORS)})\s*(.*?)\s*")


def id_ranges(text: str) -> list[list[int]]:
    """The first and last of each range in a text such as 3,10-20."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        raise ValueError(f"expected episode ids such as 3 or 3,10-20, got {text!r}")
    if re.search(r",0\d", text):
        raise ValueError(f"expected episode ids without a thousands separator, such as 1000, got {text!r}")
    return [[int(part.partition("-")[0]), int(part.rpartition("-")[2])] for part in text.split(",")]


def _with_ids(ids: NDArray[np.int64], flag: str, given: Sequence[list[list[int]]]) -> NDArray[np.bool_]:
    found = np.zeros(len(ids), bool)
    for first, last in (each for ranges in given for each in ranges):
        if not (inside := (first <= ids) & (ids <= last)).any():
            raise ValueError(f"{flag}: no episode has the id {first}{f' to {last}' * (last != first)}")
        found |= inside
    return found


def _check_not_lacking(data: rs.Dataset, flag: str, name: str) -> None:
    for annotation, reason in schema_of(data).lacking.items():
        if is_under(name, annotation):
            raise ValueError(f"{flag}: {reason}, with --episode or --drop-episode")


def _holds(data: rs.Dataset, flag: str, text: str) -> NDArray[np.bool_]:
    """For each episode, whether a comparison is true. It is not where the episode has no such value."""
    match = _COMPARISON.fullmatch(text)
    name, sign, value = match.groups() if match else (text, "=", "true")
    columns = {key: column for key, column in leaves(dict(data.episodes)).items() if column.ndim == 1}
    if name not in columns:
        _check_not_lacking(data, flag, name)
        raise ValueError(f"{flag}: expected a comparison with one of the columns {', '.join(columns)}, got {text!r}")
    if not match and not all(each in (0, 1, None) for each in columns[name].tolist()):
        raise ValueError(f"{flag}: expected a comparison such as '{name}>0', since {name} is not just true or false")
    if name in _WORDS and value not in _WORDS[name]:
        raise ValueError(f"{flag}: expected {name} to be one of {', '.join(_WORDS[name])}, got {value!r}")
    mask = "has_seed" if name == "seed" else name.replace("info/", "info/_", 1)
    is_known = columns[mask] if mask != name and mask in columns else True
    try:
        wanted: Any = value
        if columns[name].dtype.kind in "biuf":
            wanted = {"true": 1, "false": 0}.get(value.lower(), value)
            wanted = int(wanted) if str(wanted).isdigit() else float(wanted)
        return np.asarray(getattr(operator, _OPERATORS[sign])(columns[name], wanted) & is_known, bool)
    except (TypeError, ValueError):
        raise ValueError(f"{flag}: cannot compare {name}, of {columns[name].dtype}, with {value!r}") from None


def choose(data: rs.Dataset, conditions: Mapping[str, Any]) -> tuple[NDArray[np.intp], str]:
    """The positions of the episodes that meet the conditions, and a note on fragments that the user may miss."""
    table = data.episodes
    keep = np.ones(len(table["id"]), bool)
    if "episode" in conditions:
        keep &= _with_ids(table["id"], "--episode", conditions["episode"])
    keep &= ~_with_ids(table["id"], "--drop-episode", conditions.get("drop_episode", ()))
    # Only these need to have the annotations that the other conditions read.
    candidates = np.flatnonzero(keep)
    view = data.select(candidates)
    for name, bound in conditions.items():
        side, _, key = name.partition("_")
        if side in ("min", "max"):
            if key not in view.episodes:
                _check_not_lacking(view, f"--{side}-{key}", key)
                raise ValueError(f"--{side}-{key}: {data.path} stores no {key}")
            keep[candidates] &= view.episodes[key] >= bound if side == "min" else view.episodes[key] <= bound
    for text in conditions.get("where", ()):
        keep[candidates] &= _holds(view, "--where", text)
    for text in conditions.get("drop_where", ()):
        keep[candidates] &= ~_holds(view, "--drop-where", text)
    if "policy" in conditions:
        keep &= np.isin(table["policy"], _policy_numbers(data, conditions["policy"]))

    # A fragment's sums are partial: where rewards are negative, the shortest would count as the best.
    note = ""
    if not conditions.get("fragments", conditions.keys().isdisjoint(_BY_TOTALS)):
        whole = episodes.whole(table)
        if (left_out := int((keep & ~whole).sum())) and "fragments" not in conditions:
            note = f"fragments (cut, or of unknown start) left out: {left_out:,}; --fragments would consider them"
        keep &= whole
    if not keep.any():
        raise ValueError(f"none of the {len(keep):,} episodes meets the conditions{note and '; '}{note}")

    positions = np.flatnonzero(keep)
    # Rounded first, because 0.07 * 100 is a little more than 7.
    count = max(1, math.ceil(round(conditions.get("best", 1) * len(positions), 6)))
    return np.sort(positions[np.argsort(-table["return"][positions], kind="stable")[:count]]), note


def _policy_numbers(data: rs.Dataset, wanted: Sequence[str]) -> list[int]:
    names, numbers = episodes.policy_names(data), []
    for text in wanted:
        found = [n for n in names if str(n) == text] or [n for n, name in names.items() if name == text]
        if not found:
            known = ", ".join(f"{number} ({name})" for number, name in names.items())
            raise ValueError(f"--policy: expected one of {known}, got {text!r}")
        numbers += found
    return numbers
