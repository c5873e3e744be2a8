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

_BY_TOTALS = ("min_return", "max_return", "min_cost", "max_cost", "best")
_OPERATORS = {"<=": "le", ">=": "ge", "!=": "ne", "==": "eq", "=": "eq", "<": "lt", ">": "gt"}
_COMPARISON = re.compile(rf"\s*(.+?)\s*({'|'.join(_OPERATORS)})\s*(.*?)\s*")


def id_ranges(text: str) -> list[list[int]]:
    """The first and last of each range in a text such as 3,10-20."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        raise ValueError(f"expected episode ids such as 3 or 3,10-20, got {text!r}")
    return [[int(part.partition("-")[0]), int(part.rpartition("-")[2])] for part in text.split(",")]


def _with_ids(ids: NDArray[np.int64], flag: str, given: Sequence[list[list[int]]]) -> NDArray[np.bool_]:
    found = np.zeros(len(ids), bool)
    for first, last in (each for ranges in given for each in ranges):
        if not (inside := (first <= ids) & (ids <= last)).any():
            raise ValueError(f"{flag}: no episode has the id {first}{f' to {last}' * (last != first)}")
        found |= inside
    return found


def _holds(table: Mapping[str, Any], flag: str, text: str) -> NDArray[np.bool_]:
    match = _COMPARISON.fullmatch(text)
    name, sign, value = match.groups() if match else (text, "=", "true")
    columns = {key: column for key, column in leaves(dict(table)).items() if column.ndim == 1}
    if name not in columns:
        raise ValueError(f"{flag}: expected a comparison with one of the columns {', '.join(columns)}, got {text!r}")
    try:
        wanted: Any = value
        if columns[name].dtype.kind in "biuf":
            wanted = {"true": 1, "false": 0}.get(value.lower(), value)
            wanted = int(wanted) if str(wanted).isdigit() else float(wanted)
        return np.asarray(getattr(operator, _OPERATORS[sign])(columns[name], wanted), bool)
    except (TypeError, ValueError):
        raise ValueError(f"{flag}: cannot compare {name}, of {columns[name].dtype}, with {value!r}") from None


def choose(data: rs.Dataset, conditions: Mapping[str, Any]) -> tuple[NDArray[np.intp], str]:
    """The positions of the episodes that meet the conditions, and a note on fragments that the user may miss."""
    table = data.episodes
    keep = np.ones(len(table["id"]), bool)
    for name, bound in conditions.items():
        side, _, key = name.partition("_")
        if side in ("min", "max"):
            if key not in table:
                raise ValueError(f"--{side}-{key}: {data.path} stores no {key}")
            keep &= table[key] >= bound if side == "min" else table[key] <= bound
    if "episode" in conditions:
        keep &= _with_ids(table["id"], "--episode", conditions["episode"])
    keep &= ~_with_ids(table["id"], "--drop-episode", conditions.get("drop_episode", ()))
    for text in conditions.get("where", ()):
        keep &= _holds(table, "--where", text)
    for text in conditions.get("drop_where", ()):
        keep &= ~_holds(table, "--drop-where", text)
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
